"""The run folder: what it holds, and the rules that keep it from being overwritten.

A run has started once it has run.json, and finished once it has results.json. Each of those is
written after the files that it vouches for.
"""

import json
import re
import shutil
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path

from resnetkit.config import training_record
from resnetkit.config.card import UNKNOWN_DEPTH, Windowing
from resnetkit.config.own_functions import Fingerprint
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
# Runs of format 1 that name these began at random, since the package had no weights for them.
WITHOUT_WEIGHTS_IN_FORMAT_1 = ("cifar-resnet56", "cifar-plain20", "cifar-plain56")


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """run.json: what a run was given, and what it runs on.

    A key may be added without a new format if its default is true of the runs that lack it.
    """

    format: int = FORMAT
    task: str

    data: str  # the place of the first DATA
    later_data: list[str] = field(default_factory=list)  # and of any others
    layout: str | None = None  # this and the next three are `read_options`
    label_columns: tuple[str, ...] = ()
    box_columns: tuple[str, ...] = ()
    label_separator: str | None
    windowing: Windowing = UNKNOWN_DEPTH  # as the model's card will have it

    # Digests, by which a resumed run knows that nothing has changed.
    listing: str  # of the images' names and labels
    fingerprint: str  # also of the files, as far as they were checked
    contents: str = ""  # of every image's bytes, if they were read
    groups: str = ""  # of the images' groups, if they have any
    unlabelled: str = ""  # of the photos of --unlabelled
    weights: dict[str, str] = field(default_factory=dict)  # of each model that the run reads
    own: dict[str, Fingerprint] = field(default_factory=dict)  # the user's functions, by keyword

    device: str
    precision: str
    threads: int
    processes: int
    backend: str = "torch"
    compiled: bool
    hardware: str
    versions: dict[str, str]

    @property
    def all_data(self) -> list[str]:
        return [self.data, *self.later_data]

    @property
    def read_options(self) -> ReadOptions:
        return ReadOptions(self.layout, self.label_columns, self.box_columns, self.label_separator)

    @property
    def read_files(self) -> bool:
        """Whether the run read each image, and so has the digests of those that it trained on."""
        return bool(self.contents) or self.fingerprint != self.listing


@dataclass(frozen=True)
class Division:
    """division.json: what keeps a run's score honest. Images are named as in the data."""

    twins: dict[str, str] = field(default_factory=dict)  # each later copy or twin, to the first
    left_out: list[str] = field(default_factory=list)  # training images related to scored ones
    unscored: list[str] = field(default_factory=list)  # predicted, or learnt by an earlier model


@dataclass(frozen=True)
class StoredPlan:
    """What a run folder holds before the first step, in a file for each field."""

    manifest: Manifest
    settings: Settings  # the recipe, flat
    held_out: list[str]  # the training images that became the validation split
    trained_on: list[str]  # digests of the training images, and of what its earlier models learnt
    division: Division = field(default_factory=Division)


@dataclass(frozen=True)
class StoredResults:
    """results.json: what `train` returned, and what its report shows beyond that."""

    result: TrainResult
    findings: Findings


def upgrade(plan: StoredPlan) -> StoredPlan:
    """Return a plan of any earlier format as one of the current format."""
    if plan.manifest.format == 1:  # it has whole hashes, and no division
        settings = dict(plan.settings)
        if settings["model"] in WITHOUT_WEIGHTS_IN_FORMAT_1:
            settings["pretrained"] = False
        digests = [training_record.digest(file_hash) for file_hash in plan.trained_on]
        plan = StoredPlan(replace(plan.manifest, format=2), settings, plan.held_out, digests)
    return plan


class Run:
    """A run's folder, which need not exist yet."""

    def __init__(self, folder: PathLike) -> None:
        self.folder = Path(folder)
        self.model = self.folder / MODEL_FILE
        self.report = self.folder / "report.html"
        self.predictions = self.folder / "predictions.csv"
        self.events = self.folder / "tensorboard"
        self.state = self.folder / "resume"  # checkpoints and the lock; removed when the run ends
        self._lock = self.state / "lock"
        self._manifest = self.folder / "run.json"
        self._recipe = self.folder / "recipe.json"
        self._held_out = self.folder / "validation.json"
        self._trained_on = self.folder / "trained-on.json"
        self._division = self.folder / "division.json"
        self._metrics = self.folder / "metrics.jsonl"
        self._results = self.folder / "results.json"

    @property
    def started(self) -> bool:
        return self._manifest.is_file()

    @property
    def finished(self) -> bool:
        return self.started and self._results.is_file()

    def refuse_if_used(self, resume: bool) -> None:
        """Stop unless the folder is free, or holds a run to resume that no process is training."""
        was_claimed = self._lock.exists()
        if was_claimed:
            with self.locked():  # which refuses if another process has the lock
                pass
        if resume and (self.started or was_claimed):
            return
        if occupied(self.folder):
            can_resume = was_claimed and not self.finished
            hint = ", or add --resume to go on with it" if can_resume else ""
            raise ResnetkitError(
                f"{self.folder} is already used, and is never overwritten. "
                f"Choose another --out{hint}."
            )

    def locked(self) -> AbstractContextManager[None]:
        """Return a context in which no other process can train in this folder."""
        refusal = f"Another process is training in {self.folder}. Wait for it, or stop it."
        return locked(self._lock, self.folder, refusal)

    def drop_state(self) -> None:
        """Remove the checkpoints and the lock."""
        shutil.rmtree(self.state, ignore_errors=True)

    # The plan

    def plan(self) -> StoredPlan:
        """Read the run's plan, in the current format whichever it was written in."""
        manifest = self._read_manifest()
        has_division = manifest.format > 1
        stored = StoredPlan(
            manifest,
            read_json(self._recipe, Settings),
            read_json(self._held_out, list[str]),
            read_json(self._trained_on, list[str]),
            read_json(self._division, Division) if has_division else Division(),
        )
        return upgrade(stored)

    def save_plan(self, plan: StoredPlan) -> None:
        write_json(self._recipe, plan.settings)
        write_json(self._held_out, plan.held_out)
        write_json(self._trained_on, plan.trained_on)
        write_json(self._division, plan.division)
        write_json(self._manifest, plan.manifest)

    def withdraw_plan(self) -> None:
        """Leave the folder empty and free for another try, unless some work has been done."""
        has_checkpoints = any(path != self._lock for path in self.state.iterdir())
        if has_checkpoints or self._metrics.exists():
            return
        self._manifest.unlink()
        for path in (self._recipe, self._held_out, self._trained_on, self._division):
            path.unlink()
        self.drop_state()

    def _read_manifest(self) -> Manifest:
        if not self.started:
            raise ResnetkitError(
                f"{self.folder} is not a run folder. Give a folder that `resnet train` wrote. "
                "A model's name or file is not enough, but `resnet eval` scores one."
            )
        version = read_json(self._manifest, Versioned)
        if version.format not in range(1, FORMAT):
            version.require(FORMAT, "run", self.folder)
        return read_json(self._manifest, Manifest)

    # The curves

    def metrics(self) -> list[Metric]:
        return read_json(self._metrics, list[Metric], lines=True)

    def save_metrics(self, metrics: list[Metric]) -> None:
        write_atomically(self._metrics, b"".join(_json_line(metric) for metric in metrics))

    def add_metric(self, metric: Metric) -> None:
        with writing(self._metrics), self._metrics.open("ab") as file:
            file.write(_json_line(metric))

    # The results

    def results(self) -> StoredResults:
        """Read a finished run's results. Their paths are those of the folder where it now is."""
        if not self.finished:
            raise ResnetkitError(
                f"{self.folder} has not finished. "
                "Run its `resnet train` command again with --resume."
            )
        stored = read_json(self._results, StoredResults)
        result = replace(
            stored.result,
            task=self._read_manifest().task,
            run=str(self.folder),
            report=str(self.report),
        )
        return replace(stored, result=result)

    def save_results(self, results: StoredResults) -> None:
        write_json(self._results, results)


def run_of_model(model: PathLike) -> Run:
    """Return the folder that `model` is, or is in. It need not be a run's."""
    return Run(Path(model).parent if Path(model).name == MODEL_FILE else model)


def plan_of_model(model: PathLike) -> StoredPlan | None:
    """Return the plan of the run that made `model`, if the model is still in its run folder."""
    run = run_of_model(model)
    return run.plan() if run.started else None


def default_folder(data_name: str, resume: bool) -> Path:
    """Return the next of runs/NAME-1, runs/NAME-2, ...; or, to resume, the latest."""
    name = re.sub(r"\W+", "-", data_name).strip("-") or "run"
    latest = 0
    for path in DEFAULT_PARENT.glob(f"{name}-*"):
        numbered = re.fullmatch(rf"{name}-(\d+)", path.name)
        if numbered:
            latest = max(latest, int(numbered[1]))
    number = latest if resume and latest else latest + 1
    return DEFAULT_PARENT / f"{name}-{number}"


def _json_line(metric: Metric) -> bytes:
    values = {key: value for key, value in vars(metric).items() if value is not None}
    return json.dumps(values).encode() + b"\n"
