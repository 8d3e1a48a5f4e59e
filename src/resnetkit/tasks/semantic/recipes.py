"""The recipe for pixels, whose defaults follow from the masks. This imports no torch.

The thinnest class decides. Images are shrunk only as far as leaves it wide enough to outline, and
the network gives logits only as finely as it needs. The length of a run is counted in pixels, so
its time depends little on the data.
"""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Self

import numpy as np
from pydantic import Field

from resnetkit.config.card import MIN_TILE, DecoderSettings, Frozen
from resnetkit.config.recipes import Fraction, Recipe, RecipeContext, Settings
from resnetkit.data.dataset import Split
from resnetkit.tasks.semantic.scaling import SIZE_STEP, Scaling

RECIPES = ("finetune",)
DECODER_LR = 2e-3
WANTED_WIDTH = 12  # of the thinnest class, in the network's pixels
# The least width of that class, likewise, at which each stride of the logits serves.
STRIDES = {4: 24, 2: 4, 1: 0}
MOST_CLASSES_AT_STRIDE_1 = 4  # the loss grows with the classes times the logits' cells
TILE_SIZE = 512  # that a tile of the original is scaled to
MOST_EPOCHS = 60
FEWEST_STEPS = 600  # a few images get this many, however many epochs that is


class PixelTrainingSettings(Frozen):
    pretrained: bool = True
    crop: Annotated[int, Field(ge=SIZE_STEP, le=2048, multiple_of=SIZE_STEP)]
    crops: Annotated[int, Field(ge=1, le=10_000)] = 1
    on_classes: Fraction = 0.5
    jitter: Fraction = 0
    lighting: Fraction = 0
    turns: bool = False
    dice: Annotated[float, Field(ge=0, le=100)] = 1
    backbone_rate: Fraction = 1


class PixelRecipe(Recipe):
    decoder: DecoderSettings  # which the model's card keeps
    training: PixelTrainingSettings

    def epochs(self, images: int) -> float:
        return super().epochs(images * self.training.crops)

    @property
    def scaling(self) -> Scaling:
        return Scaling(self.data.size, self.decoder.tile)


@dataclass(frozen=True)
class HardwareDefaults:
    """What a run can afford. Sides are in the pixels of the network's input."""

    usual_size: int  # images are not shrunk below this, however large their regions
    largest_size: int  # images that need more keep a fixed scale, and are seen in tiles
    crop: int
    batch_size: int
    pixels: float  # that a run trains on


ON_CPU = HardwareDefaults(usual_size=256, largest_size=768, crop=256, batch_size=8, pixels=1.5e9)
ON_GPU = HardwareDefaults(usual_size=512, largest_size=1024, crop=512, batch_size=8, pixels=2e10)


@dataclass(frozen=True)
class PixelData:
    """What the recipe needs to know of the training masks."""

    image_sizes: np.ndarray  # (N, 2)
    classes: int  # that have any pixels
    thinnest: float  # the typical width of the thinnest class, over its image's short side
    has_upright: bool  # whether some class keeps to the top or the bottom of the images

    @classmethod
    def of(cls, split: Split) -> Self:
        every = [split.regions(index) for index in range(len(split))]
        labels = np.concatenate([regions.labels for regions in every])
        widths = np.concatenate([regions.widths / min(regions.size) for regions in every])
        heights = np.concatenate([r.boxes[:, 1::2].mean(1) / r.size[1] for r in every])
        present = np.unique(labels)
        offsets = [abs(heights[labels == label].mean() - 0.5) for label in present]
        return cls(
            image_sizes=np.array([regions.size for regions in every]),
            classes=len(present),
            thinnest=min(float(np.median(widths[labels == label])) for label in present),
            has_upright=max(offsets) > 0.05,
        )

    @property
    def typical_side(self) -> float:
        """The short side of a typical image."""
        return float(np.median(self.image_sizes.min(1)))


def resolve(user_settings: Settings, context: RecipeContext, data: PixelData) -> PixelRecipe:
    """Return the defaults for this data and hardware, overridden by the user's settings."""
    context.refuse_unfit_for_backbone(user_settings)
    hardware = ON_GPU if context.accelerated else ON_CPU
    settings = _fitted_scaling(data, hardware, user_settings) | user_settings
    scaling = Scaling(settings["size"], settings["tile"])
    scaled_sizes = np.array([scaling.scaled_size(size) for size in data.image_sizes.tolist()])
    scaled_side = float(np.median(scaled_sizes.min(1)))

    # Crops are a little smaller than the images, so that most of the shrunken ones fill them too.
    room = SIZE_STEP * max(1, math.floor(0.9 * scaled_side / SIZE_STEP))
    crop = settings.get("crop") or min(hardware.crop, max(room, 2 * SIZE_STEP))
    crops = settings.get("crops") or max(1, round(scaled_sizes.prod(1).mean() / crop**2))
    context = replace(context, images=context.images * min(crops, 10_000))
    batch_size = settings.get("batch_size", hardware.batch_size)
    affordable_epochs = hardware.pixels / (context.images * crop**2)
    useful_epochs = max(MOST_EPOCHS, FEWEST_STEPS * min(1, batch_size / context.images))

    is_pretrained = bool(context.filter_scale)
    defaults: Settings = {
        "epochs": round(max(1, min(affordable_epochs, useful_epochs)), 1),
        "batch_size": batch_size,
        "optimizer": "adamw",
        "lr": DECODER_LR,
        "backbone_rate": context.backbone_rate(DECODER_LR),
        "weight_decay": 0.05,
        "schedule": "linear",
        "warmup": 0.05,
        "evaluations": 0,
        "frozen_stages": 1 if is_pretrained else 0,
        "crop": crop,
        "crops": min(crops, 10_000),
        "jitter": 0.4,
        "lighting": 0.25,
        # Among more classes, a turn could make one of another, as with cracks along and across.
        "turns": context.mirrorable and data.classes == 2 and not data.has_upright,
        "stride": _fitted_stride(data.thinnest * scaled_side, data.classes),
        "size": settings["size"],
        "tile": settings["tile"],
    }
    return PixelRecipe.resolved(defaults, user_settings, context)


def _fitted_scaling(data: PixelData, hardware: HardwareDefaults, given: Settings) -> Settings:
    """Return `size` and `tile`. Only small images are enlarged, and at most to twice their size."""
    side = data.typical_side
    for_thinnest = min(WANTED_WIDTH / data.thinnest, side)
    size = round(max(for_thinnest, min(2 * side, hardware.usual_size), SIZE_STEP))
    if given.get("tile"):
        return {"size": int(np.clip(given["tile"] * size / side, SIZE_STEP, 1024))}
    if size <= hardware.largest_size or "tile" in given or "size" in given:
        return {"size": min(size, 1024), "tile": None}
    return {"size": TILE_SIZE, "tile": max(MIN_TILE, round(TILE_SIZE * side / size))}


def _fitted_stride(width: float, classes: int) -> int:
    stride = next(stride for stride, least_width in STRIDES.items() if width >= least_width)
    return stride if classes <= MOST_CLASSES_AT_STRIDE_1 else max(2, stride)
