"""ResNets whose first convolution was changed to 3x3, with and without the pooling after it."""

import pytest
import torch
import torchvision
from torch import nn
from weights_helpers import SQUASHED, assert_same_logits, assert_same_scores, convert, randomised

import resnetkit


def with_small_stem(name):
    network = torchvision.models.get_model(name, num_classes=5)
    network.conv1 = nn.Conv2d(3, 64, 3, 1, 1, bias=False)
    return randomised(network)


@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
def test_the_note_names_the_architecture_that_keeps_the_max_pooling(name):
    reference = with_small_stem(name)
    _, notes = convert(reference.state_dict())
    arch = notes.partition("--arch ")[2].split()[0].removesuffix(".")
    model, _ = convert(reference.state_dict(), arch=arch, size=32, **SQUASHED)
    assert_same_logits(model, reference)
    assert_same_scores(model, reference, 32)


def test_it_goes_back_to_torchvision_with_its_pooling():
    reference = with_small_stem("resnet18")
    model, _ = convert(reference.state_dict(), arch="resnet18-small-maxpool")
    notes = " ".join(resnetkit.convert(model, out="back.pth", to="torchvision").notes)
    assert "conv1 = Conv2d(3, 64, 3" in notes
    assert "Identity" not in notes
    assert torch.load("back.pth")["conv1.weight"].equal(reference.conv1.weight)
