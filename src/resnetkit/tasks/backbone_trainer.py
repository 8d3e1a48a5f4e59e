"""Fitting and scoring a network that is built around a backbone, whether for boxes or pixels."""

import abc
import functools
from dataclasses import replace
from typing import Any, Generic, TypeVar

from resnetkit.core.progress import Reporter
from resnetkit.data.dataset import Split
from resnetkit.results import Evaluation
from resnetkit.tasks import timing
from resnetkit.tasks.evaluation import Evaluator, PerImage
from resnetkit.tasks.protocol import Task
from resnetkit.tasks.splits import Splits
from resnetkit.tasks.trainer import Fitted, Trainer, TrainingPlan, TrainingSetup, no_score
from resnetkit.training import loop
from resnetkit.training.job import Job
from resnetkit.weights.file import Model

P = TypeVar("P", bound=TrainingPlan[Any])
E = TypeVar("E", bound=Evaluator[Any, Any])


class BackboneTrainer(Trainer[P], Generic[P, E]):
    """Trains one model in place, and then scores it on the final split."""

    def __init__(self, task: Task, setup: TrainingSetup) -> None:
        super().__init__(setup)
        self.task = task

    def fit(self, plan: P, job: Job[Any]) -> Fitted:
        self._announce(job.recipe)
        model = self._initial_model(plan.splits, job.recipe, plan.start)
        images_per_second = self._train(model, plan.splits, job)
        model.network.eval()

        name, split = plan.splits.final
        if not split.labels.any():
            return Fitted(model, *no_score(self.task.name), images_per_second)
        evaluator = self._evaluator(model)
        per_image = self._run_over(evaluator, name, split, job)
        model, evaluation = self._finish(model, evaluator, per_image, plan.splits, job)
        return Fitted(
            model,
            evaluation,
            evaluator.findings(per_image),
            images_per_second,
            predictions=evaluator.table(name, per_image),
            evaluate_without=functools.partial(evaluator.without, name, per_image),
        )

    # What each task supplies

    @abc.abstractmethod
    def _announce(self, recipe: Any) -> None:
        """Tell the user how the network will see the images."""

    @abc.abstractmethod
    def _initial_model(self, splits: Splits, recipe: Any, start: Model[Any] | None) -> Model[Any]:
        """Return the model to train, on the device."""

    @abc.abstractmethod
    def _train(self, model: Model[Any], splits: Splits, job: Job[Any]) -> float:
        """Train `model` in place. Return the first phase's steady rate, in images a second."""

    @abc.abstractmethod
    def _evaluator(self, model: Model[Any]) -> E:
        """Return an evaluator of a copy of the model as it is now."""

    @abc.abstractmethod
    def _finish(
        self,
        model: Model[Any],
        evaluator: E,
        per_image: PerImage[Any],
        splits: Splits,
        job: Job[Any],
    ) -> tuple[Model[Any], Evaluation]:
        """Return the model to store and its figures, given its answers for the final split."""

    # What those may use

    def _run_over(self, evaluator: E, name: str, split: Split, job: Job[Any]) -> PerImage[Any]:
        per_image = evaluator.run(name, split.uncached(), self.runtime.group, self.reporter)
        job.unreadable |= per_image.unreadable
        return per_image

    def _train_with_curve(
        self, model: Model[Any], phase: loop.Phase, splits: Splits, job: Job[Any]
    ) -> float:
        """Run a phase, and score any monitored split on the way. Return what `_train` does."""
        if splits.monitored:
            evaluate = functools.partial(self._monitored_error, model, *splits.monitored)
            phase = replace(phase, evaluate=evaluate)
        return loop.train(phase, job).steps_per_second * phase.batch_size

    def _end_curve(self, evaluation: Evaluation, splits: Splits, job: Job[Any]) -> None:
        """Add the final split's figures to the curve, if that is the split that it follows."""
        name, _ = splits.final
        if splits.monitored and splits.monitored[0] == name:
            job.log_final_error(name, 1 - self.task.score(evaluation))

    def _monitored_error(self, model: Model[Any], name: str, split: Split) -> tuple[str, float]:
        evaluator = self._evaluator(model)
        per_image = evaluator.run(name, split, self.runtime.group, Reporter())
        return name, 1 - self.task.score(evaluator.evaluate(name, per_image))

    def _seconds_per_scored_image(self, model: Model[Any], splits: Splits) -> float:
        _, final = splits.final
        images = final if len(final) else splits.train
        return timing.seconds_per_image(self._evaluator(model).predictor, images, batches=1)
