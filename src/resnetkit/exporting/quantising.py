"""Making int8 versions of a graph, from the fastest to the most careful.

ONNX Runtime's quantiser rewrites the graph. This module gives it better ranges for the activations
and better rounded weights than it would find itself, and chooses which layers to leave out.

Weights take 7 bits. A processor without VNNI adds pairs of products in 16 bits, which 8-bit weights
overflow, so a file with those would pass its check on one machine and answer wrongly on another.

A layer that is left out computes in floating point, but its weights are still *packed*: stored in 8
bits, and unpacked on loading. The last stage has three quarters of a ResNet's weights, and is often
the one to leave out, so otherwise the file would more than double.
"""

import copy
import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, helper, numpy_helper

from resnetkit.core import host
from resnetkit.core.errors import ResnetkitError
from resnetkit.core.progress import Reporter
from resnetkit.exporting.calibration import Range, calibrate, outputs_of
from resnetkit.exporting.graph import quietly
from resnetkit.exporting.rounding import LEVELS, PACKED_LEVELS, round_weights
from resnetkit.tasks.exportable import Outputs

with host.without_telemetry():
    from onnxruntime import quantization
    from onnxruntime.quantization.calibrate import TensorData

QUANTISED_OPERATORS = ("Conv", "Add", "Relu", "MaxPool")
# Layers stay in floating point in runs of neighbours, which saves converting between them.
SEGMENTS = 6
MAX_FLOAT_SEGMENTS = 3
MIN_PACKED_VALUES = 2048 * 2048  # as in the matrices of CLIP's attention pooling
RoundedWeights = dict[str, dict[str, np.ndarray]]  # by a convolution's name, and then their own


@dataclass(frozen=True)
class QuantisedGraph:
    proto: ModelProto
    method: str  # of calibration
    float_nodes: Sequence[NodeProto]  # besides those that are never quantised
    float_layers: int  # all the convolutions that stay in floating point
    outputs: Outputs  # on the calibration inputs


class Quantiser:
    """Quantises one graph in several ways, after one pass over its calibration `inputs`.

    `damage` says how far a graph's outputs on those inputs are from the floating-point graph's.
    Every choice here goes by those inputs, so that other images can measure the result.
    """

    def __init__(
        self,
        proto: ModelProto,
        inputs: np.ndarray,
        damage: Callable[[Outputs, Outputs], float],
        threads: int,
        reporter: Reporter,
    ) -> None:
        self.proto = proto
        self.inputs = inputs
        self.damage = damage
        self.threads = threads
        self.reporter = reporter

        nodes = [node for node in proto.graph.node if node.op_type in QUANTISED_OPERATORS]
        if not any(node.op_type == "Conv" for node in nodes):
            raise ResnetkitError("This network has no convolution to quantise. Leave out --int8.")
        # Additions after the last layer of another kind are the head's, and not shortcuts.
        body_length = 1 + max(index for index, node in enumerate(nodes) if node.op_type != "Add")
        self.nodes = nodes[:body_length]
        # The first convolution does the most harm in int8, and with three channels is no faster.
        first_convolution = next(node for node in nodes if node.op_type == "Conv")
        self.always_float = [first_convolution, *nodes[body_length:]]

        self.calibration = calibrate(proto, self.nodes, inputs, threads, reporter)
        self.rounded_weights = self._round_convolutions(LEVELS)

    def graphs(self) -> Iterator[QuantisedGraph]:
        """Yield the best-calibrated graph, and then ones with more and more in floating point.

        Only the last has weights that are not packed.
        """
        best = min(self._one_for_each_method(), key=self._damage_to)
        yield best
        # Those whose segment helps most in floating point come first.
        first, *others = sorted(self._one_for_each_segment(best.method), key=self._damage_to)
        yield first
        float_nodes = list(first.float_nodes)
        for other in others[: MAX_FLOAT_SEGMENTS - 1]:
            float_nodes += other.float_nodes
            yield self._build(best.method, tuple(float_nodes))
        yield self._build(best.method, float_nodes, packs=False)

    def _one_for_each_method(self) -> Iterator[QuantisedGraph]:
        methods = self.calibration.ranges
        for done, method in enumerate(methods):
            self.reporter.advance("trying calibrations", done, len(methods))
            yield self._build(method, [])

    def _one_for_each_segment(self, method: str) -> Iterator[QuantisedGraph]:
        """Cut the layers into segments, and yield a graph with each in floating point."""
        for done, indices in enumerate(np.array_split(range(len(self.nodes)), SEGMENTS)):
            self.reporter.advance("finding sensitive layers", done, SEGMENTS)
            yield self._build(method, [self.nodes[index] for index in indices])

    def _damage_to(self, quantised: QuantisedGraph) -> float:
        return self.damage(quantised.outputs, self.calibration.outputs)

    def _build(
        self, method: str, float_nodes: Sequence[NodeProto], packs: bool = True
    ) -> QuantisedGraph:
        excluded = [*self.always_float, *float_nodes]
        float_names = [node.name for node in excluded]
        replacements: dict[str, np.ndarray] = {}
        for node_name, tensors in self.rounded_weights.items():
            if node_name not in float_names:
                replacements |= tensors
        packed_filters = set()
        for node in float_nodes:
            if packs and node not in self.always_float and node.name in self.rounded_weights:
                replacements |= self._weights_to_pack[node.name]
                packed_filters.add(node.input[1])

        proto = _with_tensors(self.proto, replacements)
        proto = _run_quantiser(proto, self.calibration.ranges[method], float_names)
        for tensor in list(proto.graph.initializer):
            if tensor.name in packed_filters:
                _pack(proto.graph, tensor, scaled_axes=(1, 2, 3))
            elif _is_large_matrix(tensor):
                _pack(proto.graph, tensor, scaled_axes=(-1,))
        float_convolutions = {node.name for node in excluded if node.op_type == "Conv"}
        outputs = outputs_of(proto, self.inputs, self.threads)
        return QuantisedGraph(proto, method, float_nodes, len(float_convolutions), outputs)

    @functools.cached_property
    def _weights_to_pack(self) -> RoundedWeights:
        return self._round_convolutions(PACKED_LEVELS)

    def _round_convolutions(self, levels: int) -> RoundedWeights:
        """Return a new weight and bias for each convolution.

        One with groups, or without a weight and a bias of its own, is left to the quantiser.
        """
        stored = {tensor.name: tensor for tensor in self.proto.graph.initializer}
        uses: Counter[str] = Counter()
        for node in self.proto.graph.node:
            uses.update(node.input)
        rounded = {}
        for node in self.nodes:
            if node.op_type != "Conv" or len(node.input) != 3:
                continue
            input_name, weight_name, bias_name = node.input
            if not all(name in stored and uses[name] == 1 for name in (weight_name, bias_name)):
                continue
            weight = numpy_helper.to_array(stored[weight_name])
            bias = numpy_helper.to_array(stored[bias_name])
            statistics = self.calibration.statistics[input_name]
            has_groups = weight.shape[1] != statistics.channels
            if not has_groups:
                weight, bias = round_weights(weight, bias, statistics, levels)
                rounded[node.name] = {weight_name: weight, bias_name: bias}
        return rounded


def _with_tensors(proto: ModelProto, replacements: dict[str, np.ndarray]) -> ModelProto:
    """Return a copy of the graph with other values in the named tensors."""
    proto = copy.deepcopy(proto)
    for tensor in proto.graph.initializer:
        if tensor.name in replacements:
            tensor.CopyFrom(numpy_helper.from_array(replacements[tensor.name], tensor.name))
    return proto


def _run_quantiser(
    proto: ModelProto, ranges: dict[str, Range], float_names: list[str]
) -> ModelProto:
    """Return the graph in int8, but for the named nodes. This may change `proto`."""
    tensors = {
        name: TensorData(lowest=np.float32(span.low), highest=np.float32(span.high))
        for name, span in ranges.items()
    }
    with quietly():
        # `quantize_static` would first calibrate again, and copy the graph several times.
        quantiser = quantization.QDQQuantizer(
            proto,
            per_channel=True,
            reduce_range=True,  # 7 bits for weights
            weight_qType=quantization.QuantType.QInt8,
            activation_qType=quantization.QuantType.QUInt8,
            tensors_range=tensors,
            nodes_to_quantize=[],
            nodes_to_exclude=float_names,
            op_types_to_quantize=list(QUANTISED_OPERATORS),
            extra_options={},
        )
        quantiser.quantize_model()
    quantiser.model.topological_sort()
    return quantiser.model.model


def _is_large_matrix(tensor: onnx.TensorProto) -> bool:
    is_float_matrix = tensor.data_type == onnx.TensorProto.FLOAT and len(tensor.dims) <= 3
    return is_float_matrix and math.prod(tensor.dims) >= MIN_PACKED_VALUES


def _pack(graph: onnx.GraphProto, tensor: onnx.TensorProto, scaled_axes: tuple[int, ...]) -> None:
    """Store `tensor` in 8 bits. Its values along `scaled_axes` share a scale."""
    name = tensor.name
    values = numpy_helper.to_array(tensor)
    scales = np.abs(values).max(scaled_axes, keepdims=True).clip(1e-12) / PACKED_LEVELS
    steps = (values / scales).round().astype(np.int8)
    tensor.CopyFrom(numpy_helper.from_array(steps, f"{name}.int8"))
    graph.initializer.append(numpy_helper.from_array(scales, f"{name}.scales"))
    cast = helper.make_node("Cast", [f"{name}.int8"], [f"{name}.steps"], to=onnx.TensorProto.FLOAT)
    rescale = helper.make_node("Mul", [f"{name}.steps", f"{name}.scales"], [name])
    graph.node.insert(0, cast)
    graph.node.insert(1, rescale)
