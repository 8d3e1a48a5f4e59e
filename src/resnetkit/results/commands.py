"""What each of the other commands returns."""

from dataclasses import dataclass, field

from resnetkit.config.card import Detection, Preprocessing
from resnetkit.core.problems import Problem
from resnetkit.results.evaluation import Evaluation, Mistake, Result
from resnetkit.results.predictions import Prediction


@dataclass(frozen=True, kw_only=True)
class CheckResult(Result):
    images: int
    classes: list[str]
    task: str
    splits: dict[str, int]
    groups: int | None = None
    problems: list[Problem]
    report: str | None = None


@dataclass(frozen=True, kw_only=True)
class TrainResult(Evaluation):
    run: str
    architecture: str
    recipe: str
    steps: int
    seconds: float
    images_per_second: float
    device: str
    precision: str
    backend: str = "torch"
    stages: dict[str, float] = field(
        default_factory=dict
    )  # each fine-tuning stage's validation score
    stage: str = "network"  # the one that was kept
    label_errors: list[Mistake] | None = field(
        default=None, repr=False
    )  # None if they were not looked for
    estimated_label_errors: int | None = (
        None  # how many training labels are wrong. The list stops there.
    )


@dataclass(frozen=True, kw_only=True)
class PredictResult(Result):
    task: str
    predictions: list[Prediction]


@dataclass(frozen=True, kw_only=True)
class DemoResult(TrainResult):
    predictions: list[Prediction]


@dataclass(frozen=True)
class Layer:
    name: str
    shape: list[int]
    parameters: int
    macs: int


@dataclass(frozen=True, kw_only=True)
class ModelInfo(Result):
    architecture: str
    depth: int
    # Without torch, an export that stores no table of layers has no counts and no layers.
    parameters: int | None
    macs: int | None
    layers: list[Layer]
    classes: list[str] | None = field(
        repr=False
    )  # None, like what follows, for an architecture without weights
    task: str | None
    preprocessing: Preprocessing | None
    origin: str | None
    detection: Detection | None = None


@dataclass(frozen=True, kw_only=True)
class KnownNames(Result):
    architectures: list[str]
    weights: dict[str, str]
    recipes: list[str]
    data: list[str]


@dataclass(frozen=True, kw_only=True)
class Written(Result):
    out: str


@dataclass(frozen=True, kw_only=True)
class ConvertResult(Written):
    """The fields are set with `--single-head`. An accuracy is top-1, or mAP with several labels an image."""

    agreement: float | None = (
        None  # the share of the images that get the same best label as from the source
    )
    images: int | None = None  # on which it was compared with its source
    split: str | None = None
    accuracy: float | None = None
    source_accuracy: float | None = None


@dataclass(frozen=True, kw_only=True)
class ReportResult(Written):
    verdict: str | None = None  # in a sentence; None if the runs were not scored on the same images
    better: str | None = None  # the run that beats every other, if one does
    p_value: float | None = None  # the largest, of the best run against each of the others
    evaluations: list[Evaluation] = field(
        default_factory=list, repr=False
    )  # one for each run, on those images


@dataclass(frozen=True, kw_only=True)
class ExportResult(Written):
    bytes: int = 0
    images: int  # on which it was compared with its source
    agreement: float  # the share of them with the same best label
    max_difference: float  # in any score
    # The rest is for int8. An accuracy is top-1, or mAP with several labels an image.
    split: str | None = None
    accuracy: float | None = None
    source_accuracy: float | None = None
    calibration: str | None = None
    float_layers: int | None = None


@dataclass(frozen=True, kw_only=True)
class Served(Result):
    url: str
    images: int
    batches: int


@dataclass(frozen=True, kw_only=True)
class LabelResult(Written):
    labelled: int  # the images in the table


@dataclass(frozen=True, kw_only=True)
class IndexResult(Written):
    images: int
    added: int
    changed: int
    removed: int
    encoding: str
    dimensions: int
    problems: list[Problem] = field(repr=False)


@dataclass(frozen=True)
class Match:
    path: str
    score: float  # the cosine of the two encodings


@dataclass(frozen=True, kw_only=True)
class SearchResult(Result):
    matches: list[Match]
    report: str | None
