"""What a network for pixels is trained to lower."""

import torch
from torch import Tensor

from resnetkit.data.regions import IGNORED
from resnetkit.models.segmenter import Segmenter
from resnetkit.training.step import StaticObjective


class PixelLoss(StaticObjective):
    """Cross-entropy plus the soft Dice loss, over the pixels that are not ignored.

    Dice is averaged over the classes that the micro-batch has, so a crack counts as much as the
    wall around it.
    """

    def __init__(self, network: Segmenter, dice_weight: float) -> None:
        super().__init__()
        self.network = network
        self.dice_weight = dice_weight

    def forward(
        self, images: Tensor, class_maps: Tensor, fraction: Tensor, first_maps: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        logits = self.network(images, first_maps)
        with torch.autocast(logits.device.type, enabled=False):
            # (classes, pixels): with few classes, a softmax across planes is much the faster.
            log_scores = logits.transpose(0, 1).flatten(1).contiguous().float().log_softmax(0)
            is_counted = class_maps.flatten() != IGNORED
            labels = (class_maps.flatten() * is_counted).long()
            counted = is_counted.float()
            pixel_count = counted.sum().clamp(min=1)
            true_log_scores = log_scores.gather(0, labels[None])[0]
            cross_entropy = -(true_log_scores @ counted) / pixel_count

            zeros = counted.new_zeros(len(log_scores))
            labelled = zeros.scatter_add(0, labels, counted)
            right = zeros.scatter_add(0, labels, true_log_scores.exp() * counted)
            predicted = log_scores.exp() @ counted
            is_present = labelled > 0
            dice_losses = (1 - 2 * right / (labelled + predicted).clamp(min=1)) * is_present
            dice_loss = dice_losses.sum() / is_present.sum().clamp(min=1)

            is_wrong = true_log_scores.detach() < log_scores.detach().amax(0)
            error = (is_wrong * counted).sum() / pixel_count
            return (cross_entropy + self.dice_weight * dice_loss) * fraction, error * fraction
