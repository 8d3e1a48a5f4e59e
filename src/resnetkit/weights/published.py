"""Files that torchvision publishes, kept where it keeps them, and verified on every use."""

from dataclasses import dataclass
from pathlib import Path

import torch

from resnetkit.core import downloads
from resnetkit.core.progress import Reporter


@dataclass(frozen=True)
class Published:
    title: str
    url: str
    sha256: str  # its first digits, which are all that torchvision gives


NAMED = {
    "coco": Published(
        "torchvision's Mask R-CNN v2, a ResNet-50 trained on COCO's 80 classes",
        "https://download.pytorch.org/models/maskrcnn_resnet50_fpn_v2_coco-73cbd019.pth",
        "73cbd019",
    )
}


def sha256(path: Path) -> str:
    return downloads.checksum_of(path, "sha256")


def fetch(name: str, reporter: Reporter) -> Path:
    remote = downloads.RemoteFile(NAMED[name].url, "sha256", NAMED[name].sha256)
    folder = Path(torch.hub.get_dir(), "checkpoints")
    return downloads.fetch(f"the weights '{name}'", [remote], folder, reporter)[0]
