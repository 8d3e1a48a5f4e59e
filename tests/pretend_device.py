"""An accelerator that computes on the CPU, which `pytest --pretend-device` installs.

It is PyTorch's PrivateUse1 device with a module shaped like `torch.cuda`, so resnetkit takes its
CUDA path. It refuses what CUDA or MPS would: mixed devices, float64, NumPy's view of a tensor, and
host reads during a graph's capture. Installing it cannot be undone, so it needs its own process.
"""

import contextlib
import functools
import math
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest import mock

import torch
from torch.utils._mode_utils import no_dispatch
from torch.utils.backend_registration import (
    _DummyBackendModule,
    _setup_privateuseone_for_python_backend,
)

from resnetkit.config import hardware
from resnetkit.runtime import accelerators

NAME = "pretend"
aten = torch.ops.aten
SCALAR_TYPES = {int, float, bool, type(None)}
TRANSFERS = {aten._to_copy, aten.copy_, aten._copy_from}
# The indices of these operators may be on the CPU.
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
HOST_READS = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten._unique2}
FUSED_OPTIMIZERS = {aten._fused_sgd_, aten._fused_adamw_}

# Of the operators that resnetkit uses, those that CUDA's autocast runs in each precision.
AUTOCAST_TO_HALF = ["conv2d", "conv_transpose2d.input", "linear", "matmul", "mm", "addmm", "bmm"]
AUTOCAST_TO_FP32 = [
    "exp",
    "log2",
    "softplus",
    "softmax.int",
    "log_softmax.int",
    "sum",
    "sum.dim_IntList",
    "prod.dim_int",
    "kl_div",
    "smooth_l1_loss",
    "cross_entropy_loss",
    "binary_cross_entropy_with_logits",
]


@dataclass
class Gpu:
    """What a test may change about the device, and what the device has seen."""

    generation: int = 6  # the major number of its compute capability
    memory: int = 8 << 30  # the bytes that it reports
    largest_maps: float = math.inf  # a convolution with more bytes of output runs out of memory
    float64: bool = False
    broken: str = ""  # the message with which every kernel fails
    capturing: "Graph | None" = None
    replays: int = 0
    # The dtype of each convolution so far, and whether cudnn.benchmark was on.
    convolutions: list[tuple[torch.dtype, bool]] = field(default_factory=list)


gpu = Gpu()


class OnDevice(torch.Tensor):
    """A tensor that claims to be on the device, and keeps its values on the CPU."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        if values.dtype == torch.float64 and not gpu.float64:
            raise TypeError("This device has no float64.")
        tensor = torch.Tensor._make_wrapper_subclass(
            cls,
            values.shape,
            strides=values.stride(),
            storage_offset=values.storage_offset(),
            dtype=values.dtype,
            device=f"{NAME}:0",
        )
        tensor.values_on_cpu = values
        return tensor

    # With these two methods, `Module.to` swaps whole parameters. Otherwise it would leave the old
    # values under a new dtype.
    def __tensor_flatten__(self):
        return ["values_on_cpu"], None

    @staticmethod
    def __tensor_unflatten__(inner, context, size, stride):
        return OnDevice(inner["values_on_cpu"])

    def __repr__(self):
        return f"OnDevice({self.values_on_cpu})"

    def tolist(self):
        return self.cpu().tolist()

    def untyped_storage(self):
        return self.values_on_cpu.untyped_storage()

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return dispatch(operator, *args, **(kwargs or {}))


def map_tensors(function, value):
    """Return `value` with `function` applied to each tensor in it, at any depth."""
    kind = type(value)
    if kind in SCALAR_TYPES:  # the commonest case
        return value
    if kind in (list, tuple):
        return kind([map_tensors(function, item) for item in value])
    if kind is dict:
        return {key: map_tensors(function, item) for key, item in value.items()}
    return function(value) if issubclass(kind, torch.Tensor) else value


def tensors_in(value):
    tensors = []
    map_tensors(tensors.append, value)
    return tensors


def unwrap(tensor):
    """Return the CPU tensor that holds the values of `tensor`."""
    return getattr(tensor, "values_on_cpu", tensor)


def dispatch(operator, *args, **kwargs):
    """Run an operator for the device: check it, compute it on the CPU and wrap its results."""
    if operator is aten._copy_from.default:
        operator, args = aten.copy_.default, (args[1], args[0])
    inputs = tensors_in((args, kwargs))
    target = kwargs.get("device")
    goes_to_cpu = target is not None and target.type == "cpu"
    check(operator, args, inputs, goes_to_cpu)

    inputs_by_values = {id(unwrap(tensor)): tensor for tensor in inputs}
    args, kwargs = map_tensors(unwrap, (args, kwargs))
    if target is not None:
        kwargs["device"] = torch.device("cpu")
    if gpu.capturing:
        gpu.capturing.remember(tensors_in((args, kwargs)))
    result = compute(operator, args, kwargs)
    if gpu.capturing and not operator.is_view and operator.overloadpacket is not aten.empty:
        gpu.capturing.calls.append((operator, args, kwargs, result))

    def wrap(values):
        tensor = inputs_by_values.get(id(values))
        if tensor is None:
            return OnDevice(values)
        if not operator._schema.is_mutable:
            return OnDevice(values.detach())
        # An in-place operator returns its input, whose shape it may have changed.
        if (tensor.shape, tensor.stride()) != (values.shape, values.stride()):
            with no_dispatch():
                tensor.data = OnDevice(values)
        return tensor

    return result if goes_to_cpu else map_tensors(wrap, result)


def check(operator, args, inputs, goes_to_cpu):
    """Raise if a real accelerator would refuse the call, or get it wrong."""
    kind = operator.overloadpacket
    if gpu.broken:
        raise RuntimeError(gpu.broken)

    if kind in INDEXING:
        inputs = tensors_in((args[0], args[2:]))
    on_cpu = [tensor for tensor in inputs if not isinstance(tensor, OnDevice)]
    writes_to_cpu = operator._schema.is_mutable and any(tensor is args[0] for tensor in on_cpu)
    reads_cpu_array = any(tensor.ndim for tensor in on_cpu)  # a scalar on the CPU is allowed
    if kind not in TRANSFERS and (writes_to_cpu or reads_cpu_array):
        raise RuntimeError(f"{operator} expected all tensors to be on the same device.")

    if kind in FUSED_OPTIMIZERS:
        check_same_layouts([tensors for tensors in args[:3] if tensors])

    is_transfer = kind in TRANSFERS and (on_cpu or goes_to_cpu)
    if gpu.capturing and (kind in HOST_READS or is_transfer):
        raise RuntimeError(f"{operator} is not permitted while a stream is capturing.")


def check_same_layouts(tensor_lists):
    """Check that each parameter has the memory layout of its gradient and its optimizer state."""
    for tensors in zip(*tensor_lists, strict=True):
        strides = {torch.empty_like(unwrap(tensor)).squeeze().stride() for tensor in tensors}
        assert len(strides) == 1, "layouts differ"


def compute(operator, args, kwargs):
    """Run an operator on CPU tensors."""
    kind = operator.overloadpacket
    if kind in (aten.convolution, aten.convolution_backward):
        return convolve(operator, args)
    result = operator(*args, **kwargs)
    if kind is aten.empty_like and result.is_floating_point():
        result.fill_(torch.nan)  # so that reading memory that nothing has written shows
    return result


def convolve(operator, args):
    """Run a convolution or its backward pass in fp32, since half precision is slow on a CPU."""
    dtype = args[0].dtype
    if {tensor.dtype for tensor in tensors_in(args)} != {dtype}:
        raise RuntimeError("A convolution's input and weights should have the same type.")
    result = operator(*map_tensors(torch.Tensor.float, args))
    result = map_tensors(lambda tensor: tensor.to(dtype), result)
    if operator.overloadpacket is aten.convolution:
        if result.nbytes > gpu.largest_maps:
            raise torch.OutOfMemoryError("The pretend device is out of memory.")
        gpu.convolutions.append((dtype, torch.backends.cudnn.benchmark))
    return result


class Graph:
    """A CUDA graph: capturing changes no tensor, and a replay uses the very same tensors."""

    def __init__(self):
        self.calls = []
        self.before = {}  # each storage that the capture touches, with its earlier content

    def remember(self, tensors):
        for tensor in tensors:
            storage = tensor.untyped_storage()
            if storage._cdata not in self.before:
                self.before[storage._cdata] = storage, storage.clone()

    @contextlib.contextmanager
    def capture(self, stream, capture_error_mode):
        gpu.capturing = self
        try:
            with torch.random.fork_rng([]):
                yield
        finally:
            gpu.capturing = None
            for storage, content in self.before.values():
                if storage.nbytes() == content.nbytes():  # an output may have been resized
                    storage.copy_(content)

    @torch.no_grad()
    def replay(self):
        gpu.replays += 1
        for operator, args, kwargs, result in self.calls:
            new_result = compute(operator, args, kwargs)
            for output, values in zip(tensors_in(result), tensors_in(new_result), strict=True):
                output.copy_(values)


class Module(_DummyBackendModule):
    """Stands for `torch.cuda`. Random numbers come from the CPU's generator."""

    CUDAGraph = Graph
    graph = staticmethod(Graph.capture)
    device = stream = staticmethod(contextlib.nullcontext)
    Stream = current_stream = staticmethod(lambda: SimpleNamespace(wait_stream=lambda other: None))
    manual_seed = get_rng_state = set_rng_state = staticmethod(lambda *arguments: None)
    default_generators = (mock.Mock(spec=torch.Generator),)

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def get_device_name(self, device):
        return "Pretend GPU"

    def get_device_capability(self, device):
        return gpu.generation, 0

    def get_device_properties(self, device):
        return SimpleNamespace(total_memory=gpu.memory)


def autocast(operator, dtype, *args, **kwargs):
    """Run an operator on inputs cast to `dtype`, or to autocast's own dtype if that is None."""
    dtype = dtype or torch.get_autocast_dtype(NAME)

    def cast(tensor):
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    autocast_key = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)
    with torch._C._ExcludeDispatchKeyGuard(autocast_key):
        return operator(*map_tensors(cast, args), **kwargs)


def aten_operator(name):
    """Return the operator for a name such as "exp" or "sum.dim_IntList"."""
    packet, _, overload = name.partition(".")
    return getattr(getattr(aten, packet), overload or "default")


@functools.cache  # which also keeps the returned libraries, and so their kernels, alive
def install():
    """Register the device with PyTorch, and make it resnetkit's only accelerator."""
    _setup_privateuseone_for_python_backend(NAME, Module())
    fallbacks = torch.library.Library("_", "IMPL")
    kernels = torch.library.Library("aten", "IMPL")

    fallbacks.fallback(dispatch, "PrivateUse1")
    # torch.tensor calls these two in a way that cannot reach the fallback.
    for operator in (aten.empty_strided.default, aten._copy_from.default):
        kernels.impl(operator, functools.partial(dispatch, operator), "PrivateUse1")

    fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for names, dtype in ((AUTOCAST_TO_HALF, None), (AUTOCAST_TO_FP32, torch.float32)):
        for operator in map(aten_operator, names):
            kernel = functools.partial(autocast, operator, dtype)
            kernels.impl(operator, kernel, "AutocastPrivateUse1")

    torch.autograd.set_multithreading_enabled(False)
    torch.Tensor.pin_memory = torch.Tensor.clone
    hardware.DEVICES += (NAME,)
    accelerators.ACCELERATORS.clear()
    accelerators.ACCELERATORS[NAME] = accelerators.Cuda(NAME)
    return fallbacks, kernels
