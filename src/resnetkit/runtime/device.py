"""The device, precision and threads that a call computes with."""

import contextlib
import os
import platform
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from resnetkit.config.hardware import AUTO, Hardware
from resnetkit.core.errors import ResnetkitError
from resnetkit.core.progress import Reporter
from resnetkit.runtime.accelerators import ACCELERATORS, Accelerator
from resnetkit.runtime.choosing import choose_device
from resnetkit.runtime.global_state import torch_defaults
from resnetkit.runtime.group import ProcessGroup, join
from resnetkit.runtime.memory import explaining_out_of_memory

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
PREFETCHED_BATCHES = 2
M = TypeVar("M", bound=torch.nn.Module)


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    precision: str
    threads: int
    backend: str = AUTO  # as the user asked; `backends.choosing` turns it into a back end
    group: ProcessGroup = field(default_factory=ProcessGroup)

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    @property
    def accelerator(self) -> Accelerator | None:
        return ACCELERATORS.get(self.device.type)

    @property
    def accelerated(self) -> bool:
        return self.device.type != "cpu"

    @property
    def prefetch(self) -> int:
        """How many batches to decode ahead. On a CPU that would only take cores from the network."""
        return PREFETCHED_BATCHES if self.accelerated else 0

    @property
    def hardware(self) -> str:
        if self.accelerator:
            return self.accelerator.description(self.device)
        return str(torch.cpu.get_capabilities().get("cpu_name") or platform.machine())

    @property
    def device_memory(self) -> int:
        return self.accelerator.memory(self.device) if self.accelerator else 0

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Put torch's process-wide settings in force, and give the caller's own back afterwards."""
        with torch_defaults(), explaining_out_of_memory(), contextlib.ExitStack() as stack:
            if (threads := torch.get_num_threads()) != self.threads:
                stack.callback(torch.set_num_threads, threads)
                torch.set_num_threads(self.threads)
            if self.accelerator:
                stack.enter_context(self.accelerator.applied(self.device, self.precision))
            yield

    def autocast(self) -> torch.autocast:
        # Inside a caller's autocast, PyTorch would go on using its bf16 copies of the weights from an earlier step.
        torch.clear_autocast_cache()
        mixed = self.precision != "fp32"
        return torch.autocast(self.device.type, self.dtype if mixed else None, enabled=mixed)

    def seed_step(self, seed: int, step: int) -> None:
        """Seed torch for one step of one process, so that a resumed run draws the same numbers."""
        value = (
            hash((seed, step, self.group.rank)) % 2**63
        )  # Python hashes integers alike in every process
        torch.default_generator.manual_seed(value)
        if self.accelerator:
            self.accelerator.module.manual_seed(value)

    def place(self, module: M, dtype: torch.dtype | None = None) -> M:
        """Move `module` to the device, in the channels-last memory layout."""
        return module.to(self.device, dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def send(self, values: Any) -> Tensor:
        """An array or tensor on the device."""
        tensor = torch.as_tensor(values)
        return (
            self.accelerator.send(tensor, self.device)
            if self.accelerator
            else tensor.to(self.device)
        )


def has_bf16(device: torch.device) -> bool:
    """Whether the hardware has bf16 instructions. oneDNN also offers bf16 where it emulates it, slower than fp32."""
    if accelerator := ACCELERATORS.get(device.type):
        return accelerator.fastest_precision(device) == "bf16"
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def supports_precision(precision: str, device: torch.device) -> bool:
    """Whether a run that began in `precision` should go on in it."""
    return {"fp32": True, "bf16": has_bf16(device), "fp16": device.type != "cpu"}[precision]


def start(
    hardware: Hardware,
    reporter: Reporter | None = None,
    distributed: bool = False,
    training: bool = False,
) -> Runtime:
    """Decide what `hardware` leaves open. With `distributed`, join the other processes that torchrun started."""
    distributed = distributed and int(os.environ.get("WORLD_SIZE", 1)) > 1
    device = choose_device(hardware.device, distributed, training, reporter or Reporter())
    precision = _precision(hardware.precision, device)
    group = join(device) if distributed else ProcessGroup()
    return Runtime(
        device, precision, hardware.threads or torch.get_num_threads(), hardware.backend, group
    )


def _precision(asked: str, device: torch.device) -> str:
    if accelerator := ACCELERATORS.get(device.type):
        return accelerator.fastest_precision(device) if asked == AUTO else asked
    if asked == "fp16":
        raise ResnetkitError(
            "fp16 is for GPUs, and this runs on the CPU. Leave out --precision, or give bf16 or fp32."
        )
    return asked if asked != AUTO else "bf16" if has_bf16(device) else "fp32"
