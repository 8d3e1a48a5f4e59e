"""The card: all that a model file says about its weights.

These classes are a stored format. docs/reference.md lists their fields, and `weights.header` reads
the cards of earlier formats.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, field_validator, model_validator

from resnetkit.config import architectures, training_record

MAX_CLASSES = 50_000
MAX_SIDE = 4096
MIN_TILE = 32
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
# The fields of `DetectorSettings` that only the design "pyramid" may change.
PYRAMID_OPTIONS = (
    "levels",
    "pool_by_level",
    "rpn_convs",
    "box_convs",
    "box_linears",
    "mask_convs",
    "class_masks",
    "box_voting",
    "conventions",
)

Design = Literal["pyramid", "conv4", "per-class", "detr"]
Resize = Literal["crop", "squash"]
Positive = Annotated[float, Field(gt=0)]
OpenFraction = Annotated[float, Field(gt=0, lt=1)]
Side = Annotated[int, Field(ge=1, le=MAX_SIDE)]
AnchorSize = Annotated[float, Field(ge=1, le=MAX_SIDE)]
AnchorRatio = Annotated[float, Field(ge=0.02, le=50)]
Depth = Literal["8-bit", "integer", "float"]  # an image with either of the last two is deep


def _check_window(window: tuple[float, float]) -> tuple[float, float]:
    if window[0] >= window[1]:
        raise ValueError("the value for black must be below that for white")
    return window


Window = Annotated[tuple[float, float], AfterValidator(_check_window)]  # black, then white


class Frozen(BaseModel):
    """Immutable, validated settings that take no unknown field, no infinity and no NaN."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, populate_by_name=True
    )

    def changed(self, **fields: Any) -> Self:
        """Return a copy with other values. Unlike pydantic's `model_copy`, it is validated."""
        return type(self)(**dict(self) | fields)


class Windowing(Frozen):
    """How an image's stored values become the 8 bits that the rest of the preprocessing takes.

    An 8-bit image stays as it is. In a deep one, the `window` is stretched over 0 to 255.
    """

    depths: tuple[Depth, ...] = ("8-bit",)  # of the training images; none if they are unknown
    window: Window | None = None  # if any of them were deep

    @property
    def takes_8_bits(self) -> bool:
        return self.window is None or "8-bit" in self.depths

    @model_validator(mode="after")
    def _check_deep_images_have_window(self) -> Self:
        has_deep_images = any(depth != "8-bit" for depth in self.depths)
        if has_deep_images != (self.window is not None):
            raise ValueError("a window is for deep images, and they need one")
        return self


EIGHT_BITS = Windowing()
UNKNOWN_DEPTH = Windowing(depths=())  # of models and runs from before depths were recorded


class Preprocessing(Frozen):
    """How an upright image becomes the network's input.

    `windowing` makes it 8-bit RGB. It is resized by one of these rules, and each value v then
    becomes (v / 255 - mean) / std.

    crop    scales the short side to `scale_to`, and takes the centre square of `size`
    squash  scales both sides to `size`
    whole   for boxes and pixels: scales the short side to `size`, and cuts nothing off
    """

    size: Side
    resize: Resize | Literal["whole"] = "squash"
    scale_to: Side | None = None
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    mean: tuple[float, float, float] = IMAGENET_MEAN
    std: tuple[Positive, Positive, Positive] = IMAGENET_STD
    per_pixel_mean: bool = False  # the file's `mean_image` is subtracted as well
    mirror: bool = False  # the logits of the image and its mirror are averaged
    windowing: Windowing = EIGHT_BITS

    @property
    def short_side(self) -> int:
        """The short side of an image before any crop."""
        return self.scale_to or self.size

    @model_validator(mode="after")
    def _check_crop_fits(self) -> Self:
        if self.short_side < self.size:
            raise ValueError("scale_to is smaller than size")
        return self


class DetectorSettings(Frozen):
    """What shapes a network for boxes.

    It is also a section of their recipes, so docs/recipes.md explains each field.
    """

    design: Design
    long_side: Side
    anchor_sizes: Annotated[tuple[AnchorSize, ...], Field(max_length=18)] = ()
    anchor_ratios: Annotated[tuple[AnchorRatio, ...], Field(max_length=9)] = ()
    channels: Annotated[int, Field(ge=8, le=1024)] = 256
    region_size: Annotated[int, Field(ge=2, le=512)] = 7
    proposals: Annotated[int, Field(ge=1, le=5000)] = 100
    context: bool = False
    rpn_scores: bool = False
    nms: OpenFraction
    max_objects: Annotated[int, Field(ge=1, le=5000)]
    tile: Annotated[int, Field(ge=MIN_TILE, le=100_000)] | None = None
    # Three levels have the strides 8 to 32. A fourth adds the stride 4, and a fifth the stride 64.
    levels: Annotated[int, Field(ge=3, le=5)] = 3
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
        """Those of PYRAMID_OPTIONS that differ from their defaults, with their values."""
        fields = DetectorSettings.model_fields
        values = {name: getattr(self, name) for name in PYRAMID_OPTIONS}
        return {name: value for name, value in values.items() if value != fields[name].default}

    @property
    def pyramid_stages(self) -> int:
        """How many backbone stages a pyramid reads. A fifth level subsamples the fourth."""
        return min(self.levels, 4)

    @model_validator(mode="after")
    def _check_design(self) -> Self:
        if self.design != "detr" and not (self.anchor_sizes and self.anchor_ratios):
            raise ValueError("anchor_sizes and anchor_ratios need at least one value each")
        if self.design == "pyramid" and len(self.anchor_sizes) % self.levels:
            raise ValueError(
                f"the pyramid has {self.levels} levels, so anchor_sizes needs a multiple of that "
                "many"
            )
        if self.design != "pyramid" and self.pyramid_options:
            raise ValueError(f"{min(self.pyramid_options)} is only for design=pyramid")
        return self


class TransformerShape(Frozen):
    """The sizes of DETR's transformer."""

    width: Annotated[int, Field(ge=4, le=2048, multiple_of=4)]
    hidden_width: Annotated[int, Field(ge=1, le=16_384)]  # inside a feed-forward layer
    heads: Annotated[int, Field(ge=1)]
    encoder_layers: Annotated[int, Field(ge=1, le=48)]
    decoder_layers: Annotated[int, Field(ge=1, le=48)]
    queries: Annotated[int, Field(ge=1, le=5000)]

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.width % self.heads:
            raise ValueError("the heads do not divide the width")
        return self


class Detection(DetectorSettings):
    """A detector's settings, with what came from its training or its conversion."""

    # Each class's id, if it was trained on a COCO file.
    category_ids: tuple[int, ...] | None = None
    # The minimum score with the best F1 in validation, which is `predict`'s default.
    min_score: OpenFraction | None = None
    # How many outputs of the softmax stand for no class.
    unused_scores: Annotated[int, Field(ge=0, le=MAX_CLASSES)] = 0
    # Whether images are resized, and masks pasted, as by torchvision's detectors.
    torchvision_transform: bool = False
    # The short sides of a typical and of a large training image.
    image_sides: tuple[Positive, Positive] | None = None
    transformer: TransformerShape | None = None  # in the design "detr"
    # In a DETR that was fine-tuned: the network whose features of crops give the classes.
    crop_architecture: str | None = None

    @model_validator(mode="after")
    def _check_transformer(self) -> Self:
        if (self.design == "detr") != (self.transformer is not None):
            raise ValueError("a transformer is for the design detr, which needs one")
        if self.crop_architecture and self.design != "detr":
            raise ValueError("crop_architecture is for the design detr")
        return self


def _check_stride(stride: int) -> int:
    if stride not in (1, 2, 4):
        raise ValueError("it must be 1, 2 or 4")
    return stride


class DecoderSettings(Frozen):
    """What shapes a network for pixels. It is also a section of their recipe."""

    channels: Annotated[int, Field(ge=8, le=1024)] = 128
    stride: Annotated[int, AfterValidator(_check_stride)]  # of its logits
    tile: Annotated[int, Field(ge=MIN_TILE, le=100_000)] | None = None


class Segmentation(DecoderSettings):
    """The settings of a network for pixels, with what came from its training."""

    image_side: Positive  # the short side of a typical training image


class RecallTarget(Frozen):
    """A class that must not be missed. It is answered wherever its score reaches `threshold`."""

    label: str
    recall: OpenFraction  # that the threshold was chosen for
    threshold: Annotated[float, Field(ge=0, le=1)]


class Card(Frozen):
    """What a model's weights are, and how to turn an image into an answer with them."""

    architecture: str
    classes: tuple[str, ...]  # none in a backbone, whose last layer has no rows
    preprocessing: Preprocessing
    task: str = "classify"  # the task checks that the other fields suit it
    temperature: Positive = 1.0  # logits are divided by it, so that scores match observed accuracy
    # With several labels an image: the score from which each class applies.
    thresholds: tuple[float, ...] | None = None
    # From `--recall`. With several labels an image, `thresholds` has their thresholds too.
    recall_targets: tuple[RecallTarget, ...] = ()
    origin: str = ""
    # Whether a second linear layer reads the earlier stages. Its logits are added to the first's.
    intermediate_head: bool = False
    # An image is unfamiliar if it is further than this from the file's summary of features.
    unfamiliar_above: Annotated[float, Field(ge=0)] | None = None
    detection: Detection | None = None
    segmentation: Segmentation | None = None
    # The `training_record` of this model, and of those that it learnt from.
    trained_on: str = Field("", repr=False)

    @property
    def spec(self) -> architectures.Architecture:
        return architectures.parse(self.architecture)

    @property
    def has_own_network(self) -> bool:
        """Whether a function of the user's builds the network, which then has no `spec`."""
        return self.architecture.startswith(architectures.OWN_PREFIX)

    @property
    def windowing(self) -> Windowing:
        return self.preprocessing.windowing

    @property
    def is_detr(self) -> bool:
        return self.detection is not None and self.detection.design == "detr"

    @property
    def recall_thresholds(self) -> dict[int, float]:
        """The threshold of each recall target, by the number of its class."""
        return {self.classes.index(each.label): each.threshold for each in self.recall_targets}

    def with_windowing(self, windowing: Windowing) -> Self:
        return self.changed(preprocessing=self.preprocessing.changed(windowing=windowing))

    @field_validator("trained_on")
    @classmethod
    def _check_record(cls, record: str) -> str:
        training_record.decoded(record)
        return record

    @model_validator(mode="after")
    def _check_recall_targets(self) -> Self:
        if any(target.label not in self.classes for target in self.recall_targets):
            raise ValueError("a recall target is for a class that the model lacks")
        return self
