"""Planning and fitting a run of a detector or a localizer.

Faster R-CNN trains in one phase, and a localizer in two: its RPN, and then its R-CNN. The steps
differ in shape from one to the next, so they are never compiled. `probing` fits a DETR.
"""

import abc
import functools
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import nn

from resnetkit.config.recipes import RecipeContext, Settings
from resnetkit.core.errors import ResnetkitError, choose
from resnetkit.data.dataset import Split
from resnetkit.models.backbone import Backbone
from resnetkit.models.detection.detector import Detector
from resnetkit.models.detection.detr import ProbedDetr
from resnetkit.models.detection.localizer import Localizer
from resnetkit.results import Evaluation
from resnetkit.results.runs import Run
from resnetkit.tasks import backbones, continuing, planning, recall, timing
from resnetkit.tasks.backbone_trainer import BackboneTrainer
from resnetkit.tasks.detection import batches, detr_trial, losses, probing, recipes, starting
from resnetkit.tasks.detection.evaluator import BoxEvaluator
from resnetkit.tasks.detection.predictor import Detections
from resnetkit.tasks.detection.recipes import BoxData, BoxRecipe
from resnetkit.tasks.evaluation import PerImage
from resnetkit.tasks.predictor import TestOptions, TorchModel
from resnetkit.tasks.splits import DividedData, Splits, divide
from resnetkit.tasks.timing import TimeBudget, TimeEstimate
from resnetkit.tasks.trainer import FINETUNE, TrainingPlan
from resnetkit.training import loop
from resnetkit.training.averaging import averaged
from resnetkit.training.job import Job
from resnetkit.training.optimizers import SlowBackbone
from resnetkit.training.step import BatchStream, through_frozen_prefix
from resnetkit.weights import catalogue
from resnetkit.weights.file import Model

# With time for this many usual runs of ResNet-18, `--minutes` takes DETR's ResNet-50, which has
# learnt COCO. That is under three times slower, so it still gets the usual number of steps.
RUNS_FOR_RESNET50 = 3
DETR_WEIGHTS = catalogue.PUBLISHED["detr"].address
CROP_MODEL = catalogue.WEIGHTS["resnet50_clip"]

BoxPlan = TrainingPlan[BoxRecipe]
BoxDraft = planning.Draft[BoxRecipe]
BoxJob = Job[BoxRecipe]


class BoxTrainer(BackboneTrainer[BoxPlan, BoxEvaluator]):
    """What training a detector and a localizer have in common."""

    def plan(self) -> BoxPlan:
        setup = self.setup
        if setup.resumed:
            recipe = planning.resumed_recipe(setup, BoxRecipe)
            start = self._load_start(recipe.model, recipe.flat())
            data = planning.resumed_data(setup, recipe, thumbnail_side=_thumbnail_side(recipe))
            return BoxPlan(recipe=recipe, data=data, splits=self._splits(data, recipe), start=start)

        name = choose("recipe for boxes", setup.overrides.get("name", FINETUNE), [*recipes.RECIPES])
        model = self._asked_model()
        if model is not None:
            start = self._load_start(model, setup.overrides)
            draft = planning.first_draft(setup, self._resolve, name, model, start)
        else:  # no weights are fetched until the data has shown which suit it
            architecture = backbones.default_architecture(setup)
            draft = planning.first_draft(setup, self._resolve, name, architecture)
        if planning.continues_users_model(draft):
            if not setup.overrides.get("classes"):
                planning.refuse_forgetting(setup, draft)
            draft = draft.keeping(self._sizes_of_start(draft))
        data = planning.check_and_divide(setup, draft, thumbnail_side=_thumbnail_side(draft.recipe))
        draft = planning.adapt_to_data(setup, draft, data)
        if model is None and draft.recipe.training.pretrained:
            draft = self._with_default_start(draft, data)
        splits = self._splits(data, draft.recipe)
        self._check_recall(draft.recipe, splits)
        if draft.recipe.schedule.minutes:
            load_backbone = functools.partial(backbones.load_start, setup, settings=setup.overrides)
            budget = TimeBudget(setup, draft, splits, load_backbone)
            draft = budget.settle(self._choices_for_minutes(budget))
        return BoxPlan(recipe=draft.recipe, data=data, splits=splits, start=draft.start)

    # What a detector and a localizer do differently

    @abc.abstractmethod
    def _box_data(self, train: Split) -> BoxData:
        """Return what the recipe needs to know of the training images."""

    @abc.abstractmethod
    def _estimate_training(self, model: Model[Any], train: Split, job: BoxJob) -> TimeEstimate:
        """Return the time that `_train` would take, measured through a `timing.trial_job`."""

    def _trainable(self, train: Split) -> Split:
        """Return the training images that the network can learn from."""
        return train

    def _with_default_start(self, draft: BoxDraft, data: DividedData) -> BoxDraft:
        """Return `draft`, which has only an architecture, with weights to start from."""
        model = catalogue.WEIGHTS[draft.recipe.model]
        backbones.note_choice(self.setup, model)
        return draft.with_weights(model, self._load_start(model, self.setup.overrides))

    def _choices_for_minutes(self, budget: TimeBudget[BoxRecipe]) -> Settings:
        """Return the settings that make the best of `--minutes`."""
        return budget.fill({}, functools.partial(self._estimate, budget.splits))

    # The steps of `plan`

    def _asked_model(self) -> str | None:
        """Return the model that the user's settings ask for, if they do."""
        overrides = self.setup.overrides
        if overrides.get("model") is None and recipes.asks_for_detr(overrides):
            return DETR_WEIGHTS
        return overrides.get("model")

    def _load_start(self, model: str, settings: Settings) -> Model[Any] | None:
        return backbones.load_start(self.setup, model, settings)

    def _resolve(
        self, settings: Settings, context: RecipeContext, start: Model[Any] | None
    ) -> BoxRecipe:
        train = self._trainable(divide(self.dataset, [], settings.get("classes")).train)
        start_settings = start.card.detection if start else None
        return recipes.resolve(settings, context, self._box_data(train), start_settings)

    def _sizes_of_start(self, draft: BoxDraft) -> Settings:
        """Return the starting model's image size, if the run goes on with the same objects."""
        assert draft.start
        card = draft.start.card
        if card.task != self.task.name or not continuing.shares_classes(card, self.dataset.classes):
            return {}
        assert card.detection
        if card.detection.tile or draft.recipe.detector.tile:
            return {}
        return {"size": card.preprocessing.size, "long_side": card.detection.long_side}

    def _check_recall(self, recipe: BoxRecipe, splits: Splits) -> None:
        """Refuse a `--recall` that the validation images cannot serve."""
        if recipe.recall and self.task.name == "localize":
            raise ResnetkitError("A localizer always gives its five guesses. Leave out --recall.")
        evidence = [splits.held_out["val"]] if "val" in splits.held_out else []
        recall.refuse_too_few(recipe.recall, splits.classes, evidence)

    def _splits(self, data: DividedData, recipe: BoxRecipe) -> Splits:
        splits = divide(data.dataset, data.held_out, recipe.training.classes)
        with_objects = {
            name: split.uncached() for name, split in splits.held_out.items() if split.labels.any()
        }
        return replace(splits, train=self._trainable(splits.train), held_out=with_objects)

    def _estimate(self, splits: Splits, draft: BoxDraft) -> TimeEstimate:
        """Return the time of the draft's run, by the rates that a throwaway model shows."""
        recipe = draft.recipe
        job = timing.trial_job(recipe, self.runtime, timing.timed_steps(recipe))
        model = self._initial_model(splits, recipe, draft.start)
        training = self._estimate_training(model, splits.train, job)
        model.network.eval()

        per_image = self._seconds_per_scored_image(model, splits)
        scoring = timing.scored_images(splits, recipe) * per_image / self.runtime.group.size
        return TimeEstimate(training.per_step, training.fixed + scoring)

    # The steps of `fit`

    def _announce(self, recipe: BoxRecipe) -> None:
        task, size, tile = self.task.name, recipe.data.size, recipe.detector.tile
        if not tile:
            self.reporter.note(
                f"The task is {task}, on images scaled to a short side of {size} px."
            )
            return
        self.reporter.note(
            f"The task is {task}. So that small objects stay visible, it trains on crops of "
            f"{tile} px, scaled to {size}, and the model predicts in tiles. "
            "--set tile=none trains on whole images."
        )

    def _initial_model(
        self, splits: Splits, recipe: BoxRecipe, start: Model[Any] | None
    ) -> Model[Any]:
        category_ids = self.dataset.category_ids
        card = starting.initial_card(self.task.name, recipe, splits, category_ids, start)
        network = starting.initial_network(self.task.torch_side().network, card, recipe, start)
        return Model(card, self.runtime.place(network))

    def _evaluator(self, model: Model[Any]) -> BoxEvaluator:
        predictor = self.task.predictor([TorchModel(model, self.runtime)], TestOptions())
        evaluator = self.task.torch_side().evaluator(predictor)
        assert isinstance(evaluator, BoxEvaluator)
        return evaluator


class DetectorTrainer(BoxTrainer):
    """Chooses a detector and trains it, and then chooses its minimum score."""

    def _box_data(self, train: Split) -> BoxData:
        return BoxData.of(train)

    def _load_start(self, model: str, settings: Settings) -> Model[Any] | None:
        start = super()._load_start(model, settings)
        if start and recipes.stays_detr(settings, start.card.detection):
            return self._with_crop_network(start, settings.get("crop_model"))
        return start

    def _with_crop_network(self, detr: Model[Any], crop_model: str | None) -> Model[Any]:
        """Return a DETR with the network that will see its crops."""
        if not isinstance(detr.network, ProbedDetr):
            classifier = self.setup.loader.starting_classifier(crop_model or CROP_MODEL)
            if not crop_model:
                self.reporter.note(
                    f"The classes come from {CROP_MODEL}'s features of each box. "
                    "--set crop_model=resnet50 chooses others."
                )
            return starting.with_crop_network(detr, classifier)
        if crop_model:
            raise ResnetkitError(
                "This DETR keeps the network that it has for crops. Leave out --set crop_model."
            )
        return detr

    def _with_default_start(self, draft: BoxDraft, data: DividedData) -> BoxDraft:
        """Return the draft for DETR if its boxes suit the objects, or else for Faster R-CNN."""
        if "design" not in self.setup.overrides:
            detr = self._detr_by_trial(draft.recipe, data)
            if detr:
                return draft.with_weights(DETR_WEIGHTS, detr)
        return super()._with_default_start(draft, data)

    def _detr_by_trial(self, recipe: BoxRecipe, data: DividedData) -> Model[Any] | None:
        """Return DETR as the start if its boxes cover the objects well enough, and say which."""
        note = self.reporter.note
        train = self._splits(data, recipe).train.uncached()
        objection = detr_trial.objection(recipe, self.setup.overrides, train, self.runtime)
        if objection:
            takes_detr = recipes.shaping_keys(self.setup.overrides) <= recipes.DETR_KEYS
            remedy = " --model detr insists." if takes_detr and recipe.name == FINETUNE else ""
            note(f"This trains Faster R-CNN with no trial of DETR, since {objection}.{remedy}")
            return None
        detr = self.if_available(lambda: self.setup.loader.starting_weights(DETR_WEIGHTS))
        if not detr:
            note(f"{DETR_WEIGHTS} could not be fetched for a trial, so this trains Faster R-CNN.")
            return None
        covered = detr_trial.untrained_recall(detr, train, self.runtime, self.reporter)
        finding = f"DETR's boxes have a recall of {covered:.0%} on a sample of the training images"
        if covered < detr_trial.LEAST_RECALL:
            note(f"{finding}. That is too low, so this trains Faster R-CNN. --model detr insists.")
            return None

        start = self.if_available(lambda: self._with_crop_network(detr, None))
        if start:
            note(f"{finding}, so this starts from it. --set design=pyramid trains Faster R-CNN.")
        else:
            note(f"{finding}, but {CROP_MODEL} could not be fetched, so this trains Faster R-CNN.")
        return start

    def _train(self, model: Model[Any], splits: Splits, job: BoxJob) -> float:
        if model.card.is_detr:
            return probing.train(model, splits.train, job)
        phase = _detector_phase(model, splits.train, job)
        phase, kept = averaged(phase, model.network, job.recipe.training.averaging)
        images_per_second = self._train_with_curve(replace(model, network=kept), phase, splits, job)
        model.network.load_state_dict(kept.state_dict())
        return images_per_second

    def _estimate_training(self, model: Model[Detector], train: Split, job: BoxJob) -> TimeEstimate:
        phase = _detector_phase(model, timing.trial_images(train, job), job)
        return TimeEstimate(per_step=timing.seconds_per_step(phase, job), fixed=0)

    def _choices_for_minutes(self, budget: TimeBudget[BoxRecipe]) -> Settings:
        """Also trade the default ResNet-18 for ResNet-50, if there is time enough."""
        usual = budget.recipe({})
        choices = super()._choices_for_minutes(budget)
        is_default = (
            usual.model == catalogue.WEIGHTS["resnet18"] and "model" not in budget.overrides
        )
        if is_default and choices["steps"] >= RUNS_FOR_RESNET50 * usual.schedule.steps:
            larger = {"model": DETR_WEIGHTS, "design": "pyramid", "frozen_stages": 2}
            return budget.fill(larger, functools.partial(self._estimate, budget.splits))
        return choices

    def _finish(
        self,
        model: Model[Detector],
        evaluator: BoxEvaluator,
        per_image: PerImage[Detections],
        splits: Splits,
        job: BoxJob,
    ) -> tuple[Model[Detector], Evaluation]:
        """Choose the minimum score on the validation images, and give the figures at that score."""
        name, _ = splits.final
        validation = splits.held_out.get("val")
        if validation:
            answers = per_image
            if name != "val":
                answers = self._run_over(evaluator, "val", validation, job)
            model = self._with_best_min_score(model, evaluator, answers)
            card = evaluator.fit_recall(model.card, job.recipe.recall, answers, self.reporter)
            model = replace(model, card=card)

        evaluation = evaluator.summarise(name, per_image)
        if name == "val":
            evaluation = evaluator.cross_fitted(evaluation, per_image, job.recipe.seed)
        self._end_curve(evaluation, splits, job)
        return model, evaluation

    def _with_best_min_score(
        self, model: Model[Detector], evaluator: BoxEvaluator, validation: PerImage[Detections]
    ) -> Model[Detector]:
        """Return the model with the best minimum score in its card, and set `evaluator` to that."""
        assert model.card.detection
        score = evaluator.best_min_score(validation)
        if score is None:
            return model
        evaluator.predictor.min_score = score
        self.reporter.note(
            f"The minimum score {score} has the best F1 in validation, "
            "so it is the model's default."
        )
        detection = model.card.detection.changed(min_score=score)
        return replace(model, card=model.card.changed(detection=detection))


class LocalizerTrainer(BoxTrainer):
    """Trains the classifier with its RPNs, and then the R-CNN on their proposals."""

    def _box_data(self, train: Split) -> BoxData:
        return BoxData.of(train, for_localizer=True)

    def _trainable(self, train: Split) -> Split:
        return train.where(train.labels.sum(1) > 0)

    def _train(self, model: Model[Localizer], splits: Splits, job: BoxJob) -> float:
        rpn_phase = _rpn_phase(model, splits.train, job)
        rpn_state = loop.train(rpn_phase, job)
        loop.train(_rcnn_phase(model, splits.train, job), job)
        return rpn_state.steps_per_second * rpn_phase.batch_size

    def _finish(
        self,
        model: Model[Localizer],
        evaluator: BoxEvaluator,
        per_image: PerImage[Detections],
        splits: Splits,
        job: BoxJob,
    ) -> tuple[Model[Localizer], Evaluation]:
        name, _ = splits.final
        return model, evaluator.summarise(name, per_image)

    def _estimate_training(
        self, model: Model[Localizer], train: Split, job: BoxJob
    ) -> TimeEstimate:
        sample = timing.trial_images(train, job)
        rpn_step = timing.seconds_per_step(_rpn_phase(model, sample, job), job)
        # Making the second phase runs the RPN over every image, and saves the proposals.
        with tempfile.TemporaryDirectory(prefix="resnetkit-") as folder:
            job = Job(Run(folder), job.recipe, job.runtime, job.reporter, compiled=False)
            started = time.perf_counter()
            rcnn_phase = _rcnn_phase(model, sample, job)
            per_image = (time.perf_counter() - started) / len(sample)
        rcnn_step = timing.seconds_per_step(rcnn_phase, job)
        return TimeEstimate(per_step=rpn_step + rcnn_step, fixed=len(train) * per_image)


def _thumbnail_side(recipe: BoxRecipe) -> int | None:
    """Return the short side of the copies of images worth keeping. Tiles and DETR read none."""
    if recipe.detector.tile or recipe.detector.design == "detr":
        return None
    return recipe.largest_short_side


# Phases


def _detector_phase(model: Model[Detector], train: Split, job: BoxJob) -> loop.Phase:
    settings = job.recipe.training
    loss_type = losses.DETECTOR_LOSSES[settings.box_loss]
    make_loss = functools.partial(loss_type, model.network, settings.regions)
    batcher = batches.BoxBatcher(batches.detector_crops(train, model.card, job), model.card, job)
    return _phase("network", model.network.body, make_loss, batcher, job)


def _rpn_phase(model: Model[Localizer], train: Split, job: BoxJob) -> loop.Phase:
    rpn = model.network.rpn
    batcher = batches.BoxBatcher(batches.WholeImages(train, model.card, job), model.card, job)
    return _phase("network", rpn.body, functools.partial(losses.ClassRpnLoss, rpn), batcher, job)


def _rcnn_phase(model: Model[Localizer], train: Split, job: BoxJob) -> loop.Phase:
    rcnn = model.network.rcnn
    batcher = batches.BoxBatcher(batches.WarpedProposals(train, model, job), model.card, job)
    return _phase("r-cnn", rcnn.body, functools.partial(losses.RcnnLoss, rcnn), batcher, job)


def _phase(
    name: str,
    backbone: Backbone,
    make_loss: Callable[[int], nn.Module],
    batcher: batches.BoxBatcher,
    job: BoxJob,
) -> loop.Phase:
    """Freeze what the recipe says, and return the phase.

    The batches go through the frozen stages before they reach the loss, which is faster.
    `make_loss` is told how many those are.
    """
    recipe = job.recipe
    backbones.freeze(backbone, recipe)

    # The loss needs the later maps.
    stages_ahead = min(recipe.freezing.stages, backbone.output_stages[0])
    stream: BatchStream = batcher
    if stages_ahead:
        stream = through_frozen_prefix(backbone.prefix(stages_ahead), batcher, job.runtime)
    return loop.Phase(
        name,
        make_loss(stages_ahead),
        stream,
        batcher.source.epoch_length,
        batcher.source.batch_size,
        recipe.optimizer,
        recipe.schedule,
        backbone=SlowBackbone(backbone, recipe.training.backbone_rate),
    )
