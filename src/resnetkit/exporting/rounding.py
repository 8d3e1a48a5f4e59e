"""Rounding a convolution's weights so that its outputs change little.

Rounding each to its nearest step can change the features of CLIP's ResNet-50 by half of their length. So each input
channel's rounding error is passed on to the channels that vary with it (GPTQ, arXiv 2210.17323), and the bias takes up
the mean error (arXiv 1906.04721).
"""

import numpy as np

LEVELS = 64  # on each side of zero, as ONNX Runtime's quantiser has them in 7 bits
MOST_PLACES = 256  # of an image, that the statistics are taken at
DAMPING = 0.05  # of the mean variance, added to each channel's, since a few images give a rough covariance


class ChannelStatistics:
    """The mean and the covariance of the channels of a convolution's input."""

    def __init__(self, channels: int) -> None:
        self.count, self.sums, self.products = (
            0,
            np.zeros(channels),
            np.zeros((channels, channels), np.float32),
        )
        self.origin = np.zeros(
            channels, np.float32
        )  # near the mean, so that a large mean costs no precision

    def add(self, maps: np.ndarray, generator: np.random.Generator) -> None:
        """`maps` is one image's (channels, height, width)."""
        places = maps.reshape(len(maps), -1)
        if not self.count:
            self.origin = places.mean(1)
        places = (
            places[:, generator.permutation(places.shape[1])[:MOST_PLACES]] - self.origin[:, None]
        )
        self.count += places.shape[1]
        self.sums += places.sum(1)
        self.products += places @ places.T

    @property
    def mean(self) -> np.ndarray:
        return self.origin + self.sums / self.count

    @property
    def covariance(self) -> np.ndarray:
        return (self.products - np.outer(self.sums, self.sums) / self.count) / self.count


def rounded(
    weight: np.ndarray, bias: np.ndarray, inputs: ChannelStatistics
) -> tuple[np.ndarray, np.ndarray]:
    """A weight (outputs, channels, height, width) that the quantiser will store exactly, and the bias to go with it."""
    outputs, channels, *kernel = weight.shape
    covariance = inputs.covariance
    order = np.argsort(
        -covariance.diagonal()
    )  # the channels that matter least are left with the others' errors
    covariance = covariance[np.ix_(order, order)]
    covariance += np.eye(channels) * (DAMPING * covariance.diagonal().mean() + 1e-9)
    # With an upper triangular factor, row k of `shares` says how much of each earlier error channel k takes up.
    factor = np.linalg.cholesky(covariance[::-1, ::-1])[::-1, ::-1]
    shares = (factor / factor.diagonal()).T.astype(np.float32)

    steps = np.abs(weight).max((1, 2, 3), keepdims=True) / LEVELS + np.finfo(np.float32).tiny
    wanted = (weight / steps).swapaxes(0, 1).reshape(channels, -1)[order]
    largest = (
        np.abs(wanted) > LEVELS - 0.001
    )  # these stay, since the quantiser takes its step from them
    errors = np.empty_like(wanted)
    for at, own in enumerate(wanted):
        level = (
            np.where(largest[at], own, own + shares[at, :at] @ errors[:at])
            .round()
            .clip(-LEVELS, LEVELS)
        )
        errors[at] = own - level
    error = errors[np.argsort(order)].reshape(channels, outputs, *kernel).swapaxes(0, 1) * steps
    return weight - error, (bias + error.sum((2, 3)) @ inputs.mean).astype(np.float32)
