"""int8 weights that are rounded for the outputs' sake, against rounding each to the nearest."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from resnetkit.backends.onnx import session
from resnetkit.core.progress import Reporter
from resnetkit.exporting import quantising, rounding

CHANNELS, OUTPUTS = 32, 8


def images(count, seed):
    """Channels that vary together around a mean, as a network's do."""
    mixing, generator = (
        np.random.default_rng(0).normal(size=(CHANNELS, 4)),
        np.random.default_rng(seed),
    )
    sources = generator.normal(size=(count, 4, 8, 8))
    return (np.einsum("cs,nshw->nchw", mixing, sources) + 2).astype(np.float32)


def filters(side):
    """One large weight in each makes the steps coarse for the rest."""
    weight = (
        np.random.default_rng(1).normal(size=(OUTPUTS, CHANNELS, side, side)).astype(np.float32)
    )
    weight[:, 0, 0, 0] = 40
    return weight


def graph(weight):
    """The first convolution changes nothing, and stays in floating point."""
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
    weight, unseen = filters(side), images(8, 3)
    expected = outputs(proto := graph(weight), unseen)

    def damage(other):
        return float(np.sqrt(np.mean((outputs(other, unseen) - expected) ** 2)))

    quantiser = quantising.Quantiser(proto, images(16, 2), damage, 1, Reporter())
    quantised = next(quantiser.graphs()).proto
    step = np.float32(40 / rounding.LEVELS)
    assert damage(quantised) < 0.6 * damage(graph((weight / step).round() * step))


@pytest.mark.parametrize(
    "inputs", [images(4, 2), np.zeros((1, CHANNELS, 1, 1)), np.full((3, CHANNELS, 5, 5), 1234.567)]
)
def test_weights_land_on_the_quantisers_steps_even_if_inputs_never_vary_or_a_filter_is_zero(inputs):
    weight, statistics = filters(3), rounding.ChannelStatistics(CHANNELS)
    weight[0] = 0
    for maps in inputs.astype(np.float32):
        statistics.add(maps, np.random.default_rng(0))
    new, bias = rounding.round_weights(weight, np.ones(OUTPUTS, np.float32), statistics)
    levels = new[1:] / np.abs(new[1:]).max((1, 2, 3), keepdims=True) * rounding.LEVELS
    np.testing.assert_allclose(levels, levels.round(), atol=1e-3)
    assert not new[0].any()
    mean = inputs.mean((0, 2, 3))
    np.testing.assert_allclose(
        new.sum((2, 3)) @ mean + bias, weight.sum((2, 3)) @ mean + 1, rtol=1e-3, atol=0.01
    )
