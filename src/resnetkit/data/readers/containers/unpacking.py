"""Writing an archive's members into an empty folder. Only folders and plain files are made, so nothing can escape."""

import errno
import posixpath
import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from resnetkit.core.errors import ResnetkitError
from resnetkit.core.problems import Problem
from resnetkit.core.progress import Reporter
from resnetkit.data.readers.containers.members import Kind, Member
from resnetkit.data.sources.scratch import Budget

MAX_DEPTH = 64
FULL_DISK = (errno.ENOSPC, errno.EDQUOT)
LEGACY_NAME = "its name is not UTF-8, and was read as code page 437. If it looks wrong, unpack the archive yourself"


def unpack(
    archive: Path, members: Iterable[Member], folder: Path, reporter: Reporter
) -> list[Problem]:
    problems: list[Problem] = []
    links: dict[str, str] = {}
    budget, misspelt = Budget(archive), None
    for count, member in enumerate(members, 1):
        name = _safe_name(archive, member.name)
        if member.legacy_name:
            misspelt = misspelt or name
        if member.kind is Kind.SYMBOLIC_LINK:
            links[name] = posixpath.join(posixpath.dirname(name), member.link)
        elif member.kind is Kind.HARD_LINK:
            links[name] = member.link
        elif member.kind is Kind.OTHER:
            problems.append(Problem("ignored", name, "neither a file nor a folder"))
        elif not name.lower().startswith("__macosx/"):
            budget.spend(member.size)
            if _write(archive, member, folder, name):
                problems.append(
                    Problem("ignored", name, "in the archive twice, and only the later one is used")
                )
        if count % 256 == 0:
            reporter.advance(f"unpacking {archive.name}", member.percent, 100)
    for name, target in links.items():
        if not _copy_linked_file(folder, name, target, budget):
            problems.append(Problem("ignored", name, "a link that leads to no file in the archive"))
    return problems + ([Problem("similar-classes", misspelt, LEGACY_NAME)] if misspelt else [])


def _parts(name: str) -> list[str] | None:
    """The parts of a path, or None if it could lead out of the folder on any operating system."""
    parts = [part for part in name.replace("\\", "/").split("/") if part not in ("", ".")]
    escapes = (
        re.match(r"[/\\]|[A-Za-z]:[/\\]", name)
        or ".." in parts
        or any(Path(part).drive for part in parts)
    )
    return None if escapes or "\0" in name else parts


def _safe_name(archive: Path, name: str) -> str:
    if (parts := _parts(name)) is None:
        raise ResnetkitError(
            f"{archive} has the member {name[:200]!r}, whose path leads outside the archive. "
            "Make the archive again with relative paths."
        )
    if len(parts) > MAX_DEPTH:
        raise ResnetkitError(
            f"{archive} has folders nested more than {MAX_DEPTH} deep, which is over the limit."
        )
    return "/".join(parts)


def _write(archive: Path, member: Member, folder: Path, name: str) -> bool:
    """Returns whether an earlier member was replaced."""
    path = folder / name
    try:
        if member.kind is Kind.FOLDER:
            path.mkdir(parents=True, exist_ok=True)
            return False
        replaced = path.exists()
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            file.writelines(member.chunks())
        return replaced
    except OSError as error:
        if error.errno in FULL_DISK:
            raise
        raise ResnetkitError(
            f"Cannot unpack {name[:200]!r} from {archive}: {error.strerror}."
        ) from error


def _copy_linked_file(folder: Path, name: str, target: str, budget: Budget) -> bool:
    """A link to a file of the archive becomes a copy of that file."""
    if not (parts := _parts(posixpath.normpath(target))):
        return False
    original, path = folder.joinpath(*parts), folder / name
    try:
        if not original.is_file() or path.exists():
            return False
        budget.spend(original.stat().st_size)
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(original, path)
    except OSError as error:
        if error.errno in FULL_DISK:
            raise
        return False
    return True
