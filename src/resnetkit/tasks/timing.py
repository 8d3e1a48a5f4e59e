"""How long a run will take on this machine, and how many steps fit in `--minutes`.

A `TimeEstimate` is work times rates. A task declares the work: its phases, and how many images go
through the network outside them. The rates are measured here, on a throwaway model.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import torch

from resnetkit.backends import choosing
from resnetkit.config.recipes import Recipe, Settings
from resnetkit.core.errors import counted
from resnetkit.core.progress import Reporter, duration
from resnetkit.data.dataset import Split
from resnetkit.results.runs import Run
from resnetkit.runtime import Runtime, forked_rng
from resnetkit.tasks.planning import Draft
from resnetkit.tasks.predictor import Predictor
from resnetkit.tasks.splits import Splits, fixed_sample
from resnetkit.tasks.trainer import TrainingSetup
from resnetkit.training import loop
from resnetkit.training.job import Job
from resnetkit.training.step import TrainingStep
from resnetkit.weights.file import Model

R = TypeVar("R", bound=Recipe)

REPORT_SECONDS = 4  # for drawing the report and saving the model
FEWEST_TIMED_STEPS = 4
MOST_TIMED_STEPS = 40


@dataclass(frozen=True)
class TimeEstimate:
    """A run's time, for any number of steps."""

    per_step: float  # seconds for one step of each phase whose length the recipe sets
    fixed: float  # seconds for all the other work

    def seconds(self, steps: int) -> float:
        return steps * self.per_step + self.fixed + REPORT_SECONDS

    def steps_within(self, seconds: float) -> int:
        """Return how many steps fit in a run of that length, and 1 even if none does."""
        return max(1, math.floor((seconds - self.seconds(0)) / self.per_step))


# Declaring work


def scored_images(splits: Splits, recipe: Recipe) -> int:
    """Return how many images a run scores, for its curves and at its end."""
    final = sum(len(split) for split in splits.held_out.values()) or len(splits.final[1])
    if not splits.monitored:
        return final
    evaluations_on_the_way = max(0, recipe.schedule.evaluations - 1)
    return final + evaluations_on_the_way * len(splits.monitored[1])


# Measuring rates


def timed_steps(recipe: Recipe) -> int:
    """Return how many steps to time. A longer run can afford a more exact measurement."""
    return min(MOST_TIMED_STEPS, FEWEST_TIMED_STEPS + round(recipe.schedule.minutes or 0))


def trial_job(recipe: R, runtime: Runtime, steps: int) -> Job[R]:
    """Return a job for the phases that `seconds_per_step` is to time for so many `steps`.

    It has no run folder, so nothing may be logged or saved through it.
    """
    schedule = recipe.schedule.changed(steps=_warm_up_steps(runtime) + steps)
    return Job(Run(""), recipe.changed(schedule=schedule), runtime, Reporter(), compiled=False)


def trial_images(split: Split, job: Job[Any]) -> Split:
    """Return as many of the images as the steps of a `trial_job` can use."""
    count = job.recipe.data.batch_size * job.recipe.schedule.steps
    return split.where(fixed_sample(split, count))


def seconds_per_step(phase: loop.Phase, job: Job[Any]) -> float:
    """Time the steps of a `trial_job`'s phase, with their loading, at a learning rate of zero."""
    runtime, warm_up = job.runtime, _warm_up_steps(job.runtime)
    phase_optimizers = phase.new_optimizers(runtime)
    # Capturing a graph is repaid only by a measurement that the length of the run depends on.
    graphed = job.recipe.execution.cuda_graphs and bool(job.recipe.schedule.minutes)
    step = TrainingStep(
        phase.objective.train(), phase_optimizers, runtime, compiled=False, graphed=graphed
    )
    finished_at = []  # the warm-up, and the last step
    with forked_rng(runtime.device), torch.enable_grad():
        for done, micro_batches in enumerate(phase.batches(0), 1):
            figures = step(micro_batches, 0)
            if done in (warm_up, phase.schedule.steps):
                figures.cpu()  # waits for an accelerator to finish
                finished_at.append(time.perf_counter())
    return (finished_at[1] - finished_at[0]) / (phase.schedule.steps - warm_up)


def seconds_per_image(predictor: Predictor[Any, Any], split: Split, batches: int) -> float:
    """Time reading and predicting so many `batches` of the images, after a warm-up."""
    size = min(predictor.batch_size, len(split))
    warm_up = 1 + predictor.prefetch  # batches that are read during the first one would be free
    positions = [position % len(split) for position in range(size * (warm_up + batches))]
    indices = [positions[first : first + size] for first in range(0, len(positions), size)]
    finished_at = []
    for batch in predictor.load(split, indices):
        if batch.prepared:
            predictor.run(batch.prepared)
        finished_at.append(time.perf_counter())
    return (finished_at[-1] - finished_at[warm_up - 1]) / (batches * size)


def _warm_up_steps(runtime: Runtime) -> int:
    """Return how many steps go untimed: they choose kernels, and capture an accelerator's graph."""
    return loop.UNSTEADY_STEPS if runtime.accelerated else 1


# Filling `--minutes`


class TimeBudget(Generic[R]):
    """The time that is left of `--minutes`, and the drafts that a trainer may try for it.

    A trainer tries `choices`, which are settings that count only where the user gave none, and
    ends with `settle`. `load_start` returns the starting weights of a model that they name.
    """

    def __init__(
        self,
        setup: TrainingSetup,
        draft: Draft[R],
        splits: Splits,
        load_start: Callable[[str], Model[Any] | None],
    ) -> None:
        self.splits = splits
        self.overrides = draft.overrides
        self._setup = setup
        self._usual = draft
        self._load_start = load_start
        self._draft_by_model = {draft.recipe.model: draft}
        # This may run a trial, which must not happen inside a measurement.
        choosing.choose(setup.runtime)

    def draft(self, choices: Settings) -> Draft[R]:
        """Return the draft with these `choices`, loading the model that they name if need be."""
        model = (self._usual.choices | choices | self.overrides)["model"]
        if model not in self._draft_by_model:
            self._draft_by_model[model] = self._usual.with_weights(model, self._load_start(model))
        draft = self._draft_by_model[model]
        return replace(draft, choices=draft.choices | choices)

    def recipe(self, choices: Settings) -> R:
        return self.draft(choices).recipe

    def seconds_left(self) -> float:
        """Return the time until the deadline, which is the same in every process."""
        deadline = self._setup.started + 60 * (self._usual.recipe.schedule.minutes or 0)
        return self._setup.runtime.group.decide(lambda: deadline - time.perf_counter(), float)

    def steps_for(self, estimate: TimeEstimate) -> int:
        """Return the number of steps that takes the time that is left."""
        seconds = self.seconds_left()
        steps = estimate.steps_within(seconds)
        excess = estimate.seconds(steps) - seconds
        if excess > 0:
            self._setup.reporter.note(
                "On this machine even one step on this data will overrun --minutes by about "
                f"{duration(excess)}."
            )
        return steps

    def fill(self, choices: Settings, estimate: Callable[[Draft[R]], TimeEstimate]) -> Settings:
        """Return `choices` with as many steps as there is time for, by a task's `estimate`."""
        if self.recipe(choices).schedule.kind != "plateau":
            choices = choices | {"evaluations": 0}  # scores on the way would only draw the curves
        measured = estimate(self.draft(choices))
        agreed = self._setup.runtime.group.decide(lambda: measured, TimeEstimate)
        return choices | {"steps": self.steps_for(agreed)}

    def settle(self, choices: Settings) -> Draft[R]:
        """Return the draft with the trainer's final `choices`, and tell the user of it."""
        draft = self.draft(choices)
        recipe = draft.recipe
        epochs, stages = recipe.epochs(len(self.splits.train)), recipe.freezing.stages
        frozen = f", with {counted(stages, 'stage')} frozen" if stages else ""
        self._setup.reporter.note(
            f"For --minutes {recipe.schedule.minutes:g} on this machine, the plan is "
            f"{epochs:.1f} epochs of {recipe.model} at {recipe.data.size} px{frozen}."
        )
        return draft
