"""How far an image's features are from those of the training images."""

from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MOST_COMPONENTS = 128
ADDED_VARIANCE = 0.5  # of the mean variance, in every direction


class FeatureSummary(nn.Module):
    """A Gaussian over features of unit length: its mean, and its principal components.

    All other directions share one variance, as in probabilistic PCA. So the size does not grow with the number of
    images or classes, and no image's own features are kept.
    """

    mean: Tensor  # (features,)
    components: Tensor  # (count, features). The more that the images vary along one, the nearer its length is to 1.

    def __init__(self, mean: Tensor, components: Tensor) -> None:
        super().__init__()
        self.register_buffer("mean", mean)
        self.register_buffer("components", components)

    @classmethod
    def fitted(cls, features: Tensor) -> Self:
        """From the training images' features (N, features), on the CPU."""
        unit = F.normalize(features.double(), dim=1)
        (images, width), mean = unit.shape, unit.mean(0)
        centred = (unit - mean) / images**0.5
        count = min(MOST_COMPONENTS, images // 2, width - 1)
        # Of the two products, the smaller is decomposed. They have the same eigenvalues.
        variances, vectors = torch.linalg.eigh(
            centred @ centred.T if images < width else centred.T @ centred
        )
        variances, vectors = variances.flip(0).clamp(min=0), vectors.flip(1)[:, :count].T
        directions = F.normalize(vectors @ centred, dim=1) if images < width else vectors
        shared = (
            variances[count:].sum() / (width - count)
            + ADDED_VARIANCE * variances.sum() / width
            + 1e-12
        )
        lengths = (variances[:count] / (variances[:count] + shared)).sqrt()
        return cls(mean.float(), (directions * lengths[:, None]).float())

    def forward(self, features: Tensor) -> Tensor:
        """(N,): the Mahalanobis distance, times the square root of the shared variance."""
        offsets = F.normalize(features, dim=1) - self.mean
        return (
            (offsets.square().sum(1) - (offsets @ self.components.T).square().sum(1))
            .clamp(min=0)
            .sqrt()
        )
