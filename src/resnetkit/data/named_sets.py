"""The data sets that DATA can name, which are downloaded once and verified on every use."""

import tarfile
import tempfile
from collections.abc import Sequence
from pathlib import Path

from resnetkit.core import downloads
from resnetkit.core.downloads import RemoteFile
from resnetkit.core.files import own_folder, rename, writable
from resnetkit.core.progress import Reporter

TORONTO = "https://www.cs.toronto.edu/~kriz/"
IDX_FILES = (
    "train-images-idx3-ubyte.gz",
    "train-labels-idx1-ubyte.gz",
    "t10k-images-idx3-ubyte.gz",
    "t10k-labels-idx1-ubyte.gz",
)


def _files(url: str, names: Sequence[str], *checksums: str) -> list[RemoteFile]:
    pairs = zip(names, checksums, strict=True)
    return [RemoteFile(url + name, "md5", checksum) for name, checksum in pairs]


NAMED_SETS = {
    "cifar10": _files(TORONTO, ["cifar-10-python.tar.gz"], "c58f30108f718f92721af3b95e74349a"),
    "cifar100": _files(TORONTO, ["cifar-100-python.tar.gz"], "eb9058c3a382ffc7106e4002c42a8d85"),
    "mnist": _files(
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        IDX_FILES,
        "f68b3c2dcbeaaa9fbdd348bbdeb94873",
        "d53e105ee54ea40749a09fcbcd1e9432",
        "9fb629c4189551a2d022fa330f9573f3",
        "ec29112dd5afa0611ce80d1b7f02629c",
    ),
    "fashion-mnist": _files(
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        IDX_FILES,
        "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
        "25c81989df183df01b3e8a0aad5dffbe",
        "bef4ecab320f06d8554ea6380940ec79",
        "bb300cfdad3c16e7a12a480ee83cd310",
    ),
}


def fetch(name: str, reporter: Reporter) -> Path:
    """Return the folder that holds a named set, ready to be read."""
    folder = own_folder(name)
    alternative = "To use your own copy of the data, give its folder as DATA."
    first, *_ = downloads.fetch(name, NAMED_SETS[name], folder, reporter, alternative)
    return _unpacked(first) if first.name.endswith(".tar.gz") else folder


def _unpacked(archive: Path) -> Path:
    target = archive.with_name("unpacked")
    if target.exists():
        return target
    writable(target)  # on Windows, tempfile tries for hours in a folder that cannot be written
    with tempfile.TemporaryDirectory(dir=archive.parent) as scratch, tarfile.open(archive) as tar:
        # Python before 3.11.4 has no extraction filters. The archive has passed its checksum.
        tar.extraction_filter = getattr(tarfile, "data_filter", None)
        tar.extractall(Path(scratch, "whole"))
        rename(Path(scratch, "whole"), target)
    return target
