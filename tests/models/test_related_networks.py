"""Pre-activation, highway and VGG networks against references, and recomputed activations."""

import copy
import platform

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from helpers import TINY, finished, on_cpu, python, recipe_for, weights
from torch import nn

import resnetkit
from resnetkit.config import architectures
from resnetkit.models.network import Network, meta_network
from resnetkit.tasks.classification.network_phase import recomputes_activations


def in_order_of_use(network, images, kinds):
    used = []
    for module in network.modules():
        if isinstance(module, kinds):
            module.register_forward_pre_hook(lambda module, _: used.append(module))
    network(images)
    return used


@pytest.mark.parametrize("depth", [18, 34, 50, 101, 152])
def test_timm_has_as_many_preactivation_parameters(depth):
    with torch.device("meta"):
        reference = timm.create_model(f"resnetv2_{depth}")
    expected = sum(parameter.numel() for parameter in reference.parameters())
    assert resnetkit.info(f"preact{depth}").parameters == expected


def weighted_layers(network, shortcut_name):
    """Return the convolutions and linear layers in order, with the shortcuts' last."""
    layers = [
        (name, module)
        for name, module in network.named_modules()
        if isinstance(module, nn.Conv2d | nn.Linear)
    ]
    in_branches = [module for name, module in layers if shortcut_name not in name]
    in_shortcuts = [module for name, module in layers if shortcut_name in name]
    return in_branches + in_shortcuts


@torch.no_grad()
def test_preactivation_logits_equal_timms():
    torch.manual_seed(0)
    ours = Network(architectures.parse("preact50-v1.5"), 5).eval()
    theirs = timm.create_model("resnetv2_50", num_classes=5).eval()
    images = torch.randn(2, 3, 64, 64)

    our_norms = in_order_of_use(ours, images, nn.BatchNorm2d)
    their_norms = in_order_of_use(theirs, images, nn.BatchNorm2d)
    for our_norm, their_norm in zip(our_norms, their_norms, strict=True):
        our_norm.weight.uniform_(0.3, 1)
        our_norm.bias.normal_(std=0.1)
        our_norm.running_mean.normal_(std=0.1)
        their_norm.load_state_dict(our_norm.state_dict())

    our_layers = weighted_layers(ours, "shortcut")
    their_layers = weighted_layers(theirs, "downsample")
    for our_layer, their_layer in zip(our_layers, their_layers, strict=True):
        for source, target in zip(our_layer.parameters(), their_layer.parameters(), strict=True):
            target.copy_(source.view_as(target))
    torch.testing.assert_close(ours(images), theirs(images), atol=1e-3, rtol=1e-4)


@torch.no_grad()
def test_vgg_logits_equal_torchvisions():
    torch.manual_seed(0)
    ours = meta_network(architectures.parse("vgg16"), 5).eval()
    with torch.device("meta"):
        theirs = torchvision.models.vgg16(num_classes=5).eval()
    pool = torch.randn(1_000_003)  # tiled, since drawing 134 million numbers takes seconds
    values = []
    for parameter in ours.parameters():
        scaled = pool * (2 / parameter[0].numel()) ** 0.5
        values.append(scaled.repeat(parameter.numel() // len(pool) + 1)[: parameter.numel()])
    for net in (ours, theirs):
        state = {
            key: value.view(like.shape)
            for (key, like), value in zip(net.state_dict().items(), values, strict=True)
        }
        net.load_state_dict(state, assign=True)
    images = torch.randn(1, 3, 64, 64)
    torch.testing.assert_close(ours(images), theirs(images), atol=1e-3, rtol=1e-3)


def test_a_highway_layer_gates_between_its_transform_and_its_input():
    torch.manual_seed(0)
    network = Network(architectures.parse("cifar-highway20"), 2).eval()
    highway, x = network.stages[0][0][0], torch.rand(2, 16, 8, 8)
    gate = F.conv2d(x, highway.gate.weight, torch.full((16,), -2.0), padding=1).sigmoid()
    torch.testing.assert_close(highway(x), highway.layer(x).relu() * gate + x * (1 - gate))
    gates = [name for name in network.state_dict() if name.endswith("gate.bias")]
    assert len(gates) == 16  # two of the 18 layers change the shape


def values_saved_in_a_step(network, images):
    """Run forward and backward, and return how many values were saved between the two."""
    sizes = []

    def count(tensor):
        sizes.append(tensor.numel())
        return tensor

    torch.manual_seed(0)
    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        loss = network(images).square().sum()
    loss.backward()
    return sum(sizes)


def gradients(network):
    return [parameter.grad for parameter in network.parameters()]


@pytest.mark.parametrize("name", ["cifar-resnet26", "cifar-preact26"])
def test_recomputing_changes_no_gradient_or_statistic_and_keeps_less(name):
    plain = Network(architectures.parse(name), 2)
    for block in plain.residual_blocks():
        block.drop = 0.3
    recomputing = copy.deepcopy(plain)
    recomputing.recompute()
    images = torch.randn(4, 3, 16, 16)
    assert values_saved_in_a_step(recomputing, images) < values_saved_in_a_step(plain, images) / 4
    torch.testing.assert_close(recomputing.state_dict(), plain.state_dict(), atol=0, rtol=0)
    torch.testing.assert_close(gradients(recomputing), gradients(plain), atol=0, rtol=0)


PEAK_OF_A_STEP = """
import re, torch, resnetkit
from resnetkit.core import host
def peak():
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
host.tune_own_process()
network = resnetkit.network("cifar-resnet602", 10)
network.recompute()
network(torch.randn(2, 3, 32, 32)).sum().backward()
before = peak()
for _ in range(2):
    network(torch.randn(32, 3, 32, 32)).sum().backward()
print(peak() - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="measures glibc's heap")
def test_recomputing_saves_the_process_memory():
    blocks_per_stage, maps_per_block, images, bytes_per_value = 100, 4, 32, 4
    values_in_three_stages = 16 * 32**2 + 32 * 16**2 + 64 * 8**2
    bytes_per_image = blocks_per_stage * maps_per_block * values_in_three_stages * bytes_per_value
    output, _ = finished(python("-c", PEAK_OF_A_STEP))
    assert int(output) < images * bytes_per_image / 4


def test_a_run_that_recomputes_ends_with_the_same_weights(photos):
    runs = [
        resnetkit.train(photos, **TINY, steps=3, batch_size=8, set={"recompute": on})
        for on in (False, True)
    ]
    assert weights(runs[0].run) == weights(runs[1].run)
    assert [any("computed twice" in note for note in run.notes) for run in runs] == [False, True]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("name", "expected"), [("cifar-resnet110", False), ("cifar-resnet1202", True)]
)
def test_only_a_very_deep_network_recomputes_by_default(name, expected, precision):
    recipe = recipe_for("paper", name)
    assert recomputes_activations(recipe, architectures.parse(name), on_cpu(precision)) == expected
