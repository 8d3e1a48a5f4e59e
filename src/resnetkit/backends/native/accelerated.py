"""Anyone's module on the kernels.

Each call is recorded, and then replayed with its chains fused. Nothing is kept between calls, so
whatever is done to the module in between counts at once. A `forward` that cannot be recorded is run
as it is, and each module inside it is then tried in its turn.
"""

import contextlib
import functools
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import torch
from torch import nn
from torch.nn.modules import module as all_modules

from resnetkit.backends.native import supported
from resnetkit.backends.native.replaying import has_channels_last, replay
from resnetkit.backends.recording import Unrecordable, record
from resnetkit.backends.replacing import HOOK_TABLES, is_unmodified, shallow_copy

M = TypeVar("M", bound=nn.Module)


@dataclass(frozen=True)
class Precision:
    """What the kernels compute in."""

    int16: bool = False  # in place of fp32
    bf16: bool = False  # whether they are also used under autocast to bf16


def accelerated(module: M, precision: Precision) -> M:
    """Return `module` as an instance of a subclass whose `forward` runs on the kernels.

    The two have one `__dict__`, and so the same children, parameters, hooks and mode.
    """
    result = _blank(original_type(module), precision)
    object.__setattr__(result, "__dict__", vars(module))
    return result


def original_type(module: M) -> type[M]:
    return module._original_type if isinstance(module, _Accelerated) else type(module)


class _Accelerated:
    """What `accelerated` adds to a module's own class."""

    _original_type: ClassVar[Any]
    _precision: ClassVar[Precision]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        assert isinstance(self, nn.Module)
        return _forward(self, self._precision, args, kwargs)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Let `copy` and `pickle` rebuild the subclass, which no module holds by name."""
        return _blank, (self._original_type, self._precision), self.__getstate__()


def _blank(kind: Any, precision: Precision) -> Any:
    return object.__new__(_subclass(kind, precision))


@functools.cache
def _subclass(kind: type[nn.Module], precision: Precision) -> type[Any]:
    attributes = {"_original_type": kind, "_precision": precision}
    return type(f"Accelerated{kind.__name__}", (_Accelerated, kind), attributes)


def _forward(
    module: nn.Module, precision: Precision, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Return what the `forward` of the module's own class does. Its hooks are the caller's job."""
    kind = original_type(module)
    if not (_kernels_may_run(precision) and _has_work_for_kernels(module)):
        return kind.forward(module, *args, **kwargs)
    without_hooks = shallow_copy(module, kind)
    vars(without_hooks).update({table: OrderedDict() for table in HOOK_TABLES})
    try:
        steps = record(without_hooks, args, kwargs)
    except Unrecordable:
        steps = None
    if steps is None:  # outside the handler, so that the code's own errors come alone
        with _own_forwards(_detours_inside(module, precision)):
            return kind.forward(module, *args, **kwargs)

    # PyTorch, too, gives maps with their channels last if the input or the filters have them so.
    channels_last = any(map(has_channels_last, (*args, *kwargs.values(), *module.parameters())))
    return replay(steps, precision.int16, channels_last)


def _kernels_may_run(precision: Precision) -> bool:
    if torch.compiler.is_compiling() or torch.jit.is_tracing():  # type: ignore[attr-defined]
        return False  # a graph must be of PyTorch's own operators
    if torch._C._are_functorch_transforms_active():
        return False  # the tensors of torch.func have no memory of their own
    if any(getattr(all_modules, f"_global{table}") for table in HOOK_TABLES):
        return False
    if torch.is_autocast_enabled("cpu"):
        return precision.bf16 and torch.get_autocast_dtype("cpu") == torch.bfloat16
    return True


def _has_work_for_kernels(module: nn.Module) -> bool:
    return any(map(supported.is_conv, module.modules())) or original_type(module) is nn.Conv2d


# Inside a `forward` that cannot be recorded


class _Detour:
    """A module's `forward` for the length of one call of a module around it.

    The code around it thus works on the real modules, whatever it reads from them or does to them.
    """

    def __init__(self, module: nn.Module, precision: Precision) -> None:
        self.module = module
        self.precision = precision
        self.thread = threading.get_ident()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self.module
        # The backward pass would repeat a checkpointed call when the detour is gone.
        if self.thread != threading.get_ident() or _is_being_checkpointed():
            return type(module).forward(module, *args, **kwargs)
        detoured = [part for part in module.modules() if self._is_of_same_call(part)]
        with _own_forwards(dict.fromkeys(detoured)):
            return _forward(module, self.precision, args, kwargs)

    def _is_of_same_call(self, module: nn.Module) -> bool:
        forward = vars(module).get("forward")
        return isinstance(forward, _Detour) and forward.thread == self.thread


def _detours_inside(module: nn.Module, precision: Precision) -> dict[nn.Module, _Detour]:
    detours = {}
    for part in module.modules():
        is_python = not isinstance(part, torch.jit.ScriptModule)
        if part is not module and is_python and is_unmodified(part) and _has_work_for_kernels(part):
            detours[part] = _Detour(part, precision)
    return detours


@contextlib.contextmanager
def _own_forwards(forwards: Mapping[nn.Module, Callable[..., Any] | None]) -> Iterator[None]:
    """Give these modules another `forward` during a block. With None, it is that of their class."""
    before = {module: vars(module).get("forward") for module in forwards}
    try:
        _set_forwards(forwards)
        yield
    finally:
        _set_forwards(before)


def _set_forwards(forwards: Mapping[nn.Module, Callable[..., Any] | None]) -> None:
    for module, forward in forwards.items():
        if forward is None:
            vars(module).pop("forward", None)
        else:
            vars(module)["forward"] = forward


def _is_being_checkpointed() -> bool:
    """Return whether hooks on saved tensors are active. Only trying to forbid them tells."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("They are active."):
            return False
    except RuntimeError:
        return True
