"""The layers that run on each region. The package's docstring has the terms."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from resnetkit.config.card import DetectorSettings

MASK_SIDE = 28


class BoxHead(nn.Module):
    """From a region's pooled maps to its features: any convolutions, then one or two linears."""

    def __init__(self, settings: DetectorSettings) -> None:
        super().__init__()
        channels = settings.channels
        self.out_features = 4 * channels
        convs = [nn.Conv2d(channels, channels, 3, padding=1) for _ in range(settings.box_convs)]
        self.convs = nn.Sequential(*_with_relus(convs))
        self.fc6 = nn.Linear(channels * settings.region_size**2, self.out_features)
        self.fc7 = None
        if settings.box_linears == 2:
            self.fc7 = nn.Linear(self.out_features, self.out_features)

    def forward(self, pooled: Tensor) -> Tensor:
        if len(self.convs):
            pooled = self.convs(pooled.contiguous(memory_format=torch.channels_last))
        features = self.fc6(pooled.flatten(1)).relu()
        if self.fc7 is not None:
            features = self.fc7(features).relu()
        return features


class BoxPredictor(nn.Module):
    """Fast R-CNN's two sibling layers: class scores, and box deltas for each class."""

    def __init__(self, in_features: int, scores: int, classes: int) -> None:
        super().__init__()
        self.scores = nn.Linear(in_features, scores)
        self.deltas = nn.Linear(in_features, 4 * classes)
        for layer, deviation in ((self.scores, 0.01), (self.deltas, 0.001)):
            nn.init.normal_(layer.weight, std=deviation)
            nn.init.zeros_(layer.bias)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits (R, scores) and the deltas (R, K, 4), always in fp32."""
        with torch.autocast(features.device.type, enabled=False):
            logits = self.scores(features.float())
            deltas = self.deltas(features.float())
        return logits, deltas.unflatten(1, (-1, 4))


class MaskHead(nn.Sequential):
    """From a region's pooled maps to its mask, at twice their side.

    With the setting `class_masks`, the last layer has an output for each class.
    """

    def __init__(self, in_channels: int, classes: int, settings: DetectorSettings) -> None:
        channels = settings.channels
        layers: list[nn.Conv2d | nn.ConvTranspose2d] = []
        for _ in range(settings.mask_convs):
            layers.append(nn.Conv2d(in_channels, channels, 3, padding=1))
            in_channels = channels
        layers.append(nn.ConvTranspose2d(channels, channels, 2, stride=2))
        super().__init__(*_with_relus(layers))
        self.append(nn.Conv2d(channels, classes if settings.class_masks else 1, 1))
        self.per_class = settings.class_masks

    def logits(self, pooled: Tensor, labels: Tensor) -> Tensor:
        """Return (R, 28, 28): each region's mask, if it holds an object of its label."""
        logits = self(pooled.contiguous(memory_format=torch.channels_last))
        if self.per_class:
            channel = labels[:, None, None, None].expand(-1, 1, MASK_SIDE, MASK_SIDE)
            logits = logits.gather(1, channel)
        return logits[:, 0].float()


def _with_relus(layers: Sequence[nn.Conv2d | nn.ConvTranspose2d]) -> list[nn.Module]:
    """Give `layers` He's initialisation, and return them with a ReLU after each."""
    sequence: list[nn.Module] = []
    for layer in layers:
        nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
        sequence += [layer, nn.ReLU()]
    return sequence
