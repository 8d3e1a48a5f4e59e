"""Running a study: checking what was asked for, choosing the networks, and training each."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from resnetkit.config import architectures
from resnetkit.config import settings as setting_parser
from resnetkit.config.hardware import Hardware
from resnetkit.config.reading import ReadOptions
from resnetkit.config.recipes import Settings
from resnetkit.core.errors import Interrupted, ResnetkitError, choose, listing
from resnetkit.core.files import PathLike
from resnetkit.core.progress import Progress, ProgressCallback, Reporter
from resnetkit.data.dataset import Data, Dataset
from resnetkit.results.runs import Run, default_folder
from resnetkit.results.studies import StudyResult
from resnetkit.runtime import forked_rng, start
from resnetkit.runtime.group import ProcessGroup
from resnetkit.studies.concluding import PACKAGED_STUDY, conclude, conclude_from_packaged_runs
from resnetkit.studies.experiments import EXPERIMENTS, Experiment
from resnetkit.studies.folder import StudyFolder
from resnetkit.tasks import registry
from resnetkit.workflows import reading, training
from resnetkit.workflows.models import require_classification
from resnetkit.workflows.training_request import TrainRequest

MAX_SEEDS = 100
MAX_DEPTH_DIGITS = 9


@dataclass(frozen=True, kw_only=True)
class StudyRequest:
    """The arguments of `study`. Making one refuses those that do not go together."""

    name: str
    data: Data | None  # without it, the packaged runs are drawn
    settings: Settings
    hardware: Hardware
    out: PathLike | None
    depths: str | Sequence[int] | None
    highway: bool
    seeds: int | None
    existing_runs: list[Run]  # to measure in place of new ones
    resume: bool
    read_options: ReadOptions

    @property
    def experiment(self) -> Experiment:
        return EXPERIMENTS[self.name]

    def __post_init__(self) -> None:
        choose("study", self.name, list(EXPERIMENTS))
        if self.data is None:
            self._require_nothing_to_train()
        if self.seeds is not None and not 1 <= self.seeds <= MAX_SEEDS:
            raise ResnetkitError(
                f"--seeds is how many times each network is trained: 1 to {MAX_SEEDS}, "
                f"not {self.seeds}."
            )
        if "model" in self.settings or "seed" in self.settings:
            raise ResnetkitError(
                "A study chooses its own models and seeds. Give --depths and --seeds."
            )
        if self.highway and not self.experiment.takes_highway:
            raise ResnetkitError("--highway applies only to the study degradation.")
        if self.existing_runs and not self.experiment.takes_runs:
            raise ResnetkitError(
                "--run applies only to the study responses. "
                "Others reuse the runs in --out with --resume."
            )
        if self.existing_runs and (self.settings or self.depths or self.seeds not in (None, 1)):
            raise ResnetkitError(
                "With --run nothing is trained, so leave out the depths, seeds and settings."
            )

    def _require_nothing_to_train(self) -> None:
        if self.name != PACKAGED_STUDY:
            raise ResnetkitError(
                f"The study {self.name} needs DATA, such as cifar10. `resnet study "
                f"{PACKAGED_STUDY}` draws the runs that come with resnetkit, and needs none."
            )
        training_options = {
            "the settings": self.settings,
            "--depths": self.depths,
            "--seeds": self.seeds,
            "--resume": self.resume,
        }
        needless = [name for name, value in training_options.items() if value]
        if needless:
            raise ResnetkitError(
                f"Leave out {' and '.join(needless)}: without DATA, this draws the runs that come "
                "with resnetkit into a new folder, and trains nothing. With DATA it trains new "
                "networks, which takes hours at full length."
            )


def run(request: StudyRequest, progress: ProgressCallback | None) -> StudyResult:
    """Train whichever of the study's runs are unfinished, and write its result."""

    def choose_folder() -> str:
        return os.fspath(request.out or default_folder(request.name, request.resume))

    if request.data is None:
        folder = StudyFolder(choose_folder())
        folder.require_unused()
        return conclude_from_packaged_runs(folder.path)

    # Under torchrun every process trains, but only the leader touches the folder.
    reporter = Reporter(progress)
    runtime = start(request.hardware, reporter, distributed=True, training=True)
    group = runtime.group
    reporter.callback = progress if group.leader else None
    folder = StudyFolder(group.decide(choose_folder, str))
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

    group.lead(lambda: folder.save_settings(settings))
    # Seed by seed, so that a study that is stopped early has whole rounds. The deepest network
    # goes first, so that running out of memory shows at once.
    for seed in range(seeds):
        for model in reversed(models):
            run_settings = {"model": model, "seed": seed, "name": "paper", **settings}
            _train(request, folder, run_settings, reporter)

    leader_alone = replace(runtime, group=ProcessGroup())

    def measure_and_write() -> StudyResult:
        return conclude(request.name, runs_by_network, dataset, folder.path, leader_alone, reporter)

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


def _train(
    study: StudyRequest, folder: StudyFolder, settings: Settings, reporter: Reporter
) -> None:
    """Train one run, or finish it, with its progress shown under its name."""
    model, seed = settings["model"], settings["seed"]

    def relay(event: Progress) -> None:
        if event.stage:
            stage = f"{model}, seed {seed}: {event.stage}"
            reporter.advance(stage, event.done, event.total, event.text)
        else:
            reporter.note(event.text)

    # The settings came from the leader as JSON, which turned their tuples into lists.
    settings = setting_parser.parse({}, settings, registry.setting_fields())
    out = folder.run(model, seed).folder
    request = TrainRequest(
        study.data,
        settings,
        study.hardware,
        out,
        read_options=study.read_options,
        resume=True,
        expects_run=False,
    )
    try:
        training.train(request, Reporter(relay))
    except KeyboardInterrupt:
        raise Interrupted(
            f"Stopped in {folder.path}. Add --resume to the same command to go on."
        ) from None
