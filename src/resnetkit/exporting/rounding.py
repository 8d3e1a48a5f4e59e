"""Rounding a convolution's weights so that its outputs change little.

Rounding each to its nearest step can change the features of CLIP's ResNet-50 by half their length.
So each input channel's rounding error is passed on to the channels that vary with it (GPTQ, arXiv
2210.17323), and the bias takes up the mean error (arXiv 1906.04721).

Shapes: O output channels, C input channels, a kernel of H x W, N images, and P sampled positions.
"""

import numpy as np

LEVELS = 64  # on each side of zero, as ONNX Runtime's quantiser has them in 7 bits
PACKED_LEVELS = 127  # the same for weights that are only stored in 8 bits
MAX_POSITIONS = 128  # of each image, at which the statistics are taken
# This fraction of the mean variance is added to each channel's, since a few images give only a
# rough covariance.
DAMPING = 0.05


class ChannelStatistics:
    """The running mean and covariance of the channels of a convolution's input."""

    def __init__(self, channels: int) -> None:
        self.channels = channels
        self.count = 0
        # Values are summed relative to a point near their mean, so a large mean costs no precision.
        self.origin = np.zeros(channels, np.float32)
        self.sums = np.zeros(channels)
        self.products = np.zeros((channels, channels), np.float32)

    def add(self, maps: np.ndarray, generator: np.random.Generator) -> None:
        """Take in a random sample of the positions in a batch of maps (N, C, height, width)."""
        cells = maps.reshape(len(maps), self.channels, -1)
        positions = generator.permutation(cells.shape[2])[:MAX_POSITIONS]
        values = np.concatenate(cells.take(positions, axis=2), axis=1)  # (C, P)
        if not self.count:
            self.origin = values.mean(1)
        offsets = values - self.origin[:, None]
        self.count += offsets.shape[1]
        self.sums += offsets.sum(1)
        self.products += offsets @ offsets.T

    @property
    def mean(self) -> np.ndarray:
        return self.origin + self.sums / self.count

    @property
    def covariance(self) -> np.ndarray:
        return (self.products - np.outer(self.sums, self.sums) / self.count) / self.count


def round_weights(
    weight: np.ndarray, bias: np.ndarray, inputs: ChannelStatistics, levels: int = LEVELS
) -> tuple[np.ndarray, np.ndarray]:
    """Return a weight (O, C, H, W) that so many `levels` hold exactly, and the bias for it."""
    outputs, channels, *kernel = weight.shape
    covariance = inputs.covariance
    # The channels that vary most are rounded first, so those that matter least get the errors.
    order = np.argsort(-covariance.diagonal())
    compensation = _compensation(covariance[np.ix_(order, order)])

    # The quantiser takes each output's step from its largest weight, so that one must not move.
    steps = np.abs(weight).max((1, 2, 3), keepdims=True) / levels + np.finfo(np.float32).tiny
    exact = (weight / steps).swapaxes(0, 1).reshape(channels, -1)[order]  # (C, O * H * W) in steps
    sets_step = np.abs(exact) > levels - 0.001
    errors = np.empty_like(exact)
    for channel in range(channels):
        compensated = exact[channel] + compensation[channel, :channel] @ errors[:channel]
        target = np.where(sets_step[channel], exact[channel], compensated)
        errors[channel] = exact[channel] - target.round().clip(-levels, levels)

    errors = errors[np.argsort(order)].reshape(channels, outputs, *kernel).swapaxes(0, 1)
    weight_error = errors * steps  # (O, C, H, W)
    mean_output_error = weight_error.sum((2, 3)) @ inputs.mean
    return weight - weight_error, (bias + mean_output_error).astype(np.float32)


def _compensation(covariance: np.ndarray) -> np.ndarray:
    """Return (C, C), whose row k says how much of each earlier channel's error channel k takes."""
    damping = DAMPING * covariance.diagonal().mean() + 1e-9
    damped = covariance + np.eye(len(covariance)) * damping
    # Reversing both axes, before and after, makes Cholesky's factor upper triangular.
    factor = np.linalg.cholesky(damped[::-1, ::-1])[::-1, ::-1]
    return (factor / factor.diagonal()).T.astype(np.float32)
