"""Filling in every photo's features on a thread, while the page is in use."""

import contextlib
import threading
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np

from resnetkit.core.errors import ResnetkitError
from resnetkit.core.problems import as_problems
from resnetkit.core.progress import Reporter
from resnetkit.data.checks import hashes
from resnetkit.data.sources.files import Files
from resnetkit.labelling.cache import Cache
from resnetkit.labelling.embedding import Embedding
from resnetkit.labelling.network import FrozenNetwork
from resnetkit.labelling.ordering import checks_among
from resnetkit.labelling.photos import Photos

FIRST_PHOTOS = 128  # these go before even the labelled ones, so that there are soon some to suggest


class Extraction:
    """`trained_on` has the digests of the images that the network was trained on."""

    def __init__(
        self, photos: Photos, network: FrozenNetwork, folder: Path, trained_on: Collection[str]
    ) -> None:
        self.photos, self.network, self.trained_on = photos, network, set(trained_on)
        self.cache = Cache(folder, network.digest, network.width, len(network.classes))
        self.embedding = Embedding(len(photos), len(network.classes))
        self.failure: str | None = None
        self._stop = threading.Event()

    @contextlib.contextmanager
    def in_background(self, labelled: Collection[str], reporter: Reporter) -> Iterator[None]:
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
        for positions, records in self._records(labelled, reporter):
            if self._stop.is_set():
                return
            self.embedding.add(
                positions, records["features"], records["scores"], records["trained_on"]
            )
            done = int(self.embedding.vectors.ready.sum()) + len(self.photos.unreadable)
            reporter.advance("features", min(done, len(self.photos)), len(self.photos))
        self.embedding.fit()
        if self.cache.failure:
            reason = self.cache.failure.strerror
            reporter.note(
                f"Cannot write {self.cache.path}: {reason}. The next start computes the features again."
            )

    def _records(
        self, labelled: Collection[str], reporter: Reporter
    ) -> Iterator[tuple[list[int], np.ndarray]]:
        names, source = self.photos.names, Files(self.photos.root)
        keys = list(
            map(self.photos.key, names)
        )  # before the files are read, so one that changes meanwhile is redone
        yield from self.cache.read(keys)
        missing = np.flatnonzero(~self.embedding.vectors.ready).tolist()
        first = range(start := checks_among(len(names)), start + FIRST_PHOTOS)
        missing.sort(key=lambda at: (at not in first, names[at] not in labelled))
        for indices, features, scores, failures in self.network.run(
            [source.root / names[at] for at in missing]
        ):
            for index, reason in failures.items():
                self.photos.unreadable[names[missing[index]]] = reason
            positions = [missing[index] for index in indices]
            seen = [hashes.is_among(source, names[at], self.trained_on) for at in positions]
            yield positions, self.cache.add([keys[at] for at in positions], seen, features, scores)
        reporter.note_problems(as_problems(self.photos.unreadable.copy()))
