"""Fitting a card's temperature and thresholds to images that the model has not learnt from."""

import math

import numpy as np
import torch

from resnetkit.config.card import Card
from resnetkit.tasks.classification.losses import CRITERIA, Criterion
from resnetkit.tasks.classification.scheme import LabelScheme

TEMPERATURES = (0.05, 20)
MOST_LOGITS = 1_000_000  # that a temperature is fitted to


def calibrated(scheme: LabelScheme, card: Card, logits: np.ndarray, labels: np.ndarray) -> Card:
    if not len(labels):
        return card
    stride = -(-logits.size // MOST_LOGITS)
    card = card.changed(
        temperature=_temperature(CRITERIA[scheme.task], logits[::stride], labels[::stride])
    )
    return card.changed(thresholds=scheme.thresholds(scheme.scores(card, logits), labels))


def _temperature(criterion: Criterion, logits: np.ndarray, labels: np.ndarray) -> float:
    """The temperature with the least loss, by ternary search.

    As in Platt's method, labels count as slightly uncertain. Otherwise a split with no mistakes would drive every
    score to 1.
    """

    def loss(log_temperature: float) -> float:
        scaled = torch.from_numpy(logits) / math.exp(log_temperature)
        return float(criterion.loss(scaled, torch.from_numpy(labels), 1 / (len(labels) + 2)).mean())

    low, high = map(math.log, TEMPERATURES)
    while high - low > 1e-3:
        left, right = (2 * low + high) / 3, (low + 2 * high) / 3
        low, high = (low, right) if loss(left) < loss(right) else (left, high)
    return math.exp((low + high) / 2)
