"""Networks from other libraries with random weights, and ways to compare ours with them."""

import itertools

import numpy as np
import pytest
import torch
from helpers import picture
from torch import nn

import resnetkit

IMAGES = torch.randn(
    2, 3, 45, 38, generator=torch.Generator().manual_seed(0)
)  # odd sides test how strides round
PHOTOS = [picture(0, 1, (70, 50)), picture(1, 2, (41, 90))]
_numbers = itertools.count()


@torch.no_grad()
def randomised(network, seed=0):
    """With every BatchNorm's scale, offset and statistics random, and small enough to keep logits near 1."""
    generator = torch.Generator().manual_seed(seed)
    for module in network.modules():
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
            module.weight.uniform_(0.4, 1, generator=generator)
            module.running_var.uniform_(0.7, 1.3, generator=generator)
            module.running_mean.normal_(std=0.1, generator=generator)
        elif isinstance(module, nn.Conv2d | nn.Linear):
            bound = (4 / module.weight[0].numel()) ** 0.5
            module.weight.uniform_(-bound, bound, generator=generator)
        if getattr(module, "bias", None) is not None:
            module.bias.normal_(std=0.1, generator=generator)
    return network.eval().requires_grad_(False)


def under(prefix, tensors):
    return {f"{prefix}.{key}": tensor for key, tensor in tensors.items()}


def linear(name, outputs, inputs):
    return under(name, nn.Linear(inputs, outputs).state_dict())


def convert(content, **options):
    """Saves `content` as a checkpoint and converts it. Returns the model file's name, and the notes as one text."""
    name = f"checkpoint-{next(_numbers)}"
    torch.save(content, f"{name}.pth")
    result = resnetkit.convert(f"{name}.pth", out=f"{name}.safetensors", **options)
    return result.out, " ".join(result.notes)


def assert_same_logits(model, reference, images=IMAGES, atol=1e-4):
    expected = reference(images)
    assert (expected[0] - expected[1]).abs().max() > 10 * atol, "the reference ignores its input"
    torch.testing.assert_close(
        resnetkit.load(model, precision="fp32").module(images), expected, atol=atol, rtol=0
    )


def assert_same_scores(model, reference, size, **options):
    """Through `predict`, which runs the network on a back end."""
    photos = [photo.resize((size, size)) for photo in PHOTOS]
    pixels = torch.from_numpy(np.stack(photos)).permute(0, 3, 1, 2) / 255
    expected = reference((pixels - 0.5) / 0.25).log_softmax(1)
    for answer, row in zip(
        resnetkit.load(model, precision="fp32", **options).predict(photos), expected, strict=True
    ):
        found = {int(one.label): np.log(one.score) for one in answer.top}
        assert [found[index] for index in range(5)] == pytest.approx(row.tolist(), abs=1e-4)


def assert_scores(model, expected):
    """`expected` has a row for each of `PHOTOS`, with a score for each class."""
    loaded = resnetkit.load(model, precision="fp32")
    for answer, row in zip(loaded.predict(PHOTOS), expected, strict=True):
        scores = {score.label: score.score for score in answer.top}
        assert [scores[label] for label in loaded.classes] == pytest.approx(row.tolist(), abs=1e-4)
