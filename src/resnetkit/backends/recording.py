"""Finding out what a module's `forward` would do, as a list of steps, without doing any of it.

The code of `forward` runs on symbols in place of its tensors, its `self` and its globals, so it can
reach nothing real and change nothing. Whatever a symbol cannot stand for makes the whole module
`Unrecordable`: a branch on a tensor, an assignment to `self`, another library, a hook.

torch.fx records in much the same way, but it lets the code reach the real world. It would take one
draw of `random` for a constant, and drop a `with torch.no_grad()`. It is also too slow to repeat at
every call, which is what keeps a recording true to the module as it now is.
"""

import builtins
import dis
import functools
import inspect
import itertools
import math
import operator
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import CodeType, EllipsisType, FunctionType, MethodType, NoneType
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from resnetkit.backends.replacing import is_unmodified
from resnetkit.models.layers import ConvNorm

CONSTANT_TYPES = (NoneType, EllipsisType, bool, int, float, str, torch.dtype, torch.device)
TORCH_NAMESPACES = (torch, nn, F)
# What modules from these packages do is known, so a call of one is a single step.
KNOWN_PACKAGES = ("torch.nn.modules.", "resnetkit.models.")
# The built-in functions that either fail on a symbol, or treat it as they would its value.
SAFE_BUILTINS = {
    name: getattr(builtins, name)
    for name in (
        "enumerate",
        "getattr",
        "hasattr",
        "len",
        "list",
        "range",
        "reversed",
        "sum",
        "zip",
    )
}
# These write outside the function, or bring in code that has not been looked at.
UNSAFE_OPCODES = {"STORE_GLOBAL", "DELETE_GLOBAL", "STORE_DEREF", "IMPORT_NAME", "MAKE_FUNCTION"}
# Their results depend on the memory layout, which a back end may change.
LAYOUT_METHODS = ("as_strided", "as_strided_", "stride", "data_ptr")
# These may be None, which a symbol never is.
OPTIONAL_ATTRIBUTES = ("grad", "grad_fn", "_base")
ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul")
OTHER_OPERATORS = ("neg", "getitem", "setitem", "eq", "ne", "lt", "le", "gt", "ge")


class Unrecordable(Exception):
    """A `forward` does something that a list of steps cannot stand for."""


@dataclass(frozen=True)
class TensorMethod:
    """The function of a step such as `x.relu()`."""

    name: str

    def __call__(self, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(owner, self.name)(*args, **kwargs)


@dataclass(eq=False)
class Step:
    """One call of a function or a module. A `Step` among its arguments stands for that result."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: list["Step"]  # the steps among its arguments, as often as each occurs
    users: list["Step"] = field(default_factory=list)  # those that have it as an input, likewise


def record(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Step]:
    """Return the steps of `module(*args, **kwargs)`, in order. The last gives its result."""
    recorder = _Recorder()
    try:
        keywords = {name: recorder.symbol_of(value) for name, value in kwargs.items()}
        result = recorder.call(module, *recorder.symbol_of(args), **keywords)
        recorder.add(_same, result)
    except Exception as error:  # if the mistake is the code's own, running it will show that
        raise Unrecordable(str(error)) from error
    return recorder.steps


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply `function` to everything in nested tuples, lists, dicts and slices."""
    if type(value) in (tuple, list):
        return type(value)(map_leaves(function, item) for item in value)
    if type(value) is dict:
        return {key: map_leaves(function, item) for key, item in value.items()}
    if type(value) is slice:
        return slice(*map_leaves(function, (value.start, value.stop, value.step)))
    return function(value)


class _Recorder:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._symbols: dict[int, Any] = {}  # by id, so that a tensor has one step

    def add(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> "_Result":
        """Record a call whose arguments are symbols and constants."""
        inputs = []

        def argument(value: Any) -> Any:
            if type(value) is _Result:
                inputs.append(value._step)
                return value._step
            if type(value) not in CONSTANT_TYPES:
                raise Unrecordable(f"{function} is given a {type(value).__name__}")
            return value

        step = Step(function, map_leaves(argument, args), map_leaves(argument, kwargs), inputs)
        for earlier in inputs:
            earlier.users.append(step)
        self.steps.append(step)
        return _Result(self, step)

    def call(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Record a call of `module`: as one step if it is known, and else as those of its code."""
        if not is_unmodified(module) or type(module).__call__ is not nn.Module.__call__:
            raise Unrecordable(f"a {type(module).__name__} has hooks, or is called in its own way")
        is_only_wiring = type(module) in (nn.Sequential, nn.Identity, ConvNorm)
        if not is_only_wiring and all(map(_is_known, module.modules())):
            return self.add(module, *args, **kwargs)
        return self._run(type(module).forward, self.symbol_of(module), *args, **kwargs)

    def symbol_of(self, value: Any) -> Any:
        """Return what recorded code gets in place of `value`."""
        if type(value) in CONSTANT_TYPES or value is math:
            return value
        if type(value) is tuple:
            return tuple(map(self.symbol_of, value))
        if type(value) is MethodType:
            return functools.partial(self._run, value.__func__, self.symbol_of(value.__self__))
        if id(value) not in self._symbols:
            self._symbols[id(value)] = self._new_symbol(value)
        return self._symbols[id(value)]

    def _new_symbol(self, value: Any) -> Any:
        if type(value) in (Tensor, nn.Parameter):
            return self.add(functools.partial(_same, value))
        if isinstance(value, nn.Module):
            return _Module(self, value)
        if any(value is namespace for namespace in TORCH_NAMESPACES):
            return _Object(self, value)
        if _is_torch_function(value):
            return functools.partial(self.add, value)
        if type(value) is FunctionType:
            return functools.partial(self._run, value)
        raise Unrecordable(f"no symbol stands for a {type(value).__name__}")

    def _run(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call a Python function on symbols, with symbols for its globals and its defaults too."""
        if type(function) is not FunctionType or function.__closure__:
            raise Unrecordable(f"{function} is not a plain function")
        code = function.__code__
        names = {"__builtins__": dict(SAFE_BUILTINS)}
        for name in _globals_of(code):
            if name in function.__globals__:
                try:
                    names[name] = self.symbol_of(function.__globals__[name])
                except Unrecordable:  # which matters only if the code comes to use it
                    names["__builtins__"].pop(name, None)
        symbolic = FunctionType(code, names, argdefs=self.symbol_of(function.__defaults__))
        defaults = function.__kwdefaults__ or {}
        symbolic.__kwdefaults__ = {name: self.symbol_of(defaults[name]) for name in defaults}
        return symbolic(*args, **kwargs)


def _same(value: Any) -> Any:
    return value


def _is_known(module: nn.Module) -> bool:
    return type(module).__module__.startswith(KNOWN_PACKAGES) and is_unmodified(module)


def _is_torch_function(value: Any) -> bool:
    if not inspect.isroutine(value):
        return False
    return any(vars(namespace).get(value.__name__) is value for namespace in TORCH_NAMESPACES)


@functools.lru_cache(maxsize=1024)
def _globals_of(code: CodeType) -> set[str]:
    """Return the global names that `code` reads, provided that it is safe to run on symbols."""
    instructions = list(dis.get_instructions(code))
    catches_errors = bool(code.co_exceptiontable)  # it might catch those that a symbol raises
    if catches_errors or any(instruction.opname in UNSAFE_OPCODES for instruction in instructions):
        raise Unrecordable(f"{code.co_name} does more than compute")
    for operand, instruction in itertools.pairwise(instructions):
        is_none = operand.opname == "LOAD_CONST" and operand.argval is None
        if instruction.opname == "IS_OP" and not is_none:
            raise Unrecordable(f"{code.co_name} uses `is`, which would compare the symbols")
    return {load.argval for load in instructions if load.opname == "LOAD_GLOBAL"}


# The symbols


class _Symbol:
    _recorder: _Recorder

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise Unrecordable(f"'{name}' is assigned")

    def __delattr__(self, name: str) -> NoReturn:
        raise Unrecordable(f"'{name}' is deleted")


class _Object(_Symbol):
    """Stands for an object whose attributes may be read."""

    _real: Any

    def __init__(self, recorder: _Recorder, real: Any) -> None:
        vars(self).update(_recorder=recorder, _real=real)

    def __getattr__(self, name: str) -> Any:
        if inspect.isdatadescriptor(getattr(type(self._real), name, None)):
            raise Unrecordable(f"reading '{name}' would run code")
        return self._recorder.symbol_of(getattr(self._real, name))


class _Module(_Object):
    """Stands for a module, which may be a container."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._recorder.call(self._real, *args, **kwargs)

    def __bool__(self) -> bool:
        return bool(self._real)

    def __len__(self) -> int:
        return len(self._real)

    def __iter__(self) -> Iterator[Any]:
        return map(self._recorder.symbol_of, self._real)

    def __getitem__(self, index: Any) -> Any:
        return self._recorder.symbol_of(self._real[index])


class _Result(_Symbol):
    """Stands for the result of a step: a tensor, or something that came from one, like its size."""

    _step: Step

    def __init__(self, recorder: _Recorder, step: Step) -> None:
        vars(self).update(_recorder=recorder, _step=step)

    def __getattr__(self, name: str) -> Any:
        if name in (*LAYOUT_METHODS, *OPTIONAL_ATTRIBUTES) or not hasattr(Tensor, name):
            raise Unrecordable(f"'{name}' is read from a result")
        if callable(getattr(Tensor, name)):
            return functools.partial(self._recorder.add, TensorMethod(name), self)
        return self._recorder.add(getattr, self, name)

    def __bool__(self) -> NoReturn:
        raise Unrecordable("the code branches on a result")

    def __format__(self, specification: str) -> NoReturn:
        raise Unrecordable("a result is turned into text")

    def __iter__(self) -> Iterator["_Result"]:
        """Allow `n, c, h, w = x.shape`, where the caller's own instruction gives the length."""
        caller = sys._getframe(1)
        opcode, length = caller.f_code.co_code[caller.f_lasti : caller.f_lasti + 2]
        if dis.opname[opcode] != "UNPACK_SEQUENCE":
            raise Unrecordable("the code loops over a result")
        items = self._recorder.add(_unpacked, self, length)
        return (self._recorder.add(operator.getitem, items, index) for index in range(length))


def _unpacked(values: Any, length: int) -> tuple[Any, ...]:
    items = tuple(values)
    if len(items) != length:
        raise ValueError(f"Expected {length} values to unpack, got {len(items)}")
    return items


def _define_operator(method: str, function: Callable[..., Any], reflected: bool = False) -> None:
    def record_operator(*operands: Any) -> _Result:
        recorder = operands[0]._recorder
        return recorder.add(function, *(reversed(operands) if reflected else operands))

    setattr(_Result, f"__{method}__", record_operator)


for _name in ARITHMETIC:
    _define_operator(_name, getattr(operator, _name))
    _define_operator(f"r{_name}", getattr(operator, _name), reflected=True)
    _define_operator(f"i{_name}", getattr(operator, f"i{_name}"))
for _name in OTHER_OPERATORS:
    _define_operator(_name, getattr(operator, _name))
