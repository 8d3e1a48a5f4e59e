"""From finished runs to a study's result, with its caveats, its plots and its page.

The runs are the user's, or the full CIFAR-10 runs whose measurements come with the package.
Drawing those takes no torch, so this imports none.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from resnetkit.config import architectures
from resnetkit.config.architectures import Architecture
from resnetkit.config.recipes import RecipeContext
from resnetkit.core.files import read_json, write_atomically, write_json
from resnetkit.core.progress import Reporter
from resnetkit.core.short_paths import ShortPaths
from resnetkit.data.classes import CIFAR_10
from resnetkit.data.dataset import Dataset
from resnetkit.reports import render, study_plots
from resnetkit.results.runs import Run
from resnetkit.results.studies import NetworkResult, StudyResult
from resnetkit.studies import claims, own_candidates, plain_words
from resnetkit.studies.experiments import EXPERIMENTS
from resnetkit.studies.own_candidates import OWN_KIND, OwnCandidate
from resnetkit.tasks.classification import recipes
from resnetkit.tasks.classification.recipes import ClassifierRecipe

ONE_SEED = (
    "Each network was trained once, so the verdicts do not allow for the spread between seeds."
)
# A run may change these and still follow the paper's recipe. Length and size are checked apart.
NEUTRAL_SETTINGS = {
    "name",
    "model",
    "seed",
    "steps",
    "epochs",
    "size",
    "evaluations",
    "validation",
    "check_limit",
    "micro_batch",
    *ClassifierRecipe.keys_of("execution"),
}

# benchmarks/package_runs.py writes the measurements, and each network's weights.
PACKAGED_STUDY = "figures"
PACKAGED_MEASUREMENTS = Path(__file__).with_name("cifar10_runs.json")
PACKAGED_SOURCE = (
    "These are the runs that come with resnetkit, by the paper's recipe at full length. "
    "Nothing was trained now."
)
PACKAGED_NOTES = (
    "The curve of cifar-resnet20 was read back from a plot of its run, "
    "and lacks about one training error in eight.",
    "cifar-plain56 was scored in bf16. In fp32 it gets four more test images right.",
)


def conclude(
    name: str,
    networks: list[NetworkResult],
    runs_by_network: list[list[Run]],
    dataset: Dataset,
    out: Path,
    reporter: Reporter,
    own: Sequence[OwnCandidate] = (),
) -> StudyResult:
    """Judge the claims of the study `name` by its measurements, and write the result into `out`.

    `networks` includes the user's `own`, and `runs_by_network` has only the paper's.
    """
    all_runs = list(itertools.chain.from_iterable(runs_by_network))
    papers_networks = [network for network in networks if network.kind != OWN_KIND]
    judged = list(EXPERIMENTS[name].claims(papers_networks))
    own_claims = list(own_candidates.claims(own, networks))
    departures = departures_from_the_paper(all_runs, dataset)
    caveats = list(departures.sentences)
    if any(len(runs) == 1 for runs in runs_by_network):
        caveats.append(ONE_SEED)
    caveats += _runs_on_other_data(all_runs, dataset)
    if not _are_comparable(all_runs):
        judged = [replace(claim, verdict="unclear") for claim in judged]
        caveats.append(
            "The runs differ in data, steps or batch size, so no claim is judged, "
            "and each error is its own run's."
        )
    # Only CIFAR-10 has a test split with labels, and one protocol in both papers.
    if set(caveats) <= {ONE_SEED} and all(network.split == "test" for network in networks):
        caveats = claims.gaps_to_the_paper(networks) + caveats

    result = StudyResult(
        out=str(out),
        study=name,
        data=dataset.path.resolve().name,
        report=str(out / f"{name}.html"),
        shortened=departures.shortened,
        conclusion=plain_words.conclusion(judged, caveats, own_claims),
        claims=judged,
        own_claims=own_claims,
        results=networks,
        notes=reporter.notes,
    )
    _write(result)
    return result


def conclude_from_packaged_runs(out: Path) -> StudyResult:
    """Judge the claims by the measurements in the package, and write the result into `out`."""
    networks = read_json(PACKAGED_MEASUREMENTS, list[NetworkResult])
    judged = list(EXPERIMENTS[PACKAGED_STUDY].claims(networks))
    caveats = [*claims.gaps_to_the_paper(networks), PACKAGED_SOURCE]
    if any(len(network.trials) == 1 for network in networks):
        caveats.append(ONE_SEED)
    result = StudyResult(
        out=str(out),
        study=PACKAGED_STUDY,
        data="cifar10",
        report=str(out / f"{PACKAGED_STUDY}.html"),
        shortened=False,
        conclusion=plain_words.conclusion(judged, caveats),
        claims=judged,
        results=networks,
        notes=list(PACKAGED_NOTES),
    )
    _write(result, footnotes=PACKAGED_NOTES)
    return result


def _write(result: StudyResult, footnotes: Sequence[str] = ()) -> None:
    """Write the result's JSON, plots and page."""
    experiment = EXPERIMENTS[result.study]
    plots = study_plots.of_study(result)
    page = render.study_page(
        result,
        experiment.question,
        plain_words.opening(result),
        experiment.source,
        experiment.quotes,
        plots,
        footnotes,
    )
    out = Path(result.out)
    write_json(out / f"{result.study}.json", result)
    for plot in plots:
        write_atomically(out / f"{plot.name}.svg", plot.svg)
    write_atomically(Path(result.report), page)


# Caveats


@dataclass(frozen=True)
class Departures:
    """How some runs differ from the paper's experiment."""

    shortened: bool
    sentences: list[str]


def departures_from_the_paper(runs: Sequence[Run], dataset: Dataset) -> Departures:
    """Compare the runs' length, settings and data with the paper's."""
    train_images = len(dataset.splits.get("train") or ()) or dataset.size
    shortened_steps = []  # for each short run, its steps and the paper's
    changed_settings: set[str] = set()
    has_other_data = False
    for run in runs:
        plan = run.plan()
        architecture = architectures.parse(run.results().result.architecture)
        recipe = ClassifierRecipe.from_flat(plan.settings)
        paper = _papers_recipe(architecture, train_images - len(plan.held_out), dataset.mirrorable)
        if _is_shorter(recipe, paper):
            shortened_steps.append((recipe.schedule.steps, paper.schedule.steps))
        changed_settings |= _changed_settings(recipe, paper, architecture)
        if not _is_papers_data(architecture, dataset.classes, train_images):
            has_other_data = True

    sentences = []
    if shortened_steps:
        steps, full_steps = min(shortened_steps)
        sentences.append(
            f"The schedule was shortened to {steps:,} of {full_steps:,} steps. Deeper networks "
            "start more slowly, so a short run can reverse the order of a full one."
        )
    if changed_settings:
        keys = ", ".join(sorted(changed_settings))
        sentences.append(f"These settings are not the paper's: {keys}.")
    if has_other_data:
        sentences.append(
            "The paper's errors are on CIFAR-10 and ImageNet, "
            "and do not compare with those on this data."
        )
    return Departures(bool(shortened_steps), sentences)


def _papers_recipe(architecture: Architecture, images: int, mirrorable: bool) -> ClassifierRecipe:
    context = RecipeContext(
        architecture=architecture,
        images=images,
        side=None,
        fixed_size=None,
        mirrorable=mirrorable,
        accelerated=False,
        device_memory=0,
    )
    return recipes.resolve({"name": "paper", "model": architecture.name}, context)


def _is_shorter(recipe: ClassifierRecipe, paper: ClassifierRecipe) -> bool:
    if recipe.schedule.epochs and paper.schedule.epochs:
        return recipe.schedule.epochs < paper.schedule.epochs
    return recipe.schedule.steps < paper.schedule.steps


def _changed_settings(
    recipe: ClassifierRecipe, paper: ClassifierRecipe, architecture: Architecture
) -> set[str]:
    papers_settings = paper.flat()
    changed = {key for key, value in recipe.flat().items() if value != papers_settings[key]}
    changed -= NEUTRAL_SETTINGS
    # The CIFAR networks take images at whatever size the data has.
    if not architecture.small_images and recipe.data.size != paper.data.size:
        changed.add("size")
    return changed


def _is_papers_data(architecture: Architecture, classes: Sequence[str], train_images: int) -> bool:
    """Whether the data looks like CIFAR-10 or ImageNet, whichever the paper trains this on."""
    if architecture.small_images:
        return classes == CIFAR_10 and train_images == 50_000
    return len(classes) == 1000 and train_images > 1_200_000


def _runs_on_other_data(runs: Sequence[Run], dataset: Dataset) -> list[str]:
    """Return a sentence on the runs that were not trained on `dataset`, if there are any."""
    fingerprint = dataset.fingerprint()
    others = [run for run in runs if run.plan().manifest.listing != fingerprint]
    if not others:
        return []
    example = ShortPaths().path(str(others[0].folder))
    return [f"{len(others)} of the runs were trained on other data than this, {example} for one."]


def _are_comparable(runs: Sequence[Run]) -> bool:
    """Whether all the runs have the same data, steps and batch size."""
    conditions = set()
    for run in runs:
        plan = run.plan()
        conditions.add((plan.manifest.listing, plan.settings["steps"], plan.settings["batch_size"]))
    return len(conditions) == 1
