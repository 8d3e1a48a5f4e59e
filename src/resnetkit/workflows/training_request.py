"""What `train` was asked for, and opening the data that it names.

This imports no torch, so that a mistake in a request is refused at once.
"""

import os
import time
from dataclasses import dataclass, field

from resnetkit.config.hardware import Hardware
from resnetkit.config.own_functions import OwnFunctions
from resnetkit.config.reading import ReadOptions
from resnetkit.config.recipes import Settings
from resnetkit.core import extras
from resnetkit.core.errors import ResnetkitError
from resnetkit.core.files import PathLike
from resnetkit.core.progress import Reporter
from resnetkit.data import groups, merging
from resnetkit.data.dataset import Data, Dataset
from resnetkit.results.runs import Run
from resnetkit.tasks import registry
from resnetkit.tasks.classification.task import Classification
from resnetkit.tasks.protocol import Task
from resnetkit.weights import catalogue
from resnetkit.workflows import reading


@dataclass(frozen=True)
class TrainRequest:
    """What the user asked `train` for."""

    data: Data
    overrides: Settings  # the recipe's settings that were given
    hardware: Hardware
    out: PathLike | None = None
    task: str | None = None
    read_options: ReadOptions = ReadOptions()
    resume: bool = False
    expects_run: bool = True  # whether to say so if `resume` finds nothing to go on with
    tensorboard: bool = False
    own: OwnFunctions = field(default_factory=OwnFunctions)

    def __post_init__(self) -> None:
        self.own.refuse_conflicts(self.overrides)


@dataclass(frozen=True)
class OpenedData:
    task: Task
    dataset: Dataset
    seconds: float  # that opening took, which count as the run's


def open_early(request: TrainRequest, reporter: Reporter) -> OpenedData | None:
    """Check a request, and return its data unless that has to wait for the run to start.

    A resumed run's plan says how to read its data. Under torchrun only the first process may look
    at the folder, or speak. Python objects may draw from torch's random generator.
    """
    if request.tensorboard:
        extras.require("tensorboard", "--tensorboard")
    sources = request.data if isinstance(request.data, list | tuple) else [request.data]
    is_on_disk = all(isinstance(source, str | os.PathLike) for source in sources)
    is_alone = int(os.environ.get("WORLD_SIZE", 1)) == 1
    if request.resume or not is_alone or not is_on_disk:
        return None
    if request.out:
        Run(request.out).refuse_if_used(resume=False)
    opened = open_data(request, request.overrides, reporter)
    for setting in ("model", "teacher"):
        if request.overrides.get(setting):
            catalogue.refuse_unknown(request.overrides[setting])
    return opened


def open_data(request: TrainRequest, settings: Settings, reporter: Reporter) -> OpenedData:
    """Return the run's task and its data, grouped and merged as `settings` say."""
    started = time.perf_counter()
    task, dataset = reading.open_data(request.data, request.task, request.read_options, reporter)
    dataset = groups.by_pattern(dataset, settings.get("group"), reporter)
    if settings.get("folds") and "val" in dataset.splits:
        reporter.note(
            "With --folds, the validation images are cross-validated and trained on with the "
            "others."
        )
        dataset = merging.with_validation_in_training(dataset)
    registry.refuse_foreign_settings(task, request.overrides)
    if request.own.by_keyword and not isinstance(task, Classification):
        raise ResnetkitError(
            f"Your own network, loss and optimizer are for classifiers, and the task is "
            f"{task.name}. Leave them out."
        )
    return OpenedData(task, dataset, time.perf_counter() - started)
