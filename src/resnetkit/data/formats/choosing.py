"""The one place that picks a format for a folder or a file, and has the pipeline read it.

Every format is asked to `detect`, and the most confident match wins. Only a tie is settled by
parsing: between two kinds of label file, or between label files and folders that could be classes.
"""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from resnetkit.core.errors import ResnetkitError, listing
from resnetkit.data import classes as class_names
from resnetkit.data import predicted, vocabulary
from resnetkit.data.dataset import Dataset, LabelKind
from resnetkit.data.formats import (
    box_tables,
    catalogue,
    coordinates,
    folders,
    not_class_folders,
    side_by_side,
    unread,
)
from resnetkit.data.formats.protocol import Confidence, Format, FormatMatch
from resnetkit.data.formats.side_by_side import SideBySide
from resnetkit.data.pipeline import assembly, finding
from resnetkit.data.pipeline.accounting import Coverage
from resnetkit.data.pipeline.records import Inventory, NoLabels, Request
from resnetkit.data.tree import Tree

LINK_DEPTH = 2  # links are checked in the data's folder, in its splits and in their classes


@dataclass(eq=False)
class _Reading:
    """One format's match. It is parsed when that is first needed, and at most once."""

    format: Format
    match: FormatMatch
    request: Request
    wrappers: Sequence[Tree]

    @property
    def confidence(self) -> Confidence:
        return self.match.confidence

    @functools.cached_property
    def parsed(self) -> Inventory | Dataset:
        parsed = self.format.read(self.match, self.request)
        if isinstance(parsed, Inventory) and not parsed.is_resolved:
            parsed.format_name = self.format.name
            finding.find_images(parsed)
        return parsed

    @property
    def inventory(self) -> Inventory:
        assert isinstance(self.parsed, Inventory)
        return self.parsed

    @functools.cached_property
    def dataset(self) -> Dataset:
        if isinstance(self.parsed, Dataset):
            return self.parsed
        return assembly.to_dataset(self.parsed, self.request, self.wrappers)

    def __str__(self) -> str:
        return f"{self.format.title} ({self.match.evidence})"

    @property
    def how_to_choose(self) -> str:
        if self.match.has_objects is False and len(self.match.files) == 1 and self.match.files[0]:
            return f"give {self.match.tree.root / self.match.files[0]} as DATA"
        return f"pass --layout {self.format.name}" if self.format.name else "pass --task detect"


@dataclass
class _Survey:
    """What the formats say of one tree."""

    side_by_side: SideBySide
    readings: list[_Reading] = field(default_factory=list)
    errors: list[ResnetkitError] = field(default_factory=list)  # over damaged files
    remarks: list[str] = field(default_factory=list)  # on other matches that were set aside

    def reaches(self, confidence: Confidence) -> bool:
        return any(reading.confidence >= confidence for reading in self.readings)


def read(tree: Tree, request: Request) -> Dataset:
    """Return the data in a tree, and note which layout it was taken for."""
    survey, wrappers = _innermost(tree, request, _formats(tree, request))
    inner = wrappers[-1].inside(wrappers[-1].folders()[0]) if wrappers else tree
    winner = _pick(inner, survey, request)
    is_one_export = winner.match.has_objects and winner.format.name
    if is_one_export and not inner.file and winner.match.tree.root == inner.root:
        survey.side_by_side.report_other_exports(winner.inventory)
    dataset = winner.dataset
    _note_choice(winner, survey, request)

    links = [] if inner.file else inner.broken_links(LINK_DEPTH)
    for folder in (inner, *wrappers):
        dataset = predicted.marked_by_seals(dataset, folder)
        links += folder.broken_links(0) if folder is not inner else []
    linked = {problem.path for problem in links}
    others = [problem for problem in dataset.problems if problem.path not in linked]
    return replace(dataset, problems=links + others)


def wrong_kind(path: Path, wanted: LabelKind | None) -> ResnetkitError:
    if wanted and wanted.has_objects:
        return ResnetkitError(
            f"This task needs boxes, and {path} has none. Give data such as VOC, COCO or YOLO."
        )
    return ResnetkitError(
        f"{path} has boxes, and this task needs labels of whole images. "
        "Give class folders or a table, or use a detector."
    )


def _formats(tree: Tree, request: Request) -> Sequence[Format]:
    """Return the formats to ask: the one that --layout names, or else all."""
    if request.options.layout is None:
        return catalogue.FORMATS
    stated = catalogue.named(request.options.layout)
    survey, _ = _innermost(tree, request, [stated])
    if survey.readings or survey.errors:
        request.used_flags.add("--layout")
        return [stated]
    if not request.is_only_source:
        return catalogue.FORMATS
    raise ResnetkitError(
        f"{tree.path} is not in the layout '{request.options.layout}', which needs {stated.needs}. "
        "Leave out --layout to see what it is taken for."
    )


def _innermost(
    tree: Tree, request: Request, formats: Sequence[Format]
) -> tuple[_Survey, list[Tree]]:
    """Return the survey of the folder that holds the data, and the folders that only wrap it."""
    wrappers: list[Tree] = []
    survey = _survey(tree, request, formats, wrappers)
    while not tree.file and len(tree.folders()) == 1 and not survey.reaches(Confidence.SIGNATURE):
        if tree.files() and (survey.errors or survey.reaches(Confidence.STRUCTURE)):
            break
        is_wrapper = vocabulary.is_wrapper(tree)
        if not is_wrapper and survey.reaches(Confidence.STRUCTURE):
            break
        inner = tree.inside(tree.folders()[0])
        inner_survey = _survey(inner, request, formats, [*wrappers, tree])
        # A lone folder of images is a class, unless label files lie among them.
        if not is_wrapper and not inner_survey.reaches(Confidence.LABEL_FILES):
            break
        wrappers.append(tree)
        tree, survey = inner, inner_survey
    return survey, wrappers


def _survey(
    tree: Tree, request: Request, formats: Sequence[Format], wrappers: Sequence[Tree]
) -> _Survey:
    survey = _Survey(SideBySide(formats, tree, request))

    def ask(option: Format) -> _Reading | None:
        try:
            match = option.detect(tree, request)
        except ResnetkitError as error:
            survey.errors.append(error)
            return None
        return _Reading(option, match, request, tuple(wrappers)) if match else None

    for reading in filter(None, map(ask, formats)):
        survey.readings.append(reading)
        if reading.confidence is Confidence.SIGNATURE and _suits(reading, request):
            return survey
    # A label file above sibling folders, such as a data.yaml, says how they belong together.
    if not any(reading.match.has_objects for reading in survey.readings):
        survey.readings[:0] = filter(None, [ask(survey.side_by_side.as_format())])
    return survey


def _suits(reading: _Reading, request: Request) -> bool:
    return request.wanted is None or reading.match.has_objects in (None, request.wants_objects)


def _pick(tree: Tree, survey: _Survey, request: Request) -> _Reading:
    suitable = [reading for reading in survey.readings if _suits(reading, request)]
    suitable = _with_stated_columns(suitable, request) or _without_sparse(suitable, survey)
    if not any(reading.confidence > Confidence.HINT for reading in suitable):
        if survey.errors:
            raise survey.errors[0]
        if survey.reaches(Confidence.LABEL_FILES) or (survey.readings and not suitable):
            raise wrong_kind(tree.path, request.wanted)
    if not suitable:
        raise _unrecognised(tree, request)

    winner = max(suitable, key=lambda reading: reading.confidence)
    if winner.confidence is Confidence.LABEL_FILES:
        winner = _settle_rivals(tree, suitable, survey)
    if winner.format is folders.FORMAT and request.options.layout is None:
        objection = not_class_folders.in_their_files(winner.inventory)
        objection = objection or not_class_folders.in_side_files(winner.inventory, winner.wrappers)
        if objection:
            raise ResnetkitError(objection)
    return winner


def _with_stated_columns(readings: list[_Reading], request: Request) -> list[_Reading]:
    """Return the readings to which --box-columns or --label-column could apply, if one is given."""
    with_columns = [reading for reading in readings if reading.format.has_columns]
    if request.options.box_columns:
        return [reading for reading in with_columns if reading.match.has_objects]
    if request.options.label_columns:
        return [reading for reading in with_columns if reading.confidence > Confidence.HINT]
    return []


def _without_sparse(readings: list[_Reading], survey: _Survey) -> list[_Reading]:
    """Drop a stray file that labels a few of the images, where something else may label more."""
    if sum(reading.confidence > Confidence.HINT for reading in readings) < 2:
        return readings
    sparse = {}
    for reading in readings:
        if reading.confidence is Confidence.LABEL_FILES and reading.format.name:
            with contextlib.suppress(ResnetkitError):  # it counts once the rivals are settled
                coverage = Coverage.of(reading.inventory)
                if coverage.is_sparse:
                    sparse[reading] = coverage
    others = [reading for reading in readings if reading not in sparse]
    if not any(reading.confidence > Confidence.HINT for reading in others):
        return readings
    for reading, coverage in sparse.items():
        survey.readings.remove(reading)
        survey.remarks.append(f"{reading} {coverage}. To use it, {reading.how_to_choose}.")
    return others


def _settle_rivals(tree: Tree, readings: list[_Reading], survey: _Survey) -> _Reading:
    """Return the one source of labels among label files and class folders, or refuse."""
    rivals = [reading for reading in readings if reading.confidence is Confidence.LABEL_FILES]
    by_confidence = {reading.confidence: reading for reading in readings}
    by_folder = by_confidence.get(Confidence.FOLDER_NAMES)
    are_exports = any(r.match.has_objects and r.match.rules_out_folders for r in rivals)
    if are_exports or Confidence.STRUCTURE in by_confidence:
        by_folder = None
    if len(rivals) == 1 and by_folder is None:
        return rivals[0]

    # Unless the task asks for boxes, labels of whole images come first.
    of_boxes = [reading for reading in rivals if reading.match.has_objects]
    of_images = _readable([reading for reading in rivals if reading not in of_boxes], survey)
    if not of_images or by_folder:
        of_boxes = _readable(of_boxes, survey)
    if by_folder and not _could_be_classes(by_folder, of_boxes, bool(of_images or of_boxes)):
        by_folder = None
    remaining = _beside_class_folders(by_folder, of_images) if by_folder else of_images or of_boxes
    if len(remaining) > 1:
        choices = "".join(f"\n  {reading}: {reading.how_to_choose}" for reading in remaining)
        raise ResnetkitError(
            f"{tree.path} has more than one source of labels, in more than one format:{choices}"
        )
    if not remaining:
        raise survey.errors[-1]
    return remaining[0]


def _readable(readings: list[_Reading], survey: _Survey) -> list[_Reading]:
    """Return those that can be parsed. The others become the survey's errors."""
    readable = []
    for reading in readings:
        try:
            # Placing boxes opens every image, so that waits until they have won.
            _ = reading.parsed if reading.match.has_objects else reading.dataset
            readable.append(reading)
        except ResnetkitError as error:
            survey.readings.remove(reading)
            survey.errors.append(error)
    return readable


def _could_be_classes(by_folder: _Reading, of_boxes: list[_Reading], has_rivals: bool) -> bool:
    for reading in of_boxes:
        if side_by_side.has_images_outside_class_folders(reading.inventory):
            return False
    return not (has_rivals and not_class_folders.in_their_files(by_folder.inventory))


def _beside_class_folders(by_folder: _Reading, others: list[_Reading]) -> list[_Reading]:
    """Return the sources of labels that remain, once files that only index the folders are not."""
    folder_of_image = {item.image: item.labels for item in by_folder.inventory.items}
    for reading in others:
        listed = reading.dataset
        labels = {item.image: item.labels for item in reading.inventory.items}
        shared = list(labels.keys() & folder_of_image.keys())
        renames_folders = len(shared) == len(labels) and class_names.is_one_to_one(
            [labels[image] for image in shared], [folder_of_image[image] for image in shared]
        )
        # A list of URLs or checksums has a different "label" for each image.
        has_no_classes = (
            len(listed.classes) == listed.size > max(2, len(by_folder.inventory.classes))
        )
        if set(listed.classes) <= set(by_folder.inventory.classes):
            if labels.keys() > folder_of_image.keys():
                return others
        elif reading.match.rules_out_folders:
            if not renames_folders:
                return others
        elif not has_no_classes and not (renames_folders and "".join(listed.classes).isdecimal()):
            return [*others, by_folder]
    return [by_folder]


def _note_choice(winner: _Reading, survey: _Survey, request: Request) -> None:
    note = request.reporter.note
    ignored = {problem.path for problem in winner.dataset.problems if problem.kind == "ignored"}
    used = replace(winner.match, files=[name for name in winner.match.files if name not in ignored])
    note(f"Layout: {winner.dataset.layout} ({used.evidence}).")
    if isinstance(winner.parsed, Inventory):
        for text in winner.parsed.notes.notes:
            note(text)
    for other in survey.readings:
        if other is winner or not _suits(other, request):
            continue
        if other.match.has_objects and not winner.match.has_objects:
            note(f"Not used: {other}. To use that instead, pass --task detect.")
        elif other.confidence is Confidence.LABEL_FILES:
            note(f"Not used: {other}. To use that instead, {other.how_to_choose}.")
    for remark in [*survey.remarks, *survey.errors]:
        note(f"Not used: {remark}")


def _unrecognised(tree: Tree, request: Request) -> ResnetkitError:
    path = tree.path
    if tree.file and path.suffix.lower() in box_tables.SUFFIXES and path.is_file():
        return ResnetkitError(
            f"{path} has no header row with the columns image and label, and its rows are not "
            "image files with their classes or boxes. For boxes, say what each column is, as in "
            f"{coordinates.EXAMPLE_FLAG}."
        )
    if tree.file:
        return ResnetkitError(
            f"{path} is neither a folder nor a file of labels. Give the folder of your data."
        )
    is_image_folder = vocabulary.is_image_folder(path.absolute().name)
    if is_image_folder and _survey(tree.above(), request, catalogue.FORMATS, ()).reaches(
        Confidence.LABEL_FILES
    ):
        return ResnetkitError(
            f"{path} holds only the images. Give the folder above it, which has their labels."
        )
    for link in tree.broken_links(LINK_DEPTH):
        return ResnetkitError(
            f"{path} holds no labelled images, and {link.path} in it is {link.detail}."
        )
    if request.wants_objects:
        return wrong_kind(path, request.wanted)

    has_images = tree.has_images()
    message = f"{path} holds {'images, but no labels' if has_images else 'no images'}. "
    parts = sorted(vocabulary.layout_parts(tree.folders()))
    if parts:
        message += (
            f"Folders named like {listing(parts, 3)} are parts of a layout, and are not taken for "
            "classes. "
        )
    message += (
        f"{unread.TO_CLASSES} CIFAR, IDX and ILSVRC files are read too, and boxes as VOC, COCO or "
        "YOLO."
    )
    return NoLabels(message) if has_images else ResnetkitError(message)
