"""Stems: the layers before the first stage.

Each has the attributes `outputs` and `stride`, for its channels and its total downsampling.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from resnetkit.config import architectures
from resnetkit.models.blocks import vgg_layer, vgg_pool
from resnetkit.models.layers import ConvNorm, average_pool

WHITENING_EPSILON = 5e-4  # added to each variance, so that noise is not amplified


class Stem(nn.Module):
    """The paper's stem: one convolution, followed by max pooling in the ImageNet networks."""

    def __init__(self, outputs: int, kernel: int, stride: int, pool: nn.MaxPool2d | None) -> None:
        super().__init__()
        self.outputs = outputs
        self.stride = 2 * stride if pool else stride
        self.layer = ConvNorm(3, outputs, kernel, stride)
        self.pool = pool or nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        # Max pooling and ReLU commute, and in this order ReLU touches a quarter of the values.
        return self.pool(self.layer(x)).relu()


class DeepStem(nn.Module):
    """Three 3x3 convolutions in place of the 7x7 one, as in ResNet-C and -D (arXiv 1812.01187)."""

    stride = 4

    def __init__(self, first: int, second: int, outputs: int) -> None:
        super().__init__()
        self.outputs = outputs
        self.layers = nn.ModuleList(
            [ConvNorm(3, first, 3, 2), ConvNorm(first, second, 3), ConvNorm(second, outputs, 3)]
        )
        self.pool: nn.Module = nn.MaxPool2d(3, 2, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        *inner, last = self.layers
        for layer in inner:
            x = layer(x).relu_()
        return self.pool(last(x)).relu()


class AveragedStem(DeepStem):
    """CLIP's stem, which ends in average pooling."""

    def __init__(self, outputs: int) -> None:
        super().__init__(outputs // 2, outputs // 2, outputs)
        self.pool = average_pool(2)

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x).relu_()
        return self.pool(x)


class WhiteningStem(nn.Module):
    """A fixed 2x2 convolution that decorrelates patches, for the `fast` recipe.

    Each filter comes with both signs, so that GELU loses nothing.
    """

    outputs = 24  # two signs of each of a patch's 3 * 2 * 2 directions
    stride = 1

    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv2d(3, self.outputs, 2, bias=False).requires_grad_(False)

    def fit(self, images: Tensor) -> None:
        """Set the filters to whiten the 2x2 patches of normalised images (N, 3, H, W)."""
        patches = F.unfold(images.float(), 2).transpose(1, 2).flatten(0, 1).cpu()
        variances, directions = torch.linalg.eigh(patches.T @ patches / len(patches))
        filters = (directions / (variances + WHITENING_EPSILON).sqrt()).T.reshape(-1, 3, 2, 2)
        self.conv.weight.copy_(torch.cat([filters, -filters]))

    def forward(self, x: Tensor) -> Tensor:
        return F.gelu(self.conv(x))


class VggStem(nn.Sequential):
    """VGG's first two convolutions and their pooling."""

    outputs = 64
    stride = 2

    def __init__(self) -> None:
        super().__init__(
            vgg_layer(3, self.outputs), vgg_layer(self.outputs, self.outputs), vgg_pool()
        )


# Each takes the width of the first stage.
STEMS: dict[architectures.Stem, Callable[[int], Stem | DeepStem | WhiteningStem | VggStem]] = {
    "imagenet": lambda width: Stem(width, 7, 2, nn.MaxPool2d(3, 2, padding=1)),
    "deep": lambda width: DeepStem(32, 32, width),
    "deep-tiered": lambda width: DeepStem(24, 32, width),
    "deep-wide": lambda width: DeepStem(64, 64, 2 * width),
    "deep-averaged": AveragedStem,
    "small": lambda width: Stem(width, 3, 1, None),
    "small-pooled": lambda width: Stem(width, 3, 1, nn.MaxPool2d(3, 2, padding=1)),
    "whitening": lambda width: WhiteningStem(),
    "vgg": lambda width: VggStem(),
}
