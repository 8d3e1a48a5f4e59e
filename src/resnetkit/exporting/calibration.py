"""One pass of a floating-point graph over the calibration images, and the ranges that it gives.

ONNX Runtime's own calibration would keep every value in memory, or know only the extremes.
"""

import copy
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import ModelProto, NodeProto

from resnetkit.backends.onnx import session
from resnetkit.core.progress import Reporter
from resnetkit.data.workers import chunks
from resnetkit.exporting.rounding import ChannelStatistics
from resnetkit.tasks.exportable import Outputs

STEPS = 255  # into which 8 bits divide an activation's range
# The ranges that are tried for each activation, as the fraction of values clipped at either end.
CLIPPED_FRACTIONS = (1e-2, 3e-3, 1e-3, 3e-4, 1e-4, 3e-5, 1e-5, 0)
# How many of the activations' values are kept to find those ranges, over all calibration images.
MAX_SAMPLES_PER_TENSOR = 500_000
MAX_SAMPLES = 10**8
BATCH_SIZE = 4  # small, since all of a batch's activations are in memory at once


@dataclass(frozen=True)
class Range:
    low: float
    high: float


@dataclass(frozen=True)
class Calibration:
    """What the floating-point graph computed on the calibration images, by the tensors' names."""

    ranges: dict[str, dict[str, Range]]  # first by the name of one of METHODS
    statistics: dict[str, ChannelStatistics]  # of the tensors that a convolution takes
    outputs: Outputs


def calibrate(
    proto: ModelProto,
    nodes: Sequence[NodeProto],
    inputs: np.ndarray,
    threads: int,
    reporter: Reporter,
) -> Calibration:
    """Run the graph on `inputs`, and watch the tensors that go into and come out of `nodes`."""
    after_relu = _tensors_only_for_relu(proto)
    watched: set[str] = set()
    for node in nodes:
        watched.update(after_relu.get(name, name) for name in (*node.input, *node.output))
    watched -= {tensor.name for tensor in proto.graph.initializer}
    convolution_inputs = {node.input[0] for node in nodes if node.op_type == "Conv"}
    batches = chunks(len(inputs), BATCH_SIZE)
    samples_per_batch = min(MAX_SAMPLES_PER_TENSOR, MAX_SAMPLES // len(watched)) // len(batches)

    output_names = [output.name for output in proto.graph.output]
    exposed = copy.deepcopy(proto)
    extra_names = sorted(watched.difference(output_names))
    exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in extra_names)
    runner = session(exposed.SerializeToString(), threads)

    generator = np.random.default_rng(0)
    samples = defaultdict(list)
    extremes: dict[str, list[float]] = defaultdict(list)
    outputs = defaultdict(list)
    statistics: dict[str, ChannelStatistics] = {}
    for batch in batches:
        # This must stay alive: some releases of ONNX Runtime return the input without owning it.
        batch_inputs = inputs[batch]
        tensors = runner.run(None, {proto.graph.input[0].name: batch_inputs})
        for name, tensor in zip(output_names + extra_names, tensors, strict=True):
            if name in output_names:
                outputs[name].append(tensor)
            if name in watched:
                samples[name].append(_sample(tensor, samples_per_batch, generator))
                extremes[name] += [tensor.min(), tensor.max()]
            if name in convolution_inputs:
                if name not in statistics:
                    statistics[name] = ChannelStatistics(channels=tensor.shape[1])
                statistics[name].add(tensor, generator)
        reporter.advance("calibrating", batch.stop, len(inputs))

    ranges: dict[str, dict[str, Range]] = defaultdict(dict)
    for name, parts in samples.items():
        # The sample would miss the rarest values, so the two extremes are added to it.
        values = np.concatenate([*parts, [min(extremes[name]), max(extremes[name])]])
        for method, find_range in METHODS.items():
            ranges[method][name] = find_range(values)
    for by_tensor in ranges.values():
        for before, after in after_relu.items():
            if after in by_tensor:
                by_tensor[before] = by_tensor[after]
    joined_outputs = {name: np.concatenate(parts) for name, parts in outputs.items()}
    return Calibration(ranges, statistics, joined_outputs)


def outputs_of(proto: ModelProto, inputs: np.ndarray, threads: int) -> Outputs:
    """Run a graph on `inputs`, and return all its outputs."""
    runner = session(proto.SerializeToString(), threads)
    outputs = defaultdict(list)
    for batch in chunks(len(inputs), BATCH_SIZE):
        tensors = runner.run(None, {proto.graph.input[0].name: inputs[batch]})
        for output, tensor in zip(proto.graph.output, tensors, strict=True):
            outputs[output.name].append(tensor)
    return {name: np.concatenate(parts) for name, parts in outputs.items()}


def least_error_range(values: np.ndarray) -> Range:
    """Return the range in which 8 bits hold `values` with the least squared error.

    A narrower range has finer steps, but clips more values.
    """
    values = np.sort(values)
    rounded_count = np.count_nonzero(values)  # zero is always one of the steps
    errors = {}
    for fraction in CLIPPED_FRACTIONS:
        first = int(fraction * len(values))
        last = len(values) - 1 - first
        low, high = float(values[first]), float(values[last])
        clipping = np.square(values[:first] - low).sum() + np.square(values[last:] - high).sum()
        step = (max(high, 0) - min(low, 0)) / STEPS
        rounding = rounded_count * step**2 / 12  # the variance of a uniform error
        errors[Range(low, high)] = clipping + rounding
    return min(errors, key=errors.__getitem__)


def whole_range(values: np.ndarray) -> Range:
    """Return the range that clips nothing. Some networks depend on their rare large values."""
    return Range(float(values.min()), float(values.max()))


METHODS = {"least squared error": least_error_range, "whole range": whole_range}


def _tensors_only_for_relu(proto: ModelProto) -> dict[str, str]:
    """Return each tensor that only a ReLU takes, with that ReLU's output.

    Such a tensor needs no range of its own, since its negative values are dropped anyway.
    """
    relu_outputs = {}
    other_uses = {output.name for output in proto.graph.output}
    for node in proto.graph.node:
        if node.op_type == "Relu":
            relu_outputs[node.input[0]] = node.output[0]
        else:
            other_uses.update(node.input)
    other_uses.update(relu_outputs.values())  # so that no entry leads to another
    return {name: output for name, output in relu_outputs.items() if name not in other_uses}


def _sample(tensor: np.ndarray, count: int, generator: np.random.Generator) -> np.ndarray:
    """Return at most `count` of a tensor's values, at even steps from a random start."""
    stride = math.ceil(tensor.size / count)
    while math.gcd(stride, tensor.size) > 1:  # it would keep to some columns of the maps
        stride += 1
    return tensor.ravel()[generator.integers(stride) :: stride].copy()
