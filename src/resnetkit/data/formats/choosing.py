"""The one place that picks a format for a folder or a file, and has the pipeline read it.

The most confident match wins, and usually no other is parsed. Rivals are parsed only where there
are several sources of labels, to see whether they are damaged, label few of the images, or merely
repeat the class folders. Class folders rest on names alone, so they must also have no evidence
against them.
"""

import contextlib
from dataclasses import replace
from pathlib import Path

from resnetkit.core.errors import ResnetkitError, listing
from resnetkit.data import predicted, vocabulary
from resnetkit.data.dataset import Dataset, LabelKind
from resnetkit.data.formats import (
    beside_folders,
    box_tables,
    catalogue,
    class_masks,
    class_tables,
    coordinates,
    folders,
    side_by_side,
    survey,
    unread,
)
from resnetkit.data.formats.protocol import Confidence
from resnetkit.data.formats.survey import Reading, Survey
from resnetkit.data.parsing import headings
from resnetkit.data.pipeline import accounting
from resnetkit.data.pipeline.records import Inventory, NoLabels, Request
from resnetkit.data.tree import Tree

LINK_DEPTH = 2  # links are checked in the data's folder, in its splits and in their classes


def read(tree: Tree, request: Request) -> Dataset:
    """Return the data in a tree, and note which layout it was taken for."""
    surveyed = survey.of(tree, request)
    choice = _Choice(surveyed)
    winner = choice.winner()
    if isinstance(winner.parsed, Inventory):
        accounting.refuse_mostly_unlisted(winner.parsed, winner.coverage, request)
        if request.is_only_source:
            accounting.note_images_beside_file(winner.parsed, winner.coverage)
        is_one_export = winner.match.has_objects and winner.format.name != side_by_side.NAME
        if is_one_export and winner.match.tree == surveyed.tree and not surveyed.tree.file:
            surveyed.side_by_side.report_other_exports(winner.parsed)
    dataset = winner.dataset
    request.used_flags.update(winner.request.used_flags)
    for note in [*_notes(winner), *choice.notes_on_others(winner)]:
        request.reporter.note(note)

    for folder in (surveyed.tree, *surveyed.wrappers):
        dataset = predicted.marked_by_seals(dataset, folder)
    return _with_broken_links(dataset, surveyed)


def wrong_kind(path: Path, wanted: LabelKind | None) -> ResnetkitError:
    if wanted is LabelKind.PIXELS:
        return ResnetkitError(
            f"This task needs masks or polygons, and {path} has none. {unread.TO_MASKS}"
        )
    if wanted and wanted.has_objects:
        return ResnetkitError(
            f"This task needs boxes, and {path} has none. Give data such as VOC, COCO or YOLO."
        )
    return ResnetkitError(
        f"{path} has boxes, and this task needs labels of whole images. "
        "Give class folders or a table, or use a detector."
    )


class _Choice:
    """Narrows a survey's readings down to one, and keeps the reasons for setting others aside."""

    def __init__(self, surveyed: Survey) -> None:
        self._survey, self._request = surveyed, surveyed.request
        self._readings = [reading for reading in surveyed.readings if reading.suits_task]
        self._errors = list(surveyed.errors)
        self._sparse: list[Reading] = []

    def winner(self) -> Reading:
        self._keep_those_with_stated_columns()
        self._refuse_if_nothing_fits()
        self._refuse_held_out_table_beside_folders()
        self._drop_sparse()
        winner = max(self._readings, key=lambda reading: reading.confidence)
        if winner.confidence is Confidence.LABEL_FILES:
            winner = self._among_label_files()
        if winner.format is folders.FORMAT and self._request.options.layout is None:
            beside_folders.refuse_unless_classes(winner)
        return winner

    def notes_on_others(self, winner: Reading) -> list[str]:
        remarks = []
        for other in self._readings:
            if other.format is class_masks.FORMAT and other is not winner:
                remarks.append(f"{other}. To use that instead, pass --task semantic.")
            elif other.match.has_objects and not winner.match.has_objects:
                remarks.append(f"{other}. To use that instead, pass --task detect.")
            elif other.confidence is Confidence.LABEL_FILES and other is not winner:
                remarks.append(f"{other}. To use that instead, {other.how_to_choose}.")
        used_files = winner.parsed.used_files if isinstance(winner.parsed, Inventory) else set()
        for other in self._sparse:
            if not used_files.issuperset(other.match.files):  # as a list of the classes
                remarks.append(f"{other} {other.coverage}. To use it, {other.how_to_choose}.")
        return [f"Not used: {remark}" for remark in (*remarks, *self._errors)]

    def _at_least(self, confidence: Confidence) -> list[Reading]:
        return [reading for reading in self._readings if reading.confidence >= confidence]

    def _keep_those_with_stated_columns(self) -> None:
        """Let --box-columns or --label-column pick the formats that have such columns."""
        options = self._request.options
        fitting = [r for r in self._at_least(Confidence.LABEL_FILES) if r.format.has_columns]
        if options.box_columns:
            fitting = [reading for reading in fitting if reading.match.has_objects]
        if fitting and (options.box_columns or options.label_columns):
            self._readings, self._errors = fitting, []

    def _refuse_if_nothing_fits(self) -> None:
        if self._at_least(Confidence.FOLDER_NAMES):
            return
        if self._errors:
            raise self._errors[0]
        suits_none = self._survey.readings and not self._readings
        if suits_none or self._survey.reaches(Confidence.LABEL_FILES):
            raise wrong_kind(self._survey.tree.path, self._request.wanted)
        if not self._readings:
            raise _unrecognised(self._survey.tree, self._request)

    def _refuse_held_out_table_beside_folders(self) -> None:
        """Stop if the training images are in class folders, and a table labels the test images."""
        class_folders = self._class_folders(self._readings)
        for reading in self._readings:
            if class_folders and beside_folders.labels_a_further_split(reading, class_folders):
                root = self._survey.tree.root
                raise ResnetkitError(
                    f"{root} has class folders, and {reading} labels other images to hold out. "
                    f"Give both as DATA: {root} {root / reading.match.files[0]}. To use only the "
                    "folders, pass --layout folders."
                )

    def _drop_sparse(self) -> None:
        """Set aside a stray file that labels few of the images, if a rival may label more."""
        candidates = self._at_least(Confidence.FOLDER_NAMES)
        if len(candidates) < 2:
            return
        sparse = []
        for reading in candidates:
            if reading.confidence is Confidence.LABEL_FILES:
                with contextlib.suppress(ResnetkitError):  # `_drop_unreadable` deals with that
                    if reading.coverage.is_sparse and not self._may_correct_folders(reading):
                        sparse.append(reading)
        if len(sparse) < len(candidates):
            self._sparse = sparse
            for reading in sparse:
                self._readings.remove(reading)

    def _may_correct_folders(self, reading: Reading) -> bool:
        """Return whether a file gives other labels to some images of the class folders."""
        class_folders = self._class_folders(self._readings)
        if class_folders is None or reading.match.has_objects:
            return False
        return reading.coverage.listed <= {item.image for item in class_folders.inventory.items}

    def _drop_unreadable(self, readings: list[Reading]) -> list[Reading]:
        """Set aside those of `readings` that turn out to be damaged, and return the others."""
        for reading in readings:
            try:
                # Placing boxes opens every image, so that waits until they have won.
                _ = reading.parsed if reading.match.has_objects else reading.dataset
            except ResnetkitError as error:
                self._readings.remove(reading)
                self._errors.append(error)
        return [reading for reading in readings if reading in self._readings]

    def _among_label_files(self) -> Reading:
        """Return the one source of labels among label files and class folders, or refuse."""
        rivals = self._at_least(Confidence.LABEL_FILES)
        class_folders = self._class_folders(rivals)
        if len(rivals) == 1 and class_folders is None:
            return rivals[0]

        of_images = self._drop_unreadable([r for r in rivals if not r.match.has_objects])
        of_boxes = [reading for reading in rivals if reading.match.has_objects]
        if class_folders or not of_images:
            of_boxes = self._drop_unreadable(of_boxes)
        # Unless the task asks for boxes, labels of whole images come first, if they plainly are.
        remaining = of_images or of_boxes
        if of_boxes and of_images and all(map(self._has_guessed_labels, of_images)):
            remaining = of_images + of_boxes
        if class_folders and remaining and beside_folders.are_not_classes(class_folders, of_boxes):
            class_folders = None
        if class_folders:
            remaining = beside_folders.remaining_sources(class_folders, of_images)

        if not remaining:
            raise self._errors[-1]
        if len(remaining) > 1:
            choices = "".join(f"\n  {reading}: {reading.how_to_choose}" for reading in remaining)
            raise ResnetkitError(
                f"{self._survey.tree.path} has more than one source of labels, in more than one "
                f"format:{choices}"
            )
        return remaining[0]

    def _has_guessed_labels(self, reading: Reading) -> bool:
        """Return whether a table's column was taken for labels only because it has no other."""
        if reading.format is not class_tables.FORMAT or self._request.options.label_columns:
            return False
        heading = reading.inventory.label_heading
        return heading is not None and headings.first([heading], *headings.LABEL_TIERS) is None

    def _class_folders(self, rivals: list[Reading]) -> Reading | None:
        """Return the reading as class folders, unless some match has ruled that out."""
        by_confidence = {reading.confidence: reading for reading in self._readings}
        are_exports = any(r.match.has_objects and r.match.rules_out_folders for r in rivals)
        if are_exports or Confidence.STRUCTURE in by_confidence:
            return None
        return by_confidence.get(Confidence.FOLDER_NAMES)


def _notes(winner: Reading) -> list[str]:
    """Return the note that names the layout by the files that were read, and the format's own."""
    match, others = winner.match, []
    if isinstance(winner.parsed, Inventory):
        used = [name for name in match.files if name in winner.parsed.used_files]
        match, others = replace(match, files=used or match.files), winner.parsed.notes.notes
    return [f"Layout: {winner.dataset.layout} ({match.evidence}).", *others]


def _with_broken_links(dataset: Dataset, surveyed: Survey) -> Dataset:
    links = [] if surveyed.tree.file else surveyed.tree.broken_links(LINK_DEPTH)
    for wrapper in surveyed.wrappers:
        links += wrapper.broken_links(0)
    linked = {problem.path for problem in links}
    others = [problem for problem in dataset.problems if problem.path not in linked]
    return replace(dataset, problems=links + others)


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
    if vocabulary.is_image_folder(path.absolute().name):
        above = Survey(tree.above(), request, catalogue.FORMATS)
        if above.reaches(Confidence.LABEL_FILES):
            return ResnetkitError(
                f"{path} holds only the images. Give the folder above it, which has their labels."
            )
    links = tree.broken_links(LINK_DEPTH)
    if links:
        return ResnetkitError(
            f"{path} holds no labelled images, and {links[0].path} in it is {links[0].detail}."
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
