"""Reading text, JSON and XML files within limits, and the numbers and flags written in them.

Damage raises `UnusableLabels`. A format confines that to one image if the file labels one image,
and otherwise stops the command with `whole_file`.
"""

import codecs
import contextlib
import functools
import json
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, TypeVar
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from bs4 import UnicodeDammit
from pydantic import TypeAdapter, ValidationError

from resnetkit.core.errors import ResnetkitError
from resnetkit.core.files import explain
from resnetkit.core.progress import Reporter
from resnetkit.data.objects import UnusableLabels

T = TypeVar("T")

MAX_BYTES = 2 * 10**9  # COCO's own largest file has 0.45 GB
HEAD_BYTES = 1 << 16
CHUNK_BYTES, CHUNK_OVERLAP = 1 << 20, 200
YES = {"1", "1.0", "true", "yes"}
NO = {"0", "0.0", "false", "no", ""}
NUMBER = r"-?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?"

_type_adapter: Callable[[Any], TypeAdapter[Any]] = functools.cache(TypeAdapter)


@contextlib.contextmanager
def whole_file(path: Path, layout: str) -> Iterator[None]:
    """Stop the command if a file that labels many images turns out to be damaged."""
    try:
        yield
    except UnusableLabels as fault:
        message = f"{path} is not a whole {layout} file: {fault}. Export it again."
        raise ResnetkitError(message) from None


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[BinaryIO]:
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise ResnetkitError(f"Cannot read {path}: {error.strerror}.") from error


def _read_bytes(path: Path) -> bytes:
    with _opened(path) as file:
        if os.fstat(file.fileno()).st_size > MAX_BYTES:
            raise ResnetkitError(
                f"{path} is over the limit of {MAX_BYTES // 10**9} GB for a label file. Split it."
            )
        return file.read()


def head(path: Path) -> bytes:
    """Return the start of a file, in which to look for a format's keywords.

    Zero bytes are dropped, so that keywords in UTF-16 look like those in UTF-8.
    """
    with _opened(path) as file:
        return file.read(HEAD_BYTES).replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n")


def mentions(path: Path, pattern: bytes) -> bool:
    """Return whether a short regular expression occurs in a file, reading no more than needed."""
    with _opened(path) as file:
        window = b""
        for chunk in iter(functools.partial(file.read, CHUNK_BYTES), b""):
            window = window[-CHUNK_OVERLAP:] + chunk.replace(b"\0", b"")
            if re.search(pattern, window):
                return True
    return False


def read_text(path: Path, reporter: Reporter | None = None) -> str:
    return to_text(_read_bytes(path), path, reporter)


def to_text(content: bytes, name: Path | str, reporter: Reporter | None = None) -> str:
    """Decode what editors and Excel save: UTF-8, UTF-16 and Windows-1252."""
    if content in (b"", codecs.BOM_UTF8, codecs.BOM_UTF16_LE):  # the library would log a warning
        return ""
    decoded = UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"])
    text = decoded.unicode_markup
    if text is None or "\0" in text or decoded.contains_replacement_characters:
        raise ResnetkitError(
            f"{name} is not text in an encoding that can be recognised. Save it as UTF-8."
        )
    if reporter and decoded.original_encoding != "utf-8":
        # The note names the kind of file, so that a thousand label files give one note.
        reporter.note(
            f"Text in {Path(name).suffix or 'label'} files was read as "
            f"{decoded.original_encoding}, since it is not UTF-8. "
            "If names look wrong, save the files as UTF-8."
        )
    return text


def read_lines(path: Path, reporter: Reporter | None = None) -> list[str]:
    """Return the lines that are not blank, without the spaces around them."""
    return [line.strip() for line in read_text(path, reporter).splitlines() if line.strip()]


def parse_json(text: str, path: Path, parse_float: Callable[[str], Any] | None = None) -> Any:
    try:
        return json.loads(text, parse_float=parse_float)
    except RecursionError:
        raise too_deep(path) from None
    except ValueError as error:
        raise UnusableLabels(f"not valid JSON ({error})") from None


def too_deep(path: Path) -> ResnetkitError:
    return ResnetkitError(f"{path} is nested too deeply to be a file of labels. Export it again.")


def load_json(path: Path, reporter: Reporter | None = None) -> Any:
    return parse_json(read_text(path, reporter), path)


def json_lines(
    path: Path,
    kind: type[T],
    reporter: Reporter | None,
    parse_float: Callable[[str], Any] | None = None,
) -> Iterator[tuple[int, T]]:
    """Yield the number and the content of each line of a JSON Lines file."""
    for line_number, line in enumerate(read_text(path, reporter).split("\n"), 1):
        if not line.strip():
            continue
        try:
            yield line_number, validated(parse_json(line, path, parse_float), kind)
        except UnusableLabels as fault:
            message = f"{path}, line {line_number}: {fault}. Correct the line."
            raise ResnetkitError(message) from None


def validated(content: Any, kind: type[T]) -> T:
    """Return parsed JSON as a dataclass, or as a container of them."""
    try:
        return _type_adapter(kind).validate_python(content)
    except ValidationError as error:
        raise UnusableLabels(explain(error)) from None


def read_xml(path: Path) -> Element:
    """Return the top element. Tags are in lower case, and have no namespace."""
    content = _read_bytes(path).lstrip()
    # No labelling tool declares entities, and a few nested ones can expand to gigabytes.
    if b"<!ENTITY" in content.replace(b"\0", b""):
        raise ResnetkitError(
            f"{path} declares XML entities, which a file of labels may not. Remove its DOCTYPE."
        )
    try:
        top = ElementTree.fromstring(content)
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise UnusableLabels(f"damaged XML ({error})") from None
    for element in top.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    return top


def number(text: str) -> float:
    """Parse a number. A decimal comma counts as a point: tools follow the computer's language."""
    try:
        return float(text.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        raise UnusableLabels(f"'{text[:40]}' is not a number") from None


def numbers_in_row(line: str) -> list[float]:
    return [number(cell) for cell in cells_in_row(line)]


def cells_in_row(line: str) -> list[str]:
    """Cut a line of numbers at its spaces or semicolons or, if it has none, at its commas."""
    cells = [cell.strip(",") for cell in line.rstrip(",;").replace(";", " ").split()]
    return cells if len(cells) != 1 else cells[0].split(",")


def flag(text: str | None, name: str) -> bool:
    """Parse a yes or a no. `name` says in a message what the flag is."""
    word = (text or "").strip().lower()
    if word in YES:
        return True
    if word in NO or word in ("unspecified", "-1"):  # how VOC and Open Images say "not known"
        return False
    raise UnusableLabels(f"{name} is neither 0 nor 1")
