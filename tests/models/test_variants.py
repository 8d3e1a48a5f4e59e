"""ResNeXt, Wide ResNet, ResNet-D and SE-ResNet: their names, their sizes, and training them."""

import pytest
import timm
import torch
from helpers import as_json, refusal

import resnetkit
from resnetkit.config import architectures
from resnetkit.models.network import meta_network


def sorted_shapes(network):
    return sorted(tuple(tensor.shape) for tensor in network.state_dict().values())


@pytest.mark.parametrize("name", architectures.TIMM_NAMES)
def test_timm_has_the_same_tensors_under_that_name(name):
    with torch.device("meta"):
        reference = timm.create_model(name, num_classes=1000)
    assert sorted_shapes(meta_network(architectures.parse(name), 1000)) == sorted_shapes(reference)


@pytest.mark.parametrize(
    ("name", "parameters", "macs"),
    [("resnext50_32x4d", 25_028_904, 4.23e9), ("wide_resnet50_2", 68_883_240, 11.40e9)],
)
def test_sizes_equal_those_that_torchvision_publishes(name, parameters, macs):
    info = as_json("info", name)
    assert (info["parameters"], info["macs"]) == (parameters, pytest.approx(macs, rel=0.005))


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("resnext18_32x4d", "need bottlenecks"),
        ("resnet51d", "the depths are"),
        ("resnext50_64x64d", "too wide"),
        ("resnext50", "resnext50_32x4d"),
        ("resnet50d-a", "does not apply"),
    ],
)
def test_a_name_that_makes_no_network_is_refused(name, cause):
    assert cause in refusal("info", name)


def test_every_weight_of_a_combined_variant_gets_a_gradient():
    network = resnetkit.network("seresnext14t_4x8d", 3)
    for block in network.residual_blocks():
        block.drop = 0.1
    network.recompute()
    network(torch.randn(8, 3, 33, 33)).square().sum().backward()
    assert [name for name, weight in network.named_parameters() if not weight.grad.any()] == []
