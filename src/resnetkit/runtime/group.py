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

SUCCEEDED, REFUSED = b"+", b"-"
T = TypeVar("T")


@dataclass(frozen=True)
class ProcessGroup:
    """By default, one process alone."""

    rank: int = 0
    size: int = 1

    @property
    def leader(self) -> bool:
        """Only this process touches the run folder, so several machines need no shared disk."""
        return self.rank == 0

    def sum(self, tensor: Tensor) -> Tensor:
        """Add `tensor` up over the processes, in place."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def broadcast_buffers(self, module: torch.nn.Module) -> None:
        """Each process has its own BatchNorm statistics. Give every process the leader's."""
        if self.size > 1:
            for buffer in module.buffers():
                dist.broadcast(buffer, 0)

    def gather(self, content: bytes) -> list[bytes]:
        """Every process's `content`, in the order of their ranks."""
        return [self._broadcast(content, rank) for rank in range(self.size)]

    def merged(self, entries: dict[str, str]) -> dict[str, str]:
        """The union of every process's `entries`, sorted by key."""
        parts = self.gather(json.dumps(entries).encode())
        return dict(sorted(item for part in parts for item in json.loads(part).items()))

    def lead(self, work: Callable[[], bytes | None]) -> bytes:
        """Do `work` in the leader alone. Every process gets its bytes, or raises its error."""
        if self.size == 1:
            return work() or b""
        try:
            answer = SUCCEEDED + (work() or b"") if self.leader else SUCCEEDED
        except ResnetkitError as error:
            answer = REFUSED + str(error).encode(errors="backslashreplace")
        answer = self._broadcast(answer, 0)
        if answer.startswith(REFUSED):
            raise ResnetkitError(answer[1:].decode())
        return answer[1:]

    def decide(self, work: Callable[[], T], kind: Any) -> T:
        """Like `lead`, for work that returns a value of the type `kind`."""
        return from_json(self.lead(lambda: to_json(work()).encode()), kind)

    def _broadcast(self, content: bytes, source: int) -> bytes:
        if self.size == 1:
            return content
        length = int(self.sum(torch.tensor(len(content) if self.rank == source else 0)))
        buffer = bytearray(content if self.rank == source else length)
        dist.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), source)
        return bytes(buffer)


def join(device: torch.device) -> ProcessGroup:
    """Join torchrun's processes, unless the calling program has done so.

    The group is destroyed before the interpreter ends. If anything still held it then, its threads would live on, and
    abort the process when they free a tensor.
    """
    if not dist.is_initialized():
        importlib.import_module(
            "torch.distributed.nn"
        )  # imported later, it would hold the group in default arguments
        nccl = (
            device.type == "cuda" and dist.is_nccl_available()
        )  # Windows has none, and Gloo also takes CUDA tensors
        dist.init_process_group("cpu:gloo,cuda:nccl" if nccl else "gloo")
        atexit.register(dist.destroy_process_group)
        atexit.register(gc.collect)
    return ProcessGroup(dist.get_rank(), dist.get_world_size())
