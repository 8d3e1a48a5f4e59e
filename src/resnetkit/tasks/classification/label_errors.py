"""How many training labels are wrong, and which, from out-of-fold logits.

A label is taken to come from the logits' own distribution, or at an unknown rate to have been changed at random. That
rate and the logits' temperature are inferred together. So an image that is merely hard is put down to the temperature,
and only labels that are less likely than any temperature explains count as errors.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from resnetkit.config.card import Card
from resnetkit.data.dataset import LabelKind, Split
from resnetkit.tasks.classification.scheme import LabelScheme, RankedMistake

MOST_LISTED = 500
FEWEST_EXAMPLES = 4  # of an image's class in the other folds. A head that saw fewer gets most of that class wrong.
TEMPERATURES = np.geomspace(0.05, 20, 50)
RATES = np.geomspace(1e-4, 0.4, 60)
# Beta(0.5, 15), whose mean is 3%, on a grid that is even in the logarithm. It decides where the logits say little.
LOG_PRIOR = 0.5 * np.log(RATES) + 14 * np.log1p(-RATES)
# Wrong labels in the other folds flatten a head's logits, most of all for unlikely classes. This power undoes that.
# Without it, about a seventh of the labels that were swapped in trials went uncounted.
SHARPENING = 4 / 3


@dataclass(frozen=True)
class LabelErrors:
    split: Split
    estimate: int  # of how many labels are wrong
    mistakes: list[RankedMistake]  # no more than that many, the likeliest first


def find(
    scheme: LabelScheme, card: Card, split: Split, folds: np.ndarray, logits: Iterable[np.ndarray]
) -> LabelErrors:
    """`logits` come in batches (n, classes), each image's from heads that were fitted without its fold."""
    rows, likelihoods = list[np.ndarray](), list[np.ndarray]()
    for batch in logits:
        labels, margins = split.labels[len(rows) : len(rows) + len(batch)], scheme.margins(batch)
        rows += list(scheme.results(card, batch, labels))
        sharpened = np.sign(margins) * np.abs(margins) ** SHARPENING
        likelihoods.append(
            np.stack(
                [scheme.log_likelihoods(sharpened / t, labels) for t in TEMPERATURES.tolist()], 1
            )
        )
    judged, chances = _has_examples(split, folds, len(card.classes)), np.zeros(len(split))
    chances[judged] = _chances(*np.concatenate(likelihoods, 2)[:, :, judged])
    estimate = round(chances.sum())
    mistakes = [
        one for one in scheme.mistakes(card, split, np.array(rows), len(split)) if judged[one[0]]
    ]
    mistakes.sort(key=lambda one: -chances[one[0]])
    return LabelErrors(split, estimate, mistakes[: min(estimate, MOST_LISTED)])


def _chances(if_right: np.ndarray, if_wrong: np.ndarray) -> np.ndarray:
    """Each label's posterior chance of being wrong, from its log-likelihoods (temperatures, images)."""
    log_ratios = (if_wrong - if_right).astype(np.float64)
    log_odds = np.log(RATES) - np.log1p(-RATES)
    evidence = np.array(
        [np.logaddexp(0, log_ratios + own).sum(1) for own in log_odds]
    )  # (rates, temperatures)
    evidence += (
        if_right.sum(1, dtype=np.float64)
        + (LOG_PRIOR + if_right.shape[1] * np.log1p(-RATES))[:, None]
    )
    weights = np.exp(evidence - evidence.max())
    weights /= weights.sum()
    chances = np.zeros(if_right.shape[1])
    for rate, temperature in np.argwhere(weights > 1e-6):
        chances += weights[rate, temperature] * np.exp(
            -np.logaddexp(0, -log_odds[rate] - log_ratios[temperature])
        )
    return chances


def _has_examples(split: Split, folds: np.ndarray, classes: int) -> np.ndarray:
    """A mask of the images whose heads saw enough of each of their classes."""
    found, counts = np.zeros(len(split), dtype=bool), split.counts(classes)
    for fold in np.unique(folds):
        own = split.where(folds == fold)
        rare = counts - own.counts(classes) < FEWEST_EXAMPLES
        found[folds == fold] = ~(
            rare[own.labels] if own.label_kind is LabelKind.ONE_CLASS else own.labels @ rare
        )
    return found
