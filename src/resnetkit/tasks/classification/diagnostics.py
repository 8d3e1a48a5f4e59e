"""What a run tells its user beside the score: which labels are likely wrong, and what would help.

Label errors are inferred from out-of-fold logits. A label is taken to come from the logits' own
distribution, or at an unknown rate to have been changed at random. That rate and the logits'
temperature are inferred together. So an image that is merely hard is put down to the temperature,
and only labels that are less likely than any temperature explains count as errors.
"""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from resnetkit.config.card import Card
from resnetkit.data import splitting
from resnetkit.data.dataset import Split
from resnetkit.results import Metric
from resnetkit.tasks.classification.recipes import HEAD_PHASE, NETWORK_PHASE
from resnetkit.tasks.classification.schemes import IndexedMistake, LabelScheme

# Label errors

MAX_LISTED_ERRORS = 500
MIN_EXAMPLES = 4  # of a class in the other folds. A head that saw fewer gets most of it wrong.
TEMPERATURES = np.geomspace(0.05, 20, 50)
ERROR_RATES = np.geomspace(1e-4, 0.4, 60)
# Beta(0.5, 15), whose mean is 3%, on that grid. It decides where the logits say little.
LOG_PRIOR = 0.5 * np.log(ERROR_RATES) + 14 * np.log1p(-ERROR_RATES)
# Wrong labels in the other folds flatten a head's logits, most of all for unlikely classes. This
# power undoes that. Without it, about a seventh of deliberately swapped labels go uncounted.
SHARPENING = 4 / 3


@dataclass(frozen=True)
class LabelErrors:
    split: Split
    estimate: int  # of how many labels are wrong
    mistakes: list[IndexedMistake]  # no more than that many, the likeliest first


def find_label_errors(
    scheme: LabelScheme, card: Card, split: Split, folds: np.ndarray, logits: Iterable[np.ndarray]
) -> LabelErrors:
    """Estimate how many of the labels of `split` are wrong, and list the likeliest.

    `logits` come in batches (n, classes), each image's from heads that never saw its fold.
    """
    rows: list[np.ndarray] = []
    log_likelihoods = []
    for batch in logits:
        labels = split.labels[len(rows) : len(rows) + len(batch)]
        rows.extend(scheme.rows(card, batch, labels))
        log_likelihoods.append(_log_likelihoods(scheme, batch, labels))
    is_judged = _has_enough_examples(split, folds, len(card.classes))
    if_right, if_wrong = np.concatenate(log_likelihoods, axis=2)[:, :, is_judged]
    chances = np.zeros(len(split))
    chances[is_judged] = _chances_of_error(if_right, if_wrong)

    estimate = round(chances.sum())
    mistakes = scheme.mistakes(card, split, np.array(rows))
    mistakes = [mistake for mistake in mistakes if is_judged[mistake.image]]
    mistakes.sort(key=lambda mistake: -chances[mistake.image])
    return LabelErrors(split, estimate, mistakes[: min(estimate, MAX_LISTED_ERRORS)])


def _log_likelihoods(scheme: LabelScheme, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return (2, temperatures, images): each label's if it is right, and if it is wrong."""
    margins = scheme.margins(logits)
    sharpened = np.sign(margins) * np.abs(margins) ** SHARPENING
    by_temperature = [
        scheme.log_likelihoods(sharpened / temperature, labels)
        for temperature in TEMPERATURES.tolist()
    ]
    return np.stack(by_temperature, axis=1)


def _chances_of_error(if_right: np.ndarray, if_wrong: np.ndarray) -> np.ndarray:
    """Return each label's posterior chance of being wrong. Both inputs are (temperatures, N)."""
    images = if_right.shape[1]
    log_ratios = (if_wrong - if_right).astype(np.float64)
    log_odds = np.log(ERROR_RATES) - np.log1p(-ERROR_RATES)
    # The posterior (rates, temperatures). A label's likelihood is
    # (1 - rate) * if_right * (1 + odds * ratio), and these are the logarithms of those factors.
    log_posterior = np.array([np.logaddexp(0, log_ratios + odds).sum(1) for odds in log_odds])
    of_rates = LOG_PRIOR + images * np.log1p(-ERROR_RATES)
    log_posterior += if_right.sum(1, dtype=np.float64) + of_rates[:, None]
    posterior = np.exp(log_posterior - log_posterior.max())
    posterior /= posterior.sum()

    chances = np.zeros(images)
    for rate, temperature in np.argwhere(posterior > 1e-6):
        log_odds_of_error = log_odds[rate] + log_ratios[temperature]
        chances += posterior[rate, temperature] * np.exp(-np.logaddexp(0, -log_odds_of_error))
    return chances


def _has_enough_examples(split: Split, folds: np.ndarray, classes: int) -> np.ndarray:
    """Return a mask of the images whose heads saw enough of each of their classes."""
    mask = np.zeros(len(split), dtype=bool)
    counts = split.counts(classes)
    for fold in np.unique(folds):
        members = split.where(folds == fold)
        is_rare = counts - members.counts(classes) < MIN_EXAMPLES
        mask[folds == fold] = ~splitting.has_any_class(members, is_rare)
    return mask


# Advice

LAST_STEPS = 0.2  # the fraction over which the training error is averaged
FEW_EPOCHS = 10
LARGE_GAIN = 0.25  # the fraction of the frozen network's errors that tuning removed


def advise_time_or_data(
    history: Sequence[Metric], stage_scores: Mapping[str, float], error: float, comparable: bool
) -> str:
    """Return whether more time or more data is likelier to help, from a run's own curves.

    `error` is on unseen images. It is `comparable` with the training error if it too is the
    fraction of the images that are wrong.
    """
    if not error:
        return (
            "There are no mistakes left to measure, so only more images to score on can show what "
            "would help."
        )
    curve = [metric for metric in history if metric.phase == NETWORK_PHASE]
    if not curve:
        return (
            "Only the heads were fitted. More data is likelier to help than a short tuning, but a "
            "long one may gain a little: train again with --minutes."
        )
    late_from = (1 - LAST_STEPS) * curve[-1].step
    train_error = statistics.fmean(point.train_error for point in curve if point.step > late_from)
    is_underfitted = train_error > (error / 2 if comparable else max(error, 0.1))
    if is_underfitted:
        return _more_time(
            f"at the end, the network still got {train_error:.1%} of its training images wrong"
        )
    if stage_scores and curve[-1].epoch < FEW_EPOCHS:
        before, after = 1 - stage_scores[HEAD_PHASE], 1 - stage_scores[NETWORK_PHASE]
        if after < (1 - LARGE_GAIN) * before:
            return _more_time(
                f"a short tuning already cut the validation error from {before:.1%} to {after:.1%}"
            )
    return (
        "More data is likelier to help than more time: the network does far better on its training "
        f"images than on new ones, and at the end got {train_error:.1%} of them wrong."
    )


def _more_time(reason: str) -> str:
    return (
        f"More time is likelier to help than more data: {reason}. Train again with a larger "
        "--minutes or --epochs."
    )
