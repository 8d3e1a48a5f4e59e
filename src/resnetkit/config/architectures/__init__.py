"""The description of a network (`Architecture`), and the names that stand for each one."""

from resnetkit.config.architectures.names import IMAGENET_DEPTHS, KNOWN_NAMES, TABLE_1, parse
from resnetkit.config.architectures.spec import BRANCHES, Architecture, Head, Stem, Unit
from resnetkit.config.architectures.variants import CLIP_NAMES, TIMM_NAMES

__all__ = [
    "BRANCHES",
    "CLIP_NAMES",
    "IMAGENET_DEPTHS",
    "KNOWN_NAMES",
    "TABLE_1",
    "TIMM_NAMES",
    "Architecture",
    "Head",
    "Stem",
    "Unit",
    "parse",
]
