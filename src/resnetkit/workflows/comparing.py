"""Scoring several runs on the same images, and saying which is better."""

import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from resnetkit import runtime
from resnetkit.config.hardware import Hardware
from resnetkit.config.reading import ReadOptions
from resnetkit.core.errors import ResnetkitError, counted, listing
from resnetkit.core.progress import Reporter
from resnetkit.data import classes as class_names
from resnetkit.data.dataset import Data
from resnetkit.data.splitting import relabel
from resnetkit.results import Evaluation, ReportResult
from resnetkit.results.runs import Run
from resnetkit.tasks import registry
from resnetkit.tasks.evaluation import Evaluator, PerImage
from resnetkit.tasks.protocol import Task
from resnetkit.workflows import loading, scoring, shared_images, significance


def compare(
    runs: Sequence[Run],
    data: Data | None,
    read_options: ReadOptions,
    group_pattern: str | None,
    hardware: Hardware,
    reporter: Reporter,
) -> ReportResult:
    """The result has no page yet."""
    names, plans = [str(run.folder) for run in runs], [run.plan() for run in runs]
    if len(tasks := list(dict.fromkeys(plan.manifest.task for plan in plans))) > 1:
        raise ResnetkitError(f"Runs of the tasks {' and '.join(tasks)} have no score in common.")
    task, processes = registry.named(tasks[0]), runtime.start(hardware).group
    evaluators = [
        task.torch_side().evaluator(loading.open_predictor([name], hardware, reporter))
        for name in names
    ]
    cards = [evaluator.predictor.card for evaluator in evaluators]
    entrants = list(
        map(
            shared_images.Entrant,
            names,
            plans,
            cards,
            (run.results().result.problems for run in runs),
        )
    )
    shared = shared_images.choose(entrants, data, read_options, group_pattern, reporter)
    images, answers = shared.split, []
    if any(map(scoring.finds_twins, plans)):
        images = scoring.caching_miniatures(images)
    for evaluator in evaluators:
        evaluator.also_score(shared.classes)
        own_images = relabel(images, shared.classes, evaluator.card.classes)[0]
        answers.append(evaluator.run(shared.name, own_images, processes, reporter))
    readable = set.intersection(*(set(own.split.names) for own in answers))
    twin_groups = scoring.with_twins(
        images.where(images.among(readable)), hardware.workers, processes, reporter
    ).groups
    answers = [own.where(own.split.among(readable)) for own in answers]
    answers = [replace(own, split=replace(own.split, groups=twin_groups)) for own in answers]
    results = [
        evaluator.summarise(shared.name, own)
        for evaluator, own in zip(evaluators, answers, strict=True)
    ]
    reporter.note_problems(results[0].problems)
    best, *others = sorted(range(len(runs)), key=lambda at: -task.score(results[at]))
    parts = [
        _parts(task, *pair, reporter) for pair in zip(evaluators, answers, strict=True) if others
    ]
    p_values = {at: significance.p_value(parts[best] - parts[at]) for at in others}
    compared = _with_verdict(task, names, results, best, p_values)
    scored = list(itertools.compress(shared.classes, shared.split.counts(len(shared.classes))))
    compared = _with_missing_classes(compared, names, [card.classes for card in cards], scored)
    if shared.unverified:
        doubt = f"It cannot be told whether {listing(shared.unverified)} trained on these images."
        return replace(compared, verdict=f"{compared.verdict} {doubt}")
    return compared


def _with_missing_classes(
    compared: ReportResult,
    names: Sequence[str],
    classes: Sequence[Sequence[str]],
    scored: Sequence[str],
) -> ReportResult:
    """Add to the verdict which run lacks which classes. `classes` are each run's, and `scored` have images.

    Having fewer classes to choose from is an advantage, so it cannot win unless those classes are among the images.
    """
    every_class = list(dict.fromkeys(name for own in classes for name in own))
    verdict, better = compared.verdict, compared.better
    for name, own in zip(names, classes, strict=True):
        if not (lacking := class_names.missing(every_class, own)):
            continue
        untested = class_names.missing(lacking, scored)
        if name == better and untested:
            refusal = (
                f"No run is called better: {name} scores highest, but it lacks {listing(untested)}, of which these "
                "images have none. Give --data with images of every class."
            )
            return replace(compared, verdict=refusal, better=None)
        verdict = f"{verdict} {name} lacks {listing(lacking)}{'.' if untested else ', which counts against it.'}"
    return replace(compared, verdict=verdict)


def _parts(
    task: Task, evaluator: Evaluator[Any, Any], answers: PerImage[Any], reporter: Reporter
) -> np.ndarray:
    groups, done = answers.split.group_numbers, itertools.count(1)
    if (image_scores := evaluator.image_scores(answers)) is not None:
        return significance.parts_of_mean(image_scores, groups)

    def score(keep: np.ndarray) -> float:
        reporter.advance("testing the difference", next(done), significance.block_count(groups) + 1)
        with contextlib.suppress(ResnetkitError):  # these images may hold nothing to score
            return task.score(evaluator.evaluate("", answers.where(keep))) if keep.any() else 0
        return 0

    return significance.parts_by_jackknife(score, groups)


def _with_verdict(
    task: Task,
    names: Sequence[str],
    results: list[Evaluation],
    best: int,
    p_values: dict[int, float],
) -> ReportResult:
    """`p_values` has the other runs, the best first. To be called better, `best` has to beat every one of them."""
    first, own = results[best], task.score_text(results[best])
    images = counted(first.images, "image") + (
        f" in {counted(first.groups, 'group')}" if first.groups else ""
    )
    if not p_values:
        return ReportResult(
            out="", verdict=f"{names[best]} has {own} on {images}.", evaluations=results
        )
    p_value, close = (
        max(p_values.values()),
        [at for at, p in p_values.items() if p >= significance.LEVEL],
    )
    rivals = " and ".join(names[at] for at in close or p_values)
    theirs = " and ".join(task.score_text(results[at]) for at in close or p_values)
    opening = (
        f"{names[best]} and {rivals} are too close to call"
        if close
        else f"{names[best]} is better than {rivals}"
    )
    chance = "p < 0.001" if p_value < 0.001 else f"p = {p_value:.{3 if p_value < 0.1 else 2}f}"
    verdict = f"{opening}: {own} against {theirs}, on the same {images} ({chance})."
    better = None if close else names[best]
    return ReportResult(
        out="", verdict=verdict, better=better, p_value=p_value, evaluations=results
    )
