"""Borrowing torch's random generators, of which a process has only one for each device."""

import contextlib
import threading
from collections.abc import Iterator

import torch

_borrowed = threading.RLock()


@contextlib.contextmanager
def own_randomness(device: torch.device | None = None) -> Iterator[None]:
    """Give the generators back afterwards as they were. A second thread waits here until the first has finished."""
    kind = device.type if device else "cpu"
    with _borrowed, torch.random.fork_rng([] if kind == "cpu" else [device], device_type=kind):
        yield


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Layers that are built in here get the initial weights that follow from `seed`."""
    with own_randomness():
        torch.default_generator.manual_seed(seed)
        yield
