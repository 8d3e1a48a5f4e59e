"""The run folder: what it holds, and the rules that keep it from being overwritten."""

import dataclasses
import json
import re
import shutil
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from resnetkit.config import training_record
from resnetkit.config.reading import ReadOptions
from resnetkit.config.recipes import Settings
from resnetkit.core.errors import ResnetkitError
from resnetkit.core.files import (
    PathLike,
    Versioned,
    occupied,
    read_json,
    write_atomically,
    write_json,
    writing,
)
from resnetkit.core.locks import locked
from resnetkit.results import Findings, Metric, TrainResult

FORMAT = 2
DEFAULT_PARENT = Path("runs")
MODEL_FILE = "model.safetensors"


@dataclass(frozen=True)
class Manifest:
    """What a run was given, and what it runs on."""

    data: str
    listing: str  # fingerprint of the names and labels
    fingerprint: str  # also of the files, as far as they were checked
    task: str
    label_separator: str | None
    device: str
    precision: str
    threads: int
    processes: int
    compiled: bool
    hardware: str
    versions: dict[str, str]
    backend: str = "torch"
    weights: dict[str, str] = dataclasses.field(
        default_factory=dict
    )  # the digest of each model that the run reads
    later_data: list[str] = dataclasses.field(
        default_factory=list
    )  # the places of any DATA after the first
    groups: str = ""  # a digest of the images' groups, if they have any
    contents: str = ""  # a digest of every image's bytes, if they were read
    layout: str | None = None
    label_columns: tuple[str, ...] = ()
    box_columns: tuple[str, ...] = ()
    format: int = FORMAT

    @property
    def read_options(self) -> ReadOptions:
        return ReadOptions(self.layout, self.label_columns, self.box_columns, self.label_separator)

    @property
    def all_data(self) -> list[str]:
        return [self.data, *self.later_data]

    @property
    def read_files(self) -> bool:
        """Whether the run read each image, and so has the digests of those that it trained on."""
        return bool(self.contents) or self.fingerprint != self.listing


@dataclass(frozen=True)
class Division:
    """What keeps a run's score honest. Images are named as in the data."""

    twins: dict[str, str] = dataclasses.field(
        default_factory=dict
    )  # each later copy or near twin, to the first
    left_out: list[str] = dataclasses.field(
        default_factory=list
    )  # training images that are related to scored ones
    unscored: list[str] = dataclasses.field(
        default_factory=list
    )  # predicted, or learnt by an earlier model


@dataclass(frozen=True)
class StoredPlan:
    manifest: Manifest
    settings: Settings  # the recipe, flat
    held_out: list[str]  # the training images that became the validation split
    trained_on: list[
        str
    ]  # digests of the training images, and of those that its start and its teacher learnt
    division: Division = dataclasses.field(default_factory=Division)


@dataclass(frozen=True)
class StoredResults:
    result: TrainResult
    findings: Findings


class Run:
    def __init__(self, folder: PathLike) -> None:
        self.folder = Path(folder)
        self.model = self.folder / MODEL_FILE
        self.report = self.folder / "report.html"
        self.events = self.folder / "tensorboard"
        self.state = self.folder / "resume"  # checkpoints and the lock; removed when the run ends
        self._manifest = self.folder / "run.json"
        self._recipe = self.folder / "recipe.json"
        self._held_out = self.folder / "validation.json"
        self._trained_on = self.folder / "trained-on.json"
        self._division = self.folder / "division.json"
        self._metrics = self.folder / "metrics.jsonl"
        self._outcome = self.folder / "results.json"
        self._lock = self.state / "lock"

    @property
    def started(self) -> bool:
        return self._manifest.is_file()

    @property
    def finished(self) -> bool:
        return self.started and self._outcome.is_file()

    def refuse_if_used(self, resume: bool) -> None:
        if self._lock.exists():
            with self.locked():
                pass
        if resume and (self.started or self._lock.exists()):
            return
        if occupied(self.folder):
            hint = (
                ", or add --resume to go on with it"
                if self._lock.exists() and not self.finished
                else ""
            )
            raise ResnetkitError(
                f"{self.folder} is already used, and is never overwritten. Choose another --out{hint}."
            )

    def locked(self) -> AbstractContextManager[None]:
        return locked(
            self._lock,
            self.folder,
            f"Another process is training in {self.folder}. Wait for it, or stop it.",
        )

    def save_plan(self, plan: StoredPlan) -> None:
        write_json(self._recipe, plan.settings)
        write_json(self._held_out, plan.held_out)
        write_json(self._trained_on, plan.trained_on)
        write_json(self._division, plan.division)
        write_json(self._manifest, plan.manifest)  # last, because it marks the run as started

    def withdraw_plan(self) -> None:
        """Leave the folder empty and free for another try, unless some of the work has been done."""
        if self._metrics.exists() or any(path != self._lock for path in self.state.iterdir()):
            return
        for path in (
            self._manifest,
            self._recipe,
            self._held_out,
            self._trained_on,
            self._division,
        ):
            path.unlink()
        self.drop_state()

    def plan(self) -> StoredPlan:
        if not self.started:
            raise ResnetkitError(
                f"{self.folder} is not a run folder. Give a folder that `resnet train` wrote. "
                "A model's name or file is not enough, but `resnet eval` scores one."
            )
        stored = read_json(self._manifest, Versioned)
        if stored.format != 1:
            stored.require(FORMAT, "run", self.folder)
        manifest, settings = read_json(self._manifest, Manifest), read_json(self._recipe, Settings)
        plan = StoredPlan(
            manifest,
            settings,
            read_json(self._held_out, list[str]),
            read_json(self._trained_on, list[str]),
        )
        if stored.format == 1:
            return _upgraded(plan)
        return dataclasses.replace(plan, division=read_json(self._division, Division))

    def save_metrics(self, metrics: list[Metric]) -> None:
        write_atomically(self._metrics, b"".join(map(_line, metrics)))

    def add_metric(self, metric: Metric) -> None:
        with writing(self._metrics), self._metrics.open("ab") as file:
            file.write(_line(metric))

    def metrics(self) -> list[Metric]:
        return read_json(self._metrics, list[Metric], lines=True)

    def save_results(self, outcome: StoredResults) -> None:
        write_json(self._outcome, outcome)

    def results(self) -> StoredResults:
        if not self.finished:
            raise ResnetkitError(
                f"{self.folder} has not finished. Run its `resnet train` command again with --resume."
            )
        stored = read_json(self._outcome, StoredResults)
        task = (
            stored.result.task or self.plan().manifest.task
        )  # the first release stored it in run.json alone
        result = dataclasses.replace(
            stored.result, task=task, run=str(self.folder), report=str(self.report)
        )
        return StoredResults(result, stored.findings)

    def drop_state(self) -> None:
        shutil.rmtree(self.state, ignore_errors=True)


def run_of_model(model: PathLike) -> Run:
    """The folder that `model` is, or is in. It need not be a run's."""
    return Run(Path(model).parent if Path(model).name == MODEL_FILE else model)


def plan_of_model(model: PathLike) -> StoredPlan | None:
    """The plan of the run that made `model`, if the model is still in its run folder."""
    run = run_of_model(model)
    return run.plan() if run.started else None


def _upgraded(plan: StoredPlan) -> StoredPlan:
    """Return a plan of format 1 in today's terms. It has whole hashes, and these detectors began at random."""
    began_at_random = plan.settings["model"] in ("cifar-resnet56", "cifar-plain20", "cifar-plain56")
    settings = plan.settings | ({"pretrained": False} if began_at_random else {})
    return dataclasses.replace(
        plan, settings=settings, trained_on=list(map(training_record.digest, plan.trained_on))
    )


def _line(metric: Metric) -> bytes:
    return (
        json.dumps(
            {key: value for key, value in vars(metric).items() if value is not None}
        ).encode()
        + b"\n"
    )


def default_folder(data_name: str, resume: bool) -> Path:
    """The next of runs/NAME-1, runs/NAME-2, ...; or, to resume, the latest."""
    name = re.sub(r"\W+", "-", data_name).strip("-") or "run"
    found = (re.fullmatch(rf"{name}-(\d+)", path.name) for path in DEFAULT_PARENT.glob(f"{name}-*"))
    latest = max((int(match[1]) for match in found if match), default=0)
    return DEFAULT_PARENT / f"{name}-{latest if resume and latest else latest + 1}"
