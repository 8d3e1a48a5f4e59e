"""The members of a zip or tar file, in one form and within the limits on size and count."""

import bz2
import contextlib
import copy
import enum
import functools
import gzip
import io
import lzma
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from resnetkit.core.errors import ResnetkitError
from resnetkit.data.sources.scratch import Budget

MAX_MEMBERS = 3_000_000
CHUNK_BYTES = 1 << 20
LZMA_CHUNK_BYTES = 4096  # zipfile expands at once all of the LZMA that it has read

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tbz", ".tar.xz", ".txz")
DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
ZIP_ENCRYPTED, ZIP_UTF8 = 0x1, 0x800  # bits of a member's flags
DAMAGE = (
    *(zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError, ValueError),
    *(RuntimeError, OSError, OverflowError, IndexError),
)


class MemberKind(enum.Enum):
    FILE = enum.auto()
    FOLDER = enum.auto()
    SYMBOLIC_LINK = enum.auto()
    HARD_LINK = enum.auto()
    OTHER = enum.auto()  # a device or a pipe


@dataclass(frozen=True)
class Member:
    name: str  # as stored, so not to be trusted as a path
    kind: MemberKind
    size: int
    chunks: Callable[[], Iterator[bytes]]  # the content; valid until the next member is asked for
    percent: int  # of the archive that lies before it
    link: str = ""
    offset: int | None = None  # of the content, if it lies in the file uncompressed
    has_legacy_name: bool = False  # a zip's name that is not UTF-8, and so may be spelt wrongly

    def read(self) -> bytes:
        return b"".join(self.chunks())


def is_zip(path: Path) -> bool:
    """Return whether a file is a zip by its content, since downloads are often misnamed."""
    with _naming_damage(path), path.open("rb") as file:
        return file.read(4) in (b"PK\3\4", b"PK\5\6")


def of_zip(path: Path) -> Generator[Member, None, None]:
    budget = Budget(path)

    def chunks(entry: zipfile.ZipInfo) -> Iterator[bytes]:
        size = LZMA_CHUNK_BYTES if entry.compress_type == zipfile.ZIP_LZMA else CHUNK_BYTES
        with _naming_damage(path), _open_zip_entry(archive, entry) as file:
            for chunk in _chunks_of(file, size):
                budget.spend(len(chunk))
                yield chunk

    with _naming_damage(path), zipfile.ZipFile(path) as archive:
        entries = archive.infolist()
        _limit_count(path, len(entries))
        budget.expect(sum(entry.file_size for entry in entries))
        _refuse_unreadable_zip(path, entries)
        for position, entry in enumerate(entries):
            name, is_legacy = _zip_name(entry)
            content = functools.partial(chunks, entry)
            percent = 100 * position // len(entries)
            if stat.S_ISLNK(entry.external_attr >> 16):
                target = next(content(), b"").decode(errors="replace")
                yield Member(name, MemberKind.SYMBOLIC_LINK, 0, content, percent, target)
            else:
                kind = MemberKind.FOLDER if name.endswith("/") else MemberKind.FILE
                size = entry.file_size
                yield Member(name, kind, size, content, percent, has_legacy_name=is_legacy)


def _refuse_unreadable_zip(path: Path, entries: list[zipfile.ZipInfo]) -> None:
    if any(entry.flag_bits & ZIP_ENCRYPTED for entry in entries):
        raise ResnetkitError(
            f"{path} is encrypted. Unpack it with its password, and give the folder."
        )
    if any(entry.compress_type not in ZIP_METHODS for entry in entries):
        raise ResnetkitError(
            f"{path} uses a compression method that is not read, such as Deflate64. "
            "Unpack it, and give the folder."
        )


def _zip_name(entry: zipfile.ZipInfo) -> tuple[str, bool]:
    """Return a member's name, and whether it had to be read as code page 437."""
    name = entry.filename.replace("\\", "/")
    if entry.flag_bits & ZIP_UTF8:
        return name, False
    try:
        return name.encode("cp437").decode(), False  # macOS and Linux do not set the flag
    except UnicodeError:
        return name, True


def _open_zip_entry(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> IO[bytes]:
    if entry.compress_type != zipfile.ZIP_BZIP2:
        return archive.open(entry)
    # zipfile would expand a few bytes of bzip2 to gigabytes in one step. The bz2 module bounds
    # each read, and checks the stream's own checksum.
    raw = copy.copy(entry)
    raw.compress_type, raw.file_size = zipfile.ZIP_STORED, entry.compress_size
    del raw.CRC
    return bz2.open(archive.open(raw))


def of_tar(path: Path) -> Generator[Member, None, None]:
    def chunks(entry: tarfile.TarInfo) -> Iterator[bytes]:
        with _naming_damage(path):
            yield from _chunks_of(archive.extractfile(entry) or io.BytesIO())

    with _naming_damage(path), contextlib.ExitStack() as stack:
        file = stack.enter_context(path.open("rb"))
        budget, file_size = Budget(path), path.stat().st_size
        decompress = _decompressor(file.peek(8))
        stream: Any = _TarStream(stack.enter_context(decompress(file)) if decompress else file)
        archive = stack.enter_context(tarfile.TarFile(fileobj=stream, encoding="utf-8"))
        for count, entry in enumerate(iter(archive.next, None), 1):
            archive.members.clear()  # type: ignore[attr-defined]  # it would keep every header
            _limit_count(path, count)
            if entry.size < 0:
                raise tarfile.ReadError("a member has a negative size")
            is_expanded = decompress or entry.issparse()
            if is_expanded:  # the stated size is exactly what reading the member gives
                budget.spend(max(entry.size, archive.offset - entry.offset))
            yield Member(
                entry.name,
                _tar_kind(entry),
                entry.size,
                functools.partial(chunks, entry),
                percent=100 * file.tell() // file_size,
                link=entry.linkname,
                offset=None if is_expanded else entry.offset_data,
            )
        # tarfile takes a damaged header for the end, and would lose the later members in silence.
        if stream.last_read != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError("it stops before its end")
        for rest in _chunks_of(stream):  # at the very end, a decompressor verifies its checksum
            budget.spend(len(rest) if decompress else 0)
            if rest.strip(b"\0"):
                raise tarfile.ReadError("there is more data after its end")


class _TarStream:
    """What tarfile reads from. It keeps the last block, and refuses a header that fills memory."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.seek, self.tell, self.seekable = file.seek, file.tell, file.seekable
        self.last_read = b""

    def read(self, size: int) -> bytes:
        if not 0 <= size <= CHUNK_BYTES:
            raise tarfile.ReadError("a header is implausibly long")
        self.last_read = self._file.read(size)
        return self.last_read


def _decompressor(start: bytes) -> Callable[..., Any] | None:
    for magic, decompress in DECOMPRESSORS.items():
        if start.startswith(magic):
            return decompress
    return None


def _tar_kind(entry: tarfile.TarInfo) -> MemberKind:
    if entry.isreg():
        return MemberKind.FILE
    if entry.isdir():
        return MemberKind.FOLDER
    if entry.issym():
        return MemberKind.SYMBOLIC_LINK
    return MemberKind.HARD_LINK if entry.islnk() else MemberKind.OTHER


def _chunks_of(file: IO[bytes], size: int = CHUNK_BYTES) -> Iterator[bytes]:
    return iter(functools.partial(file.read, size), b"")


def _limit_count(path: Path, count: int) -> None:
    if count > MAX_MEMBERS:
        raise ResnetkitError(
            f"{path} has more than {MAX_MEMBERS:,} members. Unpack it, and give the folder."
        )


@contextlib.contextmanager
def _naming_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except PermissionError as error:
        raise ResnetkitError(f"Cannot read {path}: {error.strerror}.") from error
    except DAMAGE as error:
        raise ResnetkitError(
            f"{path} is damaged, or is not a whole zip or tar archive ({error}). "
            "Download or make it again."
        ) from error
