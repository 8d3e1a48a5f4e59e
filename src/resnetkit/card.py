"""The card: all that a model file says about its weights."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from resnetkit import specs

Task = Literal["classify", "multilabel"]
Resize = Literal["crop", "squash"]
Positive = Annotated[float, Field(gt=0)]
Side = Annotated[int, Field(ge=1, le=4096)]

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Preprocessing(Frozen):
    """How an upright RGB image becomes the network's input.

    `crop` scales the short side to `scale_to` and takes the centre square of `size`. `squash` scales both sides to
    `size`. Values are then divided by 255, less `mean`, over `std`.
    """

    size: Side
    resize: Resize = "squash"
    scale_to: Side | None = None
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    mean: tuple[float, float, float] = IMAGENET_MEAN
    std: tuple[Positive, Positive, Positive] = IMAGENET_STD
    per_pixel_mean: bool = False  # the file's `mean_image` is subtracted as well
    mirror: bool = False  # the logits of the image and its mirror are averaged

    @model_validator(mode="after")
    def _crop_fits(self) -> Self:
        if self.short_side < self.size:
            raise ValueError("scale_to is smaller than size")
        return self

    @property
    def short_side(self) -> int:
        return self.scale_to or self.size


class Card(Frozen):
    architecture: str
    classes: tuple[str, ...] = Field(min_length=1)
    preprocessing: Preprocessing
    task: Task = "classify"
    temperature: Positive = 1.0  # logits are divided by it, so that scores match observed accuracy
    thresholds: tuple[float, ...] | None = None  # for several labels an image: the score at which each class applies
    origin: str = ""

    @model_validator(mode="after")
    def _one_threshold_a_class(self) -> Self:
        if self.task == "multilabel" and len(self.thresholds or ()) != len(self.classes):
            raise ValueError("a multilabel model needs one threshold for each class")
        return self

    @property
    def spec(self) -> specs.Architecture:
        return specs.parse(self.architecture)
