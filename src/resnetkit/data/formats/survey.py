"""Asking the formats what they make of a folder or a file, inside any folders that wrap it."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from resnetkit.core.errors import ResnetkitError
from resnetkit.data import vocabulary
from resnetkit.data.dataset import Dataset
from resnetkit.data.formats import catalogue, side_by_side
from resnetkit.data.formats.protocol import Confidence, Format, FormatMatch
from resnetkit.data.formats.side_by_side import SideBySide
from resnetkit.data.pipeline import assembly, finding
from resnetkit.data.pipeline.accounting import LabelCoverage
from resnetkit.data.pipeline.records import Inventory, Request
from resnetkit.data.tree import Tree


@dataclass(eq=False)
class Reading:
    """One format's match. It is parsed when that is first needed, and at most once."""

    format: Format
    match: FormatMatch
    request: Request
    wrappers: Sequence[Tree]  # the folders around the data

    @property
    def confidence(self) -> Confidence:
        return self.match.confidence

    @functools.cached_property
    def parsed(self) -> Inventory | Dataset:
        """What the format reads, with its images found, so that rivals can be compared by those."""
        parsed = self.format.read(self.match, self.request)
        if isinstance(parsed, Inventory):
            parsed.format_name = parsed.format_name or self.format.name
            finding.find_images(parsed)
        return parsed

    @property
    def inventory(self) -> Inventory:
        assert isinstance(self.parsed, Inventory)
        return self.parsed

    @functools.cached_property
    def coverage(self) -> LabelCoverage:
        return LabelCoverage.of(self.inventory)

    @functools.cached_property
    def dataset(self) -> Dataset:
        if isinstance(self.parsed, Dataset):
            return self.parsed
        return assembly.to_dataset(self.parsed, self.request, self.wrappers, self.coverage)

    @property
    def suits_task(self) -> bool:
        if self.request.wanted is None or self.match.has_objects is None:
            return True
        return self.match.has_objects == self.request.wants_objects

    @property
    def how_to_choose(self) -> str:
        files = self.match.files
        if (
            self.match.has_objects is False
            and len(files) == 1
            and self.match.tree.has_file(files[0])
        ):
            return f"give {self.match.tree.root / files[0]} as DATA"
        if self.format.name == side_by_side.NAME:
            return "pass --task detect"
        return f"pass --layout {self.format.name}"

    def __str__(self) -> str:
        return f"{self.format.title} ({self.match.evidence})"


class Survey:
    """What each of some formats detects in one tree."""

    def __init__(
        self, tree: Tree, request: Request, formats: Sequence[Format], wrappers: Sequence[Tree] = ()
    ) -> None:
        self.tree, self.request, self.formats, self.wrappers = tree, request, formats, wrappers
        self.side_by_side = SideBySide(formats, tree, request)
        self.readings: list[Reading] = []
        self.errors: list[ResnetkitError] = []  # over damaged files

        for option in formats:
            reading = self._ask(option)
            if reading:
                self.readings.append(reading)
                if reading.confidence is Confidence.SIGNATURE and reading.suits_task:
                    return
        # A label file above sibling folders, such as a data.yaml, says how they belong together.
        if not any(reading.match.has_objects for reading in self.readings):
            siblings = self._ask(self.side_by_side.as_format())
            if siblings:
                self.readings.insert(0, siblings)

    def reaches(self, confidence: Confidence) -> bool:
        return any(reading.confidence >= confidence for reading in self.readings)

    def innermost(self) -> "Survey":
        """Return the survey of the folder that holds the data: this one, or its lone folder's."""
        tree = self.tree
        if tree.file or len(tree.folders()) != 1 or self.reaches(Confidence.SIGNATURE):
            return self
        has_structure = self.reaches(Confidence.STRUCTURE)
        is_labelled_here = bool(tree.files()) and (has_structure or bool(self.errors))
        is_wrapper = vocabulary.is_wrapper(tree)
        if is_labelled_here or (has_structure and not is_wrapper):
            return self
        inner_tree = tree.inside(tree.folders()[0])
        inner = Survey(inner_tree, self.request, self.formats, [*self.wrappers, tree])
        # A lone folder of images is a class, unless label files lie among them.
        return inner.innermost() if is_wrapper or inner.reaches(Confidence.LABEL_FILES) else self

    def _ask(self, option: Format) -> Reading | None:
        # A flag counts as used only if a format reads with it.
        request = replace(self.request, used_flags=set())
        try:
            match = option.detect(self.tree, request)
        except ResnetkitError as error:
            self.errors.append(error)
            return None
        return Reading(option, match, request, self.wrappers) if match else None


def of(tree: Tree, request: Request) -> Survey:
    """Return the survey of a tree's data: by the format that --layout names, or else by all."""
    layout = request.options.layout
    if layout is not None:
        stated = catalogue.named(layout)
        survey = Survey(tree, request, [stated]).innermost()
        if survey.readings or survey.errors:
            request.used_flags.add("--layout")
            return survey
        if request.is_only_source:
            raise ResnetkitError(
                f"{tree.path} is not in the layout '{layout}', which needs {stated.needs}. "
                "Leave out --layout to see what it is taken for."
            )
    return Survey(tree, request, catalogue.FORMATS).innermost()
