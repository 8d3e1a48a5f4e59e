"""Every side file gives the splits, stops the command if it looks like the true labels, or is named in a problem."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from resnetkit.core.errors import counted, listing
from resnetkit.core.problems import Problem
from resnetkit.core.progress import Reporter
from resnetkit.data.dataset import UNSPLIT, Dataset
from resnetkit.data.readers import folders, names
from resnetkit.data.readers.directories import is_image, levels
from resnetkit.data.readers.side_files import rival_labels, splits
from resnetkit.data.readers.side_files.matching import Index
from resnetkit.data.readers.tables import label_maps
from resnetkit.data.readers.tables.finding import MAX_FILES_OF_A_KIND

MAX_BYTES = 10**8  # a larger file is named, and not looked into


def review(
    root: Path, depth: int, dataset: Dataset, used: Collection[Path], reporter: Reporter
) -> Dataset:
    """Looks at the files down to `depth` folders below `root`, except those that are `used`."""
    files, details = _unused(root, depth, used)
    if not files and not details:
        return dataset
    index, stated = Index(dataset), {}
    for name in files:
        details[name] = "not used for labels or splits"
        if not (root / name).is_file() or (root / name).stat().st_size > MAX_BYTES:
            continue
        if dataset.layout == folders.LAYOUT:
            rival_labels.refuse(root, name, index)
            numbers = label_maps.read(root / name, set()) if label_maps.NAME.fullmatch(name) else {}
            if set(dataset.classes) <= set(map(str, numbers)):
                details[name] = (
                    "it names the class numbers, but classes keep the names of their folders"
                )
        if UNSPLIT in dataset.splits and (members := splits.stated_in(root, name, index)):
            stated[name] = members
    dataset, applied = splits.apply(dataset, stated)
    if applied:
        reporter.note(f"Splits come from {listing(applied)}.")
    # What is said here of a file of splits replaces what the layout's reader said of it.
    problems = [problem for problem in dataset.problems if problem.path not in stated]
    details |= dict.fromkeys(
        stated,
        "a file of splits that is not used. Such files are read if they give one train split and a val or test split, "
        "with most of the images and none twice",
    )
    named = {*applied, *(problem.path for problem in problems)}
    problems += [
        Problem("ignored", name, detail) for name, detail in details.items() if name not in named
    ]
    return replace(dataset, problems=problems)


def _unused(root: Path, depth: int, used: Collection[Path]) -> tuple[list[str], dict[str, str]]:
    """The files that stand alone; and for each run of files with one for every image, its first, with what to say."""
    single, runs = [], {}
    for prefix, _, files in levels(root, depth):
        by_suffix = defaultdict(list)
        for name in filter(names.may_hold_labels, files):
            if root / prefix / name not in used:
                by_suffix[Path(name).suffix.lower()].append(name)
        stems = (
            {name.rpartition(".")[0] for name in files if is_image(name)} if by_suffix else set()
        )
        for suffix, own in by_suffix.items():
            many = len(own) > MAX_FILES_OF_A_KIND
            many |= suffix == ".xml" and len(own) > 1
            run = [name for name in own if many or name.rpartition(".")[0] in stems]
            single += [prefix + name for name in own if not many and name not in run]
            if run:
                runs[prefix + run[0]] = (
                    f"not used for labels or splits ({counted(len(run), f'{suffix} file')} here)"
                )
    return single, runs
