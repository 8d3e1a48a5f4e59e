"""A network for boxes on its back end."""

import copy
from collections.abc import Iterator
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from resnetkit.backends import choosing
from resnetkit.config.card import Card
from resnetkit.data.transforms.normalize import Normalize
from resnetkit.models.detection.backbone import Backbone
from resnetkit.runtime import torch_defaults
from resnetkit.runtime.memory import explaining_out_of_memory
from resnetkit.tasks.detection.resizing import Picture, whole_pixels
from resnetkit.tasks.predictor import TorchModel, class_columns

N = TypeVar("N", bound=nn.Module)


class InferenceNetwork(Generic[N]):
    """A copy of a model's network that only runs forward. `columns` are where it has each class of `first`."""

    @torch_defaults()
    @explaining_out_of_memory()
    def __init__(self, member: TorchModel, first: Card) -> None:
        self.card, self.runtime, self.columns = (
            member.card,
            member.runtime,
            class_columns(first, member.card),
        )
        device, backend = self.runtime.device, choosing.choose(self.runtime, training=False)
        self.normalize = Normalize(self.card.preprocessing).to(device)
        self.network: N = (
            copy.deepcopy(member.model.network).eval().requires_grad_(False).to(device)
        )
        for name, part in list(_convolutional_parts(self.network)):
            self.network.set_submodule(name, backend.for_inference(part))

    def inputs(self, pixels: np.ndarray) -> Tensor:
        return self.normalize(self.runtime.send(pixels)).to(self.runtime.dtype)

    def scaled(self, picture: Picture, scale: float = 1) -> tuple[Tensor, Tensor]:
        """The network's input, and the factors (4,) that take a box in the original to a box in that input."""
        pixels = whole_pixels(picture.image, picture.size, self.card, scale)
        factors = torch.tensor(
            np.divide(pixels.shape[1::-1], picture.size).tolist() * 2, device=self.runtime.device
        )
        return self.inputs(pixels[None]), factors


def _convolutional_parts(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The backbones, and the 3x3 convolutions outside them: those of the pyramid, the RPN and the mask head."""
    for name, part in module.named_children():
        if isinstance(part, Backbone) or (
            isinstance(part, nn.Conv2d) and part.kernel_size == (3, 3)
        ):
            yield prefix + name, part
        else:
            yield from _convolutional_parts(part, f"{prefix}{name}.")


def as_arrays(*tensors: Tensor) -> list[np.ndarray]:
    return [tensor.cpu().numpy() for tensor in tensors]
