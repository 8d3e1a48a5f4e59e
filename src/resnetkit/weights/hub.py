"""ResNets that timm and transformers publish on the Hugging Face hub, read into our own network."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from resnetkit.config.architectures import Architecture
from resnetkit.core.errors import ResnetkitError
from resnetkit.core.files import explain, read_json
from resnetkit.core.progress import Reporter
from resnetkit.data import classes as class_names
from resnetkit.weights import adoption, checkpoint, downloads, hub_settings
from resnetkit.weights.downloads import CONFIG
from resnetkit.weights.file import Model
from resnetkit.weights.hub_settings import WEIGHTS, Description, UnsupportedSetting

PROCESSOR = "preprocessor_config.json"
ADAPTER = "adapter_config.json"  # where it is present, transformers adds the adapter's weights to the model's


def load(repository: str | Path, reporter: Reporter, spec: Architecture | None = None) -> Model:
    """From a hub id, or from a folder that holds a copy of the repository's files. `spec` overrides what they say."""
    revision = (
        "" if isinstance(repository, Path) else downloads.choose_revision(repository, reporter)
    )

    def fetch(names: Sequence[str]) -> Path:
        if isinstance(repository, Path):
            return next(
                (repository / name for name in names if (repository / name).is_file()),
                repository / names[0],
            )
        return downloads.fetch(
            repository, revision, names, reporter if names == WEIGHTS else Reporter()
        )

    if isinstance(repository, Path) and (repository / ADAPTER).is_file():
        raise ResnetkitError(
            f"{repository} has a PEFT adapter, which resnetkit cannot apply. Merge it into the weights with "
            "`merge_and_unload()`, and save the result in a new folder."
        )
    config = read_json(fetch([CONFIG]), dict[str, Any])
    try:
        if "pretrained_cfg" in config:
            described = hub_settings.from_timm(config)
        elif config.get("model_type") == "resnet":
            described = hub_settings.from_transformers(
                config, read_json(fetch([PROCESSOR]), dict[str, Any])
            )
        else:
            raise ValueError("it is not a ResNet from timm or transformers")
        content = checkpoint.read_checkpoint(fetch(WEIGHTS), str(repository))
        weights = adoption.extract(
            content, reporter, spec or described.spec, classes=len(described.classes) or None
        )
        origin = repository.resolve().name if isinstance(repository, Path) else repository
        return _as_model(weights, described, origin)
    except UnsupportedSetting as error:
        raise ResnetkitError(f"Cannot use {repository}: {error}") from error
    except (KeyError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise ResnetkitError(
            f"Cannot use {repository}: {explain(error)}. `resnet info` lists some that work."
        ) from error


def _as_model(weights: adoption.Weights, described: Description, origin: str) -> Model:
    preprocessing = described.preprocessing
    if weights.grey and not adoption.treats_colours_alike(preprocessing):
        raise hub_settings.unsupported_preprocessing(
            "a mean and std for each colour, though its network is for grey"
        )
    names = described.classes if weights.outputs else []
    if weights.outputs == 1000 and (not names or names[0].startswith("tench")):
        names = list(class_names.imagenet().values())
    classes = tuple(names or class_names.numbered(weights.outputs))
    model = adoption.as_model(
        weights, classes, preprocessing, origin, described.multilabel and bool(classes)
    )
    if model.card.thresholds and described.thresholds:
        if len(described.thresholds) != len(classes):
            raise ValueError("it does not have one threshold for each class")
        return replace(model, card=model.card.changed(thresholds=described.thresholds))
    return model
