"""`predict --sort`: a copy of each image in the folder of its class."""

import os
import re
import shutil
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from resnetkit.core.errors import ResnetkitError, listing
from resnetkit.core.files import writing
from resnetkit.data.classes import tidy
from resnetkit.data.readers.names import SORTED_UNFAMILIAR, SORTED_UNLABELLED
from resnetkit.data.video import is_video
from resnetkit.results import Prediction
from resnetkit.tasks.outputs import PredictionJob, Writer

NAME_BYTES = 200  # most file systems take 255, and a number may be added
# What Windows refuses in a name, which includes what other systems do; and a first dot, which would hide it.
UNSAFE = re.compile(r'[<>:"/\\|?*\x00-\x1f\x7f]|^\.|[. ]$')
DEVICE = re.compile(r"(con|prn|aux|nul|conin\$|conout\$|(com|lpt)[0-9¹²³]) *(\.|$)", re.IGNORECASE)


class SortedCopies(Writer):
    def __init__(self, target: Path, job: PredictionJob) -> None:
        super().__init__(target, job)
        if any(is_video(file.name) for file in job.files):
            raise ResnetkitError(
                "--sort copies image files, and a video's frames are not files. Give --csv for those."
            )
        self.folders = folder_names(job.predictor.card.classes)
        self.tries: Counter[Path] = (
            Counter()
        )  # by the path that a copy would have with its own name
        self.renamed: dict[str, str] = {}

    def record(self, prediction: Prediction) -> None:
        if prediction.error or prediction.path is None:
            return
        folders = [SORTED_UNFAMILIAR if prediction.unfamiliar else SORTED_UNLABELLED]
        if prediction.label is not None and not prediction.unfamiliar:
            labels = [one.label for one in prediction.labels or ()] or [prediction.label]
            folders = [self.folders[label] for label in labels]
            self.renamed |= {
                label: folder
                for label, folder in zip(labels, folders, strict=True)
                if label != folder
            }
        for folder in folders:
            self._copy(Path(prediction.path), self.target / folder)

    def finish(self, predictions: Sequence[Prediction]) -> None:
        if self.renamed:
            changes = listing([f"{label} is in {folder}" for label, folder in self.renamed.items()])
            self.job.reporter.note(
                f"Some classes cannot have a folder of their own name: {changes}."
            )

    def _copy(self, source: Path, folder: Path) -> None:
        with writing(folder / source.name):
            folder.mkdir(parents=True, exist_ok=True)
            copy = self._new_file(folder / source.name)
            try:
                status = source.stat()
                shutil.copyfile(source, copy)
                os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))
            except OSError:
                copy.unlink()
                raise

    def _new_file(self, wanted: Path) -> Path:
        """An empty file at `wanted`, or with a number if that is taken. The file system says which names are equal."""
        while True:
            self.tries[wanted] += 1
            number = self.tries[wanted]
            path = (
                wanted
                if number == 1
                else wanted.with_name(f"{_shortened(wanted.stem)}-{number}{wanted.suffix}")
            )
            try:
                path.touch(exist_ok=False)
            except FileExistsError:
                continue
            return path


def folder_names(classes: Sequence[str]) -> dict[str, str]:
    """For each class, a name that any file system takes and tells from the others, even if it ignores case."""
    plain = {name: UNSAFE.sub("_", _shortened(tidy(name))) or "_" for name in classes}
    plain = {name: "_" * bool(DEVICE.match(own)) + own for name, own in plain.items()}
    found, taken, tries = dict[str, str](), {SORTED_UNFAMILIAR, SORTED_UNLABELLED}, Counter[str]()
    for name in sorted(
        plain, key=lambda name: plain[name] != name
    ):  # those that need no change choose first
        folder = plain[name]
        while tidy(folder.casefold()) in taken:
            tries[plain[name]] += 1
            folder = f"{plain[name]}-{tries[plain[name]] + 1}"
        taken.add(tidy(folder.casefold()))
        found[name] = folder
    return found


def _shortened(name: str) -> str:
    return name.encode(errors="replace")[:NAME_BYTES].decode(errors="ignore")
