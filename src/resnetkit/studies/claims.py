"""Judging a claim of the paper by the figures of a study's networks."""

import math
import statistics
from collections.abc import Sequence
from typing import Literal

from resnetkit.results.studies import Claim, NetworkResult, Verdict

Measure = Literal["train_error", "error", "response"]  # fields of `NetworkResult` and `Trial`
MEASURE_NAMES = {
    "train_error": "training error",
    "error": "held-out error",
    "response": "mean response",
}
STANDARD_ERRORS = 2  # a smaller gap than this decides nothing
# Gradients have vanished if those of the early layers are under this fraction of the late ones.
VANISHED_FRACTION = 0.01


def is_lower(measure: Measure, low: NetworkResult, high: NetworkResult) -> Claim:
    """Judge the claim that `low` has a lower `measure` than `high`.

    Two networks that are both still near chance decide nothing. But one that fails to learn where
    the other succeeds is a real result.
    """
    low_value = getattr(low, measure)
    high_value = getattr(high, measure)
    style = ".3f" if measure == "response" else ".2%"
    evidence = f"{low_value:{style}} against {high_value:{style}}"
    noise = math.hypot(_standard_error(measure, low), _standard_error(measure, high))
    verdict: Verdict
    if not (low.learnt or high.learnt):
        verdict = "unclear"
        evidence += ", but neither has learnt much more than guessing"
    elif abs(high_value - low_value) <= STANDARD_ERRORS * noise:
        verdict = "unclear"
    elif low_value < high_value:
        verdict = "agrees"
    else:
        verdict = "disagrees"
    return Claim(statement(measure, low, high), verdict, evidence)


def statement(measure: Measure, low: NetworkResult, high: NetworkResult) -> str:
    """Return the words of the claim that `is_lower` judges."""
    return f"{low.model} has a lower {MEASURE_NAMES[measure]} than {high.model}"


def gradients_do_not_vanish(
    network: NetworkResult, when: str, norms: Sequence[float], any_learnt: bool = True
) -> Claim:
    """Judge that claim by each layer's gradient norm. `any_learnt` is of the whole study."""
    third = max(1, len(norms) // 3)
    early = statistics.median(norms[:third])
    late = statistics.median(norms[-third:])
    evidence = (
        f"the median norm is {early:.2g} in the first third of its layers "
        f"and {late:.2g} in the last"
    )
    verdict: Verdict
    if not any_learnt:
        verdict = "unclear"
        evidence += ", but no network of the study has learnt much more than guessing"
    elif early > VANISHED_FRACTION * late:
        verdict = "agrees"
    else:
        verdict = "disagrees"
    return Claim(f"The gradients of {network.model} do not vanish {when}", verdict, evidence)


def gaps_to_the_paper(networks: Sequence[NetworkResult]) -> list[str]:
    """Return a sentence for each error that clearly differs from the paper's.

    The claims would not show this, since they only rank the networks.
    """
    sentences = []
    for network in networks:
        if not network.paper_error:
            continue
        gap = network.error - network.paper_error
        if abs(gap) > STANDARD_ERRORS * _standard_error("error", network):
            outcome = "misses" if gap > 0 else "beats"
            sentences.append(
                f"{network.model} {outcome} the paper's error, "
                f"with {network.error:.2%} against {network.paper_error:.2%}."
            )
    return sentences


def _standard_error(measure: Measure, network: NetworkResult) -> float:
    """Return the standard error between the seeds, or of counting the images if that is larger."""
    values = [getattr(trial, measure) for trial in network.trials]
    between_seeds = 0.0
    if len(values) > 1:
        between_seeds = statistics.stdev(values) / math.sqrt(len(values))
    if measure == "response":
        return between_seeds
    # Every seed is scored on the same held-out images, but trains on batches of its own.
    trial = network.trials[0]
    images = trial.images if measure == "error" else trial.train_images * len(values)
    error = statistics.fmean(values)
    return max(between_seeds, math.sqrt(error * (1 - error) / images))
