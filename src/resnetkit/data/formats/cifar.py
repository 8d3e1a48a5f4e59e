"""CIFAR-10 and CIFAR-100, in the binary and the Python release."""

import contextlib
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from resnetkit.core import pickles
from resnetkit.core.errors import ResnetkitError
from resnetkit.data import classes as class_names
from resnetkit.data.dataset import Dataset, Split
from resnetkit.data.formats.protocol import Confidence, Format, FormatMatch
from resnetkit.data.pipeline.records import Request
from resnetkit.data.tree import Tree

LAYOUT = "CIFAR"
IMAGE_BYTES = 3 * 32 * 32


@dataclass(frozen=True)
class Release:
    train: tuple[str, ...]
    test: str
    names: str  # the file that names the classes
    class_count: int

    @property
    def is_binary(self) -> bool:
        return self.test.endswith(".bin")

    @property
    def key_prefix(self) -> str:
        """What starts the keys of the pickles. CIFAR-100 has coarse labels too."""
        return "" if self.class_count == 10 else "fine_"


BATCHES = [f"data_batch_{number}" for number in range(1, 6)]
RELEASES = (
    Release(tuple(f"{name}.bin" for name in BATCHES), "test_batch.bin", "batches.meta.txt", 10),
    Release(tuple(BATCHES), "test_batch", "batches.meta", 10),
    Release(("train.bin",), "test.bin", "fine_label_names.txt", 100),
    Release(("train",), "test", "meta", 100),
)


def detect(tree: Tree, request: Request) -> FormatMatch | None:
    if tree.file:
        return None
    for release in RELEASES:
        files = list(filter(tree.has_file, (*release.train, release.test)))
        if files:
            return FormatMatch(tree, files, False, Confidence.SIGNATURE, "batch files")
    return None


def read(match: FormatMatch, request: Request) -> Dataset:
    folder = match.tree.root
    release = next(option for option in RELEASES if match.files[0] in (*option.train, option.test))
    splits = {}
    for split, names in (("train", release.train), ("test", (release.test,))):
        if set(names).isdisjoint(match.files):
            continue
        pixels, labels = zip(*(_read_batch(folder / name, release) for name in names), strict=True)
        lengths = [len(batch) for batch in labels]
        if min(lengths) < max(lengths):
            raise _damaged(folder / names[np.argmin(lengths)], "it is shorter than the rest")
        splits[split] = Split.of_pixels(split, np.concatenate(pixels), np.concatenate(labels))
    classes = _class_names(folder / release.names, release)
    return Dataset(folder, classes, splits, small_images=True, layout=LAYOUT)


FORMAT = Format("cifar", LAYOUT, "the batch files of CIFAR-10 or CIFAR-100", detect, read)


def _damaged(path: Path, reason: str) -> ResnetkitError:
    return ResnetkitError(
        f"{path} is not a whole CIFAR file: {reason}. Unpack or download it again."
    )


@contextlib.contextmanager
def _naming_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise _damaged(path, "it is missing") from error
    except Exception as error:  # a damaged pickle raises nearly any type
        raise _damaged(path, str(error) or type(error).__name__) from error


def _read_batch(path: Path, release: Release) -> tuple[np.ndarray, np.ndarray]:
    """Return uint8 (N, 32, 32, 3) and the labels."""
    with _naming_damage(path):
        if release.is_binary:
            planes, labels = _binary_batch(path, label_bytes=1 if release.class_count == 10 else 2)
        else:
            batch = _unpickle(path)
            planes = _array_bytes(batch["data"])
            labels = np.array(batch[f"{release.key_prefix}labels"], dtype=np.int64)
        if labels.min() < 0 or labels.max() >= release.class_count:
            raise ValueError(f"it has labels outside 0 to {release.class_count - 1}")
        pixels = planes.reshape(len(labels), 3, 32, 32).transpose(0, 2, 3, 1)
        return np.ascontiguousarray(pixels), labels


def _binary_batch(path: Path, label_bytes: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the planes and labels of records that each have their finest label, then pixels."""
    content, record_bytes = np.fromfile(path, np.uint8), label_bytes + IMAGE_BYTES
    if not len(content) or len(content) % record_bytes:
        raise ValueError(
            f"its {len(content):,} bytes are no multiple of the {record_bytes:,} in a record"
        )
    records = content.reshape(-1, record_bytes)
    return records[:, label_bytes:], records[:, label_bytes - 1]


def _class_names(path: Path, release: Release) -> tuple[str, ...]:
    if release.class_count == 10 and not path.exists():
        return class_names.CIFAR_10
    with _naming_damage(path):
        if release.is_binary:
            names = path.read_text(encoding="utf-8-sig").split()
        else:
            names = _unpickle(path)[f"{release.key_prefix}label_names"]
        if len(names) != release.class_count or len(set(names)) < len(names):
            raise ValueError(f"it should name {release.class_count} different classes")
        return tuple(str(name) for name in names)


def _unpickle(path: Path) -> Any:
    """Return a pickle's plain values, without calling any code that it names."""

    def stand_in(name: str, arguments: Sequence[Any]) -> Any:
        if name == "encode":  # how Python 3 writes bytes in the old protocols
            return arguments[0]
        if name in ("_reconstruct", "dtype"):  # NumPy's
            return {"arguments": arguments}
        raise ValueError(f"it asks for {name}, and only plain arrays are read")

    return pickles.read(io.BytesIO(path.read_bytes()), stand_in)


def _array_bytes(pickled_array: Any) -> np.ndarray:
    _, _, dtype, is_fortran_order, content = pickled_array[pickles.ATTRIBUTES]
    if dtype["arguments"][0] != "u1" or is_fortran_order:
        raise ValueError("its pixels are not rows of bytes")
    if isinstance(content, str):
        content = content.encode("latin-1")
    return np.frombuffer(content, np.uint8)
