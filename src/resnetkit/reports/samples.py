"""The page of `check --report`: samples of each class as the network gets them, and the problems.

Its size is bounded, however many images and classes the data has.
"""

from collections import Counter
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from resnetkit.core.errors import UnreadableImage
from resnetkit.core.problems import by_kind
from resnetkit.core.progress import Reporter
from resnetkit.core.short_paths import ShortPaths
from resnetkit.data.dataset import Dataset, LabelKind
from resnetkit.data.objects import UnusableLabels
from resnetkit.data.pictures import InputPreview, base64_jpeg
from resnetkit.data.workers import map_batches
from resnetkit.reports.templating import fill
from resnetkit.results import CheckResult

MAX_PICTURES = 400
MAX_PIXELS = 50_000_000  # of all pictures together, which then take up to about 15 MB
MIN_SAMPLES = 2  # of a class; with more classes than that allows, only some are shown
MAX_SAMPLES = 6
T = TypeVar("T")


@dataclass(frozen=True)
class _PicturedImage:
    path: str
    split: str
    labels: list[str]
    jpeg: str | None  # in base64; None if the file has become unreadable since it was checked


@dataclass(frozen=True)
class _Gallery:
    """The samples of one class, or of the images that have none."""

    name: str | None
    counts: dict[str, int]  # of its images, in each split that has any
    samples: list[_PicturedImage]


def check_page(
    dataset: Dataset,
    result: CheckResult,
    preview: InputPreview,
    refusal: str | None,
    workers: int,
    reporter: Reporter,
) -> bytes:
    """Return the page for checked data. `refusal` says why it cannot be trained on, if so."""
    galleries = _galleries(dataset, preview, workers, reporter)
    sources = [str(path) for path in (dataset.path, *dataset.later_paths)]
    paths = [problem.path for problem in result.problems]
    for gallery in galleries:
        paths += [sample.path for sample in gallery.samples]
    short = ShortPaths([*sources, *paths])
    return fill(
        "check.html",
        short=short,
        title=" and ".join(map(short.path, sources)),
        result=result,
        layout=dataset.layout,
        refusal=refusal,
        description=preview.description,
        galleries=galleries,
        shown_classes=sum(gallery.name is not None for gallery in galleries),
        present_classes=np.count_nonzero(dataset.counts()),
        has_objects=dataset.label_kind.has_objects,
        has_several_labels=dataset.label_kind is LabelKind.SEVERAL_CLASSES,
        problems=by_kind(result.problems),
    )


def _galleries(
    dataset: Dataset, preview: InputPreview, workers: int, reporter: Reporter
) -> list[_Gallery]:
    """Draw a gallery for as many classes as there is room for, and one for images without any."""
    max_pictures = min(MAX_PICTURES, MAX_PIXELS // preview.side**2)
    max_galleries = max_pictures // MIN_SAMPLES
    labels = [*_labels_to_show(dataset, max_galleries - 1), None]
    samples_each = min(MAX_SAMPLES, max_pictures // len(labels))
    galleries = []
    for label in labels:
        galleries.append(_gallery(dataset, label, samples_each, preview, workers))
        reporter.advance("drawing samples", len(galleries), len(labels))
    return [gallery for gallery in galleries if gallery.samples]


def _labels_to_show(dataset: Dataset, limit: int) -> list[int]:
    """Return the classes that have images, or `limit` of them from the rarest to the commonest."""
    counts = dataset.counts()
    rarest_first = np.argsort(counts, kind="stable")
    present = rarest_first[counts[rarest_first] > 0]
    return sorted(_evenly_spaced(present.tolist(), limit))


def _gallery(
    dataset: Dataset, label: int | None, count: int, preview: InputPreview, workers: int
) -> _Gallery:
    """Draw up to `count` images of the class `label`, or for None of those that have no class."""
    candidates: list[tuple[str, int]] = []  # a split's name, and a position in it
    for split_name, split in dataset.splits.items():
        is_member = split.has_no_class() if label is None else split.has_class(label)
        candidates += [(split_name, index) for index in np.flatnonzero(is_member).tolist()]

    def draw(candidate: tuple[str, int]) -> _PicturedImage:
        split_name, index = candidate
        split = dataset.splits[split_name]
        try:
            jpeg = base64_jpeg(preview.picture(split, index, label))
        except (UnreadableImage, UnusableLabels):
            jpeg = None
        labels = [dataset.classes[position] for position in split.labels_of(index)]
        return _PicturedImage(split.names[index], split_name, labels, jpeg)

    [samples] = map_batches(draw, [_evenly_spaced(candidates, count)], workers, ahead=0)
    name = None if label is None else dataset.classes[label]
    return _Gallery(name, Counter(split_name for split_name, _ in candidates), samples)


def _evenly_spaced(values: list[T], count: int) -> list[T]:
    """Return at most `count` of the values, including the first and the last."""
    positions = np.linspace(0, len(values) - 1, min(count, len(values))).round()
    return [values[int(position)] for position in positions]
