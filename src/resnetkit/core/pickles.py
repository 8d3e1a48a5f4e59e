"""Reading a pickle as plain data, so that no code in a file can run.

A pickle is a program for a small stack machine. `pickletools` decodes its instructions, and this
module follows them with one change: nothing that the pickle names is imported or called. Where the
real machine would call a class or a function, the caller supplies a stand-in for the result. A dict
that stands in for an object receives the object's items, and its attributes under `ATTRIBUTES`.
"""

import itertools
import pickletools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import IO, Any

MAX_INSTRUCTIONS = 10_000_000
ATTRIBUTES = "__dict__"
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_TUPLE_LENGTHS = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}

# Given the name of a class or function and its arguments, returns what takes the call's place.
StandIn = Callable[[str, Any], Any]


class TooManyInstructions(Exception):
    """The pickle is past MAX_INSTRUCTIONS."""


@dataclass(frozen=True)
class Global:
    """The name of a class or function, without its module."""

    name: str


def read(stream: IO[bytes], stand_in: StandIn, references: list[Any] | None = None) -> Any:
    """Return the content of the next pickle in `stream`.

    Its references to data outside it (persistent ids) stay in the content as they were written,
    and are also appended to `references`. A damaged pickle raises nearly any type of exception.
    """
    machine = _Machine(stand_in, [] if references is None else references)
    for count, (opcode, argument, _) in enumerate(pickletools.genops(stream)):
        if count > MAX_INSTRUCTIONS:
            raise TooManyInstructions
        machine.follow(opcode, argument)
    return machine.stack.pop()


class _Machine:
    def __init__(self, stand_in: StandIn, references: list[Any]) -> None:
        self.stand_in = stand_in
        self.references = references
        self.stack: list[Any] = []
        self.marks: list[int] = []  # the height of the stack at each open MARK
        self.memo: dict[Any, Any] = {}

    def follow(self, opcode: pickletools.OpcodeInfo, argument: Any) -> None:
        """Carry out one instruction."""
        stack = self.stack
        match opcode.name:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case "BINPERSID":
                self.references.append(stack[-1])
            case "MARK":
                self.marks.append(len(stack))
            case "POP":
                stack.pop()
            case "POP_MARK":
                self._pop_to_mark()
            case "PUT" | "BINPUT" | "LONG_BINPUT":
                self.memo[argument] = stack[-1]
            case "MEMOIZE":
                self.memo[len(self.memo)] = stack[-1]
            case "GET" | "BINGET" | "LONG_BINGET":
                stack.append(self.memo[argument])
            case "GLOBAL":  # the argument is the module and the name, with a space between them
                stack.append(Global(argument.rpartition(" ")[2]))
            case "STACK_GLOBAL":
                _, name = self._pop(2)
                stack.append(Global(name))
            case "EMPTY_DICT":
                stack.append({})
            case "EMPTY_LIST" | "EMPTY_SET":
                stack.append([])
            case "LIST":
                stack.append(self._pop_to_mark())
            case "DICT":
                items = self._pop_to_mark()
                stack.append({})
                self._set_items(items)
            case "TUPLE" | "FROZENSET":
                stack.append(tuple(self._pop_to_mark()))
            case "APPEND":
                self._append(self._pop(1))
            case "APPENDS" | "ADDITEMS":
                self._append(self._pop_to_mark())
            case "SETITEM":
                self._set_items(self._pop(2))
            case "SETITEMS":
                self._set_items(self._pop_to_mark())
            case "REDUCE" | "NEWOBJ":
                self._call(*self._pop(2))
            case "NEWOBJ_EX":
                function, arguments, _keywords = self._pop(3)
                self._call(function, arguments)
            case "BUILD":
                state = stack.pop()
                if isinstance(stack[-1], dict):
                    stack[-1][ATTRIBUTES] = state
            case name if name in _TUPLE_LENGTHS:
                stack.append(tuple(self._pop(_TUPLE_LENGTHS[name])))
            case name if name in _CONSTANTS:
                stack.append(_CONSTANTS[name])
            case name:
                is_literal = opcode.arg and opcode.stack_after and not opcode.stack_before
                if not is_literal:
                    raise ValueError(f"it has the instruction {name}, which is not followed")
                stack.append(argument)

    def _pop(self, count: int) -> list[Any]:
        """Remove the top `count` values, and return them in the order in which they were pushed."""
        values = [self.stack.pop() for _ in range(count)]
        return values[::-1]

    def _pop_to_mark(self) -> list[Any]:
        return self._pop(len(self.stack) - self.marks.pop())

    def _call(self, function: Any, arguments: Any) -> None:
        name = function.name if isinstance(function, Global) else ""
        self.stack.append(self.stand_in(name, arguments))

    def _append(self, values: list[Any]) -> None:
        target = self.stack[-1]
        if isinstance(target, list):
            target.extend(values)
        else:  # it stands in for a subclass of list, so the values go under their indices
            set_items(target, zip(itertools.count(len(target)), values))

    def _set_items(self, keys_and_values: list[Any]) -> None:
        pairs = zip(keys_and_values[::2], keys_and_values[1::2], strict=True)
        set_items(self.stack[-1], pairs)


def set_items(target: dict[str | int, Any], pairs: Iterable[tuple[Any, Any]]) -> None:
    """Put into `target` the pairs whose key is text or an integer. Bytes count as text.

    Other keys are dropped, since hashing a deeply nested tuple would crash the interpreter.
    """
    for key, value in pairs:
        if isinstance(key, bytes):
            target[key.decode("latin-1")] = value
        elif isinstance(key, str | int):
            target[key] = value
