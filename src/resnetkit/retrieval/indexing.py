"""Bringing an index up to date with a folder of images."""

import hashlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from resnetkit.core.errors import ResnetkitError
from resnetkit.core.progress import Reporter
from resnetkit.data.decode import decode
from resnetkit.data.workers import chunks
from resnetkit.retrieval import encodings
from resnetkit.retrieval.store import Contents, FileState, Header
from resnetkit.tasks.classification.predictor import Classifier, centres

MOST_FITTED, FITTED_BYTES = 4000, 400_000_000
SAVE_SECONDS = 180


def descriptors_of(classifier: Classifier, pixels: np.ndarray) -> Tensor:
    """(images, cells, channels), in half precision, so that a query is rounded as the index was."""
    return classifier.runners[0].extractor.maps(pixels).flatten(2).mT.half().cpu()


@dataclass
class _Files:
    """Images for a predictor to load. Each file's state is noted before it is read, so one that changes meanwhile is
    indexed again next time."""

    root: Path
    names: list[str]
    state_of: Callable[[str], FileState]
    states: dict[int, FileState] = field(default_factory=dict)
    pixels: np.ndarray | None = None

    def image(self, index: int, short_side: int | None = None) -> Image.Image:
        self.states[index] = self.state_of(self.names[index])
        return decode(self.root / self.names[index], short_side)

    def original_size(self, index: int) -> tuple[int, int]:
        return self.image(index).size


@dataclass
class Indexer:
    root: Path
    classifier: Classifier
    reporter: Reporter
    unreadable: dict[str, str] = field(default_factory=dict)
    rows: dict[str, tuple[FileState, Tensor]] = field(default_factory=dict)

    def start(self, names: list[str], header: Header) -> Contents:
        """Fit an encoder to a sample, which then makes the first rows."""
        size, pooled = self.classifier.card.preprocessing.size, header.encoding == "pooled"
        example = descriptors_of(self.classifier, np.zeros((1, size, size, 3), np.uint8))
        count = MOST_FITTED if pooled else min(MOST_FITTED, max(1, FITTED_BYTES // example.nbytes))
        sample = [
            names[at] for at in sorted(np.random.default_rng(0).permutation(len(names))[:count])
        ]
        batches = [
            (states, cells.float().mean(1, keepdim=True) if pooled else cells)
            for states, cells in self._descriptors(sample, "learning the encoding")
        ]
        if not batches:
            name, reason = self.unreadable.popitem()
            raise ResnetkitError(
                f"None of the images in {self.root} can be read. For one, {name}: {reason}."
            )
        descriptors = torch.cat([cells for _, cells in batches])
        encoder = encodings.fit(header.encoding, descriptors, header.dimensions, header.whiten)
        for states, cells in batches:
            self._add(states, encoder(cells))
        return self.contents(
            Contents(replace(header, fitted_on=len(descriptors)), encoder, [], [], torch.empty(0))
        )

    def reuse(self, names: list[str], stored: Contents) -> None:
        """Keep the row of each file whose content the index has, under whatever name."""
        by_name = dict(zip(stored.names, stored.states, strict=True))
        by_digest = {
            state[2]: vector for state, vector in zip(stored.states, stored.vectors, strict=True)
        }
        lengths = {state[0] for state in stored.states}
        for done, name in enumerate(names, 1):
            state = self._state(name, by_name.get(name), lengths)
            if state[2] in by_digest:
                self.rows[name] = state, by_digest[state[2]]
            self.reporter.advance("comparing", done, len(names))

    def complete(self, names: list[str], base: Contents, save: Callable[[Contents], None]) -> None:
        """Encode the files that have no row yet. What is done is saved now and then, and on Ctrl-C."""
        due = time.monotonic() + SAVE_SECONDS
        try:
            missing = [
                name for name in names if name not in self.rows and name not in self.unreadable
            ]
            for states, cells in self._descriptors(missing, "indexing"):
                self._add(states, base.encoder(cells))
                if time.monotonic() > due:
                    save(self.contents(base))
                    due = time.monotonic() + SAVE_SECONDS
        except KeyboardInterrupt:
            if self.rows:
                save(self.contents(base))
            raise

    def contents(self, base: Contents) -> Contents:
        if not self.rows:
            raise ResnetkitError(
                f"None of the images in {self.root} can be read, so the index stays as it was."
            )
        names = sorted(self.rows)
        states, vectors = zip(*(self.rows[name] for name in names), strict=True)
        return replace(base, names=names, states=list(states), vectors=torch.stack(vectors))

    def _add(self, states: dict[str, FileState], vectors: Tensor) -> None:
        self.rows |= {
            name: (state, vector)
            for (name, state), vector in zip(states.items(), vectors, strict=True)
        }

    def _state(
        self, name: str, before: FileState | None = None, lengths: set[int] | None = None
    ) -> FileState:
        """The file is hashed only if its length or time differs from `before`, and its length is among `lengths`."""
        path = self.root / name
        try:
            status = path.stat()
            if before and before[:2] == (status.st_size, status.st_mtime_ns):
                return before
            if lengths is None or status.st_size in lengths:
                with path.open("rb") as content:
                    return (
                        status.st_size,
                        status.st_mtime_ns,
                        hashlib.file_digest(content, "sha256").hexdigest()[:32],
                    )
        except OSError:  # the decoder reports it
            pass
        return -1, -1, f"unread {name}"

    def _descriptors(
        self, names: list[str], stage: str
    ) -> Iterator[tuple[dict[str, FileState], Tensor]]:
        files = _Files(self.root, names, self._state)
        batches = chunks(len(names), self.classifier.batch_size)
        for indices, batch in zip(batches, self.classifier.load(files, batches), strict=True):
            self.unreadable |= {names[index]: reason for index, reason in batch.failures.items()}
            if batch.indices:
                cells = descriptors_of(self.classifier, centres(batch.prepared))
                yield {names[index]: files.states.pop(index) for index in batch.indices}, cells
            self.reporter.advance(stage, indices.stop, len(names))
