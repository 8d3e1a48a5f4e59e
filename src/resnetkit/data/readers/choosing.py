"""The one place that picks among the readers' claims to a path."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from resnetkit.core.errors import ResnetkitError
from resnetkit.core.progress import Progress, Reporter
from resnetkit.data.dataset import Dataset, LabelKind
from resnetkit.data.readers import side_files
from resnetkit.data.readers.claims import Claim, Reader, Request, Strength

SIDE_FILE_DEPTH = 2  # as far down as train/site_a/labels.csv


@dataclass
class Survey:
    """What the readers say of one path."""

    claims: dict[Claim, Request] = field(
        default_factory=dict
    )  # each with its reader's notes and used files
    errors: list[ResnetkitError] = field(
        default_factory=list
    )  # from readers that met a damaged file

    def reaches(self, strength: Strength) -> bool:
        return any(claim.strength >= strength for claim in self.claims)


def survey(path: Path, request: Request, readers: Sequence[Reader]) -> Survey:
    def pass_on_progress(event: Progress) -> None:
        if event.stage:
            request.reporter.advance(event.stage, event.done, event.total, event.text)

    found = Survey()
    for reader in readers:
        own = replace(request, reporter=Reporter(pass_on_progress), used_files=set())
        try:
            claim = reader(path, own)
        except ResnetkitError as error:
            found.errors.append(error)
            continue
        if claim:
            found.claims[claim] = own
            if claim.strength is Strength.SIGNATURE and _suits(claim, request.wanted):
                break
    return found


def read_best(path: Path, request: Request, found: Survey) -> Dataset | None:
    """The data by the best claim, with a note that names its layout; or None if there is no claim."""
    suitable = [claim for claim in found.claims if _suits(claim, request.wanted)]
    if not any(claim.strength > Strength.HINT for claim in suitable):
        if found.errors:
            raise found.errors[0]
        if found.reaches(Strength.LABEL_FILES) or (found.claims and not suitable):
            raise wrong_kind(path, request.wanted)
    if not suitable:
        return None
    claim = _best(path, suitable)
    dataset = claim.read()
    request.reporter.note(f"Layout: {dataset.layout or claim.layout} ({claim.evidence}).")
    for note in found.claims[claim].reporter.notes:
        request.reporter.note(note)
    for other in suitable:
        if other is not claim and other.strength is Strength.LABEL_FILES:
            remedy = "pass --task detect" if other.has_objects else _how_to_choose(path, other)
            request.reporter.note(
                f"Not used: {other.layout} ({other.evidence}). To use that instead, {remedy}."
            )
    for error in found.errors:
        request.reporter.note(f"Not used: {error}")
    dataset, used = (
        replace(dataset, layout=dataset.layout or claim.layout),
        found.claims[claim].used_files,
    )
    if path.is_dir() and (used or claim.strength <= Strength.FOLDER_NAMES):
        return side_files.review(path, SIDE_FILE_DEPTH, dataset, used, request.reporter)
    return dataset


def wrong_kind(path: Path, wanted: LabelKind | None) -> ResnetkitError:
    if wanted and wanted.has_objects:
        return ResnetkitError(
            f"This task needs boxes, and {path} has none. Give data such as VOC, COCO or YOLO."
        )
    return ResnetkitError(
        f"{path} has boxes, and this task needs labels of whole images. "
        "Give class folders or a table, or use a detector."
    )


def _suits(claim: Claim, wanted: LabelKind | None) -> bool:
    return wanted is None or claim.has_objects in (None, wanted.has_objects)


def _best(path: Path, claims: list[Claim]) -> Claim:
    strongest = max(
        claims, key=lambda claim: claim.strength
    )  # among equals, the first in the table of readers
    if strongest.strength is not Strength.LABEL_FILES:
        return strongest
    rivals = [claim for claim in claims if claim.strength is Strength.LABEL_FILES]
    if not any(claim.strength is Strength.STRUCTURE or claim.rules_out_folders for claim in claims):
        rivals += [claim for claim in claims if claim.strength is Strength.FOLDER_NAMES]
    # Unless the task asks for boxes, labels of whole images come first.
    rivals = [claim for claim in rivals if not claim.has_objects] or rivals
    by_folder = next((claim for claim in rivals if claim.strength is Strength.FOLDER_NAMES), None)
    if by_folder and len(rivals) > 1:
        rivals = _beside_class_folders(
            by_folder, [claim for claim in rivals if claim is not by_folder]
        )
    if len(rivals) > 1:
        choices = "".join(
            f"\n  {claim.layout} ({claim.evidence}): {_how_to_choose(path, claim)}"
            for claim in rivals
        )
        raise ResnetkitError(
            f"{path} has more than one source of labels, in more than one format:{choices}"
        )
    return rivals[0]


def _beside_class_folders(by_folder: Claim, others: list[Claim]) -> list[Claim]:
    """Label files that add no class to the folders are an index of them, and are read only if they add images."""
    try:
        folders = by_folder.read()
    except ResnetkitError:  # the files in them show that they are not classes
        return others
    for claim in others:
        listed = claim.read()
        if set(listed.classes) <= set(folders.classes):
            if _image_names(listed) > _image_names(folders):
                return others
        elif (
            not len(folders.classes) < len(listed.classes) == listed.size > 2
        ):  # as a list of URLs or checksums has
            return [*others, by_folder]
    return [by_folder]


def _image_names(dataset: Dataset) -> set[str]:
    return {name for split in dataset.splits.values() for name in split.names}


def _how_to_choose(path: Path, claim: Claim) -> str:
    return (
        f"give {path / claim.choose_by} as DATA"
        if claim.choose_by
        else "move the other label files out"
    )
