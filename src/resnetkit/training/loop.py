"""The training loop: take steps, and now and then log, evaluate and write a checkpoint.

All randomness follows from the seed and the step, so a resumed run repeats an unbroken one exactly.
"""

import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from resnetkit.config.own_functions import Function
from resnetkit.config.recipes import OptimizerSettings, Recipe, ScheduleSettings
from resnetkit.core.errors import Interrupted, ResnetkitError
from resnetkit.data.sampling import Sampler
from resnetkit.results import Metric
from resnetkit.runtime import Runtime, forked_rng
from resnetkit.training import optimizers, own_optimizer
from resnetkit.training.checkpoints import PhaseState
from resnetkit.training.job import Job
from resnetkit.training.micro_batches import MicroBatch
from resnetkit.training.schedules import Schedule
from resnetkit.training.step import BatchStream, TrainingStep

# The first steps after each start are slow: they compile, choose kernels and capture a graph.
UNSTEADY_STEPS = 3
FORECAST_STEPS = 3  # the steady steps that the forecast of the time waits for
LOG_LINES = 50  # about this many for a short phase
MAX_STEPS_PER_LOG_LINE = 100


@dataclass(frozen=True)
class Phase:
    """A stretch of training with one objective, one optimizer and one checkpoint."""

    name: str
    objective: nn.Module  # on the device; see `training.step`
    batches: BatchStream  # it must end after the schedule's last step
    images: int  # in an epoch
    batch_size: int
    optimizer: OptimizerSettings
    schedule: ScheduleSettings
    evaluate: Callable[[], tuple[str, float]] | None = None  # returns a split's name and its error
    compiled: bool = False
    after_step: Callable[[int], None] | None = None  # called with the number of steps done
    backbone: optimizers.SlowBackbone | None = None
    own_optimizer: Function | None = None  # the user's, which builds one in place of `optimizer`

    def new_optimizers(self, runtime: Runtime) -> list[torch.optim.Optimizer]:
        if self.own_optimizer is None:
            return optimizers.build(
                self.objective, self.optimizer, self.batch_size, runtime, self.backbone
            )
        return [own_optimizer.build(self.own_optimizer, optimizers.trainable(self.objective))]


def train(phase: Phase, job: Job[Recipe]) -> PhaseState:
    """Take `phase` from its checkpoint, if it has one, to its last step.

    A finished phase keeps its checkpoint, so a resumed run passes through it at once.
    """
    return _Loop(phase, job).run()


def train_on_rows(
    name: str,
    objective: nn.Module,
    columns: Sequence[Tensor],
    batch_size: int,
    optimizer: OptimizerSettings,
    schedule: ScheduleSettings,
    job: Job[Recipe],
) -> PhaseState:
    """Train a phase whose examples are in memory. Each is a row of each of the `columns`."""
    runtime, rows = job.runtime, len(columns[0])
    group = runtime.group
    sampler = Sampler(rows, batch_size, job.recipe.seed, "none", group.rank, group.size)

    def batches(start: int) -> Iterator[list[MicroBatch]]:
        for step in range(start, schedule.steps):
            indices = torch.from_numpy(sampler.draw(step).indices)
            yield [tuple(runtime.send(column[indices]) for column in columns)]

    return train(Phase(name, objective, batches, rows, batch_size, optimizer, schedule), job)


class _Loop:
    def __init__(self, phase: Phase, job: Job[Recipe]) -> None:
        self.phase = phase
        self.job = job
        self.steps = phase.schedule.steps
        self.schedule = Schedule(phase.schedule)
        self.optimizers = phase.new_optimizers(job.runtime)

        self.state = job.checkpoints.restore(phase.name, phase.objective, self.optimizers)
        job.history += self.state.history
        job.unreadable |= self.state.unreadable
        job.seconds_before += self.state.seconds
        job.rewrite_log()
        self.events = [metric.event for metric in self.state.history if metric.event]

        self.training_step = TrainingStep(
            phase.objective.train(),
            self.optimizers,
            job.runtime,
            phase.compiled,
            graphed=job.recipe.execution.cuda_graphs,
            reporter=job.reporter,
        )
        if self.state.loss_scaling:
            self.training_step.scaler.load_state_dict(self.state.loss_scaling)

        self.log_every = min(MAX_STEPS_PER_LOG_LINE, max(1, self.steps // LOG_LINES))
        # The last evaluation, after the last step, is the trainer's own.
        evaluations = min(phase.schedule.evaluations, self.steps) if phase.evaluate else 0
        self.evaluate_at = {self.steps * number // evaluations for number in range(1, evaluations)}

        # Speed is measured from this start, since earlier steps may have run on other hardware.
        self.state_at_start = replace(self.state)
        start = self.state.step
        self.last_unsteady_step = start + UNSTEADY_STEPS
        halfway = max(start + 1, (start + self.steps) // 2)
        self.forecast_at = min(self.last_unsteady_step + FORECAST_STEPS, halfway)

        # Each step's (loss, error) stays on the device until it is needed, so steps can queue up.
        self.pending: list[Tensor] = []
        self.clock = time.perf_counter()

    def run(self) -> PhaseState:
        phase, job, state = self.phase, self.job, self.state
        if 0 < state.step < self.steps:
            job.reporter.note(f"Going on from step {state.step:,} of {self.steps:,}.")
        job.reporter.advance(phase.name, state.step, self.steps)

        with job.deferring_signals(), forked_rng(job.runtime.device), torch.enable_grad():
            for micro_batches in phase.batches(state.step):
                lr_factor = self.schedule.factor(state.step, self.events)
                job.runtime.seed_step(job.recipe.seed, state.step)
                self.pending.append(self.training_step(micro_batches, lr_factor))
                state.step += 1
                if phase.after_step:
                    phase.after_step(state.step)

                save, stop = job.should_save_and_stop(state.step)
                self._log_and_save_if_due(lr_factor, save)
                self._report_step()
                if stop:
                    raise Interrupted(
                        f"Stopped {job.run.folder} at step {state.step:,}. "
                        "Add --resume to the same command to go on."
                    )
        return state

    def _report_step(self) -> None:
        """Tell the caller of the step, with the numbers of any line that it has logged."""
        step, history = self.state.step, self.state.history
        status = f"loss {history[-1].loss:.3f}" if history else ""
        metrics = history[-1].numbers() if history and history[-1].step == step else None
        self.job.reporter.advance(self.phase.name, step, self.steps, status, metrics)

    def _log_and_save_if_due(self, lr_factor: float, save: bool) -> None:
        step = self.state.step
        is_last = step == self.steps
        log = is_last or step % self.log_every == 0 or step in self.evaluate_at
        read_clock = step in (self.last_unsteady_step, self.forecast_at)
        if not (log or save or read_clock):
            return
        self._collect_pending()
        if step == self.forecast_at:
            self._forecast()
        if log:
            self._log(lr_factor)
        if save or is_last:
            self._save()
        self.clock = time.perf_counter()  # evaluating and saving do not count as training time

    def _collect_pending(self) -> None:
        """Wait for the steps under way, and add their losses and their time to the state."""
        state = self.state
        rows = self.job.runtime.group.sum(torch.stack(self.pending).cpu()).tolist()
        seconds = time.perf_counter() - self.clock
        self.pending.clear()
        for loss, error in rows:
            if not math.isfinite(loss):
                raise self._divergence("The loss")
            state.window.append((loss, error))
        state.seconds += seconds
        if state.step > self.last_unsteady_step:
            state.steady_seconds += seconds
            state.steady_steps += len(rows)

    def _forecast(self) -> None:
        self.job.forecast.from_steps(
            self.phase.name,
            steps_left=self.steps - self.state.step,
            step_seconds=self.state.step_seconds_since(self.state_at_start),
            batch_size=self.phase.batch_size,
        )

    def _log(self, lr_factor: float) -> None:
        """Add a line to the history, with an evaluation if one is due."""
        phase, state = self.phase, self.state
        metric = Metric(
            phase=phase.name,
            step=state.step,
            epoch=state.step * phase.batch_size / phase.images,
            seconds=round(state.seconds, 3),
            lr=phase.optimizer.lr * lr_factor,
            loss=statistics.fmean(loss for loss, _ in state.window),
            train_error=statistics.fmean(error for _, error in state.window),
        )
        state.window.clear()
        if phase.evaluate and state.step in self.evaluate_at:
            self.job.runtime.group.broadcast_buffers(phase.objective)
            split, error = phase.evaluate()
            metric = replace(metric, split=split, error=error)

        event = self.schedule.event([*state.history, metric])
        if event:
            self.events.append(event)
            metric = replace(metric, event=event)
        state.history.append(metric)
        self.job.log(metric)

    def _save(self) -> None:
        """Write the phase's checkpoint, unless that would replace a good one with a broken one."""
        objective, job, state = self.phase.objective, self.job, self.state
        job.runtime.group.broadcast_buffers(objective)
        # BatchNorm's statistics can overflow while the loss, which does not use them, stays finite.
        finite = [tensor.isfinite().all() for tensor in objective.state_dict().values()]
        if not torch.stack(finite).all():
            raise self._divergence("A weight or BatchNorm statistic")
        # It is copied because the loading threads may be adding to it.
        state.unreadable = job.runtime.group.merged(dict(job.unreadable))
        job.unreadable |= state.unreadable
        state.loss_scaling = self.training_step.scaler.state_dict()
        is_own = self.phase.own_optimizer is not None
        job.checkpoints.save(self.phase.name, objective, self.optimizers, state, is_own)

    def _divergence(self, what: str) -> ResnetkitError:
        fp16_remedy = ", or with --precision fp32" if self.job.runtime.precision == "fp16" else ""
        return ResnetkitError(
            f"{what} is no longer finite by step {self.state.step:,}, so training stopped. "
            f"Any checkpoint in {self.job.run.folder} is from before that. "
            f"Start a new run with a lower --lr{fp16_remedy}."
        )
