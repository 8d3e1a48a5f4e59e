"""CIFAR-10 and CIFAR-100, in the binary and the Python release."""

import io
import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from resnetkit.core.errors import ResnetkitError
from resnetkit.data.classes import CIFAR_10
from resnetkit.data.dataset import Dataset, Split
from resnetkit.data.readers.claims import Claim, Request, by_signature

IMAGE_BYTES = 3 * 32 * 32


@dataclass(frozen=True)
class Release:
    train: tuple[str, ...]
    test: str
    names: str
    classes: int

    @property
    def binary(self) -> bool:
        return self.test.endswith(".bin")


RELEASES = (
    Release(
        tuple(f"data_batch_{n}.bin" for n in range(1, 6)), "test_batch.bin", "batches.meta.txt", 10
    ),
    Release(tuple(f"data_batch_{n}" for n in range(1, 6)), "test_batch", "batches.meta", 10),
    Release(("train.bin",), "test.bin", "fine_label_names.txt", 100),
    Release(("train",), "test", "meta", 100),
)


def claim(path: Path, request: Request) -> Claim | None:
    return by_signature("CIFAR", "batch files", path, read)


def read(folder: Path) -> Dataset | None:
    for release in RELEASES:
        files = {"train": release.train, "test": (release.test,)}
        present = {
            split: names
            for split, names in files.items()
            if any((folder / n).is_file() for n in names)
        }
        if not present:
            continue
        splits = {}
        for split, names in present.items():
            pixels, labels = zip(
                *(_read_batch(folder / name, release) for name in names), strict=True
            )
            if len({len(part) for part in labels}) > 1:
                raise _damaged(
                    folder / names[np.argmin([len(part) for part in labels])],
                    "it is shorter than the rest",
                )
            splits[split] = Split.of_pixels(split, np.concatenate(pixels), np.concatenate(labels))
        return Dataset(
            folder, _class_names(folder / release.names, release), splits, small_images=True
        )
    return None


def _damaged(path: Path, reason: str) -> ResnetkitError:
    return ResnetkitError(
        f"{path} is not a whole CIFAR file: {reason}. Unpack or download it again."
    )


def _read_batch(path: Path, release: Release) -> tuple[np.ndarray, np.ndarray]:
    if not path.is_file():
        raise _damaged(path, "it is missing")
    try:
        if release.binary:
            record = IMAGE_BYTES + (
                1 if release.classes == 10 else 2
            )  # CIFAR-100: coarse label, then fine label
            content = np.fromfile(path, np.uint8)
            if not len(content) or len(content) % record:
                raise ValueError(
                    f"its {len(content):,} bytes are no multiple of the {record:,} in a record"
                )
            records = content.reshape(-1, record)
            planes, labels = records[:, -IMAGE_BYTES:], records[:, -IMAGE_BYTES - 1]
        else:
            batch = _unpickle(path)
            labels = np.array(
                batch["labels" if release.classes == 10 else "fine_labels"], dtype=np.int64
            )
            planes = batch["data"].values
        if labels.min() < 0 or labels.max() >= release.classes:
            raise ValueError(f"it has labels outside 0 to {release.classes - 1}")
        return np.ascontiguousarray(
            planes.reshape(len(labels), 3, 32, 32).transpose(0, 2, 3, 1)
        ), labels
    except Exception as error:  # a damaged pickle raises nearly any type
        raise _damaged(path, str(error) or type(error).__name__) from error


def _class_names(path: Path, release: Release) -> tuple[str, ...]:
    if release.classes == 10 and not path.exists():
        return CIFAR_10
    try:
        if release.binary:
            names = path.read_text(encoding="utf-8-sig").split()
        else:
            names = _unpickle(path)["label_names" if release.classes == 10 else "fine_label_names"]
        if not len(names) == len(set(names)) == release.classes:
            raise ValueError(f"it should name {release.classes} different classes")
        return tuple(str(name) for name in names)
    except Exception as error:
        raise _damaged(path, getattr(error, "strerror", None) or str(error)) from error


class _Inert:
    """Stands in for NumPy's array and dtype while unpickling, so that no outside code is ever called."""

    def __init__(self, *arguments: object) -> None:
        self.arguments = arguments

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.state = state

    @property
    def values(self) -> np.ndarray:
        _, _, dtype, fortran_order, content = self.state
        if dtype.arguments[0] != "u1" or fortran_order:
            raise ValueError("its pixels are not rows of bytes")
        return np.frombuffer(
            content.encode("latin-1") if isinstance(content, str) else content, np.uint8
        )


class _ArraysOnly(pickle._Unpickler):
    """The one written in Python. In the C one, a damaged index can claim gigabytes."""

    def find_class(self, module: str, name: str) -> Any:
        if module.split(".")[0] == "numpy" and name in ("_reconstruct", "ndarray", "dtype"):
            return _Inert
        if (module, name) == (
            "_codecs",
            "encode",
        ):  # how Python 3 writes bytes in the old protocols
            return lambda text, encoding: text
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and only plain arrays are read")


def _unpickle(path: Path) -> dict[str, Any]:
    content = _ArraysOnly(io.BytesIO(path.read_bytes()), encoding="latin-1").load()
    return {
        key.decode() if isinstance(key, bytes) else key: value for key, value in content.items()
    }
