"""Reads a pickle as plain data. Nothing that it names is imported or called, so no code in a file can run.

A pickle is a program for a small stack machine. `pickletools` decodes the instructions, and this module follows them
with one change: where the real machine would build an object, it builds a dict of the object's attributes and items.
A state dict, a Namespace and an instance of an unknown class therefore all come out as dicts.
"""

import itertools
import pickletools
from dataclasses import dataclass
from typing import IO, Any

MAX_INSTRUCTIONS = 10_000_000
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_TUPLE_LENGTHS = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


class TooManyInstructions(Exception):
    """The pickle is past MAX_INSTRUCTIONS."""


@dataclass(frozen=True)
class Global:
    """The name of a class or function, without its module."""

    name: str


@dataclass(frozen=True, eq=False)
class StoredTensor:
    """A view of values that `torch.save` keeps outside the pickle. `storage` is the reference that it wrote."""

    storage: Any
    offset: Any
    shape: Any
    strides: Any


def read(stream: IO[bytes], references: list[Any] | None = None) -> Any:
    """The next pickle in `stream`. Its references to storages outside it are added to `references`."""
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[Any, Any] = {}

    def pop(count: int) -> list[Any]:
        return [stack.pop() for _ in range(count)][::-1]

    def pop_to_mark() -> list[Any]:
        return pop(len(stack) - marks.pop())

    for count, (opcode, argument, _) in enumerate(pickletools.genops(stream)):
        if count > MAX_INSTRUCTIONS:
            raise TooManyInstructions
        match opcode.name:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case "BINPERSID":  # the reference stays on the stack, in place of the storage
                if references is not None:
                    references.append(stack[-1])
            case "MARK":
                marks.append(len(stack))
            case "POP":
                stack.pop()
            case "POP_MARK":
                pop_to_mark()
            case "PUT" | "BINPUT" | "LONG_BINPUT":
                memo[argument] = stack[-1]
            case "MEMOIZE":
                memo[len(memo)] = stack[-1]
            case "GET" | "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "GLOBAL":
                stack.append(Global(str(argument).rpartition(" ")[2]))
            case "STACK_GLOBAL":
                stack.append(Global(pop(2)[1]))
            case "EMPTY_DICT":
                stack.append({})
            case "EMPTY_LIST" | "EMPTY_SET":
                stack.append([])
            case "TUPLE" | "FROZENSET":
                stack.append(tuple(pop_to_mark()))
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = pop(1) if opcode.name == "APPEND" else pop_to_mark()
                _append(stack[-1], items)
            case "SETITEM" | "SETITEMS":
                items = pop(2) if opcode.name == "SETITEM" else pop_to_mark()
                _set_items(stack[-1], zip(items[::2], items[1::2], strict=True))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                function, arguments, *_ = pop(3 if opcode.name == "NEWOBJ_EX" else 2)
                stack.append(_stand_in(function, arguments))
            case "BUILD":
                state = stack.pop()
                if isinstance(stack[-1], dict):
                    stack[-1]["__dict__"] = state
            case name if name in _TUPLE_LENGTHS:
                stack.append(tuple(pop(_TUPLE_LENGTHS[name])))
            case name if name in _CONSTANTS:
                stack.append(_CONSTANTS[name])
            case name if (
                opcode.arg and not opcode.stack_before and opcode.stack_after
            ):  # a number, text or bytes
                stack.append(argument)
            case name:
                raise ValueError(f"torch.save never writes the instruction {name}")
    return stack.pop()


def _stand_in(function: Any, arguments: Any) -> Any:
    """What takes the place of `function(*arguments)`."""
    name = function.name if isinstance(function, Global) else None
    if (
        name == "_rebuild_from_type_v2"
    ):  # a subclass of Tensor, which wraps the call that rebuilds its values
        name, arguments = arguments[0].name, arguments[2]
    if name in ("_rebuild_tensor", "_rebuild_tensor_v2"):
        return StoredTensor(*arguments[:4])
    if name in ("_rebuild_parameter", "_rebuild_parameter_with_state"):
        return arguments[0]
    attributes: dict[str | int, Any] = {}
    if name == "OrderedDict" and arguments:  # Python 2 passed the items as an argument
        _set_items(attributes, arguments[0])
        arguments[0].clear()  # so that a file cannot have one long list copied again and again
    return attributes


def _append(target: Any, items: list[Any]) -> None:
    if isinstance(target, list):
        target.extend(items)
    else:
        _set_items(target, zip(itertools.count(len(target)), items))


def _set_items(target: Any, pairs: Any) -> None:
    # Other keys name no tensor, and hashing a deeply nested tuple would crash the interpreter.
    target.update((key, value) for key, value in pairs if isinstance(key, str | int))
