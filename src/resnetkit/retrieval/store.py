"""The index folder: a copy of the model, and a file with the encoder, the names and the vectors."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import safetensors
from torch import Tensor

from resnetkit.core.errors import ResnetkitError
from resnetkit.core.files import (
    PathLike,
    Versioned,
    explain,
    from_json,
    occupied,
    to_json,
    write_atomically,
)
from resnetkit.core.locks import locked
from resnetkit.retrieval.encodings import ENCODINGS, Encoder
from resnetkit.weights import file
from resnetkit.weights.file import pack_json, unpack_json
from resnetkit.weights.header import HEADER_KEY

FORMAT = 1
ENCODER_PREFIX = "fitted/"  # of the encoder's tensors


class FileStamp(NamedTuple):
    """What tells whether a file has changed since it was indexed."""

    size: int
    mtime_ns: int
    digest: str


@dataclass(frozen=True)
class IndexHeader:
    folder: str  # where the images were when they were last indexed
    model: str  # as it was named then
    digest: str  # of that model
    encoding: str
    dimensions: int | None  # as asked for
    whiten: bool
    fitted_on: int  # how many images the encoder was fitted to
    format: int = FORMAT


@dataclass(frozen=True)
class IndexContents:
    header: IndexHeader
    encoder: Encoder
    names: list[str]  # relative to the folder of images, one for each row of `vectors`
    stamps: list[FileStamp]  # likewise, but empty if the index was read only to be searched
    vectors: Tensor

    def stamps_by_name(self) -> dict[str, FileStamp]:
        return dict(zip(self.names, self.stamps, strict=True))


class IndexFolder:
    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        self.model_path = self.path / "model.safetensors"
        self._contents_path = self.path / "index.safetensors"
        self._lock_path = self.path / "index.lock"

    @property
    def exists(self) -> bool:
        return self._contents_path.is_file()

    def locked(self) -> AbstractContextManager[None]:
        """Keep other processes from writing here. Refuse a folder that holds something else."""
        is_index = self.exists or self._lock_path.exists()
        if not is_index and occupied(self.path):
            raise ResnetkitError(
                f"{self.path} is already used, and is not an index. Choose another --out."
            )
        refusal = f"Another process is writing {self.path}. Wait for it, or stop it."
        return locked(self._lock_path, self.path, refusal)

    def save(self, contents: IndexContents, model: file.Model) -> None:
        """Write the contents, and the model too unless the index has it already."""
        if not (self.exists and self.model_path.is_file()):
            file.save(model, self.model_path)
        tensors = {
            "vectors": contents.vectors,
            "names": pack_json(contents.names),
            "stamps": pack_json(contents.stamps),
        }
        for name, tensor in contents.encoder.fitted.items():
            tensors[ENCODER_PREFIX + name] = tensor
        metadata = {HEADER_KEY: to_json(contents.header)}
        write_atomically(self._contents_path, file.to_bytes(tensors, metadata))

    def read(self, to_update: bool = True) -> IndexContents:
        """Return the contents. Unless `to_update`, they stay mapped to the file and lack stamps."""
        if not self.exists:
            raise ResnetkitError(
                f"{self.path} is not an index. Give a folder that `resnet index` wrote."
            )
        try:
            return self._parse(to_update)
        except (safetensors.SafetensorError, KeyError, ValueError) as error:
            raise ResnetkitError(
                f"{self._contents_path} is damaged ({explain(error)}). "
                "Restore it, or index again with another --out."
            ) from error

    def _parse(self, to_update: bool) -> IndexContents:
        with safetensors.safe_open(self._contents_path, "pt") as stored:
            header_text = (stored.metadata() or {})[HEADER_KEY]
            from_json(header_text, Versioned).require(FORMAT, "index", self.path)
            tensors = {name: stored.get_tensor(name) for name in stored.offset_keys()}
        stamps = []
        if to_update:
            # Windows cannot replace a file that is mapped into memory.
            tensors = {name: tensor.clone() for name, tensor in tensors.items()}
            stamps = unpack_json(tensors["stamps"], list[FileStamp])
        header = from_json(header_text, IndexHeader)
        names = unpack_json(tensors["names"], list[str])
        vectors = tensors["vectors"]
        if header.encoding not in ENCODINGS or len(names) != len(vectors):
            raise ValueError("its parts do not fit together")
        fitted = {
            name.removeprefix(ENCODER_PREFIX): tensor
            for name, tensor in tensors.items()
            if name.startswith(ENCODER_PREFIX)
        }
        return IndexContents(header, Encoder(header.encoding, fitted), names, stamps, vectors)
