"""The task `semantic`. What needs torch is in `torch_side.py`."""

from collections.abc import Iterator, Mapping, Sequence
from importlib import resources
from typing import TYPE_CHECKING, Any

from resnetkit.backends.onnx import Export
from resnetkit.config.card import Card
from resnetkit.core.errors import ResnetkitError
from resnetkit.data import regions
from resnetkit.data.dataset import Dataset, LabelKind
from resnetkit.data.pictures import InputPreview, css, mask_colours
from resnetkit.results import ClassScore, Evaluation, Findings, Prediction
from resnetkit.tasks.outputs import WriterFactory
from resnetkit.tasks.predictor import CENTER, Member, TestOptions, parse_tiles
from resnetkit.tasks.protocol import Task
from resnetkit.tasks.semantic import drawing
from resnetkit.tasks.semantic.outputs import AreaTable, Drawings, MaskFiles
from resnetkit.tasks.semantic.predictor import ExportedSegmenter, PixelPredictor
from resnetkit.tasks.semantic.recipes import RECIPES, PixelRecipe

if TYPE_CHECKING:
    from resnetkit.tasks.semantic.torch_side import PixelTorchSide

MOST_LISTED_CLASSES = 12  # in the lines that `train` and `eval` print


class Semantic(Task):
    """A class for every pixel."""

    name = "semantic"
    label_kind = LabelKind.PIXELS
    recipe_type = PixelRecipe
    recipes = RECIPES
    model_noun = "a model for pixels"
    family = "the task semantic"
    renaming_remedy = (
        f"{Task.renaming_remedy} "
        "A classes.txt names the values of masks, one on each line from the lowest."
    )
    error_title = "Pixels with a wrong class (training); 1 - mean IoU"
    outputs: Mapping[str, WriterFactory] = {"masks": MaskFiles, "draw": Drawings, "csv": AreaTable}

    def torch_side(self) -> "PixelTorchSide":
        from resnetkit.tasks.semantic.torch_side import PixelTorchSide

        return PixelTorchSide(self)

    def check_card(self, card: Card) -> None:
        if card.segmentation is None or card.detection or card.preprocessing.resize != "whole":
            raise ValueError("its task does not fit its other parts")
        if card.spec.stem == "whitening":
            raise ValueError("its architecture cannot be an encoder")
        if not 0 < len(card.classes) <= regions.MAX_CLASSES:
            raise ValueError(f"it needs 1 to {regions.MAX_CLASSES} classes")

    def preview(self, dataset: Dataset, short_side: int | None) -> InputPreview:
        return drawing.MaskPreview(dataset.classes)

    def predictor(self, members: Sequence[Member], options: TestOptions) -> PixelPredictor:
        if len(members) > 1 or options.refine or options.protocol.lower() != CENTER:
            raise ResnetkitError(
                "A model for pixels runs alone and at one scale. "
                "Leave out --ensemble, --protocol and --refine."
            )
        member, tiles = members[0], parse_tiles(options.tiles)
        if isinstance(member, Export):
            return ExportedSegmenter(member, tiles)
        return self.torch_side().predictor(member, tiles)

    def score(self, result: Evaluation) -> float:
        return result.miou or 0

    def score_text(self, result: Evaluation) -> str:
        return f"{self.score(result):.1%} mean IoU"

    def summary(self, result: Evaluation, images: str) -> Iterator[str]:
        scores = _weakest_first(result)
        listed = [f"{score.label} {score.iou:.1%}" for score in scores[:MOST_LISTED_CLASSES]]
        which = "class" if len(listed) == len(scores) else "class, for the weakest"
        yield f"IoU by {which}: {', '.join(listed)}."
        interval = ""
        if result.interval:
            interval = f" (95% interval {result.interval[0]:.1%} to {result.interval[1]:.1%})"
        yield (
            f"Mean IoU {result.miou:.2%}{interval}, pixel accuracy {result.pixel_accuracy:.2%}, "
            f"on {images}."
        )

    def describe(self, prediction: Prediction, ranked: bool) -> Iterator[str]:
        areas = prediction.areas or {}
        total = sum(areas.values())
        yield f"{prediction.path}:"
        for label in sorted(filter(areas.get, areas), key=lambda name: -areas[name]):
            yield f"  {label} {areas[label] / total:.1%}, {areas[label]:,} px"

    def report(self, result: Evaluation, findings: Findings) -> tuple[str, dict[str, Any]]:
        template = resources.files(__package__).joinpath("report.html").read_text(encoding="utf-8")
        names = [score.label for score in result.per_class]
        colours = map(css, mask_colours(names)) if names else ()
        values = {
            "classes": _weakest_first(result),
            "missed": [score.label for score in result.per_class if score.recall == 0],
            "colours": dict(zip(names, colours, strict=True)),
        }
        return template, values


def _weakest_first(result: Evaluation) -> list[ClassScore]:
    scored = [score for score in result.per_class if score.iou is not None]
    return sorted(scored, key=lambda score: score.iou or 0)
