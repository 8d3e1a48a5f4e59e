"""A model's answer for one image."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Score:
    label: str
    score: float


@dataclass(frozen=True)
class Object:
    label: str
    score: float
    box: tuple[float, float, float, float]  # x1, y1, x2, y2 in the upright original's pixels
    mask: dict[str, Any] | None = None  # COCO's run-length encoding, over the whole image
    area: int | None = None  # of the mask, in pixels


@dataclass(frozen=True)
class Prediction:
    path: str | None  # None for an image that was given in memory
    label: str | None = None  # None under the minimum score, and for a file that cannot be read
    score: float | None = None
    top: list[Score] = field(default_factory=list)
    # For multilabel: the labels that reach their thresholds.
    labels: list[Score] | None = None
    activation_map: str | None = None
    error: str | None = None
    objects: list[Object] | None = None  # from a model for boxes, best first
    drawing: str | None = None
    counts: dict[str, int] | None = None  # of `objects` by class, the most common first
    tiles: int | None = None  # how many the objects are from, if the image was not seen whole
    frame: int | None = None  # of the video at `path`, from 0
    seconds: float | None = None  # since that video's first frame
    # Whether it is unlike the training images; None if the model cannot tell.
    unfamiliar: bool | None = None
    warning: str | None = None  # if its depth or its values are not those that the model is for
    areas: dict[str, int] | None = None  # from a model with masks: each class's pixels
    # For semantic: COCO's run-length encoding of each class that has any pixels.
    masks: dict[str, dict[str, Any]] | None = field(default=None, repr=False)
    mask_file: str | None = None
