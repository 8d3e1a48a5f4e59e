"""From MODEL, in any of its forms, to a model with its weights.

MODEL is one of these:

    an architecture's name  resnet50               the pretrained weights that WEIGHTS lists for it
    a published file's name coco                   one of torchvision's files, in PUBLISHED
    a file                  model.safetensors      ours; for `load_for_features`, any checkpoint
    a folder                runs/photos-1          a run, or a copy of a hub repository
    a hub id                timm/resnet50.a1_in1k
"""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from resnetkit.config import architectures
from resnetkit.core import downloads
from resnetkit.core.errors import ResnetkitError
from resnetkit.core.files import PathLike
from resnetkit.core.progress import Reporter
from resnetkit.results import runs
from resnetkit.weights import conversion, file, hub
from resnetkit.weights.header import is_export, no_such_model
from resnetkit.weights.hub_settings import CONFIG_FILE

IN_PACKAGE = "in the package"  # as NAME.safetensors beside this file
# Where the weights that each architecture's name stands for are. A released name keeps its weights.
# For the later variants, these are timm's own defaults.
WEIGHTS = {
    "resnet18": "timm/resnet18.a1_in1k",
    "resnet34": "timm/resnet34.a1_in1k",
    "resnet50": "timm/resnet50.a1_in1k",
    "resnet101": "timm/resnet101.a1_in1k",
    "resnet152": "timm/resnet152.a1_in1k",
    "resnet18d": "timm/resnet18d.ra2_in1k",
    "resnet34d": "timm/resnet34d.ra2_in1k",
    "resnet50d": "timm/resnet50d.ra2_in1k",
    "resnet101d": "timm/resnet101d.ra2_in1k",
    "resnet26d": "timm/resnet26d.bt_in1k",
    "resnext50_32x4d": "timm/resnext50_32x4d.a1h_in1k",
    "resnext101_32x8d": "timm/resnext101_32x8d.tv_in1k",
    "resnext101_64x4d": "timm/resnext101_64x4d.c1_in1k",
    "wide_resnet50_2": "timm/wide_resnet50_2.racm_in1k",
    "wide_resnet101_2": "timm/wide_resnet101_2.tv_in1k",
    "seresnet50": "timm/seresnet50.a1_in1k",
    "seresnext26d_32x4d": "timm/seresnext26d_32x4d.bt_in1k",
    "seresnext50_32x4d": "timm/seresnext50_32x4d.racm_in1k",
    "resnet50_clip": "timm/resnet50_clip.openai",
    "resnet50_clip_gap": "timm/resnet50_clip.openai",
    "cifar-resnet20": IN_PACKAGE,
    "cifar-resnet56": IN_PACKAGE,
    "cifar-plain20": IN_PACKAGE,
    "cifar-plain56": IN_PACKAGE,
}


@dataclass(frozen=True)
class PublishedFile:
    title: str
    remote: downloads.RemoteFile


PUBLISHED = {
    "coco": PublishedFile(
        "torchvision's Mask R-CNN v2, a ResNet-50 trained on COCO's 80 classes",
        downloads.RemoteFile(
            "https://download.pytorch.org/models/maskrcnn_resnet50_fpn_v2_coco-73cbd019.pth",
            "sha256",
            "73cbd019",
        ),
    )
}

FILE_SUFFIXES = (".safetensors", ".pt", ".pth", ".th", ".bin", ".ckpt", ".tar", ".pkl", ".onnx")
_BARE_NAME = re.compile(r"[\w.-]*")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


# What MODEL is


def is_architecture(model: PathLike) -> bool:
    """Return whether `model` is a bare name, rather than a place where weights are.

    The name need not be a known one. A folder of images with the same name does not hide it.
    """
    text = os.fspath(model)
    looks_like_name = bool(_BARE_NAME.fullmatch(text)) and not text.endswith(FILE_SUFFIXES)
    return looks_like_name and not _holds_weights(Path(text))


def is_published(model: PathLike) -> bool:
    """Return whether `model` names one of torchvision's files."""
    return os.fspath(model) in PUBLISHED and is_architecture(model)


def has_backbone(model: PathLike) -> bool:
    """Return whether `model` gives weights for a detector to start from."""
    return not is_architecture(model) or is_published(model) or source(model) is not None


def source(architecture: PathLike) -> str | None:
    """Return where the weights that an architecture's name stands for are, if it has any."""
    return WEIGHTS.get(_catalogue_name(architecture))


def _holds_weights(path: Path) -> bool:
    return (
        path.is_file()
        or (path / runs.MODEL_FILE).is_file()
        or (path / CONFIG_FILE).is_file()
        or runs.Run(path).started
    )


def _catalogue_name(architecture: PathLike) -> str:
    """Return the name without the suffixes that its family's weights have anyway."""
    name = architectures.parse(os.fspath(architecture)).name
    if name.startswith("cifar-"):
        return name.removesuffix("-a")
    return name.removesuffix("-v1.5").removesuffix("-b")


# Loading it


def load(
    model: PathLike,
    reporter: Reporter,
    build: file.Builder[Any] = file.plain_network,
    backbone: bool = False,
) -> file.Model[Any]:
    """Return the model that MODEL names. Refuse one without classes, unless `backbone` is set."""
    loaded = _load_any_form(os.fspath(model), reporter, build)
    if not (loaded.card.classes or backbone):
        raise ResnetkitError(
            f"{model} is a backbone, with no last layer, so it has no classes to give. "
            f"Train it first: resnet train DATA --model {model}"
        )
    return loaded


def load_for_features(
    model: PathLike, reporter: Reporter, build: file.Builder[Any], detector: bool = False
) -> file.Model[Any]:
    """Return a model for a caller that needs no classes, so MODEL may also be any checkpoint.

    A checkpoint gives only its backbone, unless it is a detector and the caller takes a `detector`.
    """
    path = Path(model)
    if is_published(model):
        return _load_published(os.fspath(model), reporter, detector)
    if path.is_file() and not is_export(path) and not file.is_model_file(path):
        return conversion.starting_point(path, reporter, detector)
    return load(model, reporter, build, backbone=True)


def _load_any_form(model: str, reporter: Reporter, build: file.Builder[Any]) -> file.Model[Any]:
    path = Path(model)
    if is_published(model):
        return _load_published(model, reporter, detector=True)
    # A folder that is not named like our weights gets the message for a folder. Path("") is ".".
    means_folder = model != "" and path.is_dir() and model not in WEIGHTS
    if is_architecture(model) and not means_folder:
        return _load_pretrained(architectures.parse(model), reporter)
    if path.is_file():
        if is_export(path):
            raise ResnetkitError(
                f"{path} is an export, which can only label images. "
                "Give the model that it came from."
            )
        return file.load(path, build)
    if path.is_dir():
        return _load_folder(path, reporter, build)
    # A mistyped path must not be sent to the hub as a name.
    has_local_parent = path.parent.is_dir() or path.parent == runs.DEFAULT_PARENT
    if has_local_parent or model.endswith(FILE_SUFFIXES) or not _HUB_ID.fullmatch(model):
        raise no_such_model(model)
    return hub.load(model, reporter)


def _load_folder(folder: Path, reporter: Reporter, build: file.Builder[Any]) -> file.Model[Any]:
    run = runs.Run(folder)
    if (folder / CONFIG_FILE).is_file() and not run.started:
        return hub.load_folder(folder, reporter)
    if run.model.is_file():
        return file.load(run.model, build)
    if run.started:
        remedy = "Finish it with `resnet train ... --resume`."
    else:
        remedy = "Give a run folder or a model file."
    raise ResnetkitError(f"{folder} holds no {runs.MODEL_FILE}. {remedy}")


def _load_pretrained(spec: architectures.Architecture, reporter: Reporter) -> file.Model:
    """Return the weights that an architecture's name stands for."""
    name = spec.name
    place = source(name)
    if place is None:
        raise ResnetkitError(
            f"There are no pretrained weights for {name}, only for the names that `resnet info` "
            f"lists. To train it from scratch: resnet train DATA --model {name} --recipe paper"
        )
    if place == IN_PACKAGE:
        reporter.note(
            f"{name} stands for the weights in the package, which know CIFAR-10's ten classes at "
            "32 px."
        )
        return file.load(Path(__file__).with_name(f"{_catalogue_name(name)}.safetensors"))
    # One repository serves both of CLIP's poolings, so there the name decides the architecture.
    model = hub.load(place, reporter, spec if name in architectures.CLIP_NAMES else None)
    variant = "" if model.card.architecture == name else f", a {model.card.architecture}"
    reporter.note(f"{name} stands for the weights {place}{variant}.")
    return model


def _load_published(name: str, reporter: Reporter, detector: bool) -> file.Model[Any]:
    """Return one of torchvision's files, which is kept where torchvision itself keeps it."""
    published = PUBLISHED[name]
    folder = Path(torch.hub.get_dir(), "checkpoints")
    (path,) = downloads.fetch(f"the weights '{name}'", [published.remote], folder, reporter)
    # What conversion has to assume is known to hold for these files, so its notes are left out.
    model = conversion.starting_point(path, Reporter(), detector)
    part = "" if detector else "the backbone of "
    reporter.note(f"{name} stands for {part}{published.title}.")
    return model
