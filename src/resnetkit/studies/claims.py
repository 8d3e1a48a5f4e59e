"""From the figures of a study's networks to a verdict on each of the paper's claims."""

import math
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence

from resnetkit.core.errors import counted
from resnetkit.results.studies import Claim, NetworkResult, Verdict

VANISHED = 0.01  # gradients have vanished if the first third of the layers has under this share of the last third's
MEASURES = {"train_error": "training error", "error": "held-out error", "response": "mean response"}


def lower(measure: str, low: NetworkResult, high: NetworkResult) -> Claim:
    """The claim that `low` is under `high`. A gap of under two standard errors decides nothing, and nor do two
    networks that are both still near chance. One that fails to learn where the other succeeds is a real result."""
    first, second = (getattr(entry, measure) for entry in (low, high))
    noise = 2 * math.hypot(_standard_error(measure, low), _standard_error(measure, high))
    verdict: Verdict = (
        "unclear" if abs(second - first) <= noise else "agrees" if first < second else "disagrees"
    )
    shown = "{:.3f}" if measure == "response" else "{:.2%}"
    evidence = f"{shown.format(first)} against {shown.format(second)}"
    if not (low.learnt or high.learnt):
        verdict, evidence = "unclear", f"{evidence}, but neither has learnt much more than guessing"
    return Claim(statement(measure, low, high), verdict, evidence)


def statement(measure: str, low: NetworkResult, high: NetworkResult) -> str:
    """The words of the claim that `low` is under `high`."""
    return f"{low.model} has a lower {MEASURES[measure]} than {high.model}"


def _standard_error(measure: str, entry: NetworkResult) -> float:
    """Between the seeds, and for an error no less than that of counting so many images."""
    values = [getattr(trial, measure) for trial in entry.trials]
    between = statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else 0
    if measure == "response":
        return between
    mean, trial = statistics.fmean(values), entry.trials[0]
    images = trial.images if measure == "error" else trial.train_images * len(values)
    return max(between, math.sqrt(mean * (1 - mean) / images))


def gaps_to_the_paper(entries: Sequence[NetworkResult]) -> Iterator[str]:
    """A sentence for each error that is over two standard errors from the paper's. The claims only rank networks."""
    for entry in entries:
        if entry.paper_error and abs(entry.error - entry.paper_error) > 2 * _standard_error(
            "error", entry
        ):
            outcome = "misses" if entry.error > entry.paper_error else "beats"
            yield f"{entry.model} {outcome} the paper's error, with {entry.error:.2%} against {entry.paper_error:.2%}."


def gradients_last(
    entry: NetworkResult, when: str, norms: Sequence[float], any_learnt: bool = True
) -> Claim:
    third = max(1, len(norms) // 3)
    early, late = statistics.median(norms[:third]), statistics.median(norms[-third:])
    evidence = f"the median norm is {early:.2g} in the first third of its layers and {late:.2g} in the last"
    verdict: Verdict = "agrees" if early > VANISHED * late else "disagrees"
    if not any_learnt:
        verdict, evidence = (
            "unclear",
            f"{evidence}, but no network of the study has learnt much more than guessing",
        )
    return Claim(f"The gradients of {entry.model} do not vanish {when}", verdict, evidence)


def conclusion(claims: Sequence[Claim], departures: Sequence[str]) -> str:
    counts = Counter(claim.verdict for claim in claims)
    if not claims:
        sentences = ["These networks test none of the paper's claims."]
    elif counts["unclear"] == len(claims):
        sentences = ["These runs neither support nor contradict the paper."]
    else:
        sentences = [
            f"The results agree with the paper on {counts['agrees']} of {counted(len(claims), 'claim')}."
        ]
    if against := [
        f"{claim.claim} ({claim.evidence})" for claim in claims if claim.verdict == "disagrees"
    ]:
        sentences.append(f"They contradict {len(against)}: that {'; and that '.join(against)}.")
    if counts["unclear"]:
        sentences.append(
            f"The measurements cannot tell whether the paper is right on {counted(counts['unclear'], 'claim')}."
        )
    return " ".join([*sentences, *departures])
