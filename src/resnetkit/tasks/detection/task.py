"""The tasks `detect`, `segment` and `localize`."""

import functools
from collections.abc import Callable, Iterator, Sequence
from importlib import resources
from typing import TYPE_CHECKING, Any

from resnetkit.backends.onnx import Export
from resnetkit.config.card import Card
from resnetkit.core.errors import NoMasks, ResnetkitError, choose
from resnetkit.core.progress import Reporter
from resnetkit.data.dataset import Dataset, LabelKind
from resnetkit.data.pictures import InputPreview
from resnetkit.results import Evaluation, Findings, Prediction
from resnetkit.tasks.detection import datasets, tiling
from resnetkit.tasks.detection.outputs import CocoResults, Drawings, ObjectTable
from resnetkit.tasks.detection.predictor import (
    MIN_SCORE,
    MULTI_SCALE,
    SINGLE_SCALE,
    ExportedDetector,
    ObjectPredictor,
    as_counts,
)
from resnetkit.tasks.detection.preview import box_preview
from resnetkit.tasks.detection.recipes import RECIPES
from resnetkit.tasks.detection.settings import BoxRecipe
from resnetkit.tasks.predictor import CENTER, Member, TestOptions, TorchModel
from resnetkit.tasks.protocol import Task

if TYPE_CHECKING:
    from resnetkit.tasks.detection.torch_side import BoxTorchSide


class BoxTask(Task):
    label_kind, recipe_type, recipes = LabelKind.BOXES, BoxRecipe, RECIPES
    model_noun, family = "a model for boxes", "boxes"
    outputs = {
        "draw": Drawings,
        "coco": CocoResults,
        "csv": ObjectTable,
        "dataset": datasets.writer,
    }  # noqa: RUF012
    designs: Sequence[str]

    def torch_side(self) -> "BoxTorchSide":
        from resnetkit.tasks.detection.torch_side import DetectorTorchSide, LocalizerTorchSide

        return LocalizerTorchSide(self) if "per-class" in self.designs else DetectorTorchSide(self)

    def check_card(self, card: Card) -> None:
        if card.detection is None or card.preprocessing.resize != "whole":
            raise ValueError("its task does not fit its other parts")
        if card.detection.design not in self.designs:
            raise ValueError("its task does not fit its design")
        if card.spec.stem == "whitening":
            raise ValueError("its architecture cannot be a backbone")
        if card.detection.design == "pyramid" and card.detection.pyramid_stages > len(
            card.spec.blocks
        ):
            raise ValueError("its pyramid has more levels than its architecture has stages")
        if len(card.detection.category_ids or card.classes) != len(card.classes):
            raise ValueError("it needs one category id for each class")

    def preview(self, dataset: Dataset, short_side: int | None) -> InputPreview:
        return box_preview(dataset, localizes="per-class" in self.designs)

    def describe(self, prediction: Prediction, ranked: bool) -> Iterator[str]:
        yield f"{prediction.path}: {as_counts(prediction.counts or {}) or 'no objects'}"
        for one in prediction.objects or ():
            yield f"  {one.label} {one.score:.1%} at {', '.join(f'{value:.0f}' for value in one.box)}"

    def report(self, result: Evaluation, findings: Findings) -> tuple[str, dict[str, Any]]:
        weakest_first = sorted(
            (score for score in result.per_class if score.images), key=lambda score: score.ap50 or 0
        )
        usual = (
            point for point in findings.operating_points if point.min_score == MIN_SCORE
        )  # for earlier runs
        return resources.files(__package__).joinpath("report.html").read_text(encoding="utf-8"), {
            "classes": weakest_first,
            "chosen": result.operating_point or next(usual, None),
        }


class Detect(BoxTask):
    name, designs, masks = "detect", ("pyramid", "conv4"), False
    error_title = "Regions with a wrong class (training); 1 - mAP"

    def predictor(self, members: Sequence[Member], options: TestOptions) -> ObjectPredictor:
        protocol, tiles = _protocol(options), tiling.parse(options.tiles)
        if isinstance(members[0], Export) and (len(members), protocol, options.refine) == (
            1,
            SINGLE_SCALE,
            False,
        ):
            return ExportedDetector(members[0], self.masks, tiles)
        models = _torch_models(members)  # which refuses an export before torch is imported
        return self.torch_side().predictor(models, protocol, tiles, options.refine)

    def score(self, result: Evaluation) -> float:
        return result.map or 0

    def score_text(self, result: Evaluation) -> str:
        masks = "" if result.mask_map is None else f", {result.mask_map:.1%} mask mAP"
        return f"{result.map:.1%} mAP, {result.map50:.1%} mAP@.5{masks}"

    def summary(self, result: Evaluation, images: str) -> Iterator[str]:
        if point := result.operating_point:
            right = (
                ""
                if point.precision is None
                else f", and {point.precision:.0%} of its boxes are right"
            )
            yield f"At a minimum score of {point.min_score} it finds {point.recall:.0%} of the objects{right}."
        yield f"mAP {result.map:.2%}, mAP@.5 {result.map50:.2%}, on {images}."
        if result.tiled:
            yield f"{result.tiled:,} of them went through the network in overlapping tiles."
        yield f"By PASCAL VOC's rules: {result.voc_11_point:.2%} at 11 points, {result.voc_all_point:.2%} at all."
        if result.mask_map is not None:
            yield f"Masks: mAP {result.mask_map:.2%}, mAP@.5 {result.mask_map50:.2%}."


class Segment(Detect):
    name, label_kind, masks = "segment", LabelKind.MASKS, True
    outputs = Detect.outputs | {"dataset": functools.partial(datasets.writer, default="coco")}

    def open_for_scoring(self, read: Callable[[LabelKind], Dataset], reporter: Reporter) -> Dataset:
        try:
            return read(LabelKind.MASKS)
        except NoMasks:
            dataset = read(LabelKind.BOXES)
            reporter.note(f"{dataset.path} has no masks, so only the boxes are scored.")
            return dataset


class Localize(BoxTask):
    name, designs = "localize", ("per-class",)

    def predictor(self, members: Sequence[Member], options: TestOptions) -> ObjectPredictor:
        if options.refine:
            raise ResnetkitError(
                "A localizer's R-CNN refines its boxes already. Leave out --refine."
            )
        if isinstance(tiling.parse(options.tiles), int):
            raise ResnetkitError(
                "A localizer looks for the main object of the whole image. Leave out --tiles."
            )
        models = _torch_models(members)
        return self.torch_side().predictor(models, _protocol(options), "off", refine=False)

    def score(self, result: Evaluation) -> float:
        return 1 - (result.top5_error or 0)

    def score_text(self, result: Evaluation) -> str:
        return f"{result.top5_error:.1%} top-5 localization error"

    def summary(self, result: Evaluation, images: str) -> Iterator[str]:
        yield f"Top-5 localization error {result.top5_error:.2%}, on {images}."
        yield f"Given the true class it is {result.true_class_error:.2%}, and {result.rpn_error:.2%} by the RPN alone."


def _protocol(options: TestOptions) -> str:
    return choose(
        "protocol for boxes",
        options.protocol.lower().replace(CENTER, SINGLE_SCALE),
        [SINGLE_SCALE, MULTI_SCALE],
    )


def _torch_models(members: Sequence[Member]) -> list[TorchModel]:
    models = [member for member in members if isinstance(member, TorchModel)]
    if len(models) < len(members):
        raise ResnetkitError(
            "An exported detector runs alone, at one scale and without --refine. Give the model that it came from."
        )
    return models
