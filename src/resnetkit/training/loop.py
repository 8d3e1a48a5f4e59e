"""The training loop."""

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from resnetkit.config.recipes import OptimizerSettings, Recipe, ScheduleSettings
from resnetkit.core.errors import Interrupted, ResnetkitError
from resnetkit.results import Metric
from resnetkit.runtime import forked_rng
from resnetkit.training import optimizers
from resnetkit.training.checkpoints import PhaseState
from resnetkit.training.job import Job
from resnetkit.training.schedules import Schedule
from resnetkit.training.step import BatchStream, TrainingStep

UNSTEADY_STEPS = (
    3  # at each start; they include compilation, the choice of kernels and the capture of a graph
)
FORECAST_STEPS = 3  # the steady ones that the estimate of the time waits for


@dataclass(frozen=True)
class Phase:
    name: str
    objective: (
        nn.Module
    )  # on the device; from a micro-batch to its share of the loss and of the error
    batches: BatchStream
    images: int  # in an epoch
    batch_size: int
    optimizer: OptimizerSettings
    schedule: ScheduleSettings
    evaluate: Callable[[], tuple[str, float]] | None = None  # a split's name and its error
    compiled: bool = False
    after_step: Callable[[int], None] = lambda done: None
    backbone: tuple[nn.Module, float] | None = (
        None  # a part of the objective, and its share of the learning rate
    )


def train(phase: Phase, job: Job[Recipe]) -> PhaseState:
    """Take `phase` from its checkpoint, if it has one, to its last step."""
    return _Loop(phase, job).run()


class _Loop:
    def __init__(self, phase: Phase, job: Job[Recipe]) -> None:
        self.phase, self.job, self.steps = phase, job, phase.schedule.steps
        self.schedule = Schedule(phase.schedule)
        self.optimizers = optimizers.build(
            phase.objective, phase.optimizer, phase.batch_size, job.runtime, phase.backbone
        )
        self.state = job.checkpoints.restore(phase.name, phase.objective, self.optimizers)
        job.history += self.state.history
        job.unreadable |= self.state.unreadable
        job.seconds_before += self.state.seconds
        job.rewrite_log()
        evaluations = min(phase.schedule.evaluations, self.steps) if phase.evaluate else 0
        self.evaluate_at = {self.steps * turn // evaluations for turn in range(1, evaluations)}
        self.log_every = min(100, max(1, self.steps // 50))
        self.pending: list[Tensor] = []
        graphed = job.recipe.execution.cuda_graphs
        self.step_once = TrainingStep(
            phase.objective.train(),
            self.optimizers,
            job.runtime,
            phase.compiled,
            graphed,
            job.reporter,
        )
        if self.state.loss_scaling:
            self.step_once.scaler.load_state_dict(self.state.loss_scaling)
        self.clock = time.perf_counter()

    def run(self) -> PhaseState:
        phase, job, state = self.phase, self.job, self.state
        at_start = replace(state)  # the steps before may have run on other hardware
        steady_from = state.step + UNSTEADY_STEPS
        forecast_at = min(
            steady_from + FORECAST_STEPS, max(state.step + 1, (state.step + self.steps) // 2)
        )
        events = [metric.event for metric in state.history if metric.event]
        if 0 < state.step < self.steps:
            job.reporter.note(f"Going on from step {state.step:,} of {self.steps:,}.")
        job.reporter.advance(phase.name, state.step, self.steps)
        with job.deferring_signals(), forked_rng(job.runtime.device), torch.enable_grad():
            for micro_batches in phase.batches(state.step):
                factor = self.schedule.factor(state.step, events)
                job.runtime.seed_step(job.recipe.seed, state.step)
                self.pending.append(self.step_once(micro_batches, factor))
                state.step += 1
                phase.after_step(state.step)
                last = state.step == self.steps
                log = last or state.step % self.log_every == 0 or state.step in self.evaluate_at
                save, stop = job.due(state.step)
                if log or save or state.step in (steady_from, forecast_at):
                    self.collect(steady=state.step > steady_from)
                    if state.step == forecast_at:
                        seconds = state.step_seconds_since(at_start)
                        job.forecast.from_steps(
                            phase.name, state.step, self.steps, seconds, phase.batch_size
                        )
                    if log and (event := self.log(factor)):
                        events.append(event)
                    if save or last:
                        self.save()
                    self.clock = time.perf_counter()
                if stop:
                    raise Interrupted(
                        f"Stopped {job.run.folder} at step {state.step:,}. Add --resume to the same command to go on."
                    )
                job.reporter.advance(phase.name, state.step, self.steps, self.status())
        return state

    def collect(self, steady: bool) -> None:
        """Wait for the steps under way, and take in their losses."""
        state = self.state
        figures = self.job.runtime.group.sum(torch.stack(self.pending).cpu()).tolist()
        seconds = time.perf_counter() - self.clock
        self.pending.clear()
        if not all(math.isfinite(loss) for loss, _ in figures):
            raise self.diverged("The loss")
        state.window += map(tuple, figures)
        state.seconds += seconds
        if steady:
            state.steady_seconds += seconds
            state.steady_steps += len(figures)

    def log(self, factor: float) -> str | None:
        phase, state = self.phase, self.state
        loss, error = map(statistics.fmean, zip(*state.window, strict=True))
        state.window.clear()
        epoch = state.step * phase.batch_size / phase.images
        metric = Metric(
            phase.name,
            state.step,
            epoch,
            round(state.seconds, 3),
            phase.optimizer.lr * factor,
            loss,
            error,
        )
        if phase.evaluate and state.step in self.evaluate_at:
            self.job.runtime.group.broadcast_buffers(self.phase.objective)
            split, error = phase.evaluate()
            metric = replace(metric, split=split, error=error)
        state.history.append(replace(metric, event=self.schedule.event([*state.history, metric])))
        self.job.log(state.history[-1])
        return state.history[-1].event

    def save(self) -> None:
        self.job.runtime.group.broadcast_buffers(self.phase.objective)
        # BatchNorm's statistics can overflow while the loss, which does not use them, stays finite.
        if not torch.stack(
            [value.isfinite().all() for value in self.phase.objective.state_dict().values()]
        ).all():
            raise self.diverged("A weight or BatchNorm statistic")
        self.state.unreadable = self.job.runtime.group.merged(dict(self.job.unreadable))
        self.job.unreadable |= self.state.unreadable
        self.state.loss_scaling = self.step_once.scaler.state_dict()
        self.job.checkpoints.save(
            self.phase.name, self.phase.objective, self.optimizers, self.state
        )

    def status(self) -> str:
        history = self.state.history
        return f"loss {history[-1].loss:.3f}" if history else ""

    def diverged(self, what: str) -> ResnetkitError:
        overflow = ", or with --precision fp32" if self.job.runtime.precision == "fp16" else ""
        return ResnetkitError(
            f"{what} is no longer finite by step {self.state.step:,}, so training stopped. Any checkpoint in "
            f"{self.job.run.folder} is from before that. Start a new run with a lower --lr{overflow}."
        )
