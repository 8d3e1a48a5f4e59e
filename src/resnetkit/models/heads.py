"""Heads, and the layers that some networks put between the last stage and the head.

Shapes: N images, C channels, h x w cells of the last maps.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from resnetkit.config import architectures
from resnetkit.models.attention_pool import AttentionPool
from resnetkit.models.blocks import vgg_pool


class VggHidden(nn.Module):
    """VGG's fc6 and fc7 as convolutions, which slide over an image of more than 224 px."""

    side = 7
    outputs = 4096

    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.pool = vgg_pool()
        self.layers = nn.ModuleList(
            [nn.Conv2d(inputs, self.outputs, self.side), nn.Conv2d(self.outputs, self.outputs, 1)]
        )
        for name, parameter in self.layers.named_parameters():
            nn.init.normal_(parameter, std=0.01 if name.endswith("weight") else 0)

    def forward(self, x: Tensor) -> Tensor:
        x = self.pool(x)
        if min(x.shape[2:]) < self.side:
            x = F.adaptive_avg_pool2d(x, (max(x.shape[2], self.side), max(x.shape[3], self.side)))
        for layer in self.layers:
            x = F.dropout(layer(x).relu(), 0.5, self.training)
        return x


class AverageHead(nn.Module):
    """Global average pooling and the linear layer. The other heads change only the pooling.

    It always works in fp32, so that close scores stay distinct.
    """

    def __init__(self, inputs: int, classes: int) -> None:
        super().__init__()
        self.new_last_layer(inputs, classes)

    def new_last_layer(self, inputs: int, classes: int) -> None:
        """Put an untrained linear layer in `fc`."""
        self.fc = nn.Linear(inputs, classes)
        nn.init.zeros_(self.fc.bias)

    def pool(self, maps: Tensor) -> Tensor:
        """Return the features (N, C) of maps (N, C, h, w)."""
        return maps.float().mean((2, 3))

    def evidence(self, maps: Tensor, weight: Tensor) -> Tensor:
        """Return (h, w): what each cell of one image's maps adds to the logit of `weight`."""
        return torch.einsum("chw,c->hw", maps, weight)

    def forward(self, maps: Tensor) -> Tensor:
        with torch.autocast(maps.device.type, enabled=False):
            return self.fc(self.pool(maps))


class MaxHead(AverageHead):
    """Global max pooling, scaled down so that unit-variance weights give small logits."""

    def new_last_layer(self, inputs: int, classes: int) -> None:
        super().new_last_layer(inputs, classes)
        nn.init.normal_(self.fc.weight)
        self.fc.bias.requires_grad_(False)

    def pool(self, maps: Tensor) -> Tensor:
        return maps.amax((2, 3)).float() / maps.shape[1]


class AttentionHead(AverageHead):
    """CLIP's attention pooling, which has weights of its own."""

    def __init__(self, inputs: int, classes: int) -> None:
        super().__init__(inputs, classes)
        self.attention = AttentionPool(inputs)

    def pool(self, maps: Tensor) -> Tensor:
        return self.attention(maps.float()).float()

    def evidence(self, maps: Tensor, weight: Tensor) -> Tensor:
        return self.attention.evidence(maps, weight)


class IntermediateHead(nn.Module):
    """A second linear layer, on the mean and the maximum of each stage but the last.

    The last stage of a pretrained network keeps what tells its own classes apart. Earlier ones
    still have the textures and small marks that other data may depend on (after Head2Toe, arXiv
    2201.03529).
    """

    def __init__(self, channels: Sequence[int], classes: int) -> None:
        """`channels` has an entry for every stage, the last included."""
        super().__init__()
        self.stages = len(channels) - 1
        self.fc = nn.Linear(2 * sum(channels[:-1]), classes)

    @staticmethod
    def pool(maps: Tensor) -> Tensor:
        """Return one stage's part of the layer's input, (N, 2C): the means, then the maxima."""
        # In bf16, several times as fast as `mean`.
        means = F.avg_pool2d(maps, maps.shape[2:]).flatten(1)
        return torch.cat([means, maps.amax((2, 3))], 1).float()


HEADS: dict[architectures.Head, type[AverageHead]] = {
    "average": AverageHead,
    "max": MaxHead,
    "attention": AttentionHead,
}
