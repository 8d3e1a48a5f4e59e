"""How fast `finetune` runs on this machine, from a few training steps and a batch of predictions."""

import copy
import time
from collections.abc import Iterable
from dataclasses import replace

import torch

from resnetkit.runtime import forked_rng
from resnetkit.tasks.classification import head_phase, network_phase, unfamiliar
from resnetkit.tasks.classification.batches import load_into_memory
from resnetkit.tasks.classification.context import Context
from resnetkit.tasks.exportable import sample
from resnetkit.tasks.timing import Pace
from resnetkit.training import optimizers
from resnetkit.training.step import TrainingStep
from resnetkit.weights.file import Model

ENGINES = 4  # copies of the network for prediction that a run makes


def measure(start: Model, context: Context, timed_steps: int) -> Pace:
    """`start` is left as it is."""
    recipe, splits, group = context.job.recipe, context.splits, context.job.runtime.group
    size = recipe.input.test_size or recipe.data.size
    preprocessing = start.card.preprocessing.changed(
        size=size, resize=recipe.input.resize, scale_to=None, mirror=recipe.input.mirror_test
    )
    model = Model(
        context.new_card(start.card.architecture, preprocessing, ""), copy.deepcopy(start.network)
    )
    width = model.network.head.fc.in_features
    with forked_rng(context.job.runtime.device):
        model.network.new_heads(len(splits.classes), intermediate=False)
        setup, image = _prediction(model, context, max(1, timed_steps // 2))
        step = 0.0 if recipe.head.only else _step(model, context, timed_steps)
    cached = min(len(splits.train), recipe.head.images)
    passes = 1 + recipe.refits_intermediate_head(len(model.network.channels))
    held_out = {name: len(split) for name, split in splits.held_out.items()} or {
        "train": len(splits.train)
    }
    images = passes * cached + sum(held_out.values()) + held_out.get("val", 0)
    if passes == 1:  # so the tuned network's features are computed just for their summary
        images += min(len(splits.train), unfamiliar.images_to_read(len(splits.classes)))
    features = width + 2 * sum(model.network.channels[:-1]) * recipe.head.intermediate
    heads = head_phase.seconds(cached, features, len(splits.classes), context.job.runtime)
    rest = images * image / group.size + heads + ENGINES * setup
    if recipe.head.only:
        rest = (
            (cached + sum(map(len, splits.held_out.values()))) * image / group.size
            + heads
            + 2 * setup
        )
    tunings = 1 if recipe.head.only else 1 + (recipe.data.folds or 0)
    return group.decide(lambda: Pace(tunings * step, tunings * rest), Pace)


def _prediction(model: Model, context: Context, timed: int) -> tuple[float, float]:
    """The seconds to make a predictor, and then for each image."""
    started, classifier, split = (
        time.perf_counter(),
        context.classifier(model),
        context.splits.train,
    )
    setup, size = time.perf_counter() - started, min(classifier.batch_size, len(split))
    batches = [[(turn * size + at) % len(split) for at in range(size)] for turn in range(1 + timed)]
    each = _timed(
        batch.prepared and classifier.logits(batch.prepared)
        for batch in classifier.load(split, batches)
    )
    return setup, each / size


def _step(model: Model, context: Context, timed: int) -> float:
    """The seconds for a training step, loading included. The learning rate is zero."""
    job, recipe, split = context.job, context.job.recipe, context.splits.train
    split = split.where(sample(split, recipe.data.batch_size * (1 + timed)))
    if recipe.augmentation.kind == "shift":
        split = load_into_memory(
            split, network_phase.at_size(model.card.preprocessing, recipe.data.size), 0, {}
        )
    job = copy.copy(job)
    job.unreadable = {}  # the run finds them again, at the step where a resumed run would
    job.recipe = recipe.changed(schedule=recipe.schedule.changed(steps=1 + timed))
    phase, _ = network_phase.prepare(model, split, replace(context, job=job))
    built = optimizers.build(phase.objective, phase.optimizer, phase.batch_size, job.runtime)
    step = TrainingStep(phase.objective.train(), built, job.runtime, compiled=False)
    with torch.enable_grad():
        return _timed(step(micro_batches, 0).cpu() for micro_batches in phase.batches(0))


def _timed(work: Iterable[object]) -> float:
    """The mean seconds for each item but the first, which also chooses kernels."""
    times = [time.perf_counter() for _ in work]
    return (times[-1] - times[0]) / (len(times) - 1)
