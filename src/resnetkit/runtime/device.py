"""`Runtime`, the device, precision and threads of a call, and how `start` chooses them."""

import contextlib
import os
import platform
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from resnetkit.config.hardware import AUTO, Hardware
from resnetkit.core import cores
from resnetkit.core.errors import ResnetkitError
from resnetkit.core.progress import Reporter
from resnetkit.runtime.accelerators import ACCELERATORS, Accelerator
from resnetkit.runtime.global_state import torch_defaults
from resnetkit.runtime.group import ProcessGroup, join
from resnetkit.runtime.memory import explaining_out_of_memory

# The type of the maps. int16 is fp32 but for the products inside the native kernels' convolutions.
DTYPES = {
    "fp32": torch.float32,
    "int16": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
}
# What each value of ATEN_CPU_CAPABILITY rules out, by the starts of the features' names.
EXCLUDED_FEATURES = {"avx2": ("avx512", "avx_vnni", "amx"), "default": ("avx", "amx")}
PREFETCHED_BATCHES = 2
M = TypeVar("M", bound=torch.nn.Module)


@dataclass(frozen=True)
class Runtime:
    """The hardware that a call computes on, with nothing left to decide but the back end."""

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
        """How many batches to decode ahead. On a CPU that would take cores from the network."""
        return PREFETCHED_BATCHES if self.accelerated else 0

    @property
    def hardware(self) -> str:
        """The name of the processor or the GPU."""
        if self.accelerator:
            return self.accelerator.description(self.device)
        return str(torch.cpu.get_capabilities().get("cpu_name") or platform.machine())

    @property
    def device_memory(self) -> int:
        """The accelerator's memory in bytes, or 0 on a CPU."""
        return self.accelerator.memory(self.device) if self.accelerator else 0

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Put torch's process-wide settings in force for a block, then restore the caller's."""
        with torch_defaults(), explaining_out_of_memory(), contextlib.ExitStack() as stack:
            callers_threads = torch.get_num_threads()
            if callers_threads != self.threads:
                stack.callback(torch.set_num_threads, callers_threads)
                torch.set_num_threads(self.threads)
            if self.accelerator:
                stack.enter_context(self.accelerator.applied(self.device, self.precision))
            yield

    def autocast(self) -> torch.autocast:
        """Return the context in which a forward pass runs at this precision."""
        # Inside a caller's autocast, PyTorch would reuse an earlier step's casts of the weights.
        torch.clear_autocast_cache()
        mixed = self.dtype != torch.float32
        return torch.autocast(self.device.type, self.dtype if mixed else None, enabled=mixed)

    def seed_step(self, seed: int, step: int) -> None:
        """Seed torch for one step of one process, so that a resumed run draws the same numbers."""
        # Python hashes a tuple of integers alike in every process.
        step_seed = hash((seed, step, self.group.rank)) % 2**63
        torch.default_generator.manual_seed(step_seed)
        if self.accelerator:
            self.accelerator.module.manual_seed(step_seed)

    def place(self, module: M, dtype: torch.dtype | None = None) -> M:
        """Move `module` to the device, in the channels-last memory layout."""
        return module.to(self.device, dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def send(self, values: Any) -> Tensor:
        """Return an array or a tensor as a tensor on the device."""
        tensor = torch.as_tensor(values)
        if self.accelerator:
            return self.accelerator.send(tensor, self.device)
        return tensor.to(self.device)


def start(
    hardware: Hardware,
    reporter: Reporter | None = None,
    distributed: bool = False,
    training: bool = False,
) -> Runtime:
    """Decide what `hardware` leaves open, and return the runtime.

    With `distributed`, this process joins any others that torchrun started. With `training`, an
    accelerator must also compute gradients correctly to be chosen.
    """
    distributed = distributed and int(os.environ.get("WORLD_SIZE", 1)) > 1
    reporter = reporter or Reporter()
    device = _choose_device(hardware.device, distributed, training, reporter)
    return Runtime(
        device=device,
        precision=_choose_precision(hardware.precision, device, distributed, training, reporter),
        threads=hardware.threads or _default_threads(),
        backend=hardware.backend,
        group=join(device) if distributed else ProcessGroup(),
    )


def cpu_features() -> frozenset[str]:
    """Return the processor's features, less any that ATEN_CPU_CAPABILITY tells PyTorch to avoid."""
    excluded = EXCLUDED_FEATURES.get(os.environ.get("ATEN_CPU_CAPABILITY", ""), ())
    present = [name for name, value in torch.cpu.get_capabilities().items() if value is True]
    return frozenset(name for name in present if not name.startswith(excluded))


def has_bf16(device: torch.device) -> bool:
    """Return whether the hardware has bf16 instructions. Emulated bf16 is slower than fp32."""
    accelerator = ACCELERATORS.get(device.type)
    if accelerator:
        return accelerator.fastest_precision(device) == "bf16"
    return not cpu_features().isdisjoint({"avx512_bf16", "amx_bf16"})


def _default_threads() -> int:
    """Return torch's number of threads, corrected for torchrun and for a quota of CPU time."""
    threads = torch.get_num_threads()
    # torchrun sets OMP_NUM_THREADS=1 for several processes, however many cores there are.
    if threads == 1 and cores.local_processes() > 1:
        return cores.cores_per_process()
    return min(threads, cores.available_cores())


def _choose_precision(
    requested: str, device: torch.device, distributed: bool, training: bool, reporter: Reporter
) -> str:
    """Return a working precision for `--precision`.

    `auto` falls back to fp32 with a note, except under torchrun, whose processes must agree.
    """
    accelerator = ACCELERATORS.get(device.type)
    if not accelerator:
        return _cpu_precision(requested, device)
    if requested == "int16":
        raise ResnetkitError(
            f"int16 is for CPUs, and this runs on {device}. "
            "Leave out --precision, or give --device cpu."
        )
    precision = accelerator.fastest_precision(device) if requested == AUTO else requested
    if precision == "fp32":  # the device was chosen by a trial in it
        return precision
    obstacle = accelerator.obstacle(device, training, DTYPES[precision])
    if not obstacle:
        return precision
    fault = f"{device} cannot compute in {precision}: {obstacle}."
    if distributed or requested != AUTO:
        raise ResnetkitError(f"{fault} Give --precision fp32.")
    reporter.note(f"This runs in fp32, because {fault}")
    return "fp32"


def _cpu_precision(requested: str, device: torch.device) -> str:
    if requested == "fp16":
        raise ResnetkitError(
            "fp16 is for GPUs, and this runs on the CPU. "
            "Leave out --precision, or give bf16 or fp32."
        )
    if requested != AUTO:
        return requested
    return "bf16" if has_bf16(device) else "fp32"


def _choose_device(
    requested: str, distributed: bool, training: bool, reporter: Reporter
) -> torch.device:
    """Return a working device for `--device`.

    `auto` skips an accelerator that does not work, with a note. One that was asked for by name is
    refused instead. So is one under torchrun, where the other processes' devices might work.
    """
    kind, _, number = requested.partition(":")
    for accelerator in _accelerators_to_try(kind, distributed):
        device = _device_of(accelerator, number, distributed)
        obstacle = accelerator.obstacle(device, training)
        if not obstacle:
            return device
        fault = f"{device} cannot be used: {obstacle}. {accelerator.remedy}"
        if distributed or kind != AUTO:
            raise ResnetkitError(f"{fault} Or give --device cpu.")
        reporter.note(f"This runs on the CPU, because {fault}")
    if number not in ("", "0"):
        raise _no_such_device("cpu", number)
    return torch.device("cpu")


def _accelerators_to_try(kind: str, distributed: bool) -> Iterator[Accelerator]:
    for accelerator in ACCELERATORS.values():
        is_allowed = accelerator.supports_torchrun or not distributed
        is_automatic = kind == AUTO and is_allowed and accelerator.module.device_count() > 0
        if is_automatic or kind == accelerator.name:
            yield accelerator


def _device_of(accelerator: Accelerator, number: str, distributed: bool) -> torch.device:
    """Return the device with this number. Under torchrun the default is the local rank."""
    if distributed and not accelerator.supports_torchrun:
        raise ResnetkitError(
            f"Several processes cannot share {accelerator.name}. Start one, or give --device cpu."
        )
    if distributed and number and cores.local_processes() > 1:
        raise ResnetkitError(
            f"--device {accelerator.name}:{number} would put every process on one GPU. "
            f"Give --device {accelerator.name}, and choose the GPUs with CUDA_VISIBLE_DEVICES."
        )
    default_number = os.environ.get("LOCAL_RANK", "0") if distributed else "0"
    number = number or default_number
    if not number.isdecimal() or int(number) >= accelerator.module.device_count():
        raise _no_such_device(accelerator.name, number)
    return accelerator.device(int(number))


def _no_such_device(kind: str, number: str) -> ResnetkitError:
    return ResnetkitError(
        f"There is no device '{kind}:{number}' here. Leave out --device, or give --device cpu."
    )
