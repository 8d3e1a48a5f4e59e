"""What differs between CUDA and Apple's MPS, behind one interface."""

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

# The major compute capabilities from which NVIDIA's tensor cores take fp16 and bf16.
VOLTA = 7
AMPERE = 8


class Accelerator(abc.ABC):
    """One kind of device, such as CUDA. Methods take the particular device."""

    remedy: str  # what to tell the user when a device is there but does not work
    supports_torchrun = False  # whether each of several processes can take a device
    has_graphs = False  # whether `module` has CUDA's graphs and streams

    def __init__(self, name: str) -> None:
        self.name = name
        self.module = torch.get_device_module(name)

    def device(self, index: int) -> torch.device:
        return torch.device(self.name, index)

    @abc.abstractmethod
    def description(self, device: torch.device) -> str:
        """Return the hardware's name, as a run records it."""

    @abc.abstractmethod
    def memory(self, device: torch.device) -> int:
        """Return the device's memory in bytes."""

    def fastest_precision(self, device: torch.device) -> str:
        return "fp32"

    def applied(
        self, device: torch.device, precision: str
    ) -> contextlib.AbstractContextManager[None]:
        """Return a context that makes `device` current, with the settings for `precision`."""
        return contextlib.nullcontext()

    def send(self, tensor: Tensor, device: torch.device) -> Tensor:
        """Return `tensor` on the device."""
        return tensor.to(device)

    def obstacle(self, device: torch.device, training: bool) -> str | None:
        """Try a small computation on the device, and return the reason if it fails.

        PyTorch also counts a GPU whose driver is too old, or that its build has no kernels for.
        """
        try:
            with warnings.catch_warnings(action="ignore"), torch_defaults(), torch.enable_grad():
                result = _self_test(device, training)
                expected = _self_test(torch.device("cpu"), training)
        except Exception as error:  # the driver, the runtime and PyTorch each have their own types
            return _first_sentence(error)
        if not torch.allclose(result, expected, rtol=0.02, atol=0.02):
            return "its results differ from the CPU's"
        return None


def _self_test(device: torch.device, training: bool) -> Tensor:
    """Return the output of a convolution and BatchNorm, or with `training` a gradient."""
    pixels = torch.arange(512.0).sin().view(2, 8, 8, 4)
    images = pixels.to(device).permute(0, 3, 1, 2)  # channels last, as in our networks
    filters = torch.arange(144.0).cos().view(4, 4, 3, 3).to(device).requires_grad_(training)
    maps = F.batch_norm(F.conv2d(images, filters, padding=1), None, None, training=True)
    if not training:
        return maps.cpu()
    (gradient,) = torch.autograd.grad((maps * images.square()).sum(), filters)
    return gradient.cpu()


def _first_sentence(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return first_line.partition(". ")[0].rstrip(".") or type(error).__name__


class Cuda(Accelerator):
    remedy = (
        "Free its memory, update its driver, or install a PyTorch built for it from pytorch.org."
    )
    supports_torchrun = True
    has_graphs = True

    def description(self, device: torch.device) -> str:
        return self.module.get_device_name(device)

    def memory(self, device: torch.device) -> int:
        return self.module.get_device_properties(device).total_memory

    def fastest_precision(self, device: torch.device) -> str:
        generation = self.module.get_device_capability(device)[0]
        if generation >= AMPERE:
            return "bf16"
        # The GTX 16 series has Volta's major number, but no tensor cores.
        if generation == VOLTA and "GTX" not in self.description(device):
            return "fp16"
        return "fp32"

    @contextlib.contextmanager
    def applied(self, device: torch.device, precision: str) -> Iterator[None]:
        # TF32 keeps only 10 of fp32's 23 bits of mantissa, so it is off when fp32 is asked for.
        with self.module.device(device), _cudnn_tf32(allowed=precision != "fp32"):
            yield

    def send(self, tensor: Tensor, device: torch.device) -> Tensor:
        if tensor.is_cpu:  # from pinned memory, the copy does not wait for the GPU's queue
            return tensor.pin_memory().to(device, non_blocking=True)
        return tensor.to(device)


class Mps(Accelerator):
    remedy = "Update macOS, torch and torchvision."
    # Before this release, RoIAlign and channels-last BatchNorm have wrong gradients.
    first_release_to_train = "2.14"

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
    """Set one of cuDNN's options for a block."""
    before = getattr(torch.backends.cudnn, name)
    setattr(torch.backends.cudnn, name, value)
    try:
        yield
    finally:
        setattr(torch.backends.cudnn, name, before)


@contextlib.contextmanager
def _cudnn_tf32(allowed: bool) -> Iterator[None]:
    """Allow or forbid TF32 in cuDNN for a block.

    PyTorch has an older setting and newer ones. Its compiler reads the older, which raises an error
    once a caller has used the newer. So we set the older, and restore both.
    """
    cudnn: Any = torch.backends.cudnn
    before = cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision
    cudnn.allow_tf32 = allowed
    try:
        yield
    finally:
        cudnn.allow_tf32 = before == ("tf32", "tf32")
        cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision = before


# In the order that `auto` tries them.
ACCELERATORS: dict[str, Accelerator] = {"cuda": Cuda("cuda"), "mps": Mps("mps")}
