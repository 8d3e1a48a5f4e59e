"""From `--device` to a device that works."""

import os

import torch

from resnetkit.config.hardware import AUTO
from resnetkit.core.errors import ResnetkitError
from resnetkit.core.progress import Reporter
from resnetkit.runtime.accelerators import ACCELERATORS, Accelerator


def choose_device(name: str, distributed: bool, training: bool, reporter: Reporter) -> torch.device:
    """`auto` passes over an accelerator that does not work, with a note.

    One that was asked for is refused. So is one under torchrun, where the other processes' devices might work.
    """
    kind, _, number = name.partition(":")
    for accelerator in ACCELERATORS.values():
        found = (
            kind == AUTO
            and accelerator.module.device_count()
            and (accelerator.shareable or not distributed)
        )
        if found or kind == accelerator.name:
            device = _numbered(accelerator, number, distributed)
            if not (obstacle := accelerator.obstacle(device, training)):
                return device
            fault = f"{device} cannot be used: {obstacle}. {accelerator.remedy}"
            if distributed or kind != AUTO:
                raise ResnetkitError(f"{fault} Or give --device cpu.")
            reporter.note(f"This runs on the CPU, because {fault}")
    if number not in ("", "0"):
        raise _missing("cpu", number)
    return torch.device("cpu")


def _numbered(accelerator: Accelerator, number: str, distributed: bool) -> torch.device:
    """Under torchrun, each process takes the device with its own number on this machine."""
    if distributed and not accelerator.shareable:
        raise ResnetkitError(
            f"Several processes cannot share {accelerator.name}. Start one, or give --device cpu."
        )
    if distributed and number and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1:
        raise ResnetkitError(
            f"--device {accelerator.name}:{number} would put every process on one GPU. "
            f"Give --device {accelerator.name}, and choose the GPUs with CUDA_VISIBLE_DEVICES."
        )
    index = number or (os.environ.get("LOCAL_RANK", "0") if distributed else "0")
    if not index.isdecimal() or int(index) >= accelerator.module.device_count():
        raise _missing(accelerator.name, index)
    return accelerator.device(int(index))


def _missing(kind: str, index: str) -> ResnetkitError:
    return ResnetkitError(
        f"There is no device '{kind}:{index}' here. Leave out --device, or give --device cpu."
    )
