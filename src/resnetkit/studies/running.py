"""Training a study's networks, one run after another."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

from resnetkit.config import architectures
from resnetkit.config import settings as setting_parser
from resnetkit.config.hardware import Hardware
from resnetkit.config.recipes import Settings
from resnetkit.core.errors import Interrupted, ResnetkitError, choose
from resnetkit.core.files import PathLike
from resnetkit.core.progress import Progress, ProgressCallback, Reporter
from resnetkit.data.dataset import Data, Dataset
from resnetkit.reports import render
from resnetkit.results.runs import Run, default_folder
from resnetkit.results.studies import StudyResult
from resnetkit.runtime import forked_rng, start
from resnetkit.runtime.group import ProcessGroup
from resnetkit.studies import measuring, packaged
from resnetkit.studies.concluding import conclude
from resnetkit.studies.experiments import EXPERIMENTS
from resnetkit.studies.folder import StudyFolder
from resnetkit.tasks import registry
from resnetkit.workflows import training
from resnetkit.workflows.models import require_classification

MAX_SEEDS = 100


@dataclass(frozen=True)
class StudyRequest:
    name: str
    data: Data | None  # without it, the packaged runs are drawn
    given: Settings
    hardware: Hardware
    out: PathLike | None
    depths: str | Sequence[int] | None
    highway: bool
    seeds: int | None
    existing: list[Run]  # runs to measure in place of new ones
    resume: bool

    def __post_init__(self) -> None:
        choose("study", self.name, list(EXPERIMENTS))
        if self.data is None and self.name != packaged.STUDY:
            raise ResnetkitError(
                f"The study {self.name} needs DATA, such as cifar10. "
                f"`resnet study {packaged.STUDY}` draws the runs that come with resnetkit, and needs none."
            )
        options = {
            "the settings": self.given,
            "--depths": self.depths,
            "--seeds": self.seeds,
            "--resume": self.resume,
        }
        if self.data is None and (unused := [name for name, value in options.items() if value]):
            raise ResnetkitError(
                f"Leave out {' and '.join(unused)}: without DATA, this draws the runs that come with resnetkit into a "
                "new folder, and trains nothing. With DATA it trains new networks, which takes hours at full length."
            )
        if self.seeds is not None and not 1 <= self.seeds <= MAX_SEEDS:
            raise ResnetkitError(
                f"--seeds is how many times each network is trained: 1 to {MAX_SEEDS}, not {self.seeds}."
            )
        if {"model", "seed"} & self.given.keys():
            raise ResnetkitError(
                "A study chooses its own models and seeds. Give --depths and --seeds."
            )
        if self.highway and self.name != "degradation":
            raise ResnetkitError("--highway applies only to the study degradation.")
        if self.existing and self.name != "responses":
            raise ResnetkitError(
                "--run applies only to the study responses. Others reuse the runs in --out with --resume."
            )
        if self.existing and (self.given or self.depths or (self.seeds or 1) > 1):
            raise ResnetkitError(
                "With --run nothing is trained, so leave out the depths, seeds and settings."
            )


def run(request: StudyRequest, progress: ProgressCallback | None) -> StudyResult:
    if (data := request.data) is None:
        return packaged.draw(request.out)
    name, reporter = request.name, Reporter(progress)
    runtime = start(request.hardware, reporter, distributed=True, training=True)
    group = runtime.group
    reporter.callback = progress if group.leader else None
    folder = StudyFolder(
        group.decide(lambda: os.fspath(request.out or default_folder(name, request.resume)), str)
    )
    settings = group.decide(lambda: folder.settings(request.given, request.resume), Settings)
    task, dataset = registry.open_data(data, None, None, reporter)
    require_classification(
        task,
        f"Studies compare classifiers, and {dataset.path} has boxes. Give cifar10 or class folders.",
    )
    models = [] if request.existing else _models(name, dataset, request.depths, request.highway)
    # Resuming without --highway or --seeds must not write a result with fewer runs over one with more.
    begun = group.decide(folder.begun, dict[str, int])
    if name == "degradation" and any(
        model.replace("resnet", "highway") in begun.keys() - models for model in models
    ):
        models = _models(name, dataset, request.depths, highway=True)
    seeds = request.seeds or max([1, *(begun.get(model, 1) for model in models)])
    repeats = measuring.grouped(request.existing) or [
        [folder.run(model, seed) for seed in range(seeds)] for model in models
    ]
    group.lead(lambda: folder.claim(settings))
    for seed in range(
        seeds
    ):  # seed by seed, so that a study that is stopped early has whole rounds
        for model in reversed(
            models
        ):  # the deepest first, so that running out of memory shows at once
            _train(
                data,
                request.hardware,
                folder,
                {"model": model, "seed": seed, "name": "paper", **settings},
                reporter,
            )
    alone = replace(runtime, group=ProcessGroup())
    with forked_rng(runtime.device), alone.applied():
        return group.decide(
            lambda: conclude(name, repeats, dataset, folder.path, alone, reporter), StudyResult
        )


def _train(
    data: Data, hardware: Hardware, folder: StudyFolder, settings: Settings, reporter: Reporter
) -> None:
    model, seed = settings["model"], settings["seed"]

    def relay(event: Progress) -> None:
        if event.stage:
            reporter.advance(
                f"{model}, seed {seed}: {event.stage}", event.done, event.total, event.text
            )
        else:
            reporter.note(event.text)

    given = setting_parser.parse(
        {}, settings, registry.setting_fields()
    )  # JSON has turned its tuples into lists
    out = folder.run(model, seed).folder
    try:
        training.train(
            training.TrainRequest(data, given, hardware, out, resume=True, expects_run=False),
            render.run_page,
            relay,
        )
    except KeyboardInterrupt:
        raise Interrupted(
            f"Stopped in {folder.path}. Add --resume to the same command to go on."
        ) from None


def _models(
    name: str, dataset: Dataset, depths: str | Sequence[int] | None, highway: bool
) -> list[str]:
    """Small images take the cifar- family. Photos take the ImageNet family, if it has the depths."""
    experiment = EXPERIMENTS[name]
    words = (
        depths.replace(",", " ").split()
        if isinstance(depths, str)
        else list(map(str, depths or ()))
    )
    if not all(word.isdecimal() and len(word) < 10 for word in words):
        raise ResnetkitError(f"--depths takes numbers of layers, such as 20,56, not '{depths}'.")
    chosen = sorted({int(word) for word in words})
    small = dataset.small_images or not all(
        depth in architectures.IMAGENET_DEPTHS for depth in chosen
    )
    names = []
    for depth in chosen or (experiment.small_depths if small else experiment.imagenet_depths):
        names += experiment.names(depth, small) + ["cifar-" * small + f"highway{depth}"] * highway
    return [architectures.parse(name).name for name in names]
