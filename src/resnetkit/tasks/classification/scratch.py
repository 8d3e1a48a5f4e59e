"""Training from random weights: the recipes `paper`, `fast` and `modern`."""

import math

import numpy as np
import torch

from resnetkit.config import architectures
from resnetkit.config.card import Preprocessing
from resnetkit.config.own_functions import Function
from resnetkit.core.errors import ResnetkitError
from resnetkit.core.short_paths import ShortPaths
from resnetkit.data.transforms.normalize import Normalize
from resnetkit.models.network import Network
from resnetkit.models.own_network import OwnNetwork
from resnetkit.models.stems import WhiteningStem
from resnetkit.runtime import seeded
from resnetkit.tasks.classification.context import ClassifierContext, TrainedStages
from resnetkit.tasks.classification.network_phase import at_size, train_network, training_images
from resnetkit.tasks.classification.recipes import NETWORK_PHASE, ClassifierRecipe
from resnetkit.weights.file import Model

STEM_SAMPLE = 2000  # the most images that a whitening stem is fitted to


def train_from_scratch(context: ClassifierContext) -> TrainedStages:
    """Train the recipe's network, which is the run's only candidate."""
    recipe = context.recipe
    name = network_name(context)
    network = initial_network(recipe, context.class_count, context.own.model)
    whitening = next((part for part in network.children() if isinstance(part, WhiteningStem)), None)
    preprocessing = _preprocessing(recipe)
    split = training_images(context.splits.train, preprocessing, context.job)
    mean_image = None
    if recipe.augmentation.kind == "shift":
        assert split.pixels is not None
        if whitening:
            preprocessing = _fit_stem(whitening, split.pixels, preprocessing)
        elif recipe.test_size == recipe.data.size:  # the paper's per-pixel mean has one size
            total = split.pixels.sum(0, dtype=np.int64)
            mean_image = torch.from_numpy(total / (255 * len(split))).float()
            preprocessing = preprocessing.changed(mean=(0.0, 0.0, 0.0), per_pixel_mean=True)
    elif whitening:
        raise ResnetkitError(
            f"{name} fits its first layer to images in memory, so it needs augment=shift."
        )

    start = "scratch" if context.own.model is None else "its function's weights"
    origin = f"trained from {start} by the recipe {recipe.name}"
    if recipe.loss.teacher:
        origin += f", taught by {ShortPaths().path(recipe.loss.teacher)}"
    card = context.new_card(name, at_size(preprocessing, recipe.test_size), origin)
    model = Model(card, network, mean_image)
    images_per_second = train_network(model, split, context)
    return TrainedStages([context.validate(NETWORK_PHASE, model)], images_per_second)


def network_name(context: ClassifierContext) -> str:
    """Return what a card calls the recipe's network."""
    model = context.recipe.model
    return architectures.parse(model).name if context.own.model is None else model


def initial_network(recipe: ClassifierRecipe, classes: int, own: Function | None = None) -> Network:
    """Return the recipe's network or the user's `own`, with the random weights of its seed."""
    with seeded(recipe.seed):
        if own is not None:
            return OwnNetwork(own, classes)
        network = Network(architectures.parse(recipe.model), classes)
    if recipe.network.zero_last_norm:
        for block in network.residual_blocks():
            block.zero_init()
    return network


def _preprocessing(recipe: ClassifierRecipe) -> Preprocessing:
    """Return the paper's preprocessing, at the size of training."""
    size = recipe.data.size
    return Preprocessing(
        size=size,
        resize=recipe.input.resize,
        scale_to=round(size * 256 / 224) if recipe.input.resize == "crop" else None,
        std=(1.0, 1.0, 1.0),  # it subtracts a mean, and divides by nothing
        mirror=recipe.input.mirror_test,
    )


def _fit_stem(
    stem: WhiteningStem, pixels: np.ndarray, preprocessing: Preprocessing
) -> Preprocessing:
    """Fit `stem` to a sample of `pixels`, and return `preprocessing` with its statistics."""
    sample = torch.from_numpy(pixels[:: math.ceil(len(pixels) / STEM_SAMPLE)])
    std, mean = torch.std_mean(sample.flatten(0, 2) / 255, 0)
    preprocessing = preprocessing.changed(
        mean=tuple(mean.tolist()), std=tuple(std.clamp(min=0.01).tolist())
    )
    stem.fit(Normalize(preprocessing)(sample))
    return preprocessing
