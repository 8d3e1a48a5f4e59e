"""An export, run by ONNX Runtime on the CPU. This imports no torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from resnetkit.core import extras, host
from resnetkit.core.errors import ResnetkitError
from resnetkit.core.files import Versioned, from_json
from resnetkit.results import Layer
from resnetkit.weights.header import HEADER_KEY, read_export_card

LAYERS_KEY = "resnetkit.layers"
LAYERS_FORMAT = 1
ONLY_FATAL_ERRORS = 4  # one of ONNX Runtime's log levels


@dataclass(frozen=True)
class LayerTable(Versioned):
    """An export's metadata under `LAYERS_KEY`, which lets `info` list layers without torch."""

    layers: list[Layer]


def session(content: bytes | str, threads: int) -> Any:
    """Open an ONNX file, given as its bytes or its path, in ONNX Runtime."""
    with host.without_telemetry():
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = ONLY_FATAL_ERRORS
        # Between runs, decoding needs the cores that idle threads would spin on.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        # Memory patterns would keep another block of memory for each shape of input.
        options.enable_mem_pattern = False
        return onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])


class Export:
    """An opened export, with its card."""

    # As for a `Runtime` on the CPU.
    accelerated = False
    prefetch = 0

    def __init__(self, content: bytes | str, source: object, threads: int) -> None:
        """`content` is the file's bytes or its path, and `source` names it in messages."""
        self.source = source
        self.threads = threads
        try:
            self._session = session(content, threads)
        except Exception as error:  # ONNX Runtime's types share no base
            reason = str(error).rpartition(" : ")[2].strip()
            raise ResnetkitError(
                f"{source} is not a whole ONNX file ({reason}). Copy it again."
            ) from error
        metadata = self._session.get_modelmeta().custom_metadata_map
        if HEADER_KEY not in metadata:
            raise ResnetkitError(
                f"{source} has no card, so `resnet export` did not write it. "
                "Export the model again."
            )
        self.card = read_export_card(metadata[HEADER_KEY], source)
        self._layers = metadata.get(LAYERS_KEY)
        # The shapes by name: the input's, then each output's.
        tensors = (*self._session.get_inputs(), *self._session.get_outputs())
        self.shapes: dict[str, list[Any]] = {tensor.name: tensor.shape for tensor in tensors}

    @classmethod
    def read(cls, path: Path, threads: int) -> Self:
        """Open the export at `path`."""
        extras.require("export", path, ["onnxruntime"])
        with path.open("rb") as file:
            # Given bytes, ONNX Runtime keeps them beside the weights. So it gets the path, unless
            # that is not valid Unicode.
            content = str(path) if str(path).isprintable() else file.read()
        return cls(content, path, threads)

    def layers(self) -> list[Layer] | None:
        """Return the table that `info` prints, or None for an early export, which has none."""
        if self._layers is None:
            return None
        try:
            from_json(self._layers, Versioned).require(LAYERS_FORMAT, "layer table", self.source)
            return from_json(self._layers, LayerTable).layers
        except (ValueError, RecursionError) as error:
            raise ResnetkitError(
                f"{self.source} has a damaged table of layers. Copy it again."
            ) from error

    def run(self, pixels: np.ndarray, outputs: Sequence[str]) -> list[np.ndarray]:
        """Return the named outputs for a batch of pixels."""
        input_name = next(iter(self.shapes))
        return self._session.run(list(outputs), {input_name: np.ascontiguousarray(pixels)})

    def misfit(self) -> ResnetkitError:
        """Return the error to raise when the graph's shapes contradict the card."""
        return ResnetkitError(
            f"{self.source} has a graph that does not fit its card. Export the model again."
        )
