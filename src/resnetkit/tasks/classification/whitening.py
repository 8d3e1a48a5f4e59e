"""Whitening the features that a head is fitted to.

A few directions hold most of the features' variance: lighting, background, pose. A plain weight penalty favours those
over the faint ones that tell similar classes apart. Whitening evens them out. It uses no labels, so out-of-fold
predictions stay honest, and it is linear, so it folds into the head.
"""

import torch
from torch import Tensor

# A standardised feature counts as having this share of the mean variance on top of its own, so that one which is
# nearly always zero is not blown up.
ADDED_VARIANCE = 0.1
MOST_LEVERAGE = 0.9
ROWS = 2048  # at a time, so that no full-precision copy of all the features is made


def standardising_scale(variance: Tensor) -> Tensor:
    return (variance + ADDED_VARIANCE * variance.mean() + 1e-12).rsqrt()


class Whitening:
    def __init__(self, features: Tensor, shrinkage: float) -> None:
        """`shrinkage` is added to the diagonal of X^T X, for standardised features X of about unit length.

        So it counts for as much as that many images, and the fewer there are, the less is whitened.
        """
        variance, self.mean = torch.var_mean(
            features[:: -(-len(features) // 5000)].float(), 0, correction=0
        )
        own = standardising_scale(variance)
        self.scale = own * ((variance * own**2).sum() + 1e-12).rsqrt()
        scatter = torch.eye(len(own)) * shrinkage
        for rows in map(self._standardised, features.split(ROWS)):
            scatter.addmm_(rows.T, rows)
        self.factor = torch.linalg.cholesky(scatter)

    def _standardised(self, features: Tensor) -> Tensor:
        return (features - self.mean) * self.scale

    def __call__(self, features: Tensor) -> Tensor:
        """In the type of `features`."""
        whitened = torch.empty(features.shape, dtype=features.dtype)
        for rows, result in zip(features.split(ROWS), whitened.split(ROWS), strict=True):
            result.copy_(
                torch.linalg.solve_triangular(
                    self.factor, self._standardised(rows).T, upper=False
                ).T
            )
        return whitened

    @staticmethod
    def as_if_new(whitened: Tensor) -> Tensor:
        """Return whitened training features as a head would see them had they had no part in the whitening.

        An image shrinks its own direction by its leverage (Sherman-Morrison). Among few images that is about a quarter,
        so out-of-fold logits would be smaller than those of new images, and a temperature from them too low.
        """
        leverages = whitened.float().square().sum(1, keepdim=True)
        return whitened / (1 - leverages.clamp(max=MOST_LEVERAGE))

    def folded_into(self, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        """The layer that gives on the original features what this one gives on whitened ones."""
        weight = (
            torch.linalg.solve_triangular(self.factor, weight, upper=False, left=False) * self.scale
        )
        return weight, bias - weight @ self.mean
