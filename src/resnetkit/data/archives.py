"""A zip or tar archive as DATA: unpacked into the temporary folder, and read there as a folder.

Unpacking makes only folders and plain files, so nothing in an archive can reach outside its copy.
"""

import contextlib
import errno
import functools
import os
import posixpath
import re
import shutil
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

from resnetkit.core.errors import ResnetkitError, listing
from resnetkit.core.files import is_possible_name, read_json, write_json
from resnetkit.core.problems import Problem
from resnetkit.core.progress import Progress, Reporter
from resnetkit.data import vocabulary
from resnetkit.data.dataset import Dataset
from resnetkit.data.parsing import members
from resnetkit.data.parsing.members import Member, MemberKind
from resnetkit.data.sources.scratch import Budget, Scratch
from resnetkit.data.sources.wrappers import Unpacked
from resnetkit.data.tree import Tree, is_image

SUFFIXES = (".zip", *members.TAR_SUFFIXES)
MAX_DEPTH = 64
FULL_DISK = (errno.ENOSPC, errno.EDQUOT)
LEGACY_NAME = (
    "its name is not UTF-8, and was read as code page 437. "
    "If it looks wrong, unpack the archive yourself"
)


def containing(path: Path) -> Path | None:
    """Return the archive that `path` names, or leads into as `data.zip/labels.csv` does."""
    for candidate in (path, *path.parents):
        if candidate.name.lower().endswith(SUFFIXES) and candidate.is_file():
            return candidate
    return None


def read(
    path: Path, archive: Path, reporter: Reporter, read_copy: Callable[[Path, Reporter], Dataset]
) -> Dataset:
    """Return the data at `path`, which is `archive` or lies inside it.

    `read_copy` reads the unpacked copy. Whatever it says of that is made to speak of the archive.
    """
    scratch = Scratch([archive])
    folder = scratch.filled("unpacked", functools.partial(_unpack, archive, reporter))
    unpacked = folder / "files" / archive.name  # under that name, since messages show it
    problems = read_json(folder / "problems.json", list[Problem])

    def shown(text: str) -> str:
        return text.replace(str(unpacked), str(archive))

    def pass_on(event: Progress) -> None:
        if event.stage:
            reporter.advance(event.stage, event.done, event.total, event.text)
        else:
            reporter.note(shown(event.text))

    try:
        dataset = read_copy(_path_in_copy(path, archive, unpacked), Reporter(pass_on))
    except ResnetkitError as error:
        reporter.note_problems(problems)  # they may be the cause
        error.args = (shown(str(error)),)
        raise
    for problem in dataset.problems:
        problems.append(Problem(problem.kind, shown(problem.path), shown(problem.detail)))
    splits = dict(dataset.splits)
    for name, split in splits.items():
        if not split.source.in_memory:
            splits[name] = replace(split, source=Unpacked(split.source, archive, scratch))
    return replace(dataset, path=path, splits=splits, problems=problems)


def _path_in_copy(path: Path, archive: Path, unpacked: Path) -> Path:
    tree = Tree(unpacked)
    if path == archive:
        return _unwrapped(tree).root
    inner = Path(os.path.normpath(unpacked / path.relative_to(archive)))
    if not inner.is_relative_to(unpacked) or not (inner.exists() or containing(inner)):
        raise ResnetkitError(
            f"{archive} has no {path.relative_to(archive)}. "
            f"It holds {listing(tree.folders() + tree.files())}."
        )
    return inner


def _unwrapped(tree: Tree) -> Tree:
    """Go inside folders that only wrap the data. One of images is a class, and `train` a split."""
    folders = tree.folders()
    if len(folders) != 1 or tree.files() or vocabulary.split_named(folders[0]):
        return tree
    inner = tree.inside(folders[0])
    is_a_class = inner.files() and inner.files() == inner.images_in() and len(inner.folders()) < 2
    return tree if is_a_class else _unwrapped(inner)


def _unpack(archive: Path, reporter: Reporter, folder: Path) -> None:
    target = folder / "files" / archive.name
    target.mkdir(parents=True)
    members_of = members.of_zip if members.is_zip(archive) else members.of_tar
    with contextlib.closing(members_of(archive)) as contents:
        problems = _write_members(archive, contents, target, reporter)
    write_json(folder / "problems.json", problems)


def _write_members(
    archive: Path, contents: Iterable[Member], folder: Path, reporter: Reporter
) -> list[Problem]:
    problems = []
    link_targets: dict[str, str] = {}
    legacy_names = []
    budget = Budget(archive)
    for count, member in enumerate(contents, 1):
        name = _safe_name(archive, member.name)
        if member.has_legacy_name:
            legacy_names.append(name)
        if not all(map(is_possible_name, name.split("/"))):
            problems.append(_leave_out_reserved(archive, name))
        elif member.kind is MemberKind.SYMBOLIC_LINK:
            link_targets[name] = posixpath.join(posixpath.dirname(name), member.link)
        elif member.kind is MemberKind.HARD_LINK:
            link_targets[name] = member.link
        elif member.kind is MemberKind.OTHER:
            problems.append(Problem("ignored", name, "neither a file nor a folder"))
        elif not name.lower().startswith("__macosx/"):
            budget.spend(member.size)
            if _write_member(archive, member, folder, name):
                detail = "in the archive twice, and only the later one is used"
                problems.append(Problem("ignored", name, detail))
        if count % 256 == 0:
            reporter.advance(f"unpacking {archive.name}", member.percent, 100)
    for name, target in link_targets.items():
        if not _copy_linked_file(folder, name, target, budget):
            problems.append(Problem("ignored", name, "a link that leads to no file in the archive"))
    if legacy_names:
        problems.append(Problem("similar-classes", legacy_names[0], LEGACY_NAME))
    return problems


def _safe_parts(name: str) -> list[str] | None:
    """Return the parts of a path, or None if it could lead out of the folder on any system."""
    parts = [part for part in name.replace("\\", "/").split("/") if part not in ("", ".")]
    is_absolute = re.match(r"[/\\]|[A-Za-z]:[/\\]", name) or any(Path(p).drive for p in parts)
    return None if is_absolute or ".." in parts or "\0" in name else parts


def _safe_name(archive: Path, name: str) -> str:
    parts = _safe_parts(name)
    if parts is None:
        raise ResnetkitError(
            f"{archive} has the member {name[:200]!r}, whose path leads outside the archive. "
            "Make the archive again with relative paths."
        )
    if len(parts) > MAX_DEPTH:
        raise ResnetkitError(
            f"{archive} has folders nested more than {MAX_DEPTH} deep, which is over the limit."
        )
    return "/".join(parts)


def _leave_out_reserved(archive: Path, name: str) -> Problem:
    """Return the problem of a member whose path Windows reserves, or stop if it is an image.

    Writing it need not fail: it could go to a device, to another name or to a hidden stream.
    """
    if is_image(name):
        raise ResnetkitError(
            f"{archive} has the image {name[:200]!r}, whose path Windows does not allow. Unpack "
            "the archive with a program that renames such files, and give the folder."
        )
    return Problem("ignored", name, "a path that Windows does not allow")


def _write_member(archive: Path, member: Member, folder: Path, name: str) -> bool:
    """Write a file or make a folder, and return whether an earlier member was replaced."""
    path = folder / name
    try:
        if member.kind is MemberKind.FOLDER:
            path.mkdir(parents=True, exist_ok=True)
            return False
        is_repeat = path.exists()
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            file.writelines(member.chunks())
        return is_repeat
    except OSError as error:
        if error.errno in FULL_DISK:
            raise
        message = f"Cannot unpack {name[:200]!r} from {archive}: {error.strerror}."
        raise ResnetkitError(message) from error


def _copy_linked_file(folder: Path, name: str, target: str, budget: Budget) -> bool:
    """Make a link to a file of the archive a copy of it, and return whether that was possible."""
    parts = _safe_parts(posixpath.normpath(target))
    if not parts:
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
