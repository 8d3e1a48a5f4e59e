"""How long a classifier's run will take: the work that its recipe does, times measured rates."""

import copy
import time
from dataclasses import replace

from resnetkit.config import architectures
from resnetkit.config.card import Preprocessing
from resnetkit.runtime import forked_rng
from resnetkit.tasks import timing
from resnetkit.tasks.classification import head_phase, network_phase, scratch, unfamiliar
from resnetkit.tasks.classification.batches import load_into_memory
from resnetkit.tasks.classification.context import Context
from resnetkit.tasks.timing import TimeEstimate
from resnetkit.weights.file import Model

ENGINES = 4  # copies of the network for prediction that fine-tuning makes
ENGINES_WITHOUT_TUNING = 2  # the same, if it only fits heads or trains from scratch
# BatchNorm is averaged over at most a tenth of the steps, each with one of a step's three passes.
NORM_AVERAGING = 1 / 30


def finetuning(start: Model, context: Context, timed_steps: int) -> TimeEstimate:
    """Estimate the time of `finetune` on a copy of `start`."""
    recipe, splits, runtime = context.job.recipe, context.splits, context.job.runtime
    size = recipe.input.test_size or recipe.data.size
    preprocessing = start.card.preprocessing.changed(
        size=size, resize=recipe.input.resize, scale_to=None, mirror=recipe.input.mirror_test
    )
    card = context.new_card(start.card.architecture, preprocessing, "")
    model = Model(card, copy.deepcopy(start.network))
    width = model.network.head.fc.in_features
    with forked_rng(runtime.device):
        model.network.new_heads(len(splits.classes), intermediate=False)
    per_engine, per_image = _prediction_rates(model, context, timed_steps)

    cached = min(len(splits.train), recipe.head.images)
    features = width + 2 * sum(model.network.channels[:-1]) * recipe.head.intermediate
    heads = head_phase.seconds(cached, features, len(splits.classes), runtime)
    held_out = sum(len(split) for split in splits.held_out.values())
    if recipe.head.only:
        fixed = (cached + held_out) * per_image + heads + ENGINES_WITHOUT_TUNING * per_engine
        return runtime.group.decide(lambda: TimeEstimate(0, fixed), TimeEstimate)

    images = cached + (held_out or len(splits.train)) + len(splits.held_out.get("val", ()))
    if recipe.refits_intermediate_head(len(model.network.channels)):
        images += cached
    else:  # the tuned network's features are computed just for their summary
        images += min(len(splits.train), unfamiliar.images_to_read(len(splits.classes)))
    per_step, _ = _training_rates(model, context, timed_steps)
    fixed = images * per_image + heads + ENGINES * per_engine
    tunings = 1 + (recipe.data.folds or 0)
    estimate = TimeEstimate(tunings * per_step, tunings * fixed)
    return runtime.group.decide(lambda: estimate, TimeEstimate)


def from_scratch(context: Context, timed_steps: int) -> TimeEstimate:
    """Estimate the time of a recipe that starts from random weights."""
    recipe, splits = context.job.recipe, context.splits
    preprocessing = Preprocessing(
        size=recipe.input.test_size or recipe.data.size,
        resize=recipe.input.resize,
        mirror=recipe.input.mirror_test,
    )
    card = context.new_card(architectures.parse(recipe.model).name, preprocessing, "")
    model = Model(card, scratch.initial_network(recipe, len(splits.classes)))
    per_engine, per_image = _prediction_rates(model, context, timed_steps)
    per_step, per_loaded_image = _training_rates(model, context, timed_steps)
    if recipe.network.norm_batches:
        per_step *= 1 + NORM_AVERAGING

    summarised = min(len(splits.train), unfamiliar.images_to_read(len(splits.classes)))
    images = timing.scored_images(splits, recipe) + summarised
    engines = ENGINES_WITHOUT_TUNING + recipe.schedule.evaluations
    fixed = images * per_image + engines * per_engine + len(splits.train) * per_loaded_image
    return TimeEstimate(per_step, fixed)


def _prediction_rates(model: Model, context: Context, timed_steps: int) -> tuple[float, float]:
    """Return the seconds to make a predictor, and those for an image, which processes share."""
    started = time.perf_counter()
    classifier = context.classifier(model)
    per_engine = time.perf_counter() - started
    per_image = timing.seconds_per_image(classifier, context.splits.train, max(1, timed_steps // 2))
    return per_engine, per_image / context.job.runtime.group.size


def _training_rates(model: Model, context: Context, timed_steps: int) -> tuple[float, float]:
    """Return the seconds for a step, and those to load an image if training keeps all in memory."""
    recipe = context.job.recipe
    job = timing.trial_job(recipe, context.job.runtime, timed_steps)
    split = timing.trial_images(context.splits.train, job)
    started = time.perf_counter()
    if recipe.augmentation.kind == "shift":
        preprocessing = network_phase.at_size(model.card.preprocessing, recipe.data.size)
        split = load_into_memory(split, preprocessing, job.workers, {})
    per_loaded_image = (time.perf_counter() - started) / len(split)
    phase, _ = network_phase.prepare(model, split, replace(context, job=job))
    return timing.seconds_per_step(phase, job), per_loaded_image
