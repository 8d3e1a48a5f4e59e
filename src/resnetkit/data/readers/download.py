"""The data sets that DATA can name, fetched once and verified on every use."""

import hashlib
import http.client
import os
import tarfile
import tempfile
import urllib.request
from dataclasses import dataclass
from pathlib import Path

from resnetkit.core.errors import ResnetkitError
from resnetkit.core.files import write_atomically
from resnetkit.core.progress import Reporter

TIMEOUT_SECONDS = 20


@dataclass(frozen=True)
class Download:
    url: str
    files: dict[str, str]  # name to published MD5


def _idx(url: str, *checksums: str) -> Download:
    names = [
        f"{split}-{kind}-ubyte.gz"
        for split in ("train", "t10k")
        for kind in ("images-idx3", "labels-idx1")
    ]
    return Download(url, dict(zip(names, checksums, strict=True)))


TORONTO = "https://www.cs.toronto.edu/~kriz/"
DOWNLOADS = {
    "cifar10": Download(TORONTO, {"cifar-10-python.tar.gz": "c58f30108f718f92721af3b95e74349a"}),
    "cifar100": Download(TORONTO, {"cifar-100-python.tar.gz": "eb9058c3a382ffc7106e4002c42a8d85"}),
    "mnist": _idx(
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        "f68b3c2dcbeaaa9fbdd348bbdeb94873",
        "d53e105ee54ea40749a09fcbcd1e9432",
        "9fb629c4189551a2d022fa330f9573f3",
        "ec29112dd5afa0611ce80d1b7f02629c",
    ),
    "fashion-mnist": _idx(
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
        "25c81989df183df01b3e8a0aad5dffbe",
        "bef4ecab320f06d8554ea6380940ec79",
        "bb300cfdad3c16e7a12a480ee83cd310",
    ),
}


def fetch(name: str, reporter: Reporter) -> Path:
    """The folder that holds the named set, ready for the layout readers."""
    source = DOWNLOADS[name]
    folder = Path(os.environ.get("RESNETKIT_HOME") or Path.home() / ".cache" / "resnetkit") / name
    for file, checksum in source.files.items():
        path = folder / file
        if path.exists():
            if _md5(path.read_bytes()) != checksum:
                raise ResnetkitError(
                    f"{path} fails its checksum. Delete it to download it again; or, to use your own copy of the "
                    "data, give its folder as DATA."
                )
            continue
        try:
            content = _download(source.url + file, file, reporter)
            if _md5(content) != checksum:
                raise OSError(f"what arrived for {file} fails its checksum")
        except (OSError, http.client.HTTPException) as error:
            wanted = "".join(
                f"\n  {source.url}{file}" for file in source.files if not (folder / file).exists()
            )
            raise ResnetkitError(
                f"Cannot download {name} ({error}). Fetch these elsewhere and put them in {folder}:{wanted}"
            ) from error
        write_atomically(path, content)
    return _unpack(path) if path.name.endswith(".tar.gz") else folder


def _md5(content: bytes) -> str:
    return hashlib.md5(content, usedforsecurity=False).hexdigest()


def _download(url: str, name: str, reporter: Reporter) -> bytes:
    content = bytearray()
    with urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response:
        while chunk := response.read(1 << 18):
            content += chunk
            reporter.advance(
                f"downloading {name}", len(content), int(response.headers.get("Content-Length", 0))
            )
    return bytes(content)


def _unpack(archive: Path) -> Path:
    target = archive.with_name("unpacked")
    if not target.exists():
        with (
            tempfile.TemporaryDirectory(dir=archive.parent) as scratch,
            tarfile.open(archive) as tar,
        ):
            # Python before 3.11.4 has no extraction filters. The archive has passed its checksum in any case.
            tar.extraction_filter = getattr(tarfile, "data_filter", None)
            tar.extractall(Path(scratch, "whole"))
            Path(scratch, "whole").rename(target)
    return target
