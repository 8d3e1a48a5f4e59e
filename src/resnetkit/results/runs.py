"""The run folder: what it holds, and the rules that keep it from being overwritten."""

import dataclasses
import json
import re
import shutil
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from resnetkit.config.recipes import Settings
from resnetkit.core.errors import ResnetkitError
from resnetkit.core.files import PathLike, Versioned, occupied, read_json, write_atomically, write_json, writing
from resnetkit.core.locks import locked
from resnetkit.results import Findings, Metric, TrainResult

FORMAT = 1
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
    weights: dict[str, str] = dataclasses.field(default_factory=dict)  # the digest of each model that the run reads
    later_data: list[str] = dataclasses.field(default_factory=list)  # the places of any DATA after the first
    groups: str = ""  # a digest of the images' groups, if they have any
    format: int = FORMAT

    @property
    def read_files(self) -> bool:
        """Whether the run checked each file, and so has the hashes of those that it trained on."""
        return self.fingerprint != self.listing


@dataclass(frozen=True)
class Plan:
    manifest: Manifest
    settings: Settings  # the recipe, flat
    held_out: list[str]  # the training images that became the validation split
    trained_on: list[str]  # hashes of the training files, and of those of the run that this one goes on from


@dataclass(frozen=True)
class Outcome:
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
            hint = ", or add --resume to go on with it" if self._lock.exists() and not self.finished else ""
            raise ResnetkitError(
                f"{self.folder} is already used, and is never overwritten. Choose another --out{hint}."
            )

    def locked(self) -> AbstractContextManager[None]:
        return locked(
            self._lock, self.folder, f"Another process is training in {self.folder}. Wait for it, or stop it."
        )

    def save_plan(self, plan: Plan) -> None:
        write_json(self._recipe, plan.settings)
        write_json(self._held_out, plan.held_out)
        write_json(self._trained_on, plan.trained_on)
        write_json(self._manifest, plan.manifest)  # last, because it marks the run as started

    def withdraw_plan(self) -> None:
        """Leave the folder empty and free for another try, unless some of the work has been done."""
        if self._metrics.exists() or any(path != self._lock for path in self.state.iterdir()):
            return
        for path in (self._manifest, self._recipe, self._held_out, self._trained_on):
            path.unlink()
        self.drop_state()

    def plan(self) -> Plan:
        if not self.started:
            raise ResnetkitError(
                f"{self.folder} is not a run folder. Give a folder that `resnet train` wrote. "
                "A model's name or file is not enough, but `resnet eval` scores one."
            )
        read_json(self._manifest, Versioned).require(FORMAT, "run", self.folder)
        manifest, settings = read_json(self._manifest, Manifest), read_json(self._recipe, Settings)
        return Plan(manifest, settings, read_json(self._held_out, list[str]), read_json(self._trained_on, list[str]))

    def save_metrics(self, metrics: list[Metric]) -> None:
        write_atomically(self._metrics, b"".join(map(_line, metrics)))

    def add_metric(self, metric: Metric) -> None:
        with writing(self._metrics), self._metrics.open("ab") as file:
            file.write(_line(metric))

    def metrics(self) -> list[Metric]:
        return read_json(self._metrics, list[Metric], lines=True)

    def save_outcome(self, outcome: Outcome) -> None:
        write_json(self._outcome, outcome)

    def outcome(self) -> Outcome:
        if not self.finished:
            raise ResnetkitError(f"{self.folder} has not finished. Run its `resnet train` command again with --resume.")
        stored = read_json(self._outcome, Outcome)
        task = stored.result.task or self.plan().manifest.task  # the first release stored it in run.json alone
        result = dataclasses.replace(stored.result, task=task, run=str(self.folder), report=str(self.report))
        return Outcome(result, stored.findings)

    def drop_state(self) -> None:
        shutil.rmtree(self.state, ignore_errors=True)


def run_of_model(model: PathLike) -> Run:
    """The folder that `model` is, or is in. It need not be a run's."""
    return Run(Path(model).parent if Path(model).name == MODEL_FILE else model)


def plan_of_model(model: PathLike) -> Plan | None:
    """The plan of the run that made `model`, if the model is still in its run folder."""
    run = run_of_model(model)
    return run.plan() if run.started else None


def trained_on(models: Iterable[PathLike]) -> set[str]:
    """The hashes of the files that any of `models` is known to have been trained on."""
    return {file_hash for plan in map(plan_of_model, models) if plan for file_hash in plan.trained_on}


def _line(metric: Metric) -> bytes:
    return json.dumps({key: value for key, value in vars(metric).items() if value is not None}).encode() + b"\n"


def default_folder(data_name: str, resume: bool) -> Path:
    """The next of runs/NAME-1, runs/NAME-2, ...; or, to resume, the latest."""
    name = re.sub(r"\W+", "-", data_name).strip("-") or "run"
    found = (re.fullmatch(rf"{name}-(\d+)", path.name) for path in DEFAULT_PARENT.glob(f"{name}-*"))
    latest = max((int(match[1]) for match in found if match), default=0)
    return DEFAULT_PARENT / f"{name}-{latest if resume and latest else latest + 1}"
