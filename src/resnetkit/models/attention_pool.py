"""CLIP's attention pooling (arXiv 2103.00020), with timm's names for its tensors.

The tokens are the cells of the maps, preceded by their mean, and only the mean asks a query. With
one query, the key layer can be applied to the query and the value layer to the weighted sum of the
tokens, so neither has to run on every cell.

Shapes: N images, C channels, h x w cells, T = 1 + h * w tokens, and H heads of D channels each.
"""

import torch
from torch import Tensor, nn

HEAD_WIDTH = 64  # D
GRID = 7  # the side of the maps that the position embeddings were learnt on


class AttentionPool(nn.Module):
    """Pools maps (N, C, h, w) to features (N, C)."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.pos_embed = nn.Parameter(torch.empty(1 + GRID**2, channels))
        self.q = nn.Linear(channels, channels)
        self.k = nn.Linear(channels, channels)
        self.v = nn.Linear(channels, channels)
        for weight in (self.pos_embed, self.q.weight, self.k.weight, self.v.weight):
            nn.init.normal_(weight, std=channels**-0.5)
        # The keys' bias adds the same to every token's logit, so it is never used.
        self.k.bias.requires_grad_(False)

    def forward(self, maps: Tensor) -> Tensor:
        tokens = self._tokens(maps)
        value_weights = _split_heads(self.v.weight, 0)  # (H, D, C)
        attended = self._attention(tokens) @ tokens  # (N, H, C)
        values = value_weights @ attended.permute(1, 2, 0)  # (H, D, N)
        return values.flatten(0, 1).T + self.v.bias

    def evidence(self, maps: Tensor, weight: Tensor) -> Tensor:
        """Return (h, w): what each cell of one image's maps adds to `weight @ features`.

        It is multiplied by the number of cells, to be on the scale of average pooling's.
        """
        attention = self._attention(self._tokens(maps[None]))[0]  # (H, T)
        cells = maps.flatten(1)  # (C, h * w)
        # A cell is attended to directly, and as a part of the mean token.
        cell_attention = attention[:, :1] + attention[:, 1:] * cells.shape[1]
        # `weight` taken back through each head's value layer: (H, C).
        head_weights = (_split_heads(weight, 0)[:, None] @ _split_heads(self.v.weight, 0))[:, 0]
        return (cell_attention * (head_weights @ cells)).sum(0).view(maps.shape[1:])

    def _tokens(self, maps: Tensor) -> Tensor:
        """Return the tokens with their position embeddings added: (N, T, C)."""
        cells = maps.flatten(2).mT
        tokens = torch.cat([cells.mean(1, keepdim=True), cells], 1)
        return tokens + self._positions(*maps.shape[2:])

    def _attention(self, tokens: Tensor) -> Tensor:
        """Return each head's weights over the tokens: (N, H, T)."""
        queries = _split_heads(self.q(tokens[:, 0]), 1).transpose(0, 1)  # (H, N, D)
        keyed_queries = queries @ _split_heads(self.k.weight, 0)  # (H, N, C)
        logits = keyed_queries.transpose(0, 1) @ tokens.mT * HEAD_WIDTH**-0.5
        return logits.softmax(-1)

    def _positions(self, height: int, width: int) -> Tensor:
        """Return the position embeddings, resized to maps of this size: (T, C)."""
        if (height, width) == (GRID, GRID):
            return self.pos_embed
        resize_rows = _resize_matrix(height, self.pos_embed.device)
        resize_columns = _resize_matrix(width, self.pos_embed.device)
        grid = self.pos_embed[1:].T.unflatten(1, (GRID, GRID))
        resized = resize_rows @ grid @ resize_columns.T  # (C, h, w)
        return torch.cat([self.pos_embed[:1], resized.flatten(1).T])


def _resize_matrix(side: int, device: torch.device) -> Tensor:
    """Return the matrix (side, GRID) of timm's anti-aliased bicubic resizing along one axis.

    PyTorch's own resizing does not survive an export.
    """
    new_centres = (torch.arange(side, device=device) + 0.5) / side
    old_centres = (torch.arange(GRID, device=device) + 0.5) / GRID
    # x is the distance in cells of the coarser grid, and the weights are Keys' cubic with a = -0.5.
    x = ((new_centres[:, None] - old_centres).abs() * min(side, GRID)).clamp(max=2)
    weights = torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2)
    return weights / weights.sum(1, keepdim=True)


def _split_heads(tensor: Tensor, axis: int) -> Tensor:
    """Split an axis of C channels into (H, D)."""
    return tensor.unflatten(axis, (-1, HEAD_WIDTH))
