"""Fetches the files of a Hugging Face repository at one revision, and says what to do when that fails."""

import contextlib
import threading
from collections.abc import Sequence
from pathlib import Path

from resnetkit.core.errors import ResnetkitError
from resnetkit.core.host import without_telemetry
from resnetkit.core.progress import Reporter

CONFIG = "config.json"  # every repository of a model has it
WAIT_SECONDS = 5  # for the hub to say whether a cached repository has changed
# The commits that the catalogue's repositories are read at. A released name keeps its weights, so none may change.
PINNED_REVISIONS = {
    "timm/resnet18.a1_in1k": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "timm/resnet34.a1_in1k": "0e8757122c4c09b15fb9300c0fd09b3fe89e28bf",
    "timm/resnet34d.ra2_in1k": "a5413743ca8b64733faaab21d68820b410c66acb",
    "timm/resnet50.a1_in1k": "767268603ca0cb0bfe326fa87277f19c419566ef",
    "timm/resnet50_clip.openai": "ec3d92cf63a5f9d591f0d611b736895966c73076",
    "timm/resnet50d.ra2_in1k": "ea1a9b5ed97c7ca1b1401a81bbf9a19c9044797b",
    "timm/resnext50_32x4d.a1h_in1k": "cc736cb0940158d05966023116d90fca4c38dae3",
    "timm/wide_resnet50_2.racm_in1k": "30f73aceaaa1911830a9795b83ab1908dba18719",
}


def choose_revision(repository: str, reporter: Reporter) -> str:
    """The commit to read: the pinned one, else the hub's latest, else the cached one if the hub cannot be asked."""
    if repository in PINNED_REVISIONS:
        return PINNED_REVISIONS[repository]
    cached_config = _cached(repository, [CONFIG], revision=None)
    if cached_config:
        cached_revision = cached_config.parent.name  # the cache has a folder for each commit
        latest_revision = _latest_revision(repository)
        if latest_revision is None:
            reporter.note(
                f"huggingface.co could not be asked about {repository}, so this is the copy in the cache."
            )
        if latest_revision in (None, cached_revision):
            return cached_revision
    # This download also records in the cache which commit is the latest.
    return _download(repository, [CONFIG], revision=None).parent.name


def fetch(repository: str, revision: str, names: Sequence[str], reporter: Reporter) -> Path:
    """The first of `names` that the cache has at this revision, or else that the repository has."""
    cached_file = _cached(repository, names, revision)
    if cached_file:
        return cached_file
    reporter.note(f"Downloading {repository} from huggingface.co. It is kept for next time.")
    return _download(repository, names, revision)


def _cached(repository: str, names: Sequence[str], revision: str | None) -> Path | None:
    with without_telemetry():
        from huggingface_hub import try_to_load_from_cache

    for name in names:
        try:
            path = try_to_load_from_cache(repository, name, revision=revision)
        except (OSError, ValueError) as error:
            raise ResnetkitError(_explain(repository, error)) from error
        if isinstance(path, str):
            return Path(path)
    return None


def _latest_revision(repository: str) -> str | None:
    """Asks the hub for the repository's latest commit. Returns None if it refuses or does not answer in time."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    answers: list[str | None] = []

    def ask() -> None:
        with contextlib.suppress(
            Exception
        ):  # the types depend on the release and on its HTTP client
            answers.append(
                get_hf_file_metadata(
                    hf_hub_url(repository, CONFIG), timeout=WAIT_SECONDS
                ).commit_hash
            )

    # The client's own timeout does not cover looking up the host's name, which can hang when offline.
    request = threading.Thread(target=ask, daemon=True)
    request.start()
    request.join(WAIT_SECONDS)
    return answers[0] if answers else None


def _download(repository: str, names: Sequence[str], revision: str | None) -> Path:
    from huggingface_hub import errors, hf_hub_download

    for name in names:
        try:
            return Path(hf_hub_download(repository, name, revision=revision))
        except Exception as error:  # the types depend on the release and on its HTTP client
            # Despite its name, a LocalEntryNotFoundError means that the hub could not be asked.
            if isinstance(error, errors.LocalEntryNotFoundError) or not isinstance(
                error, errors.EntryNotFoundError
            ):
                raise ResnetkitError(_explain(repository, error)) from error
    raise ResnetkitError(
        f"{repository} has no {' or '.join(names)}. If https://huggingface.co/{repository} has its weights under "
        "another name, download that file and pass it through `resnet convert`."
    )


def _explain(repository: str, error: Exception) -> str:
    from huggingface_hub import errors

    page = f"https://huggingface.co/{repository}"
    log_in = "run `hf auth login` or set HF_TOKEN"
    # The library reports most failed requests as a file missing from the cache, with the real error as the cause.
    cause = (
        error.__cause__
        if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__
        else error
    )
    status = getattr(getattr(cause, "response", None), "status_code", None)
    if isinstance(cause, errors.GatedRepoError):
        return f"{repository} is gated. Accept its terms at {page}, then {log_in}."
    if status == 429:
        return (
            f"huggingface.co is limiting requests from here (HTTP 429). Try again in a few minutes, "
            f"or {log_in} for a higher limit."
        )
    if isinstance(cause, errors.RepositoryNotFoundError | errors.HFValidationError) or status in (
        401,
        403,
        404,
    ):
        return (
            f"'{repository}' is not a path here, and huggingface.co shows no such repository. Check the name. "
            f"If it is private, {log_in}."
        )
    if isinstance(cause, errors.OfflineModeIsEnabled):
        reason = "HF_HUB_OFFLINE is set"
    elif status:
        reason = f"the server answers HTTP {status}; try again later"
    elif (
        isinstance(error, OSError)
        and error.strerror
        and not isinstance(error, ConnectionError | TimeoutError)
    ):
        return f"Cannot keep {repository} in the hub's cache: {error.strerror}. Set HF_HUB_CACHE to another folder."
    else:
        reason = f"{type(cause).__name__}; check the connection and any proxy"
    return (
        f"'{repository}' is not a path here, and cannot be fetched from huggingface.co ({reason}). Offline, copy its "
        f"model.safetensors and .json files from {page} into a folder, and give that folder as the model."
    )
