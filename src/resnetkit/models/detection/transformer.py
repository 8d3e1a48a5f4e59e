"""DETR's transformer (arXiv 2005.12872), from a backbone's last map to a vector for each query.

Shapes: N images, Q queries, D the width. A *token* is a cell of the map, and there are T of them.
Positions are added to what attention compares, and never to the values that it mixes.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from resnetkit.config.card import TransformerShape

LONGEST_WAVELENGTH = 10_000  # of the positions' sines, in sides of the map


class Attention(nn.Module):
    """Multi-head attention, added to its input and then normalised."""

    def __init__(self, shape: TransformerShape) -> None:
        super().__init__()
        self.heads = shape.heads
        self.query = nn.Linear(shape.width, shape.width)
        self.key = nn.Linear(shape.width, shape.width)
        self.value = nn.Linear(shape.width, shape.width)
        self.output = nn.Linear(shape.width, shape.width)
        self.norm = nn.LayerNorm(shape.width)

    def forward(
        self, x: Tensor, positions: Tensor, source: Tensor, source_positions: Tensor
    ) -> Tensor:
        """Return `x` once it has attended to `source`."""
        mixed = F.scaled_dot_product_attention(
            self._by_head(self.query(x + positions)),
            self._by_head(self.key(source + source_positions)),
            self._by_head(self.value(source)),
        )
        return self.norm(x + self.output(mixed.transpose(1, 2).flatten(2)))

    def _by_head(self, x: Tensor) -> Tensor:
        """Return (N, T, D) as (N, heads, T, D / heads)."""
        return x.unflatten(2, (self.heads, -1)).transpose(1, 2)


class FeedForward(nn.Module):
    """Two linear layers, added to their input and then normalised."""

    def __init__(self, shape: TransformerShape) -> None:
        super().__init__()
        self.fc1 = nn.Linear(shape.width, shape.hidden_width)
        self.fc2 = nn.Linear(shape.hidden_width, shape.width)
        self.norm = nn.LayerNorm(shape.width)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(x + self.fc2(self.fc1(x).relu()))


class EncoderLayer(nn.Module):
    def __init__(self, shape: TransformerShape) -> None:
        super().__init__()
        self.self_attention = Attention(shape)
        self.feed_forward = FeedForward(shape)

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        return self.feed_forward(self.self_attention(tokens, positions, tokens, positions))


class DecoderLayer(nn.Module):
    def __init__(self, shape: TransformerShape) -> None:
        super().__init__()
        self.self_attention = Attention(shape)
        self.cross_attention = Attention(shape)
        self.feed_forward = FeedForward(shape)

    def forward(self, x: Tensor, queries: Tensor, tokens: Tensor, positions: Tensor) -> Tensor:
        x = self.self_attention(x, queries, x, queries)
        return self.feed_forward(self.cross_attention(x, queries, tokens, positions))


class Transformer(nn.Module):
    """The encoder, which mixes the tokens, and the decoder, whose learnt queries read them."""

    def __init__(self, in_channels: int, shape: TransformerShape) -> None:
        super().__init__()
        self.projection = nn.Linear(in_channels, shape.width)
        self.encoder = nn.ModuleList(EncoderLayer(shape) for _ in range(shape.encoder_layers))
        self.queries = nn.Parameter(torch.zeros(shape.queries, shape.width))
        self.decoder = nn.ModuleList(DecoderLayer(shape) for _ in range(shape.decoder_layers))
        self.norm = nn.LayerNorm(shape.width)

    def forward(self, feature_map: Tensor) -> Tensor:
        """Return (N, Q, D) for the maps (N, C, h, w) of images that have no padding."""
        # Under autocast the layers' products are in 16 bits, but their running sum stays in fp32.
        tokens = self.projection(feature_map.flatten(2).transpose(1, 2)).float()
        positions = sine_positions(feature_map, tokens.shape[2])
        for layer in self.encoder:
            tokens = layer(tokens, positions)
        x = tokens.new_zeros(tokens.shape[0], *self.queries.shape)
        for layer in self.decoder:
            x = layer(x, self.queries, tokens, positions)
        return self.norm(x)


def sine_positions(feature_map: Tensor, width: int) -> Tensor:
    """Return (T, width): sines and cosines of each cell's row, and then of its column."""
    device = feature_map.device
    frequencies = width // 4
    wavelengths = LONGEST_WAVELENGTH ** (torch.arange(frequencies, device=device) / frequencies)

    def waves(cells: int) -> Tensor:
        counts = torch.arange(1, cells + 1, device=device).float()
        angles = (2 * math.pi * counts / counts[-1])[:, None] / wavelengths
        return torch.stack([angles.sin(), angles.cos()], 2).flatten(1)

    rows, columns = feature_map.shape[2:]
    of_rows = waves(rows)[:, None].expand(-1, columns, -1)
    of_columns = waves(columns)[None].expand(rows, -1, -1)
    return torch.cat([of_rows, of_columns], 2).flatten(0, 1)
