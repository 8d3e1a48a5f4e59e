"""Carrying out a recording's steps, with its chains of convolution, BatchNorm and ReLU fused.

The result of a BatchNorm is left `_Pending` for as long as just one step reads it, so that the next
kernel can apply it as `training` describes. Any other step gets an ordinary tensor, and runs as it
was recorded.
"""

import itertools
import operator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from resnetkit.backends.native import supported
from resnetkit.backends.native.convolution import Geometry, convolve
from resnetkit.backends.native.jobs import Activation
from resnetkit.backends.native.pointwise import activate
from resnetkit.backends.native.training import for_training, pool_and_activate, run_conv_norm
from resnetkit.backends.recording import Step, TensorMethod, map_leaves

RELUS = (F.relu, torch.relu, torch.relu_, TensorMethod("relu"), TensorMethod("relu_"))
SUMS = (operator.add, torch.add, TensorMethod("add"))
IN_PLACE_SUMS = (operator.iadd, TensorMethod("add_"))
VIEWS = (TensorMethod("view"), TensorMethod("view_as"))
# These draw a number for each value in the order of memory.
RANDOM_FUNCTIONS = (F.dropout, F.alpha_dropout, torch.dropout, torch.rand_like, torch.randn_like)
RANDOM_MODULES = (nn.Dropout, nn.AlphaDropout)


class _Pending(NamedTuple):
    """activation(shift + scale * maps + addend), which nothing has computed yet."""

    maps: Tensor
    affine: Tensor
    activation: Activation = Activation.IDENTITY
    addend: Tensor | None = None

    @property
    def is_only_normalised(self) -> bool:
        return self.activation == Activation.IDENTITY and self.addend is None

    @property
    def is_only_activated(self) -> bool:
        return self.activation == Activation.RELU and self.addend is None


def replay(steps: list[Step], int16: bool, channels_last: bool) -> Any:
    """Return the last step's result.

    `channels_last` says whether PyTorch's own maps would have that layout, as the kernels' have.
    """
    result = _Replay(steps, int16, channels_last).run()
    return result if channels_last else map_leaves(_in_usual_layout, result)


def has_channels_last(value: object) -> bool:
    if not isinstance(value, Tensor) or value.ndim != 4 or value.is_contiguous():
        return False
    return value.is_contiguous(memory_format=torch.channels_last)


def _in_usual_layout(value: Any) -> Any:
    return value.contiguous() if has_channels_last(value) else value


class _Replay:
    def __init__(self, steps: list[Step], int16: bool, channels_last: bool) -> None:
        self.steps = steps
        self.int16 = int16
        self.channels_last = channels_last
        self.following = dict(itertools.pairwise(steps))
        self.results: dict[Step, Any] = {}  # those that a later step still needs

    def run(self) -> Any:
        for step in self.steps:
            if step not in self.results:  # a BatchNorm may have been run with its convolution
                self.results[step] = self._result_of(step)
            if isinstance(self.results[step], _Pending) and not self._may_wait(step):
                self._computed(step)
            for earlier in step.inputs:
                if earlier.users[-1] is step:
                    self.results.pop(earlier, None)
        return self.results[self.steps[-1]]

    def _may_wait(self, step: Step) -> bool:
        if len(step.users) != 1:
            return False
        # Any step in between might write over the addend.
        return self.results[step].addend is None or step.users[0] is self.following[step]

    def _computed(self, argument: Any) -> Any:
        """Return the ordinary value of one of a step's arguments."""
        if not isinstance(argument, Step):
            return argument
        if isinstance(self.results[argument], _Pending):
            self.results[argument] = activate(*self.results[argument])
        return self.results[argument]

    def _result_of(self, step: Step) -> Any:
        fused = self._fused(step)
        if fused is not None:
            return fused
        function = step.function
        if _draws_for_each_value(function) and not self.channels_last:
            self._restore_layout(step)
        if isinstance(function, nn.Module) and function._modules:
            function = for_training(function, self.int16)
        try:
            return self._call(function, step)
        except RuntimeError:
            if function not in VIEWS:
                raise
        self._restore_layout(step)  # which the code counts on
        return self._call(function, step)

    def _restore_layout(self, step: Step) -> None:
        """Give the step's first input PyTorch's usual layout."""
        source = step.inputs[0]
        self.results[source] = self._computed(source).contiguous()

    def _call(self, function: Any, step: Step) -> Any:
        args, kwargs = map_leaves(self._computed, (step.args, step.kwargs))
        return function(*args, **kwargs)

    def _fused(self, step: Step) -> Tensor | _Pending | None:
        """Return the step's result if the kernels can give it, and otherwise None."""
        function = step.function
        if len(step.args) == len(step.inputs) == 2 and not step.kwargs:
            if function in SUMS:
                return self._sum(*step.args) or self._sum(*reversed(step.args))
            if function in IN_PLACE_SUMS:
                return self._sum(*step.args)
        source = _only_input(step)
        if source is None:
            return None
        if isinstance(function, nn.Module) and supported.is_conv(function):
            return self._convolution(step, function, source)

        pending = self.results[source]
        if not isinstance(pending, _Pending):
            return None
        if type(function) is nn.ReLU or function in RELUS:
            return pending._replace(activation=Activation.RELU)
        for side in (2, 3):
            fits = pending.is_only_activated and min(pending.maps.shape[2:]) >= side
            if fits and supported.is_max_pool(function, side):
                return pool_and_activate(pending.maps, pending.affine, side)
        return None

    def _sum(self, branch: Any, shortcut: Any) -> _Pending | None:
        pending = self.results[branch] if isinstance(branch, Step) else None
        if not (isinstance(pending, _Pending) and pending.is_only_normalised):
            return None
        addend, maps = self._computed(shortcut), pending.maps
        if not isinstance(addend, Tensor) or not addend.is_cpu:
            return None
        if addend.shape != maps.shape or addend.dtype != maps.dtype:
            return None
        return pending._replace(addend=addend)

    def _convolution(self, step: Step, conv: nn.Conv2d, source: Step) -> Tensor | _Pending | None:
        geometry = Geometry.of(conv, self.int16)
        pending = self.results[source]
        affine: Tensor | None = None
        if isinstance(pending, _Pending) and pending.is_only_activated and _can_read(conv, pending):
            x, affine = pending.maps, pending.affine
        else:
            x = self._computed(source)
            if not _can_take(conv, x):
                return None

        after = self.following[step]
        norm = after.function
        is_only_read_by_next = step.users == [after] and _only_input(after) is step
        if is_only_read_by_next and supported.can_normalise(norm, conv):
            maps, new_affine, shortcut = run_conv_norm(conv, norm, x, self.int16, affine)
            self.results[after] = _Pending(maps, new_affine)
        elif affine is not None or supported.is_faster_alone(conv):
            maps, _, shortcut = convolve(x, conv, geometry, affine)
        else:
            return None
        # The convolution's backward pass can then add the shortcut's gradient as it writes its own.
        if _feeds_a_shortcut(source, step) and shortcut.data_ptr() == x.data_ptr():
            self.results[source] = shortcut
        return maps


def _draws_for_each_value(function: object) -> bool:
    if isinstance(function, RANDOM_MODULES):
        return function.training and function.p > 0
    return function in RANDOM_FUNCTIONS


def _only_input(step: Step) -> Step | None:
    """Return the step's first argument, if it is a result and no other argument is."""
    if len(step.inputs) != 1 or not step.args or step.args[0] is not step.inputs[0]:
        return None
    is_alone = len(step.args) == 1 and not step.kwargs
    return step.inputs[0] if is_alone or step.function is F.relu else None


def _can_read(conv: nn.Conv2d, pending: _Pending) -> bool:
    return Geometry.of(conv).has_input_gradient and pending.maps.shape[1] == conv.in_channels


def _can_take(conv: nn.Conv2d, x: object) -> bool:
    """Return whether the kernels take `x`. What PyTorch would refuse is left for it to refuse."""
    if not (isinstance(x, Tensor) and x.is_cpu and supported.accepts(conv, x)):
        return False
    is_mixed = x.dtype == torch.bfloat16 and torch.is_autocast_enabled("cpu")
    return (x.dtype == torch.float32 or is_mixed) and x.shape[1] == conv.in_channels


def _feeds_a_shortcut(source: Step, branch: Step) -> bool:
    """Return whether, after `branch`, only a sum or a projection reads `source`."""
    if len(source.users) != 2 or source.users[0] is not branch:
        return False
    other = source.users[1]
    if other.function in IN_PLACE_SUMS:
        return other.args[0] is not source
    return type(other.function) is nn.Conv2d or (other.function in SUMS and not other.kwargs)
