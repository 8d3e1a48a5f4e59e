"""A zip or tar archive as DATA. It is unpacked into the temporary folder, and read there like any other folder."""

import contextlib
import functools
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from resnetkit.core.errors import ResnetkitError, listing
from resnetkit.core.files import read_json, write_json
from resnetkit.core.problems import Problem
from resnetkit.core.progress import Progress, Reporter
from resnetkit.data.dataset import SPLIT_NAMES, Dataset
from resnetkit.data.readers.claims import Claim, Request, Strength, refusal
from resnetkit.data.readers.containers import tar_files, unpacking, zip_files
from resnetkit.data.readers.directories import entries, is_image
from resnetkit.data.readers.names import split_of
from resnetkit.data.sources.scratch import Scratch
from resnetkit.data.sources.wrappers import Unpacked

SUFFIXES = (".zip", *tar_files.TAR_SUFFIXES)
UNREAD_SUFFIXES = (".7z", ".rar", ".zst", ".lz4", ".z01", ".zip.001")

ReadPath = Callable[[Path, Request], Dataset]


def containing(path: Path) -> Path | None:
    """The archive that `path` names, or leads into as `data.zip/labels.csv` does."""
    return next(
        (
            one
            for one in (path, *path.parents)
            if one.name.lower().endswith(SUFFIXES) and one.is_file()
        ),
        None,
    )


def read(path: Path, archive: Path, request: Request, read_path: ReadPath) -> Dataset:
    """The data at `path`, which is `archive` or a path inside it. `read_path` reads the unpacked copy."""
    scratch = Scratch([archive])
    folder = scratch.filled("unpacked", functools.partial(_unpack, archive, request.reporter))
    copy = (
        folder / "files" / archive.name
    )  # under the archive's name, because readers show a folder's name

    def shown(text: str) -> str:
        return text.replace(str(copy), str(archive))

    def pass_on(event: Progress) -> None:
        if event.stage:
            request.reporter.advance(event.stage, event.done, event.total, event.text)
        else:
            request.reporter.note(shown(event.text))

    inner = Path(os.path.normpath(copy / path.relative_to(archive)))
    if not inner.is_relative_to(copy) or not (inner.exists() or containing(inner)):
        held = [name for names in entries(copy) for name in names]
        raise ResnetkitError(
            f"{archive} has no {path.relative_to(archive)}. It holds {listing(held)}."
        )
    problems = read_json(folder / "problems.json", list[Problem])
    try:
        dataset = read_path(
            _unwrapped(inner) if path == archive else inner,
            replace(request, reporter=Reporter(pass_on)),
        )
    except ResnetkitError as error:
        request.reporter.note_problems(problems)  # they may be the cause
        error.args = (shown(str(error)),)
        raise
    problems += [Problem(one.kind, shown(one.path), shown(one.detail)) for one in dataset.problems]
    splits = {
        name: split
        if split.source.in_memory
        else replace(split, source=Unpacked(split.source, archive, scratch))
        for name, split in dataset.splits.items()
    }
    return replace(dataset, path=path, splits=splits, problems=problems)


def _unwrapped(folder: Path) -> Path:
    """Inside any folders that only wrap the data. One of images alone is a class, and one named `train` a split."""
    inner, files = entries(folder)
    if len(inner) != 1 or files or inner[0].lower() in SPLIT_NAMES:
        return folder
    deeper, files = entries(folder / inner[0])
    return (
        folder
        if files and len(deeper) < 2 and all(map(is_image, files))
        else _unwrapped(folder / inner[0])
    )


def _unpack(archive: Path, reporter: Reporter, folder: Path) -> None:
    (copy := folder / "files" / archive.name).mkdir(parents=True)
    members = zip_files.members if zip_files.is_zip(archive) else tar_files.members
    with contextlib.closing(members(archive)) as found:
        problems = unpacking.unpack(archive, found, copy, reporter)
    write_json(folder / "problems.json", problems)


def claim_unread(path: Path, request: Request) -> Claim | None:
    """Refuses by name the kinds of archive that are not read, and a folder whose data is still packed."""
    if not path.is_dir():
        if not path.name.lower().endswith(UNREAD_SUFFIXES):
            return None
        message = f"{path} is a kind of archive that is not read; zip and tar are. Unpack it, and give the folder."
        return refusal("archive", path.name, message, Strength.SIGNATURE)
    if not (
        packed := [
            name for name in entries(path)[1] if name.lower().endswith(SUFFIXES + UNREAD_SUFFIXES)
        ]
    ):
        return None
    example = min(packed, key=lambda name: ("train", None, "val", "test").index(split_of(name)))
    message = (
        f"{path} holds the archives {listing(packed)}. Give one as DATA, such as {path / example}; "
        "or, if the data is spread over several, unpack them into one folder."
    )
    return refusal("archives", packed[0], message, Strength.HINT)
