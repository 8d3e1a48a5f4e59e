"""The study folder: runs that several studies can share, and the settings that they all have."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from resnetkit.config import settings as setting_parser
from resnetkit.config.recipes import Settings
from resnetkit.core.errors import ResnetkitError
from resnetkit.core.files import PathLike, Versioned, occupied, read_json, write_json
from resnetkit.results.runs import Run
from resnetkit.tasks.classification.recipes import ClassifierRecipe

FORMAT = 1


@dataclass(frozen=True)
class _StudyManifest:
    """The content of study.json."""

    format: int
    settings: dict[str, Any]  # those that the user gave, which hold for every run here


class StudyFolder:
    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        self._manifest_path = self.path / "study.json"

    def run(self, model: str, seed: int) -> Run:
        return Run(self.path / "runs" / f"{model}-seed{seed}")

    def started_seeds(self) -> dict[str, int]:
        """Return how many seeds of each network have been started."""
        started = [folder for folder in self.path.glob("runs/*") if Run(folder).started]
        return dict(Counter(folder.name.rpartition("-seed")[0] for folder in started))

    def require_unused(self, other_remedy: str = "") -> None:
        """Refuse a folder that has anything in it."""
        if occupied(self.path):
            raise ResnetkitError(
                f"{self.path} is already used, and is never overwritten. "
                f"Choose another --out{other_remedy}."
            )

    def settings_for_runs(self, requested: Settings, resume: bool) -> Settings:
        """Return the settings to train with: `requested`, added to those of the runs so far.

        Refuse a used folder unless it is a study to resume, and settings that its runs lack.
        """
        if not self._manifest_path.is_file():
            self.require_unused()
            return requested
        if not resume:
            self.require_unused(", or add --resume to go on there and reuse its runs")
        read_json(self._manifest_path, Versioned).require(FORMAT, "study", self.path)
        manifest = read_json(self._manifest_path, _StudyManifest)
        if not self.started_seeds():
            return requested
        stored = setting_parser.parse({}, manifest.settings, ClassifierRecipe.flat_fields())
        for key, value in requested.items():
            if key not in ClassifierRecipe.keys_of("execution") and stored.get(key) != value:
                earlier = f"{key}={stored[key]}" if key in stored else f"no {key}"
                raise ResnetkitError(
                    f"The runs in {self.path} were given {earlier}, not {value}, and a study "
                    "compares like with like. Leave that setting out, or choose another --out."
                )
        return stored | requested

    def save_settings(self, settings: Settings) -> None:
        write_json(self._manifest_path, _StudyManifest(FORMAT, settings))
