"""`--recall CLASS=0.95`: the threshold at which a model finds that much of a class.

A threshold that finds 95% of some examples finds less of new ones about half the time. So it is
put at a lower tolerance limit of their scores, which holds with the chance `CONFIDENCE`.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import NormalDist

import numpy as np

from resnetkit.config.card import Card, RecallTarget
from resnetkit.core.errors import ResnetkitError, counted, listing
from resnetkit.data import classes as class_names
from resnetkit.data.dataset import Split
from resnetkit.results import ClassScore
from resnetkit.tasks.rates import effective_sample_size

CONFIDENCE = 0.9
MIN_EXAMPLES = 5  # independent ones, of a class that is to get a threshold
USUAL_THRESHOLD = 0.5  # from which a class has the best score, whatever the others'
SCORE_MARGIN = 1e-7  # from 0 and 1, which have no log-odds


def targets(asked: Mapping[str, float] | None, classes: Sequence[str]) -> tuple[RecallTarget, ...]:
    """Return a target for each class that `--recall` names. Their thresholds are still to fit."""
    asked = asked or {}
    unknown = class_names.missing(list(asked), classes)
    if unknown:
        raise ResnetkitError(
            f"--recall names {listing(unknown)}, which no training image has. The classes are "
            f"{listing(classes, 20)}."
        )
    labels = class_names.match(list(asked), classes)
    return tuple(
        RecallTarget(label=classes[label], recall=recall, threshold=USUAL_THRESHOLD)
        for label, recall in zip(labels, asked.values(), strict=True)
    )


def examples_of(label: int, split: Split) -> float:
    """Return how many independent examples of a class the images are worth."""
    return effective_sample_size(split.group_numbers[split.has_class(label)])


def refuse_too_few(
    asked: Mapping[str, float] | None, classes: Sequence[str], evidence: Sequence[Split]
) -> None:
    """Stop unless the splits that are to choose the thresholds have enough of each class."""
    for target in targets(asked, classes):
        label = classes.index(target.label)
        count = round(sum(examples_of(label, split) for split in evidence))
        if count < MIN_EXAMPLES:
            raise ResnetkitError(
                f"--recall chooses a threshold from images that the model has not learnt, and "
                f"needs {MIN_EXAMPLES} unrelated ones of '{target.label}'. This run would have "
                f"{count}. Label more of them, or hold out more, as with --set validation=0.5."
            )


def rank_of_limit(examples: int, recall: float) -> int:
    """Return k, such that the k-th lowest score of so many examples is a tolerance limit.

    That holds for any distribution of scores (Wilks 1941). It is 0 if even the lowest is too high.
    """
    misses = np.arange(examples)
    # The binomial distribution of the misses at the ideal threshold, each term from the one before.
    log_steps = np.log((examples - misses) / (misses + 1) * (1 - recall) / recall)
    log_chances = examples * math.log(recall) + np.append(0, log_steps.cumsum())
    return int((np.exp(log_chances).cumsum() <= 1 - CONFIDENCE).sum())


def threshold_for(recall: float, scores: np.ndarray, groups: np.ndarray) -> float:
    """Return a threshold that `recall` of new examples reach, given the `scores` of some.

    With too few examples for any of their scores to be low enough, it goes below the lowest, by
    taking their log-odds to be normal.
    """
    size = effective_sample_size(groups)
    if size < 2:
        return 0
    rank = rank_of_limit(round(size), recall)
    if rank:
        return float(np.sort(scores)[max(0, int(rank * len(scores) / size) - 1)])
    clipped = scores.astype(np.float64).clip(SCORE_MARGIN, 1 - SCORE_MARGIN)
    log_odds = np.log(clipped / (1 - clipped))
    limit = log_odds.mean() - tolerance_factor(size, recall) * log_odds.std(ddof=1)
    return float(min(np.exp(-np.logaddexp(0, -limit)), scores.min()))


def tolerance_factor(size: float, recall: float) -> float:
    """Return how many standard deviations a normal sample's tolerance limit is below its mean.

    That is a quantile of the non-central t distribution, which is found here by bisection.
    """
    normal, freedom = NormalDist(), size - 1
    # The sample's standard deviation over the true one has a scaled chi distribution.
    reach = 6 / math.sqrt(freedom)
    edges = np.linspace(max(0, 1 - reach), 1 + reach, 401)
    spreads = (edges[:-1] + edges[1:]) / 2
    densities = np.exp((freedom - 1) * np.log(spreads) - freedom * (spreads**2 - 1) / 2)

    def confidence(factor: float) -> float:
        margins = math.sqrt(size) * (factor * spreads - normal.inv_cdf(recall))
        return float(np.average([normal.cdf(margin) for margin in margins], weights=densities))

    low, high = -50.0, 50.0
    while high - low > 1e-4:
        middle = (low + high) / 2
        if confidence(middle) < CONFIDENCE:
            low = middle
        else:
            high = middle
    return high


# In results


def with_targets(per_class: Sequence[ClassScore], card: Card) -> list[ClassScore]:
    """Return the figures of the card's classes, with the recall targets that it has for them."""
    marked = list(per_class)
    for target in card.recall_targets:
        label = card.classes.index(target.label)
        marked[label] = replace(
            marked[label], threshold=target.threshold, target_recall=target.recall
        )
    return marked


def weakest_first(per_class: Sequence[ClassScore]) -> list[ClassScore]:
    """Return the classes that have examples, by their recall."""
    present = [score for score in per_class if score.recall is not None]
    return sorted(present, key=lambda score: (score.recall, -score.images))


def summary(per_class: Sequence[ClassScore]) -> Iterator[str]:
    """Yield a line for the weakest class, and one for each class that `--recall` named."""
    ranked = weakest_first(per_class)
    if len(ranked) > 1 and ranked[0].recall != 1:
        yield f"The weakest class is '{ranked[0].label}': {_found_in_words(ranked[0])}."
    for score in per_class:
        if score.target_recall is None:
            continue
        alarms = counted(score.false_alarms or 0, "false alarm")
        if score.specificity is not None:
            alarms += f" (specificity {score.specificity:.0%})"
        line = (
            f"For a recall of {score.target_recall:g}, '{score.label}' is answered from a score of "
            f"{score.threshold:.3g}: {_found_in_words(score)}, with {alarms}."
        )
        if score.recall is not None and score.recall < score.target_recall:
            line += " That is short of the target."
        yield line


def _found_in_words(score: ClassScore) -> str:
    if score.recall is None:
        return "there is none to find"
    examples = counted(score.objects, "object") if score.objects else counted(score.images, "image")
    text = f"the model finds {score.recall:.0%} of its {examples}"
    if score.recall_interval:  # the stored results of earlier releases have none
        low, high = score.recall_interval
        text += f" (95% interval {low:.0%} to {high:.0%})"
    return text
