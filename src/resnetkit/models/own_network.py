"""The user's own module, in the place of a `Network`."""

import copy
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from resnetkit.core.errors import ResnetkitError
from resnetkit.models.heads import AverageHead
from resnetkit.models.network import Network
from resnetkit.runtime import seeded

SAMPLE_IMAGES = 2
SAMPLE_SPREAD = 0.25  # about that of a photo's values, on the scale from 0 to 1


class OwnNetwork(Network):
    """Any module that takes images to logits. It has no stages, and its features are its logits.

    The module gets its inputs and keeps its filters in PyTorch's usual layout, since its code may
    count on that.
    """

    def __init__(self, build: Callable[[int], object], classes: int) -> None:
        nn.Module.__init__(self)
        module = build(classes)
        if not isinstance(module, nn.Module):
            raise ResnetkitError(
                f"Your function must return a torch.nn.Module, and returned {module!r:.60}."
            )
        self.module = module
        self.head = _LogitsAsFeatures(classes, classes)
        self.channels = []
        self.intermediate = None

    def to(self, *args: Any, memory_format: Any = None, **kwargs: Any) -> Self:
        return super().to(*args, **kwargs)

    def pooled(self, images: Tensor) -> list[Tensor]:
        return [self(images)]

    def forward(self, images: Tensor) -> Tensor:
        logits = self.module(images.contiguous())
        shape = (images.shape[0], self.head.fc.in_features)
        if not isinstance(logits, Tensor) or logits.shape != shape:
            given = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
            raise ResnetkitError(
                f"Your network must return logits of the shape {shape}, a row for each image and a "
                f"column for each class. It returned {given}."
            )
        return logits.float()

    @torch.no_grad()
    def sample_logits(self, size: int) -> Tensor:
        """Return the logits of `sample_images`, in evaluation mode and in fp32 on the CPU."""
        with seeded(0):
            return copy.deepcopy(self).cpu().eval()(sample_images(size))


def sample_images(size: int) -> Tensor:
    """Return inputs that are the same on every machine, and in every release."""
    count = SAMPLE_IMAGES * 3 * size * size
    chirp = torch.arange(count, dtype=torch.float64).pow(1.5).sin()
    return (SAMPLE_SPREAD * chirp).float().view(SAMPLE_IMAGES, 3, size, size)


class _LogitsAsFeatures(AverageHead):
    """A head that does nothing, after a module that has a head of its own."""

    def new_last_layer(self, inputs: int, classes: int) -> None:
        self.fc = nn.Identity()  # type: ignore[assignment]
        self.fc.in_features = classes

    def pool(self, maps: Tensor) -> Tensor:
        return maps
