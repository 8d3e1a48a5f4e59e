"""PASCAL VOC's matching and average precision, as its development kit defines them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from resnetkit.data.objects import Objects
from resnetkit.results import Object

OVERLAP = 0.5
FALSE_ALARM, NEITHER = (
    -1,
    -2,
)  # NEITHER is a detection of a difficult object or inside a crowd, which does not count


def overlaps(boxes: np.ndarray, others: np.ndarray, crowd: np.ndarray | bool = False) -> np.ndarray:
    """IoU (boxes, others), with the kit's rule that a box includes both of its end pixels.

    Against a crowd, it is the share of the box that lies inside.
    """
    boxes, others = boxes.reshape(-1, 1, 4), others.reshape(1, -1, 4)
    sides = np.minimum(boxes[..., 2:], others[..., 2:]) - np.maximum(
        boxes[..., :2], others[..., :2]
    )
    shared, own, other = (
        (s + 1).clip(0).prod(2)
        for s in (sides, *(b[..., 2:] - b[..., :2] for b in (boxes, others)))
    )
    return shared / np.where(crowd, own, own + other - shared)


@dataclass(frozen=True)
class Matches:
    """A row for each answer in any image, best first."""

    images: np.ndarray
    places: np.ndarray  # among its image's answers
    labels: np.ndarray
    scores: np.ndarray
    objects: np.ndarray  # the position of the object that it found; or FALSE_ALARM, or NEITHER


def match(
    truths: Sequence[Objects], found: Sequence[list[Object]], classes: Sequence[str]
) -> Matches:
    position, rows = {name: at for at, name in enumerate(classes)}, []
    for image, (objects, answers) in enumerate(zip(truths, found, strict=True)):
        labels, taken = np.array([position[one.label] for one in answers]), set[int]()
        near = overlaps(np.array([one.box for one in answers]), objects.boxes, objects.crowd)
        near = np.where((labels[:, None] == objects.labels) & (near >= OVERLAP), near, 0)
        for place in sorted(range(len(answers)), key=lambda at: -answers[at].score):
            single, outcome = (
                near[place] * ~objects.crowd,
                NEITHER if (near[place] * objects.crowd).any() else FALSE_ALARM,
            )
            if single.any() and (best := int(single.argmax())) not in taken:
                outcome = NEITHER if objects.difficult[best] else best
                taken.add(outcome)
            rows.append((image, place, labels[place], answers[place].score, outcome))
    table = np.array(sorted(rows, key=lambda row: -row[3])).reshape(-1, 5).T
    return Matches(
        table[0].astype(int),
        table[1].astype(int),
        table[2].astype(int),
        table[3],
        table[4].astype(int),
    )


def average_precisions(outcomes: np.ndarray, objects: int) -> tuple[float, float]:
    """VOC 2007's 11-point form and the all-point form of later years, from one class's `Matches.objects`."""
    hits = outcomes[outcomes != NEITHER] >= 0
    found = hits.cumsum()
    best = np.maximum.accumulate((found / np.arange(1, len(hits) + 1))[::-1])[::-1]
    at_tenths = [best[10 * found >= tenth * objects].max(initial=0) for tenth in range(11)]
    return float(np.mean(at_tenths)), float(best[hits].sum() / objects)
