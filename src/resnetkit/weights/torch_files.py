"""Reading what `torch.save` writes: a zip archive, or before PyTorch 1.6 a stream of pickles.

`torch.load` is not used. Its safe mode stops at the first harmless object, and its other mode runs
the file's code. Here every object comes out as a dict of its items and attributes, whether it is a
state dict, a Namespace or an instance of an unknown class.
"""

import io
import mmap
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, cast

import torch
from torch import Tensor

from resnetkit.core import pickles
from resnetkit.core.errors import ResnetkitError

MAX_BYTES = 16 * 10**9
# torch.save does not compress, and a zip tool shrinks weights by about a tenth.
MAX_COMPRESSION = 20
STREAM_MAGIC = 0x1950A86A20F9469CFC6C
STORAGE_LENGTH_BYTES = 8  # in a stream, each storage starts with its number of values
TAR_MAGIC_SPAN = slice(257, 262)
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


@dataclass(frozen=True, eq=False)
class StoredTensor:
    """A view of values that `torch.save` keeps outside the pickle. Nothing in it is checked yet."""

    storage: Any  # the reference: "storage", its class, key, device and length, and any view
    offset: Any
    shape: Any
    strides: Any


@dataclass
class TorchFile:
    """An open file. Its tensors are `StoredTensor`s in `content`, until `read_tensor` is asked."""

    content: Any
    read_storage: Callable[[str], bytes]  # by its key
    _storages: dict[str, bytearray] = field(default_factory=dict)

    def read_tensor(self, stored: StoredTensor) -> Tensor | None:
        """Return a tensor's values, or None if it is empty, expanded or of a rare type.

        None of those can be a layer's weights.
        """
        _, storage_class, key, _, _, *view = stored.storage
        if not isinstance(key, str):
            raise ValueError("a tensor has no storage")
        if key not in self._storages:
            self._storages[key] = bytearray(self.read_storage(key))
        if not self._storages[key] or storage_class.name not in DTYPES:
            return None
        values = torch.frombuffer(self._storages[key], dtype=DTYPES[storage_class.name])
        offset = stored.offset
        if view and view[0]:  # early releases could save a part of a storage: (key, offset, length)
            offset += view[0][1]
        tensor = values.as_strided(stored.shape, stored.strides, offset)
        return tensor if tensor.numel() <= len(values) else None


@contextmanager
def open_file(path: Path) -> Iterator[TorchFile]:
    """Open a file from `torch.save`. A damaged one raises nearly any type of exception."""
    with path.open("rb") as file:
        if file.read(2) == b"PK":
            with zipfile.ZipFile(file) as archive:
                yield _read_archive(archive, path)
        else:
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as stream:
                yield _read_stream(stream, path)


def _read_archive(archive: zipfile.ZipFile, path: Path) -> TorchFile:
    """Read the newer container: one folder with the pickle, and a file for each storage."""
    unpacked_bytes = sum(member.file_size for member in archive.infolist())
    if unpacked_bytes > min(MAX_BYTES, MAX_COMPRESSION * path.stat().st_size):
        raise ResnetkitError(
            f"{path} unpacks to far more than its size. Give the file as torch.save wrote it."
        )
    for member in archive.infolist():
        if member.CRC == 0:  # as after torch.serialization.set_crc32_options(False)
            del member.CRC  # which zipfile then does not check
    names = archive.namelist()
    pickle_names = [name for name in names if name.endswith("/data.pkl")]
    if not pickle_names:
        raise ResnetkitError(
            f"{path} is a zip archive that torch.save did not write. "
            "Unpack it, and give the weights."
        )
    folder = pickle_names[0].removesuffix("data.pkl")
    if f"{folder}byteorder" in names and archive.read(f"{folder}byteorder") != b"little":
        raise ResnetkitError(
            f"{path} was saved on a big-endian machine. Save it again as safetensors."
        )
    content = pickles.read(io.BytesIO(archive.read(pickle_names[0])), _stand_in)
    return TorchFile(content, lambda key: archive.read(f"{folder}data/{key}"))


def _read_stream(stream: mmap.mmap, path: Path) -> TorchFile:
    """Read the older container: five pickles, and then the storages end to end."""
    if stream[TAR_MAGIC_SPAN] == tarfile.POSIX_MAGIC[:5]:
        raise ResnetkitError(
            f"{path} is a tar archive, as PyTorch wrote before 2017. If it holds a checkpoint, "
            "unpack it. Otherwise, if you trust it, load it with "
            "torch.load(..., weights_only=False) and save it again."
        )
    references: list[Any] = []

    def next_pickle() -> Any:
        return pickles.read(cast(IO[bytes], stream), _stand_in, references)

    magic = next_pickle()
    if magic != STREAM_MAGIC:
        kind = "Detectron2 or Caffe2 weights, or another" if isinstance(magic, dict) else "a"
        raise ResnetkitError(
            f"{path} holds {kind} plain pickle, which is never loaded. Give a file from torch.save."
        )
    next_pickle()  # the container's version
    next_pickle()  # the platform
    content = next_pickle()
    storage_keys = next_pickle()

    value_bytes = {}
    for tag, storage_class, key, *_ in references:
        if tag == "storage":
            value_bytes[key] = DTYPES[storage_class.name].itemsize
    spans = {}
    position = stream.tell()
    for key in storage_keys:
        start = position + STORAGE_LENGTH_BYTES
        length = int.from_bytes(stream[position:start], "little")
        position = start + length * value_bytes[key]
        spans[key] = slice(start, position)
    if position > len(stream):
        raise ValueError("its last tensors are missing")
    return TorchFile(content, lambda key: stream[spans[key]])


def _stand_in(name: str, arguments: Any) -> Any:
    """Return what takes the place of calling the class or function `name` with `arguments`."""
    if name == "_rebuild_from_type_v2":
        # A subclass of Tensor wraps the call that rebuilds its values.
        name, arguments = arguments[0].name, arguments[2]
    if name in ("_rebuild_tensor", "_rebuild_tensor_v2"):
        return StoredTensor(*arguments[:4])
    if name in ("_rebuild_parameter", "_rebuild_parameter_with_state"):
        return arguments[0]
    items: dict[str | int, Any] = {}
    if name == "OrderedDict" and arguments:  # Python 2 passed the items as an argument
        pickles.set_items(items, arguments[0])
        arguments[0].clear()  # so that a file cannot have one long list copied again and again
    return items
