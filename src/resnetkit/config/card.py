"""The card: all that a model file says about its weights."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from resnetkit.config import architectures, training_record

Design = Literal["pyramid", "conv4", "per-class"]
Resize = Literal["crop", "squash"]
Positive = Annotated[float, Field(gt=0)]
Side = Annotated[int, Field(ge=1, le=4096)]
Overlap = Annotated[float, Field(gt=0, lt=1)]
AnchorSizes = Annotated[
    tuple[Annotated[float, Field(ge=1, le=4096)], ...], Field(min_length=1, max_length=18)
]
AnchorRatios = Annotated[
    tuple[Annotated[float, Field(ge=0.02, le=50)], ...], Field(min_length=1, max_length=9)
]

PYRAMID_OPTIONS = (
    *("levels", "pool_by_level", "rpn_convs", "box_convs", "box_linears"),
    *("mask_convs", "class_masks", "box_voting", "conventions"),
)
MAX_CLASSES = 50_000
MIN_TILE = 32
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


class Frozen(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, populate_by_name=True
    )

    def changed(self, **fields: Any) -> Self:
        """A copy with other values. Unlike pydantic's `model_copy`, it is validated."""
        return type(self)(**dict(self) | fields)


class Preprocessing(Frozen):
    """How an upright RGB image becomes the network's input.

    `crop` scales the short side to `scale_to` and takes the centre square of `size`. `squash` scales both sides to
    `size`. `whole`, for boxes, scales the short side to `size` and cuts nothing off. Values are then divided by 255,
    less `mean`, over `std`.
    """

    size: Side
    resize: Resize | Literal["whole"] = "squash"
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


class DetectorSettings(Frozen):
    """What shapes a network for boxes. It is a section of their recipes too, and docs/recipes.md explains it."""

    design: Design
    long_side: Side
    anchor_sizes: AnchorSizes
    anchor_ratios: AnchorRatios
    channels: Annotated[int, Field(ge=8, le=1024)]
    region_size: Annotated[int, Field(ge=2, le=512)]
    proposals: Annotated[int, Field(ge=1, le=5000)]
    context: bool = False
    rpn_scores: bool = False
    nms: Overlap
    max_objects: Annotated[int, Field(ge=1, le=5000)]
    tile: Annotated[int, Field(ge=MIN_TILE, le=100_000)] | None = None
    levels: Annotated[int, Field(ge=3, le=5)] = (
        3  # strides 8 to 32; with 4, also stride 4; with 5, also stride 64
    )
    pool_by_level: bool = False
    rpn_convs: Annotated[int, Field(ge=1, le=8)] = 1
    box_convs: Annotated[int, Field(ge=0, le=8)] = 0
    box_linears: Annotated[int, Field(ge=1, le=2)] = 2
    mask_convs: Annotated[int, Field(ge=1, le=8)] = 3
    class_masks: bool = False
    box_voting: bool = True
    conventions: Literal["resnetkit", "torchvision"] = "resnetkit"

    @property
    def pyramid_options(self) -> dict[str, Any]:
        """Those that differ from their defaults."""
        fields = DetectorSettings.model_fields
        return {
            key: value
            for key in PYRAMID_OPTIONS
            if (value := getattr(self, key)) != fields[key].default
        }

    @property
    def pyramid_stages(self) -> int:
        """How many of the backbone's stages a pyramid reads. Its fifth level is a subsampled copy of the fourth."""
        return min(self.levels, 4)

    @model_validator(mode="after")
    def _sizes_for_each_level(self) -> Self:
        if self.design == "pyramid" and len(self.anchor_sizes) % self.levels:
            raise ValueError(
                f"the pyramid has {self.levels} levels, so anchor_sizes needs a multiple of that many"
            )
        if self.design != "pyramid" and self.pyramid_options:
            raise ValueError(f"{min(self.pyramid_options)} is only for design=pyramid")
        return self


class Detection(DetectorSettings):
    category_ids: tuple[int, ...] | None = None  # each class's, if it was trained on a COCO file
    min_score: Overlap | None = (
        None  # the one with the best F1 in validation, which is `predict`'s default
    )
    unused_scores: Annotated[int, Field(ge=0, le=50_000)] = (
        0  # outputs of the softmax that stand for no class
    )
    torchvision_transform: bool = (
        False  # images are resized, and masks pasted, as by torchvision's detectors
    )
    image_sides: tuple[Positive, Positive] | None = (
        None  # the short sides of a typical and a large training image
    )


class Card(Frozen):
    architecture: str
    classes: tuple[str, ...]  # none in a backbone, whose last layer has no rows
    preprocessing: Preprocessing
    task: str = "classify"  # the task checks that the other fields suit it
    temperature: Positive = 1.0  # logits are divided by it, so that scores match observed accuracy
    thresholds: tuple[float, ...] | None = (
        None  # for several labels an image: the score at which each class applies
    )
    origin: str = ""
    intermediate_head: bool = (
        False  # a second linear layer reads the earlier stages, and its logits are added
    )
    # An image is unfamiliar if its distance from the file's summary of the training features is above this.
    unfamiliar_above: Annotated[float, Field(ge=0)] | None = None
    detection: Detection | None = None
    trained_on: str = Field(
        "", repr=False
    )  # the `training_record` of this model, and of those that it learnt from

    @field_validator("trained_on")
    @classmethod
    def _is_a_record(cls, record: str) -> str:
        training_record.decoded(record)
        return record

    @property
    def spec(self) -> architectures.Architecture:
        return architectures.parse(self.architecture)
