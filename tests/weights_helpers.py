"""Networks from other libraries with random weights, and ways to compare ours with them."""

import itertools
import os

import numpy as np
import pytest
import timm
import torch
from helpers import picture
from torch import nn

import resnetkit

# Odd sides test how strides round.
IMAGES = torch.randn(2, 3, 45, 38, generator=torch.Generator().manual_seed(0))
PHOTOS = [picture(0, 1, (70, 50)), picture(1, 2, (41, 90))]
# The options of `convert` that `assert_same_scores` expects, but for the size.
SQUASHED = {"resize": "squash", "mean": 0.5, "std": 0.25}
_numbers = itertools.count()


@torch.no_grad()
def randomised(network, seed=0):
    """Make every weight and statistic random, and small enough to keep the logits near 1."""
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
    """Return the tensors with `prefix` before their names."""
    return {f"{prefix}.{key}": tensor for key, tensor in tensors.items()}


def linear(name, outputs, inputs):
    """Return the tensors of a random linear layer called `name`."""
    return under(name, nn.Linear(inputs, outputs).state_dict())


def convert(content, **options):
    """Convert `content` as a checkpoint. Return the model file's name, and the notes as a text."""
    name = f"checkpoint-{next(_numbers)}"
    torch.save(content, f"{name}.pth")
    result = resnetkit.convert(f"{name}.pth", out=f"{name}.safetensors", **options)
    return result.out, " ".join(result.notes)


def assert_same_logits(model, reference, images=IMAGES, atol=1e-4):
    """Compare the model's network with the `reference` module."""
    expected = reference(images)
    assert (expected[0] - expected[1]).abs().max() > 10 * atol, "the reference ignores its input"
    logits = resnetkit.load(model, precision="fp32").module(images)
    torch.testing.assert_close(logits, expected, atol=atol, rtol=0)


def assert_same_scores(model, reference, size, **options):
    """Compare the scores of five classes through `predict`, which runs on a back end."""
    photos = [photo.resize((size, size)) for photo in PHOTOS]
    pixels = torch.from_numpy(np.stack(photos)).permute(0, 3, 1, 2) / 255
    expected = reference((pixels - SQUASHED["mean"]) / SQUASHED["std"]).log_softmax(1)
    answers = resnetkit.load(model, precision="fp32", **options).predict(photos)
    for answer, row in zip(answers, expected, strict=True):
        log_scores = {int(score.label): np.log(score.score) for score in answer.top}
        assert [log_scores[index] for index in range(5)] == pytest.approx(row.tolist(), abs=1e-4)


def assert_scores(model, expected):
    """Compare the model's scores for `PHOTOS` with `expected`, which is (photos, classes)."""
    loaded = resnetkit.load(model, precision="fp32")
    for answer, row in zip(loaded.predict(PHOTOS), expected, strict=True):
        scores = {score.label: score.score for score in answer.top}
        assert [scores[label] for label in loaded.classes] == pytest.approx(row.tolist(), abs=1e-4)


def timm_logits(folder, photos):
    """Return what timm makes of `photos`, with the network and the preprocessing in `folder`."""
    network = timm.create_model(f"local-dir:{folder}", pretrained=True).eval().requires_grad_(False)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    return network(torch.stack([transform(photo) for photo in photos]))


class Payload:
    """Unpickling this makes the folder `ran`."""

    def __reduce__(self):
        return os.mkdir, ("ran",)
