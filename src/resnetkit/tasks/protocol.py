"""The Task: one object for each thing that a network can be trained to do.

A task is cheap to import, and imports no torch until it is asked for something that needs it. So its trainer, its
networks and its export live in modules of their own, which its methods import.
"""

import abc
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from resnetkit.config.card import Card
from resnetkit.config.reading import ReadOptions
from resnetkit.config.recipes import Recipe
from resnetkit.core.errors import ResnetkitError
from resnetkit.core.progress import Reporter
from resnetkit.data.dataset import Data, Dataset, LabelKind
from resnetkit.data.pictures import InputPreview
from resnetkit.results import Evaluation, Findings, Layer, Prediction
from resnetkit.tasks.outputs import PredictionTable, WriterFactory
from resnetkit.tasks.predictor import Member, Predictor, TestOptions

if TYPE_CHECKING:
    from torch import nn

    from resnetkit.runtime import Runtime
    from resnetkit.tasks.evaluation import Evaluator
    from resnetkit.tasks.exportable import Exportable
    from resnetkit.tasks.trainer import Trainer
    from resnetkit.weights.file import Model


class Task(abc.ABC):
    name: str  # as `--task`, cards and run.json spell it
    label_kind: LabelKind  # what it needs of the data
    recipe_type: type[Recipe]
    recipes: Collection[str]  # their names
    # For messages: "the model is a classifier", and "a setting for classifiers".
    model_noun = "a model of another kind"
    family = "another task"
    # The files that `predict` can write, by their flags.
    outputs: Mapping[str, WriterFactory] = {"csv": PredictionTable}

    def open_for_scoring(self, data: Data, separator: str | None, reporter: Reporter) -> Dataset:
        from resnetkit.data.readers.layouts import open_dataset

        return open_dataset(data, reporter, self.label_kind, ReadOptions(label_separator=separator))

    def preview(self, dataset: Dataset, short_side: int | None) -> InputPreview:
        """Return what draws images as the default recipe gives them to the network, without torch.

        `short_side` is that of the typical image, as the check measured it.
        """
        return InputPreview()

    # Models

    def check_card(self, card: Card) -> None:  # noqa: B027 - a task need not have rules of its own
        """Raise ValueError if the card's other fields do not suit this task."""

    @abc.abstractmethod
    def network(self, card: Card) -> "nn.Module":
        """The network that `card` describes, with random weights."""

    def cost(self, card: Card) -> list[Layer]:
        """The parameters and multiply-adds of each part of the network, for `info`."""
        raise ResnetkitError(f"A model for the task {self.name} has no table of layers.")

    # Training, predicting and scoring

    @abc.abstractmethod
    def trainer(
        self, dataset: Dataset, runtime: "Runtime", reporter: Reporter
    ) -> "Trainer[Any]": ...

    @abc.abstractmethod
    def predictor(self, members: Sequence[Member], options: TestOptions) -> Predictor[Any, Any]:
        """What runs one model of this task, or an ensemble of them."""

    @abc.abstractmethod
    def evaluator(self, predictor: Any) -> "Evaluator[Any, Any]":
        """What scores this task's `predictor` against labels."""

    def exportable(
        self, model: "Model[Any]", runtime: "Runtime", reporter: Reporter
    ) -> "Exportable":
        raise ResnetkitError(
            f"A model for the task {self.name} does not export. `resnet serve` runs it."
        )

    # Text and reports

    error_title = "Error"  # of the plot of errors by epoch

    @abc.abstractmethod
    def score(self, result: Evaluation) -> float:
        """The one figure, from 0 to 1, that the curves follow and that models are compared by."""

    def score_text(self, result: Evaluation) -> str:
        """The main figures in a few words, for a table of runs."""
        return f"{self.score(result):.1%}"

    def summary(self, result: Evaluation, images: str) -> Iterator[str]:
        """The lines that `train` and `eval` print. `images` says what was scored."""
        yield f"Score {self.score_text(result)}, on {images}."

    def describe(self, prediction: Prediction, ranked: bool) -> Iterator[str]:
        """The lines that `predict` prints for one image. `ranked` is whether `--top` was given."""
        yield f"{prediction.path}: {prediction.label} {prediction.score or 0:.1%}"

    def report(self, result: Evaluation, findings: Findings) -> tuple[str, dict[str, Any]]:
        """The source of a Jinja template that extends evaluation.html, and the values that only it needs."""
        return '{% extends "evaluation.html" %}', {}
