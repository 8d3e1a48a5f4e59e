"""Tracing a module into an ONNX graph, and storing the card in it."""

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
    """Silence torch's exporter and ONNX Runtime's quantiser, whose advice is not for our users."""
    disabled_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), host.without_telemetry():
            yield
    finally:
        logging.disable(disabled_level)


def trace(exportable: Exportable) -> onnx.ModelProto:
    """Return the graph of a task's module, with each BatchNorm folded into its convolution."""
    module = folded(exportable.module)
    signature = exportable.signature
    if sum(parameter.nbytes for parameter in module.parameters()) > MAX_BYTES:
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
    _remove_stack_traces(proto.graph)
    return proto


def _remove_stack_traces(graph: onnx.GraphProto) -> None:
    """Remove the exporter's notes, which hold the paths of the machine that it ran on."""
    graph.ClearField("metadata_props")
    for part in (*graph.node, *graph.initializer, *graph.value_info, *graph.input, *graph.output):
        part.ClearField("metadata_props")


def serialise(proto: onnx.ModelProto, card: Card, layers: list[Layer]) -> bytes:
    """Return an export's file. This puts the card and the table of layers into `proto` itself."""
    proto.producer_name = "resnetkit"
    proto.producer_version = VERSION
    table = to_json(LayerTable(LAYERS_FORMAT, layers))
    onnx.helper.set_model_props(proto, {HEADER_KEY: write_header(card), LAYERS_KEY: table})
    return proto.SerializeToString()
