"""Reading the members of a tar file, compressed or not, within the limits on size and count."""

import bz2
import contextlib
import functools
import gzip
import lzma
import tarfile
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import IO, Any

from resnetkit.data.readers.containers.members import (
    CHUNK,
    Kind,
    Member,
    limit_count,
    naming_damage,
)
from resnetkit.data.sources.scratch import Budget

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tbz", ".tar.xz", ".txz")
DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}


def members(path: Path) -> Generator[Member, None, None]:
    def chunks(entry: tarfile.TarInfo) -> Iterator[bytes]:
        with naming_damage(path):
            file = archive.extractfile(entry)
            while file and (chunk := file.read(CHUNK)):
                yield chunk

    with naming_damage(path), contextlib.ExitStack() as opened:
        file, budget = opened.enter_context(path.open("rb")), Budget(path)
        start, size = file.peek(8), path.stat().st_size
        decompress = next(
            (known for magic, known in DECOMPRESSORS.items() if start.startswith(magic)), None
        )
        stream: Any = _TarStream(opened.enter_context(decompress(file)) if decompress else file)
        archive, count = opened.enter_context(tarfile.TarFile(fileobj=stream, encoding="utf-8")), 0
        while entry := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]  # it would keep every header
            limit_count(path, count := count + 1)
            if entry.size < 0:
                raise tarfile.ReadError("a member has a negative size")
            if (
                decompress or entry.issparse()
            ):  # the stated size is exactly what reading the member gives
                budget.spend(max(entry.size, archive.offset - entry.offset))
            offset = None if decompress or entry.issparse() else entry.offset_data
            content, percent = functools.partial(chunks, entry), 100 * file.tell() // size
            yield Member(
                entry.name, _kind(entry), entry.size, content, percent, entry.linkname, offset
            )
        # tarfile takes a missing or damaged header for the end, which would lose the later members in silence.
        if stream.last_read != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError("it stops before its end")
        while rest := stream.read(
            CHUNK
        ):  # reaching the end also makes the decompressor check its checksum
            budget.spend(len(rest) if decompress else 0)
            if rest.strip(b"\0"):
                raise tarfile.ReadError("there is more data after its end")


class _TarStream:
    """What tarfile reads from. It remembers the last block, and refuses the huge header that would fill the memory."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.seek, self.tell, self.seekable = file, file.seek, file.tell, file.seekable
        self.last_read = b""

    def read(self, size: int) -> bytes:
        if not 0 <= size <= CHUNK:
            raise tarfile.ReadError("a header is implausibly long")
        self.last_read = self._file.read(size)
        return self.last_read


def _kind(entry: tarfile.TarInfo) -> Kind:
    if entry.isreg() or entry.isdir():
        return Kind.FILE if entry.isreg() else Kind.FOLDER
    return Kind.SYMBOLIC_LINK if entry.issym() else Kind.HARD_LINK if entry.islnk() else Kind.OTHER
