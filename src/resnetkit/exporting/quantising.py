"""Making int8 versions of a graph, from the fastest to the most careful.

ONNX Runtime's quantiser rewrites the graph. This module gives it better ranges for the activations
and better rounded weights than it would find itself, and chooses which layers to leave out.

Weights take 7 bits. A processor without VNNI adds pairs of products in 16 bits, which 8-bit weights
overflow, so a file with those would pass its check on one machine and answer wrongly on another.
"""

import copy
import math
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, helper, numpy_helper

from resnetkit.backends.onnx import session
from resnetkit.core import host
from resnetkit.core.progress import Reporter
from resnetkit.exporting.graph import quietly
from resnetkit.exporting.rounding import ChannelStatistics, round_weights

with host.without_telemetry():
    from onnxruntime import quantization

QUANTISED_OPERATORS = ("Conv", "Add", "Relu", "MaxPool")
# The ways to choose an activation's range, each with the fraction that it clips at either end.
CALIBRATIONS = {"99.99th percentile": 1e-4, "99.999th percentile": 1e-5, "whole range": 0}
# How many of the activations' values are kept to find those ranges, over all calibration images.
MAX_SAMPLES_PER_TENSOR = 500_000
MAX_SAMPLES = 10**8
# Layers stay in floating point in runs of neighbours, which saves converting between them.
SEGMENTS = 6
MAX_FLOAT_SEGMENTS = 3
MIN_PACKED_VALUES = 2048 * 2048  # as in the matrices of CLIP's attention pooling


@dataclass(frozen=True)
class QuantisedGraph:
    proto: ModelProto
    calibration: str  # one of CALIBRATIONS
    float_layers: int  # the convolutions that stay in floating point


class Quantiser:
    """Quantises one graph in several ways, after one pass over its calibration `inputs`.

    `damage` says how far a graph's outputs on those inputs are from the model's. Every choice here
    goes by that, so that other images can measure the result.
    """

    def __init__(
        self,
        proto: ModelProto,
        inputs: np.ndarray,
        damage: Callable[[ModelProto], float],
        threads: int,
        reporter: Reporter,
    ) -> None:
        self.proto = proto
        self.example = inputs[:1]
        self.damage = damage
        self.reporter = reporter

        nodes = [node for node in proto.graph.node if node.op_type in QUANTISED_OPERATORS]
        # Additions after the last layer of another kind are the head's, and not shortcuts.
        body_length = 1 + max(index for index, node in enumerate(nodes) if node.op_type != "Add")
        self.nodes = nodes[:body_length]
        # The first convolution does the most harm in int8, and with three channels is no faster.
        first_convolution = next(node for node in nodes if node.op_type == "Conv")
        self.always_float = [first_convolution, *nodes[body_length:]]

        self.samples, statistics = _observe(proto, self.nodes, inputs, threads, reporter)
        self.rounded_weights = _round_convolutions(proto, self.nodes, statistics)

    def graphs(self) -> Iterator[QuantisedGraph]:
        """Yield the best-calibrated graph, and then ones with more and more in floating point."""
        best = self._best_calibrated()
        yield best
        segments = self._segments_by_sensitivity(best.calibration)
        float_nodes: list[NodeProto] = []
        for segment in segments[:MAX_FLOAT_SEGMENTS]:
            float_nodes += segment
            yield self._build(best.calibration, float_nodes)

    def _best_calibrated(self) -> QuantisedGraph:
        best, least_damage = None, math.inf
        for done, calibration in enumerate(CALIBRATIONS):
            self.reporter.advance("trying calibrations", done, len(CALIBRATIONS))
            quantised = self._build(calibration, [])
            damage = self.damage(quantised.proto)
            if best is None or damage < least_damage:
                best, least_damage = quantised, damage
        assert best
        return best

    def _segments_by_sensitivity(self, calibration: str) -> list[list[NodeProto]]:
        """Cut the layers into segments, and put first the one that helps most in floating point."""
        segments, remaining_damages = [], []
        for done, indices in enumerate(np.array_split(range(len(self.nodes)), SEGMENTS)):
            self.reporter.advance("finding sensitive layers", done, SEGMENTS)
            segment = [self.nodes[index] for index in indices]
            segments.append(segment)
            remaining_damages.append(self.damage(self._build(calibration, segment).proto))
        return [segments[index] for index in np.argsort(remaining_damages)]

    def _build(self, calibration: str, float_nodes: Sequence[NodeProto]) -> QuantisedGraph:
        float_nodes = [*self.always_float, *float_nodes]
        float_names = [node.name for node in float_nodes]
        clipped = CALIBRATIONS[calibration]
        ranges = {
            name: np.quantile(values, [clipped, 1 - clipped])
            for name, values in self.samples.items()
        }
        proto = self._with_rounded_weights(float_names)
        proto = _run_quantiser(proto, ranges, float_names, self.example)
        _pack_large_matrices(proto.graph)
        float_convolutions = {node.name for node in float_nodes if node.op_type == "Conv"}
        return QuantisedGraph(proto, calibration, len(float_convolutions))

    def _with_rounded_weights(self, float_names: list[str]) -> ModelProto:
        """Return a copy of the graph with rounded weights in all but the named convolutions."""
        replacements: dict[str, np.ndarray] = {}
        for node_name, tensors in self.rounded_weights.items():
            if node_name not in float_names:
                replacements |= tensors
        proto = copy.deepcopy(self.proto)
        for tensor in proto.graph.initializer:
            if tensor.name in replacements:
                tensor.CopyFrom(numpy_helper.from_array(replacements[tensor.name], tensor.name))
        return proto


def _observe(
    proto: ModelProto,
    nodes: Sequence[NodeProto],
    inputs: np.ndarray,
    threads: int,
    reporter: Reporter,
) -> tuple[dict[str, np.ndarray], dict[str, ChannelStatistics]]:
    """Run the graph on `inputs`, and watch the tensors that go into and come out of `nodes`.

    Return a sample of each one's values, and the statistics of those that a convolution takes.
    ONNX Runtime's own percentile calibration would keep all the values in memory.
    """
    samples: dict[str, list[np.ndarray]] = {}
    for node in nodes:
        samples[node.input[0]] = []
        samples[node.output[0]] = []
    names = list(samples)
    convolution_inputs = {node.input[0] for node in nodes if node.op_type == "Conv"}
    statistics: dict[str, ChannelStatistics] = {}

    exposed = copy.deepcopy(proto)
    exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    runner = session(exposed.SerializeToString(), threads)
    generator = np.random.default_rng(0)
    samples_per_image = min(MAX_SAMPLES_PER_TENSOR, MAX_SAMPLES // len(names)) // len(inputs)
    for done, image in enumerate(inputs, 1):
        tensors = runner.run(names, {proto.graph.input[0].name: image[None]})
        for name, tensor in zip(names, tensors, strict=True):
            samples[name].append(generator.choice(tensor.ravel(), samples_per_image))
            if name in convolution_inputs:
                if name not in statistics:
                    statistics[name] = ChannelStatistics(channels=tensor.shape[1])
                statistics[name].add(tensor[0], generator)
        reporter.advance("calibrating", done, len(inputs))
    # Each list is dropped as it is joined, so that the values are never in memory twice.
    return {name: np.concatenate(samples.pop(name)) for name in names}, statistics


def _round_convolutions(
    proto: ModelProto, nodes: Sequence[NodeProto], statistics: dict[str, ChannelStatistics]
) -> dict[str, dict[str, np.ndarray]]:
    """Return a new weight and bias for each convolution, by the node's name and then their own.

    A convolution with groups, or without a weight and a bias of its own, is left to the quantiser.
    """
    stored = {tensor.name: tensor for tensor in proto.graph.initializer}
    uses: Counter[str] = Counter()
    for node in proto.graph.node:
        uses.update(node.input)
    rounded = {}
    for node in nodes:
        if node.op_type != "Conv" or len(node.input) != 3:
            continue
        input_name, weight_name, bias_name = node.input
        if not all(name in stored and uses[name] == 1 for name in (weight_name, bias_name)):
            continue
        weight = numpy_helper.to_array(stored[weight_name])
        bias = numpy_helper.to_array(stored[bias_name])
        has_groups = weight.shape[1] != statistics[input_name].channels
        if not has_groups:
            weight, bias = round_weights(weight, bias, statistics[input_name])
            rounded[node.name] = {weight_name: weight, bias_name: bias}
    return rounded


class _OneExample(quantization.CalibrationDataReader):  # type: ignore[misc]
    """Feeds the calibration pass that the quantiser insists on. Our ranges replace its results."""

    def __init__(self, feed: dict[str, np.ndarray]) -> None:
        self.feeds = iter([feed])

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self.feeds, None)


def _run_quantiser(
    proto: ModelProto, ranges: dict[str, np.ndarray], float_names: list[str], example: np.ndarray
) -> ModelProto:
    """Return the graph in int8, but for the named nodes. `ranges` are (low, high), by tensor."""
    overrides = {
        name: [{"rmin": np.array(low, np.float32), "rmax": np.array(high, np.float32)}]
        for name, (low, high) in ranges.items()
    }
    with tempfile.TemporaryDirectory() as folder, quietly():
        source = Path(folder, "float.onnx")
        target = Path(folder, "int8.onnx")
        onnx.save(proto, source)
        quantization.quantize_static(
            source,
            target,
            _OneExample({proto.graph.input[0].name: example}),
            op_types_to_quantize=list(QUANTISED_OPERATORS),
            nodes_to_exclude=float_names,
            per_channel=True,
            reduce_range=True,  # 7 bits for weights
            activation_type=quantization.QuantType.QUInt8,
            extra_options={"TensorQuantOverrides": overrides},
        )
        return onnx.load(target)


def _pack_large_matrices(graph: onnx.GraphProto) -> None:
    """Store the largest matrices in 8 bits, with a scale for each row.

    That only makes the file smaller. They are unpacked on loading, and used in floating point.
    """
    for tensor in list(graph.initializer):
        is_float_matrix = tensor.data_type == onnx.TensorProto.FLOAT and len(tensor.dims) <= 3
        if not is_float_matrix or math.prod(tensor.dims) < MIN_PACKED_VALUES:
            continue
        name = tensor.name
        values = numpy_helper.to_array(tensor)
        scales = np.abs(values).max(-1, keepdims=True).clip(1e-12) / 127
        steps = (values / scales).round().astype(np.int8)
        tensor.CopyFrom(numpy_helper.from_array(steps, f"{name}.int8"))
        graph.initializer.append(numpy_helper.from_array(scales, f"{name}.scales"))
        cast = helper.make_node(
            "Cast", [f"{name}.int8"], [f"{name}.steps"], to=onnx.TensorProto.FLOAT
        )
        rescale = helper.make_node("Mul", [f"{name}.steps", f"{name}.scales"], [name])
        graph.node.insert(0, cast)
        graph.node.insert(1, rescale)
