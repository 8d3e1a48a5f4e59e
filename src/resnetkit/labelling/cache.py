"""Features on disk, so that a photo goes through the network once."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

FORMAT = 1
RECORDS_AT_ONCE = 2048


class Cache:
    """A file of fixed-length records, which only grows. Its name has the format and the model's digest.

    Labelling does not depend on it. After a `failure` nothing more is written, since a record may have been cut short.
    """

    def __init__(self, folder: Path, digest: str, width: int, classes: int) -> None:
        self.path = folder / f"features-{FORMAT}-{digest[:16]}.bin"
        fields = [
            ("key", "V16"),
            ("trained_on", "?"),
            ("features", "<f2", (width,)),
            ("scores", "<f2", (classes,)),
        ]
        self.record = np.dtype(fields)
        self.failure: OSError | None = None

    def read(self, keys: Sequence[bytes]) -> Iterator[tuple[list[int], np.ndarray]]:
        """The records of those `keys` that have one, in batches, each with its position among the keys."""
        waiting = {key: at for at, key in enumerate(keys)}
        with self._noting_failure(), self.path.open("a+b") as file:
            length = file.seek(0, 2)
            file.truncate(
                length - length % self.record.itemsize
            )  # a kill may have cut the last one short
            file.seek(0)
            while content := file.read(RECORDS_AT_ONCE * self.record.itemsize):
                records = np.frombuffer(content, self.record)
                positions = np.array([waiting.pop(key, -1) for key in records["key"].tolist()])
                yield positions[positions >= 0].tolist(), records[positions >= 0]

    def add(
        self,
        keys: Sequence[bytes],
        trained_on: Sequence[bool],
        features: np.ndarray,
        scores: np.ndarray,
    ) -> np.ndarray:
        records = np.zeros(len(keys), self.record)
        for name, values in zip(
            self.record.names or (), (keys, trained_on, features, scores), strict=True
        ):
            records[name] = values
        if not self.failure:
            with self._noting_failure(), self.path.open("ab") as file:
                file.write(records.tobytes())
        return records

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.failure = error
