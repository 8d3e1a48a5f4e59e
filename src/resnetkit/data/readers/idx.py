"""IDX files, as MNIST and its relatives use, gzipped or not."""

import gzip
import hashlib
import math
import re
import struct
import zlib
from pathlib import Path

import numpy as np

from resnetkit.core.errors import ResnetkitError, listing
from resnetkit.data import classes
from resnetkit.data.dataset import Dataset, Split
from resnetkit.data.readers.claims import Claim, Request, by_signature

MAX_BYTES = 2**31
FILE_NAME = re.compile(
    r"(?:[^.].*[-_])?(train|t10k|test)[-_](images|labels)[-.]idx[13][-.]ubyte(\.gz)?", re.IGNORECASE
)
# IDX carries no names, so a set is known by the SHA-256 of a split's labels.
KNOWN_LABELS = dict.fromkeys(
    (
        "657fbd221bfc9f4198cc14b5619cc33ec57c58dd0e47af4d99d6650759e869a7",
        "3d0e6c6ea990b53b6f8f500a41cac93881d981b315f84578b7d915342ade01e9",
        "b88cbc3654358b196d139d2ed7b49b8c67faa2d80527aab30328e72e5984741e",  # the demo's sample
    ),
    classes.FASHION_MNIST,
)


def claim(path: Path, request: Request) -> Claim | None:
    return by_signature("IDX", "files of images and labels, as MNIST has", path, read)


def read(folder: Path) -> Dataset | None:
    found: dict[tuple[str, str], Path] = {}
    for path in sorted(folder.iterdir()):
        if (match := FILE_NAME.fullmatch(path.name)) and path.is_file():
            role = ("train" if match[1].lower() == "train" else "test", match[2].lower())
            first = found.setdefault(role, path)
            if path.name not in (first.name, first.name + ".gz"):
                raise ResnetkitError(
                    f"{folder} holds two IDX sets: {listing([first.name, path.name])}. Keep one there."
                )
    if not found:
        return None
    splits, names = {}, None
    for split in sorted({split for split, _ in found}, reverse=True):
        for kind in ("images", "labels"):
            if (split, kind) not in found:
                raise ResnetkitError(
                    f"{folder} lacks the IDX file of {split} {kind}. Put it beside the others."
                )
        images, labels = (
            _read_array(found[split, "images"], 3),
            _read_array(found[split, "labels"], 1),
        )
        if len(images) != len(labels):
            raise ResnetkitError(
                f"{found[split, 'images']} has {len(images):,} images, but there are {len(labels):,} labels. "
                "Use two files from the same set."
            )
        names = names or KNOWN_LABELS.get(hashlib.sha256(labels.data).hexdigest())
        splits[split] = Split.of_pixels(split, np.repeat(images[..., None], 3, axis=3), labels)
    count = 1 + max(int(split.labels.max()) for split in splits.values())
    if names and count <= len(names):
        return Dataset(folder, names, splits, small_images=True)
    return Dataset(folder, classes.numbered(count), splits, mirrorable=False, small_images=True)


def _read_array(path: Path, dimensions: int) -> np.ndarray:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            magic, *shape = struct.unpack(f">{1 + dimensions}I", file.read(4 + 4 * dimensions))
            if magic != 0x800 + dimensions:
                raise ValueError(f"it does not start like {dimensions}-dimensional bytes")
            size = math.prod(shape)
            if not 0 < size <= MAX_BYTES:
                raise ValueError(
                    f"its header promises {size:,} bytes, and the limit is 1 to {MAX_BYTES:,}"
                )
            content = file.read(size + 1)
        if len(content) != size:
            raise ValueError(f"it does not hold the {size:,} bytes that its header promises")
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        raise ResnetkitError(
            f"{path} is not a whole IDX file: {error}. Download it again."
        ) from error
    return np.frombuffer(content, np.uint8).reshape(shape)
