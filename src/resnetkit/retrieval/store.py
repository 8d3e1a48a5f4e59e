"""The index folder: a copy of its model, and one safetensors file with the encoder, the files and their vectors."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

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
FITTED = "fitted/"
FileState = tuple[int, int, str]  # a file's length, time of change and digest


@dataclass(frozen=True)
class Header:
    folder: str  # where the images were when they were last indexed
    model: str  # as it was named then
    digest: str  # of that model
    encoding: str
    dimensions: int | None  # as asked for
    whiten: bool
    fitted_on: int  # images
    format: int = FORMAT


@dataclass(frozen=True)
class Contents:
    header: Header
    encoder: Encoder
    names: list[str]  # relative to the folder, one for each row of `vectors`
    states: list[FileState]
    vectors: Tensor


class IndexFolder:
    def __init__(self, folder: PathLike) -> None:
        self.folder = Path(folder)
        self.model = self.folder / "model.safetensors"
        self._contents = self.folder / "index.safetensors"
        self._lock = self.folder / "index.lock"

    @property
    def exists(self) -> bool:
        return self._contents.is_file()

    def locked(self) -> AbstractContextManager[None]:
        if occupied(self.folder) and not (self.exists or self._lock.exists()):
            raise ResnetkitError(
                f"{self.folder} is already used, and is not an index. Choose another --out."
            )
        return locked(
            self._lock,
            self.folder,
            f"Another process is writing {self.folder}. Wait for it, or stop it.",
        )

    def save(self, contents: Contents, model: file.Model) -> None:
        if not (self.exists and self.model.is_file()):
            file.save(model, self.model)
        tensors = {
            "vectors": contents.vectors,
            "names": pack_json(contents.names),
            "stamps": pack_json(contents.states),
        }
        tensors |= {FITTED + name: tensor for name, tensor in contents.encoder.fitted.items()}
        write_atomically(
            self._contents, file.to_bytes(tensors, {HEADER_KEY: to_json(contents.header)})
        )

    def read(self, to_update: bool = True) -> Contents:
        """For an update the tensors are copied, since Windows cannot replace a file that is mapped into memory."""
        if not self.exists:
            raise ResnetkitError(
                f"{self.folder} is not an index. Give a folder that `resnet index` wrote."
            )
        try:
            with safetensors.safe_open(self._contents, "pt") as stored:
                text = (stored.metadata() or {})[HEADER_KEY]
                from_json(text, Versioned).require(FORMAT, "index", self.folder)
                tensors = {name: stored.get_tensor(name) for name in stored.offset_keys()}
            tensors = {
                name: tensor.clone() if to_update else tensor for name, tensor in tensors.items()
            }
            header, names = from_json(text, Header), unpack_json(tensors["names"], list[str])
            if header.encoding not in ENCODINGS or len(names) != len(tensors["vectors"]):
                raise ValueError("its parts do not fit together")
            fitted = {
                name.removeprefix(FITTED): tensors[name]
                for name in tensors
                if name.startswith(FITTED)
            }
            known = unpack_json(tensors["stamps"], list[FileState]) if to_update else []
        except (safetensors.SafetensorError, KeyError, ValueError) as error:
            raise ResnetkitError(
                f"{self._contents} is damaged ({explain(error)}). Restore it, or index again with another --out."
            ) from error
        return Contents(header, Encoder(header.encoding, fitted), names, known, tensors["vectors"])


def nearest(vectors: Tensor, query: Tensor, top: int) -> list[tuple[int, float]]:
    """Positions and cosines, the best first. The search is exact, and equal images keep their order."""
    cosines, positions = (vectors @ query).sort(descending=True, stable=True)
    return list(zip(positions[:top].tolist(), cosines[:top].clamp(-1, 1).tolist(), strict=True))
