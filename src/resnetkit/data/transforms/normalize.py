"""The second half of preprocessing: from a batch of pixels to the network's input."""

import torch
from torch import Tensor, nn

from resnetkit.config.card import Preprocessing


class Normalize(nn.Module):
    """uint8 (N, H, W, 3) to the network's input (N, 3, H, W), which stays channels-last in memory."""

    mean: Tensor
    std: Tensor

    def __init__(self, preprocessing: Preprocessing, mean_image: Tensor | None = None) -> None:
        super().__init__()
        mean = torch.tensor(preprocessing.mean) + (0 if mean_image is None else mean_image)
        # Spelled out along a row, because broadcasting over three values at a time defeats vector instructions.
        row = (preprocessing.size, 3)
        self.register_buffer("mean", mean + torch.zeros(row))
        self.register_buffer("std", torch.tensor(preprocessing.std) + torch.zeros(row))

    def forward(self, pixels: Tensor) -> Tensor:
        mean, std = (
            (self.mean, self.std)
            if pixels.shape[2] == len(self.std)
            else (self.mean[0], self.std[0])
        )
        return (pixels / 255).sub_(mean).div_(std).permute(0, 3, 1, 2)

    def undo(self, inputs: Tensor) -> Tensor:
        """Back to (N, H, W, 3) on the scale 0 to 255, unrounded."""
        return (inputs.permute(0, 2, 3, 1) * self.std + self.mean) * 255
