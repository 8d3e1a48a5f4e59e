"""For `--minutes`: how fast a recipe runs on this machine, and how many steps fit in the time."""

import math
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from resnetkit.config.recipes import Recipe, Settings
from resnetkit.core.errors import Interrupted
from resnetkit.core.progress import Progress, Reporter, duration
from resnetkit.results.runs import Run
from resnetkit.runtime import Runtime
from resnetkit.tasks.evaluation import SCORING, SUMMARISING, VALIDATING
from resnetkit.tasks.exportable import sample
from resnetkit.tasks.splits import Splits
from resnetkit.training.job import Job
from resnetkit.training.loop import UNSTEADY_STEPS

R = TypeVar("R", bound=Recipe)

REPORT_SECONDS = 4  # for drawing the report and saving the model
FEWEST_TIMED_STEPS, MOST_TIMED_STEPS = 4, 40
SAMPLED_BATCHES, FEWEST_SAMPLED = 4, 8


@dataclass(frozen=True)
class Pace:
    step: float  # seconds for one step of each phase whose length the recipe sets
    rest: float  # seconds for everything else in the run

    def seconds(self, steps: int) -> float:
        return steps * self.step + self.rest + REPORT_SECONDS

    def steps(self, seconds: float) -> int:
        """How many fit in a run of that length. If none does, the answer is still 1."""
        return max(1, math.floor((seconds - self.seconds(0)) / self.step))


@dataclass(frozen=True)
class Budget(Generic[R]):
    """What a trainer plans with."""

    given: Settings
    splits: Splits
    # The recipe with some settings of the trainer's choice, under those that were given. It loads the model if need be.
    recipe: Callable[[Settings], R]
    seconds_left: Callable[[], float]  # the same in every process
    reporter: Reporter

    def filled(self, pace: Pace) -> Settings:
        """The number of steps that takes the remaining time at this pace."""
        steps = pace.steps(left := self.seconds_left())
        if (excess := pace.seconds(steps) - left) > 0:
            self.reporter.note(
                f"On this machine even one step on this data will overrun --minutes by about {duration(excess)}."
            )
        return {"steps": steps}


def scored_images(splits: Splits, recipe: Recipe) -> int:
    """How many images a run scores, for its curves and at its end."""
    monitored = len(splits.monitored[1]) if splits.monitored else 0
    final = sum(map(len, splits.held_out.values())) or len(splits.final[1])
    return final + monitored * max(0, recipe.schedule.evaluations - 1)


def timed_steps(recipe: Recipe) -> int:
    """A longer run can afford a more exact measurement."""
    return min(MOST_TIMED_STEPS, FEWEST_TIMED_STEPS + round(recipe.schedule.minutes or 0))


def rehearse(
    fit: Callable[[Splits, Job[R]], object], splits: Splits, recipe: R, runtime: Runtime
) -> Pace:
    """Time a few steps of `fit` on a few images in a temporary folder, and scale each stage up to the real run."""
    count = max(FEWEST_SAMPLED, SAMPLED_BATCHES * recipe.data.batch_size)
    name, final = splits.final
    train, final = (split.where(sample(split, count)) for split in (splits.train, final))
    steps = UNSTEADY_STEPS + timed_steps(recipe) + 1  # the last one also saves a checkpoint
    # The warm-up is a few steps here, which the full learning rate might not survive.
    short = recipe.from_flat(
        recipe.flat() | {"steps": steps, "evaluations": 0, "lr": recipe.optimizer.lr / 100}
    )
    marks: dict[str, list[tuple[float, int]]] = defaultdict(
        list
    )  # by stage: the time, and the units done by then

    def mark(event: Progress) -> None:
        marks[event.stage].append((time.perf_counter(), event.done))

    with tempfile.TemporaryDirectory(prefix="resnetkit-") as folder:
        job, started = (
            Job(Run(folder), short, runtime, Reporter(mark), compiled=False),
            time.perf_counter(),
        )
        try:
            fit(replace(splits, train=train, held_out={name: final} if len(final) else {}), job)
        except Interrupted:
            raise Interrupted(
                "Stopped before training began, so there is nothing to resume."
            ) from None
        step, rest = 0.0, time.perf_counter() - started
    phases = {metric.phase for metric in job.history}
    for stage, own in marks.items():
        if stage in phases:
            step += (each := _seconds_each(own[UNSTEADY_STEPS:-1]))
            rest -= each * steps
        elif stage.startswith((SCORING, VALIDATING)):  # its first batch also chooses kernels
            rest += _seconds_each(own[len(own) > 2 :]) * (
                scored_images(splits, recipe) - len(final)
            )
        elif stage and stage != SUMMARISING:  # a pass over the training images
            rest += (own[-1][0] - own[0][0]) * (len(splits.train) / len(train) - 1)
    return runtime.group.decide(lambda: Pace(step, rest), Pace)


def _seconds_each(marks: list[tuple[float, int]]) -> float:
    (start, before), (end, after) = marks[0], marks[-1]
    return (end - start) / max(1, after - before)
