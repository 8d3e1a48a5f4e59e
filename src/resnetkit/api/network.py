"""`network`: an architecture to use in one's own code."""

from resnetkit.config import architectures
from resnetkit.config.card import MAX_CLASSES
from resnetkit.core.errors import ResnetkitError
from resnetkit.models.network import Network


def network(name: str, classes: int) -> Network:
    """Return an architecture as an `nn.Module` with random weights."""
    if not 1 <= classes <= MAX_CLASSES:
        raise ResnetkitError(f"A network has from 1 to {MAX_CLASSES:,} classes, not {classes}.")
    return Network(architectures.parse(name), classes)
