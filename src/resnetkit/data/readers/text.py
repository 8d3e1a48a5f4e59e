"""From the bytes of a label file to text."""

import codecs
from pathlib import Path

from bs4 import UnicodeDammit

from resnetkit.core.errors import ResnetkitError
from resnetkit.core.progress import Reporter

MAX_BYTES = 2 * 10**9  # COCO's own largest file has 0.45 GB


def read_text(path: Path, reporter: Reporter | None = None) -> str:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ResnetkitError(
                f"{path} is over the limit of {MAX_BYTES // 10**9} GB for a label file. Split it."
            )
        content = path.read_bytes()
    except OSError as error:
        raise ResnetkitError(f"Cannot read {path}: {error.strerror}.") from error
    return to_text(content, path, reporter)


def to_text(content: bytes, name: Path | str, reporter: Reporter | None = None) -> str:
    """Reads what editors and Excel save: UTF-8, UTF-16 and Windows-1252. `name` is for messages."""
    if content in (
        b"",
        codecs.BOM_UTF8,
        codecs.BOM_UTF16_LE,
    ):  # empty files, about which the library logs a warning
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
            f"Text in {Path(name).suffix or 'label'} files was read as {decoded.original_encoding}, since it is not "
            "UTF-8. If names look wrong, save the files as UTF-8."
        )
    return text
