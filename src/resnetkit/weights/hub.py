"""Loading a ResNet or a DETR that timm or transformers publishes on the Hugging Face hub.

The first half reads a repository into our network. The second fetches its files, all at one
revision, and says what to do when that fails.
"""

import contextlib
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from resnetkit.config.architectures import Architecture
from resnetkit.core.errors import ResnetkitError
from resnetkit.core.files import explain, read_json
from resnetkit.core.host import without_telemetry
from resnetkit.core.progress import Reporter
from resnetkit.data import classes as class_names
from resnetkit.weights import hub_settings
from resnetkit.weights.checkpoint import read_checkpoint
from resnetkit.weights.extraction import ExtractedWeights, build_model, extract_weights
from resnetkit.weights.file import Model
from resnetkit.weights.hub_settings import (
    CONFIG_FILE,
    WEIGHTS_FILES,
    RepositorySettings,
    UnsupportedSetting,
)
from resnetkit.weights.last_layer import IMAGENET_CLASSES

PROCESSOR_FILE = "preprocessor_config.json"
ADAPTER_FILE = "adapter_config.json"  # if present, transformers adds its weights to the model's
WAIT_SECONDS = 5  # for the hub to say whether a cached repository has changed
# The commits that the catalogue's repositories are read at. A released name keeps its weights, so
# none may change.
PINNED_REVISIONS = {
    "facebook/detr-resnet-50": "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b",
    "timm/resnet18.a1_in1k": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "timm/resnet34.a1_in1k": "0e8757122c4c09b15fb9300c0fd09b3fe89e28bf",
    "timm/resnet34d.ra2_in1k": "a5413743ca8b64733faaab21d68820b410c66acb",
    "timm/resnet50.a1_in1k": "767268603ca0cb0bfe326fa87277f19c419566ef",
    "timm/resnet50_clip.openai": "ec3d92cf63a5f9d591f0d611b736895966c73076",
    "timm/resnet50d.ra2_in1k": "ea1a9b5ed97c7ca1b1401a81bbf9a19c9044797b",
    "timm/resnext50_32x4d.a1h_in1k": "cc736cb0940158d05966023116d90fca4c38dae3",
    "timm/wide_resnet50_2.racm_in1k": "30f73aceaaa1911830a9795b83ab1908dba18719",
}


@dataclass(frozen=True)
class RemoteRepository:
    """A repository on the hub, at one commit."""

    name: str
    revision: str

    @property
    def origin(self) -> str:
        return self.name

    def path_of(self, file_names: Sequence[str], reporter: Reporter) -> Path:
        """Return the first of these files that the cache has, or else that the hub has."""
        cached_file = _cached(self.name, file_names, self.revision)
        if cached_file:
            return cached_file
        if file_names == WEIGHTS_FILES:  # the others are small
            reporter.note(f"Downloading {self.name} from huggingface.co. It is kept for next time.")
        return _download(self.name, file_names, self.revision)


@dataclass(frozen=True)
class LocalRepository:
    """A folder that holds a copy of a repository's files."""

    folder: Path

    @property
    def name(self) -> str:
        return str(self.folder)

    @property
    def origin(self) -> str:
        return self.folder.resolve().name

    def path_of(self, file_names: Sequence[str], reporter: Reporter) -> Path:
        """Return the first of these files that is there, or else where the first should be."""
        paths = [self.folder / name for name in file_names]
        return next(filter(Path.is_file, paths), paths[0])


Repository = RemoteRepository | LocalRepository


# Reading a repository


def load(hub_id: str, reporter: Reporter, spec: Architecture | None = None) -> Model[Any]:
    """Return the model that a hub id names. `spec` overrides the architecture that it states."""
    return _load(RemoteRepository(hub_id, _choose_revision(hub_id, reporter)), reporter, spec)


def load_folder(folder: Path, reporter: Reporter) -> Model[Any]:
    """Return the model in a folder that holds a copy of a repository's files."""
    if (folder / ADAPTER_FILE).is_file():
        raise ResnetkitError(
            f"{folder} has a PEFT adapter, which resnetkit cannot apply. Merge it into the weights "
            "with `merge_and_unload()`, and save the result in a new folder."
        )
    return _load(LocalRepository(folder), reporter)


def _load(
    repository: Repository, reporter: Reporter, spec: Architecture | None = None
) -> Model[Any]:
    try:
        config = read_json(repository.path_of([CONFIG_FILE], reporter), dict[str, Any])
        if config.get("model_type") == "detr":
            return _load_detr(config, repository, reporter)
        settings = _read_settings(config, repository, reporter)
        checkpoint = read_checkpoint(repository.path_of(WEIGHTS_FILES, reporter), repository.name)
        weights = extract_weights(
            checkpoint, reporter, spec or settings.spec, class_count=len(settings.classes) or None
        )
        return _build(weights, settings, repository.origin)
    except UnsupportedSetting as error:
        raise ResnetkitError(f"Cannot use {repository.name}: {error}") from error
    # The JSON files can hold anything, and are not validated before they are used.
    except (KeyError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise ResnetkitError(
            f"Cannot use {repository.name}: {explain(error)}. `resnet info` lists some that work."
        ) from error


def _load_detr(config: dict[str, Any], repository: Repository, reporter: Reporter) -> Model[Any]:
    from resnetkit.weights import detr  # it imports torchvision, which takes seconds

    processor = read_json(repository.path_of([PROCESSOR_FILE], reporter), dict[str, Any])
    checkpoint = read_checkpoint(repository.path_of(WEIGHTS_FILES, reporter), repository.name)
    return detr.build_detector(config, processor, checkpoint, repository.origin)


def _read_settings(
    config: dict[str, Any], repository: Repository, reporter: Reporter
) -> RepositorySettings:
    if "pretrained_cfg" in config:
        return hub_settings.from_timm(config)
    if config.get("model_type") == "resnet":
        processor = read_json(repository.path_of([PROCESSOR_FILE], reporter), dict[str, Any])
        return hub_settings.from_transformers(config, processor)
    raise ValueError("it is not a ResNet from timm or transformers")


def _build(weights: ExtractedWeights, settings: RepositorySettings, origin: str) -> Model:
    if not weights.accepts(settings.preprocessing):
        raise hub_settings.unsupported_preprocessing(
            "a mean and std for each colour, though its network is for grey"
        )
    classes = _class_names(settings.classes, weights.outputs)
    multilabel = settings.multilabel and bool(classes)
    model = build_model(weights, classes, settings.preprocessing, origin, multilabel)
    if not (model.card.thresholds and settings.thresholds):
        return model
    if len(settings.thresholds) != len(classes):
        raise ValueError("it does not have one threshold for each class")
    return replace(model, card=model.card.changed(thresholds=settings.thresholds))


def _class_names(listed: list[str], outputs: int) -> tuple[str, ...]:
    """Return the names that a repository lists, with ImageNet's in our own short spelling."""
    if outputs == 0:
        return ()
    if outputs == IMAGENET_CLASSES and (not listed or listed[0].startswith("tench")):
        return tuple(class_names.imagenet().values())
    return tuple(listed) or class_names.numbered(outputs)


# Fetching its files. huggingface_hub is slow to import, so that waits until it is needed.


def _choose_revision(hub_id: str, reporter: Reporter) -> str:
    """Return the commit to read: the pinned one, else the latest, else the one in the cache."""
    if hub_id in PINNED_REVISIONS:
        return PINNED_REVISIONS[hub_id]
    cached_config = _cached(hub_id, [CONFIG_FILE], revision=None)
    if cached_config:
        cached_revision = cached_config.parent.name  # the cache has a folder for each commit
        latest_revision = _latest_revision(hub_id)
        if latest_revision is None:
            reporter.note(
                f"huggingface.co could not be asked about {hub_id}, so this is the copy in the "
                "cache."
            )
        if latest_revision in (None, cached_revision):
            return cached_revision
    # This download also records in the cache which commit is the latest.
    return _download(hub_id, [CONFIG_FILE], revision=None).parent.name


def _cached(hub_id: str, file_names: Sequence[str], revision: str | None) -> Path | None:
    with without_telemetry():  # this is the first import, and the library reads its settings then
        from huggingface_hub import try_to_load_from_cache

    for name in file_names:
        try:
            path = try_to_load_from_cache(hub_id, name, revision=revision)
        except (OSError, ValueError) as error:
            raise ResnetkitError(_explain_failure(hub_id, error)) from error
        if isinstance(path, str):
            return Path(path)
    return None


def _latest_revision(hub_id: str) -> str | None:
    """Return the repository's latest commit, or None if the hub refuses or is slow to answer."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    answers: list[str | None] = []

    def ask() -> None:
        # The types of its errors depend on the release and on its HTTP client.
        with contextlib.suppress(Exception):
            metadata = get_hf_file_metadata(hf_hub_url(hub_id, CONFIG_FILE), timeout=WAIT_SECONDS)
            answers.append(metadata.commit_hash)

    # The client's own timeout does not cover looking up the host, which can hang when offline.
    request = threading.Thread(target=ask, daemon=True)
    request.start()
    request.join(WAIT_SECONDS)
    return answers[0] if answers else None


def _download(hub_id: str, file_names: Sequence[str], revision: str | None) -> Path:
    """Download the first of these files that the repository has, and return its cached path."""
    from huggingface_hub import errors, hf_hub_download

    for name in file_names:
        try:
            return Path(hf_hub_download(hub_id, name, revision=revision))
        except errors.LocalEntryNotFoundError as error:  # despite its name: the hub did not answer
            raise ResnetkitError(_explain_failure(hub_id, error)) from error
        except errors.EntryNotFoundError:
            continue
        except Exception as error:  # the types depend on the release and on its HTTP client
            raise ResnetkitError(_explain_failure(hub_id, error)) from error
    raise ResnetkitError(
        f"{hub_id} has no {' or '.join(file_names)}. If https://huggingface.co/{hub_id} has its "
        "weights under another name, download that file and pass it through `resnet convert`."
    )


def _explain_failure(hub_id: str, error: Exception) -> str:
    """Return a message with the cause of one of huggingface_hub's errors, and the remedy."""
    from huggingface_hub import errors

    page = f"https://huggingface.co/{hub_id}"
    log_in = "run `hf auth login` or set HF_TOKEN"
    # The library reports most failed requests as a file that is missing from the cache.
    cause: BaseException = error
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        cause = error.__cause__
    status = getattr(getattr(cause, "response", None), "status_code", None)

    if isinstance(cause, errors.GatedRepoError):
        return f"{hub_id} is gated. Accept its terms at {page}, then {log_in}."
    if status == 429:
        return (
            "huggingface.co is limiting requests from here (HTTP 429). Try again in a few minutes, "
            f"or {log_in} for a higher limit."
        )
    is_unknown_name = isinstance(cause, errors.RepositoryNotFoundError | errors.HFValidationError)
    if is_unknown_name or status in (401, 403, 404):
        return (
            f"'{hub_id}' is not a path here, and huggingface.co shows no such repository. "
            f"Check the name. If it is private, {log_in}."
        )
    is_network_error = isinstance(error, ConnectionError | TimeoutError)
    if isinstance(cause, errors.OfflineModeIsEnabled):
        reason = "HF_HUB_OFFLINE is set"
    elif status:
        reason = f"the server answers HTTP {status}; try again later"
    elif isinstance(error, OSError) and error.strerror and not is_network_error:
        return (
            f"Cannot keep {hub_id} in the hub's cache: {error.strerror}. "
            "Set HF_HUB_CACHE to another folder."
        )
    else:
        reason = f"{type(cause).__name__}; check the connection and any proxy"
    return (
        f"'{hub_id}' is not a path here, and cannot be fetched from huggingface.co ({reason}). "
        f"Offline, copy its model.safetensors and .json files from {page} into a folder, and give "
        "that folder as the model."
    )
