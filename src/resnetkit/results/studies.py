"""What `study` returns. The field names are the keys that `--json` prints."""

from dataclasses import dataclass, field
from typing import Literal

from resnetkit.results.evaluation import Result

Verdict = Literal["agrees", "disagrees", "unclear"]


@dataclass(frozen=True)
class Claim:
    """A claim about a study's networks, and whether the study's measurements bear it out."""

    claim: str
    verdict: Verdict
    evidence: str


@dataclass(frozen=True)
class Point:
    """A point on a network's training curve."""

    step: int
    train_error: float
    error: float | None


@dataclass(frozen=True)
class Trial:
    """One run of a network."""

    run: str
    seed: int
    train_error: float
    train_images: int  # how many uses of an image `train_error` counts
    error: float
    images: int
    response: float | None


@dataclass(frozen=True, kw_only=True)
class NetworkResult:
    """One network of a study. Its figures are means over its trials."""

    model: str
    kind: str
    depth: int
    parameters: int
    steps: int
    split: str
    protocol: str
    train_error: float
    error: float
    learnt: bool  # whether its training error is clearly below that of guessing the commonest label
    response: float | None  # the mean of `responses`
    paper_error: float | None
    paper_source: str | None
    trials: list[Trial] = field(repr=False)
    curve: list[Point] = field(repr=False)
    responses: list[float] | None = field(repr=False)  # these three go by layer, from the input on
    gradients: list[float] | None = field(repr=False)
    initial_gradients: list[float] | None = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class StudyResult(Result):
    out: str
    study: str
    data: str
    report: str
    shortened: bool
    conclusion: str
    claims: list[Claim]
    results: list[NetworkResult]
    # That the user's own networks beat the paper's ResNets. `claims` are the paper's.
    own_claims: list[Claim] = field(default_factory=list)
