"""The second half of the card's preprocessing: from a batch of pixels to the network's input."""

import torch
from torch import Tensor, nn

from resnetkit.config.card import Preprocessing


class Normalize(nn.Module):
    """Takes uint8 (N, H, W, 3) to the input (N, 3, H, W), which stays channels-last in memory.

    `mean_image` (size, size, 3) is subtracted too, if the model has one.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, preprocessing: Preprocessing, mean_image: Tensor | None = None) -> None:
        super().__init__()
        mean = torch.tensor(preprocessing.mean)
        if mean_image is not None:
            mean = mean + mean_image
        # Both are repeated along a row: broadcasting three values defeats vector instructions.
        row = torch.zeros(preprocessing.size, 3)
        self.register_buffer("mean", mean + row)
        self.register_buffer("std", torch.tensor(preprocessing.std) + row)

    def forward(self, pixels: Tensor) -> Tensor:
        mean, std = self.mean, self.std
        if pixels.shape[2] != len(std):  # not the card's width, as in dense testing
            mean, std = mean[0], std[0]
        return (pixels / 255).sub_(mean).div_(std).permute(0, 3, 1, 2)

    def undo(self, inputs: Tensor) -> Tensor:
        """Return inputs as (N, H, W, 3) on the scale from 0 to 255, unrounded."""
        return (inputs.permute(0, 2, 3, 1) * self.std + self.mean) * 255
