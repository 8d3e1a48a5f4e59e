"""From MODEL, in any of its forms, to weights."""

import os
import re
from pathlib import Path
from typing import Any

from resnetkit.config import architectures
from resnetkit.core.errors import ResnetkitError
from resnetkit.core.files import PathLike
from resnetkit.core.progress import Reporter
from resnetkit.results import runs
from resnetkit.weights import conversion, downloads, file, hub, published
from resnetkit.weights.header import is_export, no_such_model

IN_PACKAGE = "in the package"  # as NAME.safetensors beside this file
# For the later variants these are timm's own defaults.
TIMM_TAGS = {
    **{f"resnet{depth}": "a1_in1k" for depth in architectures.TABLE_1},
    **{f"resnet{depth}d": "ra2_in1k" for depth in (18, 34, 50, 101)},
    "resnet26d": "bt_in1k",
    "resnext50_32x4d": "a1h_in1k",
    "resnext101_32x8d": "tv_in1k",
    "resnext101_64x4d": "c1_in1k",
    "wide_resnet50_2": "racm_in1k",
    "wide_resnet101_2": "tv_in1k",
    "seresnet50": "a1_in1k",
    "seresnext26d_32x4d": "bt_in1k",
    "seresnext50_32x4d": "racm_in1k",
}
# Where the weights that each name stands for are: a hub repository, or here.
WEIGHTS = {name: f"timm/{name}.{tag}" for name, tag in TIMM_TAGS.items()} | {
    **dict.fromkeys(("resnet50_clip", "resnet50_clip_gap"), "timm/resnet50_clip.openai"),
    **dict.fromkeys(
        ("cifar-resnet20", "cifar-resnet56", "cifar-plain20", "cifar-plain56"), IN_PACKAGE
    ),
}
FILE_SUFFIXES = (".safetensors", ".pt", ".pth", ".th", ".bin", ".ckpt", ".tar", ".pkl", ".onnx")


def is_architecture(model: PathLike) -> bool:
    """Whether `model` is a bare name rather than a place where weights are."""
    text = os.fspath(model)
    return (
        bool(re.fullmatch(r"[\w.-]*", text))
        and not text.endswith(FILE_SUFFIXES)
        and not _holds_weights(Path(text))
    )


def _holds_weights(path: Path) -> bool:
    return (
        path.is_file()
        or any((path / name).is_file() for name in (runs.MODEL_FILE, downloads.CONFIG))
        or runs.Run(path).started
    )


def is_published(model: PathLike) -> bool:
    """Whether `model` names one of torchvision's files. A folder of images with the same name does not hide it."""
    return os.fspath(model) in published.NAMED and is_architecture(model)


def has_backbone(model: PathLike) -> bool:
    """Whether `model` gives weights for a detector to start from."""
    return not is_architecture(model) or is_published(model) or _entry(model) in WEIGHTS


def source(architecture: PathLike) -> str | None:
    """Where the weights that an architecture's name stands for are, if it has any."""
    return WEIGHTS.get(_entry(architecture))


def load(
    model: PathLike,
    reporter: Reporter,
    build: file.Builder[Any] = file.plain_network,
    backbone: bool = False,
) -> file.Model[Any]:
    """A model without classes is refused, unless the caller says that a `backbone` will do."""
    loaded = _load(model, reporter, build)
    if not (loaded.card.classes or backbone):
        raise ResnetkitError(
            f"{model} is a backbone, with no last layer, so it has no classes to give. "
            f"Train it first: resnet train DATA --model {model}"
        )
    return loaded


def load_for_features(
    model: PathLike, reporter: Reporter, build: file.Builder[Any], detector: bool = False
) -> file.Model[Any]:
    """For a caller that needs no classes, and so can also take a backbone or another library's checkpoint.

    Of a checkpoint it gets only the backbone, unless it can use a `detector`.
    """
    path = Path(model)
    if is_published(model):
        return _published(os.fspath(model), reporter, detector)
    if path.is_file() and not is_export(path) and not file.is_model_file(path):
        return conversion.starting_point(path, reporter, detector)
    return load(model, reporter, build, backbone=True)


def _load(model: PathLike, reporter: Reporter, build: file.Builder[Any]) -> file.Model[Any]:
    text, path = os.fspath(model), Path(model)
    if is_published(text):
        return _published(text, reporter, detector=True)
    if is_architecture(text) and not (text and path.is_dir() and text not in WEIGHTS):
        return _catalogued(architectures.parse(text).name, reporter)
    if path.is_file() and is_export(path):
        raise ResnetkitError(
            f"{path} is an export, which can only label images. Give the model that it came from."
        )
    if path.is_file():
        return file.load(path, build)
    if path.is_dir():
        run = runs.Run(path)
        if (path / downloads.CONFIG).is_file() and not run.started:
            return hub.load(path, reporter)
        if not run.model.is_file():
            remedy = (
                "Finish it with `resnet train ... --resume`"
                if run.started
                else "Give a run folder or a model file"
            )
            raise ResnetkitError(f"{path} holds no {runs.MODEL_FILE}. {remedy}.")
        return file.load(run.model, build)
    # A mistyped path must not be sent to the hub as a name.
    local = (
        path.parent.is_dir() or path.parent == runs.DEFAULT_PARENT or text.endswith(FILE_SUFFIXES)
    )
    if local or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", text):
        raise no_such_model(text)
    return hub.load(text, reporter)


def _published(name: str, reporter: Reporter, detector: bool) -> file.Model[Any]:
    """What `convert` has to assume is known to hold for these files, so its notes are left out."""
    model = conversion.starting_point(published.fetch(name, reporter), Reporter(), detector)
    reporter.note(
        f"{name} stands for {'' if detector else 'the backbone of '}{published.NAMED[name].title}."
    )
    return model


def _entry(architecture: PathLike) -> str:
    """The name without the suffixes that its family's weights have anyway."""
    name = architectures.parse(os.fspath(architecture)).name
    return (
        name.removesuffix("-a")
        if name.startswith("cifar-")
        else name.removesuffix("-v1.5").removesuffix("-b")
    )


def _catalogued(name: str, reporter: Reporter) -> file.Model:
    repository = source(name)
    if repository is None:
        raise ResnetkitError(
            f"There are no pretrained weights for {name}, only for the names that `resnet info` lists. "
            f"To train it from scratch: resnet train DATA --model {name} --recipe paper"
        )
    if repository == IN_PACKAGE:
        reporter.note(
            f"{name} stands for the weights in the package, which know CIFAR-10's ten classes at 32 px."
        )
        return file.load(Path(__file__).with_name(f"{_entry(name)}.safetensors"))
    model = hub.load(
        repository,
        reporter,
        architectures.parse(name) if name in architectures.CLIP_NAMES else None,
    )
    variant = "" if model.card.architecture == name else f", a {model.card.architecture}"
    reporter.note(f"{name} stands for the weights {repository}{variant}.")
    return model
