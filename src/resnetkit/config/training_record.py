"""The record of the images that a model has learnt from, by which it knows them under any name.

It holds a digest of each image: the first five bytes of its file's SHA-256. That is enough to
recognise a file that one already has, and holds nothing of a picture, a name or a label.
"""

import base64
from collections.abc import Iterable

DIGEST_BYTES = 5  # with a million images in the record, one other image in a million matches it


def digest(file_hash: str) -> str:
    """Return the digest in a file's hash, which is its length, a hyphen and its SHA-256 in hex."""
    sha256 = file_hash.rpartition("-")[2]
    return sha256[: 2 * DIGEST_BYTES]


def packed(digests: Iterable[str]) -> str:
    """Return the digests as a card stores them: in base64, and sorted to hide their order."""
    return base64.b64encode(bytes.fromhex("".join(sorted(digests)))).decode()


def decoded(record: str) -> bytes:
    """Return a card's record as its digests end to end. Raise ValueError if it is not a record."""
    content = base64.b64decode(record, validate=True)
    if len(content) % DIGEST_BYTES:
        raise ValueError("its record of training images is cut short")
    return content


def unpacked(record: str) -> set[str]:
    """Return the digests in a card's record."""
    content = decoded(record)
    starts = range(0, len(content), DIGEST_BYTES)
    return {content[start : start + DIGEST_BYTES].hex() for start in starts}
