"""What each public function returns. `eval` and `study` have modules of their own."""

from dataclasses import dataclass, field

from resnetkit.config.card import Detection, Preprocessing, Segmentation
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
    # These are None for labels of whole images. `objects` includes the other two.
    objects: int | None = None
    crowds: int | None = None
    difficult: int | None = None
    problems: list[Problem]
    report: str | None = None


@dataclass(frozen=True, kw_only=True)
class TrainResult(Evaluation):
    run: str
    architecture: str
    design: str | None = None  # of a network for boxes
    recipe: str
    steps: int
    seconds: float
    images_per_second: float
    device: str
    precision: str
    backend: str = "torch"
    # Each fine-tuning stage's validation score.
    stages: dict[str, float] = field(default_factory=dict)
    stage: str = "network"  # the stage whose model was saved
    # The training images whose labels are probably wrong. None if they were not looked for.
    label_errors: list[Mistake] | None = field(default=None, repr=False)
    # An estimate of how many labels are wrong, which limits the length of that list.
    estimated_label_errors: int | None = None


@dataclass(frozen=True, kw_only=True)
class PredictResult(Result):
    task: str
    predictions: list[Prediction]


@dataclass(frozen=True, kw_only=True)
class DemoResult(TrainResult):
    predictions: list[Prediction]


@dataclass(frozen=True)
class Layer:
    """One row of `info`'s table: the stem, a stage or a head, with its output's shape."""

    name: str
    shape: list[int]
    parameters: int
    macs: int


@dataclass(frozen=True, kw_only=True)
class ModelInfo(Result):
    """What `info MODEL` returns."""

    architecture: str
    depth: int | None  # None for the user's own network
    # Without torch, an export that stores no table of layers has no counts and no layers.
    parameters: int | None
    macs: int | None
    layers: list[Layer]
    # None, like what follows, for an architecture without weights.
    classes: list[str] | None = field(repr=False)
    task: str | None
    preprocessing: Preprocessing | None
    origin: str | None
    detection: Detection | None = None
    segmentation: Segmentation | None = None


@dataclass(frozen=True, kw_only=True)
class KnownNames(Result):
    """What `info` returns without a model."""

    architectures: list[str]
    weights: dict[str, str]
    recipes: list[str]
    data: list[str]


@dataclass(frozen=True, kw_only=True)
class Written(Result):
    """The result of a command that writes one file or folder."""

    out: str


@dataclass(frozen=True, kw_only=True)
class ConvertResult(Written):
    """The fields are set only with `--single-head`. An accuracy is top-1, or multi-label mAP."""

    # The fraction of the images that get the same best label as from the source.
    agreement: float | None = None
    images: int | None = None  # on which it was compared with its source
    split: str | None = None
    accuracy: float | None = None
    source_accuracy: float | None = None


@dataclass(frozen=True, kw_only=True)
class ReportResult(Written):
    verdict: str | None = None  # in a sentence; None if the runs were not scored on the same images
    better: str | None = None  # the run that beats every other, if one does
    p_value: float | None = None  # the largest, of the best run against each of the others
    # One for each run, on those images.
    evaluations: list[Evaluation] = field(default_factory=list, repr=False)


@dataclass(frozen=True, kw_only=True)
class ExportResult(Written):
    bytes: int = 0
    images: int  # on which it was compared with its source
    agreement: float  # the fraction of them with the same best label
    max_difference: float  # in any score
    latency_ms: float | None = None  # for one image on this machine, without decoding it
    # The rest is for int8. An accuracy is top-1, or mAP with several labels an image.
    split: str | None = None
    accuracy: float | None = None
    source_accuracy: float | None = None
    # The first over the second. With no labels, the model's own scores give an estimate of it.
    relative_accuracy: float | None = None
    calibration: str | None = None
    float_layers: int | None = None


@dataclass(frozen=True, kw_only=True)
class Served(Result):
    """What `serve` returns once it is stopped."""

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
