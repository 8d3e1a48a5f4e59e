"""Reading the members of a zip file, within the limits on size and count."""

import bz2
import contextlib
import copy
import functools
import stat
import zipfile
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import IO

from resnetkit.core.errors import ResnetkitError
from resnetkit.data.readers.containers.members import (
    CHUNK,
    Kind,
    Member,
    limit_count,
    naming_damage,
)
from resnetkit.data.sources.scratch import Budget

ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
ZIP_ENCRYPTED, ZIP_UTF8 = 0x1, 0x800  # bits of a member's flags


def is_zip(path: Path) -> bool:
    """By content, since downloads are often misnamed."""
    with naming_damage(path), path.open("rb") as file:
        return file.read(4) in (b"PK\3\4", b"PK\5\6")


def members(path: Path) -> Generator[Member, None, None]:
    budget = Budget(path)

    def chunks(entry: zipfile.ZipInfo) -> Iterator[bytes]:
        with naming_damage(path), _open_zip_entry(archive, entry) as file:
            # zipfile expands all of the LZMA that it has read at once, so it is given little.
            while chunk := file.read(4096 if entry.compress_type == zipfile.ZIP_LZMA else CHUNK):
                budget.spend(len(chunk))
                yield chunk

    with naming_damage(path), zipfile.ZipFile(path) as archive:
        entries = archive.infolist()
        limit_count(path, len(entries))
        budget.expect(sum(entry.file_size for entry in entries))
        if any(entry.flag_bits & ZIP_ENCRYPTED for entry in entries):
            raise ResnetkitError(
                f"{path} is encrypted. Unpack it with its password, and give the folder."
            )
        if any(entry.compress_type not in ZIP_METHODS for entry in entries):
            raise ResnetkitError(
                f"{path} uses a compression method that is not read, such as Deflate64. Unpack it, and give the folder."
            )
        for position, entry in enumerate(entries):
            name, legacy = entry.filename, not entry.flag_bits & ZIP_UTF8
            if legacy:
                with contextlib.suppress(
                    UnicodeError
                ):  # macOS and Linux write UTF-8 without setting the flag
                    name, legacy = name.encode("cp437").decode(), False
            name, content = name.replace("\\", "/"), functools.partial(chunks, entry)
            percent = 100 * position // len(entries)
            if stat.S_ISLNK(entry.external_attr >> 16):
                target = next(content(), b"").decode(errors="replace")
                yield Member(name, Kind.SYMBOLIC_LINK, 0, content, percent, target)
            else:
                kind = Kind.FOLDER if name.endswith("/") else Kind.FILE
                yield Member(name, kind, entry.file_size, content, percent, legacy_name=legacy)


def _open_zip_entry(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> IO[bytes]:
    if entry.compress_type != zipfile.ZIP_BZIP2:
        return archive.open(entry)
    # zipfile would expand a few bytes of bzip2 to gigabytes in one step. The bz2 module bounds each read, and checks
    # the stream's own checksum.
    raw = copy.copy(entry)
    raw.compress_type, raw.file_size = zipfile.ZIP_STORED, entry.compress_size
    del raw.CRC
    return bz2.open(archive.open(raw))
