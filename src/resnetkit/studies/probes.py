"""Measurements inside a network, layer by layer."""

import copy
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from resnetkit.data.dataset import Split
from resnetkit.data.transforms.normalize import Normalize
from resnetkit.models.layers import ConvNorm
from resnetkit.models.network import Network
from resnetkit.runtime import Runtime
from resnetkit.tasks.classification.losses import CRITERIA
from resnetkit.tasks.classification.predictor import centres
from resnetkit.weights.file import Model
from resnetkit.workflows.models import classifier_of

SMALL_IMAGES, PHOTOS = (
    (512, 128),
    (128, 32),
)  # how many are measured, and how many of those make a batch


def _batches(model: Model, split: Split, runtime: Runtime) -> Iterator[tuple[Tensor, Tensor]]:
    """Inputs and labels of one fixed sample of `split`, without augmentation."""
    count, size = SMALL_IMAGES if model.card.spec.small_images else PHOTOS
    sample = np.random.default_rng(0).permutation(len(split))[:count]
    normalize = Normalize(model.card.preprocessing, model.mean_image)
    parts = [part.tolist() for part in np.array_split(sample, -(-len(sample) // size))]
    for batch in classifier_of(model, runtime).load(split, parts):
        if batch.indices:
            yield (
                runtime.send(normalize(torch.from_numpy(centres(batch.prepared)))),
                runtime.send(split.labels[batch.indices]),
            )


def _on_device(network: Network, runtime: Runtime) -> tuple[Network, list[ConvNorm]]:
    """A copy, with the layers of its longest path in order."""
    network = runtime.place(copy.deepcopy(network))
    named = network.named_modules()
    return network, [
        layer for name, layer in named if isinstance(layer, ConvNorm) and "shortcut" not in name
    ]


@torch.no_grad()
def responses(model: Model, split: Split, runtime: Runtime) -> list[float]:
    """The standard deviation of each 3x3 layer's output, after BatchNorm and before ReLU or the sum (Figure 7).

    It runs over images, channels and places together.
    """
    network, layers = _on_device(model.network, runtime)
    moments: dict[nn.Module, list[tuple[float, float, int]]] = {}

    def record(layer: nn.Module, inputs: object, output: Tensor) -> None:
        variance, mean = torch.var_mean(output, correction=0)
        moments[layer].append((float(mean), float(variance + mean**2), len(output)))

    for layer in layers:
        if layer.conv.kernel_size == (3, 3):
            moments[layer] = []
            layer.register_forward_hook(record)
    for inputs, _ in _batches(model, split, runtime):
        network.eval()(inputs)
    pooled = (np.average(rows[:, :2], 0, rows[:, 2]) for rows in map(np.array, moments.values()))
    return [float(np.sqrt(max(0, square - mean**2))) for mean, square in pooled]


def gradients(model: Model, split: Split, runtime: Runtime) -> list[float]:
    """The norm of the loss's gradient for each convolution's weights, as a training step sees it."""
    network, layers = _on_device(model.network, runtime)
    network.recompute()
    weights, norms = [layer.conv.weight for layer in layers], []
    for inputs, labels in _batches(model, split, runtime):
        loss = CRITERIA[model.card.task].loss(network.train()(inputs), labels, 0).mean()
        norms.append([float(gradient.norm()) for gradient in torch.autograd.grad(loss, weights)])
    return np.mean(norms, 0).tolist()
