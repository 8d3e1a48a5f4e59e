"""A detector's worst misses and false alarms, as close-ups for its report."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from resnetkit.core.errors import UnreadableImage
from resnetkit.data.objects import Objects
from resnetkit.data.pictures import base64_jpeg
from resnetkit.results import Mistake, PicturedMistake
from resnetkit.tasks.detection.boxes import areas, at_both_corners, centres, scale_between, sides
from resnetkit.tasks.detection.metrics import VOC_IOU, MatchedSplit, voc_overlaps

MAX_PICTURES = 18  # in a gallery
PICTURE_SIDE = 160
MISS_COLOUR = "#ffd000"
FALSE_ALARM_COLOUR = "#ff2020"
LABEL_COLOUR = "#00c060"


class MistakeGallery(NamedTuple):
    pictured: list[PicturedMistake]
    total: int  # of the mistakes, pictured or not


class _Case(NamedTuple):
    """A mistake to picture."""

    image: int
    box: np.ndarray
    mistake: Mistake


class _Miss(NamedTuple):
    image: int
    object_index: int
    score: float  # of the answer that finds the object, or 0
    area: float


def misses(matched: MatchedSplit, min_scores: np.ndarray) -> MistakeGallery:
    """Return the objects that nothing finds at `min_scores`, which has each class's.

    The classes take turns, the weakest first, so that a common one hides no other.
    """
    by_class = _misses_by_class(matched, min_scores)
    min_score_of = dict(zip(matched.classes, min_scores, strict=True))
    ap50 = {label: matched.box_precisions[0, :, label].mean() for label in by_class}
    turns = []
    for label, class_misses in by_class.items():
        for turn, miss in enumerate(class_misses):
            turns.append((turn, ap50[label], label, miss))

    cases = []
    for _, _, label, miss in sorted(turns)[:MAX_PICTURES]:
        box = matched.truths[miss.image].boxes[miss.object_index]
        answers = matched.answers[miss.image]
        answers = [answer for answer in answers if answer.score >= min_score_of[answer.label]]
        nearest = _best_overlap(box, np.array([answer.box for answer in answers]))
        taken_for = "" if nearest is None else answers[nearest].label
        name = matched.split.names[miss.image]
        mistake = Mistake(name, matched.classes[label], taken_for, miss.score)
        cases.append(_Case(miss.image, box.astype(float), mistake))
    return MistakeGallery(_pictures(matched, cases, MISS_COLOUR), len(turns))


def _misses_by_class(matched: MatchedSplit, min_scores: np.ndarray) -> dict[int, list[_Miss]]:
    """Return each class's misses: the lowest scored first, and among equals the largest."""
    by_class: dict[int, list[_Miss]] = defaultdict(list)
    for image, truth in enumerate(matched.truths):
        for index in np.flatnonzero(truth.counted).tolist():
            label, score = int(truth.labels[index]), float(matched.object_scores[image][index])
            if not score or score < min_scores[label]:
                by_class[label].append(_Miss(image, index, score, float(areas(truth.boxes[index]))))
    for class_misses in by_class.values():
        class_misses.sort(key=lambda miss: (miss.score, -miss.area))
    return by_class


def false_alarms(matched: MatchedSplit, min_scores: np.ndarray) -> MistakeGallery:
    """Return the answers that match no object, the highest scored first."""
    matches = matched.voc
    rows = np.flatnonzero(matches.is_false_alarm & (matches.scores >= min_scores[matches.labels]))
    cases = []
    for row in rows[:MAX_PICTURES]:
        image = matches.images[row]
        truth = matched.truths[image]
        answer = matched.answers[image][matches.indices[row]]
        box = np.array(answer.box)
        nearest = _best_overlap(box, truth.boxes)
        true_class = "" if nearest is None else matched.classes[truth.labels[nearest]]
        mistake = Mistake(matched.split.names[image], true_class, answer.label, answer.score)
        cases.append(_Case(image, box, mistake))
    return MistakeGallery(_pictures(matched, cases, FALSE_ALARM_COLOUR), len(rows))


def _best_overlap(box: np.ndarray, others: np.ndarray) -> int | None:
    """Return the index of the other box that overlaps `box` most, if that is enough to match."""
    overlaps = voc_overlaps(box, others)[0]
    return int(overlaps.argmax()) if overlaps.max(initial=0) >= VOC_IOU else None


def _pictures(matched: MatchedSplit, cases: Sequence[_Case], colour: str) -> list[PicturedMistake]:
    pictured = []
    for case in cases:
        truth = matched.truths[case.image]
        box_side = max(32, *sides(case.box).tolist())
        sharp_side = max(600, round(min(truth.size) * PICTURE_SIDE / (2 * box_side)))
        try:
            image = matched.split.image(case.image, sharp_side)
        except UnreadableImage:
            continue
        picture = _close_up(image, truth, case.box, colour)
        pictured.append(PicturedMistake(case.mistake, base64_jpeg(picture)))
    return pictured


def _close_up(image: Image.Image, truth: Objects, box: np.ndarray, colour: str) -> Image.Image:
    """Return a square around `box`, with the labelled boxes in thin lines.

    `image` may be a shrunken copy.
    """
    side = max(32, 2 * float(sides(box).max()))
    origin = at_both_corners(centres(box) - side / 2)
    extent = (origin + np.array([0, 0, side, side])) * scale_between(truth.size, image.size)
    # Cut at twice the size and then halved, since `transform` does not average pixels.
    picture = image.transform(
        (2 * PICTURE_SIDE, 2 * PICTURE_SIDE),
        Image.Transform.EXTENT,
        extent.tolist(),
        Image.Resampling.BILINEAR,
        fillcolor="white",
    ).reduce(2)
    pen = ImageDraw.Draw(picture)
    for true_box in truth.boxes:
        pen.rectangle(((true_box - origin) * PICTURE_SIDE / side).tolist(), outline=LABEL_COLOUR)
    pen.rectangle(((box - origin) * PICTURE_SIDE / side).tolist(), outline=colour, width=2)
    return picture
