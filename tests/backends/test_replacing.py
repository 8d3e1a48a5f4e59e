"""A back end computes what the module does, and replaces only what it recognises exactly."""

import itertools

import pytest
import torch
from helpers import on_cpu
from torch import nn

import resnetkit
from resnetkit.backends import choosing, onednn
from resnetkit.backends.eager import Eager
from resnetkit.models.blocks import Block
from resnetkit.runtime import has_bf16


class Doubling(Block):
    def forward(self, x):
        return 2 * super().forward(x)


class Clamped(nn.Conv2d):
    def forward(self, x):
        return super().forward(x).clamp(max=0.1)


def gated(block):
    block.gate = nn.Sigmoid()
    block.forward = lambda x: block.gate(Block.forward(block, x))


CHANGES = {
    "none": lambda block: None,
    "a subclass": lambda block: setattr(block, "__class__", Doubling),
    "a subclass of a convolution": lambda block: setattr(
        block.layers[0].conv, "__class__", Clamped
    ),
    "an added layer": lambda block: block.layers.append(nn.Tanh()),
    "an added child": gated,
    "another norm": lambda block: setattr(block.layers[1], "norm", nn.GroupNorm(2, 32)),
    "a layer before the norm": lambda block: setattr(block.layers[0], "pool", nn.Tanh()),
    "another padding": lambda block: setattr(block.layers[0].conv, "padding_mode", "reflect"),
    "another shortcut": lambda block: setattr(
        block, "shortcut", nn.Sequential(block.shortcut, nn.Tanh())
    ),
    "a hook": lambda block: block.layers[0].register_forward_hook(
        lambda module, inputs, output: -output
    ),
}


def layers_and_inputs():
    torch.manual_seed(0)
    stages = resnetkit.network("cifar-resnet14-b", 2).stages
    stages(torch.randn(8, 16, 12, 12))  # moves BatchNorm's statistics away from 0 and 1
    return stages.eval(), torch.randn(3, 16, 12, 12).contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("backend", ["torch", "auto"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_block_keeps_its_meaning(change, backend):
    stages, inputs = layers_and_inputs()
    CHANGES[change](stages[1][0])
    chosen, expected = choosing.choose(on_cpu(backend=backend)), stages(inputs)
    with torch.no_grad():
        torch.testing.assert_close(
            chosen.for_inference(stages)(inputs.clone()), expected, atol=1e-3, rtol=1e-3
        )
    torch.testing.assert_close(
        chosen.for_training(stages.train())(inputs), stages(inputs), atol=1e-3, rtol=1e-3
    )


@pytest.mark.skipif(not onednn.available(on_cpu()), reason="needs an x86 processor")
def test_only_the_changed_block_is_left_to_pytorch():
    stages, _ = layers_and_inputs()
    CHANGES["an added layer"](stages[1][0])
    blocks = itertools.chain.from_iterable(onednn.OneDnn(on_cpu()).for_inference(stages))
    fused = [isinstance(block, onednn.FusedBlock) for block in blocks]
    assert fused == [True, True, False, True, True, True]


@pytest.mark.skipif(not has_bf16(torch.device("cpu")), reason="needs a processor with bf16")
@torch.no_grad()
def test_the_fused_path_in_bf16_is_as_close_to_fp32_as_eager_is():
    stages, inputs = layers_and_inputs()
    runtime = on_cpu("bf16")
    assert onednn.available(runtime)
    exact = stages(inputs)

    def relative_error(backend):
        return (backend.for_inference(stages)(inputs.bfloat16()) - exact).norm() / exact.norm()

    assert relative_error(onednn.OneDnn(runtime)) < min(1.5 * relative_error(Eager(runtime)), 0.03)


def test_without_the_private_operators_pytorch_does_the_work(monkeypatch):
    def gone(*arguments, **keywords):
        raise AttributeError("no such operator")

    monkeypatch.setattr(onednn._PackedConv, "forward", gone)
    without_cache = onednn._operators_work.__wrapped__
    monkeypatch.setattr(onednn, "_operators_work", without_cache)
    assert type(choosing.choose(on_cpu())) is Eager
