"""Tracing a module into an ONNX graph."""

import contextlib
import logging
import warnings
from collections.abc import Iterator

import onnx
import torch

from resnetkit.backends.eager import folded
from resnetkit.backends.onnx import LAYERS_FORMAT, LAYERS_KEY, LayerTable
from resnetkit.config.card import Card
from resnetkit.core import host
from resnetkit.core.errors import ResnetkitError
from resnetkit.core.files import to_json
from resnetkit.core.version import VERSION
from resnetkit.results import Layer
from resnetkit.tasks.exportable import Exportable
from resnetkit.weights.header import HEADER_KEY, write_header

OPSET = 18
MAX_BYTES = 2 * 10**9  # protobuf cannot hold 2 GiB


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """The exporter and the quantiser log advice that is meant for their callers, not for ours."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), host.without_telemetry():
            yield
    finally:
        logging.disable(before)


def trace(exportable: Exportable) -> onnx.ModelProto:
    module, signature = folded(exportable.module), exportable.signature
    if 4 * sum(parameter.numel() for parameter in module.parameters()) > MAX_BYTES:
        raise ResnetkitError(
            f"This model is over the {MAX_BYTES // 10**9} GB that one ONNX file can hold."
        )
    with quietly():
        program = torch.onnx.export(
            module,
            (signature.example,),
            input_names=[signature.input],
            output_names=list(signature.outputs),
            dynamic_shapes=(signature.free_axes,),
            opset_version=OPSET,
            verbose=False,
        )
    assert program is not None
    proto: onnx.ModelProto = program.model_proto
    graph = proto.graph
    # The exporter notes stack traces, which hold the paths of the machine that it ran on.
    for part in (
        graph,
        *graph.node,
        *graph.initializer,
        *graph.value_info,
        *graph.input,
        *graph.output,
    ):
        part.ClearField("metadata_props")
    return proto


def serialise(proto: onnx.ModelProto, card: Card, layers: list[Layer]) -> bytes:
    proto.producer_name, proto.producer_version = "resnetkit", VERSION
    table = to_json(LayerTable(LAYERS_FORMAT, layers))
    onnx.helper.set_model_props(proto, {HEADER_KEY: write_header(card), LAYERS_KEY: table})
    return proto.SerializeToString()
