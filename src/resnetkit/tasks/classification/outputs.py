"""The files that `predict` writes for a classifier: --csv, --embeddings, --maps and --sort."""

import io
import os
import re
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from resnetkit.core.errors import ResnetkitError, listing
from resnetkit.core.files import WINDOWS_DEVICE, WINDOWS_RESERVED_CHARACTERS, GrowingFile, writing
from resnetkit.data.classes import tidy
from resnetkit.data.video import is_video
from resnetkit.data.vocabulary import SORTED_UNFAMILIAR, SORTED_UNLABELLED
from resnetkit.results import Prediction
from resnetkit.tasks.classification.predictor import Classifier, ImageOutput, PreparedImage, Runner
from resnetkit.tasks.outputs import PredictionJob, PredictionTable, Row, Writer, score_cell
from resnetkit.tasks.predictor import Predicted

MAP_SIDE = 320
HEAT_COLOUR = (255, 70, 0)
MAX_HEAT_OPACITY = 170  # of 255

MAX_NAME_BYTES = 200  # most file systems take 255, and a number may be added
# What Windows refuses in a name, which covers other systems; and a first dot, which would hide it.
UNSAFE_CHARACTERS = re.compile(WINDOWS_RESERVED_CHARACTERS.pattern + r"|\x7f|^\.")


def _refuse_own_network(job: PredictionJob, flag: str) -> None:
    if _first_runner(job).card.has_own_network:
        raise ResnetkitError(f"Your own network shows only its logits, so leave out {flag}.")


def _first_runner(job: PredictionJob) -> Runner:
    assert isinstance(job.predictor, Classifier)
    return job.predictor.runners[0]


class LabelTable(PredictionTable):
    """A row for each label of an image. With `--top K`, the K best classes have columns too."""

    def __init__(self, target: Path, job: PredictionJob) -> None:
        card = job.predictor.card
        self.top = min(job.top, len(card.classes)) if job.ranked and job.top > 1 else 0
        self.marks_unfamiliar = card.unfamiliar_above is not None
        columns = ["activation_map"]
        for number in range(1, self.top + 1):
            columns += [f"label_{number}", f"score_{number}"]
        if self.marks_unfamiliar:
            columns.append("unfamiliar")
        self.extra_columns = columns
        super().__init__(target, job)

    def rows(self, prediction: Prediction) -> Iterator[Row]:
        cells = [prediction.activation_map]
        if prediction.top:
            for best in prediction.top[: self.top]:
                cells += [best.label, score_cell(best.score)]
        else:  # an unreadable image
            cells += [None, None] * self.top
        if self.marks_unfamiliar:
            unfamiliar = prediction.unfamiliar
            cells.append(None if unfamiliar is None else str(unfamiliar).lower())
        if not prediction.labels:
            yield prediction.label, prediction.score, cells
            return
        for answer in prediction.labels:
            yield answer.label, answer.score, cells


class Embeddings(Writer):
    """A .npy file with a row for each answer. At any time it opens, with the rows so far."""

    def __init__(self, target: Path, job: PredictionJob) -> None:
        super().__init__(target, job)
        if target.suffix.lower() != ".npy":
            raise ResnetkitError("--embeddings writes a NumPy array. End its name in .npy.")
        _refuse_own_network(job, "--embeddings")
        width = _first_runner(job).embedding_size
        if not width:
            raise ResnetkitError(
                "This export is from an earlier release, and gives no embeddings. Export it again."
            )
        self.width = width
        self.row_count = 0
        self.pending: np.ndarray | None = None  # the current image's row, if it could be read
        self.file = GrowingFile(target, self._header())

    def add(
        self, index: int, predicted: Predicted[PreparedImage, ImageOutput], prediction: Prediction
    ) -> Prediction:
        self.pending = predicted.output.embedding
        return prediction

    def record(self, prediction: Prediction) -> None:
        row = np.full(self.width, np.nan) if self.pending is None else self.pending
        self.file.append(row.astype("<f4").tobytes())
        self.pending = None
        self.row_count += 1
        with writing(self.target), self.target.open("r+b") as file:
            file.write(self._header())

    def finish(self, predictions: Sequence[Prediction]) -> None:
        if not predictions:
            self.file.append(b"")  # which writes the header

    def _header(self) -> bytes:
        """Return the file's header. NumPy pads it, so more rows do not make it longer."""
        fields = {"descr": "<f4", "fortran_order": False, "shape": (self.row_count, self.width)}
        buffer = io.BytesIO()
        np.lib.format.write_array_header_1_0(buffer, fields)
        return buffer.getvalue()


class ActivationMaps(Writer):
    """A picture for each image, of where the network saw its best class."""

    def __init__(self, target: Path, job: PredictionJob) -> None:
        super().__init__(target, job)
        _refuse_own_network(job, "--maps")
        self.runner = _first_runner(job)
        if not self.runner.has_activation_maps:
            raise ResnetkitError(
                "An export does not show its inner layers. For --maps, give the model that it came "
                "from."
            )

    def add(
        self, index: int, predicted: Predicted[PreparedImage, ImageOutput], prediction: Prediction
    ) -> Prediction:
        pixels = predicted.prepared.centre
        label = int(predicted.output.scores.argmax())
        if prediction.label is not None:  # a recall target need not have the best score
            label = self.runner.card.classes.index(prediction.label)
        activation = self.runner.activation_map(pixels, label)
        picture = heat_picture(square_picture(pixels, MAP_SIDE), activation)
        path = self.save_picture(picture, index, "png", prediction.frame)
        return replace(prediction, activation_map=path)


def square_picture(pixels: np.ndarray, side: int) -> Image.Image:
    """Return what the network saw, resized for showing."""
    return Image.fromarray(pixels).resize((side, side), Image.Resampling.BICUBIC)


def heat_picture(picture: Image.Image, activation: np.ndarray) -> Image.Image:
    """Return `picture` in grey, turning orange where the evidence is."""
    evidence = activation.clip(0)
    opacity = evidence * (MAX_HEAT_OPACITY / max(evidence.max(), 1e-9))
    mask = Image.fromarray(opacity.astype(np.uint8)).resize(picture.size, Image.Resampling.BICUBIC)
    grey = picture.convert("L").convert("RGB")
    return Image.composite(Image.new("RGB", picture.size, HEAT_COLOUR), grey, mask)


class SortedCopies(Writer):
    """A copy of each image in the folder of each of its classes. No file is written over."""

    def __init__(self, target: Path, job: PredictionJob) -> None:
        super().__init__(target, job)
        if any(is_video(file.name) for file in job.files):
            raise ResnetkitError(
                "--sort copies image files, and a video's frames are not files. Give --csv for "
                "those."
            )
        self.folders = folder_names(job.predictor.card.classes)
        self.renamed: dict[str, str] = {}  # the folders in use that differ from their class's name
        self.attempts: Counter[Path] = Counter()  # by the path that a copy has without a number

    def record(self, prediction: Prediction) -> None:
        if prediction.error or prediction.path is None:
            return
        source = Path(prediction.path)
        if prediction.unfamiliar:
            self._copy(source, SORTED_UNFAMILIAR)
        elif prediction.label is None:
            self._copy(source, SORTED_UNLABELLED)
        else:
            labels = [answer.label for answer in prediction.labels or ()] or [prediction.label]
            for label in labels:
                folder = self.folders[label]
                if folder != label:
                    self.renamed[label] = folder
                self._copy(source, folder)

    def finish(self, predictions: Sequence[Prediction]) -> None:
        if self.renamed:
            changes = listing([f"{label} is in {folder}" for label, folder in self.renamed.items()])
            self.job.reporter.note(
                f"Some classes cannot have a folder of their own name: {changes}."
            )

    def _copy(self, source: Path, folder: str) -> None:
        wanted = self.target / folder / source.name
        with writing(wanted):
            wanted.parent.mkdir(parents=True, exist_ok=True)
            copy = self._new_file(wanted)
            try:
                status = source.stat()
                shutil.copyfile(source, copy)
                os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))
            except OSError:
                copy.unlink()
                raise

    def _new_file(self, wanted: Path) -> Path:
        """Create an empty file at `wanted`, or with a number if that name is taken."""
        while True:
            self.attempts[wanted] += 1
            number = self.attempts[wanted]
            path = wanted
            if number > 1:
                path = wanted.with_name(f"{_shorten(wanted.stem)}-{number}{wanted.suffix}")
            try:
                path.touch(exist_ok=False)
            except FileExistsError:
                continue
            return path


def folder_names(classes: Sequence[str]) -> dict[str, str]:
    """Return a folder name for each class, which is its own even on a system that ignores case."""
    safe_names = {name: _safe_name(name) for name in classes}
    unchanged = [name for name in classes if safe_names[name] == name]
    changed = [name for name in classes if safe_names[name] != name]
    taken = {SORTED_UNFAMILIAR, SORTED_UNLABELLED}
    clashes: Counter[str] = Counter()
    folders = {}
    for name in unchanged + changed:  # those that need no change choose first
        folder = safe_name = safe_names[name]
        while tidy(folder.casefold()) in taken:
            clashes[safe_name] += 1
            folder = f"{safe_name}-{clashes[safe_name] + 1}"
        taken.add(tidy(folder.casefold()))
        folders[name] = folder
    return folders


def _safe_name(name: str) -> str:
    """Return `name`, changed so that any file system takes it."""
    safe = UNSAFE_CHARACTERS.sub("_", _shorten(tidy(name))) or "_"
    return f"_{safe}" if WINDOWS_DEVICE.match(safe) else safe


def _shorten(name: str) -> str:
    return name.encode(errors="replace")[:MAX_NAME_BYTES].decode(errors="ignore")
