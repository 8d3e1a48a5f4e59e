"""Files in a format of boxes that label only whole images: COCO with no bbox, and labelme's flags."""

from collections import defaultdict
from pathlib import Path

from resnetkit.core.errors import ResnetkitError
from resnetkit.data import classes
from resnetkit.data.dataset import UNSPLIT, Dataset
from resnetkit.data.readers import labelled
from resnetkit.data.readers.boxes import paths
from resnetkit.data.readers.boxes.listing import Listing
from resnetkit.data.readers.claims import Claim, Request
from resnetkit.data.sources.files import Files


def are_labelled(found: Listing) -> bool:
    return any(entry.labels for entry in found.entries) and not any(
        entry.boxes for entry in found.entries
    )


def claim(path: Path, found: Listing, evidence: str, request: Request) -> Claim:
    by_folder: dict[str, set[str]] = defaultdict(set)
    for entry in found.entries:
        by_folder[paths.folder_of(entry.image)].update(entry.labels)
    in_class_folders = len(by_folder) > 1 and not any(map(paths.is_laid_out, by_folder))
    # Folders of species inside folders of kingdoms would be read as kingdoms.
    at_top = all(folder.count("/") <= 2 for folder in by_folder)
    if (
        path.is_dir()
        and in_class_folders
        and at_top
        and all(len(labels) == 1 for labels in by_folder.values())
    ):
        raise ResnetkitError(
            f"{found.root / found.label_files[0]} labels whole images, which are in a folder for each class already. "
            "Give the folder that holds those, or the path of a file that labels all the images."
        )

    def read() -> Dataset:
        splits = {entry.split for entry in found.entries}
        rest = "train" if len(splits) > 1 else UNSPLIT
        rows = (
            labelled.Labelled(
                entry.image, list(map(classes.tidy, entry.labels)), entry.split or rest
            )
            for entry in found.entries
        )
        source = found.source or Files(found.root)
        return labelled.assemble(found.root, rows, source, request.wanted, found.all_problems())

    choose_by = found.label_files[0] if len(found.label_files) == 1 else None
    return Claim(
        f"{found.layout}, with labels of whole images",
        evidence,
        read,
        choose_by,
        rules_out_folders=True,
    )
