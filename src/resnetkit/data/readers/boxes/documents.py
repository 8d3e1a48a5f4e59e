"""Parsing label files within limits: JSON, XML, lists of class names, and numbers."""

import functools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar
from xml.etree import ElementTree

from pydantic import TypeAdapter, ValidationError

from resnetkit.core.errors import ResnetkitError
from resnetkit.core.files import explain
from resnetkit.core.progress import Reporter
from resnetkit.data.objects import UnusableLabels
from resnetkit.data.readers import text

HEAD_BYTES = 1 << 16
TRUTHS = {
    **dict.fromkeys(("1", "true", "yes"), True),
    **dict.fromkeys(("", "0", "false", "no", "unspecified"), False),
}

T = TypeVar("T")
_adapter: Callable[[Any], TypeAdapter[Any]] = functools.cache(TypeAdapter)


def head(path: Path) -> bytes:
    """The start of a file, in which to look for a format's keywords. Without zero bytes, UTF-16's look like UTF-8's."""
    try:
        with path.open("rb") as file:
            return file.read(HEAD_BYTES).replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n")
    except OSError as error:
        raise ResnetkitError(f"Cannot read {path}: {error.strerror}.") from error


def parse_json(content: str, path: Path) -> Any:
    """Raises `UnusableLabels` for damage, which the caller may confine to one image."""
    try:
        return json.loads(content)
    except RecursionError:
        raise _too_deep(path) from None
    except ValueError as error:
        raise UnusableLabels(f"damaged JSON ({error})") from None


def refuse_deep_start(start: bytes, path: Path) -> None:
    """For a JSON file that no reader will parse, so that its refusal still names the cause."""
    if re.match(rb"(\[\s*){100}", start):
        raise _too_deep(path)


def _too_deep(path: Path) -> ResnetkitError:
    return ResnetkitError(f"{path} is nested too deeply to be a file of labels. Export it again.")


def read_json(path: Path, layout: str, reporter: Reporter | None = None) -> Any:
    """For a file that labels many images, so that damage stops the command."""
    try:
        return parse_json(text.read_text(path, reporter), path)
    except UnusableLabels as fault:
        raise ResnetkitError(
            f"{path} is not a whole {layout} file: {fault}. Export it again."
        ) from None


def json_lines(path: Path, kind: type[T], reporter: Reporter) -> Iterator[T]:
    for number, line in enumerate(text.read_text(path, reporter).split("\n"), 1):
        try:
            yield from [validated(parse_json(line, path), kind)] if line.strip() else []
        except UnusableLabels as fault:
            raise ResnetkitError(f"{path}, line {number}: {fault}. Correct the line.") from None


def validated(content: Any, kind: type[T]) -> T:
    try:
        return _adapter(kind).validate_python(content)
    except ValidationError as error:
        raise UnusableLabels(explain(error)) from None


def read_xml(path: Path) -> ElementTree.Element:
    """The top element. Tags are in lower case, and have no namespace."""
    try:
        if path.stat().st_size > text.MAX_BYTES:
            raise UnusableLabels(f"it is over the limit of {text.MAX_BYTES // 10**9} GB")
        content = path.read_bytes().lstrip()
        # No labelling tool declares entities, and a few nested ones can expand to gigabytes.
        if b"<!ENTITY" in content.replace(b"\0", b""):
            raise ResnetkitError(
                f"{path} declares XML entities, which a file of labels may not. Remove its DOCTYPE."
            )
        top = ElementTree.fromstring(content)
    except (ElementTree.ParseError, LookupError, ValueError, OSError) as error:
        raise UnusableLabels(f"damaged XML ({error})") from None
    for element in top.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    return top


def lines(path: Path, reporter: Reporter | None = None) -> list[str]:
    """The lines that are not blank, without the spaces around them."""
    return list(filter(None, map(str.strip, text.read_text(path, reporter).splitlines())))


def number(cell: str) -> float:
    """A decimal comma counts as a point: some labelling tools follow the computer's language."""
    try:
        return float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        raise UnusableLabels(f"'{cell[:40]}' is not a number") from None


def truth(cell: str | None, name: str) -> bool:
    if (value := TRUTHS.get((cell or "").strip().lower().removesuffix(".0"))) is None:
        raise UnusableLabels(f"{name} is neither 0 nor 1")
    return value
