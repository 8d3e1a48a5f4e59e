"""How long a classifier's run will take, and what it does with `--minutes`.

An estimate is the work that the recipe does, times rates that are measured on a throwaway model.
From scratch, `--minutes` sets the number of steps. A fine-tune also chooses its network, its image
size, and how much of the network is tuned.
"""

import copy
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from resnetkit.config.architectures import CLIP_NAMES, Architecture
from resnetkit.config.card import Preprocessing
from resnetkit.config.recipes import Settings
from resnetkit.runtime import forked_rng
from resnetkit.tasks import timing
from resnetkit.tasks.classification import (
    heads,
    network_phase,
    recipes,
    scratch,
    selection,
    unfamiliar,
)
from resnetkit.tasks.classification.context import ClassifierContext
from resnetkit.tasks.classification.engine import Engine
from resnetkit.tasks.classification.predictor import Classifier
from resnetkit.tasks.classification.recipes import ClassifierRecipe
from resnetkit.tasks.planning import Draft
from resnetkit.tasks.timing import TimeBudget, TimeEstimate
from resnetkit.weights import catalogue
from resnetkit.weights.file import Model

# Estimates

ENGINES_WITH_TUNING = 4  # forward-only copies of the network that a fine-tune makes
ENGINES_WITHOUT_TUNING = 2  # the same, if a run only fits heads or trains from scratch
# BatchNorm is averaged over at most a tenth of the steps, each with one of a step's three passes.
NORM_AVERAGING = 1 / 30


@dataclass(frozen=True)
class _PredictionRates:
    per_engine: float  # seconds to make a forward-only copy of the network
    per_image: float  # seconds to read and predict an image, given that processes share them


@dataclass(frozen=True)
class _TrainingRates:
    per_step: float
    per_loaded_image: float  # seconds to load an image, if training keeps them all in memory


def seconds_for_heads(start: Model, context: ClassifierContext) -> float:
    """Return the time of a run that only fits heads to `start`."""
    model = _throwaway_copy(start, context)
    rates = _measure_prediction(model, context, timed_steps=1)
    images = _fitted_images(context) + sum(map(len, context.splits.held_out.values()))
    seconds = images * rates.per_image + ENGINES_WITHOUT_TUNING * rates.per_engine
    return seconds + _seconds_of_fitting(model, context) + timing.REPORT_SECONDS


def estimate_finetune(
    start: Model, context: ClassifierContext, timed_steps: int, has_heads: bool = False
) -> TimeEstimate:
    """Return the time of a run that tunes `start`, or of what is left once it `has_heads`."""
    model = _throwaway_copy(start, context)
    rates = _measure_prediction(model, context, timed_steps)
    tunings = 1 + (context.recipe.data.folds or 0)
    images = _predicted_images(context, len(model.network.channels))
    engines, fittings = tunings * ENGINES_WITH_TUNING, tunings
    if has_heads:
        images -= _fitted_images(context) + len(context.splits.held_out.get("val", ()))
        engines -= ENGINES_WITHOUT_TUNING
        fittings -= 1
    fixed = images * rates.per_image + engines * rates.per_engine
    fixed += fittings * _seconds_of_fitting(model, context)
    per_step = _measure_training(model, context, timed_steps).per_step
    estimate = TimeEstimate(tunings * per_step, fixed)
    return context.job.runtime.group.decide(lambda: estimate, TimeEstimate)


def estimate_from_scratch(context: ClassifierContext, timed_steps: int) -> TimeEstimate:
    """Return the time of a recipe that starts from random weights."""
    recipe, splits = context.recipe, context.splits
    preprocessing = Preprocessing(
        size=recipe.test_size, resize=recipe.input.resize, mirror=recipe.input.mirror_test
    )
    card = context.new_card(scratch.network_name(context), preprocessing, "")
    model = Model(card, scratch.initial_network(recipe, context.class_count, context.own.model))
    prediction = _measure_prediction(model, context, timed_steps)
    training = _measure_training(model, context, timed_steps)

    per_step = training.per_step
    if recipe.network.norm_batches:
        per_step *= 1 + NORM_AVERAGING
    images = timing.scored_images(splits, recipe) + _summarised_images(context)
    engines = ENGINES_WITHOUT_TUNING + recipe.schedule.evaluations
    fixed = images * prediction.per_image + engines * prediction.per_engine
    fixed += len(splits.train) * training.per_loaded_image
    return TimeEstimate(per_step, fixed)


def _throwaway_copy(start: Model, context: ClassifierContext) -> Model:
    """Return a copy of `start` to measure, with this run's classes and size of testing."""
    recipe = context.recipe
    preprocessing = start.card.preprocessing.changed(
        size=recipe.test_size,
        resize=recipe.input.resize,
        scale_to=None,
        mirror=recipe.input.mirror_test,
    )
    network = copy.deepcopy(start.network)
    with forked_rng(context.job.runtime.device):
        network.new_heads(context.class_count, intermediate=False)
    return Model(context.new_card(start.card.architecture, preprocessing, ""), network)


def _fitted_images(context: ClassifierContext) -> int:
    return min(len(context.splits.train), context.recipe.head.images)


def _seconds_of_fitting(model: Model, context: ClassifierContext) -> float:
    """Return the time that `model`'s heads take to fit, once their features are there."""
    width = model.network.head.fc.in_features
    if context.recipe.head.intermediate:
        width += 2 * sum(model.network.channels[:-1])
    images, runtime = _fitted_images(context), context.job.runtime
    return heads.estimate_seconds(images, width, context.class_count, runtime)


def _predicted_images(context: ClassifierContext, stage_count: int) -> int:
    """Return how many images a fine-tune puts through its network outside the training steps."""
    recipe, splits = context.recipe, context.splits
    fitted_images = _fitted_images(context)
    held_out_images = sum(len(split) for split in splits.held_out.values())
    if recipe.refits_intermediate_head(stage_count):
        for_heads, summarised = 2 * fitted_images, 0
    else:
        for_heads, summarised = fitted_images, _summarised_images(context)
    if recipe.data.folds:
        # Heads are fitted to each image once for the saved model, and once for each other fold.
        return recipe.data.folds * for_heads + summarised + len(splits.train) + held_out_images

    validation_images = len(splits.held_out.get("val", ()))  # which both stages score
    scored = validation_images + (held_out_images or len(splits.train))
    if validation_images < selection.ENOUGH_TO_CALIBRATE:
        scored += min(fitted_images, selection.MAX_CALIBRATION_SAMPLE)
    return for_heads + summarised + scored


def _summarised_images(context: ClassifierContext) -> int:
    """Return how many images are read just to summarise their features."""
    return min(len(context.splits.train), unfamiliar.images_to_read(context.class_count))


def _measure_prediction(
    model: Model, context: ClassifierContext, timed_steps: int
) -> _PredictionRates:
    runtime = context.job.runtime
    started = time.perf_counter()
    classifier = Classifier(context.scheme, [Engine(model, runtime)])
    per_engine = time.perf_counter() - started
    per_image = timing.seconds_per_image(classifier, context.splits.train, max(1, timed_steps // 2))
    return _PredictionRates(per_engine, per_image / runtime.group.size)


def _measure_training(model: Model, context: ClassifierContext, timed_steps: int) -> _TrainingRates:
    job = timing.trial_job(context.recipe, context.job.runtime, timed_steps)
    split = timing.trial_images(context.splits.train, job)
    started = time.perf_counter()
    split = network_phase.training_images(split, model.card.preprocessing, job)
    per_loaded_image = (time.perf_counter() - started) / len(split)
    phase, _ = network_phase.prepare_phase(model, split, replace(context, job=job))
    return _TrainingRates(timing.seconds_per_step(phase, job), per_loaded_image)


# Filling `--minutes`


@dataclass(frozen=True)
class TuningLevel:
    """How thorough a fine-tune is."""

    size: int
    test_size: int
    frozen_stages: int
    min_epochs: float = 0  # with time for fewer, the level before it does better


LEVELS = (TuningLevel(192, 224, 2, 3), TuningLevel(224, 256, 1, 8), TuningLevel(256, 288, 0, 16))
CLIP_LEVELS = (
    TuningLevel(224, 224, 2, 2),
    TuningLevel(224, 224, 1, 8),
    TuningLevel(256, 256, 0, 16),
)
QUICKEST = TuningLevel(size=128, test_size=160, frozen_stages=3)
LARGEST_SIZE = LEVELS[-1].size
SIZE_STEP = 32
SIZE_KEYS = {"size", "test_size", "head_size"}
# A layer's time in training, divided by its time when frozen. It only ranks the levels, since the
# chosen one is measured.
TRAINING_COST = 4
# The most of the time that all but the tuning may take. CLIP gains more from its heads.
UNTUNED_FRACTION, CLIP_UNTUNED_FRACTION = 0.5, 0.8
MIN_HEAD_IMAGES = 1000
WORTH_SAMPLING = 0.75  # a larger fraction of the images would not repay measuring again


def choose_from_scratch(
    budget: TimeBudget[ClassifierRecipe],
    small_images: bool,
    estimate: Callable[[Draft[ClassifierRecipe]], TimeEstimate],
) -> Settings:
    """Return the number of steps that fills the time, with a wider network if the run is long."""
    usual = budget.recipe({})
    choices = budget.fill({}, estimate)
    # The wider network takes about half as many steps in the time.
    length = {"steps": choices["steps"] // 2, "batch_size": usual.data.batch_size}
    model = recipes.default_network(usual.name, length, 0, small_images)
    if "model" in budget.overrides or model == usual.model:
        return choices
    return budget.fill({"model": model}, estimate)


def choose_finetune(
    budget: TimeBudget[ClassifierRecipe],
    architecture: Architecture,
    measure: Callable[[Settings], TimeEstimate],
) -> Settings:
    """Return the settings of the best fine-tune that fits the time.

    `architecture` is that of the default weights, or of those that the user gave.
    """
    usual, estimate = budget.recipe({}), measure({})
    is_clip = architecture.name in CLIP_NAMES
    # CLIP's weights are kept however short the time: even untuned and at 160 px, its features are
    # far ahead of ResNet-18's.
    is_too_slow = not is_clip and _affordable_epochs(budget, usual, estimate) < 1

    choices: Settings = {}
    has_levels = usual.input.test_size or _has_fixed_size(budget)  # tiny images have none
    if has_levels:
        level = QUICKEST if is_too_slow else _best_level(budget, architecture, estimate)
        if level:
            choices = _level_settings(budget, level)
    if is_too_slow and "model" not in budget.overrides:
        choices["model"] = catalogue.WEIGHTS["resnet18"]
    recipe = budget.recipe(choices)
    if recipe != usual:
        estimate = measure(choices)

    head_images = min(len(budget.splits.train), recipe.head.images)
    seconds = budget.seconds_left() * (CLIP_UNTUNED_FRACTION if is_clip else UNTUNED_FRACTION)
    affordable_images = max(MIN_HEAD_IMAGES, round(head_images * seconds / estimate.fixed))
    if affordable_images < WORTH_SAMPLING * head_images:
        choices["head_images"] = affordable_images
        estimate = measure(choices)
    return choices | {"steps": budget.steps_for(estimate)}


def _best_level(
    budget: TimeBudget[ClassifierRecipe], architecture: Architecture, estimate: TimeEstimate
) -> TuningLevel | None:
    """Return the level that suits the time, or None for the usual recipe, which has `estimate`."""
    usual, is_clip = budget.recipe({}), architecture.name in CLIP_NAMES
    if is_clip:
        size = _size_that_heads_afford(usual.data.size, estimate, budget.seconds_left())
        if size < usual.data.size:
            return TuningLevel(size, size, QUICKEST.frozen_stages)
    usual_epochs = usual.epochs(len(budget.splits.train))
    for level in reversed(CLIP_LEVELS if is_clip else LEVELS):
        recipe = budget.recipe(_level_settings(budget, level))
        guess = _extrapolate(estimate, usual, recipe, architecture)
        if _affordable_epochs(budget, recipe, guess) >= max(level.min_epochs, usual_epochs):
            return level
    return None


def _level_settings(budget: TimeBudget[ClassifierRecipe], level: TuningLevel) -> Settings:
    frozen_stages = min(level.frozen_stages, budget.recipe({}).freezing.stages)
    settings: Settings = {"frozen_stages": frozen_stages}
    if not _has_fixed_size(budget):
        settings.update(size=level.size, test_size=level.test_size, head_size=level.test_size)
    return settings


def _has_fixed_size(budget: TimeBudget[ClassifierRecipe]) -> bool:
    return not SIZE_KEYS.isdisjoint(budget.overrides)


def _affordable_epochs(
    budget: TimeBudget[ClassifierRecipe], recipe: ClassifierRecipe, estimate: TimeEstimate
) -> float:
    images = len(budget.splits.train)
    steps = estimate.steps_within(budget.seconds_left())
    return steps * min(recipe.data.batch_size, images) / images


def _size_that_heads_afford(size: int, estimate: TimeEstimate, seconds: float) -> int:
    """Return the largest size, up to `size`, at which all but the tuning fits in `seconds`."""
    while size > QUICKEST.size and estimate.seconds(0) > seconds:
        estimate = replace(estimate, fixed=estimate.fixed * (1 - SIZE_STEP / size) ** 2)
        size -= SIZE_STEP
    return size


def _extrapolate(
    estimate: TimeEstimate,
    measured: ClassifierRecipe,
    other: ClassifierRecipe,
    architecture: Architecture,
) -> TimeEstimate:
    """Return a guess at the time of `other`, from that of a recipe for the same network."""
    blocks = architecture.blocks

    def step_cost(recipe: ClassifierRecipe) -> float:
        tuned_fraction = sum(blocks[recipe.freezing.stages :]) / sum(blocks)
        return recipe.data.size**2 * (1 + (TRAINING_COST - 1) * tuned_fraction)

    def fixed_cost(recipe: ClassifierRecipe) -> float:
        passes = 2 if recipe.refits_intermediate_head(len(blocks)) else 1
        return recipe.test_size**2 * passes

    return TimeEstimate(
        estimate.per_step * step_cost(other) / step_cost(measured),
        estimate.fixed * fixed_cost(other) / fixed_cost(measured),
    )
