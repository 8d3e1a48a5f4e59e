"""What differs between CUDA and Apple's MPS, behind one interface."""

import abc
import contextlib
import re
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.torch_version import TorchVersion

from resnetkit.runtime.global_state import torch_defaults

# NVIDIA's compute capabilities. Tensor cores take fp16 from Volta on, and bf16 from Ampere on.
VOLTA = (7, 0)
TURING = (7, 5)
AMPERE = (8, 0)
# Turing's small chips have none, and go by many names: GTX 16, MX450, T400 to T2000 and more.
TURING_WITH_TENSOR_CORES = re.compile(r"RTX|\bT(4|4G|10|40)\b")
# AMD's architectures with no matrix cores: GCN, then RDNA 1 and 2. gfx908 and gfx90a are CDNA.
AMD_WITHOUT_MATRIX_CORES = re.compile(r"gfx(8..|90[^8a]|10..)\b")
# The self-test's greatest error, relative to the size of its result.
TOLERANCE = 0.05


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

    def obstacle(
        self, device: torch.device, training: bool, dtype: torch.dtype = torch.float32
    ) -> str | None:
        """Try a small computation on the device in `dtype`, and return the reason if it fails.

        PyTorch also counts a GPU whose driver is too old, or that its build has no kernels for.
        """
        try:
            with warnings.catch_warnings(action="ignore"), torch_defaults(), torch.enable_grad():
                result = _self_test(device, training, dtype)
                expected = _self_test(torch.device("cpu"), training, torch.float32)
        except Exception as error:  # the driver, the runtime and PyTorch each have their own types
            return _first_sentence(error)
        is_close = (result - expected).norm() <= TOLERANCE * expected.norm()  # False for NaN
        return None if is_close else "its results differ from the CPU's"


def _self_test(device: torch.device, training: bool, dtype: torch.dtype) -> Tensor:
    """Return the output of a convolution and BatchNorm, or with `training` a gradient."""
    generator = torch.Generator().manual_seed(0)
    # Tensor cores take channels in multiples of 8.
    pixels = torch.randn(2, 8, 8, 8, generator=generator)
    filters = torch.randn(8, 8, 3, 3, generator=generator).to(device).requires_grad_(training)
    images = pixels.to(device).permute(0, 3, 1, 2)  # channels last, as in our networks
    maps = F.conv2d(images.to(dtype), filters.to(dtype), padding=1)
    maps = F.batch_norm(maps, None, None, training=True).float()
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
        if (
            torch.version.hip
        ):  # AMD's GPUs pass for CUDA devices, with capabilities from Ampere's up
            architecture = self.module.get_device_properties(device).gcnArchName
            return "fp32" if AMD_WITHOUT_MATRIX_CORES.match(architecture) else "bf16"
        capability = self.module.get_device_capability(device)
        if capability >= AMPERE:
            return "bf16"
        if capability == TURING and not TURING_WITH_TENSOR_CORES.search(self.description(device)):
            return "fp32"
        return "fp16" if capability >= VOLTA else "fp32"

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

    def obstacle(
        self, device: torch.device, training: bool, dtype: torch.dtype = torch.float32
    ) -> str | None:
        if training and TorchVersion(torch.__version__) < self.first_release_to_train:
            return f"torch {torch.__version__} computes wrong gradients there"
        return super().obstacle(device, training, dtype)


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
