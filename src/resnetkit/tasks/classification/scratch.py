"""Training from random weights: the recipes `paper`, `fast` and `modern`."""

import numpy as np
import torch

from resnetkit.config import architectures
from resnetkit.config.card import Preprocessing
from resnetkit.core.errors import ResnetkitError
from resnetkit.core.short_paths import ShortPaths
from resnetkit.data.transforms.normalize import Normalize
from resnetkit.models.network import Network
from resnetkit.models.stems import WhiteningStem
from resnetkit.runtime import seeded
from resnetkit.tasks.classification import network_phase, probing
from resnetkit.tasks.classification.batches import load_into_memory
from resnetkit.tasks.classification.context import NETWORK_PHASE, Candidate, Context, Trained
from resnetkit.tasks.classification.settings import ClassifierRecipe
from resnetkit.weights.file import Model

SAMPLE = 2000  # images that channel statistics and whitening are fitted to
UNSCALED = (1.0, 1.0, 1.0)  # the paper subtracts a mean and divides by nothing


def initial_network(recipe: ClassifierRecipe, classes: int) -> Network:
    with seeded(recipe.seed):
        network = Network(architectures.parse(recipe.model), classes)
    for block in network.residual_blocks() if recipe.network.zero_last_norm else ():
        block.zero_init()
    return network


def train(context: Context) -> Trained:
    job, recipe, split = context.job, context.job.recipe, context.splits.train
    spec = architectures.parse(recipe.model)
    network = initial_network(recipe, len(context.splits.classes))
    scale_to = round(recipe.data.size * 256 / 224) if recipe.input.resize == "crop" else None
    preprocessing = Preprocessing(
        size=recipe.data.size,
        resize=recipe.input.resize,
        scale_to=scale_to,
        std=UNSCALED,
        mirror=recipe.input.mirror_test,
    )
    mean_image = None
    if recipe.augmentation.kind == "shift":
        split = load_into_memory(split, preprocessing, job.workers, job.unreadable)
        assert split.pixels is not None
        if isinstance(network.stem, WhiteningStem):
            sample = torch.from_numpy(split.pixels[:: -(-len(split) // SAMPLE)])
            std, mean = torch.std_mean(sample.flatten(0, 2) / 255, 0)
            statistics = {"mean": tuple(mean.tolist()), "std": tuple(std.clamp(min=0.01).tolist())}
            preprocessing = preprocessing.changed(**statistics)
            network.stem.fit(Normalize(preprocessing)(sample))
        elif recipe.input.test_size in (None, recipe.data.size):
            mean_image = torch.from_numpy(
                split.pixels.sum(0, dtype=np.int64) / (255 * len(split))
            ).float()
            preprocessing = preprocessing.changed(mean=(0.0, 0.0, 0.0), per_pixel_mean=True)
    elif isinstance(network.stem, WhiteningStem):
        raise ResnetkitError(
            f"{spec.name} fits its first layer to images in memory, so it needs augment=shift."
        )
    preprocessing = network_phase.at_size(preprocessing, recipe.input.test_size or recipe.data.size)
    origin = f"trained from scratch by the recipe {recipe.name}"
    origin += f", taught by {ShortPaths().path(recipe.loss.teacher)}" if recipe.loss.teacher else ""
    model = Model(context.new_card(spec.name, preprocessing, origin), network, mean_image)
    rate = network_phase.train(model, split, context)
    unseen = probing.validation_logits(NETWORK_PHASE, model, context)
    return Trained([Candidate(NETWORK_PHASE, model, unseen.logits)], unseen.split, rate)
