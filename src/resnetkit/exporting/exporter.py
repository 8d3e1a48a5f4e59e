"""Making an export, and checking it against its model before anything is written."""

import statistics
import time
from dataclasses import dataclass, replace
from typing import Any

import onnx

from resnetkit.backends.onnx import Export
from resnetkit.config import training_record
from resnetkit.core.errors import ResnetkitError, counted
from resnetkit.core.progress import Reporter
from resnetkit.data.checks import hashes
from resnetkit.data.dataset import UNLABELLED, UNSPLIT, Split
from resnetkit.exporting import graph
from resnetkit.exporting.quantising import QuantisedGraph, Quantiser
from resnetkit.results import ExportResult
from resnetkit.runtime import Runtime
from resnetkit.tasks import registry
from resnetkit.tasks.exportable import Int8Checks
from resnetkit.tasks.splits import fixed_sample
from resnetkit.weights.file import Model

MIN_RELATIVE_ACCURACY = 0.99  # of an int8 export against its model: MLPerf's rule
# Without labels the accuracy is estimated, which a model that is never sure would make too easy.
MIN_AGREEMENT = 0.9
CALIBRATION_IMAGES = 100
MIN_MEASURED_IMAGES = 20
ADVISED_MEASURED_IMAGES = 200
MAX_MEASURED_IMAGES = 5000
HELD_OUT_SPLITS = ("val", "test")
MIN_TIMED_RUNS, MAX_TIMED_RUNS = 3, 20
TIMING_SECONDS = 1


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
        content = graph.serialise(self._trace(), self.card, self.layers)
        export = Export(content, "The export", self.threads)
        result = self._verify(export, splits)
        return content, replace(result, latency_ms=self._latency_ms(export))

    def int8(self, splits: dict[str, Split]) -> tuple[bytes, ExportResult]:
        """Return the fastest int8 export that keeps enough accuracy, or refuse if none does."""
        checks = self.exportable.int8_checks()
        if UNLABELLED in splits:
            images = self._divide_unlabelled(splits[UNLABELLED])
        else:
            images = divide_for_int8(splits)
        proto = self._trace()
        self._verify(self._open(proto), splits)
        inputs = checks.inputs(images.calibration)
        quantiser = Quantiser(proto, inputs, checks.damage, self.threads, self.reporter)

        attempts = []
        for quantised in quantiser.graphs():
            export = self._open(quantised.proto)
            result = _measure(checks, export, images)
            attempts.append(_describe_attempt(result, quantised))
            if _is_accurate_enough(result):
                break
            self.reporter.note(f"This form of int8 keeps too little: {attempts[-1]}.")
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
        return content, replace(result, latency_ms=self._latency_ms(export))

    def _divide_unlabelled(self, photos: Split) -> Int8Images:
        """Measure on photos that the model has not learnt, if there are enough of those."""
        is_learnt = hashes.among(photos, training_record.unpacked(self.card.trained_on))
        learnt, new = photos.where(is_learnt), photos.where(~is_learnt)
        if len(learnt) >= CALIBRATION_IMAGES and len(new) >= ADVISED_MEASURED_IMAGES:
            calibration = learnt.where(fixed_sample(learnt, CALIBRATION_IMAGES))
            return Int8Images(calibration, _limited(new), UNLABELLED, None)
        return replace(divide_for_int8({UNSPLIT: photos}), choosing_name=UNLABELLED)

    def _latency_ms(self, export: Export) -> float:
        """Return the median time that the export takes for one image."""
        pixels, outputs = self.exportable.typical_input(), self.exportable.signature.outputs
        export.run(pixels, outputs)  # a warm-up
        timings: list[float] = []
        for runs in range(1, MAX_TIMED_RUNS + 1):
            started = time.perf_counter()
            export.run(pixels, outputs)
            timings.append(time.perf_counter() - started)
            if runs >= MIN_TIMED_RUNS and sum(timings) > TIMING_SECONDS:
                break
        return 1000 * statistics.median(timings)

    def _trace(self) -> onnx.ModelProto:
        self.reporter.advance("exporting", 0, 1)
        return graph.trace(self.exportable)

    def _verify(self, export: Export, splits: dict[str, Split]) -> ExportResult:
        first_split = next(iter(splits.values()), None)
        return self.exportable.verify(export, first_split)

    def _open(self, proto: onnx.ModelProto) -> Export:
        return Export(graph.serialise(proto, self.card, self.layers), "The export", self.threads)

    def _note_weak_check(self, result: ExportResult) -> None:
        if result.images < ADVISED_MEASURED_IMAGES:
            self.reporter.note(
                f"With {result.images} images the check is coarse. {ADVISED_MEASURED_IMAGES} or "
                "more are better, and those of --unlabelled need no labels."
            )
        if result.split not in (*HELD_OUT_SPLITS, UNLABELLED) and not self.card.trained_on:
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
            f"{MIN_MEASURED_IMAGES}. Give more images. Those of --unlabelled need no labels."
        )
    test = _limited(splits["test"]) if "test" in splits and pool_name != "test" else None
    return Int8Images(pool.where(for_calibration), _limited(choosing), choosing_name, test)


def _limited(split: Split) -> Split:
    return split.where(fixed_sample(split, MAX_MEASURED_IMAGES))


def _measure(checks: Int8Checks, export: Export, images: Int8Images) -> ExportResult:
    if images.choosing_name == UNLABELLED:
        return checks.estimate(export, images.choosing)
    return checks.measure(export, images.choosing_name, images.choosing)


def _is_accurate_enough(result: ExportResult) -> bool:
    if result.split == UNLABELLED and result.agreement < MIN_AGREEMENT:
        return False
    return (result.relative_accuracy or 0) >= MIN_RELATIVE_ACCURACY


def _describe_attempt(result: ExportResult, quantised: QuantisedGraph) -> str:
    if result.split == UNLABELLED:
        kept = f"about {result.relative_accuracy:.1%} of the accuracy"
        kept += f" and {result.agreement:.1%} of the answers"
    else:
        kept = f"{result.accuracy:.2%} against {result.source_accuracy:.2%}"
    return (
        f"{kept} on {result.images:,} images of '{result.split}', with {quantised.float_layers} of "
        "its layers in floating point"
    )
