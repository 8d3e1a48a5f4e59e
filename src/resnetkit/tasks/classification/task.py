"""The tasks `classify` and `multilabel`. All that needs torch is behind `torch_side`."""

from collections.abc import Iterator, Mapping, Sequence
from importlib import resources
from typing import TYPE_CHECKING, Any

from resnetkit.backends.onnx import Export
from resnetkit.config.card import Card
from resnetkit.core.errors import ResnetkitError
from resnetkit.data.dataset import Dataset, LabelKind
from resnetkit.results import Evaluation, Findings, Prediction, Score
from resnetkit.tasks import recall
from resnetkit.tasks.classification import outputs
from resnetkit.tasks.classification.predictor import Classifier, ExportRunner, Runner
from resnetkit.tasks.classification.preview import ClassifierPreview
from resnetkit.tasks.classification.recipes import RECIPES, ClassifierRecipe
from resnetkit.tasks.classification.schemes import LabelScheme, OneLabel, SeveralLabels
from resnetkit.tasks.outputs import WriterFactory
from resnetkit.tasks.predictor import Member, TestOptions
from resnetkit.tasks.protocol import Task

if TYPE_CHECKING:
    from resnetkit.tasks.classification.torch_side import ClassifierTorchSide

MIX_UPS_SHOWN = 10
WRITERS: Mapping[str, WriterFactory] = {
    "maps": outputs.ActivationMaps,
    "csv": outputs.LabelTable,
    "sort": outputs.SortedCopies,
    "embeddings": outputs.Embeddings,
}


class Classification(Task):
    """What the two tasks share. They differ in their label scheme, and in how they word a score."""

    scheme: LabelScheme
    recipe_type = ClassifierRecipe
    recipes = RECIPES
    outputs = WRITERS
    model_noun = "a classifier"
    family = "classifiers"

    def torch_side(self) -> "ClassifierTorchSide":
        from resnetkit.tasks.classification.torch_side import ClassifierTorchSide

        return ClassifierTorchSide(self.scheme)

    def check_card(self, card: Card) -> None:
        if card.detection or card.segmentation or card.preprocessing.resize == "whole":
            raise ValueError("its task does not fit its other parts")
        if card.has_own_network:
            return
        if card.spec.stem == "whitening" and card.preprocessing.size < 16:
            raise ValueError("its architecture needs images of 16 px or more")

    def preview(self, dataset: Dataset, short_side: int | None) -> ClassifierPreview:
        return ClassifierPreview(dataset, short_side)

    def predictor(self, members: Sequence[Member], options: TestOptions) -> Classifier:
        if options.refine:
            raise _only_for_detectors("--refine")
        if options.tiles not in ("auto", "off"):
            raise _only_for_detectors("--tiles")
        runners = [self._runner(member) for member in members]
        return Classifier(self.scheme, runners, options.protocol)

    def _runner(self, member: Member) -> Runner:
        if isinstance(member, Export):
            return ExportRunner(member)
        return self.torch_side().engine(member)

    def score(self, result: Evaluation) -> float:
        return self.scheme.score(result)

    def describe(self, prediction: Prediction, ranked: bool) -> Iterator[str]:
        best = prediction.top[:1]
        if prediction.label is None:
            answer = f"no label (best: {_scores_text(best)})"
        elif prediction.labels or prediction.label == best[0].label:
            answer = _scores_text(prediction.labels or best)
        else:
            answer = (
                f"{prediction.label} {prediction.score:.1%} "
                f"(reaches its threshold; best: {_scores_text(best)})"
            )
        if prediction.unfamiliar:
            answer += " (unfamiliar)"
        yield f"{prediction.path}: {answer}"
        if ranked:
            for rank, score in enumerate(prediction.top, 1):
                yield f"  {rank}. {_scores_text([score])}"

    def report(self, result: Evaluation, findings: Findings) -> tuple[str, dict[str, Any]]:
        template = resources.files(__package__).joinpath("report.html").read_text(encoding="utf-8")
        mix_ups = [cell for cell in result.confusion if cell.label != cell.predicted]
        labelled = {cell.label for cell in result.confusion}
        predicted = {cell.predicted for cell in result.confusion}
        return template, {
            "classes": recall.weakest_first(result.per_class),
            "recall_summary": list(recall.summary(result.per_class)),
            "mix_ups": sorted(mix_ups, key=lambda cell: -cell.images)[:MIX_UPS_SHOWN],
            "confused_classes": len(labelled | predicted),
        }


class Classify(Classification):
    """Exactly one label an image."""

    name = OneLabel.task
    label_kind = LabelKind.ONE_CLASS
    scheme = OneLabel()

    def score_text(self, result: Evaluation) -> str:
        return f"{result.top1:.1%} accuracy"

    def summary(self, result: Evaluation, images: str) -> Iterator[str]:
        assert result.interval
        low, high = result.interval
        figures = f"Top-1 accuracy {result.top1:.2%} (95% interval {low:.1%} to {high:.1%})"
        if len(result.per_class) > 5:
            figures += f", top-5 {result.top5:.2%}"
        yield f"{figures}, on {images}."
        yield from recall.summary(result.per_class)


class Multilabel(Classification):
    """Any number of labels an image."""

    name = SeveralLabels.task
    label_kind = LabelKind.SEVERAL_CLASSES
    scheme = SeveralLabels()
    error_title = "Images with a wrong label (training); 1 - mAP"

    def check_card(self, card: Card) -> None:
        super().check_card(card)
        if len(card.thresholds or ()) != len(card.classes):
            raise ValueError("a multilabel model needs one threshold for each class")

    def score_text(self, result: Evaluation) -> str:
        return f"{result.map or 0:.1%} mAP, {result.f1 or 0:.1%} F1"

    def summary(self, result: Evaluation, images: str) -> Iterator[str]:
        yield f"mAP {result.map or 0:.2%}, F1 {result.f1 or 0:.2%}, on {images}."
        yield from recall.summary(result.per_class)


def _only_for_detectors(flag: str) -> ResnetkitError:
    return ResnetkitError(f"{flag} is for detectors, and this model is a classifier. Leave it out.")


def _scores_text(scores: Sequence[Score]) -> str:
    return ", ".join(f"{score.label} {score.score:.1%}" for score in scores)
