"""The `Task`: one object for each thing that a network can be trained to do.

A task has two halves. The `Task` itself imports no torch, so that an export can answer without it.
Whatever needs torch is on its `TorchSide`, which is the one thing that a task imports lazily.
"""

import abc
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from resnetkit.config.card import Card
from resnetkit.config.recipes import Recipe
from resnetkit.core.errors import ResnetkitError
from resnetkit.core.progress import Reporter
from resnetkit.data.dataset import Dataset, LabelKind
from resnetkit.data.pictures import InputPreview
from resnetkit.results import Evaluation, Findings, Layer, Prediction
from resnetkit.tasks.outputs import PredictionTable, WriterFactory
from resnetkit.tasks.predictor import Member, Predictor, TestOptions

if TYPE_CHECKING:
    from torch import nn

    from resnetkit.runtime import Runtime
    from resnetkit.tasks.evaluation import Evaluator
    from resnetkit.tasks.exportable import Exportable
    from resnetkit.tasks.trainer import Trainer, TrainingSetup
    from resnetkit.weights.file import Model


class TorchSide(abc.ABC):
    """The half of a task that needs torch: its network, and training, scoring and exporting it."""

    @abc.abstractmethod
    def network(self, card: Card) -> "nn.Module":
        """Return the network that `card` describes, with random weights."""

    @abc.abstractmethod
    def trainer(self, setup: "TrainingSetup") -> "Trainer[Any]":
        """Return what plans and fits one run."""

    @abc.abstractmethod
    def evaluator(self, predictor: Any) -> "Evaluator[Any, Any]":
        """Return what scores this task's `predictor` against labels."""

    def cost(self, card: Card) -> list[Layer]:
        """Return the parameters and multiply-adds of each part of the network, for `info`."""
        raise ResnetkitError(f"A model for the task {card.task} has no table of layers.")

    def exportable(
        self, model: "Model[Any]", runtime: "Runtime", reporter: Reporter
    ) -> "Exportable":
        """Return the module that `export` traces, with the checks that the export must pass."""
        raise ResnetkitError(
            f"A model for the task {model.card.task} does not export. `resnet serve` runs it."
        )


class Task(abc.ABC):
    """What differs between tasks. `tasks.registry` lists them."""

    name: str  # as `--task`, cards and run.json spell it
    label_kind: LabelKind  # what it needs of the data
    recipe_type: type[Recipe]
    recipes: Collection[str]  # their names
    model_noun = "a model of another kind"  # for messages: "the model is a classifier"
    family = "another task"  # for messages: "a setting for classifiers"
    renaming_remedy = "Classes match by name, so rename them, or train on this data."
    error_title = "Error"  # of the plot of errors by epoch
    outputs: Mapping[str, WriterFactory] = {"csv": PredictionTable}  # `predict`'s, by their flags

    @abc.abstractmethod
    def torch_side(self) -> TorchSide:
        """Import and return the half of the task that needs torch."""

    def check_card(self, card: Card) -> None:  # noqa: B027 - a task need not have any rules
        """Raise ValueError if the card's other fields do not suit this task."""

    def preview(self, dataset: Dataset, short_side: int | None) -> InputPreview:
        """Return what draws images as the default recipe gives them to the network.

        `short_side` is that of the typical image, as the check measured it.
        """
        return InputPreview()

    @abc.abstractmethod
    def predictor(self, members: Sequence[Member], options: TestOptions) -> Predictor[Any, Any]:
        """Return what runs one model of this task, or an ensemble of them."""

    def open_for_scoring(self, read: Callable[[LabelKind], Dataset], reporter: Reporter) -> Dataset:
        """Return the data to score a model on. `read` opens it with one kind of labels."""
        return read(self.label_kind)

    # Text and reports

    @abc.abstractmethod
    def score(self, result: Evaluation) -> float:
        """Return the one figure, from 0 to 1, that curves follow and models are compared by."""

    def score_text(self, result: Evaluation) -> str:
        """Return the main figures in a few words, for a table of runs."""
        return f"{self.score(result):.1%}"

    def summary(self, result: Evaluation, images: str) -> Iterator[str]:
        """Yield the lines that `train` and `eval` print. `images` says what was scored."""
        yield f"Score {self.score_text(result)}, on {images}."

    def describe(self, prediction: Prediction, ranked: bool) -> Iterator[str]:
        """Yield the lines that `predict` prints for an image. `ranked` is set by `--top`."""
        yield f"{prediction.path}: {prediction.label} {prediction.score or 0:.1%}"

    def report(self, result: Evaluation, findings: Findings) -> tuple[str, dict[str, Any]]:
        """Return a Jinja template that extends evaluation.html, and the values that it needs."""
        return '{% extends "evaluation.html" %}', {}
