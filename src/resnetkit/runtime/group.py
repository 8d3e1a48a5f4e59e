"""The processes that torchrun started together. Nothing that they exchange is pickled."""

import atexit
import gc
import importlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from resnetkit.core.errors import ResnetkitError
from resnetkit.core.files import from_json, to_json

# The first byte of what `lead` broadcasts.
SUCCEEDED = b"+"
REFUSED = b"-"

T = TypeVar("T")


@dataclass(frozen=True)
class ProcessGroup:
    """This process's place among the others. By default it is alone.

    Every process must call the same methods in the same order.
    """

    rank: int = 0
    size: int = 1

    @property
    def leader(self) -> bool:
        """Whether this is the first process, the only one that touches the run folder."""
        return self.rank == 0

    def sum(self, tensor: Tensor) -> Tensor:
        """Add `tensor` up over the processes, in place."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def broadcast_buffers(self, module: torch.nn.Module) -> None:
        """Give every process the leader's BatchNorm statistics, in place of its own."""
        if self.size > 1:
            for buffer in module.buffers():
                dist.broadcast(buffer, 0)

    def gather(self, content: bytes) -> list[bytes]:
        """Return every process's `content`, in the order of their ranks."""
        return [self._broadcast(content, rank) for rank in range(self.size)]

    def merged(self, entries: dict[str, str]) -> dict[str, str]:
        """Return the union of every process's `entries`, sorted by key."""
        pairs: list[tuple[str, str]] = []
        for part in self.gather(json.dumps(entries).encode()):
            pairs += json.loads(part).items()
        return dict(sorted(pairs))

    def lead(self, work: Callable[[], bytes | None]) -> bytes:
        """Do `work` in the leader alone. Every process returns its bytes, or raises its refusal."""
        if self.size == 1:
            return work() or b""
        message = b""
        if self.leader:
            try:
                message = SUCCEEDED + (work() or b"")
            except ResnetkitError as error:
                message = REFUSED + str(error).encode(errors="backslashreplace")
        message = self._broadcast(message, source=0)
        status, content = message[:1], message[1:]
        if status == REFUSED:
            raise ResnetkitError(content.decode())
        return content

    def decide(self, work: Callable[[], T], kind: Any) -> T:
        """Do `work` in the leader alone, and return its value, of the type `kind`, everywhere."""
        return from_json(self.lead(lambda: to_json(work()).encode()), kind)

    def _broadcast(self, content: bytes, source: int) -> bytes:
        """Return the `content` of the process whose rank is `source`."""
        if self.size == 1:
            return content
        is_source = self.rank == source
        length = int(self.sum(torch.tensor(len(content) if is_source else 0)))
        if not length:  # torch makes no tensor of an empty buffer
            return b""
        buffer = bytearray(content) if is_source else bytearray(length)
        dist.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), source)
        return bytes(buffer)


def join(device: torch.device) -> ProcessGroup:
    """Join torchrun's processes, unless the calling program has done so.

    The group is destroyed before the interpreter ends. If anything still referred to it then, its
    threads would live on, and abort the process when they free a tensor.
    """
    if not dist.is_initialized():
        # If this were first imported later, its default arguments would refer to the group.
        importlib.import_module("torch.distributed.nn")
        # Windows has no NCCL, and Gloo takes CUDA tensors too.
        use_nccl = device.type == "cuda" and dist.is_nccl_available()
        dist.init_process_group("cpu:gloo,cuda:nccl" if use_nccl else "gloo")
        atexit.register(dist.destroy_process_group)
        atexit.register(gc.collect)
    return ProcessGroup(dist.get_rank(), dist.get_world_size())
