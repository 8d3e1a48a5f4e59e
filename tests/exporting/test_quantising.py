"""Quantising small graphs: the rounding of weights, and the packing of large matrices."""

from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from torch import nn

from resnetkit.backends.onnx import session
from resnetkit.core.progress import Reporter
from resnetkit.exporting import calibration, graph, quantising, rounding
from resnetkit.models.attention_pool import AttentionPool
from resnetkit.tasks.exportable import Signature

CHANNELS = 32
OUTPUTS = 8


def images(count, seed):
    """Return maps whose channels vary together around a mean, as a network's do."""
    mixing = np.random.default_rng(0).normal(size=(CHANNELS, 4))
    sources = np.random.default_rng(seed).normal(size=(count, 4, 8, 8))
    return (np.einsum("cs,nshw->nchw", mixing, sources) + 2).astype(np.float32)


def filters(side):
    """Return random weights, with a large one in each filter to make the steps coarse."""
    shape = (OUTPUTS, CHANNELS, side, side)
    weight = np.random.default_rng(1).normal(size=shape).astype(np.float32)
    weight[:, 0, 0, 0] = 40
    return weight


def convolutions(weight):
    """Return a graph of two convolutions. The first, which is never quantised, does nothing."""
    values = {"same": np.eye(CHANNELS, dtype=np.float32)[:, :, None, None], "weight": weight}
    values["bias"] = np.ones(OUTPUTS, np.float32)
    nodes = [
        helper.make_node("Conv", ["x", "same"], ["maps"], "first"),
        helper.make_node("Conv", ["maps", "weight", "bias"], ["y"], "second"),
    ]
    x, y = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [None] * 4) for name in "xy"
    )
    stored = [numpy_helper.from_array(value, name) for name, value in values.items()]
    body = helper.make_graph(nodes, "two", [x], [y], stored)
    return helper.make_model(body, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)


def outputs(proto, inputs):
    return session(proto.SerializeToString(), 1).run(None, {"x": inputs})[0]


@pytest.mark.parametrize("side", [1, 3])
def test_the_int8_graph_is_nearer_than_the_nearest_weights_would_be(side):
    weight = filters(side)
    proto = convolutions(weight)
    unseen = images(8, 3)
    expected = outputs(proto, unseen)

    def damage(other):
        return float(np.sqrt(np.mean((outputs(other, unseen) - expected) ** 2)))

    quantiser = quantising.Quantiser(proto, images(16, 2), lambda *_: 0, 1, Reporter())
    quantised = next(quantiser.graphs()).proto
    step = np.float32(40 / rounding.LEVELS)
    assert damage(quantised) < 0.6 * damage(convolutions((weight / step).round() * step))


@pytest.mark.parametrize(
    "inputs", [images(4, 2), np.zeros((1, CHANNELS, 1, 1)), np.full((3, CHANNELS, 5, 5), 1234.567)]
)
def test_weights_land_on_the_quantisers_steps_even_if_inputs_never_vary_or_a_filter_is_zero(inputs):
    weight, statistics = filters(3), rounding.ChannelStatistics(CHANNELS)
    weight[0] = 0
    for maps in inputs.astype(np.float32):
        statistics.add(maps[None], np.random.default_rng(0))
    new, bias = rounding.round_weights(weight, np.ones(OUTPUTS, np.float32), statistics)
    levels = new[1:] / np.abs(new[1:]).max((1, 2, 3), keepdims=True) * rounding.LEVELS
    np.testing.assert_allclose(levels, levels.round(), atol=1e-3)
    assert not new[0].any()
    mean = inputs.mean((0, 2, 3))
    np.testing.assert_allclose(
        new.sum((2, 3)) @ mean + bias, weight.sum((2, 3)) @ mean + 1, rtol=1e-3, atol=0.01
    )


@pytest.mark.parametrize("distribution", ["uniform", "normal", "laplace", "exponential"])
def test_no_percentile_gives_a_clearly_better_range(distribution):
    values = getattr(np.random.default_rng(0), distribution)(size=300_000).astype(np.float32)

    def squared_error(low, high):
        step = (high - min(low, 0)) / 255
        return np.mean(((values.clip(low, high) / step).round() * step - values) ** 2)

    chosen = calibration.least_error_range(values)
    for fraction in (1e-2, 1e-3, 1e-4, 1e-5, 0):
        rival = squared_error(*np.quantile(values, [fraction, 1 - fraction]))
        assert squared_error(chosen.low, chosen.high) < 1.02 * rival


@pytest.mark.parametrize("method", calibration.METHODS)
def test_the_calibration_that_does_the_least_damage_is_chosen(monkeypatch, method):
    for other in calibration.METHODS.keys() - {method}:
        monkeypatch.setitem(calibration.METHODS, other, lambda values: calibration.Range(0, 1e-3))

    def damage(actual, expected):
        return np.abs(actual["y"] - expected["y"]).mean()

    quantiser = quantising.Quantiser(convolutions(filters(3)), images(8, 2), damage, 1, Reporter())
    assert next(quantiser.graphs()).method == method


def test_a_layer_in_floating_point_keeps_its_weights_in_8_bits_until_the_last_resort(monkeypatch):
    monkeypatch.setattr(quantising, "SEGMENTS", 2)
    proto, unseen = convolutions(filters(3)), images(8, 3)
    quantiser = quantising.Quantiser(proto, images(16, 2), lambda *_: 0, 1, Reporter())
    quantised, _, packed, whole = (candidate.proto for candidate in quantiser.graphs())

    def error(other):
        return np.abs(outputs(other, unseen) - outputs(proto, unseen)).mean()

    onnx.checker.check_model(packed)
    assert whole.ByteSize() - packed.ByteSize() > 0.7 * filters(3).nbytes
    assert error(whole) < 1e-3 < error(packed) < 0.6 * error(quantised)


def test_calibration_keeps_the_outputs_of_every_image_in_order():
    proto, inputs = convolutions(filters(3)), images(9, 2)
    calibrated = calibration.calibrate(proto, proto.graph.node, inputs, 1, Reporter())
    np.testing.assert_allclose(calibrated.outputs["y"], outputs(proto, inputs), atol=1e-3)


def test_attention_is_stored_in_8_bits_and_computed_in_floating_point(monkeypatch):
    monkeypatch.setattr(quantising, "MIN_PACKED_VALUES", 256 * 256)
    torch.manual_seed(0)
    module = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 256, 1), nn.ReLU(), AttentionPool(256)
    ).eval()
    inputs = torch.randn(8, 3, 6, 6)
    signature = Signature(inputs, "inputs", ["features"], {0: "batch"})
    proto = graph.trace(SimpleNamespace(module=module, signature=signature))
    quantiser = quantising.Quantiser(proto, inputs.numpy(), lambda *_: 0, 1, Reporter())
    packed = next(quantiser.graphs()).proto
    onnx.checker.check_model(packed)
    assert packed.ByteSize() < 0.35 * proto.ByteSize()
    # Only the second convolution has these around it.
    assert sum(node.op_type == "QuantizeLinear" for node in packed.graph.node) <= 4
    (features,) = session(packed.SerializeToString(), 1).run(None, {"inputs": inputs.numpy()})
    expected = module(inputs).detach().numpy()
    assert 0 < np.linalg.norm(features - expected) < 0.02 * np.linalg.norm(expected)


def test_calibration_sees_the_graphs_own_input_and_its_rarest_values(monkeypatch):
    monkeypatch.setattr(calibration, "MAX_SAMPLES_PER_TENSOR", 100)
    proto, inputs = convolutions(filters(1)), images(16, 2)
    inputs[9, 3, 2, 1] = 500
    seen = calibration.calibrate(proto, proto.graph.node, inputs, 1, Reporter())
    assert seen.ranges["whole range"]["x"] == calibration.Range(inputs.min(), 500)
    np.testing.assert_allclose(seen.statistics["x"].mean, inputs.mean((0, 2, 3)), rtol=1e-4)
