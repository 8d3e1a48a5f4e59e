"""The layers that run on each region."""

import torch
from torch import Tensor, nn


class BoxPredictor(nn.Module):
    """Fast R-CNN's two sibling layers: class scores, and box deltas for each class."""

    def __init__(self, inputs: int, scores: int, classes: int) -> None:
        super().__init__()
        self.scores, self.deltas = nn.Linear(inputs, scores), nn.Linear(inputs, 4 * classes)
        for layer, deviation in ((self.scores, 0.01), (self.deltas, 0.001)):
            nn.init.normal_(layer.weight, std=deviation)
            nn.init.zeros_(layer.bias)

    @torch.no_grad()
    def add_context_to(self, narrow: "BoxPredictor") -> None:
        """Copy the weights of a predictor trained without global context. The new context inputs start at zero."""
        for layer, source in ((self.scores, narrow.scores), (self.deltas, narrow.deltas)):
            if layer.weight.shape == (source.out_features, 2 * source.in_features):
                layer.weight.copy_(torch.cat([source.weight, torch.zeros_like(source.weight)], 1))

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        with torch.autocast(features.device.type, enabled=False):
            return self.scores(features.float()), self.deltas(features.float()).unflatten(
                1, (-1, 4)
            )


def _with_relus(layers: list[nn.Conv2d | nn.ConvTranspose2d]) -> nn.Sequential:
    sequence = nn.Sequential()
    for layer in layers:
        nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
        sequence.extend([layer, nn.ReLU()])
    return sequence


class BoxHead(nn.Module):
    """From a region's pooled maps to its features: any convolutions, then one or two linear layers."""

    def __init__(self, channels: int, side: int, features: int, convs: int, linears: int) -> None:
        super().__init__()
        self.convs = _with_relus(
            [nn.Conv2d(channels, channels, 3, padding=1) for _ in range(convs)]
        )
        self.fc6 = nn.Linear(channels * side**2, features)
        self.fc7 = nn.Linear(features, features) if linears == 2 else None

    def forward(self, pooled: Tensor) -> Tensor:
        if len(self.convs):
            pooled = self.convs(pooled.contiguous(memory_format=torch.channels_last))
        features = self.fc6(pooled.flatten(1)).relu()
        return self.fc7(features).relu() if self.fc7 else features


def mask_head(inputs: int, channels: int, convs: int, masks: int) -> nn.Sequential:
    """The logits of `masks` masks for each region, at twice the side of its pooled maps."""
    hidden = [nn.Conv2d(channels if at else inputs, channels, 3, padding=1) for at in range(convs)]
    return _with_relus([*hidden, nn.ConvTranspose2d(channels, channels, 2, 2)]).append(
        nn.Conv2d(channels, masks, 1)
    )
