"""From finished runs to a study's figures."""

import itertools
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from resnetkit.core.errors import ResnetkitError, listing
from resnetkit.core.progress import Reporter
from resnetkit.data.dataset import Dataset, Split
from resnetkit.data.splitting import relabel
from resnetkit.results.runs import Run
from resnetkit.results.studies import NetworkResult, Point, Trial
from resnetkit.runtime import Runtime
from resnetkit.studies import probes, published
from resnetkit.tasks import registry
from resnetkit.tasks.classification import scratch
from resnetkit.tasks.classification.context import NETWORK_PHASE
from resnetkit.tasks.classification.settings import ClassifierRecipe
from resnetkit.tasks.splits import divide
from resnetkit.workflows.models import classifier_of, load_classifier

LAST_SHARE = 0.1  # of the steps, over which the final training error is taken
LEARNT_BELOW = (
    0.8  # a network has learnt if its training error is under this share of the error of guessing
)


def measure(
    study: str, runs: Sequence[Run], dataset: Dataset, runtime: Runtime, reporter: Reporter
) -> NetworkResult:
    """One network's figures, as means over its runs."""
    trials, curves = [], []
    layers: dict[str, list[list[float]]] = {
        "responses": [],
        "gradients": [],
        "initial_gradients": [],
    }
    for run in runs:
        plan, result, model = run.plan(), run.results().result, load_classifier(run.model, reporter)
        task, recipe = registry.named(model.card.task), ClassifierRecipe.from_flat(plan.settings)
        images = divide(dataset, plan.held_out if study != "responses" else [])
        name, scored = images.final
        if study in ("responses", "figures"):
            layers["responses"].append(probes.responses(model, scored, runtime))
        if study == "gradients":
            train, _ = relabel(images.train, images.classes, model.card.classes)
            initial = replace(
                model, network=scratch.initial_network(recipe, len(model.card.classes))
            )
            layers["gradients"].append(probes.gradients(model, train, runtime))
            layers["initial_gradients"].append(probes.gradients(initial, train, runtime))
        elif (
            study != "responses" and not model.card.spec.small_images
        ):  # Tables 2 and 3 compare ten-crop errors
            evaluator = task.evaluator(classifier_of(model, runtime, "ten-crop"))
            per_image = evaluator.run(
                name,
                relabel(scored, images.classes, model.card.classes)[0],
                runtime.group,
                reporter,
            )
            result = replace(result, **vars(evaluator.summarise(name, per_image)))
        history = [line for line in run.metrics() if line.phase == NETWORK_PHASE]
        curves.append([Point(line.step, line.train_error, line.error) for line in history])
        train_error, steps = _final_training_error(curves[-1])
        response = statistics.fmean(layers["responses"][-1]) if layers["responses"] else None
        seen = steps * min(recipe.data.batch_size, len(images.train))
        error = 1 - task.score(result)
        trials.append(
            Trial(str(run.folder), recipe.seed, train_error, seen, error, result.images, response)
        )
    spec, mean_train_error = (
        model.card.spec,
        statistics.fmean(trial.train_error for trial in trials),
    )
    paper_error, paper_source = published.error(spec.name)
    return NetworkResult(
        model=spec.name,
        kind=spec.kind,
        depth=spec.depth,
        parameters=sum(parameter.numel() for parameter in model.network.parameters()),
        steps=recipe.schedule.steps,
        split=result.split,
        protocol=result.protocol,
        train_error=mean_train_error,
        learnt=mean_train_error <= LEARNT_BELOW * _guessing_error(images.train),
        error=statistics.fmean(trial.error for trial in trials),
        response=_mean(trial.response for trial in trials),
        paper_error=paper_error,
        paper_source=paper_source,
        trials=trials,
        curve=[
            Point(
                at[0].step, statistics.fmean(p.train_error for p in at), _mean(p.error for p in at)
            )
            for at in zip(*curves, strict=False)  # seeds can hold out a few images more or fewer
        ],
        **{key: np.mean(values, 0).tolist() if values else None for key, values in layers.items()},
    )


def _guessing_error(split: Split) -> float:
    """The error of always answering with the commonest label."""
    return 1 - int(np.unique(split.labels, axis=0, return_counts=True)[1].max()) / len(split)


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else None


def _final_training_error(curve: Sequence[Point]) -> tuple[float, int]:
    """On augmented batches, like the paper's curves; and the number of steps that it covers."""
    spans = itertools.pairwise([0, *(point.step for point in curve)])
    last = [
        (point.train_error, end - start)
        for point, (start, end) in zip(curve, spans, strict=True)
        if end > (1 - LAST_SHARE) * curve[-1].step
    ]
    errors, steps = zip(*last, strict=True)
    return statistics.fmean(errors, steps), sum(steps)


def grouped(runs: Sequence[Run]) -> list[list[Run]]:
    """Runs of one architecture are repeats of each other, provided that they differ only in the seed."""
    groups: dict[str, list[Run]] = {}
    for run in {run.folder.resolve(): run for run in runs}.values():
        run.plan()  # refuses what is not a run folder
        groups.setdefault(run.results().result.architecture, []).append(run)
    for name, group in groups.items():
        if (
            len(
                {
                    str(registry.recipe_of(run.plan()).model_dump(exclude={"seed", "execution"}))
                    for run in group
                }
            )
            > 1
        ):
            raise ResnetkitError(
                f"{listing(run.folder for run in group)} are all {name}, but differ in more than the seed, so they "
                "cannot be averaged. Give one of them."
            )
    return list(groups.values())
