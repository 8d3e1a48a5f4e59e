"""Class names: the well-known lists, and matching one list to another."""

import functools
import unicodedata
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from importlib import resources

# In place of a label, this keeps an image out of the data, whatever an earlier source says.
LEFT_OUT = "_left_out"
CIFAR_10 = (
    "airplane",
    "automobile",
    "bird",
    "cat",
    "deer",
    "dog",
    "frog",
    "horse",
    "ship",
    "truck",
)
FASHION_MNIST = (
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
)


@functools.cache
def imagenet() -> dict[str, str]:
    """Return each WordNet id's readable name, in the order that ImageNet models use."""
    text = resources.files(__package__).joinpath("imagenet_classes.tsv").read_text(encoding="utf-8")
    return dict(line.split("\t") for line in text.splitlines())


def numbered(count: int) -> tuple[str, ...]:
    """Return "0", "1" and so on, for classes that have no names."""
    return tuple(str(index) for index in range(count))


def tidy(name: str) -> str:
    """Return the name as valid Unicode in its composed form, without surrounding space.

    macOS stores accents apart from their letters, so names that look the same may differ.
    """
    return unicodedata.normalize("NFC", name.encode(errors="backslashreplace").decode()).strip()


def loose(name: str) -> str:
    """Return a key that ignores case and separators, since no folder can be named `T-shirt/top`."""
    if name.isdecimal():  # a spreadsheet drops the leading zeros that a folder's name keeps
        return name.lstrip("0") or "0"
    text = unicodedata.normalize("NFKC", _readable(name)).casefold().rstrip(".")
    words = text.replace("_", " ").replace("/", " ").split()
    return " ".join(words)


def _readable(name: str) -> str:
    """Return the readable name for a WordNet id, and any other name as it is."""
    return imagenet().get(name, name)


def match(names: Sequence[str], classes: Sequence[str]) -> list[int]:
    """Return the position in `classes` of each name, or -1.

    Exact names are matched first. A looser spelling counts only if just one class has it.
    """
    positions = [-1] * len(names)
    spellings: tuple[Callable[[str], str], ...] = (str, _readable, loose)
    for spell in spellings:
        keys = [spell(name) for name in classes]
        key_counts = Counter(keys)
        taken = set(positions)
        available = {}
        for position, key in enumerate(keys):
            if key_counts[key] == 1 and position not in taken:
                available[key] = position
        for index, name in enumerate(names):
            if positions[index] < 0:
                positions[index] = available.pop(spell(name), -1)
    return positions


def missing(names: Sequence[str], classes: Sequence[str]) -> tuple[str, ...]:
    """Return those of `names` that match none of `classes`."""
    positions = match(names, classes)
    return tuple(name for name, position in zip(names, positions, strict=True) if position < 0)


def is_one_to_one(first: Sequence[Hashable], second: Sequence[Hashable]) -> bool:
    """Return whether two labellings of the same images divide them in the same way."""
    return len(set(zip(first, second, strict=True))) == len(set(first)) == len(set(second))
