"""Running a study: choosing the networks, training each, and measuring them."""

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from resnetkit.backends import choosing
from resnetkit.config import architectures
from resnetkit.config import settings as setting_parser
from resnetkit.config.own_functions import OwnFunctions
from resnetkit.config.recipes import Settings
from resnetkit.core.errors import Interrupted, ResnetkitError, listing
from resnetkit.core.progress import Progress, ProgressCallback, Reporter
from resnetkit.data.dataset import Dataset
from resnetkit.results.runs import Run
from resnetkit.results.studies import NetworkResult, StudyResult
from resnetkit.runtime import forked_rng
from resnetkit.runtime.group import ProcessGroup
from resnetkit.studies import measuring, own_candidates
from resnetkit.studies.concluding import conclude
from resnetkit.studies.folder import StudyFolder
from resnetkit.studies.own_candidates import OwnCandidate
from resnetkit.studies.request import StudyRequest
from resnetkit.tasks import registry
from resnetkit.workflows import reading, training
from resnetkit.workflows.models import require_classification
from resnetkit.workflows.training_request import TrainRequest

MAX_DEPTH_DIGITS = 9


def run(request: StudyRequest, progress: ProgressCallback | None) -> StudyResult:
    """Train whichever of the study's runs are unfinished, and write its result."""
    assert request.data is not None
    # Under torchrun every process trains, but only the leader touches the folder.
    reporter = Reporter(progress)
    runtime = choosing.start_runtime(request.hardware, reporter, distributed=True, training=True)
    group = runtime.group
    reporter.callback = progress if group.leader else None
    folder = StudyFolder(group.decide(request.folder_name, str))
    settings = group.decide(
        lambda: folder.settings_for_runs(request.settings, request.resume), Settings
    )
    task, dataset = reading.open_data(request.data, None, request.read_options, reporter)
    require_classification(
        task,
        f"Studies compare classifiers, and {dataset.path} has boxes. "
        "Give cifar10 or class folders.",
    )

    started_seeds = group.decide(folder.started_seeds, dict[str, int])
    models = [] if request.existing_runs else _models_to_train(request, dataset, started_seeds)
    # Resuming without --seeds must not write a result with fewer runs over one with more.
    seeds = request.seeds or max((started_seeds.get(model, 1) for model in models), default=1)
    runs_by_network = _group_by_network(request.existing_runs)
    for model in models:
        runs_by_network.append([folder.run(model, seed) for seed in range(seeds)])

    own = own_candidates.candidates(request.own, _resnet_of_each_depth(models))
    _note_absent_candidates(started_seeds, own, reporter)

    group.lead(lambda: folder.save_settings(settings))
    # Seed by seed, so that a study that is stopped early has whole rounds. The user's own go
    # first and then the deepest, so that a mistake or a lack of memory shows at once.
    own_by_name = {candidate.name: candidate for candidate in own}
    names = [*models, *own_by_name]
    for seed in range(seeds):
        for name in reversed(names):
            first, this = folder.run(names[-1], seed), folder.run(name, seed)
            inherited = group.decide(functools.partial(_inherited_settings, first, this), Settings)
            run_settings = {"seed": seed, "name": "paper", **inherited, **settings}
            _train(request, folder, name, run_settings, own_by_name.get(name), reporter)

    leader_alone = replace(runtime, group=ProcessGroup())

    def measure_and_write() -> StudyResult:
        networks: list[NetworkResult] = []
        for runs in runs_by_network:
            reporter.advance("measuring", len(networks), len(runs_by_network))
            networks.append(
                measuring.measure(request.experiment, runs, dataset, leader_alone, reporter)
            )
        for candidate in own:
            runs = [folder.run(candidate.name, seed) for seed in range(seeds)]
            networks.append(
                measuring.measure_own(
                    request.experiment, candidate, runs, dataset, leader_alone, reporter
                )
            )
        return conclude(
            request.name, networks, runs_by_network, dataset, folder.path, reporter, own
        )

    with forked_rng(runtime.device), leader_alone.applied():
        return group.decide(measure_and_write, StudyResult)


def _models_to_train(
    request: StudyRequest, dataset: Dataset, started_seeds: Mapping[str, int]
) -> list[str]:
    """Return the names of the study's networks, the shallowest first.

    Small images take the CIFAR family. Photos take the ImageNet family, if it has the depths.
    """
    experiment = request.experiment
    depths: Sequence[int] = _parse_depths(request.depths)
    cifar = dataset.small_images or not set(depths) <= set(architectures.IMAGENET_DEPTHS)
    if not depths:
        depths = experiment.cifar_depths if cifar else experiment.imagenet_depths

    family = "cifar-" if cifar else ""
    highways = {depth: f"{family}highway{depth}" for depth in depths}
    # Resuming without --highway must not write a result that lacks the highway networks.
    had_highway = any(name in started_seeds for name in highways.values())
    names = []
    for depth in depths:
        names += experiment.names(depth, cifar)
        if experiment.takes_highway and (request.highway or had_highway):
            names.append(highways[depth])
    return [architectures.parse(name).name for name in names]


def _resnet_of_each_depth(models: Sequence[str]) -> dict[int, str]:
    """Return the first residual network of each depth."""
    resnets: dict[int, str] = {}
    for architecture in map(architectures.parse, models):
        if architecture.kind == "resnet":
            resnets.setdefault(architecture.depth, architecture.name)
    return resnets


def _note_absent_candidates(
    started: Collection[str], own: Sequence[OwnCandidate], reporter: Reporter
) -> None:
    given = {candidate.name for candidate in own}
    absent = sorted(name for name in started if own_candidates.is_own(name) and name not in given)
    if absent:
        reporter.note(
            f"The runs of {listing(absent)} are kept, but are left out of this result, "
            "since their functions were not given."
        )


def _parse_depths(depths: str | Sequence[int] | None) -> list[int]:
    """Return the distinct numbers in `--depths`, in order."""
    if isinstance(depths, str):
        words = depths.replace(",", " ").split()
    else:
        words = [str(depth) for depth in depths or ()]
    if not all(word.isdecimal() and len(word) <= MAX_DEPTH_DIGITS for word in words):
        raise ResnetkitError(f"--depths takes numbers of layers, such as 20,56, not '{depths}'.")
    return sorted({int(word) for word in words})


def _group_by_network(runs: Sequence[Run]) -> list[list[Run]]:
    """Group the user's runs by architecture. Those of a group may differ only in the seed."""
    distinct_runs = {run.folder.resolve(): run for run in runs}
    groups: dict[str, list[Run]] = {}
    for run in distinct_runs.values():
        run.plan()  # refuses what is not a run folder
        groups.setdefault(run.results().result.architecture, []).append(run)
    for architecture, group in groups.items():
        recipes = [_recipe_without_seed(run) for run in group]
        if any(recipe != recipes[0] for recipe in recipes):
            raise ResnetkitError(
                f"{listing(run.folder for run in group)} are all {architecture}, but differ in "
                "more than the seed, so they cannot be averaged. Give one of them."
            )
    return list(groups.values())


def _recipe_without_seed(run: Run) -> dict[str, object]:
    return registry.recipe_of(run.plan()).model_dump(exclude={"seed", "execution"})


def _inherited_settings(first: Run, new: Run) -> Settings:
    """Return what a new run takes from the first run of its seed, in place of finding it out again.

    Whether flips keep the labels depends only on the images and the seed. If they do not, the run
    still makes the trial, which decides more than this setting.
    """
    if new.started or not first.started:
        return {}
    mirror = first.plan().settings["mirror"]
    return {} if mirror == "none" else {"mirror": mirror}


def _train(
    study: StudyRequest,
    folder: StudyFolder,
    name: str,
    settings: Settings,
    own: OwnCandidate | None,
    reporter: Reporter,
) -> None:
    """Train one run, or finish it, with its progress shown under its name."""
    seed = settings["seed"]
    settings = own.settings(settings) if own else settings | {"model": name}

    def relay(event: Progress) -> None:
        if event.stage:
            stage = f"{name}, seed {seed}: {event.stage}"
            reporter.advance(stage, event.done, event.total, event.text, event.metrics)
        else:
            reporter.note(event.text)

    # The settings came from the leader as JSON, which turned their tuples into lists.
    settings = setting_parser.parse({}, settings, registry.setting_fields())
    out = folder.run(name, seed).folder
    request = TrainRequest(
        study.data,
        settings,
        study.hardware,
        out,
        read_options=study.read_options,
        resume=True,
        expects_run=False,
        own=own.functions if own else OwnFunctions(),
    )
    try:
        training.train(request, Reporter(relay))
    except KeyboardInterrupt:
        raise Interrupted(
            f"Stopped in {folder.path}. Add --resume to the same command to go on."
        ) from None
