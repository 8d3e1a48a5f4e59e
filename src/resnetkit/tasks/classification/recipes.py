"""The named recipes for classifiers: the defaults of each, and the network that it trains."""

from collections.abc import Callable

from resnetkit.config.architectures import CLIP_NAMES, Architecture
from resnetkit.config.recipes import RELATIVE_LR, RecipeContext, Settings
from resnetkit.tasks.classification.settings import ClassifierRecipe

FAST_BATCH = 250
TINY_SIDE = 64
CLIP_RELATIVE_LR = 0.001  # its BatchNorms divide by small variances, and at the usual rate tuning undoes its features
TUNING_KEYS = {"epochs", "steps", "minutes", "lr", "batch_size", "frozen_stages", "teacher"}
IMAGENET_SCALE = 500_000  # images


def _paper(context: RecipeContext, given: Settings) -> Settings:
    architecture = context.architecture
    if architecture.small_images:  # section 4.2
        return {
            **{
                "steps": 64_000,
                "batch_size": 128,
                "lr": 0.1,
                "schedule": "cuts",
                "augment": "shift",
            },
            "size": context.fixed_size or 32,
            "warmup_until_error": 0.8 if architecture.depth >= 110 else None,
        }
    return {  # section 3.4, whose 600,000 steps are 120 epochs of ImageNet
        **{
            "epochs": 120,
            "batch_size": 256,
            "lr": 0.1,
            "schedule": "plateau",
            "evaluations": 60,
            "norm_batches": 100,
        },
        **{"size": 224, "resize": "crop", "augment": "scale-jitter", "colour_noise": 0.1},
        "micro_batch": None
        if context.device_memory > 40e9
        else 32,  # each of the authors' GPUs held 32
        **_without_norms(architecture),
    }


def _without_norms(architecture: Architecture) -> Settings:
    """VGG has no BatchNorm, and diverges at a ResNet's learning rate. These settings are its own paper's."""
    return (
        {"lr": 0.01, "weight_decay": 5e-4, "norm_batches": 0} if architecture.unit == "vgg" else {}
    )


def _modern(context: RecipeContext, given: Settings) -> Settings:
    """torchvision's second ImageNet recipe with stochastic depth. Less data takes smaller batches and more decay."""
    settings: Settings = {
        **{"epochs": 300, "batch_size": 128, "lr": 0.1, "weight_decay": 5e-4, "decay_norms": False},
        **{
            "schedule": "cosine",
            "warmup": 0.02,
            "averaging": 0.04,
            "zero_last_norm": True,
            "stochastic_depth": 0.05,
        },
        **{
            "label_smoothing": 0.1,
            "mixup": 0.2,
            "cutmix": 1,
            "trivial_augment": True,
            "erasing": 0.1,
        },
    }
    if given.get("teacher"):  # arXiv 2106.05237: mixup in even shares, and no other regulariser
        settings |= {
            "mixup": 1,
            "cutmix": 0,
            "trivial_augment": False,
            "erasing": 0,
            "stochastic_depth": 0,
        }
    if context.architecture.small_images:
        return settings | {"size": context.fixed_size or 32, "augment": "shift"}
    settings |= {
        "size": 176,
        "test_size": 224,
        "resize": "crop",
        "augment": "crop",
        "min_area": 0.35,
        "batch_size": 32,
    }
    if context.images >= IMAGENET_SCALE:
        settings |= {
            "epochs": 600,
            "batch_size": 1024,
            "lr": 0.5,
            "weight_decay": 2e-5,
            "warmup": 5 / 600,
        }
        settings |= {"min_area": 0.08, "micro_batch": 128 if context.device_memory > 15e9 else 32}
    return settings | _without_norms(context.architecture)


def _fast(context: RecipeContext, given: Settings) -> Settings:
    return {
        **{
            "epochs": max(5, 30_000 // context.images),
            "batch_size": FAST_BATCH,
            "evaluations": 0,
        },
        **{
            "optimizer": "muon",
            "lr": 0.12,
            "momentum": 0.6,
            "weight_decay": 2e-6,
            "schedule": "linear",
        },
        **{
            "augment": "shift",
            "shift": 2,
            "padding": "reflect",
            "mirror": "alternate",
            "label_smoothing": 0.2,
        },
        "size": context.fixed_size or 32,
        "mirror_test": context.mirrorable,
    }


def _finetune(context: RecipeContext, given: Settings) -> Settings:
    clip = context.architecture.name in CLIP_NAMES
    epochs = max(6 if context.accelerated else 2, min(20, 1600 // context.images))
    settings: Settings = {
        **{
            "batch_size": 16,
            "optimizer": "adamw",
            "weight_decay": 0.01,
            "schedule": "linear",
            "warmup": 0.2,
        },
        **{
            "label_smoothing": 0.1,
            "balance": 0.5,
            "frozen_norms": True,
            "augment": "crop",
            "evaluations": 0,
        },
        # Adam's step size ignores the size of the weights, which differs tenfold between published models.
        "lr": float(f"{(CLIP_RELATIVE_LR if clip else RELATIVE_LR) * context.filter_scale:.2g}")
        or 1e-4,
        "intermediate_head": True,
        "head_whitening": 3,
        # Cross-validating the tuning too takes a tuning for each fold, so that is done only if tuning is asked for.
        "heads_only": bool(given.get("folds")) and TUNING_KEYS.isdisjoint(given),
        "epochs": epochs / 2
        if clip and not context.accelerated
        else epochs,  # one of CLIP's takes twice as long
    }
    if context.architecture.small_images:
        return settings | {
            "size": context.fixed_size,
            "augment": "shift",
            "shift": 2,
            "epochs": 10,
        }
    if (
        context.side and context.side <= TINY_SIDE
    ):  # at a fifth of the pixels, every stage is affordable
        return settings | {"size": 96, "min_area": 0.9}
    return settings | {
        "size": 224
        if clip
        else 192,  # CLIP's mean features shift with the size, so it trains at the size of testing
        "test_size": 224,
        "head_size": 224,
        "frozen_stages": 0 if context.accelerated else 3,
    }


RECIPES: dict[str, Callable[[RecipeContext, Settings], Settings]] = {
    "paper": _paper,
    "finetune": _finetune,
    "fast": _fast,
    "modern": _modern,
}


def default_network(name: str, given: Settings, images: int, small_images: bool) -> str:
    """The network for a recipe that starts from random weights."""
    if name != "fast":
        return "cifar-resnet20" if small_images else "resnet18"
    seen = (
        given.get("steps", 0) * given.get("batch_size", FAST_BATCH)
        + (given.get("epochs") or 0) * images
    )
    return (
        "fast-64-256-256" if seen >= 500_000 else "fast-64-128-256"
    )  # the narrow one levels off by then


def resolve(given: Settings, context: RecipeContext) -> ClassifierRecipe:
    """The defaults of the recipe that `given` names, overridden by the rest of `given`."""
    defaults = RECIPES[given["name"]](context, given)
    if "size" in given:
        defaults |= {"test_size": None, "head_size": None}
    return ClassifierRecipe.resolved(defaults, given, context)
