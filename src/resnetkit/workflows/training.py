"""One run, from claiming its folder to its finished model and report."""

import contextlib
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from resnetkit.backends import choosing
from resnetkit.config import training_record
from resnetkit.config.hardware import AUTO, Hardware
from resnetkit.config.recipes import Settings
from resnetkit.core import extras
from resnetkit.core.errors import ResnetkitError, counted, listing
from resnetkit.core.files import PathLike, write_atomically
from resnetkit.core.problems import Problem, as_problems
from resnetkit.core.progress import ProgressCallback, Reporter
from resnetkit.data import groups, merging
from resnetkit.data.checks.inspection import Checked
from resnetkit.data.dataset import Data
from resnetkit.data.readers.layouts import short_name
from resnetkit.data.splitting import by_class_numbers
from resnetkit.results import Metric, TrainResult
from resnetkit.results.runs import Manifest, Run, StoredPlan, StoredResults, default_folder
from resnetkit.runtime import Runtime, forked_rng, start, supports_precision
from resnetkit.runtime.memory import explaining_out_of_memory
from resnetkit.tasks import dividing, registry
from resnetkit.tasks.planning import Planner
from resnetkit.tasks.splits import Splits
from resnetkit.tasks.timing import scored_images
from resnetkit.tasks.trainer import Fitted, Trainer
from resnetkit.training.job import Job
from resnetkit.training.tensorboard import TensorBoardLog
from resnetkit.weights import file

ReportRenderer = Callable[
    [str, StoredPlan, StoredResults, list[Metric]], bytes
]  # from a run's name and records to its page


@dataclass(frozen=True)
class TrainRequest:
    data: Data
    given: Settings
    hardware: Hardware
    out: PathLike | None = None
    task: str | None = None
    label_separator: str | None = None
    resume: bool = False
    expects_run: bool = True  # whether to say so if `resume` finds nothing to go on with
    tensorboard: bool = False


def train(
    request: TrainRequest, render: ReportRenderer, progress: ProgressCallback | None
) -> TrainResult:
    with (
        forked_rng()
    ):  # which also makes a second thread wait, before it has read any of torch's settings
        started, reporter = time.perf_counter(), Reporter(progress)
        runtime = start(request.hardware, reporter, distributed=True, training=True)
        group = runtime.group
        reporter.callback = progress if group.leader else None
        name = short_name(request.data)
        run = Run(
            group.decide(
                lambda: os.fspath(request.out or default_folder(name, request.resume)), str
            )
        )
        stored = group.decide(lambda: _stored_plan(run, request.resume), StoredPlan | None)
        if stored:
            if not request.out:
                reporter.note(
                    f"--resume takes {run.folder}, the latest run of this data. --out names another."
                )
            request, runtime = _as_before(request, runtime, stored.manifest)
        elif (
            request.given.get("compile") and runtime.backend == AUTO
        ):  # torch.compile is part of that back end
            runtime = replace(runtime, backend="torch")
        with runtime.applied(), contextlib.ExitStack() as locks:
            events = _event_log(request, run, locks)
            trainer, plan, checked = _plan(request, run, stored, runtime, reporter, started)
            if group.decide(lambda: _claim(run, plan, stored, locks), bool):
                _note_start(run, request, stored, plan, reporter)
                job = Job(run, registry.recipe_of(plan), runtime, reporter, plan.manifest.compiled)
                job.events = events
                try:
                    _fit(trainer, plan, checked, job, render, started)
                except ResnetkitError:
                    if (
                        group.leader and not stored
                    ):  # a run that refuses its own settings could never be resumed
                        locks.close()  # Windows cannot delete a file that is open
                        run.withdraw_plan()
                    raise
            else:
                reporter.note(f"{run.folder} has finished already. This is its result.")
                if events and request.tensorboard:
                    group.lead(lambda: events.add(run.metrics()))
        group.lead(run.drop_state)
        return group.decide(lambda: run.results().result, TrainResult)


def _stored_plan(run: Run, resume: bool) -> StoredPlan | None:
    run.refuse_if_used(resume)
    return run.plan() if run.started else None


def _event_log(
    request: TrainRequest, run: Run, stack: contextlib.ExitStack
) -> TensorBoardLog | None:
    """A resumed run that has event files goes on writing them."""
    if not (request.tensorboard or (run.events.is_dir() and not run.finished)):
        return None
    extras.require("tensorboard", "--tensorboard")
    return stack.enter_context(contextlib.closing(TensorBoardLog(run.events)))


def _as_before(
    request: TrainRequest, runtime: Runtime, before: Manifest
) -> tuple[TrainRequest, Runtime]:
    """A resumed run keeps its task. It keeps what affects rounding too, unless the user or the hardware says no."""
    if request.task and registry.named(request.task).name != before.task:
        raise ResnetkitError(
            f"This run was started with the task {before.task}, not {request.task}. "
            "Resume without --task, or start a new run with another --out."
        )
    asked = request.hardware
    if asked.precision == AUTO and supports_precision(before.precision, runtime.device):
        runtime = replace(runtime, precision=before.precision)
    if (
        asked.threads is None
        and before.threads < runtime.threads
        and before.hardware == runtime.hardware
    ):
        runtime = replace(runtime, threads=before.threads)
    had_choice = before.device == "cpu"  # a GPU has only the one back end
    if (
        asked.backend == AUTO
        and had_choice
        and (before.backend == "torch" or not choosing.native_obstacle(runtime))
    ):
        runtime = replace(runtime, backend=before.backend)
    return replace(
        request, task=before.task, label_separator=request.label_separator or before.label_separator
    ), runtime


def _plan(
    request: TrainRequest,
    run: Run,
    stored: StoredPlan | None,
    runtime: Runtime,
    reporter: Reporter,
    started: float,
) -> tuple[Trainer[Any], StoredPlan, Checked]:
    task, dataset = registry.open_data(
        request.data, request.task, request.label_separator, reporter
    )
    if stored and dataset.class_numbers and dataset.fingerprint() != stored.manifest.listing:
        dataset = by_class_numbers(dataset)
    if stored and not stored.manifest.groups:  # the first release did not read a column of groups
        dataset = groups.assigned(dataset, {})
    settings = stored.settings if stored else request.given
    dataset = groups.by_pattern(dataset, settings.get("group"), reporter)
    if settings.get("folds") and "val" in dataset.splits:
        reporter.note(
            "With --folds, the validation images are cross-validated and trained on with the others."
        )
        dataset = merging.with_validation_in_training(dataset)
    registry.refuse_foreign_settings(task, request.given)
    planner = Planner(
        task, task.trainer(dataset, runtime, reporter), request.label_separator, started
    )
    finished = runtime.group.decide(lambda: run.finished, bool)
    own, checked = (
        planner.resumed(stored, request.given, finished) if stored else planner.new(request.given)
    )
    plan = runtime.group.decide(lambda: own, StoredPlan)
    if plan.manifest.fingerprint != checked.fingerprint:
        raise ResnetkitError(
            f"{dataset.path} differs between the machines. Give each the same copy."
        )
    return planner.trainer, plan, checked


def _claim(
    run: Run, plan: StoredPlan, stored: StoredPlan | None, locks: contextlib.ExitStack
) -> bool:
    """Lock the folder until `locks` closes, and save the plan. Returns whether there is anything left to train."""
    locks.enter_context(run.locked())
    if run.started and not stored:
        raise ResnetkitError(f"Another process has just taken {run.folder}. Choose another --out.")
    if not run.finished:
        run.save_plan(plan)
    return not run.finished


def _note_start(
    run: Run, request: TrainRequest, stored: StoredPlan | None, plan: StoredPlan, reporter: Reporter
) -> None:
    if stored:
        for name in ("device", "hardware", "precision", "processes", "threads", "backend"):
            if (old := getattr(stored.manifest, name)) != (new := getattr(plan.manifest, name)):
                reporter.note(
                    f"The run goes on with {name} {new} in place of {old}, so rounding differs."
                )
    elif request.resume and request.expects_run:
        reporter.note(f"{run.folder} holds no run to resume, so a new one starts there.")


def _announce(
    trainer: Trainer[Any], plan: StoredPlan, checked: Checked, splits: Splits, job: Job[Any]
) -> list[Problem]:
    """Say what is wrong with the data and what will be trained. Returns the problems."""
    recipe, note = job.recipe, job.reporter.note
    problems = checked.dataset.problems + dividing.lookalikes(checked.dataset, plan.division)
    job.reporter.note_problems(problems)
    if count := groups.count(checked.dataset):
        note(
            f"The images are in {counted(count, 'group')}. No split that is made here divides a group."
        )
        groups.note_sizes(checked.dataset, job.reporter)
    if left_out := plan.division.left_out:
        note(
            f"Left out {counted(len(left_out), 'training image')}, such as {left_out[0]}: each is a copy of a scored "
            "image, or in a group with one."
        )
    if plan.held_out:
        note(
            f"Holding out {counted(len(plan.held_out), 'image')} for validation, as validation.json lists."
        )
    note(
        f"Training {recipe.model} from {'its trained' if trainer.start else 'random'} weights "
        f"by the recipe {recipe.name}, on {counted(len(splits.train), 'image')} of "
        f"{counted(len(splits.classes), 'class')} ({listing(splits.classes, 3)}): "
        f"{trainer.length_in_words(recipe, len(splits.train))}, on {job.runtime.device} in {job.runtime.precision}."
    )
    return problems


def _note_score_without_lookalikes(
    fitted: Fitted, problems: list[Problem], reporter: Reporter
) -> None:
    lookalikes = [problem.path for problem in problems if problem.kind == "lookalike"]
    others = fitted.evaluate_without(lookalikes) if lookalikes else None
    if others and others.images < fitted.evaluation.images:
        score = registry.named(fitted.evaluation.task).score_text(others)
        reporter.note(
            f"On the {counted(others.images, 'scored image')} with no twin in training, the model has {score}."
        )


@explaining_out_of_memory()
def _fit(
    trainer: Trainer[Any],
    plan: StoredPlan,
    checked: Checked,
    job: Job[Any],
    render: ReportRenderer,
    started: float,
) -> None:
    run, reporter = job.run, job.reporter
    splits = trainer.splits(
        dividing.applied(checked.dataset, plan.division), plan.held_out, job.recipe
    )
    problems = _announce(trainer, plan, checked, splits, job)
    job.forecast.started, job.forecast.scored_images = started, scored_images(splits, job.recipe)
    fitted = trainer.fit(splits, job)
    reporter.note_problems(late := as_problems(job.unreadable))
    if fitted.evaluation.split == "train" and (
        job.recipe.data.validation or plan.division.unscored
    ):
        reporter.note(
            "No image could be held out, so there is no score for new images. That takes labelled images that the "
            "model has not learnt, from several products, patients or scenes."
        )
    _note_score_without_lookalikes(fitted, problems, reporter)
    unknown = splits.unknown.get(fitted.evaluation.split, {})
    evaluation = replace(
        fitted.evaluation,
        problems=problems + late,
        unknown_classes=unknown,
        notes=reporter.notes,
        report=str(run.report),
    )
    result = TrainResult(
        **vars(evaluation),
        run=str(run.folder),
        architecture=fitted.model.card.architecture,
        recipe=job.recipe.name,
        steps=job.recipe.schedule.steps if fitted.steps is None else fitted.steps,
        seconds=job.seconds_before + time.perf_counter() - started,
        images_per_second=fitted.images_per_second,
        device=plan.manifest.device,
        precision=plan.manifest.precision,
        backend=plan.manifest.backend,
        stages=fitted.stages,
        stage=fitted.stage,
        label_errors=fitted.label_errors,
        estimated_label_errors=fitted.estimated_label_errors,
    )

    def save() -> None:
        card = fitted.model.card.changed(trained_on=training_record.packed(plan.trained_on))
        file.save(replace(fitted.model, card=card), run.model)
        write_atomically(
            run.report,
            render(run.folder.name, plan, StoredResults(result, fitted.findings), job.history),
        )
        timed = replace(result, seconds=job.seconds_before + time.perf_counter() - started)
        run.save_results(
            StoredResults(timed, fitted.findings)
        )  # last, because it marks the run as finished

    job.runtime.group.lead(save)
