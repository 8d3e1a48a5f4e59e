"""Checkpoints that were pruned, or that record settings beside their tensors."""

import argparse

import numpy as np
import pytest
import torch
import torchvision
from helpers import refusal
from torch.nn.utils import prune
from weights_helpers import convert

import resnetkit


def test_a_pruned_network_gives_its_logits():
    torch.manual_seed(0)
    network, images = torchvision.models.resnet18(num_classes=3).eval(), torch.randn(2, 3, 32, 32)
    for layer in (network.conv1, network.layer2[0].conv2, network.fc):
        prune.l1_unstructured(layer, "weight", 0.5)
    torch.save(network.state_dict(), "pruned.pth")
    converted = resnetkit.load(resnetkit.convert("pruned.pth", out="model.safetensors").out).module
    torch.testing.assert_close(converted(images), network(images), atol=1e-4, rtol=1e-4)


STATE = resnetkit.network("resnet10", 2).state_dict()


@pytest.mark.parametrize(
    ("recorded", "options"),
    [
        ({"mean": [0.5] * 3, "std": [0.25] * 3}, {"mean": 0.5, "std": 0.25}),
        (
            {"normalize.mean": torch.full((1, 3, 1, 1), 0.5), "normalize.std": torch.ones(3)},
            {"mean": 0.5, "std": 1},
        ),
        ({"args": argparse.Namespace(img_size=96, mean=None)}, {"size": 96}),
        (
            {"cfg": {"crop_pct": 0.95, "interpolation": "bicubic"}},
            {"scale_to": 235, "interpolation": "bicubic"},
        ),
    ],
)
def test_a_recorded_setting_that_contradicts_an_assumption_needs_its_option(recorded, options):
    torch.save({"model": STATE} | recorded, "theirs.pth")
    flags = ", ".join("--" + name.replace("_", "-") for name in options)
    message = refusal("convert", "theirs.pth", "--out", "model.safetensors")
    assert f"give `resnet convert` {flags}." in message
    resnetkit.convert("theirs.pth", out="model.safetensors", **options)
    preprocessing = resnetkit.info("model.safetensors").preprocessing
    for name, value in options.items():
        assert getattr(preprocessing, name) in (value, (value,) * 3)


@pytest.mark.parametrize(
    "recorded",
    [
        {
            "mean": [123.675, 116.28, 103.53],
            "std": [58.395, 57.12, 57.375],
            "input_size": (3, 224, 224),
        },
        {
            "args": argparse.Namespace(
                interpolation="bilinear", val_resize_size=256, val_crop_size="224", crop_pct=0.875
            )
        },
        {"accuracy": {"mean": 0.91}, "interpolation": ""},
    ],
)
def test_recorded_settings_that_agree_need_no_option(recorded):
    assert resnetkit.info(convert({"model": STATE} | recorded)[0]).preprocessing.short_side == 256


def test_a_checkpoint_with_another_normalisation_is_not_taken_directly(photos):
    torch.save({"model": STATE, "mean": [0.5] * 3, "std": [0.5] * 3, "img_size": 96}, "theirs.pth")
    assert "give `resnet convert` --mean, --std." in refusal(
        "index", "theirs.pth", photos, "--out", "index"
    )


def test_class_names_that_cannot_be_read_are_not_replaced_by_cifars():
    state = resnetkit.network("cifar-resnet8", 10).state_dict()
    model, notes = convert(
        {"model": state, "classes": np.array(list("abcdefghij"))}, arch="cifar-resnet8"
    )
    assert resnetkit.info(model).classes == list("0123456789")
    assert "--classes" in notes
