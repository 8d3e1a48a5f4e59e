"""What becomes of each object and each answer at a detector's thresholds.

An object is found, taken for another class, or missed. Any other answer is on the background.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from resnetkit.results import Confusion, Object
from resnetkit.tasks.detection.metrics import VOC_IOU, MatchedSplit, voc_overlaps

BACKGROUND = ""  # in place of a class


@dataclass(frozen=True)
class Outcome:
    label: str
    predicted: str
    score: float | None  # of a miss: the score that would have found it, if any would
    box: Sequence[float]  # the answer's, or a missed object's


def by_image(matched: MatchedSplit, min_scores: np.ndarray) -> list[list[Outcome]]:
    """Return each image's outcomes. `min_scores` has an entry for each row of `matched.voc`."""
    matches = matched.voc
    is_kept = matches.scores >= min_scores
    hits: list[dict[int, Object]] = [{} for _ in matched.truths]  # by the object that they find
    false_alarms: list[list[Object]] = [[] for _ in matched.truths]  # the best first
    for row in np.flatnonzero(is_kept & (matches.is_hit | matches.is_false_alarm)).tolist():
        image, outcome = matches.images[row], int(matches.outcomes[row])
        answer = matched.answers[image][matches.indices[row]]
        if outcome >= 0:
            hits[image][outcome] = answer
        else:
            false_alarms[image].append(answer)
    return [
        list(_of_image(matched, image, hits[image], false_alarms[image]))
        for image in range(len(matched.truths))
    ]


def _of_image(
    matched: MatchedSplit, image: int, hits: dict[int, Object], false_alarms: list[Object]
) -> Iterator[Outcome]:
    truth = matched.truths[image]
    labels = np.array([matched.classes[label] for label in truth.labels], dtype=object)
    is_missed = truth.counted.copy()
    for index, answer in hits.items():
        is_missed[index] = False
        yield Outcome(answer.label, answer.label, answer.score, answer.box)
    for answer in false_alarms:
        overlaps = voc_overlaps(np.array(answer.box), truth.boxes)[0]
        overlaps *= is_missed & (labels != answer.label)
        label = BACKGROUND
        if overlaps.max(initial=0) >= VOC_IOU:
            label = labels[overlaps.argmax()]
            is_missed[overlaps.argmax()] = False
        yield Outcome(label, answer.label, answer.score, answer.box)
    for index in np.flatnonzero(is_missed).tolist():
        score = float(matched.object_scores[image][index]) or None
        box = truth.boxes[index].astype(float).round(2).tolist()
        yield Outcome(labels[index], BACKGROUND, score, box)


def confusion(outcomes: Sequence[Sequence[Outcome]]) -> list[Confusion]:
    """Return the cells that are not zero. They count objects and answers."""
    pairs: Counter[tuple[str, str]] = Counter()
    for of_image in outcomes:
        pairs.update((outcome.label, outcome.predicted) for outcome in of_image)
    return [Confusion(*pair, count) for pair, count in sorted(pairs.items())]


def table(names: Sequence[str], outcomes: Sequence[Sequence[Outcome]]) -> Iterator[list[object]]:
    """Yield the rows of predictions.csv. An image with no outcome has one empty row."""
    header: list[object] = ["path", "label", "predicted", "score", "x1", "y1", "x2", "y2"]
    yield header
    for name, of_image in zip(names, outcomes, strict=True):
        if not of_image:
            yield [name, *[None] * (len(header) - 1)]
        for outcome in of_image:
            yield [name, outcome.label, outcome.predicted, outcome.score, *outcome.box]
