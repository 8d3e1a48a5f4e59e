"""Downloading published files once, and verifying them on every use."""

import hashlib
import http.client
import urllib.request
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from resnetkit.core.errors import ResnetkitError
from resnetkit.core.files import removing_new_folders_on_failure, rename, temporary_file, writing
from resnetkit.core.progress import Reporter

TIMEOUT_SECONDS = 20
MAX_BYTES = 500 * 10**6
CHUNK_BYTES = 2**18


@dataclass(frozen=True)
class RemoteFile:
    url: str
    algorithm: str  # of the checksum, as hashlib names it
    checksum: str  # in hexadecimal: all of it, or its first digits if only those are published

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    def matches(self, path: Path) -> bool:
        """Return whether the file at `path` has this file's checksum."""
        return checksum_of(path, self.algorithm).startswith(self.checksum)


def checksum_of(path: Path, algorithm: str) -> str:
    """Return the hash of a file's content, in hexadecimal."""
    hasher = hashlib.new(algorithm, usedforsecurity=False)
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, lambda: hasher).hexdigest()


def fetch(
    title: str, files: Sequence[RemoteFile], folder: Path, reporter: Reporter, alternative: str = ""
) -> list[Path]:
    """Return the paths of `files` in `folder`, downloading those that are not there yet.

    `title` names them in messages. `alternative` is a sentence that offers another remedy for a
    copy that fails its checksum. A download that fails leaves nothing behind.
    """
    for file in files:
        path = folder / file.name
        if path.exists():
            if not file.matches(path):
                remedy = f"Delete it to download it again. {alternative}".strip()
                raise ResnetkitError(f"{path} fails its checksum. {remedy}")
            continue
        reporter.note(f"Downloading {file.url}. It is kept in {folder} for next time.")
        with removing_new_folders_on_failure(path), writing(path):
            folder.mkdir(parents=True, exist_ok=True)
            with temporary_file(folder) as unfinished:
                try:
                    _download(file, unfinished, reporter)
                except (OSError, http.client.HTTPException) as error:
                    raise _cannot_download(title, files, folder, error) from error
                rename(unfinished, path)
    return [folder / file.name for file in files]


def _download(file: RemoteFile, target: Path, reporter: Reporter) -> None:
    with (
        urllib.request.urlopen(file.url, timeout=TIMEOUT_SECONDS) as response,
        target.open("wb") as stream,
    ):
        total_bytes = response.length or 0
        while stream.write(response.read(CHUNK_BYTES)):
            if stream.tell() > MAX_BYTES:
                raise OSError(f"the server sends over {MAX_BYTES // 10**6} MB")
            reporter.advance(f"downloading {file.name}", stream.tell(), total_bytes)
    if not file.matches(target):
        raise OSError(f"what arrived for {file.name} fails its checksum")


def _cannot_download(
    title: str, files: Sequence[RemoteFile], folder: Path, error: Exception
) -> ResnetkitError:
    missing_urls = [file.url for file in files if not (folder / file.name).exists()]
    request = f"Cannot download {title} ({error}). Fetch these elsewhere and put them in {folder}:"
    return ResnetkitError("\n  ".join([request, *missing_urls]))
