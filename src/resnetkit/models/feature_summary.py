"""How far an image's features are from those of the training images."""

import torch.nn.functional as F
from torch import Tensor, nn


class FeatureSummary(nn.Module):
    """A Gaussian over features of unit length, stored as its mean and principal components.

    All other directions share one variance, as in probabilistic PCA. So its size does not grow with
    the number of images or classes, and no image's own features are kept.
    """

    mean: Tensor  # (features,)
    # (count, features). The more that the images vary along one, the nearer its length is to 1.
    components: Tensor

    def __init__(self, mean: Tensor, components: Tensor) -> None:
        super().__init__()
        self.register_buffer("mean", mean)
        self.register_buffer("components", components)

    def forward(self, features: Tensor) -> Tensor:
        """Return (N,): each image's Mahalanobis distance, times the root of the shared variance."""
        offsets = F.normalize(features, dim=1) - self.mean
        squared_length = offsets.square().sum(1)
        explained = (offsets @ self.components.T).square().sum(1)
        return (squared_length - explained).clamp(min=0).sqrt()
