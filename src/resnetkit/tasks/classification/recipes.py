"""A classifier's recipe: the sections that it adds, and the defaults of each named recipe.

docs/recipes.md explains each field. This imports no torch.
"""

import math
from collections.abc import Callable
from typing import Annotated, Literal

from pydantic import Field

from resnetkit.config.architectures import CLIP_NAMES, Architecture
from resnetkit.config.card import Frozen, Positive, Resize
from resnetkit.config.recipes import (
    RELATIVE_LR,
    Count,
    ExecutionSettings,
    Fraction,
    FractionBelowOne,
    Recalls,
    Recipe,
    RecipeContext,
    Settings,
    Size,
)

# The stages of a run, as metrics.jsonl and the result name them. Only `finetune` has the first.
HEAD_PHASE = "head"
NETWORK_PHASE = "network"

Alpha = Annotated[float, Field(ge=0, le=100)]  # of a Beta distribution


class InputSettings(Frozen):
    test_size: Size | None = None
    resize: Resize = "squash"
    start_size: Size | None = None
    start_share: FractionBelowOne = 0.5
    mirror_test: bool = False


class AugmentationSettings(Frozen):
    kind: Literal["shift", "scale-jitter", "crop"] = Field("crop", alias="augment")
    shift: Annotated[int, Field(ge=0, le=15)] = 4
    padding: Literal["zeros", "reflect"] = "zeros"
    min_area: Annotated[float, Field(gt=0, le=1)] = 0.6
    colour_noise: FractionBelowOne = 0
    trivial_augment: bool = False
    erasing: Fraction = 0
    mixup: Alpha = 0
    cutmix: Alpha = 0


class LossSettings(Frozen):
    label_smoothing: FractionBelowOne = 0
    balance: Fraction = 0
    teacher: str | None = None
    unlabelled: str | None = None  # a folder of photos for the teacher to label
    teacher_share: Fraction = 1
    teacher_temperature: Annotated[float, Field(ge=0.1, le=100)] = 2


class NetworkSettings(Frozen):
    norm_batches: Annotated[int, Field(ge=0)] = 0
    zero_last_norm: bool = False
    stochastic_depth: FractionBelowOne = 0
    averaging: FractionBelowOne = 0


class HeadSettings(Frozen):
    """For the first stage of `finetune`."""

    size: Size | None = Field(None, alias="head_size")
    decay: Positive = Field(0.2, alias="head_decay")
    whitening: Annotated[float, Field(ge=0.1, le=1e6)] | None = Field(None, alias="head_whitening")
    images: Count = Field(50_000, alias="head_images")
    intermediate: bool = Field(False, alias="intermediate_head")
    projection: bool = Field(True, alias="head_projection")
    only: bool = Field(False, alias="heads_only")
    error_to_tune: Fraction = 0  # with a smaller error than this, the network stays frozen


class ClassifierExecution(ExecutionSettings):
    compile: bool | None = None
    recompute: bool | None = None


class ClassifierRecipe(Recipe):
    recall: Recalls | None = None
    input: InputSettings
    augmentation: AugmentationSettings
    loss: LossSettings
    network: NetworkSettings
    head: HeadSettings
    execution: ClassifierExecution

    @property
    def test_size(self) -> int:
        """The side at which the trained model takes images."""
        return self.input.test_size or self.data.size

    @property
    def head_size(self) -> int:
        """The side at which the frozen network takes images."""
        return self.head.size or self.data.size

    def refits_intermediate_head(self, stages: int) -> bool:
        """Return whether tuning a network of so many stages changes that head's features."""
        if not self.head.intermediate:
            return False
        tunes_earlier_stages = self.freezing.stages < stages - 1
        changes_norms = self.network.norm_batches > 0
        return tunes_earlier_stages or changes_norms or self.head_size != self.test_size


# The named recipes

CIFAR_SIDE = 32
TINY_SIDE = 64  # images up to this size are fine-tuned at less than the usual size
IMAGENET_SCALE = 500_000  # images
FAST_BATCH = 250
NARROW_FAST_NETWORK_IMAGES = 500_000  # seen in a run. The narrow network levels off by then.
# CLIP's BatchNorms divide by small variances, and at the usual rate tuning undoes its features.
CLIP_RELATIVE_LR = 0.001
# The errors from which tuning on 1,000 images pays. CLIP's general features gain much less by it.
ERROR_TO_TUNE = 0.08
CLIP_ERROR_TO_TUNE = 0.25
# From this many images a class, the features behind CLIP's embeddings give the better last layer.
IMAGES_TO_OUTGROW_PROJECTION = 50
STUDENT_IMAGES_SEEN = 20_000  # over all the epochs of a tuning on unlabelled photos
# To give one of these is to say whether to tune: all but the first two have no other use.
TUNING_KEYS = {"heads_only", "error_to_tune"}
TUNING_KEYS |= {"batch_size", "test_size", "start_size", "label_smoothing", "teacher"}
TUNING_KEYS |= ClassifierRecipe.keys_of(
    "optimizer", "schedule", "freezing", "augmentation", "network"
)


def _paper(context: RecipeContext, user_settings: Settings) -> Settings:
    """Return the settings of the paper's section 4.2 for small images, or else of section 3.4."""
    architecture = context.architecture
    if architecture.small_images:
        return {
            "steps": 64_000,
            "batch_size": 128,
            "lr": 0.1,
            "schedule": "cuts",
            "augment": "shift",
            "size": context.fixed_size or CIFAR_SIDE,
            "warmup_until_error": 0.8 if architecture.depth >= 110 else None,
        }
    settings: Settings = {
        "epochs": 120,  # the paper's 600,000 steps on ImageNet
        "batch_size": 256,
        "micro_batch": None if context.device_memory > 40e9 else 32,  # the authors' GPUs held 32
        "lr": 0.1,
        "schedule": "plateau",
        "evaluations": 60,
        "norm_batches": 100,
        "size": 224,
        "resize": "crop",
        "augment": "scale-jitter",
        "colour_noise": 0.1,
    }
    return settings | _vgg_overrides(architecture)


def _modern(context: RecipeContext, user_settings: Settings) -> Settings:
    """Return torchvision's second ImageNet recipe, with stochastic depth.

    Less data than ImageNet's takes smaller batches and more weight decay.
    """
    settings: Settings = {
        "epochs": 300,
        "batch_size": 128,
        "lr": 0.1,
        "weight_decay": 5e-4,
        "decay_norms": False,
        "schedule": "cosine",
        "warmup": 0.02,
        "averaging": 0.04,
        "zero_last_norm": True,
        "stochastic_depth": 0.05,
        "label_smoothing": 0.1,
        "mixup": 0.2,
        "cutmix": 1,
        "trivial_augment": True,
        "erasing": 0.1,
    }
    if user_settings.get("teacher"):  # arXiv 2106.05237: uniform mixup, and no other regulariser
        settings.update(mixup=1, cutmix=0, trivial_augment=False, erasing=0, stochastic_depth=0)
    if context.architecture.small_images:
        settings.update(size=context.fixed_size or CIFAR_SIDE, augment="shift")
        return settings
    settings.update(size=176, test_size=224, resize="crop", augment="crop")
    if context.images < IMAGENET_SCALE:
        settings.update(batch_size=32, min_area=0.35)
    else:
        settings.update(epochs=600, warmup=5 / 600, lr=0.5, weight_decay=2e-5, min_area=0.08)
        settings.update(batch_size=1024, micro_batch=128 if context.device_memory > 15e9 else 32)
    return settings | _vgg_overrides(context.architecture)


def _vgg_overrides(architecture: Architecture) -> Settings:
    """Return the VGG paper's settings for VGG, which has no BatchNorm and diverges at ours."""
    if architecture.unit != "vgg":
        return {}
    return {"lr": 0.01, "weight_decay": 5e-4, "norm_batches": 0}


def _fast(context: RecipeContext, user_settings: Settings) -> Settings:
    """Return the settings for a few epochs on small images."""
    return {
        "epochs": max(5, 30_000 // context.images),
        "batch_size": FAST_BATCH,
        "evaluations": 0,
        "optimizer": "muon",
        "lr": 0.12,
        "momentum": 0.6,
        "weight_decay": 2e-6,
        "schedule": "linear",
        "augment": "shift",
        "shift": 2,
        "padding": "reflect",
        "mirror": "alternate",
        "label_smoothing": 0.2,
        "size": context.fixed_size or CIFAR_SIDE,
        "mirror_test": context.mirrorable,
    }


def _finetune(context: RecipeContext, user_settings: Settings) -> Settings:
    """Return the settings for going on from pretrained weights."""
    is_clip = context.architecture.name in CLIP_NAMES
    fewest_epochs = 6 if context.accelerated else 2
    epochs: float = max(fewest_epochs, min(20, 1600 // context.images))
    if is_clip and not context.accelerated:  # one of its epochs takes twice as long
        epochs /= 2
    # Adam's steps ignore the size of the weights, which differs tenfold between published models.
    lr = (CLIP_RELATIVE_LR if is_clip else RELATIVE_LR) * context.filter_scale
    settings: Settings = {
        "epochs": epochs,
        "batch_size": 16,
        "optimizer": "adamw",
        "lr": float(f"{lr:.2g}") or 1e-4,
        "weight_decay": 0.01,
        "schedule": "linear",
        "warmup": 0.2,
        "label_smoothing": 0.1,
        "balance": 0.5,
        "frozen_norms": True,
        "augment": "crop",
        "evaluations": 0,
        "intermediate_head": True,
        "head_whitening": 3,
        "head_projection": context.images < IMAGES_TO_OUTGROW_PROJECTION * context.classes,
    }
    if context.architecture.small_images:
        settings.update(size=context.fixed_size, augment="shift", shift=2, epochs=10)
    elif context.side and context.side <= TINY_SIDE:
        settings.update(size=96, min_area=0.9)  # a fifth of the pixels, so nothing is frozen
    else:
        # CLIP's mean features shift with the size, so it trains at the size of testing.
        settings.update(size=224 if is_clip else 192, test_size=224, head_size=224)
        settings.update(frozen_stages=0 if context.accelerated else 3)
    if user_settings.get("unlabelled"):
        # The teacher's labels are soft already. Scoring each crop too would take most of the time.
        settings.update(label_smoothing=0, teacher_share=0)
        if settings.get("frozen_stages") and not (is_clip or user_settings.get("minutes")):
            # A small network comes close to its teacher only once most of its stages are tuned.
            epochs = round(max(1, min(20, STUDENT_IMAGES_SEEN / context.images)), 1)
            settings.update(epochs=epochs, frozen_stages=1, size=224, test_size=256, head_size=256)

    if TUNING_KEYS.isdisjoint(user_settings):
        if user_settings.get("folds"):  # each fold would take a tuning
            settings["heads_only"] = True
        elif settings.get("frozen_stages"):  # tuning every stage is always worth it
            settings["error_to_tune"] = _error_to_tune(context.images, is_clip)
    return settings


def _error_to_tune(images: int, is_clip: bool) -> float:
    """Return the frozen network's error from which a short tuning of its last stage pays.

    Tuning mends a small part of the errors. That part grows with the number of training images,
    and is taken to do so as their square root.
    """
    error = (CLIP_ERROR_TO_TUNE if is_clip else ERROR_TO_TUNE) * math.sqrt(1000 / images)
    return min(1, round(error, 3))


RECIPES: dict[str, Callable[[RecipeContext, Settings], Settings]] = {
    "paper": _paper,
    "finetune": _finetune,
    "fast": _fast,
    "modern": _modern,
}


def resolve(user_settings: Settings, context: RecipeContext) -> ClassifierRecipe:
    """Return the defaults of the recipe that `user_settings` names, overridden by the rest."""
    defaults = RECIPES[user_settings["name"]](context, user_settings)
    if "size" in user_settings:
        defaults |= {"test_size": None, "head_size": None}
    return ClassifierRecipe.resolved(defaults, user_settings, context)


def default_network(name: str, user_settings: Settings, images: int, small_images: bool) -> str:
    """Return the network for the recipe `name`, which starts from random weights."""
    if name != "fast":
        return "cifar-resnet20" if small_images else "resnet18"
    images_seen = user_settings.get("steps", 0) * user_settings.get("batch_size", FAST_BATCH)
    images_seen += (user_settings.get("epochs") or 0) * images
    return "fast-64-128-256" if images_seen < NARROW_FAST_NETWORK_IMAGES else "fast-64-256-256"
