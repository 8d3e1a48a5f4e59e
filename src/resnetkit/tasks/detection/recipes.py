"""The recipes for boxes, with the image size, crops and anchors fitted to the data.

`resolve` is the way in, and docs/recipes.md explains each setting. An object's *side* is the square
root of its area. Training sees one of three things: whole images; *windows*, which are crops of the
scaled image that prediction will see whole; or *tiles*, which prediction will use too.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field

from resnetkit.config.card import MIN_TILE, PYRAMID_OPTIONS, Detection, DetectorSettings, Frozen
from resnetkit.config.recipes import (
    Fraction,
    FractionBelowOne,
    Recalls,
    Recipe,
    RecipeContext,
    Settings,
)
from resnetkit.core.errors import ResnetkitError
from resnetkit.data.dataset import LabelKind, Split
from resnetkit.tasks.detection.boxes import centres, sides

NEW_HEAD_LR = 1e-3
TRAINED_HEAD_LR = 2e-4
USUAL_IMAGES = 2900  # that a run on little data sees
MIN_SIZE = 64
MAX_LONG_SIDE = 2048
SIZE_STEP = 32  # fitted sizes are multiples of the coarsest stride
MAX_BOXES = 5000  # the limit of the settings `proposals` and `max_objects`
ALIKE_ANCHORS = 2  # a trained detector keeps its anchors if the fitted ones are within this factor
RARE_CLASS = 0.05  # the fraction of the objects under which a class is rare
# Training takes tiles if even the largest size would shrink the images by this factor, and leave
# the small objects under this side.
MIN_SHRINKING = 1.5
MIN_VISIBLE_SIDE = 12
# A DETR sees a typical object of the smallest class at this side, within these sizes of the image.
DETR_OBJECT_SIDE = 96
DETR_SIZES = (384, 640)

# The settings that suit any design, and so leave its choice to the trial.
NEUTRAL_KEYS = {
    "name",
    "seed",
    "classes",
    "recall",
    *Recipe.keys_of("data", "execution") - {"batch_size", "micro_batch", "size"},
}
DETR_MASK_KEYS = {"batch_size", "lr", "channels"}  # which only a DETR's mask head has
DETR_KEYS = {
    "model",
    "crop_model",
    "design",
    "steps",
    "epochs",
    "size",
    "long_side",
    "proposals",
    "nms",
    "max_objects",
}
DETECTOR_ONLY_KEYS = {
    "design",
    "crop_model",
    "context",
    "rpn_scores",
    "nms",
    "max_objects",
    "tile",
    "window",
    "box_loss",
    "averaging",
    *PYRAMID_OPTIONS,
}


class BoxTrainingSettings(Frozen):
    classes: tuple[str, ...] | None = None
    pretrained: bool = True
    jitter: Fraction = 0
    window: Annotated[int, Field(ge=32, le=4096)] | None = None
    lighting: Fraction = 0
    crops: Annotated[int, Field(ge=1, le=10_000)] = 1
    regions: Annotated[int, Field(ge=4, le=4096)] = 64
    box_loss: Literal["sampled", "quality"] = "sampled"
    backbone_rate: Fraction = 1
    averaging: FractionBelowOne = 0
    crop_model: str | None = None


class BoxRecipe(Recipe):
    detector: DetectorSettings  # which the model's card keeps
    training: BoxTrainingSettings
    recall: Recalls | None = None

    def epochs(self, images: int) -> float:
        return super().epochs(images * self.training.crops)

    @property
    def largest_short_side(self) -> int:
        """The short side of a whole image that training has scaled up as far as it may."""
        return round(self.data.size * (1 + self.training.jitter))


@dataclass(frozen=True)
class HardwareDefaults:
    """What `finetune` can afford. Sides are in the pixels of the network's input."""

    object_side: int  # that a typical object of the smallest class is scaled to
    usual_size: int  # images are not shrunk below this, however large their objects
    largest_size: int
    smallest_window: int
    fewest_epochs: int
    most_tiles: int  # in an epoch
    batch_size: int
    regions: int
    detector_channels: int
    localizer_channels: int
    rcnn_crop_side: int


ON_CPU = HardwareDefaults(
    object_side=30,
    usual_size=256,
    largest_size=640,
    smallest_window=256,
    fewest_epochs=4,
    most_tiles=USUAL_IMAGES // 4,
    batch_size=4,
    regions=128,
    detector_channels=128,
    localizer_channels=96,
    rcnn_crop_side=96,
)
ON_GPU = HardwareDefaults(
    object_side=32,
    usual_size=512,
    largest_size=1024,
    smallest_window=512,
    fewest_epochs=12,
    most_tiles=10 * USUAL_IMAGES // 4,
    batch_size=8,
    regions=256,
    detector_channels=256,
    localizer_channels=256,
    rcnn_crop_side=224,
)


@dataclass(frozen=True)
class BoxData:
    """What a recipe needs to know of the training images and their objects, in original pixels."""

    image_sizes: np.ndarray  # (images, 2): width and height
    object_images: np.ndarray  # (objects,): rows of `image_sizes`
    object_sizes: np.ndarray  # (objects, 2): width and height
    centres: np.ndarray  # (objects, 2)
    labels: np.ndarray  # (objects,)
    for_localizer: bool = False
    has_masks: bool = False

    @classmethod
    def of(cls, split: Split, for_localizer: bool = False) -> Self:
        truths = [split.objects[name] for name in split.names]
        boxes = np.concatenate([truth.boxes[truth.counted] for truth in truths]).astype(float)
        counts = [truth.counted.sum() for truth in truths]
        return cls(
            image_sizes=np.array([truth.size for truth in truths]),
            object_images=np.repeat(np.arange(len(truths)), counts),
            object_sizes=sides(boxes).clip(0.01),
            centres=centres(boxes),
            labels=np.concatenate([truth.labels[truth.counted] for truth in truths]),
            for_localizer=for_localizer,
            has_masks=split.label_kind is LabelKind.MASKS,
        )

    def in_tiles(self, tile: int) -> Self:
        """Return the data as if each square of a grid that has an object were an image."""
        square_of_object = np.column_stack([self.object_images, self.centres // tile])
        squares, object_images = np.unique(square_of_object, axis=0, return_inverse=True)
        return replace(
            self,
            image_sizes=np.full((len(squares), 2), tile),
            object_images=object_images,
            object_sizes=self.object_sizes.clip(max=tile),
        )

    @property
    def most_objects(self) -> int:
        """The most objects in any image."""
        return int(np.bincount(self.object_images).max())

    @property
    def object_sides(self) -> np.ndarray:
        return np.sqrt(self.object_sizes.prod(1))

    def image_scales(self, size: float, long_side: float) -> np.ndarray:
        """Return the factor by which these settings scale each image."""
        return np.minimum(size / self.image_sizes.min(1), long_side / self.image_sizes.max(1))

    def scaled_sides(self, size: float, long_side: float) -> np.ndarray:
        """Return each object's side once these settings have scaled its image."""
        return self.object_sides * self.image_scales(size, long_side)[self.object_images]


def resolve(
    user_settings: Settings,
    context: RecipeContext,
    data: BoxData,
    start: Detection | None = None,
) -> BoxRecipe:
    """Return the defaults of the recipe that `user_settings` names, overridden by the rest.

    `start` describes the detector that the run starts from, if any.
    """
    _refuse_unfit_settings(user_settings, context, data)
    if not data.for_localizer and stays_detr(user_settings, start):
        assert start
        return _detr_recipe(context, data, start, user_settings)
    if asks_for_detr(user_settings):
        raise ResnetkitError(
            "design=detr and crop_model are for a DETR, by the recipe finetune. "
            "Leave them out, or else --model, --recipe and any other design."
        )
    user_settings = _tile_settings(context, data, user_settings) | user_settings
    if user_settings.get("tile"):  # from here on, a tile counts as an image
        data = data.in_tiles(user_settings["tile"])
        context = replace(context, images=context.images * user_settings["crops"])

    is_pretrained = bool(context.filter_scale)
    defaults: Settings = {
        "design": "per-class",
        "frozen_norms": is_pretrained,
        "frozen_stages": 1 if is_pretrained else 0,
        "max_objects": _max_objects(data),
    }
    defaults |= RECIPES[user_settings["name"]](context, data, user_settings)
    if start:
        defaults |= _inherited_settings(start, context, defaults, user_settings)

    # Some defaults follow from other settings, whoever chose those.
    settings = defaults | user_settings
    if context.architecture.unit == "vgg" and settings["design"] == "conv4":
        defaults["region_size"] = 14  # VGG's last pooling halves it to the 7 that fc6 takes
    elif start and start.design == "pyramid" and user_settings["name"] == "finetune":
        defaults["channels"] = start.channels
    defaults["rpn_scores"] = settings.get("box_loss") == "quality"
    _refuse_unfit_cropping(settings, user_settings)
    if settings.get("window"):
        context = replace(context, images=context.images * settings.get("crops", 1))
        # A batch of windows is large enough for BatchNorm. But a trained detector's heads rely on
        # the statistics that it has.
        if start is None:
            defaults["frozen_norms"] = False

    recipe = BoxRecipe.resolved(defaults, user_settings, context)
    stages = len(context.architecture.blocks)
    if recipe.detector.design == "pyramid" and recipe.detector.pyramid_stages > stages:
        raise ResnetkitError(
            f"{context.architecture.name} has {stages} stages, "
            f"so its pyramid takes levels={stages}."
        )
    return recipe


def shaping_keys(user_settings: Settings) -> set[str]:
    """Return the keys of the user's settings that do not suit every design."""
    keys = user_settings.keys() - NEUTRAL_KEYS
    if user_settings.get("mirror", "none") != "none":  # a DETR sees each image once
        keys.add("mirror")
    return keys


def asks_for_detr(user_settings: Settings) -> bool:
    return user_settings.get("design") == "detr" or bool(user_settings.get("crop_model"))


def stays_detr(user_settings: Settings, start: DetectorSettings | None) -> bool:
    """Return whether a detector starts from a DETR, and takes more of it than its backbone."""
    is_finetune = user_settings.get("name", "finetune") == "finetune"
    is_from_detr = start is not None and start.design == "detr"
    return is_finetune and is_from_detr and user_settings.get("design", "detr") == "detr"


def _detr_recipe(
    context: RecipeContext, data: BoxData, start: Detection, user_settings: Settings
) -> BoxRecipe:
    """Return a DETR's recipe. Other designs' settings may only repeat what it stores for them."""
    other_keys = shaping_keys(user_settings) - DETR_KEYS
    if data.has_masks:
        other_keys -= DETR_MASK_KEYS
    own_settings = {key: user_settings[key] for key in user_settings.keys() - other_keys}
    defaults = _detr(data, start, user_settings)
    usual = BoxRecipe.resolved(defaults, own_settings, context).flat()
    recipe = BoxRecipe.resolved(defaults, user_settings, context)
    changed_keys = [key for key in sorted(other_keys) if recipe.flat()[key] != usual[key]]
    if changed_keys:
        raise ResnetkitError(
            f"A DETR stays frozen, so '{changed_keys[0]}' does not apply. Leave it out, or add "
            "--set design=pyramid to train Faster R-CNN on its backbone."
        )
    return recipe


def _refuse_unfit_settings(user_settings: Settings, context: RecipeContext, data: BoxData) -> None:
    context.refuse_unfit_for_backbone(user_settings)
    detector_keys = DETECTOR_ONLY_KEYS & user_settings.keys()
    if data.for_localizer and detector_keys:
        raise ResnetkitError(
            f"'{min(detector_keys)}' is a setting of detectors, and the task is localize. "
            "Leave it out."
        )
    if user_settings.get("design") == "per-class":
        raise ResnetkitError(
            "design is pyramid, conv4 or detr. For the per-class RPN, give --task localize."
        )


def _refuse_unfit_cropping(settings: Settings, user_settings: Settings) -> None:
    has_window, has_tile = settings.get("window"), user_settings.get("tile")
    if has_window and has_tile:
        raise ResnetkitError(
            "tile and window are two ways to crop, and this run has a tile. Also set tile=none."
        )
    if user_settings.get("crops", 1) > 1 and not (has_window or has_tile):
        raise ResnetkitError(
            "crops counts the crops of each image, and these are trained on whole. "
            "Also set tile or window."
        )


# The named recipes


def _paper(context: RecipeContext, data: BoxData, user_settings: Settings) -> Settings:
    """Return appendix A's or C's settings, with what those inherit from Faster R-CNN.

    The paper's lengths are for a size of 600, and scale with any other.
    """
    size = user_settings.get("size", 256 if data.for_localizer else 600)
    anchor_sizes = [128, 256, 512]
    has_small_objects = np.quantile(data.scaled_sides(600, 1000), 0.1) < 90
    is_pyramid = user_settings.get("design") == "pyramid"  # whose levels have a size each
    if has_small_objects and not is_pyramid:
        anchor_sizes.insert(0, 64)  # as the paper does for COCO
    settings: Settings = {
        "steps": 80_000,
        "lr": 0.001,
        "schedule": "cuts",
        "cuts": (0.75,),
        "weight_decay": 5e-4,
        "evaluations": 4,
        "size": size,
        "long_side": round(size * 1000 / 600),
        "anchor_sizes": tuple(max(1, round(side * size / 600, 1)) for side in anchor_sizes),
        "anchor_ratios": (0.5, 1, 2),
        "channels": 512,
        "nms": 0.3,
    }
    if data.for_localizer:
        return settings | {
            "batch_size": 256,
            "micro_batch": 32,
            "jitter": 0.35,
            "frozen_stages": 0,
            "regions": 256,
            "region_size": 224,
            "proposals": 200,
        }
    return settings | {
        "design": "conv4",
        "batch_size": 2,
        "regions": 64,
        "region_size": 14,
        "proposals": 300,
    }


def _finetune(context: RecipeContext, data: BoxData, user_settings: Settings) -> Settings:
    """Return the default recipe's settings, fitted to the data and the hardware."""
    hardware = _hardware_defaults(context)
    size = user_settings.get("size") or _fitted_size(data, hardware)
    long_side = user_settings.get("long_side") or _fitted_long_side(data, size)
    settings: Settings = {
        "epochs": max(hardware.fewest_epochs, min(60, round(USUAL_IMAGES / context.images))),
        "batch_size": hardware.batch_size,
        "optimizer": "adamw",
        "lr": NEW_HEAD_LR,
        "backbone_rate": context.backbone_rate(NEW_HEAD_LR),
        "weight_decay": 0.05,
        "schedule": "linear",
        "evaluations": 0,
        "size": size,
        "long_side": long_side,
        "anchor_sizes": _fitted_anchor_sizes(data, size, long_side, user_settings.get("levels", 3)),
        "anchor_ratios": _fitted_anchor_ratios(data),
        "jitter": 0.25,
        "nms": 0.5,
    }
    if data.for_localizer:
        return settings | {
            "warmup": 0.1,
            "channels": hardware.localizer_channels,
            "regions": 16,
            "region_size": hardware.rcnn_crop_side,
            "proposals": 8,
        }

    settings |= {
        "warmup": 0.05,
        "design": "pyramid",
        "channels": hardware.detector_channels,
        "region_size": 7,
        "proposals": min(MAX_BOXES, max(150, 4 * data.most_objects)),
        "box_loss": "quality",
        "lighting": 0.25,
        "averaging": 0.15,
    }
    regions = max(hardware.regions, 2 * data.most_objects)
    if not user_settings.get("tile"):
        settings["jitter"] = 0.5
        settings |= _window_settings(data, size, long_side, hardware, user_settings)
        settings["batch_size"] *= min(2, settings["crops"])
        regions = max(48, regions // settings["crops"])
    return settings | {"regions": min(512, regions)}


def _detr(data: BoxData, start: Detection, user_settings: Settings) -> Settings:
    """Return what `finetune` is for a DETR. The optimizer and the batch are the mask head's."""
    assert start.transformer
    size = user_settings.get("size") or detr_size(data)
    return {
        "design": "detr",
        "steps": 300,
        "batch_size": 32,
        "optimizer": "adamw",
        "lr": 2 * NEW_HEAD_LR,
        "weight_decay": 0.05,
        "schedule": "cosine",
        "warmup": 0.05,
        "evaluations": 0,
        "mirror": "none",
        "size": size,
        "long_side": _fitted_long_side(data, size),
        "region_size": start.region_size,
        "channels": start.channels,
        "proposals": start.transformer.queries,
        "nms": 0.5,
        "max_objects": _max_objects(data),
    }


RECIPES: dict[str, Callable[[RecipeContext, BoxData, Settings], Settings]] = {
    "finetune": _finetune,
    "paper": _paper,
}


# Fitting to the data


def _hardware_defaults(context: RecipeContext) -> HardwareDefaults:
    return ON_GPU if context.accelerated else ON_CPU


def _round_up(side: float) -> int:
    return SIZE_STEP * math.ceil(side / SIZE_STEP)


def _max_objects(data: BoxData) -> int:
    return min(MAX_BOXES, max(100, 2 * data.most_objects))


def _smallest_class_side(data: BoxData) -> float:
    """Return a typical side in the smallest class, as a fraction of the image's short side."""
    fractions = data.scaled_sides(1, math.inf)
    return min(np.median(fractions[data.labels == label]) for label in np.unique(data.labels))


def detr_size(data: BoxData) -> int:
    """Return the short side at which a DETR sees these images."""
    return int(np.clip(_round_up(DETR_OBJECT_SIDE / _smallest_class_side(data)), *DETR_SIZES))


def _fitted_size(data: BoxData, hardware: HardwareDefaults) -> int:
    """Return a short side that gives small objects enough pixels, up to twice the images' own."""
    smallest = _smallest_class_side(data)
    typical_side = float(np.median(data.image_sizes.min(1)))
    for_small_objects = min(hardware.object_side / smallest, 2 * typical_side)
    size = max(for_small_objects, min(typical_side, hardware.usual_size))
    return max(MIN_SIZE, min(hardware.largest_size, _round_up(size)))


def _fitted_long_side(data: BoxData, size: int) -> int:
    """Return a limit that leaves nearly every image at `size`."""
    aspect = np.quantile(data.image_sizes.max(1) / data.image_sizes.min(1), 0.95)
    return min(MAX_LONG_SIDE, math.ceil(size * max(aspect, 5 / 3)))


def _fitted_anchor_sizes(
    data: BoxData, size: int, long_side: int, levels: int
) -> tuple[float, ...]:
    """Return two sizes for each level, which together span nearly all the objects."""
    smallest, largest = np.quantile(data.scaled_sides(size, long_side), [0.02, 0.98]).clip(4, 2048)
    return tuple(np.geomspace(smallest, max(largest, 2 * smallest), 2 * levels).round(1).tolist())


def _fitted_anchor_ratios(data: BoxData) -> tuple[float, ...]:
    """Return a wide, a usual and a tall ratio of height to width, some way apart."""
    ratios = data.object_sizes[:, 1] / data.object_sizes[:, 0]
    wide, usual, tall = np.quantile(ratios, [0.1, 0.5, 0.9]).clip(0.05, 20)
    return tuple(np.round([min(wide, usual / 1.3), usual, max(tall, usual * 1.3)], 2).tolist())


def _window_settings(
    data: BoxData, size: int, long_side: int, hardware: HardwareDefaults, user_settings: Settings
) -> Settings:
    """Return a window with room for nearly every object, and enough crops to cover the images."""
    scales = data.image_scales(size, long_side)
    object_lengths = data.object_sizes.max(1) * scales[data.object_images]
    roomy_side = max(hardware.smallest_window, np.quantile(object_lengths, 0.95))
    is_smaller_than_images = roomy_side < np.median(data.image_sizes.max(1) * scales)
    window = user_settings.get("window", _round_up(roomy_side) if is_smaller_than_images else None)
    if not window:
        return {"crops": 1}
    crops = np.maximum(1, data.image_sizes * scales[:, None] / window).prod(1).mean()
    return {"window": window, "crops": user_settings.get("crops", round(crops))}


def _tile_settings(context: RecipeContext, data: BoxData, user_settings: Settings) -> Settings:
    """Return the settings for training on tiles, or none if the run does not."""
    hardware = _hardware_defaults(context)
    tile = user_settings.get("tile")
    if not tile and not _needs_tiles(data, hardware, user_settings):
        return {}

    # Small objects are shrunk to a comfortable side, or enlarged at most twice to a visible one.
    small_side = _small_side(data.object_sides, data.labels)
    scale = max(min(hardware.object_side / small_side, 1), min(MIN_VISIBLE_SIDE / small_side, 2))
    if tile:
        scaled_tile = tile * scale
    else:  # large enough that few objects are cut
        large_side = np.quantile(data.object_sides, 0.9)
        scaled_tile = max(3 * large_side * scale, hardware.largest_size / 2)
    size = user_settings.get("size") or min(hardware.largest_size, _round_up(scaled_tile))
    tile = tile or max(MIN_TILE, round(size / scale))

    crops_to_cover = np.mean(data.image_sizes.prod(1)) / tile**2
    crops = max(1, round(min(crops_to_cover, hardware.most_tiles / context.images)))
    size = max(MIN_SIZE, size)
    return {"tile": tile, "size": size, "long_side": size, "crops": crops}


def _needs_tiles(data: BoxData, hardware: HardwareDefaults, user_settings: Settings) -> bool:
    """Return whether the choice is ours, and small objects would shrink out of sight otherwise."""
    if "tile" in user_settings or user_settings["name"] == "paper" or data.for_localizer:
        return False
    largest_size = max(user_settings.get("size", 0), hardware.largest_size)
    scaled_sides = data.scaled_sides(largest_size, MAX_LONG_SIDE)
    shrinks = np.median(scaled_sides / data.object_sides) <= 1 / MIN_SHRINKING
    return bool(shrinks) and _small_side(scaled_sides, data.labels) < MIN_VISIBLE_SIDE


def _small_side(object_sides: np.ndarray, labels: np.ndarray) -> float:
    """Return the side of the data's small objects. A rare class does not decide it."""
    common_labels = np.flatnonzero(np.bincount(labels) >= RARE_CLASS * len(labels))
    class_medians = [np.median(object_sides[labels == label]) for label in common_labels]
    return float(min([np.quantile(object_sides, 0.25), *class_medians]))


# Fitting to the starting weights


def _inherited_settings(
    start: DetectorSettings, context: RecipeContext, defaults: Settings, user_settings: Settings
) -> Settings:
    """Return the settings under which every layer of `start` keeps its shape and its meaning.

    There are none unless its anchors suit the data, or it has options that the recipe lacks.
    """
    design = user_settings.get("design", defaults["design"])
    if design != "pyramid" or start.design != "pyramid":
        return {}
    is_finetune = user_settings["name"] == "finetune"
    suits_data = is_finetune and _are_alike(start.anchor_sizes, defaults["anchor_sizes"])
    if not (suits_data or start.pyramid_options):
        return {}

    keys = {"channels", "region_size", "context", *PYRAMID_OPTIONS}
    if user_settings.get("levels", start.levels) == start.levels:
        keys |= {"anchor_sizes", "anchor_ratios"}
    settings = start.model_dump(include=keys)
    if is_finetune:
        settings["lr"] = TRAINED_HEAD_LR
        settings["backbone_rate"] = context.backbone_rate(TRAINED_HEAD_LR)
        if start.conventions == "torchvision":
            settings["box_loss"] = "sampled"  # which its heads were trained by
    return settings


def _are_alike(anchor_sizes: Sequence[float], others: Sequence[float]) -> bool:
    ratios = (min(anchor_sizes) / min(others), max(anchor_sizes) / max(others))
    return all(1 / ALIKE_ANCHORS < ratio < ALIKE_ANCHORS for ratio in ratios)
