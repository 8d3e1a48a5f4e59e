"""A task's part in one run. Its `Trainer` makes a `TrainingPlan`, and then fits a model by it."""

import abc
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

from resnetkit.config.own_functions import Fingerprint, OwnFunctions
from resnetkit.config.recipes import Recipe, Settings
from resnetkit.core.errors import ResnetkitError, counted
from resnetkit.core.progress import Reporter
from resnetkit.data.dataset import Dataset
from resnetkit.results import Evaluation, Findings, Mistake
from resnetkit.results.runs import StoredPlan
from resnetkit.runtime import Runtime
from resnetkit.tasks.outputs import Table
from resnetkit.tasks.predictor import Member
from resnetkit.tasks.splits import DividedData, Splits
from resnetkit.training.job import Job
from resnetkit.weights.file import Model

FINETUNE = "finetune"  # the recipe that starts from trained weights, in every task
R = TypeVar("R", bound=Recipe)


class ModelLoader(Protocol):
    """Loads the models that a run learns from, which may be of another task than the run's."""

    def starting_weights(self, model: str) -> Model[Any]:
        """Return a model of any task, a backbone, or what converts of another library's file."""

    def starting_classifier(self, model: str) -> Model:
        """Return a classifier or a backbone, and refuse any other model."""

    def teacher(self, model: str) -> Member:
        """Return a classifier or its export, ready to run on the run's hardware."""


@dataclass(frozen=True)
class TrainingSetup:
    """What a trainer is given."""

    dataset: Dataset  # as it was listed: not yet checked or divided
    overrides: Settings  # the settings that the user gave, which stand whatever the defaults
    resumed: StoredPlan | None  # the plan that the run was started with, if it is being resumed
    loader: ModelLoader
    runtime: Runtime
    reporter: Reporter
    started: float  # when the command began, by `time.perf_counter`
    own: OwnFunctions = field(default_factory=OwnFunctions)  # only classifiers are given any


@dataclass(frozen=True, kw_only=True)
class TrainingPlan(Generic[R]):
    """Everything that is decided before the first step. A task may add fields in a subclass."""

    recipe: R
    data: DividedData
    splits: Splits
    start: Model[Any] | None = None  # the weights to start from; None for random ones
    # The digest of any other model that the run reads, by the name that the recipe gives it.
    other_models: dict[str, str] = field(default_factory=dict)
    unlabelled_digest: str = ""  # of any photos that a teacher labels
    fingerprints: dict[str, Fingerprint] = field(default_factory=dict)  # of the user's functions
    wants_compiling: bool = False  # whether to use torch.compile, where the back end allows

    def length_in_words(self) -> str:
        """Return how much the run trains, for the note at its start."""
        batch_size = min(self.recipe.data.batch_size, len(self.splits.train))
        return f"{counted(self.recipe.schedule.steps, 'step')} with a batch of {batch_size}"


@dataclass(frozen=True)
class Fitted:
    """A trained model, with its score and whatever else the run found out."""

    model: Model[Any]
    evaluation: Evaluation
    findings: Findings
    images_per_second: float
    stages: dict[str, float] = field(default_factory=dict)  # each candidate's validation score
    stage: str = "network"  # the candidate that was kept
    label_errors: list[Mistake] | None = None  # None if they were not looked for
    estimated_label_errors: int | None = None
    predictions: Table | None = None  # the answers for the unseen images that were scored
    steps: int | None = None  # if they are not the recipe's
    # Given some of the scored images, it returns the figures of the others, if there are any.
    evaluate_without: Callable[[Collection[str]], Evaluation | None] | None = None


def no_score(task: str) -> tuple[Evaluation, Findings]:
    """Return the figures of a run that has no image to score, not even a training image."""
    return Evaluation(task=task, split="train", images=0), Findings(coverage=[], mistakes=[])


P = TypeVar("P", bound=TrainingPlan[Any])


class Trainer(abc.ABC, Generic[P]):
    """Trains one run. `workflows.training` calls `plan`, stores the plan, and calls `fit`."""

    def __init__(self, setup: TrainingSetup) -> None:
        self.setup = setup
        self.dataset = setup.dataset
        self.runtime = setup.runtime
        self.reporter = setup.reporter

    @abc.abstractmethod
    def plan(self) -> P:
        """Choose the recipe, the starting weights and the splits, by the steps in `tasks.planning`.

        If `setup.resumed` is set, those were chosen before, and are only restored.
        """

    @abc.abstractmethod
    def fit(self, plan: P, job: Job[Any]) -> Fitted:
        """Run the plan's phases through `training.loop.train`, and score the model."""

    def if_available(self, load: Callable[[], Model[Any]]) -> Model[Any] | None:
        """Return the weights that `load` gives, or None unless every process can load them."""
        try:
            model = load()
        except ResnetkitError:
            model = None
        outcomes = self.runtime.group.gather(b"loaded" if model else b"failed")
        return None if b"failed" in outcomes else model
