"""Making an export, and checking it against its model before anything is written."""

from dataclasses import replace
from typing import Any

import onnx

from resnetkit.backends.onnx import Export
from resnetkit.core.errors import ResnetkitError, counted
from resnetkit.core.progress import Reporter
from resnetkit.data.dataset import UNSPLIT, Split
from resnetkit.exporting import graph, quantising
from resnetkit.results import ExportResult
from resnetkit.runtime import Runtime
from resnetkit.tasks import registry
from resnetkit.tasks.splits import fixed_sample
from resnetkit.weights.file import Model

KEPT_SHARE = 0.99  # of the model's accuracy, for an export in int8: MLPerf's rule
CALIBRATION_IMAGES, MOST_MEASURED, FEWEST_IMAGES, COARSE_UNDER = 100, 5000, 20, 200


class Exporter:
    def __init__(self, model: Model[Any], runtime: Runtime, reporter: Reporter) -> None:
        """`runtime` is fp32 on the CPU."""
        self.card, self.threads, self.reporter = model.card, runtime.threads, reporter
        task = registry.named(model.card.task)
        self.exportable, self.layers = (
            task.torch_side().exportable(model, runtime, reporter),
            task.torch_side().cost(model.card),
        )

    def floating(self, splits: dict[str, Split]) -> tuple[bytes, ExportResult]:
        proto, result = self._verified(splits)
        return graph.serialise(proto, self.card, self.layers), result

    def int8(self, splits: dict[str, Split]) -> tuple[bytes, ExportResult]:
        """The first form that keeps enough accuracy. A test split chooses nothing: it is only the last check."""
        checks = self.exportable.int8_checks()
        calibration, measured_on = divide(splits)
        proto, _ = self._verified(splits)
        inputs = checks.inputs(calibration)
        choosing_split, *confirming_splits = measured_on.items()
        tried = []
        for candidate in quantising.candidates(
            proto,
            inputs,
            lambda quantised: checks.damage(self._open(quantised), inputs),
            self.threads,
            self.reporter,
        ):
            export = self._open(candidate.proto)
            result = checks.measure(export, *choosing_split)
            tried.append(_figures(result, candidate))
            if _keeps_enough(result):
                for split in confirming_splits:
                    result = checks.measure(export, *split)
                    tried.append(_figures(result, candidate))
                break
            self.reporter.note(f"Too much is lost: {tried[-1]}.")
        if not _keeps_enough(result):
            raise ResnetkitError(
                f"No int8 form keeps {KEPT_SHARE:.0%} of this model's accuracy, so nothing was written: "
                f"{'; '.join(tried)}. Leave out --int8, or give more images."
            )
        if result.images < COARSE_UNDER:
            self.reporter.note(
                f"With {result.images} images the check is coarse. {COARSE_UNDER} or more are better."
            )
        if result.split not in ("val", "test") and not self.card.trained_on:
            self.reporter.note(
                "This model has no record of its training images. If it was trained on these, the check is too "
                "easy: give --data images that it has not seen."
            )
        result = replace(
            result, calibration=candidate.calibration, float_layers=candidate.float_layers
        )
        return graph.serialise(
            candidate.proto, checks.card_for(export, inputs), self.layers
        ), result

    def _verified(self, splits: dict[str, Split]) -> tuple[onnx.ModelProto, ExportResult]:
        self.reporter.advance("exporting", 0, 1)
        proto = graph.trace(self.exportable)
        return proto, self.exportable.verify(self._open(proto), next(iter(splits.values()), None))

    def _open(self, proto: onnx.ModelProto) -> Export:
        return Export(graph.serialise(proto, self.card, self.layers), "The export", self.threads)


def divide(splits: dict[str, Split]) -> tuple[Split, dict[str, Split]]:
    """The images to calibrate on, and others to measure on: the first split chooses, and any second one confirms."""
    name = next(name for name in ("train", UNSPLIT, "val", "test") if name in splits)
    pool = splits[name]
    others: dict[str, Split] = {
        key: splits[key] for key in ("val", "test") if key in splits and key != name
    }
    chosen = fixed_sample(
        pool, CALIBRATION_IMAGES if "val" in others else min(CALIBRATION_IMAGES, len(pool) // 2)
    )
    if "val" not in others:
        others = {name: pool.where(~chosen), **others}
    if (count := len(next(iter(others.values())))) < FEWEST_IMAGES:
        raise ResnetkitError(
            f"This data leaves {counted(count, 'image')} to measure int8 on, and it takes {FEWEST_IMAGES}. "
            "Give more images."
        )
    return pool.where(chosen), {
        key: split.where(fixed_sample(split, MOST_MEASURED)) for key, split in others.items()
    }


def _keeps_enough(result: ExportResult) -> bool:
    return (result.accuracy or 0) >= KEPT_SHARE * (result.source_accuracy or 0)


def _figures(result: ExportResult, candidate: quantising.Candidate) -> str:
    return (
        f"{result.accuracy:.2%} against {result.source_accuracy:.2%} on {result.images:,} images of '{result.split}', "
        f"with {candidate.float_layers} of its layers in floating point"
    )
