"""The two containers that `torch.save` writes: a zip archive, and before PyTorch 1.6 a plain stream of pickles.

`torch.load` is not used. Its safe mode stops at the first harmless object, and its other mode runs the file's code.
"""

import io
import mmap
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, cast

import torch
from torch import Tensor

from resnetkit.core.errors import ResnetkitError
from resnetkit.weights import pickles

MAX_BYTES = 16 * 10**9
MAX_COMPRESSION = (
    20  # torch.save does not compress, and a zip tool shrinks weights by about a tenth
)
STREAM_MAGIC = 0x1950A86A20F9469CFC6C
DTYPES = {
    "FloatStorage": torch.float32,
    "DoubleStorage": torch.float64,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
    "ComplexFloatStorage": torch.complex64,
    "ComplexDoubleStorage": torch.complex128,
}
ReadStorage = Callable[[str], bytes]
ReadTensor = Callable[[pickles.StoredTensor], Tensor | None]


@contextmanager
def opened(path: Path) -> Iterator[tuple[Any, ReadTensor]]:
    """The file's content as plain data, and a function that reads the values of one of its tensors."""
    with path.open("rb") as file:
        if file.read(2) == b"PK":
            with zipfile.ZipFile(file) as archive:
                content, read_storage = _read_archive(archive, path)
                yield content, _tensor_reader(read_storage)
        else:
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as stream:
                content, read_storage = _read_stream(stream, path)
                yield content, _tensor_reader(read_storage)


def _read_archive(archive: zipfile.ZipFile, path: Path) -> tuple[Any, ReadStorage]:
    if sum(member.file_size for member in archive.infolist()) > min(
        MAX_BYTES, MAX_COMPRESSION * path.stat().st_size
    ):
        raise ResnetkitError(
            f"{path} unpacks to far more than its size. Give the file as torch.save wrote it."
        )
    names = archive.namelist()
    folder = next(
        (name.removesuffix("data.pkl") for name in names if name.endswith("/data.pkl")), None
    )
    if folder is None:
        raise ResnetkitError(
            f"{path} is a zip archive that torch.save did not write. Unpack it, and give the weights."
        )
    if f"{folder}byteorder" in names and archive.read(f"{folder}byteorder") != b"little":
        raise ResnetkitError(
            f"{path} was saved on a big-endian machine. Save it again as safetensors."
        )
    return pickles.read(io.BytesIO(archive.read(f"{folder}data.pkl"))), lambda key: archive.read(
        f"{folder}data/{key}"
    )


def _read_stream(stream: mmap.mmap, path: Path) -> tuple[Any, ReadStorage]:
    """Five pickles: a magic number, a version, the platform, the content and the storages' keys. Then the storages."""
    if stream[257:262] == tarfile.POSIX_MAGIC[:5]:
        raise ResnetkitError(
            f"{path} is a tar archive, as PyTorch wrote before 2017. If it holds a checkpoint, unpack it. Otherwise, "
            "if you trust it, load it with torch.load(..., weights_only=False) and save it again."
        )
    if (magic := pickles.read(cast(IO[bytes], stream))) != STREAM_MAGIC:
        kind = "Detectron2 or Caffe2 weights, or another" if isinstance(magic, dict) else "a"
        raise ResnetkitError(
            f"{path} holds {kind} plain pickle, which is never loaded. Give a file from torch.save."
        )
    storages: list[Any] = []
    _, _, content, keys = (pickles.read(cast(IO[bytes], stream), storages) for _ in range(4))
    sizes = {key: DTYPES[kind.name].itemsize for tag, kind, key, *_ in storages if tag == "storage"}
    spans, position = {}, stream.tell()
    for key in keys:  # each storage starts with its number of values, in eight bytes
        end = position + 8 + sizes[key] * int.from_bytes(stream[position : position + 8], "little")
        spans[key], position = slice(position + 8, end), end
    if position > len(stream):
        raise ValueError("its last tensors are missing")
    return content, lambda key: stream[spans[key]]


def _tensor_reader(read_storage: ReadStorage) -> ReadTensor:
    storages: dict[str, bytearray] = {}

    def read(stored: pickles.StoredTensor) -> Tensor | None:
        """None for a tensor that cannot be a layer's weights: an empty or expanded one, or one of a rare type."""
        _, kind, key, _, _, *view = stored.storage
        if not isinstance(key, str):
            raise ValueError("a tensor has no storage")
        if key not in storages:
            storages[key] = bytearray(read_storage(key))
        if not storages[key] or kind.name not in DTYPES:
            return None
        values = torch.frombuffer(storages[key], dtype=DTYPES[kind.name])
        view_offset = view[0][1] if view and view[0] else 0
        tensor = values.as_strided(stored.shape, stored.strides, stored.offset + view_offset)
        return tensor if tensor.numel() <= len(values) else None

    return read
