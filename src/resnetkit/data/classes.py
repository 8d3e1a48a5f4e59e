"""Class names: the well-known lists, and matching one list to another."""

import functools
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from importlib import resources

LEFT_OUT = "_left_out"  # in place of a label, it keeps an image out of the data, whatever an earlier source says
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
    """WordNet id to readable name, in the order that ImageNet models use."""
    text = resources.files(__package__).joinpath("imagenet_classes.tsv").read_text(encoding="utf-8")
    return dict(line.split("\t") for line in text.splitlines())


def numbered(count: int) -> tuple[str, ...]:
    return tuple(str(index) for index in range(count))


def tidy(name: str) -> str:
    """One spelling for text that looks the same: macOS stores accents apart from their letters."""
    return unicodedata.normalize("NFC", name.encode(errors="backslashreplace").decode()).strip()


def loose(name: str) -> str:
    """What is left to compare once a name has been through a file system, which cannot hold `T-shirt/top`."""
    return " ".join(_readable(name).casefold().replace("_", " ").replace("/", " ").split())


def _readable(name: str) -> str:
    return imagenet().get(name, name)


def match(names: Sequence[str], classes: Sequence[str]) -> list[int]:
    """The position in `classes` of each name, or -1. Exact names win; looser spellings count only if unambiguous."""
    positions = [-1] * len(names)
    spellings: tuple[Callable[[str], str], ...] = (str, _readable, loose)
    for spelling in spellings:
        keys = [spelling(name) for name in classes]
        counts, taken = Counter(keys), set(positions)
        free = {
            key: position
            for position, key in enumerate(keys)
            if counts[key] == 1 and position not in taken
        }
        positions = [
            free.pop(spelling(name), -1) if position < 0 else position
            for name, position in zip(names, positions, strict=True)
        ]
    return positions


def missing(names: Sequence[str], classes: Sequence[str]) -> tuple[str, ...]:
    """Return those of `names` that match none of `classes`."""
    return tuple(
        name for name, position in zip(names, match(names, classes), strict=True) if position < 0
    )
