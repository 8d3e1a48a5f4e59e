"""Making an export, and checking it against its model before anything is written."""

from dataclasses import dataclass, replace
from typing import Any

import onnx

from resnetkit.backends.onnx import Export
from resnetkit.core.errors import ResnetkitError, counted
from resnetkit.core.progress import Reporter
from resnetkit.data.dataset import UNSPLIT, Split
from resnetkit.exporting import graph
from resnetkit.exporting.quantising import QuantisedGraph, Quantiser
from resnetkit.results import ExportResult
from resnetkit.runtime import Runtime
from resnetkit.tasks import registry
from resnetkit.tasks.splits import fixed_sample
from resnetkit.weights.file import Model

MIN_RELATIVE_ACCURACY = 0.99  # of an int8 export against its model: MLPerf's rule
CALIBRATION_IMAGES = 100
MIN_MEASURED_IMAGES = 20
ADVISED_MEASURED_IMAGES = 200
MAX_MEASURED_IMAGES = 5000
HELD_OUT_SPLITS = ("val", "test")


@dataclass(frozen=True)
class Int8Images:
    """Three sets of images for an int8 export, with none in common."""

    calibration: Split
    choosing: Split  # decides which quantised graph is accurate enough
    choosing_name: str
    test: Split | None  # chooses nothing, and is only the last check


class Exporter:
    """Makes the content of an export's file. `runtime` is fp32 on the CPU."""

    def __init__(self, model: Model[Any], runtime: Runtime, reporter: Reporter) -> None:
        torch_side = registry.named(model.card.task).torch_side()
        self.card = model.card
        self.exportable = torch_side.exportable(model, runtime, reporter)
        self.layers = torch_side.cost(model.card)
        self.threads = runtime.threads
        self.reporter = reporter

    def floating(self, splits: dict[str, Split]) -> tuple[bytes, ExportResult]:
        """Return the export in floating point. With no `splits`, made-up images check it."""
        proto, result = self._trace_and_verify(splits)
        return graph.serialise(proto, self.card, self.layers), result

    def int8(self, splits: dict[str, Split]) -> tuple[bytes, ExportResult]:
        """Return the fastest int8 export that keeps enough accuracy, or refuse if none does."""
        checks = self.exportable.int8_checks()
        images = divide_for_int8(splits)
        proto, _ = self._trace_and_verify(splits)
        inputs = checks.inputs(images.calibration)
        quantiser = Quantiser(proto, inputs, checks.damage, self.threads, self.reporter)

        attempts = []
        for quantised in quantiser.graphs():
            export = self._open(quantised.proto)
            result = checks.measure(export, images.choosing_name, images.choosing)
            attempts.append(_describe_attempt(result, quantised))
            if _is_accurate_enough(result):
                break
            self.reporter.note(f"Too much is lost: {attempts[-1]}.")
        if _is_accurate_enough(result) and images.test is not None:
            result = checks.measure(export, "test", images.test)
            attempts.append(_describe_attempt(result, quantised))
        if not _is_accurate_enough(result):
            raise ResnetkitError(
                f"No int8 form keeps {MIN_RELATIVE_ACCURACY:.0%} of this model's accuracy, so "
                f"nothing was written: {'; '.join(attempts)}. Leave out --int8, or give more "
                "images."
            )

        self._note_weak_check(result)
        card = checks.card_for(quantised.outputs, quantiser.calibration.outputs)
        content = graph.serialise(quantised.proto, card, self.layers)
        result = replace(result, calibration=quantised.method, float_layers=quantised.float_layers)
        return content, result

    def _trace_and_verify(self, splits: dict[str, Split]) -> tuple[onnx.ModelProto, ExportResult]:
        self.reporter.advance("exporting", 0, 1)
        proto = graph.trace(self.exportable)
        first_split = next(iter(splits.values()), None)
        return proto, self.exportable.verify(self._open(proto), first_split)

    def _open(self, proto: onnx.ModelProto) -> Export:
        return Export(graph.serialise(proto, self.card, self.layers), "The export", self.threads)

    def _note_weak_check(self, result: ExportResult) -> None:
        if result.images < ADVISED_MEASURED_IMAGES:
            self.reporter.note(
                f"With {result.images} images the check is coarse. {ADVISED_MEASURED_IMAGES} or "
                "more are better."
            )
        if result.split not in HELD_OUT_SPLITS and not self.card.trained_on:
            self.reporter.note(
                "This model has no record of its training images. If it was trained on these, the "
                "check is too easy: give --data images that it has not seen."
            )


def divide_for_int8(splits: dict[str, Split]) -> Int8Images:
    """Return the images to calibrate on, and others to measure on.

    Calibration draws from the training split, or failing that from the first that there is. A
    validation split then chooses. Without one, the images that calibration leaves do.
    """
    pool_name = next(name for name in ("train", UNSPLIT, *HELD_OUT_SPLITS) if name in splits)
    pool = splits[pool_name]
    if "val" in splits and pool_name != "val":
        for_calibration = fixed_sample(pool, CALIBRATION_IMAGES)
        choosing_name, choosing = "val", splits["val"]
    else:
        for_calibration = fixed_sample(pool, min(CALIBRATION_IMAGES, len(pool) // 2))
        choosing_name, choosing = pool_name, pool.where(~for_calibration)
    if len(choosing) < MIN_MEASURED_IMAGES:
        raise ResnetkitError(
            f"This data leaves {counted(len(choosing), 'image')} to measure int8 on, and it takes "
            f"{MIN_MEASURED_IMAGES}. Give more images."
        )
    test = _limited(splits["test"]) if "test" in splits and pool_name != "test" else None
    return Int8Images(pool.where(for_calibration), _limited(choosing), choosing_name, test)


def _limited(split: Split) -> Split:
    return split.where(fixed_sample(split, MAX_MEASURED_IMAGES))


def _is_accurate_enough(result: ExportResult) -> bool:
    return (result.accuracy or 0) >= MIN_RELATIVE_ACCURACY * (result.source_accuracy or 0)


def _describe_attempt(result: ExportResult, quantised: QuantisedGraph) -> str:
    return (
        f"{result.accuracy:.2%} against {result.source_accuracy:.2%} on {result.images:,} images "
        f"of '{result.split}', with {quantised.float_layers} of its layers in floating point"
    )
