"""The tasks `classify` and `multilabel`."""

from collections.abc import Iterator, Sequence
from importlib import resources
from typing import Any

from resnetkit.config.card import Card
from resnetkit.core.errors import ResnetkitError
from resnetkit.data.dataset import Dataset, LabelKind
from resnetkit.results import Evaluation, Findings, Prediction, Score
from resnetkit.tasks.classification.one_label import OneLabel
from resnetkit.tasks.classification.outputs import ActivationMaps, Embeddings, LabelTable
from resnetkit.tasks.classification.predictor import Classifier
from resnetkit.tasks.classification.preview import ClassifierPreview
from resnetkit.tasks.classification.recipes import RECIPES
from resnetkit.tasks.classification.scheme import LabelScheme
from resnetkit.tasks.classification.settings import ClassifierRecipe
from resnetkit.tasks.classification.several_labels import SeveralLabels
from resnetkit.tasks.classification.sorting import SortedCopies
from resnetkit.tasks.predictor import Member, TestOptions
from resnetkit.tasks.protocol import Task, TorchSide

MIX_UPS_SHOWN = 10


class Classification(Task):
    scheme: LabelScheme
    recipe_type, recipes = ClassifierRecipe, RECIPES
    model_noun, family = "a classifier", "classifiers"
    outputs = {
        "maps": ActivationMaps,
        "csv": LabelTable,
        "sort": SortedCopies,
        "embeddings": Embeddings,
    }  # noqa: RUF012

    def torch_side(self) -> TorchSide:
        from resnetkit.tasks.classification.torch_side import ClassifierTorchSide

        return ClassifierTorchSide(self.scheme)

    def check_card(self, card: Card) -> None:
        if card.detection or card.preprocessing.resize == "whole":
            raise ValueError("its task does not fit its other parts")
        if card.spec.stem == "whitening" and card.preprocessing.size < 16:
            raise ValueError("its architecture needs images of 16 px or more")

    def preview(self, dataset: Dataset, short_side: int | None) -> ClassifierPreview:
        return ClassifierPreview(dataset, short_side)

    def predictor(self, members: Sequence[Member], options: TestOptions) -> Classifier:
        if options.refine:
            raise ResnetkitError(
                "--refine is for detectors, and this model is a classifier. Leave it out."
            )
        if options.tiles not in ("auto", "off"):
            raise ResnetkitError(
                "--tiles is for detectors, and this model is a classifier. Leave it out."
            )
        return Classifier(self.scheme, members, options.protocol)

    def score(self, result: Evaluation) -> float:
        return self.scheme.score(result)

    def describe(self, prediction: Prediction, ranked: bool) -> Iterator[str]:
        best = _listed(prediction.top[:1])
        answer = (
            f"no label (best: {best})"
            if prediction.label is None
            else _listed(prediction.labels or prediction.top[:1])
        )
        yield f"{prediction.path}: {answer}" + (" (unfamiliar)" if prediction.unfamiliar else "")
        if ranked:
            yield from (f"  {rank}. {_listed([one])}" for rank, one in enumerate(prediction.top, 1))

    def report(self, result: Evaluation, findings: Findings) -> tuple[str, dict[str, Any]]:
        present = [score for score in result.per_class if score.images]
        mistakes = [cell for cell in result.confusion if cell.label != cell.predicted]
        return resources.files(__package__).joinpath("report.html").read_text(encoding="utf-8"), {
            "classes": sorted(present, key=lambda score: (score.recall, -score.images)),
            "mix_ups": sorted(mistakes, key=lambda cell: -cell.images)[:MIX_UPS_SHOWN],
            "confused_classes": len(
                {name for cell in result.confusion for name in (cell.label, cell.predicted)}
            ),
        }


class Classify(Classification):
    name, label_kind, scheme = OneLabel.task, LabelKind.ONE_CLASS, OneLabel()

    def score_text(self, result: Evaluation) -> str:
        return f"{result.top1:.1%} accuracy"

    def summary(self, result: Evaluation, images: str) -> Iterator[str]:
        assert result.interval
        low, high = result.interval
        top5 = f", top-5 {result.top5:.2%}" if len(result.per_class) > 5 else ""
        yield f"Top-1 accuracy {result.top1:.2%} (95% interval {low:.1%} to {high:.1%}){top5}, on {images}."


class Multilabel(Classification):
    name, label_kind, scheme = SeveralLabels.task, LabelKind.SEVERAL_CLASSES, SeveralLabels()
    error_title = "Images with a wrong label (training); 1 - mAP"

    def check_card(self, card: Card) -> None:
        super().check_card(card)
        if len(card.thresholds or ()) != len(card.classes):
            raise ValueError("a multilabel model needs one threshold for each class")

    def score_text(self, result: Evaluation) -> str:
        return f"{result.map or 0:.1%} mAP, {result.f1 or 0:.1%} F1"

    def summary(self, result: Evaluation, images: str) -> Iterator[str]:
        yield f"mAP {result.map or 0:.2%}, F1 {result.f1 or 0:.2%}, on {images}."


def _listed(scores: Sequence[Score]) -> str:
    return ", ".join(f"{one.label} {one.score:.1%}" for one in scores)
