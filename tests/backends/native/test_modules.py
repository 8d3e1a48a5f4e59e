"""Whole networks on the native kernels: what is replaced, shared, and left to PyTorch."""

import copy

import pytest
import torch
from native_helpers import assert_close
from torch import nn

from resnetkit.backends.eager import folded
from resnetkit.backends.native.inference import PackedBlock, for_inference
from resnetkit.backends.native.training import (
    NativeAntiAliasedBlock,
    NativeBlock,
    NativeConv,
    NativeConvNorm,
    for_training,
)
from resnetkit.config import architectures
from resnetkit.models.blocks import AntiAliasedBlock
from resnetkit.models.layers import BlockConfig
from resnetkit.models.network import Network


def network(name="cifar-resnet14"):
    torch.manual_seed(0)
    return Network(architectures.parse(name), 10).to(memory_format=torch.channels_last)


def step(module, owner, images):
    """Run `module`, and return its logits, then every gradient and buffer of `owner`."""
    torch.manual_seed(1)
    logits = module(images)
    logits.square().mean().backward()
    return [logits, *(parameter.grad for parameter in owner.parameters()), *owner.buffers()]


def native_step(owner, images):
    return step(for_training(owner), owner, images)


def assert_steps_agree(ours, theirs, images):
    """Check a native step of `ours` against PyTorch's own step of `theirs`."""
    results = native_step(ours, images)
    for result, expected in zip(results, step(theirs, theirs, images), strict=True):
        assert_close(result, expected, tolerance=1e-3)


def count(module, kind):
    return sum(type(part) is kind for part in module.modules())


def test_the_original_is_left_as_it_was_and_shares_its_tensors():
    original = network("resnet18")
    before = [(name, type(module)) for name, module in original.named_modules()]
    native = for_training(original)
    assert count(native, NativeBlock) == 8
    assert [(name, type(module)) for name, module in original.named_modules()] == before
    assert list(map(id, native.parameters())) == list(map(id, original.parameters()))
    assert list(map(id, native.buffers())) == list(map(id, original.buffers()))


def test_a_step_repeats_bit_for_bit():
    torch.set_num_threads(5)
    images = torch.randn(16, 3, 32, 32)
    first, *others = (native_step(network(), images) for _ in range(3))
    for again in others:
        torch.testing.assert_close(again, first, atol=0, rtol=0)


def test_checkpointed_activations_change_nothing_and_count_a_batch_once():
    images, recomputing = torch.randn(4, 3, 16, 16), network()
    recomputing.recompute()
    expected = native_step(network(), images)
    torch.testing.assert_close(native_step(recomputing, images), expected, atol=0, rtol=0)


def test_stochastic_depth_drops_the_same_images_as_pytorch():
    images, ours, theirs = torch.randn(6, 3, 8, 8), network(), network()
    for block in (*ours.residual_blocks(), *theirs.residual_blocks()):
        block.drop = 0.5
    assert_steps_agree(ours, theirs, images)


@pytest.mark.parametrize("drop", [0, 0.5])
def test_an_anti_aliased_block_trains_as_in_pytorch(drop):
    ours = AntiAliasedBlock(
        BlockConfig(architectures.parse("resnet50_clip_gap"), 32, 16, 2, first=False)
    )
    ours.drop = drop
    maps, theirs = torch.randn(6, 32, 9, 6), copy.deepcopy(ours)
    assert type(for_training(ours)) is NativeAntiAliasedBlock
    assert_steps_agree(ours, theirs, maps)


def test_frozen_parameters_get_no_gradient_and_the_others_get_theirs():
    images, ours, theirs = torch.randn(2, 3, 8, 8), network(), network()
    for module in (ours, theirs):
        first_block, later_block = module.stages[0][0], module.stages[1][0]
        for frozen in (module.stem, first_block.layers[0], later_block.layers[1].conv):
            frozen.requires_grad_(False).eval()
    assert_steps_agree(ours, theirs, images)


def test_images_that_need_a_gradient_get_it():
    images, original = torch.randn(2, 3, 8, 8, requires_grad=True), network().eval()
    gradients = [
        torch.autograd.grad(module(images).sum(), images)[0]
        for module in (for_training(original), original)
    ]
    assert_close(*gradients, tolerance=1e-3)


def test_the_maps_have_the_type_that_autocast_gives_pytorchs():
    images, original = torch.randn(2, 3, 8, 8), network()
    for enabled in (False, True):
        with torch.autocast("cpu", torch.bfloat16, enabled):
            ours, theirs = (
                module.stages(module.stem(images)) for module in (for_training(original), original)
            )
        assert ours.dtype == theirs.dtype == (torch.bfloat16 if enabled else torch.float32)


class Subclassed(nn.Conv2d):
    pass


@pytest.mark.parametrize(
    "change",
    [
        lambda block: block.add_module("extra", nn.Identity()),
        lambda block: block.layers[1].register_forward_hook(
            lambda module, inputs, output: 2 * output
        ),
        lambda block: block.layers[1].conv.register_forward_pre_hook(
            lambda module, inputs: 2 * inputs[0]
        ),
        lambda block: setattr(block.layers[1], "conv", Subclassed(16, 16, 3, padding=1)),
        lambda block: setattr(block.layers[1], "conv", nn.Conv2d(16, 16, 3, padding=1, groups=2)),
        lambda block: setattr(block.layers[1], "conv", nn.Conv2d(16, 16, 3, padding=2, dilation=2)),
        lambda block: setattr(
            block.layers[1], "conv", nn.Conv2d(16, 16, 3, padding=1, padding_mode="reflect")
        ),
        lambda block: setattr(block.layers[1], "conv", nn.Conv2d(16, 16, (1, 3), padding=(0, 1))),
        lambda block: setattr(block.layers[1], "norm", nn.GroupNorm(2, 16)),
    ],
)
def test_a_block_that_is_not_exactly_as_expected_stays_with_pytorch(change):
    block, x = network().stages[0][0], torch.randn(2, 16, 6, 6)
    change(block)
    native = for_training(block)
    assert count(native, NativeBlock) == 0
    assert type(native.layers[0]) is NativeConvNorm
    assert_close(native(x), block(x))
    plain = folded(block)
    forward_only = for_inference(plain, "fp32")
    assert count(forward_only, PackedBlock) == 0
    assert_close(forward_only(x), plain(x))


def test_an_empty_batch_and_a_wrong_width_are_answered_as_pytorch_answers_them():
    conv = nn.Conv2d(16, 24, 3, padding=1)
    assert type(for_training(conv)) is NativeConv
    for native in (for_training(conv), for_inference(conv, "fp32")):
        assert native(torch.zeros(0, 16, 5, 5)).shape == (0, 24, 5, 5)
        with pytest.raises(RuntimeError, match="channels"):
            native(torch.zeros(1, 8, 5, 5))


def test_images_that_are_too_small_are_an_error_and_no_crash():
    original = network("fast-64-128-256")
    for module in (for_training(original), for_inference(folded(original), "fp32")):
        with pytest.raises(RuntimeError, match="too small"):
            module(torch.zeros(2, 3, 5, 5))


@pytest.mark.parametrize(
    "name", ["resnet18", "resnet50-v1.5", "resnet50_clip_gap", "fast-64-128-256"]
)
def test_predictions_do_not_depend_on_the_batch_or_the_threads(name):
    images, original = torch.randn(3, 3, 45, 38), network(name).eval()
    native = for_inference(folded(original), "fp32")
    together = native.features(images)
    assert_close(together, copy.deepcopy(original).double().features(images.double()))
    torch.set_num_threads(3)
    assert torch.equal(native.features(images[1:2]), together[1:2])


def test_a_stage_does_not_write_over_its_input():
    x = torch.randn(2, 16, 8, 8).contiguous(memory_format=torch.channels_last)
    before = x.clone()
    for_inference(folded(network().stages[0]), "fp32")(x)
    assert torch.equal(x, before)
