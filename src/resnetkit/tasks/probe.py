"""Linear models on frozen features: standardising, whitening, PCA, ridge and logistic regression.

Shapes:
    features  (N, F)
    targets   (N, classes)
    kernel    (N, N): the inner products of N images' features
"""

import math
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from resnetkit.tasks.criteria import Criterion
from resnetkit.training.step import StaticObjective

# Standardising adds this fraction of the mean variance to each feature's own, so that a feature
# which is nearly always zero is not blown up.
ADDED_VARIANCE = 0.1
STATISTICS_SAMPLE = 5000  # the most images that a `Scaler` is fitted to
EPSILON = 1e-12
MAX_LEVERAGE = 0.9
CHUNK_ROWS = 2048  # whitened at a time, so that no full-precision copy of all features is made


@dataclass(frozen=True)
class LinearLayer:
    weight: Tensor  # (classes, F)
    bias: Tensor  # (classes,)

    def __call__(self, features: Tensor) -> Tensor:
        return features @ self.weight.T + self.bias

    def copy_to(self, module: nn.Linear) -> None:
        module.load_state_dict({"weight": self.weight, "bias": self.bias})


# Standardising and whitening


def signed_square_root(features: Tensor) -> Tensor:
    """Return each value's square root with its sign, so that a few large ones do not dominate."""
    return features.sign() * features.abs().sqrt()


def standardising_scale(variance: Tensor) -> Tensor:
    """Return the factor that brings each feature to a variance of about 1."""
    return (variance + ADDED_VARIANCE * variance.mean() + EPSILON).rsqrt()


@dataclass(frozen=True)
class Scaler:
    """Centres features, and scales them so that an image's have a length of about 1."""

    mean: Tensor
    scale: Tensor

    @classmethod
    def fit(cls, features: Tensor, standardise: bool, correction: int = 1) -> Self:
        """Fit to a sample of `features`. To `standardise` also evens out their variances.

        `correction` is Bessel's, as in `torch.var`.
        """
        sample = features[:: math.ceil(len(features) / STATISTICS_SAMPLE)]
        variance, mean = torch.var_mean(sample.float(), 0, correction=correction)
        scale = standardising_scale(variance) if standardise else torch.tensor(1.0)
        squared_length = (variance * scale**2).sum()
        return cls(mean, scale * (squared_length + EPSILON).rsqrt())

    def __call__(self, features: Tensor) -> Tensor:
        return (features - self.mean) * self.scale

    def fold_into(self, layer: LinearLayer) -> LinearLayer:
        """Return the layer that gives on raw features what `layer` gives on scaled ones."""
        weight = layer.weight * self.scale
        return LinearLayer(weight, layer.bias - weight @ self.mean)


class Whitening:
    """Standardises and decorrelates features.

    A few directions hold most of the features' variance: lighting, background, pose. A plain
    weight penalty favours those over the faint ones that tell similar classes apart. Whitening
    evens them out. It uses no labels, so out-of-fold predictions stay honest, and it is linear, so
    it folds into the layer that is fitted after it.
    """

    def __init__(self, features: Tensor, shrinkage: float) -> None:
        """Fit to `features`.

        `shrinkage` is added to the diagonal of X^T X, where the rows of X have a length of about
        1. So it counts for that many images, and the fewer there are, the less is whitened.
        """
        self.scaler = Scaler.fit(features, standardise=True, correction=0)
        scatter = torch.eye(features.shape[1]) * shrinkage
        for chunk in features.split(CHUNK_ROWS):
            scaled = self.scaler(chunk)
            scatter.addmm_(scaled.T, scaled)
        self.cholesky = torch.linalg.cholesky(scatter)

    def __call__(self, features: Tensor) -> Tensor:
        """Return the whitened features, in the precision of `features`."""
        whitened = torch.empty(features.shape, dtype=features.dtype)
        for start in range(0, len(features), CHUNK_ROWS):
            rows = slice(start, start + CHUNK_ROWS)
            scaled = self.scaler(features[rows])
            whitened[rows] = torch.linalg.solve_triangular(self.cholesky, scaled.T, upper=False).T
        return whitened

    @staticmethod
    def as_if_new(whitened: Tensor) -> Tensor:
        """Return whitened training features as they would be, had they had no part in the fit.

        An image shrinks its own direction by its leverage (Sherman-Morrison). Among few images
        that is about a quarter, so out-of-fold logits would be smaller than those of new images,
        and a temperature fitted to them too low.
        """
        leverages = whitened.float().square().sum(1, keepdim=True)
        return whitened / (1 - leverages.clamp(max=MAX_LEVERAGE))

    def fold_into(self, layer: LinearLayer) -> LinearLayer:
        """Return the layer that gives on raw features what `layer` gives on whitened ones."""
        weight = torch.linalg.solve_triangular(self.cholesky, layer.weight, upper=False, left=False)
        return self.scaler.fold_into(LinearLayer(weight, layer.bias))


# PCA


@dataclass(frozen=True)
class PrincipalComponents:
    mean: Tensor  # (F,)
    axes: Tensor  # (count, F): unit vectors, the one with the most variance first
    variances: Tensor  # (count,): along each axis
    remaining_variance: Tensor  # the sum over all other directions

    def projection(self, negligible_fraction: float, variance_floor: float = 0) -> Tensor:
        """Return the axes as columns (F, count), with zeros for those that have no variance.

        Few images, or copies of one, leave such axes, and they point anywhere. An axis needs over
        `negligible_fraction` of the first one's variance, or of `variance_floor` if that is more.
        """
        least_variance = negligible_fraction * self.variances[0].clamp(min=variance_floor)
        return self.axes.T * (self.variances > least_variance)


def principal_components(features: Tensor, count: int) -> PrincipalComponents:
    """Return the first `count` components, in the precision of `features`.

    There are no more than N, nor than F. An axis whose variance is about zero is arbitrary.
    """
    images, width = features.shape
    mean = features.mean(0)
    centred = (features - mean) / images**0.5
    # X X^T and X^T X have the same eigenvalues, so the smaller of the two is decomposed.
    is_wide = images < width
    variances, vectors = torch.linalg.eigh(centred @ centred.T if is_wide else centred.T @ centred)
    variances = variances.flip(0).clamp(min=0)
    axes = vectors.flip(1)[:, :count].T
    if is_wide:
        axes = F.normalize(axes @ centred, dim=1)
    return PrincipalComponents(mean, axes, variances[:count], variances[count:].sum())


# Ridge regression. It has no intercept: a constant feature, or 1 added to a kernel, stands for one.


class Ridge:
    """Ridge regression in the space of features, which suits more images than features."""

    def __init__(self, features: Tensor, targets: Tensor, penalty: float) -> None:
        self.penalty = penalty
        gram = (features.T @ features).double() + penalty * torch.eye(features.shape[1])
        self.inverse_gram = torch.cholesky_inverse(torch.linalg.cholesky(gram)).float()
        self.weights = self.inverse_gram @ (features.T @ targets)  # (F, classes)

    def __call__(self, features: Tensor) -> Tensor:
        return features @ self.weights

    def leverages(self, features: Tensor) -> Tensor:
        """Return each fitted image's leverage (N, 1).

        Its residual, divided by 1 - leverage, is that of a regression on all the other images.
        """
        return ((features @ self.inverse_gram) * features).sum(1, keepdim=True)

    def covariance(self, features: Tensor) -> Tensor:
        """Return the covariance (N, N) of the predictions, read as those of a Gaussian process."""
        return self.penalty * features @ self.inverse_gram @ features.T


def standardised_kernel(features: Tensor) -> Tensor:
    """Return the kernel of the standardised features, scaled so that its diagonal averages 1."""
    variance, mean = torch.var_mean(features, 0)
    scaled = (features - mean) * standardising_scale(variance)
    kernel = scaled @ scaled.T
    return kernel / (kernel.diagonal().mean() + EPSILON)


def kernel_ridge_weights(kernel: Tensor, targets: Tensor, penalty: float) -> Tensor:
    """Return weights (N, classes). New images' kernel with these N, times them, predicts."""
    return torch.linalg.solve(kernel + penalty * torch.eye(len(kernel)), targets)


def leave_one_out_errors(kernel: Tensor, targets: Tensor, penalty: float) -> Tensor:
    """Return each image's squared error under a kernel ridge regression on all the others."""
    inverse = torch.linalg.inv(kernel + penalty * torch.eye(len(kernel)))
    residuals = inverse @ targets / inverse.diagonal()[:, None]
    return residuals.square().sum(1)


# Logistic regression


class LogisticRegressions(StaticObjective):
    """An objective for the training loop that fits and cross-validates a logistic regression.

    It holds `folds` + 1 regressions, which share one matrix product. Number k never sees the
    images of fold k, and the last one sees all images.
    """

    mean: Tensor
    scale: Tensor

    def __init__(
        self,
        scaler: Scaler,
        criterion: Criterion,
        classes: int,
        folds: int,
        penalty: float,
        batch_size: int,
    ) -> None:
        super().__init__()
        self.register_buffer("scale", scaler.scale)
        self.register_buffer("mean", scaler.mean)
        self.weight = nn.Parameter(torch.zeros(folds + 1, classes, len(scaler.mean)))
        self.bias = nn.Parameter(torch.zeros((folds + 1) * classes))
        self.criterion = criterion
        self.penalty = penalty
        self.batch_size = batch_size

    @property
    def scaler(self) -> Scaler:
        """The scaler, from the buffers, which follow the module's device and its checkpoint."""
        return Scaler(self.mean, self.scale)

    def logits(self, features: Tensor) -> Tensor:
        """Return every regression's logits (N, regressions, classes)."""
        with torch.autocast(features.device.type, enabled=False):
            flat = torch.addmm(self.bias, self.scaler(features), self.weight.flatten(0, 1).T)
        return flat.unflatten(1, self.weight.shape[:2])

    def out_of_fold_logits(self, features: Tensor, folds: Tensor) -> Tensor:
        """Return each image's logits (N, classes) by the regression that never saw its fold."""
        return self.logits(features)[torch.arange(len(features)), folds]

    def layer(self) -> LinearLayer:
        """Return the regression that saw all images, as a layer on unscaled features."""
        classes = self.weight.shape[1]
        return self.scaler.fold_into(LinearLayer(self.weight[-1], self.bias[-classes:]))

    def forward(
        self,
        features: Tensor,
        labels: Tensor,
        weights: Tensor,
        folds: Tensor,
        soft_targets: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return these images' part of the batch's mean loss, and of the last one's error.

        `soft_targets` replace the labels in the loss, but not in the error.
        """
        images, regressions = len(features), len(self.weight)
        logits = self.logits(features).flatten(0, 1)
        labels = targets = labels.repeat_interleave(regressions, 0)
        if soft_targets is not None:
            targets = soft_targets.repeat_interleave(regressions, 0)
        losses = self.criterion.loss(logits, targets, 0).view(images, regressions)
        wrong = self.criterion.wrong(logits, labels).view(images, regressions)
        is_seen = folds[:, None] != torch.arange(regressions, device=folds.device)
        data_loss = (losses * (weights[:, None] * is_seen)).sum()
        decay = images * self.penalty / 2 * self.weight.square().sum()
        mean_loss = (data_loss + decay) / (regressions * self.batch_size)
        return mean_loss, wrong[:, -1].sum() / self.batch_size
