"""IDX files, as MNIST and its relatives use, gzipped or not."""

import gzip
import hashlib
import math
import re
import struct
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from resnetkit.core.errors import ResnetkitError, listing
from resnetkit.data import classes as class_names
from resnetkit.data.dataset import Dataset, Split
from resnetkit.data.formats.protocol import Confidence, Format, FormatMatch
from resnetkit.data.pipeline.records import Request
from resnetkit.data.tree import Tree

LAYOUT = "IDX"
DESCRIPTION = "files of images and labels, as MNIST has"
MAX_BYTES = 2**31
FILE_NAME = re.compile(
    r"(?:.*[-_])?(?P<split>train|t10k|test)[-_](?P<kind>images|labels)[-.]idx[13][-.]ubyte(\.gz)?",
    re.IGNORECASE,
)
MAGIC_OF_BYTES = 0x800  # to which the number of dimensions is added
# IDX carries no names, so Fashion-MNIST is known by the SHA-256 of a split's labels.
FASHION_MNIST_LABELS = (
    "657fbd221bfc9f4198cc14b5619cc33ec57c58dd0e47af4d99d6650759e869a7",
    "3d0e6c6ea990b53b6f8f500a41cac93881d981b315f84578b7d915342ade01e9",
    "b88cbc3654358b196d139d2ed7b49b8c67faa2d80527aab30328e72e5984741e",  # the demo's sample
)


def detect(tree: Tree, request: Request) -> FormatMatch | None:
    candidates = [] if tree.file else tree.files("", "ubyte", "ubyte.gz")
    files = list(filter(FILE_NAME.fullmatch, candidates))
    return FormatMatch(tree, files, False, Confidence.SIGNATURE, DESCRIPTION) if files else None


def read(match: FormatMatch, request: Request) -> Dataset:
    folder = match.tree.root
    splits, is_fashion = {}, False
    for split, files in _files_by_split(folder, match.files).items():
        for kind in ("images", "labels"):
            if kind not in files:
                raise ResnetkitError(
                    f"{folder} lacks the IDX file of {split} {kind}. Put it beside the others."
                )
        images = _read_array(folder / files["images"], dimensions=3)
        labels = _read_array(folder / files["labels"], dimensions=1)
        if len(images) != len(labels):
            raise ResnetkitError(
                f"{folder / files['images']} has {len(images):,} images, but there are "
                f"{len(labels):,} labels. Use two files from the same set."
            )
        is_fashion |= hashlib.sha256(labels.data).hexdigest() in FASHION_MNIST_LABELS
        splits[split] = Split.of_pixels(split, np.repeat(images[..., None], 3, axis=3), labels)

    class_count = 1 + max(int(split.labels.max()) for split in splits.values())
    is_fashion &= class_count <= len(class_names.FASHION_MNIST)
    classes = class_names.FASHION_MNIST if is_fashion else class_names.numbered(class_count)
    # Other sets in this format are of digits and letters, which must not be mirrored.
    return Dataset(folder, classes, splits, mirrorable=is_fashion, small_images=True, layout=LAYOUT)


FORMAT = Format("idx", LAYOUT, DESCRIPTION, detect, read)


def _files_by_split(folder: Path, names: Sequence[str]) -> dict[str, dict[str, str]]:
    """Return each split's file of images and of labels."""
    by_split: dict[str, dict[str, str]] = {"train": {}, "test": {}}
    for match in filter(None, map(FILE_NAME.fullmatch, names)):
        split = "train" if match["split"].lower() == "train" else "test"
        first = by_split[split].setdefault(match["kind"].lower(), match[0])
        if match[0] not in (first, f"{first}.gz"):
            raise ResnetkitError(
                f"{folder} holds two IDX sets: {listing([first, match[0]])}. Keep one there."
            )
    return {split: files for split, files in by_split.items() if files}


def _read_array(path: Path, dimensions: int) -> np.ndarray:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            magic, *shape = struct.unpack(f">{1 + dimensions}I", file.read(4 + 4 * dimensions))
            if magic != MAGIC_OF_BYTES + dimensions:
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
        message = f"{path} is not a whole IDX file: {error}. Download it again."
        raise ResnetkitError(message) from error
    return np.frombuffer(content, np.uint8).reshape(shape)
