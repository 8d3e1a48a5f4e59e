"""Files that torchvision publishes, kept where it keeps them, and verified on every use."""

import hashlib
import http.client
import tempfile
import urllib.request
from dataclasses import dataclass
from pathlib import Path

import torch

from resnetkit.core.errors import ResnetkitError
from resnetkit.core.files import writing
from resnetkit.core.progress import Reporter
from resnetkit.weights.saving import removing_new_folders_on_failure

TIMEOUT_SECONDS = 20
MAX_BYTES = 500 * 10**6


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
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def fetch(name: str, reporter: Reporter) -> Path:
    entry = NAMED[name]
    path = Path(torch.hub.get_dir(), "checkpoints", entry.url.rpartition("/")[2])
    if path.is_file():
        if not sha256(path).startswith(entry.sha256):
            raise ResnetkitError(f"{path} fails its checksum. Delete it to download it again.")
        return path
    reporter.note(f"Downloading {entry.url}. It is kept in {path.parent} for next time.")
    with removing_new_folders_on_failure(path), writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            try:
                _download(entry, Path(scratch, path.name), reporter)
            except (OSError, http.client.HTTPException) as error:
                raise ResnetkitError(
                    f"Cannot download the weights '{name}' ({error}). Fetch {entry.url} elsewhere, "
                    f"and put it in {path.parent}."
                ) from error
            Path(scratch, path.name).replace(path)
    return path


def _download(entry: Published, target: Path, reporter: Reporter) -> None:
    with (
        urllib.request.urlopen(entry.url, timeout=TIMEOUT_SECONDS) as response,
        target.open("wb") as stream,
    ):
        total = response.length or 0
        while stream.write(response.read(1 << 20)):
            if stream.tell() > MAX_BYTES:
                raise OSError(f"the server sends over {MAX_BYTES // 10**6} MB")
            reporter.advance(f"downloading {target.name}", stream.tell(), total)
    if not sha256(target).startswith(entry.sha256):
        raise OSError("what arrived fails its checksum")
