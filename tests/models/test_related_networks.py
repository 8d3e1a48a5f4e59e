"""Pre-activation, highway and VGG networks against other libraries and their formulas, and recomputed activations."""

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
    counts = [
        sum(p.numel() for p in net.parameters())
        for net in (meta_network(architectures.parse(f"preact{depth}"), 1000), reference)
    ]
    assert counts[0] == counts[1]


@torch.no_grad()
def test_preactivation_logits_equal_timms():
    torch.manual_seed(0)
    ours, theirs = (
        Network(architectures.parse("preact50-v1.5"), 5).eval(),
        timm.create_model("resnetv2_50", num_classes=5).eval(),
    )
    images = torch.randn(2, 3, 64, 64)
    for mine, other in zip(
        *(in_order_of_use(net, images, nn.BatchNorm2d) for net in (ours, theirs)), strict=True
    ):
        mine.weight.uniform_(0.3, 1), mine.bias.normal_(std=0.1), mine.running_mean.normal_(std=0.1)
        other.load_state_dict(mine.state_dict())
    for projections in (True, False):
        convs = [
            [
                m
                for name, m in net.named_modules()
                if isinstance(m, nn.Conv2d | nn.Linear) and (key in name) == projections
            ]
            for net, key in ((ours, "shortcut"), (theirs, "downsample"))
        ]
        for mine, other in zip(*convs, strict=True):
            other.load_state_dict(
                {k: v.view_as(other.state_dict()[k]) for k, v in mine.state_dict().items()}
            )
    torch.testing.assert_close(ours(images), theirs(images), atol=1e-3, rtol=1e-4)


@torch.no_grad()
def test_vgg_logits_equal_torchvisions():
    torch.manual_seed(0)
    ours = meta_network(architectures.parse("vgg16"), 5).eval()
    with torch.device("meta"):
        theirs = torchvision.models.vgg16(num_classes=5).eval()
    pool = torch.randn(1_000_003)  # tiled, since drawing 134 million numbers takes seconds
    values = [
        (pool * (2 / p[0].numel()) ** 0.5).repeat(p.numel() // len(pool) + 1)[: p.numel()]
        for p in ours.parameters()
    ]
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
    assert (
        sum(name.endswith("gate.bias") for name in network.state_dict()) == 16
    )  # two of 18 change the shape


@pytest.mark.parametrize("name", ["cifar-resnet26", "cifar-preact26"])
def test_recomputing_changes_no_gradient_or_statistic_and_keeps_less(name):
    whole = Network(architectures.parse(name), 2)
    for block in whole.residual_blocks():
        block.drop = 0.3
    sparing, images, kept = copy.deepcopy(whole), torch.randn(4, 3, 16, 16), []
    sparing.recompute()
    for network in (whole, sparing):
        kept.append(0)

        def count(tensor):
            kept[-1] += tensor.numel()
            return tensor

        torch.manual_seed(0)
        with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            loss = network(images).square().sum()
        loss.backward()
    torch.testing.assert_close(sparing.state_dict(), whole.state_dict(), atol=0, rtol=0)
    torch.testing.assert_close(
        *([p.grad for p in net.parameters()] for net in (sparing, whole)), atol=0, rtol=0
    )
    assert kept[1] < kept[0] / 4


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
    kept = (
        100 * 4 * (16 * 32**2 + 32 * 16**2 + 64 * 8**2) * 32 * 4
    )  # blocks, maps of each, values, images, bytes
    assert int(finished(python("-c", PEAK_OF_A_STEP))[0]) < kept / 4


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
