"""What MODEL names. This imports no torch, and `loading` gets the weights.

MODEL is one of these:

    an architecture's name  resnet50               the pretrained weights that WEIGHTS lists for it
    a detector's name       coco, detr             the weights that PUBLISHED lists for it
    a file                  model.safetensors      ours; to take features from, any checkpoint
    a folder                runs/photos-1          a run, or a copy of a hub repository
    a hub id                timm/resnet50.a1_in1k
"""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from resnetkit.config import architectures
from resnetkit.core import downloads
from resnetkit.core.files import PathLike
from resnetkit.results import runs
from resnetkit.weights.header import no_such_model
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

    @property
    def address(self) -> str:
        return self.remote.url


@dataclass(frozen=True)
class PublishedRepository:
    title: str
    address: str  # its hub id


PUBLISHED: dict[str, PublishedFile | PublishedRepository] = {
    "coco": PublishedFile(
        "torchvision's Mask R-CNN v2, a ResNet-50 trained on COCO's 80 classes",
        downloads.RemoteFile(
            "https://download.pytorch.org/models/maskrcnn_resnet50_fpn_v2_coco-73cbd019.pth",
            "sha256",
            "73cbd019",
        ),
    ),
    "detr": PublishedRepository(
        "DETR, a ResNet-50 and a transformer trained on COCO's 80 classes",
        "facebook/detr-resnet-50",
    ),
}

FILE_SUFFIXES = (".safetensors", ".pt", ".pth", ".th", ".bin", ".ckpt", ".tar", ".pkl", ".onnx")
_BARE_NAME = re.compile(r"[\w.-]*")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def is_architecture(model: PathLike) -> bool:
    """Return whether `model` is a bare name, rather than a place where weights are.

    The name need not be a known one. A folder of images with the same name does not hide it.
    """
    text = os.fspath(model)
    looks_like_name = bool(_BARE_NAME.fullmatch(text)) and not text.endswith(FILE_SUFFIXES)
    return looks_like_name and not _holds_weights(Path(text))


def is_published(model: PathLike) -> bool:
    """Return whether `model` names one of the PUBLISHED detectors."""
    return os.fspath(model) in PUBLISHED and is_architecture(model)


def has_backbone(model: PathLike) -> bool:
    """Return whether `model` gives weights for a detector to start from."""
    return not is_architecture(model) or is_published(model) or source(model) is not None


def source(architecture: PathLike) -> str | None:
    """Return where the weights that an architecture's name stands for are, if it has any."""
    return WEIGHTS.get(_catalogue_name(architecture))


def packaged_file(architecture: PathLike) -> Path:
    """Return the model file of an architecture whose `source` is IN_PACKAGE."""
    return Path(__file__).with_name(f"{_catalogue_name(architecture)}.safetensors")


def refuse_unknown(model: PathLike) -> None:
    """Stop unless `model` is a path that exists, a known name, or could be a hub id."""
    text, path = os.fspath(model), Path(model)
    if path.is_file() or path.is_dir() or is_published(text):
        return
    if is_architecture(text):
        architectures.parse(text)
        return
    # A mistyped path must not be sent to the hub as a name.
    has_local_parent = path.parent.is_dir() or path.parent == runs.DEFAULT_PARENT
    if has_local_parent or text.endswith(FILE_SUFFIXES) or not _HUB_ID.fullmatch(text):
        raise no_such_model(text)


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
