"""A model's scores on a split, its training curves, and what a report shows beside them."""

from dataclasses import dataclass, field

from resnetkit.core.problems import Problem

DEFAULT_PROTOCOLS = ("center", "single-scale")  # of classifiers, and of networks for boxes


@dataclass(frozen=True, kw_only=True)
class Result:
    """The base of everything that a public function returns."""

    notes: list[str] = field(default_factory=list)  # what the command chose or warns of


@dataclass(frozen=True)
class ClassScore:
    """One class's scores. A figure is None where it would divide by zero."""

    label: str
    images: int
    precision: float | None
    recall: float | None
    average_precision: float | None = None
    threshold: float | None = None
    objects: int | None = None
    ap50: float | None = None
    target_recall: float | None = None  # if `threshold` was chosen for one
    false_alarms: int | None = None
    specificity: float | None = None
    auc: float | None = None  # the area under the ROC curve of this class against the others
    # 95% intervals
    recall_interval: tuple[float, float] | None = None
    specificity_interval: tuple[float, float] | None = None
    auc_interval: tuple[float, float] | None = None
    # For semantic, where precision and recall count pixels too. The intervals are 95%.
    iou: float | None = None
    dice: float | None = None
    iou_interval: tuple[float, float] | None = None
    dice_interval: tuple[float, float] | None = None


@dataclass(frozen=True)
class Confusion:
    """One cell of the confusion matrix. A detector's counts objects, and "" is the background."""

    label: str
    predicted: str
    images: int


@dataclass(frozen=True)
class OperatingPoint:
    """A detector's precision and recall when it keeps the objects from `min_score` up."""

    min_score: float
    precision: float | None
    recall: float | None


@dataclass(frozen=True, kw_only=True)
class Evaluation(Result):
    """A model's scores on one split. Each task fills in its own, and leaves the others None."""

    task: str = ""
    split: str
    images: int
    groups: int | None = None  # that those images are in, if the data has groups
    folds: int | None = None  # if each image was scored out of fold
    # Whether these images were also used to choose something, such as a threshold. Each was then
    # scored with the choice made from the other folds.
    cross_fitted: bool = False
    # classify
    top1: float | None = None
    top5: float | None = None
    interval: tuple[float, float] | None = None  # 95%, of top1 or of miou
    # multilabel; detect and segment also have `map`
    map: float | None = None
    f1: float | None = None
    # detect and segment
    map50: float | None = None
    voc_11_point: float | None = None
    voc_all_point: float | None = None
    mask_map: float | None = None
    mask_map50: float | None = None
    # Of a detector, over all classes at its own minimum score.
    operating_point: OperatingPoint | None = None
    false_alarms: int | None = None  # at that score. Images with no objects have no other figure.
    # Also at that score. An object that is taken for another class is a miss and a false alarm.
    misses_per_image: float | None = None
    misses_interval: tuple[float, float] | None = None  # 95%
    false_alarms_per_image: float | None = None
    false_alarms_interval: tuple[float, float] | None = None
    any_class_recall: float | None = None  # the objects that get a box, whatever its class
    # localize
    top5_error: float | None = None
    true_class_error: float | None = None
    rpn_error: float | None = None
    # semantic
    miou: float | None = None
    pixel_accuracy: float | None = None
    # How the scores were taken.
    tiled: int | None = None  # how many of the images were seen in tiles
    refined: bool = False
    mirrored: bool = False
    protocol: str = "center"
    ensemble: list[str] = field(default_factory=list)  # the models beside the first
    # The details, for any task.
    per_class: list[ClassScore] = field(default_factory=list, repr=False)
    # Only the cells that are not zero.
    confusion: list[Confusion] = field(default_factory=list, repr=False)
    unknown_classes: dict[str, int] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list, repr=False)
    report: str | None = None


def testing_in_words(result: Evaluation) -> list[str]:
    """Return a phrase for each way in which the images were not tested plainly."""
    phrases = []
    if result.mirrored:
        phrases.append("each also mirrored")
    if result.protocol not in DEFAULT_PROTOCOLS:
        phrases.append(f"by {result.protocol} testing")
    if result.refined:
        phrases.append("with box refinement")
    return phrases


@dataclass(frozen=True)
class Mistake:
    """An image on which the model and the label disagree, with the model's answer and score."""

    path: str
    label: str
    predicted: str
    score: float


@dataclass(frozen=True)
class Coverage:
    """How a classifier does when it answers only from `min_score` up."""

    min_score: float
    answered: float  # the fraction of the images
    accuracy: float  # among those


@dataclass(frozen=True)
class Curve:
    """One class's precision-recall curve."""

    label: str
    precisions: list[float]  # at IoU 0.5, for recalls from 0 to 1 in even steps


@dataclass(frozen=True)
class RocCurve:
    """One class's recall against its false alarms, as its threshold falls."""

    label: str
    false_alarm_rates: list[float]  # 1 - specificity
    recalls: list[float]


@dataclass(frozen=True)
class PicturedMistake:
    """A mistake with the picture that a report shows for it."""

    doubt: Mistake  # results.json stores it under this key
    picture: str  # JPEG in base64
    activation_map: str | None = None
    # With several labels an image: the class that the mistake's score belongs to.
    disputed: str | None = None


@dataclass(frozen=True)
class Findings:
    """What a report shows beyond the scores, stored so that it needs neither model nor data."""

    coverage: list[Coverage]
    mistakes: list[PicturedMistake]
    label_errors: list[PicturedMistake] = field(default_factory=list)
    advice: str | None = None  # whether more time or more data would help
    roc_curves: list[RocCurve] = field(default_factory=list)  # of the classes with the least AUC
    # The next four are for tasks on boxes.
    curves: list[Curve] = field(default_factory=list)
    operating_points: list[OperatingPoint] = field(default_factory=list)
    # In these two, an empty label stands for the background.
    misses: list[PicturedMistake] = field(default_factory=list)
    false_alarms: list[PicturedMistake] = field(default_factory=list)
    # How many there are in all, pictured or not. None if they were not counted.
    mistake_count: int | None = None
    miss_count: int | None = None
    false_alarm_count: int | None = None


@dataclass(frozen=True)
class Metric:
    """One line of metrics.jsonl. The training figures are means since the line before."""

    phase: str
    step: int
    epoch: float
    seconds: float  # spent on training steps in this phase so far
    lr: float
    loss: float
    train_error: float
    split: str | None = None
    error: float | None = None  # on `split`: 1 - top1, 1 - map or 1 - miou
    event: str | None = None  # a change of rate that a measurement set off at this step

    def numbers(self) -> dict[str, float]:
        """Return the fields that are numbers, as experiment trackers take them."""
        return {key: value for key, value in vars(self).items() if isinstance(value, int | float)}
