"""A task's part in one run: its choices before the first step, and its phases."""

import abc
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from resnetkit.config.architectures import Architecture
from resnetkit.config.recipes import Recipe, RecipeContext, Settings
from resnetkit.core.errors import counted
from resnetkit.core.progress import Reporter
from resnetkit.data.dataset import Dataset, Split
from resnetkit.results import Evaluation, Findings, Mistake
from resnetkit.runtime import Runtime
from resnetkit.tasks import continuing
from resnetkit.tasks.splits import Splits, divide
from resnetkit.tasks.timing import Budget, rehearse
from resnetkit.training.job import Job
from resnetkit.weights.file import Model

FINETUNE = "finetune"
R = TypeVar("R", bound=Recipe)


@dataclass(frozen=True)
class Fitted:
    model: Model[Any]
    evaluation: Evaluation
    findings: Findings
    images_per_second: float
    stages: dict[str, float] = field(
        default_factory=dict
    )  # the validation score of each candidate model
    stage: str = "network"  # the candidate that was kept
    label_errors: list[Mistake] | None = None  # None if they were not looked for
    estimated_label_errors: int | None = None
    steps: int | None = None  # if they are not the recipe's
    # From some of the scored images to the figures of the others, if there are any.
    evaluate_without: Callable[[Collection[str]], Evaluation | None] = lambda images: None


def no_score(task: str) -> tuple[Evaluation, Findings]:
    """Return the figures of a run that has no image to score, not even among those that it trained on."""
    return Evaluation(task=task, split="train", images=0), Findings(coverage=[], mistakes=[])


class Trainer(abc.ABC, Generic[R]):
    """`tasks.planning` calls these methods in the order in which they stand here, and `tasks.running` the last two."""

    def __init__(self, dataset: Dataset, runtime: Runtime, reporter: Reporter) -> None:
        self.dataset, self.runtime, self.reporter = dataset, runtime, reporter
        self.start: Model[Any] | None = None  # the weights to start from, if any
        # The other models that the run reads, by how the recipe names them, with their digests.
        self.other_models: dict[str, str] = {}

    @abc.abstractmethod
    def choose(self, given: Settings) -> tuple[str, str]:
        """The recipe's name and the model: those that were `given`, or the defaults for this data and hardware."""

    def load_models(self, settings: Settings) -> None:
        """Set `start` and `other_models`. `settings` holds at least the recipe's name and the model."""

    @abc.abstractmethod
    def recipe(self, given: Settings, situation: RecipeContext) -> R:
        """The named recipe's defaults, overridden by what was `given`."""

    def needs_validation(self, recipe: R) -> bool:
        """Whether the run makes choices by a score, for which a test split must not be used."""
        return recipe.name == FINETUNE or recipe.schedule.kind == "plateau"

    def folds_obstacle(self, recipe: R) -> str | None:
        """Why `fit` cannot cross-validate this recipe, or None if it can."""
        return "--folds fits heads to a pretrained network's features, so it is for classifiers and --recipe finetune."

    def kept_settings(self, recipe: R) -> Settings:
        """What the run keeps of `start`, which is a model that the user trained, where `recipe` would differ."""
        return {}

    def learnt_before(self, recipe: R) -> set[str]:
        """The digests of the images that the models which this run learns from have learnt."""
        return continuing.learnt_by(recipe.model, self.start.card) if self.start else set()

    def thumbnail_side(self, recipe: R) -> int | None:
        """The largest short side at which training reads a photo; None if keeping shrunken copies would not help."""
        return None

    def reconsider_weights(self, recipe: R, train: Split, side: int | None) -> str:
        """The model to start from, now that the images can be tried. It is asked only if none was given.

        `side` is the typical image's short side. A trainer that changes the model also sets `start`.
        """
        return recipe.model

    def plan_minutes(self, budget: Budget[R]) -> Settings:
        """For `--minutes`: the settings that make the best of the time. Unless overridden, only the length changes."""
        return self.steps_to_fill(budget, {})

    def steps_to_fill(self, budget: Budget[R], chosen: Settings) -> Settings:
        """`chosen`, with as many steps as a rehearsal shows that there is time for."""
        if (
            budget.recipe(chosen).schedule.kind != "plateau"
        ):  # otherwise the scores on the way only draw the curves
            chosen = chosen | {"evaluations": 0}
        pace = rehearse(self.fit, budget.splits, budget.recipe(chosen), self.runtime)
        return chosen | budget.filled(pace)

    def remark(self, recipe: R, architecture: Architecture, holds_out: bool) -> None:
        """Warn of whatever is doubtful in a new run's plan."""

    def compiles(self, recipe: R, architecture: Architecture, before: bool | None) -> bool:
        """Whether the step should go through torch.compile. `before` is what a resumed run did until now."""
        return False

    def length_in_words(self, recipe: R, images: int) -> str:
        """How much a run on so many images trains, for the note at its start."""
        return f"{counted(recipe.schedule.steps, 'step')} with a batch of {min(recipe.data.batch_size, images)}"

    def splits(self, dataset: Dataset, validation: Sequence[str], recipe: R) -> Splits:
        return divide(dataset, validation)

    @abc.abstractmethod
    def fit(self, splits: Splits, job: Job[R]) -> Fitted:
        """Run the phases through `training.loop.train`, and score the model."""
