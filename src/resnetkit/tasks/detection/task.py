"""The tasks `detect`, `segment` and `localize`. What needs torch is in `torch_side.py`."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from importlib import resources
from typing import TYPE_CHECKING, Any

from resnetkit.backends.onnx import Export
from resnetkit.config.card import Card, Design
from resnetkit.core.errors import NoMasks, ResnetkitError, choose, counted
from resnetkit.core.progress import Reporter
from resnetkit.data.dataset import Dataset, LabelKind
from resnetkit.data.pictures import InputPreview
from resnetkit.results import Evaluation, Findings, Prediction
from resnetkit.tasks import recall
from resnetkit.tasks.detection.outputs import (
    CocoResults,
    Drawings,
    MaskTable,
    ObjectTable,
    dataset_writer,
)
from resnetkit.tasks.detection.predictor import (
    DEFAULT_MIN_SCORE,
    SCALES,
    SEGMENT,
    SINGLE_SCALE,
    ExportedDetector,
    ObjectPredictor,
    counts_text,
)
from resnetkit.tasks.detection.preview import box_preview
from resnetkit.tasks.detection.recipes import RECIPES, BoxRecipe
from resnetkit.tasks.outputs import WriterFactory
from resnetkit.tasks.predictor import CENTER, Member, TestOptions, TorchModel, parse_tiles
from resnetkit.tasks.protocol import Task

if TYPE_CHECKING:
    from resnetkit.tasks.detection.torch_side import BoxTorchSide

OUTPUTS: dict[str, WriterFactory] = {
    "draw": Drawings,
    "coco": CocoResults,
    "csv": ObjectTable,
    "dataset": dataset_writer,
}


class BoxTask(Task):
    """What the three tasks have in common."""

    label_kind = LabelKind.BOXES
    recipe_type = BoxRecipe
    recipes = RECIPES
    model_noun = "a model for boxes"
    family = "boxes"
    outputs = OUTPUTS
    designs: Sequence[Design]  # that its networks may have
    localizes = False

    def torch_side(self) -> "BoxTorchSide":
        from resnetkit.tasks.detection.torch_side import DetectorTorchSide, LocalizerTorchSide

        return LocalizerTorchSide(self) if self.localizes else DetectorTorchSide(self)

    def check_card(self, card: Card) -> None:
        settings = card.detection
        if settings is None or card.preprocessing.resize != "whole":
            raise ValueError("its task does not fit its other parts")
        if settings.design not in self.designs:
            raise ValueError("its task does not fit its design")
        if card.spec.stem == "whitening":
            raise ValueError("its architecture cannot be a backbone")
        if settings.design == "pyramid" and settings.pyramid_stages > len(card.spec.blocks):
            raise ValueError("its pyramid has more levels than its architecture has stages")
        if card.is_detr and not settings.crop_architecture and self.label_kind is LabelKind.MASKS:
            raise ValueError("a DETR has masks only once it is fine-tuned")
        if settings.category_ids and len(settings.category_ids) != len(card.classes):
            raise ValueError("it needs one category id for each class")

    def preview(self, dataset: Dataset, short_side: int | None) -> InputPreview:
        return box_preview(dataset, self.localizes)

    def describe(self, prediction: Prediction, ranked: bool) -> Iterator[str]:
        yield f"{prediction.path}: {counts_text(prediction.counts or {}) or 'no objects'}"
        for detection in prediction.objects or ():
            box = ", ".join(f"{value:.0f}" for value in detection.box)
            area = "" if detection.area is None else f", {detection.area:,} px"
            yield f"  {detection.label} {detection.score:.1%} at {box}{area}"

    def report(self, result: Evaluation, findings: Findings) -> tuple[str, dict[str, Any]]:
        template = resources.files(__package__).joinpath("report.html").read_text(encoding="utf-8")
        present = [score for score in result.per_class if score.images]
        weakest_first = sorted(present, key=lambda score: score.ap50 or 0)
        # The stored results of early runs have no operating point of their own.
        points = {point.min_score: point for point in findings.operating_points}
        point = result.operating_point or points.get(DEFAULT_MIN_SCORE)
        return template, {
            "classes": weakest_first,
            "chosen": point,
            "mistake_summary": list(_mistake_summary(result)),
        }


class Detect(BoxTask):
    """A box for every object."""

    name = "detect"
    designs = ("pyramid", "conv4", "detr")
    error_title = "Regions with a wrong class (training); 1 - mAP"

    def predictor(self, members: Sequence[Member], options: TestOptions) -> ObjectPredictor:
        options = _parse_options(options)
        is_plain = len(members) == 1 and options.protocol == SINGLE_SCALE and not options.refine
        if not is_plain and any(member.card.is_detr for member in members):
            raise ResnetkitError(
                "A DETR runs alone and at one scale. Leave out --ensemble, --protocol and "
                "--refine, or train with --set design=pyramid."
            )
        if isinstance(members[0], Export) and is_plain:
            has_masks = self.label_kind is LabelKind.MASKS
            return ExportedDetector(members[0], has_masks, options.tiles)
        models = _refuse_exports(members)  # before torch is imported, as it may not be installed
        return self.torch_side().predictor(models, options)

    def score(self, result: Evaluation) -> float:
        return result.map or 0

    def score_text(self, result: Evaluation) -> str:
        if result.map is None:
            return counted(result.false_alarms or 0, "false alarm")
        text = f"{result.map:.1%} mAP, {result.map50:.1%} mAP@.5"
        if result.mask_map is not None:
            text += f", {result.mask_map:.1%} mask mAP"
        return text

    def summary(self, result: Evaluation, images: str) -> Iterator[str]:
        point = result.operating_point
        if point and result.map is None:
            alarms = self.score_text(result)
            yield f"At a minimum score of {point.min_score} it gives {alarms} on {images}."
            yield from _mistake_summary(result)
            yield "They have no objects, so there is no mAP."
            return
        if point:
            text = f"it finds {point.recall:.0%} of the objects"
            if point.precision is not None:
                text += f", and {point.precision:.0%} of its boxes are right"
            yield f"At a minimum score of {point.min_score} {text}."
        yield from _mistake_summary(result)
        yield f"mAP {result.map:.2%}, mAP@.5 {result.map50:.2%}, on {images}."
        if result.tiled:
            yield f"{result.tiled:,} of them went through the network in overlapping tiles."
        yield (
            f"By PASCAL VOC's rules: {result.voc_11_point:.2%} at 11 points, "
            f"{result.voc_all_point:.2%} at all."
        )
        if result.mask_map is not None:
            yield f"Masks: mAP {result.mask_map:.2%}, mAP@.5 {result.mask_map50:.2%}."


class Segment(Detect):
    """A box and a mask for every object."""

    name = SEGMENT
    label_kind = LabelKind.MASKS
    outputs = OUTPUTS | {
        "csv": MaskTable,
        "dataset": functools.partial(dataset_writer, default_format="coco"),
    }

    def open_for_scoring(self, read: Callable[[LabelKind], Dataset], reporter: Reporter) -> Dataset:
        try:
            return read(LabelKind.MASKS)
        except NoMasks:
            dataset = read(LabelKind.BOXES)
            reporter.note(f"{dataset.path} has no masks, so only the boxes are scored.")
            return dataset


class Localize(BoxTask):
    """Appendix C: five guesses at an image's class, and one box for each."""

    name = "localize"
    designs = ("per-class",)
    localizes = True

    def predictor(self, members: Sequence[Member], options: TestOptions) -> ObjectPredictor:
        options = _parse_options(options)
        if options.refine:
            raise ResnetkitError(
                "A localizer's R-CNN refines its boxes already. Leave out --refine."
            )
        if isinstance(options.tiles, int):
            raise ResnetkitError(
                "A localizer looks for the main object of the whole image. Leave out --tiles."
            )
        models = _refuse_exports(members)
        return self.torch_side().predictor(models, options)

    def score(self, result: Evaluation) -> float:
        return 1 - (result.top5_error or 0)

    def score_text(self, result: Evaluation) -> str:
        return f"{result.top5_error:.1%} top-5 localization error"

    def summary(self, result: Evaluation, images: str) -> Iterator[str]:
        yield f"Top-5 localization error {result.top5_error:.2%}, on {images}."
        yield (
            f"Given the true class it is {result.true_class_error:.2%}, "
            f"and {result.rpn_error:.2%} by the RPN alone."
        )


def _mistake_summary(result: Evaluation) -> Iterator[str]:
    """Yield a detector's mistakes for each image, and its weakest class."""
    if not (result.misses_interval and result.false_alarms_interval):
        return  # it is a localizer's result, or that of an earlier release

    def with_interval(mean: float | None, noun: str, interval: tuple[float, float]) -> str:
        return f"{mean:.2f} {noun} (95% interval {interval[0]:.2f} to {interval[1]:.2f})"

    text = with_interval(
        result.false_alarms_per_image, "false alarms", result.false_alarms_interval
    )
    if result.any_class_recall is None:
        yield f"An image has on average {text}."
        return
    misses = with_interval(result.misses_per_image, "misses", result.misses_interval)
    yield f"An image has on average {misses} and {text}."
    if len(result.per_class) > 1:
        yield f"Whatever the class, {result.any_class_recall:.0%} of the objects get a box."
    yield from recall.summary(result.per_class)


def _parse_options(options: TestOptions) -> TestOptions:
    """Return the options with a protocol that is in `SCALES`, and `--tiles` parsed."""
    protocol = options.protocol.lower().replace(CENTER, SINGLE_SCALE)
    return replace(
        options,
        protocol=choose("protocol for boxes", protocol, list(SCALES)),
        tiles=parse_tiles(options.tiles),
    )


def _refuse_exports(members: Sequence[Member]) -> list[TorchModel]:
    """Return the members, provided that they all have PyTorch weights."""
    models = [member for member in members if isinstance(member, TorchModel)]
    if len(models) < len(members):
        raise ResnetkitError(
            "An exported detector runs alone, at one scale and without --refine. "
            "Give the model that it came from."
        )
    return models
