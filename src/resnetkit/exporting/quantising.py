"""int8 forms of a graph, from the fastest to the most careful.

Weights take 7 bits. A processor without VNNI adds pairs of products in 16 bits, which 8-bit weights overflow, so a file
with those would pass its check on one machine and answer wrongly on another.
"""

import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from resnetkit.backends.onnx import session
from resnetkit.core import host
from resnetkit.core.progress import Reporter
from resnetkit.exporting.graph import quietly
from resnetkit.exporting.packing import pack_large_matrices
from resnetkit.exporting.rounding import ChannelStatistics, rounded

with host.without_telemetry():
    from onnxruntime import quantization

QUANTISED = ("Conv", "Add", "Relu", "MaxPool")
SAMPLED_VALUES = 500_000  # of each tensor, over all the calibration images
CLIPPED = {"99.99th percentile": 1e-4, "99.999th percentile": 1e-5, "whole range": 0}
SEGMENTS, MOST_FLOAT_SEGMENTS = 6, 3


@dataclass(frozen=True)
class Candidate:
    proto: onnx.ModelProto
    calibration: str
    float_layers: int  # convolutions


def candidates(
    proto: onnx.ModelProto,
    pixels: np.ndarray,
    damage: Callable[[onnx.ModelProto], float],
    threads: int,
    reporter: Reporter,
) -> Iterator[Candidate]:
    """Every choice goes by `damage` on the calibration images `pixels`, so that other images can measure the result."""
    nodes = [node for node in proto.graph.node if node.op_type in QUANTISED]
    end = 1 + max(at for at, node in enumerate(nodes) if node.op_type != "Add")
    nodes, in_head = nodes[:end], nodes[end:]
    values, statistics = _observe(proto, nodes, pixels, threads, reporter)
    weights = _rounded_weights(proto, nodes, statistics)
    del statistics

    def build(calibration: str, floats: Sequence[Any]) -> Candidate:
        # The first convolution does more harm in int8 than any other, and with three channels it is no faster.
        floats = [next(node for node in nodes if node.op_type == "Conv"), *floats, *in_head]
        names = [node.name for node in floats]
        ranges = {
            name: np.quantile(own, [CLIPPED[calibration], 1 - CLIPPED[calibration]])
            for name, own in values.items()
        }
        quantised = _quantise(_with_weights(proto, weights, names), ranges, names, pixels[:1])
        pack_large_matrices(quantised.graph)
        return Candidate(
            quantised, calibration, len({node.name for node in floats if node.op_type == "Conv"})
        )

    def measured(
        stage: str, options: Sequence[tuple[str, Sequence[Any]]]
    ) -> Iterator[tuple[float, Candidate]]:
        for done, option in enumerate(options):
            reporter.advance(stage, done, len(options))
            candidate = build(*option)
            yield damage(candidate.proto), candidate

    _, best = min(
        measured("trying calibrations", [(name, ()) for name in CLIPPED]), key=lambda pair: pair[0]
    )
    yield best
    # Neighbouring layers stay in floating point together, which saves converting between them.
    segments = [[nodes[at] for at in part] for part in np.array_split(range(len(nodes)), SEGMENTS)]
    without = measured(
        "finding sensitive layers", [(best.calibration, segment) for segment in segments]
    )
    order = np.argsort([remaining for remaining, _ in without])
    for count in range(1, MOST_FLOAT_SEGMENTS + 1):
        yield build(best.calibration, [node for at in order[:count] for node in segments[at]])


def _observe(
    proto: onnx.ModelProto,
    nodes: Sequence[Any],
    pixels: np.ndarray,
    threads: int,
    reporter: Reporter,
) -> tuple[dict[str, np.ndarray], dict[str, ChannelStatistics]]:
    """A sample of each tensor's values, and the statistics of each convolution's input.

    ONNX Runtime's own percentile calibration would keep all the values in memory.
    """
    names = list(dict.fromkeys(name for node in nodes for name in (node.input[0], node.output[0])))
    probe = onnx.ModelProto()
    probe.CopyFrom(proto)
    probe.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    probing, generator = session(probe.SerializeToString(), threads), np.random.default_rng(0)
    each = min(SAMPLED_VALUES, 10**8 // len(names)) // len(pixels)
    samples: dict[str, list[np.ndarray]] = {name: [] for name in names}
    convolved = {node.input[0] for node in nodes if node.op_type == "Conv"}
    statistics: dict[str, ChannelStatistics] = {}
    for done, image in enumerate(pixels, 1):
        for name, tensor in zip(
            names, probing.run(names, {proto.graph.input[0].name: image[None]}), strict=True
        ):
            samples[name].append(generator.choice(tensor.ravel(), each))
            if name in convolved:
                if name not in statistics:
                    statistics[name] = ChannelStatistics(tensor.shape[1])
                statistics[name].add(tensor[0], generator)
        reporter.advance("calibrating", done, len(pixels))
    return {name: np.concatenate(samples.pop(name)) for name in names}, statistics


def _rounded_weights(
    proto: onnx.ModelProto, nodes: Sequence[Any], statistics: dict[str, ChannelStatistics]
) -> dict[str, dict[str, np.ndarray]]:
    """For each convolution with a weight and a bias of its own, and no groups, new values for them by their names."""
    stored = {tensor.name: tensor for tensor in proto.graph.initializer}
    uses, found = Counter(name for node in proto.graph.node for name in node.input), {}
    for node in nodes:
        names = node.input[1:]
        if (
            node.op_type == "Conv"
            and len(names) == 2
            and all(name in stored and uses[name] == 1 for name in names)
        ):
            weight, bias = (numpy_helper.to_array(stored[name]) for name in names)
            if weight.shape[1] == len((inputs := statistics[node.input[0]]).mean):
                found[node.name] = dict(zip(names, rounded(weight, bias, inputs), strict=True))
    return found


def _with_weights(
    proto: onnx.ModelProto, weights: dict[str, dict[str, np.ndarray]], floats: list[str]
) -> onnx.ModelProto:
    """A copy, in which the convolutions that stay in floating point keep their own."""
    new = {
        name: values
        for node, own in weights.items()
        if node not in floats
        for name, values in own.items()
    }
    changed = onnx.ModelProto()
    changed.CopyFrom(proto)
    for tensor in changed.graph.initializer:
        if tensor.name in new:
            tensor.CopyFrom(numpy_helper.from_array(new[tensor.name], tensor.name))
    return changed


def _quantise(
    proto: onnx.ModelProto, ranges: dict[str, np.ndarray], floats: list[str], example: np.ndarray
) -> onnx.ModelProto:
    class Example(quantization.CalibrationDataReader):  # type: ignore[misc]
        """The quantiser insists on a pass of its own, whose ranges ours then replace."""

        feeds = iter([{proto.graph.input[0].name: example}])

        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(self.feeds, None)

    overrides = {
        name: [{"rmin": np.array(low, np.float32), "rmax": np.array(high, np.float32)}]
        for name, (low, high) in ranges.items()
    }
    with tempfile.TemporaryDirectory() as folder, quietly():
        source, target = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
        onnx.save(proto, source)
        quantization.quantize_static(
            source,
            target,
            Example(),
            op_types_to_quantize=list(QUANTISED),
            nodes_to_exclude=floats,
            per_channel=True,
            reduce_range=True,
            activation_type=quantization.QuantType.QUInt8,
            extra_options={"TensorQuantOverrides": overrides},
        )
        return onnx.load(target)
