"""The recipes for boxes, with the image size and the anchors fitted to the data."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from resnetkit.config.card import MIN_TILE, PYRAMID_OPTIONS, DetectorSettings
from resnetkit.config.recipes import RELATIVE_LR, RecipeContext, Settings
from resnetkit.core.errors import ResnetkitError
from resnetkit.data.dataset import Split
from resnetkit.tasks.detection.settings import BoxRecipe

# Images are scaled so that the typical object of the smallest class has this side in pixels, up to a largest size.
SMALLEST_OBJECT, LARGEST_SIZE = (
    {False: 30, True: 32},
    {False: 640, True: 1024},
)  # by whether there is a GPU
HEAD_LR, TRAINED_HEAD_LR = (
    1e-3,
    2e-4,
)  # for heads that start from random weights, and for inherited ones
ALIKE_ANCHORS = (
    2  # a trained detector keeps its anchors if those that fit the data are within this factor
)
LONGEST_SIDE = 2048
USUAL_IMAGES = 2900  # that a run on little data sees
# Training takes crops if even the largest size shrinks the images by this factor, and small objects to under this side.
LEAST_SHRINKING, LEAST_SEEN = 1.5, 12
LEAST_WINDOW = {
    False: 256,
    True: 512,
}  # the side of a training crop in scaled pixels, by whether there is a GPU
RARE = 0.05  # the share of the objects under which a class is rare
DETECTOR_KEYS = {
    "design",
    "context",
    "rpn_scores",
    "nms",
    "max_objects",
    "tile",
    "window",
    "box_loss",
    *PYRAMID_OPTIONS,
}


@dataclass(frozen=True)
class Shapes:
    """The training images and their objects."""

    localizes: bool  # whether the network to train is a localizer, and not a detector
    images: np.ndarray  # (images, 2): width and height
    owners: np.ndarray  # (objects,): rows of `images`
    sides: np.ndarray  # (objects, 2): width and height
    labels: np.ndarray  # (objects,)
    centres: np.ndarray  # (objects, 2)

    @classmethod
    def of(cls, split: Split, localizes: bool) -> Self:
        objects = [split.objects[name] for name in split.names]
        boxes = np.concatenate([own.boxes[own.counted] for own in objects]).astype(float)
        return cls(
            localizes,
            images=np.array([own.size for own in objects]),
            owners=np.repeat(np.arange(len(objects)), [own.counted.sum() for own in objects]),
            sides=(boxes[:, 2:] - boxes[:, :2]).clip(0.01),
            labels=np.concatenate([own.labels[own.counted] for own in objects]),
            centres=(boxes[:, :2] + boxes[:, 2:]) / 2,
        )

    def in_tiles(self, tile: int) -> Self:
        """As if each square of a grid over the images were an image of its own, if it has an object."""
        cells, owners = np.unique(
            np.c_[self.owners, self.centres // tile], axis=0, return_inverse=True
        )
        return replace(
            self,
            images=np.full((len(cells), 2), tile),
            owners=owners,
            sides=self.sides.clip(max=tile),
        )

    def scales(self, size: float, long_side: float) -> np.ndarray:
        """The factor by which each image is scaled."""
        return np.minimum(size / self.images.min(1), long_side / self.images.max(1))

    def roots(self, size: float, long_side: float) -> np.ndarray:
        """The square root of each object's area, once its image is scaled."""
        return np.sqrt(self.sides.prod(1)) * self.scales(size, long_side)[self.owners]


def _paper(context: RecipeContext, shapes: Shapes, given: Settings) -> Settings:
    """Appendices A and C, with what they inherit from Faster R-CNN. Lengths scale with the image size."""
    size = given.get("size", 256 if shapes.localizes else 600)
    long_side = round(size * 1000 / 600)
    settings: Settings = {
        **{
            "steps": 80_000,
            "lr": 0.001,
            "schedule": "cuts",
            "cuts": (0.75,),
            "weight_decay": 5e-4,
            "evaluations": 4,
        },
        **{
            "size": size,
            "long_side": long_side,
            "anchor_ratios": (0.5, 1, 2),
            "channels": 512,
            "nms": 0.3,
        },
    }
    small = (
        np.quantile(shapes.roots(600, 1000), 0.1) < 90
    )  # as in COCO, for which the fourth size was added
    sides = (64, 128, 256, 512) if small else (128, 256, 512)
    settings["anchor_sizes"] = tuple(max(1, round(side * size / 600, 1)) for side in sides)
    if shapes.localizes:
        return settings | {
            **{"batch_size": 256, "micro_batch": 32, "jitter": 0.35, "frozen_stages": 0},
            **{"regions": 256, "region_size": 224, "proposals": 200},
        }
    return settings | {
        "design": "conv4",
        "batch_size": 2,
        "regions": 64,
        "region_size": 14,
        "proposals": 300,
    }


def _finetune(context: RecipeContext, shapes: Shapes, given: Settings) -> Settings:
    gpu = context.accelerated
    size = given.get("size") or _fitted_size(shapes, gpu)
    aspect = np.quantile(shapes.images.max(1) / shapes.images.min(1), 0.95)
    long_side = given.get("long_side") or min(LONGEST_SIDE, math.ceil(size * max(aspect, 5 / 3)))
    low, high = np.quantile(shapes.roots(size, long_side), [0.02, 0.98]).clip(4, 2048)
    narrow, usual, tall = np.quantile(
        shapes.sides[:, 1] / shapes.sides[:, 0], [0.1, 0.5, 0.9]
    ).clip(0.05, 20)
    most = int(np.bincount(shapes.owners).max())
    settings: Settings = {
        "epochs": max(12 if gpu else 4, min(60, round(USUAL_IMAGES / context.images))),
        "batch_size": 8 if gpu else 4,
        **{
            "optimizer": "adamw",
            "lr": HEAD_LR,
            "weight_decay": 0.05,
            "schedule": "linear",
            "warmup": 0.1,
        },
        "backbone_rate": _backbone_rate(context, HEAD_LR),
        **{"size": size, "long_side": long_side, "jitter": 0.25, "evaluations": 0},
        "anchor_sizes": tuple(
            np.geomspace(low, max(high, 2 * low), 2 * given.get("levels", 3)).round(1).tolist()
        ),
        "anchor_ratios": tuple(
            np.round([min(narrow, usual / 1.3), usual, max(tall, usual * 1.3)], 2).tolist()
        ),
        **{"channels": 256 if gpu else 96, "nms": 0.5},
    }
    if shapes.localizes:
        return settings | {"regions": 16, "region_size": 224 if gpu else 96, "proposals": 8}
    settings |= {"design": "pyramid", "region_size": 7, "proposals": min(5000, max(150, 4 * most))}
    settings |= {
        "box_loss": "quality",
        "lighting": 0.25,
        "warmup": 0.05,
        "channels": 256 if gpu else 128,
    }
    regions = max(256 if gpu else 128, 2 * most)
    if not given.get("tile"):
        settings |= {"jitter": 0.5} | _windows(shapes, size, long_side, gpu, given)
        settings["batch_size"] *= min(2, settings["crops"])
        regions = max(48, regions // settings["crops"])
    return settings | {"regions": min(512, regions)}


def _windows(shapes: Shapes, size: int, long_side: int, gpu: bool, given: Settings) -> Settings:
    """Crops with room for nearly every object, and as many of them in an epoch as would cover the images."""
    scales = shapes.scales(size, long_side)
    roomy = max(LEAST_WINDOW[gpu], np.quantile(shapes.sides.max(1) * scales[shapes.owners], 0.95))
    # Images that a crop would hold whole gain nothing by it.
    fitted = (
        32 * math.ceil(roomy / 32) if roomy < np.median(shapes.images.max(1) * scales) else None
    )
    if not (window := given.get("window", fitted)):
        return {"crops": 1}
    crops = np.maximum(1, shapes.images * scales[:, None] / window).prod(1).mean()
    return {"window": window, "crops": given.get("crops", round(crops))}


def _backbone_rate(context: RecipeContext, lr: float) -> float:
    """Adam's step size ignores the size of the weights, which differs tenfold between published models."""
    return float(f"{min(1, RELATIVE_LR * context.filter_scale / lr):.2g}") or 1


def _inherited(start: DetectorSettings, context: RecipeContext, given: Settings) -> Settings:
    """The settings under which every layer of `start` keeps its shape and its meaning."""
    keys = {"channels", "region_size", "context", *PYRAMID_OPTIONS}
    if given.get("levels", start.levels) == start.levels:
        keys |= {"anchor_sizes", "anchor_ratios"}
    rates: Settings = {
        "lr": TRAINED_HEAD_LR,
        "backbone_rate": _backbone_rate(context, TRAINED_HEAD_LR),
    }
    if (
        start.conventions == "torchvision"
    ):  # its heads go on with the loss that they were trained by
        rates["box_loss"] = "sampled"
    return start.model_dump(include=keys) | (rates if given["name"] == "finetune" else {})


def _alike(anchor_sizes: Sequence[float], others: Sequence[float]) -> bool:
    return all(
        abs(math.log(end(anchor_sizes) / end(others))) < math.log(ALIKE_ANCHORS)
        for end in (min, max)
    )


def _fitted_size(shapes: Shapes, gpu: bool) -> int:
    """Small objects get more pixels, but an image is enlarged at most twice."""
    shares, typical = shapes.roots(1, math.inf), float(np.median(shapes.images.min(1)))
    smallest = min(np.median(shares[shapes.labels == label]) for label in np.unique(shapes.labels))
    wanted = max(
        min(SMALLEST_OBJECT[gpu] / smallest, 2 * typical), min(typical, 512 if gpu else 256)
    )
    return max(64, min(LARGEST_SIZE[gpu], 32 * math.ceil(wanted / 32)))


RECIPES: dict[str, Callable[[RecipeContext, Shapes, Settings], Settings]] = {
    "finetune": _finetune,
    "paper": _paper,
}


def _tiling(context: RecipeContext, shapes: Shapes, given: Settings) -> Settings:
    """The settings for training on crops; none if the images are trained on whole."""
    gpu, roots = context.accelerated, np.sqrt(shapes.sides.prod(1))
    largest = max(given.get("size", 0), LARGEST_SIZE[gpu])
    if not (tile := given.get("tile")):
        if "tile" in given or given["name"] == "paper" or shapes.localizes:
            return {}
        shrunk = shapes.roots(largest, LONGEST_SIDE)
        if (
            _small(shrunk, shapes.labels) >= LEAST_SEEN
            or np.median(shrunk / roots) > 1 / LEAST_SHRINKING
        ):
            return {}
    small = _small(roots, shapes.labels)
    scale = max(min(SMALLEST_OBJECT[gpu] / small, 1), min(LEAST_SEEN / small, 2))
    roomy = max(
        3 * np.quantile(roots, 0.9) * scale, LARGEST_SIZE[gpu] / 2
    )  # so that few objects are cut
    size = given.get("size") or min(
        LARGEST_SIZE[gpu], 32 * math.ceil((tile * scale if tile else roomy) / 32)
    )
    tile = tile or max(MIN_TILE, round(size / scale))
    # An epoch covers each image about once, unless the fewest epochs would then exceed the usual length of a run.
    crops = min(
        np.mean(shapes.images.prod(1)) / tile**2,
        (10 if gpu else 1) * USUAL_IMAGES / 4 / context.images,
    )
    return {
        "size": max(64, size),
        "tile": tile,
        "crops": max(1, round(crops)),
        "long_side": max(64, size),
    }


def _small(roots: np.ndarray, labels: np.ndarray) -> float:
    """The side of the data's small objects. A rare class does not decide it."""
    common = np.flatnonzero(np.bincount(labels) >= RARE * len(labels))
    return float(
        min([np.quantile(roots, 0.25), *(np.median(roots[labels == label]) for label in common)])
    )


def resolve(
    given: Settings, context: RecipeContext, shapes: Shapes, start: DetectorSettings | None = None
) -> BoxRecipe:
    """The defaults of the recipe that `given` names, overridden by the rest of `given`.

    `start` describes the detector that the run starts from. If it has options that the recipe lacks, they are kept.
    """
    name, pretrained = given["name"], bool(context.filter_scale)
    if context.architecture.stem == "whitening":
        raise ResnetkitError(
            f"{context.architecture.name} cannot be a backbone. Give a ResNet or a VGG."
        )
    if given.get("optimizer") == "muon":
        raise ResnetkitError("Networks for boxes train with optimizer=sgd or optimizer=adamw.")
    if shapes.localizes and (foreign := DETECTOR_KEYS & given.keys()):
        raise ResnetkitError(
            f"'{min(foreign)}' is a setting of detectors, and the task is localize. Leave it out."
        )
    if given.get("design") == "per-class":
        raise ResnetkitError(
            "design is pyramid or conv4. For the per-class RPN, give --task localize."
        )
    given = _tiling(context, shapes, given) | given
    if given.get("tile"):
        shapes, context = (
            shapes.in_tiles(given["tile"]),
            replace(context, images=context.images * given["crops"]),
        )
    defaults: Settings = {
        **{"design": "per-class", "frozen_norms": pretrained, "frozen_stages": int(pretrained)},
        "max_objects": min(5000, max(100, 2 * int(np.bincount(shapes.owners).max()))),
        **RECIPES[name](context, shapes, given),
    }
    if name == "paper" and given.get("design") == "pyramid":
        defaults["anchor_sizes"] = defaults["anchor_sizes"][-3:]
    if start and (defaults | given)["design"] == start.design == "pyramid":
        suits = name == "finetune" and _alike(start.anchor_sizes, defaults["anchor_sizes"])
        defaults |= _inherited(start, context, given) if suits or start.pyramid_options else {}
    if context.architecture.unit == "vgg" and (defaults | given)["design"] == "conv4":
        defaults["region_size"] = 14  # VGG's last pooling halves it to the 7 that fc6 takes
    elif start and start.design == "pyramid" and name == "finetune":
        defaults["channels"] = start.channels
    defaults["rpn_scores"] = (defaults | given).get("box_loss") == "quality"
    window = (defaults | given).get("window")
    if window and given.get("tile"):
        raise ResnetkitError(
            "tile and window are two ways to crop, and this run has a tile. Also set tile=none."
        )
    if window:
        context = replace(context, images=context.images * (defaults | given).get("crops", 1))
        # A batch of crops has enough images for BatchNorm. A trained detector's heads rely on the statistics it has.
        defaults["frozen_norms"] &= start is not None
    elif given.get("crops", 1) > 1 and not given.get("tile"):
        raise ResnetkitError(
            "crops counts the crops of each image, and these are trained on whole. Also set tile or window."
        )
    recipe, stages = (
        BoxRecipe.resolved(defaults, given, context),
        len(context.architecture.blocks),
    )
    if recipe.detector.design == "pyramid" and recipe.detector.pyramid_stages > stages:
        raise ResnetkitError(
            f"{context.architecture.name} has {stages} stages, so its pyramid takes levels={stages}."
        )
    return recipe
