"""The photos' features: their network, their file, and computing them on a thread."""

import contextlib
import io
import threading
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from resnetkit.core.errors import ResnetkitError
from resnetkit.core.problems import Problem, as_problems, other_scale
from resnetkit.core.progress import Reporter
from resnetkit.data.checks import hashes
from resnetkit.data.dataset import LabelKind
from resnetkit.data.inputs import ImageInputs
from resnetkit.data.sources.files import Files
from resnetkit.data.workers import chunks
from resnetkit.labelling.decisions import MAX_CLASSES
from resnetkit.labelling.ordering import spot_check_count
from resnetkit.labelling.photos import KEY_BYTES, Photos
from resnetkit.labelling.suggestions import Embedding
from resnetkit.runtime import Runtime
from resnetkit.tasks import registry
from resnetkit.tasks.features import FeatureExtractor
from resnetkit.tasks.probe import signed_square_root
from resnetkit.weights import file

FORMAT = 1  # of the file of features
RECORDS_AT_ONCE = 2048
FIRST_PHOTOS = 128  # these go before even the labelled ones, so that there are soon some to suggest


@dataclass(frozen=True)
class PhotoBatch:
    indices: list[int]  # of the readable files
    features: np.ndarray  # (indices, width)
    scores: np.ndarray  # (indices, the model's own classes)
    failures: dict[int, str]  # why each of the other files cannot be read


class FrozenNetwork:
    """Gives a photo's features, and its scores for the model's own `classes`.

    The features are the last stage's mean, with the mean and the maximum of the stage before it.
    `classes` is empty unless the page can start with them. ImageNet's are too many.
    """

    def __init__(self, model: file.Model, runtime: Runtime) -> None:
        card = model.card
        gives_one_class = registry.named(card.task).label_kind is LabelKind.ONE_CLASS
        self.classes = card.classes if gives_one_class and len(card.classes) <= MAX_CLASSES else ()
        if not self.classes:
            # Its own answers are not used, so it may see the whole photo, and only once.
            whole_photo = card.preprocessing.changed(
                resize="squash", scale_to=None, interpolation="bilinear", mirror=False
            )
            model = replace(model, card=card.changed(preprocessing=whole_photo))
        self.other_scales: list[Problem] = []  # of the files that have been run
        self.digest = file.digest(model)
        self._extractor = FeatureExtractor(model, runtime, earlier_stages=True)
        self.width = self._extractor.width
        if self._extractor.earlier_channels:
            self.width += 2 * self._extractor.earlier_channels[-1]

    def run(self, paths: Sequence[Path]) -> Iterator[PhotoBatch]:
        """Yield the features and scores of these files, batch by batch."""
        batches = chunks(len(paths), self._extractor.batch_size)
        inputs = ImageInputs(paths, self._extractor.card.windowing)
        for batch in self._extractor.load(inputs, batches):
            if batch.indices:
                features, scores = self._features_and_scores(np.stack(batch.prepared))
            else:
                features, scores = np.empty((0, self.width)), np.empty((0, len(self.classes)))
            yield PhotoBatch(batch.indices, features, scores, batch.failures)
        for index, warning in sorted(inputs.warnings.items()):
            self.other_scales.append(other_scale(paths[index], warning))

    def _features_and_scores(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        pooled = self._extractor.features(pixels)
        parts = [pooled.last]
        if pooled.earlier_channels:
            parts += pooled.of_earlier_stage(-1)
        # Unit length gives every part the same weight.
        features = torch.cat([F.normalize(signed_square_root(part)) for part in parts], 1)
        logits = self._extractor.head_logits(pooled).sum(1)[:, : len(self.classes)]
        scores = (logits / self._extractor.card.temperature).softmax(1)
        return features.nan_to_num().cpu().numpy(), scores.nan_to_num().cpu().numpy()


class FeatureFile:
    """Keeps features on disk, so that a photo goes through the network once.

    The file has records of one length, and only grows. Labelling does not depend on it, so an
    error only sets `failure`. Nothing is written after that, since a record may be cut short.
    """

    def __init__(self, folder: Path, model_digest: str, width: int, class_count: int) -> None:
        self.path = folder / f"features-{FORMAT}-{model_digest[:16]}.bin"
        self.failure: OSError | None = None
        self._record = np.dtype(
            [
                ("key", f"V{KEY_BYTES}"),
                ("trained_on", "?"),
                ("features", "<f2", (width,)),
                ("scores", "<f2", (class_count,)),
            ]
        )

    def read(self, keys: Sequence[bytes]) -> Iterator[tuple[list[int], np.ndarray]]:
        """Yield, in batches, the positions among `keys` that have a record, and those records."""
        wanted = {key: position for position, key in enumerate(keys)}
        record_bytes = self._record.itemsize
        with self._noting_failure(), self.path.open("a+b") as stream:
            length = stream.seek(0, io.SEEK_END)
            stream.truncate(length - length % record_bytes)  # a kill may have cut the last short
            stream.seek(0)
            for _ in range(0, length // record_bytes, RECORDS_AT_ONCE):
                records = np.frombuffer(stream.read(RECORDS_AT_ONCE * record_bytes), self._record)
                positions = np.array([wanted.pop(key, -1) for key in records["key"].tolist()])
                is_wanted = positions >= 0
                yield positions[is_wanted].tolist(), records[is_wanted]

    def add(
        self,
        keys: Sequence[bytes],
        trained_on: Sequence[bool],
        features: np.ndarray,
        scores: np.ndarray,
    ) -> np.ndarray:
        """Append a record for each key. Return the records, rounded as `read` will give them."""
        records = np.zeros(len(keys), self._record)
        records["key"] = keys
        records["trained_on"] = trained_on
        records["features"] = features
        records["scores"] = scores
        if not self.failure:
            with self._noting_failure(), self.path.open("ab") as stream:
                stream.write(records.tobytes())
        return records

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.failure = error


class Extraction:
    """Fills `embedding` with every photo's features, from the file or else from the network."""

    def __init__(
        self, photos: Photos, network: FrozenNetwork, folder: Path, trained_on: Collection[str]
    ) -> None:
        """Keep the features in `folder`. `trained_on` has the digests of the network's images."""
        self.photos = photos
        self.embedding = Embedding(len(photos), len(network.classes))
        self.failure: str | None = None  # why no more features will come
        self._network = network
        self._trained_on = set(trained_on)
        self._file = FeatureFile(folder, network.digest, network.width, len(network.classes))
        self._stop = threading.Event()

    @contextlib.contextmanager
    def in_background(self, labelled: Collection[str], reporter: Reporter) -> Iterator[None]:
        """Call `run` on a thread, and stop it when the block ends."""

        def work() -> None:
            try:
                self.run(labelled, reporter)
            except Exception as error:  # labelling can go on without more features
                self.failure = f"No more features are computed: {error}"
                reporter.note(self.failure)
                if not isinstance(error, ResnetkitError):
                    raise

        thread = threading.Thread(target=work, name="features")
        thread.start()
        try:
            yield
        finally:
            self._stop.set()
            thread.join()

    def run(self, labelled: Collection[str], reporter: Reporter) -> None:
        """Make every readable photo ready. Those named in `labelled` are computed early."""
        total = len(self.photos)
        for positions, records in self._records(labelled):
            if self._stop.is_set():
                return
            self.embedding.add(
                positions, records["features"], records["scores"], records["trained_on"]
            )
            done = int(self.embedding.vectors.ready.sum()) + len(self.photos.unreadable)
            reporter.advance("features", min(done, total), total)
        reporter.note_problems(as_problems(self.photos.unreadable.copy()))
        reporter.note_problems(self._network.other_scales)
        self.embedding.fit()
        if self._file.failure:
            reporter.note(
                f"Cannot write {self._file.path}: {self._file.failure.strerror}. "
                "The next start computes the features again."
            )

    def _records(self, labelled: Collection[str]) -> Iterator[tuple[list[int], np.ndarray]]:
        """Yield photos with their records: those in the file, then those that it lacks."""
        names = self.photos.names
        # The keys are taken before the files are read, so one that changes meanwhile is redone.
        keys = [self.photos.key(name) for name in names]
        yield from self._file.read(keys)

        missing = self._missing_by_urgency(labelled)
        source = Files(self.photos.root)
        for batch in self._network.run([source.root / names[photo] for photo in missing]):
            for index, reason in batch.failures.items():
                self.photos.unreadable[names[missing[index]]] = reason
            photos = [missing[index] for index in batch.indices]
            seen = [hashes.is_among(source, names[photo], self._trained_on) for photo in photos]
            batch_keys = [keys[photo] for photo in photos]
            yield photos, self._file.add(batch_keys, seen, batch.features, batch.scores)

    def _missing_by_urgency(self, labelled: Collection[str]) -> list[int]:
        """Return the photos that are not ready: some to suggest, the labelled ones, the rest."""
        first_to_suggest = spot_check_count(len(self.photos))  # the spot checks come before it

        def rank(photo: int) -> tuple[bool, bool]:
            is_first = first_to_suggest <= photo < first_to_suggest + FIRST_PHOTOS
            return not is_first, self.photos.names[photo] not in labelled

        return sorted(np.flatnonzero(~self.embedding.vectors.ready).tolist(), key=rank)
