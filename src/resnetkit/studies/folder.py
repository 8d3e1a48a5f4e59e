"""The study folder: runs that several studies can share, and each study's result."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from resnetkit.config import settings as setting_parser
from resnetkit.config.recipes import Settings
from resnetkit.core.errors import ResnetkitError
from resnetkit.core.files import PathLike, Versioned, occupied, read_json, write_json
from resnetkit.results.runs import Run
from resnetkit.tasks.classification.settings import ClassifierRecipe

FORMAT = 1


@dataclass(frozen=True)
class _Manifest:
    format: int
    settings: dict[str, Any]  # those that the user gave, which hold for every run here


class StudyFolder:
    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        self._manifest = self.path / "study.json"

    def run(self, model: str, seed: int) -> Run:
        return Run(self.path / "runs" / f"{model}-seed{seed}")

    def begun(self) -> dict[str, int]:
        """How many seeds of each network have been started."""
        return dict(
            Counter(
                run.name.rpartition("-seed")[0]
                for run in self.path.glob("runs/*")
                if Run(run).started
            )
        )

    def settings(self, given: Settings, resume: bool) -> Settings:
        """What the runs here are trained with: the stored settings, unless `given` contradicts them."""
        used = occupied(self.path)
        if used and not (resume and self._manifest.is_file()):
            hint = (
                ", or add --resume to go on there and reuse its runs"
                if self._manifest.is_file()
                else ""
            )
            raise ResnetkitError(
                f"{self.path} is already used, and is never overwritten. Choose another --out{hint}."
            )
        if not used:
            return given
        read_json(self._manifest, Versioned).require(FORMAT, "study", self.path)
        manifest = read_json(self._manifest, _Manifest)
        if not any(Run(run).started for run in self.path.glob("runs/*")):
            return given
        stored = setting_parser.parse({}, manifest.settings, ClassifierRecipe.flat_fields())
        for key, value in given.items():
            if key not in ClassifierRecipe.execution_keys() and stored.get(key) != value:
                was = f"{key}={stored[key]}" if key in stored else f"no {key}"
                raise ResnetkitError(
                    f"The runs in {self.path} were given {was}, not {value}, and a study compares like with like. "
                    "Leave that setting out, or choose another --out."
                )
        return stored | given

    def claim(self, settings: Settings) -> None:
        write_json(self._manifest, _Manifest(FORMAT, settings))
