"""A classifier's thresholds for `--recall`: fitting them, and saying what they cost."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from resnetkit.config.card import Card
from resnetkit.core.errors import counted
from resnetkit.data.dataset import Split
from resnetkit.tasks import recall
from resnetkit.tasks.classification.schemes import LabelScheme


@dataclass(frozen=True)
class Evidence:
    """The logits of images that the model has not learnt from."""

    logits: np.ndarray  # (N, classes)
    labels: np.ndarray
    groups: np.ndarray

    @classmethod
    def joined(cls, splits: Sequence[Split], logits: Sequence[np.ndarray]) -> Self:
        """Join the logits of splits that have no group in common."""
        groups, first_number = [], 0
        for split in splits:
            groups.append(split.group_numbers + first_number)
            first_number += len(split)
        labels = np.concatenate([split.labels for split in splits])
        return cls(np.concatenate(logits), labels, np.concatenate(groups))

    def has_class(self, label: int) -> np.ndarray:
        return self.labels == label if self.labels.ndim == 1 else self.labels[:, label]


def scarce_classes(card: Card, validation: Split) -> np.ndarray:
    """Return a mask of the targets that have too few validation images to bound their recall."""
    is_scarce = np.zeros(len(card.classes), bool)
    for target in card.recall_targets:
        label = card.classes.index(target.label)
        examples = round(recall.examples_of(label, validation))
        has_limit = recall.rank_of_limit(examples, target.recall) > 0
        is_scarce[label] = examples < recall.MIN_EXAMPLES or not has_limit
    return is_scarce


def fit(scheme: LabelScheme, card: Card, evidence: Evidence) -> Card:
    """Return the calibrated `card` with its targets' thresholds.

    None is above the score at which the class would be answered anyway.
    """
    if not card.recall_targets:
        return card
    scores = np.nan_to_num(scheme.scores(card, evidence.logits))  # a network may have diverged
    thresholds = list(card.thresholds or ())
    targets = []
    for target in card.recall_targets:
        label = card.classes.index(target.label)
        examples = evidence.has_class(label)
        limit = recall.threshold_for(
            target.recall, scores[examples, label], evidence.groups[examples]
        )
        threshold = min(limit, thresholds[label] if thresholds else recall.USUAL_THRESHOLD)
        targets.append(target.changed(threshold=threshold))
        if thresholds:
            thresholds[label] = threshold
    return card.changed(recall_targets=targets, thresholds=thresholds or None)


def costs(scheme: LabelScheme, card: Card, evidence: Evidence) -> Iterator[str]:
    """Yield a note for each target, on how its threshold changes the answers that chose it."""
    if not card.recall_targets:
        return
    scores = scheme.scores(card, evidence.logits)
    usual_thresholds = scheme.fit_thresholds(scores, evidence.labels)
    before = scheme.answered(card.changed(recall_targets=(), thresholds=usual_thresholds), scores)
    after = scheme.answered(card, scores)
    for target in card.recall_targets:
        label = card.classes.index(target.label)
        examples = evidence.has_class(label)
        note = (
            f"The threshold of '{target.label}' is {target.threshold:.3g}. Among the images that "
            f"chose it, the model then finds {after[examples, label].sum():,} of "
            f"{counted(examples.sum(), 'example')} in place of {before[examples, label].sum():,}, "
            f"and the false alarms go from {before[~examples, label].sum():,} to "
            f"{after[~examples, label].sum():,} of {counted((~examples).sum(), 'other')}."
        )
        if after[examples, label].mean() < target.recall:
            note += (
                " That is short of the recall, since another class of --recall takes some of its "
                "images. With --task multilabel an image can get both."
            )
        yield note
