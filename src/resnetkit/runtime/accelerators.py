"""What differs between the kinds of accelerator. Nothing else asks which kind a device is."""

import abc
import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.torch_version import TorchVersion

from resnetkit.runtime.global_state import torch_defaults


class Accelerator(abc.ABC):
    remedy: str  # for a device that is there but does not work
    shareable = False  # whether each of torchrun's processes can take one
    has_graphs = False  # whether its module has CUDA's graphs and streams

    def __init__(self, name: str) -> None:
        self.name, self.module = name, torch.get_device_module(name)

    def device(self, index: int) -> torch.device:
        return torch.device(self.name, index)

    @abc.abstractmethod
    def description(self, device: torch.device) -> str: ...

    @abc.abstractmethod
    def memory(self, device: torch.device) -> int:
        """In bytes."""

    def fastest_precision(self, device: torch.device) -> str:
        return "fp32"

    def applied(
        self, device: torch.device, precision: str
    ) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def send(self, tensor: Tensor, device: torch.device) -> Tensor:
        return tensor.to(device)

    def obstacle(self, device: torch.device, training: bool) -> str | None:
        """Why the device cannot be used, if it cannot.

        PyTorch also counts a GPU whose driver is too old, or that its build has no kernels for. Only trying shows that.
        """
        try:
            with warnings.catch_warnings(action="ignore"), torch_defaults(), torch.enable_grad():
                found, expected = _trial(device, training), _trial(torch.device("cpu"), training)
        except (
            Exception
        ) as error:  # the driver, the runtime and PyTorch's start-up each raise types of their own
            return (
                str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
                or type(error).__name__
            )
        return (
            None
            if torch.allclose(found, expected, rtol=0.02, atol=0.02)
            else "its results differ from the CPU's"
        )


def _trial(device: torch.device, training: bool) -> Tensor:
    """A convolution and BatchNorm on channels-last maps: the output, or with `training` the filters' gradient."""
    images, filters = (
        torch.arange(512.0).sin().view(2, 8, 8, 4),
        torch.arange(144.0).cos().view(4, 4, 3, 3),
    )
    images, filters = (
        images.to(device).permute(0, 3, 1, 2),
        filters.to(device).requires_grad_(training),
    )
    maps = F.batch_norm(F.conv2d(images, filters, padding=1), None, None, training=True)
    return (
        torch.autograd.grad((maps * images.square()).sum(), filters)[0] if training else maps
    ).cpu()


class Cuda(Accelerator):
    remedy = (
        "Free its memory, update its driver, or install a PyTorch built for it from pytorch.org."
    )
    shareable = has_graphs = True

    def description(self, device: torch.device) -> str:
        return self.module.get_device_name(device)

    def memory(self, device: torch.device) -> int:
        return self.module.get_device_properties(device).total_memory

    def fastest_precision(self, device: torch.device) -> str:
        """Tensor cores take fp16 from Volta on, and bf16 from Ampere on. The GTX 16 series has none."""
        generation = self.module.get_device_capability(device)[0]
        return (
            "bf16"
            if generation >= 8
            else "fp16"
            if generation == 7 and "GTX" not in self.description(device)
            else "fp32"
        )

    @contextlib.contextmanager
    def applied(self, device: torch.device, precision: str) -> Iterator[None]:
        with self.module.device(device), _cudnn_tf32(precision != "fp32"):  # TF32 has 10 bits of 23
            yield

    def send(self, tensor: Tensor, device: torch.device) -> Tensor:
        """Through pinned memory, the copy does not wait for the GPU's queue."""
        return (
            tensor.pin_memory().to(device, non_blocking=True)
            if tensor.is_cpu
            else tensor.to(device)
        )


class Mps(Accelerator):
    remedy = "Update macOS, torch and torchvision."
    first_release_to_train = (
        "2.14"  # before it, RoIAlign and channels-last BatchNorm have wrong gradients
    )

    def device(self, index: int) -> torch.device:
        return torch.device(self.name)

    def description(self, device: torch.device) -> str:
        return "Apple GPU"

    def memory(self, device: torch.device) -> int:
        return self.module.recommended_max_memory()

    def obstacle(self, device: torch.device, training: bool) -> str | None:
        if training and TorchVersion(torch.__version__) < self.first_release_to_train:
            return f"torch {torch.__version__} computes wrong gradients there"
        return super().obstacle(device, training)


@contextlib.contextmanager
def cudnn_option(name: str, value: bool) -> Iterator[None]:
    before = getattr(torch.backends.cudnn, name)
    setattr(torch.backends.cudnn, name, value)
    try:
        yield
    finally:
        setattr(torch.backends.cudnn, name, before)


@contextlib.contextmanager
def _cudnn_tf32(allowed: bool) -> Iterator[None]:
    """PyTorch's compiler reads the older setting, which raises an error once a caller has used the newer ones."""
    cudnn: Any = torch.backends.cudnn
    before = cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision
    cudnn.allow_tf32 = allowed
    try:
        yield
    finally:
        cudnn.allow_tf32 = before == ("tf32", "tf32")
        cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision = before


ACCELERATORS: dict[str, Accelerator] = {
    "cuda": Cuda("cuda"),
    "mps": Mps("mps"),
}  # in the order that `auto` tries them
