"""An accelerator that computes on the CPU, for machines that have none. `pytest --pretend-device` installs it.

It is PyTorch's PrivateUse1 device with a module shaped like `torch.cuda`, so resnetkit takes its CUDA path. It refuses
what CUDA or MPS would: mixed devices, float64, NumPy's view of a tensor, and host reads during a graph's capture.
Installing it cannot be undone, so it needs a process of its own.
"""

import contextlib
import functools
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
PLAIN = {int, float, bool, type(None)}
TRANSFERS = {aten._to_copy, aten.copy_, aten._copy_from}
INDEXING = {
    aten.index,
    aten.index_put,
    aten.index_put_,
    aten._index_put_impl_,
}  # whose indices may be on the CPU
HOST_READS = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten._unique2}
# The operators that resnetkit uses, among those that CUDA's autocast runs in half precision and in fp32.
HALVED = ["conv2d", "conv_transpose2d.input", "linear", "matmul", "mm", "addmm", "bmm"]
WIDENED = [
    "exp",
    "log2",
    "softplus",
    "softmax.int",
    "log_softmax.int",
    "sum",
    "sum.dim_IntList",
    "prod.dim_int",
]
WIDENED += ["kl_div", "smooth_l1_loss", "cross_entropy_loss", "binary_cross_entropy_with_logits"]


@dataclass
class Card:
    """What a test may change about the device, and what the device has seen."""

    generation: int = 6  # the major number of its compute capability
    memory: int = 8 << 30  # as it reports
    largest_maps: float = float(
        "inf"
    )  # a convolution whose output has more bytes runs out of memory
    float64: bool = False
    broken: str = ""  # the message with which every kernel fails
    capturing: "Graph | None" = None
    replays: int = 0
    convolutions: list[tuple[torch.dtype, bool]] = field(
        default_factory=list
    )  # with cudnn.benchmark at the time


card = Card()


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        if values.dtype == torch.float64 and not card.float64:
            raise TypeError("This device has no float64.")
        layout = {
            "strides": values.stride(),
            "storage_offset": values.storage_offset(),
            "dtype": values.dtype,
        }
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, values.shape, **layout, device=f"{NAME}:0"
        )
        tensor.values_on_cpu = values
        return tensor

    # With these two, `Module.to` swaps whole parameters. Otherwise it would leave the old values under a new dtype.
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


def mapped(function, value):
    """`value` with `function` applied to each tensor in it."""
    if (kind := type(value)) in (list, tuple):
        return kind([item if type(item) in PLAIN else mapped(function, item) for item in value])
    if kind is dict:
        return {key: mapped(function, item) for key, item in value.items()}
    return function(value) if issubclass(kind, torch.Tensor) else value


def tensors_in(value):
    mapped((found := []).append, value)
    return found


def dispatch(operator, *args, **kwargs):
    if operator is aten._copy_from.default:
        operator, args = aten.copy_.default, (args[1], args[0])
    given, target = tensors_in((args, kwargs)), kwargs.get("device")
    check(operator, args, given, target)
    wrappers = {id(getattr(tensor, "values_on_cpu", tensor)): tensor for tensor in given}
    args, kwargs = mapped(lambda tensor: getattr(tensor, "values_on_cpu", tensor), (args, kwargs))
    kwargs |= {"device": torch.device("cpu")} if target else {}
    if card.capturing:
        card.capturing.remember(tensors_in((args, kwargs)))
    result = compute(operator, args, kwargs)
    if card.capturing and not operator.is_view and operator.overloadpacket is not aten.empty:
        card.capturing.calls.append((operator, args, kwargs, result))

    def wrapped(values):
        if (tensor := wrappers.get(id(values))) is None or not operator._schema.is_mutable:
            return OnDevice(values.detach() if tensor is not None else values)
        if (tensor.shape, tensor.stride()) != (values.shape, values.stride()):
            with no_dispatch():
                tensor.data = OnDevice(values)
        return tensor

    return result if target and target.type == "cpu" else mapped(wrapped, result)


def check(operator, args, given, target):
    kind = operator.overloadpacket
    if card.broken:
        raise RuntimeError(card.broken)
    checked = tensors_in((args[0], args[2:])) if kind in INDEXING else given
    on_cpu = [tensor for tensor in checked if not isinstance(tensor, OnDevice)]
    written = operator._schema.is_mutable and any(tensor is args[0] for tensor in on_cpu)
    if kind not in TRANSFERS and (written or any(tensor.ndim for tensor in on_cpu)):
        raise RuntimeError(f"{operator} expected all tensors to be on the same device.")
    if kind in (aten._fused_sgd_, aten._fused_adamw_):
        for tensors in zip(*filter(None, args[:3]), strict=True):
            assert (
                len({torch.empty_like(own.values_on_cpu).squeeze().stride() for own in tensors})
                == 1
            ), "layouts differ"
    transfer = kind in TRANSFERS and (on_cpu or (target and target.type == "cpu"))
    if card.capturing and (kind in HOST_READS or transfer):
        raise RuntimeError(f"{operator} is not permitted while a stream is capturing.")


def compute(operator, args, kwargs):
    kind = operator.overloadpacket
    if kind not in (aten.convolution, aten.convolution_backward):
        result = operator(*args, **kwargs)
        # Reading memory that nothing has written must show.
        return (
            result.fill_(torch.nan)
            if kind is aten.empty_like and result.is_floating_point()
            else result
        )
    # Most processors take very long over convolutions in half precision.
    dtype = args[0].dtype
    if {tensor.dtype for tensor in tensors_in(args)} != {dtype}:
        raise RuntimeError("A convolution's input and weights should have the same type.")
    result = mapped(lambda tensor: tensor.to(dtype), operator(*mapped(torch.Tensor.float, args)))
    if kind is aten.convolution:
        if result.nbytes > card.largest_maps:
            raise torch.OutOfMemoryError("The pretend device is out of memory.")
        card.convolutions.append((dtype, torch.backends.cudnn.benchmark))
    return result


class Graph:
    """As with CUDA's, capturing changes no tensor, and a replay reads and writes the very same tensors."""

    def __init__(self):
        self.calls, self.before = [], {}

    def remember(self, tensors):
        for storage in (tensor.untyped_storage() for tensor in tensors):
            if storage._cdata not in self.before:
                self.before[storage._cdata] = storage, storage.clone()

    @contextlib.contextmanager
    def capture(self, stream, capture_error_mode):
        card.capturing = self
        try:
            with torch.random.fork_rng([]):
                yield
        finally:
            card.capturing = None
            for storage, content in self.before.values():
                if storage.nbytes() == content.nbytes():  # an output may have been resized
                    storage.copy_(content)

    @torch.no_grad()
    def replay(self):
        card.replays += 1
        for operator, args, kwargs, result in self.calls:
            for kept, new in zip(
                tensors_in(result), tensors_in(compute(operator, args, kwargs)), strict=True
            ):
                kept.copy_(new)


class Module(_DummyBackendModule):
    """Stands for `torch.cuda`. Random numbers come from the CPU's generator."""

    CUDAGraph, graph = Graph, staticmethod(Graph.capture)
    device = stream = staticmethod(contextlib.nullcontext)
    Stream = current_stream = staticmethod(lambda: SimpleNamespace(wait_stream=lambda other: None))
    manual_seed = get_rng_state = set_rng_state = staticmethod(lambda *arguments: None)
    default_generators = (mock.Mock(spec=torch.Generator),)

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def get_device_name(self, device):
        return "Pretend GPU"

    def get_device_capability(self, device):
        return card.generation, 0

    def get_device_properties(self, device):
        return SimpleNamespace(total_memory=card.memory)


def autocast(operator, dtype, *args, **kwargs):
    """A `dtype` of None stands for autocast's own."""
    dtype = dtype or torch.get_autocast_dtype(NAME)
    with torch._C._ExcludeDispatchKeyGuard(
        torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)
    ):
        return operator(
            *mapped(lambda own: own.to(dtype) if own.is_floating_point() else own, args), **kwargs
        )


@functools.cache  # which also keeps the libraries, and so their kernels, alive
def install():
    _setup_privateuseone_for_python_backend(NAME, Module())
    every, named = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    every.fallback(dispatch, "PrivateUse1")
    for operator in (
        aten.empty_strided.default,
        aten._copy_from.default,
    ):  # torch.tensor cannot take the fallback
        named.impl(operator, functools.partial(dispatch, operator), "PrivateUse1")
    every.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name, dtype in (dict.fromkeys(HALVED) | dict.fromkeys(WIDENED, torch.float32)).items():
        packet, _, overload = name.partition(".")
        operator = getattr(getattr(aten, packet), overload or "default")
        named.impl(operator, functools.partial(autocast, operator, dtype), "AutocastPrivateUse1")
    torch.autograd.set_multithreading_enabled(False)
    torch.Tensor.pin_memory = torch.Tensor.clone
    hardware.DEVICES += (NAME,)
    accelerators.ACCELERATORS.clear()
    accelerators.ACCELERATORS[NAME] = accelerators.Cuda(NAME)
    return every, named
