"""CLIP's attention pooling (arXiv 2103.00020), with timm's names for its tensors.

The mean of the maps asks one query of every cell, and of itself. With a single query, the keys' layer can be applied to
the query and the values' layer to the weighted sum, so neither runs on each cell.
"""

import torch
from torch import Tensor, nn

HEAD_WIDTH, GRID = 64, 7  # the positions were learnt on maps of this side


class AttentionPool(nn.Module):
    """Maps (N, channels, h, w) to features (N, channels)."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.pos_embed = nn.Parameter(torch.empty(1 + GRID**2, channels))
        self.q, self.k, self.v = (nn.Linear(channels, channels) for _ in range(3))
        for weight in (self.pos_embed, self.q.weight, self.k.weight, self.v.weight):
            nn.init.normal_(weight, std=channels**-0.5)
        self.k.bias.requires_grad_(
            False
        )  # it adds the same to every cell's logit, so it is never used

    def forward(self, maps: Tensor) -> Tensor:
        tokens = self._tokens(maps)
        values = _by_head(self.v.weight, 0) @ (self._attention(tokens) @ tokens).permute(1, 2, 0)
        return values.flatten(0, 1).T + self.v.bias

    def evidence(self, maps: Tensor, weight: Tensor) -> Tensor:
        """(h, w), for one image's maps: what each cell adds to `weight @ features`, times the number of cells."""
        attention, cells = self._attention(self._tokens(maps[None]))[0], maps.flatten(1)
        shares = attention[:, :1] + attention[:, 1:] * cells.shape[1]
        readers = (_by_head(weight, 0)[:, None] @ _by_head(self.v.weight, 0))[:, 0]
        return (shares * (readers @ cells)).sum(0).view(maps.shape[1:])

    def _tokens(self, maps: Tensor) -> Tensor:
        """(N, 1 + cells, channels)"""
        cells = maps.flatten(2).mT
        return torch.cat([cells.mean(1, keepdim=True), cells], 1) + self._positions(*maps.shape[2:])

    def _attention(self, tokens: Tensor) -> Tensor:
        """(N, heads, tokens)"""
        queries = _by_head(self.q(tokens[:, 0]), 1).transpose(0, 1) @ _by_head(self.k.weight, 0)
        return (queries.transpose(0, 1) @ tokens.mT * HEAD_WIDTH**-0.5).softmax(-1)

    def _positions(self, height: int, width: int) -> Tensor:
        if (height, width) == (GRID, GRID):
            return self.pos_embed
        down, across = (_resizing(side, self.pos_embed.device) for side in (height, width))
        grid = down @ self.pos_embed[1:].T.unflatten(1, (GRID, GRID)) @ across.T
        return torch.cat([self.pos_embed[:1], grid.flatten(1).T])


def _resizing(side: int, device: torch.device) -> Tensor:
    """(side, GRID): timm's anti-aliased bicubic resizing along one axis. PyTorch's own does not survive an export."""
    centres, cells = ((torch.arange(count, device=device) + 0.5) / count for count in (side, GRID))
    x = ((centres[:, None] - cells).abs() * min(side, GRID)).clamp(max=2)
    weights = torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2)
    return weights / weights.sum(1, keepdim=True)


def _by_head(tensor: Tensor, axis: int) -> Tensor:
    return tensor.unflatten(axis, (-1, HEAD_WIDTH))
