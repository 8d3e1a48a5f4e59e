"""Training a detector or a localizer."""

import abc
import functools
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from torch import nn

from resnetkit.config.card import Card, Detection, Preprocessing
from resnetkit.config.recipes import RecipeContext, Settings
from resnetkit.core.errors import ResnetkitError, choose
from resnetkit.core.progress import Reporter
from resnetkit.core.short_paths import ShortPaths
from resnetkit.data.dataset import Split
from resnetkit.models.detection.backbone import Backbone
from resnetkit.results.runs import Run
from resnetkit.runtime import seeded
from resnetkit.tasks import continuing, planning, timing
from resnetkit.tasks.detection import losses, quality_loss, recipes, starting
from resnetkit.tasks.detection.batches import Batches, largest_short_side
from resnetkit.tasks.detection.crops import Crops
from resnetkit.tasks.detection.evaluator import BoxEvaluator
from resnetkit.tasks.detection.predictor import Detections
from resnetkit.tasks.detection.resizing import seen_side
from resnetkit.tasks.detection.settings import BoxRecipe
from resnetkit.tasks.detection.tile_batches import TileBatches
from resnetkit.tasks.detection.window_batches import WindowBatches
from resnetkit.tasks.evaluation import PerImage
from resnetkit.tasks.predictor import TestOptions, TorchModel
from resnetkit.tasks.protocol import Task
from resnetkit.tasks.splits import DividedData, Splits, divide
from resnetkit.tasks.timing import TimeBudget, TimeEstimate
from resnetkit.tasks.trainer import FINETUNE, Fitted, Trainer, TrainingPlan, TrainingSetup, no_score
from resnetkit.training import loop
from resnetkit.training.job import Job
from resnetkit.training.step import BatchStream, through_frozen_prefix
from resnetkit.weights import catalogue
from resnetkit.weights.file import Model

RUNS_FOR_RESNET50 = (
    3  # it is under three times slower, so it then still gets the usual number of steps
)


BoxPlan = TrainingPlan[BoxRecipe]
BoxDraft = planning.Draft[BoxRecipe]


class BoxTrainer(Trainer[BoxPlan]):
    """Its steps differ in shape, so it never compiles them."""

    localizes = False

    def __init__(self, task: Task, setup: TrainingSetup) -> None:
        super().__init__(setup)
        self.task = task

    def plan(self) -> BoxPlan:
        setup = self.setup
        if setup.resumed:
            recipe = planning.resumed_recipe(setup, BoxRecipe)
            start = self._load_start(recipe.model, recipe.flat())
            data = planning.resumed_data(setup, recipe, thumbnail_side=_thumbnail_side(recipe))
            return BoxPlan(recipe=recipe, data=data, splits=self._splits(data, recipe), start=start)

        name, model = self._recipe_and_model()
        start = self._load_start(model, setup.overrides)
        draft = planning.first_draft(setup, self._resolve, name, model, start)
        if planning.continues_users_model(draft):
            if not setup.overrides.get("classes"):
                planning.refuse_forgetting(setup, draft)
            draft = draft.keeping(self._sizes_of_start(draft))
        data = planning.check_and_divide(setup, draft, thumbnail_side=_thumbnail_side(draft.recipe))
        draft = planning.adapt_to_data(setup, draft, data)
        splits = self._splits(data, draft.recipe)
        if draft.recipe.schedule.minutes:
            budget = TimeBudget(
                setup, draft, splits, lambda other: self._load_start(other, setup.overrides)
            )
            draft = budget.settle(self._choices_for_minutes(budget))
        return BoxPlan(recipe=draft.recipe, data=data, splits=splits, start=draft.start)

    def _recipe_and_model(self) -> tuple[str, str]:
        overrides = self.setup.overrides
        name = choose("recipe for boxes", overrides.get("name", FINETUNE), list(recipes.RECIPES))
        model = overrides.get("model")
        if model is None:
            model = "resnet50" if self.runtime.accelerated or name == "paper" else "resnet18"
            if overrides.get("pretrained", True):
                model = catalogue.WEIGHTS[model]
                self.reporter.note(
                    f"Chose the weights {model} as the backbone. --model chooses others."
                )
        return name, model

    def _load_start(self, model: str, settings: Settings) -> Model[Any] | None:
        if not settings.get("pretrained", True):
            if not catalogue.is_architecture(model):
                raise ResnetkitError(
                    "With pretrained=false, --model is an architecture such as resnet18, "
                    f"not {model}."
                )
            return None
        if catalogue.has_backbone(model):
            return self.setup.loader.starting_weights(model)
        self.reporter.note(
            f"There are no pretrained weights for {model} as a backbone, so it starts from random "
            "ones and needs a long run."
        )
        return None

    def _resolve(
        self, settings: Settings, context: RecipeContext, start: Model[Any] | None
    ) -> BoxRecipe:
        train = self._trainable(divide(self.dataset, [], settings.get("classes")).train)
        shapes = recipes.Shapes.of(train, self.localizes)
        return recipes.resolve(settings, context, shapes, start.card.detection if start else None)

    def _sizes_of_start(self, draft: BoxDraft) -> Settings:
        """A detector of the same classes keeps its size. For others, it is fitted to those."""
        assert draft.start
        card = draft.start.card
        if card.task != self.task.name or not continuing.shares_classes(card, self.dataset.classes):
            return {}
        assert card.detection
        sizes: Settings = {"size": card.preprocessing.size, "long_side": card.detection.long_side}
        return sizes if card.detection.tile is None and draft.recipe.detector.tile is None else {}

    def _splits(self, data: DividedData, recipe: BoxRecipe) -> Splits:
        splits = divide(data.dataset, data.held_out, recipe.training.classes)
        with_objects = {
            name: split.uncached() for name, split in splits.held_out.items() if split.labels.any()
        }
        return replace(splits, train=self._trainable(splits.train), held_out=with_objects)

    def _choices_for_minutes(self, budget: TimeBudget[BoxRecipe]) -> Settings:
        return budget.fill({}, functools.partial(self._estimate, budget.splits))

    def _estimate(self, splits: Splits, draft: BoxDraft) -> TimeEstimate:
        """Return the time of the draft's run, by rates that a throwaway model shows."""
        recipe = draft.recipe
        job = timing.trial_job(recipe, self.runtime, timing.timed_steps(recipe))
        model = self._initial_model(splits, recipe, draft.start)
        training = self._estimate_phases(model, splits.train, job)
        model.network.eval()
        scored = splits.final[1] if len(splits.final[1]) else splits.train
        per_image = timing.seconds_per_image(self._evaluator(model).predictor, scored, batches=1)
        scoring = timing.scored_images(splits, recipe) * per_image / self.runtime.group.size
        return TimeEstimate(training.per_step, training.fixed + scoring)

    @abc.abstractmethod
    def _estimate_phases(
        self, model: Model[Any], train: Split, job: Job[BoxRecipe]
    ) -> TimeEstimate:
        """Return the time of `_run_phases`, measured through a `timing.trial_job`."""

    def fit(self, plan: BoxPlan, job: Job[BoxRecipe]) -> Fitted:
        splits = plan.splits
        size, tile = job.recipe.data.size, job.recipe.detector.tile
        if tile:
            self.reporter.note(
                f"The task is {self.task.name}. So that small objects stay visible, it trains on crops of {tile} px, "
                f"scaled to {size}, and the model predicts in tiles. --set tile=none trains on whole images."
            )
        else:
            self.reporter.note(
                f"The task is {self.task.name}, on images scaled to a short side of {size} px."
            )
        model = self._initial_model(splits, job.recipe, plan.start)
        rate = self._run_phases(model, splits, job)
        model.network.eval()
        evaluator, (name, split) = self._evaluator(model), splits.final
        if not split.labels.any():
            return Fitted(model, *no_score(self.task.name), rate)
        per_image = self._answers(evaluator, name, split, job)
        if not self.localizes and (validation := splits.held_out.get("val")):
            answers = (
                per_image if name == "val" else self._answers(evaluator, "val", validation, job)
            )
            model = self._with_best_min_score(model, evaluator, answers)
        evaluation = evaluator.summarise(name, per_image)
        if name == "val" and not self.localizes:
            evaluation = evaluator.cross_fitted(evaluation, per_image, job.recipe.seed)
        if splits.monitored and splits.monitored[0] == name and not self.localizes:
            job.log_final_error(name, 1 - self.task.score(evaluation))
        without = functools.partial(evaluator.without, name, per_image)
        return Fitted(
            model, evaluation, evaluator.findings(per_image), rate, evaluate_without=without
        )

    @abc.abstractmethod
    def _run_phases(self, model: Model[Any], splits: Splits, job: Job[BoxRecipe]) -> float:
        """Train `model` in place, and return the steady rate of the first phase in images a second."""

    def _trainable(self, train: Split) -> Split:
        return train

    def _evaluator(self, model: Model[Any]) -> BoxEvaluator:
        evaluator = self.task.torch_side().evaluator(
            self.task.predictor([TorchModel(model, self.runtime)], TestOptions())
        )
        assert isinstance(evaluator, BoxEvaluator)
        return evaluator

    def _answers(
        self, evaluator: BoxEvaluator, name: str, split: Split, job: Job[BoxRecipe]
    ) -> PerImage[Detections]:
        per_image = evaluator.run(name, split.uncached(), self.runtime.group, self.reporter)
        job.unreadable |= per_image.unreadable
        return per_image

    def _with_best_min_score(
        self, model: Model[Any], evaluator: BoxEvaluator, validation: PerImage[Detections]
    ) -> Model[Any]:
        """`evaluator` goes on with that score too."""
        assert model.card.detection
        if (score := evaluator.best_min_score(validation)) is None:
            return model
        evaluator.predictor.min_score = score
        self.reporter.note(
            f"The minimum score {score} has the best F1 in validation, so it is the model's default."
        )
        return replace(
            model, card=model.card.changed(detection=model.card.detection.changed(min_score=score))
        )

    def _initial_model(
        self, splits: Splits, recipe: BoxRecipe, start: Model[Any] | None
    ) -> Model[Any]:
        classes, category_ids = splits.classes, self.dataset.category_ids
        statistics = start.card.preprocessing.model_dump(include={"mean", "std"}) if start else {}
        if start and start.mean_image is not None:
            statistics["mean"] = tuple(start.mean_image.mean((0, 1)).tolist())
        ids = tuple(category_ids[name] for name in classes) if category_ids else None
        sides = (
            None if self.localizes or recipe.detector.tile else _image_sides(splits.train, recipe)
        )
        source = ShortPaths().path(recipe.model) if start else "random weights"
        card = Card(
            architecture=start.card.architecture if start else recipe.model,
            classes=classes,
            preprocessing=Preprocessing(size=recipe.data.size, resize="whole", **statistics),
            task=self.task.name,
            origin=f"trained by the recipe {recipe.name}, from {source}",
            detection=Detection(**dict(recipe.detector), category_ids=ids, image_sides=sides),
        )
        with seeded(recipe.seed):
            network = self.task.torch_side().network(card)
        if recipe.training.box_loss == "quality":
            nn.init.constant_(
                network.get_parameter("rpn.cls_logits.bias"), quality_loss.FIRST_LOGIT
            )
        if start:
            starting.inherit(network, card, start)
        if recipe.optimizer.kind == "sgd" and recipe.freezing.norms:
            for backbone in (part for part in network.modules() if isinstance(part, Backbone)):
                backbone.rescale()
        return Model(card, self.runtime.place(network))


class DetectorTrainer(BoxTrainer):
    def _choices_for_minutes(self, budget: TimeBudget[BoxRecipe]) -> Settings:
        """Time for several usual runs of the default ResNet-18 goes to ResNet-50."""
        usual, choices = budget.recipe({}), super()._choices_for_minutes(budget)
        free = "model" not in budget.overrides and usual.model == catalogue.WEIGHTS["resnet18"]
        if free and choices["steps"] >= RUNS_FOR_RESNET50 * usual.schedule.steps:
            larger = {"model": catalogue.WEIGHTS["resnet50"]}
            return budget.fill(larger, functools.partial(self._estimate, budget.splits))
        return choices

    def _estimate_phases(
        self, model: Model[Any], train: Split, job: Job[BoxRecipe]
    ) -> TimeEstimate:
        phase = _detector_phase(model, timing.trial_images(train, job), job)
        return TimeEstimate(timing.seconds_per_step(phase, job), 0)

    def _run_phases(self, model: Model[Any], splits: Splits, job: Job[BoxRecipe]) -> float:
        def evaluate() -> tuple[str, float]:
            assert splits.monitored
            evaluator, (name, split) = self._evaluator(model), splits.monitored
            per_image = evaluator.run(name, split, self.runtime.group, Reporter())
            return name, 1 - self.task.score(evaluator.evaluate(name, per_image))

        phase = _detector_phase(model, splits.train, job)
        if splits.monitored:
            phase = replace(phase, evaluate=evaluate)
        return loop.train(phase, job).steps_per_second * phase.batch_size


class LocalizerTrainer(BoxTrainer):
    localizes = True

    def _trainable(self, train: Split) -> Split:
        return train.where(train.labels.sum(1) > 0)

    def _estimate_phases(
        self, model: Model[Any], train: Split, job: Job[BoxRecipe]
    ) -> TimeEstimate:
        sample = timing.trial_images(train, job)
        rpn_step = timing.seconds_per_step(_rpn_phase(model, sample, job), job)
        with tempfile.TemporaryDirectory(prefix="resnetkit-") as folder:  # for the proposals
            job = Job(Run(folder), job.recipe, job.runtime, job.reporter, compiled=False)
            started = time.perf_counter()
            phase = _rcnn_phase(model, sample, job)
            per_image = (time.perf_counter() - started) / len(sample)
        return TimeEstimate(rpn_step + timing.seconds_per_step(phase, job), len(train) * per_image)

    def _run_phases(self, model: Model[Any], splits: Splits, job: Job[BoxRecipe]) -> float:
        phase = _rpn_phase(model, splits.train, job)
        state = loop.train(phase, job)
        loop.train(_rcnn_phase(model, splits.train, job), job)
        return state.steps_per_second * phase.batch_size


def _detector_phase(model: Model[Any], train: Split, job: Job[BoxRecipe]) -> loop.Phase:
    network, settings = model.network, job.recipe.training
    kind = (
        TileBatches if job.recipe.detector.tile else WindowBatches if settings.window else Batches
    )
    loss = quality_loss.QualityLoss if settings.box_loss == "quality" else losses.DetectorLoss
    batches = kind(train, model.card, job)
    return _phase(
        "network",
        network.body,
        lambda frozen: loss(network, settings.regions, frozen),
        batches,
        job,
    )


def _rpn_phase(model: Model[Any], train: Split, job: Job[BoxRecipe]) -> loop.Phase:
    rpn, batches = model.network.rpn, Batches(train, model.card, job)
    return _phase(
        "network", rpn.body, lambda frozen: losses.ClassRpnLoss(rpn, frozen), batches, job
    )


def _rcnn_phase(model: Model[Any], train: Split, job: Job[BoxRecipe]) -> loop.Phase:
    rcnn, crops = model.network.rcnn, Crops(model, train, job)
    return _phase("r-cnn", rcnn.body, lambda frozen: losses.RcnnLoss(rcnn, frozen), crops, job)


def _thumbnail_side(recipe: BoxRecipe) -> int | None:
    return None if recipe.detector.tile else largest_short_side(recipe)


def _image_sides(train: Split, recipe: BoxRecipe) -> tuple[float, float]:
    sizes = (train.objects[name].size for name in train.names)
    sides = [seen_side(size, recipe.data.size, recipe.detector.long_side) for size in sizes]
    return round(float(np.median(sides)), 1), round(float(np.quantile(sides, 0.95)), 1)


def _phase(
    name: str,
    backbone: Backbone,
    objective: Callable[[int], nn.Module],
    batches: Batches | Crops,
    job: Job[BoxRecipe],
) -> loop.Phase:
    """Freeze what the recipe says. `objective` is made from the number of stages that the batches come through."""
    recipe, stages = job.recipe, job.recipe.freezing.stages
    prefix = backbone.prefix(stages).requires_grad_(False) if stages else nn.Identity()
    backbone.freeze_norms(backbone if recipe.freezing.norms else prefix)
    frozen = min(
        stages, backbone.taps[0]
    )  # the stages whose maps the pyramid reads must run in the objective
    stream: BatchStream = (
        through_frozen_prefix(backbone.prefix(frozen), batches, job.runtime) if frozen else batches
    )
    return loop.Phase(
        name,
        objective(frozen),
        stream,
        batches.sampler.images,
        batches.batch_size,
        recipe.optimizer,
        recipe.schedule,
        backbone=(backbone, recipe.training.backbone_rate),
    )
