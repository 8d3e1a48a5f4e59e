"""The files that name numbered classes, one to a line."""

from collections.abc import Iterable
from pathlib import Path

from resnetkit.core.errors import ResnetkitError, listing
from resnetkit.core.progress import Reporter
from resnetkit.data.objects import UnusableLabels
from resnetkit.data.readers.boxes import documents, paths

ENDINGS = ("classes.txt", ".names", "darknet.labels")


def near(root: Path, label_files: Iterable[str], reporter: Reporter) -> dict[int, str] | None:
    """The names in the lists that lie beside the label files or in a folder above them, if there is any."""
    folders = set(map(Path, {paths.folder_of(name) for name in label_files}))
    homes = sorted(
        {root, *(root / home for folder in folders for home in [folder, *folder.parents])}
    )
    files = [home / name for home in homes for name in paths.files(home, *ENDINGS)]
    lists = {tuple(documents.lines(file, reporter)) for file in files}
    if len(lists) > 1:
        raise ResnetkitError(
            f"The lists of classes in {listing(files)} differ. Keep the right one."
        )
    return dict(enumerate(lists.pop())) if lists else None


def name_of(number: float, names: dict[int, str] | None) -> str:
    if not (float(number).is_integer() and number >= 0 and (names is None or int(number) in names)):
        raise UnusableLabels(f"{number:g} is not the number of a listed class")
    return str(int(number)) if names is None else names[int(number)]
