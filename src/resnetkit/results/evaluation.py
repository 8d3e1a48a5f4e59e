"""A model's scores on a split, and what a report shows beside them."""

from dataclasses import dataclass, field

from resnetkit.core.problems import Problem


@dataclass(frozen=True, kw_only=True)
class Result:
    notes: list[str] = field(default_factory=list)  # what the command chose or warns of


@dataclass(frozen=True)
class ClassScore:
    """A figure is None where it would divide by zero."""

    label: str
    images: int
    precision: float | None
    recall: float | None
    average_precision: float | None = None
    threshold: float | None = None
    objects: int | None = None
    ap50: float | None = None


@dataclass(frozen=True)
class Confusion:
    label: str
    predicted: str
    images: int


@dataclass(frozen=True)
class OperatingPoint:
    min_score: float
    precision: float | None
    recall: float | None


@dataclass(frozen=True, kw_only=True)
class Evaluation(Result):
    """Each task fills in its own scores, and leaves the others None."""

    task: str = ""
    split: str
    images: int
    groups: int | None = None  # that those images are in, if the data has groups
    folds: int | None = None  # if each image was scored out of fold
    # These images chose something about the model, but each was scored by the others' choice.
    cross_fitted: bool = False
    top1: float | None = None
    top5: float | None = None
    interval: tuple[float, float] | None = None  # 95%, of top1
    map: float | None = None
    f1: float | None = None
    map50: float | None = None
    voc_11_point: float | None = None
    voc_all_point: float | None = None
    mask_map: float | None = None
    mask_map50: float | None = None
    operating_point: OperatingPoint | None = (
        None  # of a detector, over all classes at its own minimum score
    )
    top5_error: float | None = None  # of a localizer, as are the next two
    true_class_error: float | None = None
    rpn_error: float | None = None
    tiled: int | None = None  # how many of the images a detector saw in tiles
    refined: bool = False
    mirrored: bool = False
    protocol: str = "center"
    ensemble: list[str] = field(default_factory=list)  # the models beside the first
    per_class: list[ClassScore] = field(default_factory=list, repr=False)
    confusion: list[Confusion] = field(
        default_factory=list, repr=False
    )  # only the cells that are not zero
    unknown_classes: dict[str, int] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list, repr=False)
    report: str | None = None


@dataclass(frozen=True)
class Mistake:
    """An image on which the model and the label disagree, with the model's answer and its score."""

    path: str
    label: str
    predicted: str
    score: float


@dataclass(frozen=True)
class Coverage:
    min_score: float
    answered: float  # share of the images
    accuracy: float  # among those


@dataclass(frozen=True)
class Curve:
    label: str
    precisions: list[float]  # at IoU 0.5, for recalls from 0 to 1 in even steps


@dataclass(frozen=True)
class PicturedMistake:
    doubt: Mistake  # results.json stores it under this key
    picture: str  # JPEG in base64
    activation_map: str | None = None
    disputed: str | None = (
        None  # with several labels an image: the class that the mistake's score belongs to
    )


@dataclass(frozen=True)
class Findings:
    """What a report shows beyond the evaluation. It is stored, so that a report needs neither model nor data."""

    coverage: list[Coverage]
    mistakes: list[PicturedMistake]
    label_errors: list[PicturedMistake] = field(default_factory=list)
    advice: str | None = None  # whether more time or more data would help
    curves: list[Curve] = field(default_factory=list)  # for boxes, like the rest
    operating_points: list[OperatingPoint] = field(default_factory=list)
    misses: list[PicturedMistake] = field(
        default_factory=list
    )  # here an empty label stands for the background
    false_alarms: list[PicturedMistake] = field(default_factory=list)
    # How many there are in all, pictured or not. None if they were not counted.
    mistake_count: int | None = None
    miss_count: int | None = None
    false_alarm_count: int | None = None
