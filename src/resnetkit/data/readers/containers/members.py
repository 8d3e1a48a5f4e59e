"""The members of a zip or tar file, in one form. Damage of any kind becomes an error that names the file."""

import contextlib
import enum
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from resnetkit.core.errors import ResnetkitError

MAX_MEMBERS = 3_000_000
CHUNK = 1 << 20


class Kind(enum.Enum):
    FILE = enum.auto()
    FOLDER = enum.auto()
    SYMBOLIC_LINK = enum.auto()
    HARD_LINK = enum.auto()
    OTHER = enum.auto()  # a device or a pipe


@dataclass(frozen=True)
class Member:
    name: str  # as stored, so not to be trusted as a path
    kind: Kind
    size: int
    chunks: Callable[
        [], Iterator[bytes]
    ]  # the content, which can be read until the next member is asked for
    percent: int  # of the archive that lies before it
    link: str = ""
    offset: int | None = None  # of the content, if it lies in the file as it is
    legacy_name: bool = False  # a zip's name that is not UTF-8, and so may be spelt wrongly

    def read(self) -> bytes:
        return b"".join(self.chunks())


def limit_count(path: Path, count: int) -> None:
    if count > MAX_MEMBERS:
        raise ResnetkitError(
            f"{path} has more than {MAX_MEMBERS:,} members. Unpack it, and give the folder."
        )


@contextlib.contextmanager
def naming_damage(path: Path) -> Iterator[None]:
    faults = (
        zipfile.BadZipFile,
        tarfile.TarError,
        zlib.error,
        lzma.LZMAError,
        EOFError,
        ValueError,
        RuntimeError,
    )
    try:
        yield
    except PermissionError as error:
        raise ResnetkitError(f"Cannot read {path}: {error.strerror}.") from error
    except (*faults, OSError, OverflowError, IndexError) as error:
        raise ResnetkitError(
            f"{path} is damaged, or is not a whole zip or tar archive ({error}). Download or make it again."
        ) from error
