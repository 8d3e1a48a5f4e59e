"""What `study` was asked for. This imports no torch, so that a mistake is refused at once."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from resnetkit.config.hardware import Hardware
from resnetkit.config.own_functions import OwnFunctions
from resnetkit.config.reading import ReadOptions
from resnetkit.config.recipes import Settings
from resnetkit.core.errors import ResnetkitError, choose
from resnetkit.core.files import PathLike
from resnetkit.data.dataset import Data
from resnetkit.results.runs import Run, default_folder
from resnetkit.studies.concluding import PACKAGED_STUDY
from resnetkit.studies.experiments import EXPERIMENTS, Experiment

MAX_SEEDS = 100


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
    own: OwnFunctions
    seeds: int | None
    existing_runs: list[Run]  # to measure in place of new ones
    resume: bool
    read_options: ReadOptions

    @property
    def experiment(self) -> Experiment:
        return EXPERIMENTS[self.name]

    def folder_name(self) -> str:
        """Return `out`, or else the next free folder under runs/; or, to resume, the latest."""
        return os.fspath(self.out or default_folder(self.name, self.resume))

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
        if self.own.by_keyword and not self.experiment.takes_own:
            raise ResnetkitError(
                f"The study {self.name} measures the layers of the paper's networks. Put your own "
                "network, loss or optimizer into one that compares errors, such as degradation."
            )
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
            "your own functions": self.own.by_keyword,
        }
        needless = [name for name, value in training_options.items() if value]
        if needless:
            raise ResnetkitError(
                f"Leave out {' and '.join(needless)}: without DATA, this draws the runs that come "
                "with resnetkit into a new folder, and trains nothing. With DATA it trains new "
                "networks, which takes hours at full length."
            )
