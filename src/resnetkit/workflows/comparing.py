"""Scoring several runs on the same images, and saying which is better."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from resnetkit import runtime
from resnetkit.config.hardware import Hardware
from resnetkit.config.own_functions import Function
from resnetkit.config.reading import ReadOptions
from resnetkit.core.errors import ResnetkitError, counted, listing
from resnetkit.core.progress import Reporter
from resnetkit.data import classes as class_names
from resnetkit.data.dataset import Data
from resnetkit.data.splitting import relabel
from resnetkit.results import Evaluation, ReportResult
from resnetkit.results.runs import Run
from resnetkit.runtime.group import ProcessGroup
from resnetkit.tasks import registry
from resnetkit.tasks.evaluation import Evaluator, PerImage
from resnetkit.tasks.protocol import Task
from resnetkit.workflows import loading, scoring, shared_images, significance
from resnetkit.workflows.shared_images import ComparedRun, SharedImages


@dataclass(frozen=True)
class _ScoredRun:
    """One run's answers on the shared images."""

    name: str
    evaluator: Evaluator[Any, Any]
    per_image: PerImage[Any]
    result: Evaluation


def compare(
    folders: Sequence[Run],
    data: Data | None,
    read_options: ReadOptions,
    group_pattern: str | None,
    hardware: Hardware,
    reporter: Reporter,
    network: Function | None = None,
) -> ReportResult:
    """Score the runs on `data`, or on what they held out, and return a verdict with no page yet."""
    plans = [folder.plan() for folder in folders]
    task_names = list(dict.fromkeys(plan.manifest.task for plan in plans))
    if len(task_names) > 1:
        raise ResnetkitError(
            f"Runs of the tasks {' and '.join(task_names)} have no score in common."
        )
    task, processes = registry.named(task_names[0]), runtime.start(hardware).group
    runs, evaluators = [], []
    for folder, plan in zip(folders, plans, strict=True):
        name = str(folder.folder)
        predictor = loading.open_predictor([name], hardware, reporter, network=network)
        evaluators.append(task.torch_side().evaluator(predictor))
        runs.append(ComparedRun(name, plan, predictor.card, folder.results().result.problems))

    shared = shared_images.choose(runs, data, read_options, group_pattern, reporter)
    scored = _score_all(runs, evaluators, shared, hardware.workers, processes, reporter)
    reporter.note_problems(scored[0].result.problems)

    report = _verdict(task, scored, reporter)
    report = _with_missing_classes(report, runs, shared)
    verdict = report.verdict
    if shared.unverified:
        verdict = (
            f"{verdict} It cannot be told whether {listing(shared.unverified)} trained on these "
            "images."
        )
    return replace(report, verdict=verdict, evaluations=[run.result for run in scored])


def _score_all(
    runs: Sequence[ComparedRun],
    evaluators: Sequence[Evaluator[Any, Any]],
    shared: SharedImages,
    workers: int,
    processes: ProcessGroup,
    reporter: Reporter,
) -> list[_ScoredRun]:
    """Score every run on those of the shared images that all can read, in the same groups."""
    images = shared.split.windowed(runs[0].card.windowing)
    if any(scoring.finds_twins(run.plan) for run in runs):
        images = scoring.caching_miniatures(images)
    answers = []
    for evaluator in evaluators:
        evaluator.also_score(shared.classes)
        for_run = images
        if evaluator.card.windowing != runs[0].card.windowing:
            for_run = shared.split.windowed(evaluator.card.windowing)
        relabelled, _ = relabel(for_run, shared.classes, evaluator.card.classes)
        answers.append(evaluator.run(shared.name, relabelled, processes, reporter))

    readable = set.intersection(*(set(per_image.split.names) for per_image in answers))
    images = scoring.with_twins(images.where(images.among(readable)), workers, processes, reporter)
    scored = []
    for run, evaluator, per_image in zip(runs, evaluators, answers, strict=True):
        per_image = per_image.where(per_image.split.among(readable))
        per_image = replace(per_image, split=replace(per_image.split, groups=images.groups))
        result = evaluator.summarise(shared.name, per_image)
        scored.append(_ScoredRun(run.name, evaluator, per_image, result))
    return scored


def _verdict(task: Task, scored: Sequence[_ScoredRun], reporter: Reporter) -> ReportResult:
    """Say whether the run with the highest score is better. It has to beat every other one."""
    best, *others = sorted(scored, key=lambda run: -task.score(run.result))
    best_score, images = task.score_text(best.result), counted(best.result.images, "image")
    if best.result.groups:
        images += f" in {counted(best.result.groups, 'group')}"
    if not others:
        return ReportResult(out="", verdict=f"{best.name} has {best_score} on {images}.")

    best_parts = _score_parts(task, best, reporter)
    p_values = [
        significance.p_value(best_parts - _score_parts(task, run, reporter)) for run in others
    ]
    too_close = [run for run, p in zip(others, p_values, strict=True) if p >= significance.LEVEL]
    rivals = too_close or others
    names = " and ".join(run.name for run in rivals)
    scores = " and ".join(task.score_text(run.result) for run in rivals)
    if too_close:
        opening, better = f"{best.name} and {names} are too close to call", None
    else:
        opening, better = f"{best.name} is better than {names}", best.name
    p_value = max(p_values)
    verdict = (
        f"{opening}: {best_score} against {scores}, on the same {images} ({_p_in_words(p_value)})."
    )
    return ReportResult(out="", verdict=verdict, better=better, p_value=p_value)


def _p_in_words(p_value: float) -> str:
    if p_value < 0.001:
        return "p < 0.001"
    return f"p = {p_value:.3f}" if p_value < 0.1 else f"p = {p_value:.2f}"


def _score_parts(task: Task, run: _ScoredRun, reporter: Reporter) -> np.ndarray:
    """Return the run's score as a sum of independent parts, which `significance` can test."""
    groups = run.per_image.split.group_numbers
    image_scores = run.evaluator.image_scores(run.per_image)
    if image_scores is not None:
        return significance.parts_of_mean(image_scores, groups)
    done, total = itertools.count(1), significance.block_count(groups) + 1

    def score_of(keep: np.ndarray) -> float:
        reporter.advance("testing the difference", next(done), total)
        if not keep.any():
            return 0
        try:
            return task.score(run.evaluator.evaluate("", run.per_image.where(keep)))
        except ResnetkitError:  # these images hold nothing to score
            return 0

    return significance.parts_by_jackknife(score_of, groups)


def _with_missing_classes(
    report: ReportResult, runs: Sequence[ComparedRun], shared: SharedImages
) -> ReportResult:
    """Add to the verdict which run lacks which classes.

    Having fewer classes to choose from is an advantage. So such a run cannot be called better,
    unless the classes that it lacks are among the images.
    """
    with_images = list(itertools.compress(shared.classes, shared.split.counts(len(shared.classes))))
    all_classes = list(dict.fromkeys(itertools.chain(*(run.card.classes for run in runs))))
    verdict = report.verdict
    for run in runs:
        lacking = class_names.missing(all_classes, run.card.classes)
        untested = class_names.missing(lacking, with_images)
        if untested and run.name == report.better:
            verdict = (
                f"No run is called better: {run.name} scores highest, but it lacks "
                f"{listing(untested)}, of which these images have none. Give --data with images "
                "of every class."
            )
            return replace(report, verdict=verdict, better=None)
        if lacking:
            effect = "" if untested else ", which counts against it"
            verdict = f"{verdict} {run.name} lacks {listing(lacking)}{effect}."
    return replace(report, verdict=verdict)
