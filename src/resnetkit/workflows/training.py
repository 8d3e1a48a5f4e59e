"""One run, from DATA to its finished model and report.

`train` opens the data if its caller has not, has the task's `Trainer` make a plan, locks the run
folder and stores that plan in it, has the trainer fit a model by it, and saves the results. Under
torchrun every process does all of this, and only the first one touches the folder.
"""

import contextlib
import importlib.metadata
import os
import platform
import time
from dataclasses import dataclass, replace
from typing import Any

from resnetkit.backends import choosing
from resnetkit.config import own_functions, training_record
from resnetkit.config.hardware import AUTO, Hardware
from resnetkit.config.reading import ReadOptions
from resnetkit.core import extras, host
from resnetkit.core.errors import ResnetkitError, counted, listing
from resnetkit.core.files import write_atomically
from resnetkit.core.problems import Problem, as_problems
from resnetkit.core.progress import Reporter
from resnetkit.core.version import VERSION
from resnetkit.data import groups
from resnetkit.data.opening import short_name
from resnetkit.reports import render
from resnetkit.results import TrainResult
from resnetkit.results.runs import Manifest, Run, StoredPlan, StoredResults, default_folder
from resnetkit.runtime import Runtime, forked_rng
from resnetkit.runtime.memory import explaining_out_of_memory
from resnetkit.tasks import planning, registry, splits, timing
from resnetkit.tasks.outputs import csv_file
from resnetkit.tasks.predictor import Member
from resnetkit.tasks.protocol import Task
from resnetkit.tasks.trainer import Fitted, Trainer, TrainingPlan, TrainingSetup
from resnetkit.training.job import Job
from resnetkit.training.tensorboard import TensorBoardLog
from resnetkit.weights import file
from resnetkit.workflows import loading, models
from resnetkit.workflows.training_request import OpenedData, TrainRequest, open_data

# The fields of a `Manifest` that affect rounding, and so are noted if a resumed run changes them.
ROUNDING_FIELDS = ("device", "hardware", "precision", "processes", "threads", "backend")


def train(
    request: TrainRequest, reporter: Reporter, opened: OpenedData | None = None
) -> TrainResult:
    """Carry out a run, or what is left of it, and return its result.

    `opened` is what `training_request.open_early` gave.
    """
    # Besides sparing the caller's random state, this makes a run on a second thread wait, before
    # it has read any of torch's settings.
    with forked_rng():
        started = time.perf_counter() - (opened.seconds if opened else 0)
        runtime = choosing.start_runtime(
            request.hardware, reporter, distributed=True, training=True
        )
        group = runtime.group
        if not group.leader:
            reporter.callback = None
        run = Run(group.decide(lambda: _folder_for(request), str))
        resumed = group.decide(lambda: _plan_to_resume(run, request, reporter), StoredPlan | None)
        if resumed:
            request = _request_as_before(request, resumed.manifest)
            runtime = _runtime_as_before(runtime, request.hardware, resumed.manifest)
        elif request.overrides.get("compile") and runtime.backend == AUTO:
            runtime = replace(runtime, backend="torch")  # torch.compile is part of that back end
            if runtime.precision == "int16" and request.hardware.precision == AUTO:
                runtime = replace(runtime, precision="fp32")  # and int16 is not

        with runtime.applied(), contextlib.ExitStack() as open_files:
            opened = opened or _open_data(request, resumed, reporter)
            loader = RunModelLoader(runtime, reporter)
            setup = TrainingSetup(
                opened.dataset,
                request.overrides,
                resumed,
                loader,
                runtime,
                reporter,
                started,
                request.own,
            )
            _plan_and_fit(opened.task, setup, request, run, open_files)
        group.lead(run.drop_state)
        return group.decide(lambda: run.results().result, TrainResult)


def _plan_and_fit(
    task: Task,
    setup: TrainingSetup,
    request: TrainRequest,
    run: Run,
    open_files: contextlib.ExitStack,
) -> None:
    """Plan the run, and unless it has finished already, train it and save its results."""
    group, reporter = setup.runtime.group, setup.reporter
    tensorboard = _open_tensorboard(request, run, open_files)
    with host.importing():
        torch_side = task.torch_side()
    trainer = torch_side.trainer(setup)
    plan = trainer.plan()

    # Under torchrun each process has planned for its own hardware. The first one's plan stands.
    in_this_process = _to_store(plan, task, setup, request.read_options)
    stored = group.decide(lambda: in_this_process, StoredPlan)
    if stored.manifest.fingerprint != in_this_process.manifest.fingerprint:
        raise ResnetkitError(
            f"{setup.dataset.path} differs between the machines. Give each the same copy."
        )
    first_seen = (setup.resumed or stored).manifest.unlabelled
    if first_seen != plan.unlabelled_digest:
        raise ResnetkitError(
            "The photos of --unlabelled are not those that this run was started on. Put them back "
            "as they were, or start a new run with another --out."
        )
    plan = replace(plan, recipe=registry.recipe_of(stored))
    if setup.resumed:
        own_functions.refuse_changed(setup.resumed.manifest.own, plan.fingerprints, run.folder)
    if setup.resumed and not group.decide(lambda: run.finished, bool):
        _refuse_replaced_weights(setup.resumed.manifest, in_this_process.manifest)

    if not group.decide(lambda: _claim(run, stored, setup, open_files), bool):
        reporter.note(f"{run.folder} has finished already. This is its result.")
        if tensorboard and request.tensorboard:
            group.lead(lambda: tensorboard.add(run.metrics()))
        return
    if setup.resumed:
        _note_other_hardware(setup.resumed.manifest, stored.manifest, reporter)
    elif request.resume and request.expects_run:
        reporter.note(f"{run.folder} holds no run to resume, so a new one starts there.")

    job = Job(run, plan.recipe, setup.runtime, reporter, stored.manifest.compiled)
    job.tensorboard = tensorboard
    try:
        _fit_and_save(trainer, plan, stored, job)
    except ResnetkitError:
        if group.leader and not setup.resumed:  # a run that refuses its own plan cannot be resumed
            open_files.close()  # Windows cannot delete a file that is open
            run.withdraw_plan()
        raise


# The run folder


def _folder_for(request: TrainRequest) -> str:
    return os.fspath(request.out or default_folder(short_name(request.data), request.resume))


def _plan_to_resume(run: Run, request: TrainRequest, reporter: Reporter) -> StoredPlan | None:
    """Return the folder's plan, or None for a new run. Refuse a folder that may not be used."""
    run.refuse_if_used(request.resume)
    if not run.started:
        return None
    if not request.out:
        reporter.note(
            f"--resume takes {run.folder}, the latest run of this data. --out names another."
        )
    return run.plan()


def _claim(
    run: Run, plan: StoredPlan, setup: TrainingSetup, open_files: contextlib.ExitStack
) -> bool:
    """Lock the folder until `open_files` closes. If the run is unfinished, save its plan.

    Returns whether there is anything left to train.
    """
    open_files.enter_context(run.locked())
    if run.started and not setup.resumed:
        raise ResnetkitError(f"Another process has just taken {run.folder}. Choose another --out.")
    if run.finished:
        return False
    run.save_plan(plan)
    return True


def _open_tensorboard(
    request: TrainRequest, run: Run, open_files: contextlib.ExitStack
) -> TensorBoardLog | None:
    """Open TensorBoard's event files if asked to, or if an unfinished run has been writing them."""
    has_unfinished_log = run.events.is_dir() and not run.finished
    if not (request.tensorboard or has_unfinished_log):
        return None
    extras.require("tensorboard", "--tensorboard")
    return open_files.enter_context(contextlib.closing(TensorBoardLog(run.events)))


# Resuming


def _request_as_before(request: TrainRequest, before: Manifest) -> TrainRequest:
    """Return `request` with the run's task, and with its way of reading the data."""
    if request.task and registry.named(request.task).name != before.task:
        raise ResnetkitError(
            f"This run was started with the task {before.task}, not {request.task}. "
            "Resume without --task, or start a new run with another --out."
        )
    own_functions.refuse_other_keywords(before.own, request.own)
    read_options = request.read_options.over(before.read_options)
    return replace(request, task=before.task, read_options=read_options)


def _runtime_as_before(runtime: Runtime, asked: Hardware, before: Manifest) -> Runtime:
    """Return `runtime` with what affected the run's rounding, where user and hardware allow."""
    if asked.precision == AUTO and choosing.supports_precision(before.precision, runtime):
        runtime = replace(runtime, precision=before.precision)
    if asked.threads is None and before.hardware == runtime.hardware:
        runtime = replace(runtime, threads=min(before.threads, runtime.threads))
    if asked.backend == AUTO and before.device == "cpu":  # a GPU has only the one back end
        if before.backend == "torch":
            is_available = runtime.precision != "int16"
        else:
            is_available = not choosing.native_obstacle(runtime)
        if is_available:
            runtime = replace(runtime, backend=before.backend)
    return runtime


def _refuse_replaced_weights(before: Manifest, now: Manifest) -> None:
    for model, digest in before.weights.items():
        if now.weights.get(model) != digest:
            raise ResnetkitError(
                f"{model} no longer holds the weights that this run was started with, so going on "
                "would mix two models. Put it back as it was, or start a new run with another "
                "--out."
            )


def _note_other_hardware(before: Manifest, now: Manifest, reporter: Reporter) -> None:
    for name in ROUNDING_FIELDS:
        old, new = getattr(before, name), getattr(now, name)
        if old != new:
            reporter.note(
                f"The run goes on with {name} {new} in place of {old}, so rounding differs."
            )


# Planning


@dataclass(frozen=True)
class RunModelLoader:
    """The `ModelLoader` that trainers are given."""

    runtime: Runtime
    reporter: Reporter

    def starting_weights(self, model: str) -> file.Model[Any]:
        return models.load_starting_weights(model, self.reporter)

    def starting_classifier(self, model: str) -> file.Model:
        return models.load_classifier_for_features(model, self.reporter)

    def teacher(self, model: str) -> Member:
        runtime = self.runtime
        hardware = Hardware(
            str(runtime.device), runtime.precision, runtime.threads, runtime.backend
        )
        member = loading.open_member(model, hardware, self.reporter)
        models.require_classifier(member.card, model)
        return member


def _open_data(request: TrainRequest, resumed: StoredPlan | None, reporter: Reporter) -> OpenedData:
    """Return the run's task and its data. A resumed run's must be as it was."""
    opened = open_data(request, resumed.settings if resumed else request.overrides, reporter)
    if resumed:
        dataset = opened.dataset
        has_same_listing = dataset.fingerprint() == resumed.manifest.listing
        if not has_same_listing or groups.digest(dataset) != resumed.manifest.groups:
            raise planning.data_changed(dataset)
    return opened


def _to_store(
    plan: TrainingPlan[Any], task: Task, setup: TrainingSetup, read_options: ReadOptions
) -> StoredPlan:
    """Return what the run folder keeps of `plan`, and of the hardware that it runs on."""
    dataset, runtime, data = setup.dataset, setup.runtime, plan.data
    backend = choosing.choose(runtime, setup.reporter)
    weights = dict(plan.other_models)
    if plan.start:
        weights[plan.recipe.model] = file.digest(plan.start)
    versions = {"resnetkit": VERSION, "python": platform.python_version()}
    versions |= {name: importlib.metadata.version(name) for name in ("torch", "pillow")}
    manifest = Manifest(
        data=dataset.location,
        later_data=[str(path.resolve()) for path in dataset.later_paths],
        **vars(read_options),
        windowing=data.checked.dataset.windowing,
        listing=dataset.fingerprint(),
        fingerprint=data.checked.fingerprint,
        groups=groups.digest(dataset),
        contents=data.contents,
        unlabelled=plan.unlabelled_digest,
        task=task.name,
        weights=weights,
        own=plan.fingerprints,
        device=str(runtime.device),
        precision=runtime.precision,
        threads=runtime.threads,
        processes=runtime.group.size,
        hardware=runtime.hardware,
        backend=backend.name,
        compiled=_compiles(plan, backend.compilable, setup),
        versions=versions,
    )
    trained_on = sorted(data.trained_on)
    return StoredPlan(manifest, plan.recipe.flat(), data.held_out, trained_on, data.division)


def _compiles(plan: TrainingPlan[Any], is_compilable: bool, setup: TrainingSetup) -> bool:
    """Return whether the step goes through torch.compile, and tell the user if it cannot."""
    if not is_compilable:
        if plan.recipe.flat().get("compile"):
            setup.reporter.note(
                "On the native back end the network trains uncompiled. "
                "To compile, add --backend torch."
            )
        return False
    if plan.wants_compiling and not choosing.can_compile(setup.runtime):
        setup.reporter.note(
            "There is no compiler here that PyTorch can use, so the network trains uncompiled."
        )
        return False
    return plan.wants_compiling


# Fitting


@explaining_out_of_memory()
def _fit_and_save(
    trainer: Trainer[Any], plan: TrainingPlan[Any], stored: StoredPlan, job: Job[Any]
) -> None:
    """Train by the plan, and write the model, the report and the results into the run folder."""
    run, reporter, started = job.run, job.reporter, trainer.setup.started
    problems = plan.data.checked.dataset.problems + splits.lookalikes(plan.data)
    reporter.note_problems(problems)
    _announce(plan, job)
    job.forecast.started = started
    job.forecast.scored_images = timing.scored_images(plan.splits, plan.recipe)

    fitted = trainer.fit(plan, job)

    late_problems = as_problems(job.unreadable)
    reporter.note_problems(late_problems)
    _note_limits_of_score(fitted, plan, problems, reporter)
    result = _result(fitted, plan, stored.manifest, job, problems + late_problems)

    def results_so_far() -> StoredResults:
        seconds = job.seconds_before + time.perf_counter() - started
        return StoredResults(replace(result, seconds=seconds), fitted.findings)

    def save() -> None:
        card = fitted.model.card.changed(trained_on=training_record.packed(stored.trained_on))
        card = card.with_windowing(stored.manifest.windowing)
        file.save(replace(fitted.model, card=card), run.model)
        if fitted.predictions:
            write_atomically(run.predictions, csv_file(fitted.predictions))
        page = render.run_page(run.folder.name, stored, results_so_far(), job.history)
        write_atomically(run.report, page)
        run.save_results(results_so_far())  # last, because it marks the run as finished

    job.runtime.group.lead(save)


def _announce(plan: TrainingPlan[Any], job: Job[Any]) -> None:
    """Tell the user how the data was divided, and what will be trained."""
    recipe, data, note = plan.recipe, plan.data, job.reporter.note
    group_count = groups.count(data.checked.dataset)
    if group_count:
        note(
            f"The images are in {counted(group_count, 'group')}. "
            "No split that is made here divides a group."
        )
        groups.note_sizes(data.checked.dataset, job.reporter)
    left_out = data.division.left_out
    if left_out:
        note(
            f"Left out {counted(len(left_out), 'training image')}, such as {left_out[0]}: each is "
            "a copy of a scored image, or in a group with one."
        )
    if data.held_out:
        note(
            f"Holding out {counted(len(data.held_out), 'image')} for validation, "
            "as validation.json lists."
        )
    for keyword, fingerprint in plan.fingerprints.items():
        note(f"The {keyword} is your own, {fingerprint.name}.")
    weights = "its trained" if plan.start else "random"
    if "model" in plan.fingerprints:  # the function may have loaded some
        weights = "its function's"
    images, classes = counted(len(plan.splits.train), "image"), plan.splits.classes
    note(
        f"Training {recipe.model} from {weights} weights by the recipe {recipe.name}, "
        f"on {images} of {counted(len(classes), 'class')} ({listing(classes, 3)}): "
        f"{plan.length_in_words()}, on {job.runtime.device} in {job.runtime.precision}."
    )


def _note_limits_of_score(
    fitted: Fitted, plan: TrainingPlan[Any], problems: list[Problem], reporter: Reporter
) -> None:
    """Say if no new image was scored, and what the score is without twins of training images."""
    meant_to_hold_out = plan.recipe.data.validation or plan.data.division.unscored
    if fitted.evaluation.split == "train" and meant_to_hold_out:
        reporter.note(
            "No image could be held out, so there is no score for new images. That takes labelled "
            "images that the model has not learnt, from several products, patients or scenes."
        )
    lookalikes = [problem.path for problem in problems if problem.kind == "lookalike"]
    if not (lookalikes and fitted.evaluate_without):
        return
    others = fitted.evaluate_without(lookalikes)
    if others and others.images < fitted.evaluation.images:
        score = registry.named(fitted.evaluation.task).score_text(others)
        reporter.note(
            f"On the {counted(others.images, 'scored image')} with no twin in training, "
            f"the model has {score}."
        )


def _result(
    fitted: Fitted,
    plan: TrainingPlan[Any],
    manifest: Manifest,
    job: Job[Any],
    problems: list[Problem],
) -> TrainResult:
    """Return the run's result, but for its `seconds`, which are still passing."""
    evaluation = replace(
        fitted.evaluation,
        problems=problems,
        unknown_classes=plan.splits.unknown.get(fitted.evaluation.split, {}),
        notes=job.reporter.notes,
        report=str(job.run.report),
    )
    card = fitted.model.card
    return TrainResult(
        **vars(evaluation),
        run=str(job.run.folder),
        architecture=card.architecture,
        design=card.detection.design if card.detection else None,
        recipe=plan.recipe.name,
        steps=plan.recipe.schedule.steps if fitted.steps is None else fitted.steps,
        seconds=0,
        images_per_second=fitted.images_per_second,
        device=manifest.device,
        precision=manifest.precision,
        backend=manifest.backend,
        stages=fitted.stages,
        stage=fitted.stage,
        label_errors=fitted.label_errors,
        estimated_label_errors=fitted.estimated_label_errors,
    )
