"""Storing a graph's largest matrices in 8 bits. They are unpacked on loading, and multiplied in floating point."""

import math

import numpy as np
import onnx
from onnx import helper, numpy_helper

FEWEST_VALUES = 2048 * 2048  # as in the layers of CLIP's attention pooling


def pack_large_matrices(graph: onnx.GraphProto) -> None:
    """In place, with a scale for each row."""
    for tensor in list(graph.initializer):
        if (
            tensor.data_type != onnx.TensorProto.FLOAT
            or len(tensor.dims) > 3
            or math.prod(tensor.dims) < FEWEST_VALUES
        ):
            continue
        values, name = numpy_helper.to_array(tensor), tensor.name
        scales = np.abs(values).max(-1, keepdims=True).clip(1e-12) / 127
        tensor.CopyFrom(
            numpy_helper.from_array((values / scales).round().astype(np.int8), f"{name}.int8")
        )
        graph.initializer.append(numpy_helper.from_array(scales, f"{name}.scales"))
        graph.node.insert(0, helper.make_node("Mul", [f"{name}.steps", f"{name}.scales"], [name]))
        graph.node.insert(
            0,
            helper.make_node(
                "Cast", [f"{name}.int8"], [f"{name}.steps"], to=onnx.TensorProto.FLOAT
            ),
        )
