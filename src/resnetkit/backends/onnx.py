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

LAYERS_KEY, LAYERS_FORMAT = "resnetkit.layers", 1
ONLY_FATAL_ERRORS = 4


@dataclass(frozen=True)
class LayerTable(Versioned):
    """What an export's metadata holds under `LAYERS_KEY`. Counting them on the network would take torch."""

    layers: list[Layer]


def session(content: bytes | str, threads: int) -> Any:
    """`content` is a file's bytes, or its path."""
    with host.without_telemetry():
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, ONLY_FATAL_ERRORS
        options.add_session_config_entry(
            "session.force_spinning_stop", "1"
        )  # between runs, decoding needs the cores
        options.enable_mem_pattern = (
            False  # it would keep another block of memory for each shape of input
        )
        return onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])


class Export:
    accelerated, prefetch = False, 0  # as for a `Runtime` on the CPU

    def __init__(self, content: bytes | str, source: object, threads: int) -> None:
        """`source` names the file in messages."""
        self.source, self.threads = source, threads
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
                f"{source} has no card, so `resnet export` did not write it. Export the model again."
            )
        self.card = read_export_card(metadata[HEADER_KEY], source)
        self._layers = metadata.get(LAYERS_KEY)
        ends = (*self._session.get_inputs(), *self._session.get_outputs())
        self.shapes: dict[str, list[Any]] = {
            end.name: end.shape for end in ends
        }  # the input's, then each output's

    @classmethod
    def read(cls, path: Path, threads: int) -> Self:
        extras.require("export", path, ["onnxruntime"])
        with path.open("rb") as file:
            # Given bytes, ONNX Runtime keeps them beside the weights. But it cannot take a path that is not Unicode.
            return cls(str(path) if str(path).isprintable() else file.read(), path, threads)

    def layers(self) -> list[Layer] | None:
        """The table that `info` prints. Early exports have none."""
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
        return self._session.run(
            list(outputs), {next(iter(self.shapes)): np.ascontiguousarray(pixels)}
        )

    def misfit(self) -> ResnetkitError:
        return ResnetkitError(
            f"{self.source} has a graph that does not fit its card. Export the model again."
        )
