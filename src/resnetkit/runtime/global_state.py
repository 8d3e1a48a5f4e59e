"""PyTorch's process-wide state, borrowed for a block and then restored.

A program that calls resnetkit may have its own default dtype, autocast and random generators. They
must neither change our results nor be changed by us.
"""

import contextlib
import threading
from collections.abc import Iterator

import torch

_generator_lock = threading.RLock()


@contextlib.contextmanager
def torch_defaults() -> Iterator[None]:
    """Run a block in PyTorch's default modes: fp32, no inference mode and no autocast."""
    with contextlib.ExitStack() as stack:
        callers_dtype = torch.get_default_dtype()
        if callers_dtype != torch.float32:
            stack.callback(torch.set_default_dtype, callers_dtype)
            torch.set_default_dtype(torch.float32)
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
        for device_type in ("cpu", "cuda", "mps"):
            if torch.is_autocast_enabled(device_type):
                stack.enter_context(torch.autocast(device_type, enabled=False))
        yield


@contextlib.contextmanager
def forked_rng(device: torch.device | None = None) -> Iterator[None]:
    """Run a block, then restore the random generators of the CPU and of `device`.

    A process has one generator for each device, so a second thread waits for the first to finish.
    """
    device_type = device.type if device else "cpu"
    accelerators = [] if device_type == "cpu" else [device]
    with _generator_lock, torch.random.fork_rng(accelerators, device_type=device_type):
        yield


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Run a block with the CPU's generator seeded, so that new layers get reproducible weights."""
    with forked_rng():
        torch.default_generator.manual_seed(seed)
        yield
