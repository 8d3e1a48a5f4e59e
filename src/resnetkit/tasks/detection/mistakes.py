"""The worst misses and false alarms, as pictures."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from resnetkit.core.errors import UnreadableImage
from resnetkit.data.dataset import Split
from resnetkit.data.pictures import base64_jpeg
from resnetkit.results import Mistake, Object, PicturedMistake
from resnetkit.tasks.detection import drawing, voc_ap
from resnetkit.tasks.detection.found import areas
from resnetkit.tasks.detection.rankings import taking_turns

PICTURED = 18
Case = tuple[
    int, Sequence[float], Mistake
]  # an image's position, the box at issue, and what is wrong with it


class Gallery(NamedTuple):
    pictured: list[PicturedMistake]
    total: int  # of the mistakes, pictured or not


class _Miss(NamedTuple):
    score: float  # of the best detection of the object, or 0
    area: float
    image: int
    place: int  # among the image's objects


def misses(
    split: Split,
    answers: Sequence[list[Object]],
    matches: voc_ap.Matches,
    classes: Sequence[str],
    min_score: float,
    weakest_first: Sequence[int],
) -> Gallery:
    """Objects that nothing finds at the score `min_score`. The classes take turns, so a common one hides no other."""
    by_class = _misses_by_class(split, matches, min_score)
    in_turn = taking_turns(by_class[label] for label in weakest_first)

    def case(miss: _Miss) -> Case:
        name = split.names[miss.image]
        box, label = split.objects[name].boxes[miss.place], split.objects[name].labels[miss.place]
        sure = [answer for answer in answers[miss.image] if answer.score >= min_score]
        near = voc_ap.overlaps(box, np.array([answer.box for answer in sure]))[0]
        taken_for = sure[near.argmax()].label if near.max(initial=0) >= voc_ap.OVERLAP else ""
        return miss.image, box.tolist(), Mistake(name, classes[label], taken_for, miss.score)

    return Gallery(_pictured(split, map(case, in_turn[:PICTURED]), drawing.MISSED), len(in_turn))


def _misses_by_class(
    split: Split, matches: voc_ap.Matches, min_score: float
) -> dict[int, list[_Miss]]:
    """Each class's misses: the lowest scored first, and among equals the largest."""
    scores = dict(
        zip(zip(matches.images, matches.objects, strict=True), matches.scores, strict=True)
    )
    by_class: dict[int, list[_Miss]] = defaultdict(list)
    for image, name in enumerate(split.names):
        objects = split.objects[name]
        for place in np.flatnonzero(objects.counted).tolist():
            if scores.get((image, place), -1) < min_score:
                miss = _Miss(
                    float(scores.get((image, place), 0)),
                    float(areas(objects.boxes[place])),
                    image,
                    place,
                )
                by_class[int(objects.labels[place])].append(miss)
    for missed in by_class.values():
        missed.sort(key=lambda miss: (miss.score, -miss.area))
    return by_class


def false_alarms(
    split: Split,
    answers: Sequence[list[Object]],
    matches: voc_ap.Matches,
    classes: Sequence[str],
    min_score: float,
) -> Gallery:
    """Detections that match no object, the highest scored first."""

    def case(image: int, place: int) -> Case:
        objects, answer = split.objects[split.names[image]], answers[image][place]
        near = voc_ap.overlaps(np.array(answer.box), objects.boxes)[0]
        label = (
            classes[objects.labels[near.argmax()]] if near.max(initial=0) >= voc_ap.OVERLAP else ""
        )
        return image, answer.box, Mistake(split.names[image], label, answer.label, answer.score)

    rows = np.flatnonzero((matches.objects == voc_ap.FALSE_ALARM) & (matches.scores >= min_score))
    cases = [case(matches.images[row], matches.places[row]) for row in rows[:PICTURED]]
    return Gallery(_pictured(split, cases, drawing.WRONG), len(rows))


def _pictured(split: Split, cases: Iterable[Case], colour: str) -> list[PicturedMistake]:
    pictured = []
    for image, box, mistake in cases:
        objects, side = split.objects[mistake.path], max(32, box[2] - box[0], box[3] - box[1])
        short_side = max(
            600, round(min(objects.size) * drawing.SIDE / (2 * side))
        )  # at which the close-up is sharp
        try:
            picture = drawing.close_up(split.image(image, short_side), objects, box, colour)
        except UnreadableImage:
            continue
        pictured.append(PicturedMistake(mistake, base64_jpeg(picture)))
    return pictured
