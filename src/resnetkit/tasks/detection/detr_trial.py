"""The trial that chooses the default detector: whether DETR's boxes suit the training objects."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torchvision.ops import box_iou

from resnetkit.config.recipes import Settings
from resnetkit.core.progress import Reporter
from resnetkit.data.dataset import Split
from resnetkit.runtime import Runtime
from resnetkit.tasks.detection import probing, recipes
from resnetkit.tasks.detection.inference import ScaledInput
from resnetkit.tasks.detection.recipes import BoxData, BoxRecipe
from resnetkit.tasks.splits import fixed_sample
from resnetkit.tasks.trainer import FINETUNE
from resnetkit.training.checkpoints import Tensors
from resnetkit.weights.file import Model

FEWEST_IMAGES = 32
# With more than these, Faster R-CNN has enough to learn its own boxes from, and every object would
# cost DETR a crop.
MOST_IMAGES = 1000
MOST_OBJECTS = 3000

# The trial reads this many images in all. It stops after the first few if the recall is hopeless.
TRIAL_IMAGES = 80
FIRST_TRIAL_IMAGES = 16
HOPELESS_RECALL = 0.6
LEAST_RECALL = 0.8


def objection(
    recipe: BoxRecipe, user_settings: Settings, train: Split, runtime: Runtime
) -> str | None:
    """Return why DETR is not tried, as a clause, or None if it is."""
    given_keys = recipes.shaping_keys(user_settings)
    if recipe.name != FINETUNE:
        return f"the recipe is {recipe.name}"
    if given_keys:
        return f"'{min(given_keys)}' is set"
    if runtime.accelerated:
        return "a GPU can tune a whole detector"
    if recipe.detector.tile:
        return "the objects need tiles"
    if len(train) < FEWEST_IMAGES:
        return f"there are under {FEWEST_IMAGES} training images"
    if len(train) > MOST_IMAGES:
        return f"there are over {MOST_IMAGES:,} training images"
    if len(BoxData.of(train).labels) > MOST_OBJECTS:
        return f"there are over {MOST_OBJECTS:,} objects to learn from"
    return None


def untrained_recall(detr: Model[Any], train: Split, runtime: Runtime, reporter: Reporter) -> float:
    """Return how well DETR's boxes cover the objects of some training images, from 0 to 1.

    It is the mean over the classes of the fit of each object's best box, whatever DETR calls that.
    No probe moves a box, so this is about the highest mAP that fine-tuning could reach.
    """
    sized = detr.card.preprocessing.changed(size=recipes.detr_size(BoxData.of(train)))
    tried = replace(detr, card=detr.card.changed(preprocessing=sized))
    reader = probing.Reader(tried, runtime, reporter)
    with_objects = train.where(~train.has_no_class())

    def best_fits(name: str, scaled: ScaledInput) -> Tensors:
        truth = train.objects[name]
        queries = reader.network.queries(reader.network.body(scaled.inputs), scaled.size)
        ious = box_iou(probing.counted_boxes(truth), (queries.boxes / scaled.box_scale).cpu())
        labels = torch.from_numpy(truth.labels[truth.counted])
        return {"fits": probing.fit_of(ious.amax(1)), "labels": labels}

    is_first = fixed_sample(with_objects, FIRST_TRIAL_IMAGES)
    is_later = fixed_sample(with_objects, TRIAL_IMAGES) & ~is_first
    results = list(reader.read(with_objects.where(is_first), "trying DETR", best_fits).results)
    if _mean_over_classes(results) > HOPELESS_RECALL and is_later.any():
        results += reader.read(with_objects.where(is_later), "trying DETR", best_fits).results
    return _mean_over_classes(results)


def _mean_over_classes(results: Sequence[Tensors]) -> float:
    objects = probing.joined(results)
    fits, labels = objects["fits"], objects["labels"]
    return float(np.mean([fits[labels == label].mean().item() for label in labels.unique()]))
