"""Planning and fitting a run for pixels. It has one phase."""

import functools
import time
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from resnetkit.config.card import Card, Segmentation
from resnetkit.config.recipes import RecipeContext, Settings
from resnetkit.core.errors import choose, counted
from resnetkit.data.checks.inspection import training_split
from resnetkit.data.regions import UNNAMED
from resnetkit.models.segmenter import Segmenter
from resnetkit.results import Evaluation
from resnetkit.runtime import seeded
from resnetkit.tasks import backbones, continuing, planning, timing
from resnetkit.tasks.backbone_trainer import BackboneTrainer
from resnetkit.tasks.evaluation import PerImage
from resnetkit.tasks.predictor import TorchModel
from resnetkit.tasks.semantic import recipes
from resnetkit.tasks.semantic.batches import CropBatcher
from resnetkit.tasks.semantic.evaluator import WORST_IMAGES, PixelEvaluator
from resnetkit.tasks.semantic.inference import TorchSegmenter
from resnetkit.tasks.semantic.loss import PixelLoss
from resnetkit.tasks.semantic.recipes import PixelData, PixelRecipe
from resnetkit.tasks.splits import DividedData, Splits, divide, fixed_sample
from resnetkit.tasks.timing import TimeBudget, TimeEstimate
from resnetkit.tasks.trainer import FINETUNE, TrainingPlan
from resnetkit.training import loop
from resnetkit.training.job import Job
from resnetkit.training.optimizers import SlowBackbone
from resnetkit.training.step import BatchStream, through_frozen_prefix
from resnetkit.weights.file import Model

# BatchNorm's statistics average about this many batches, or a tenth of a shorter run's.
NORM_BATCHES = 50

PixelDraft = planning.Draft[PixelRecipe]
PixelJob = Job[PixelRecipe]


@dataclass(frozen=True, kw_only=True)
class PixelPlan(TrainingPlan[PixelRecipe]):
    def length_in_words(self) -> str:
        training = self.recipe.training
        batch_size = min(self.recipe.data.batch_size, len(self.splits.train) * training.crops)
        return (
            f"{counted(self.recipe.schedule.steps, 'step')} with a batch of {batch_size} crops "
            f"of {training.crop} px"
        )


class PixelTrainer(BackboneTrainer[PixelPlan, PixelEvaluator]):
    def plan(self) -> PixelPlan:
        setup = self.setup
        if setup.resumed:
            recipe = planning.resumed_recipe(setup, PixelRecipe)
            start = backbones.load_start(setup, recipe.model, recipe.flat())
            data = planning.resumed_data(setup, recipe)
            return PixelPlan(recipe=recipe, data=data, splits=_splits(data), start=start)

        load_start = functools.partial(backbones.load_start, setup, settings=setup.overrides)
        name = choose("recipe for pixels", setup.overrides.get("name", FINETUNE), recipes.RECIPES)
        model = backbones.choose_model(setup)
        backbones.note_choice(setup, model)
        listed = PixelData.of(training_split(self.dataset))
        resolve = functools.partial(_resolve, listed)
        draft = planning.first_draft(setup, resolve, name, model, load_start(model))
        draft = self._going_on_from_start(draft)
        data = planning.check_and_divide(setup, draft)
        draft = planning.adapt_to_data(setup, draft, data)
        splits = _splits(data)
        if draft.recipe.schedule.minutes:
            budget = TimeBudget(setup, draft, splits, load_start)
            draft = budget.settle(budget.fill({}, functools.partial(self._estimate, splits)))
        return PixelPlan(recipe=draft.recipe, data=data, splits=splits, start=draft.start)

    def _train(self, model: Model[Segmenter], splits: Splits, job: PixelJob) -> float:
        phase = _phase(model, CropBatcher(splits.train, model.card, job), job)
        return self._train_with_curve(model, phase, splits, job)

    def _finish(
        self,
        model: Model[Segmenter],
        evaluator: PixelEvaluator,
        per_image: PerImage[Any],
        splits: Splits,
        job: PixelJob,
    ) -> tuple[Model[Segmenter], Evaluation]:
        name, _ = splits.final
        evaluation = evaluator.summarise(name, per_image)
        self._end_curve(evaluation, splits, job)
        return model, evaluation

    def _going_on_from_start(self, draft: PixelDraft) -> PixelDraft:
        """Keep the scale and the decoder of a starting model that has some of the same classes."""
        card = draft.start.card if draft.start else None
        classes = divide(self.dataset, []).classes
        if not (card and card.segmentation and continuing.shares_classes(card, classes)):
            return draft
        planning.refuse_forgetting(self.setup, draft)
        if all(map(UNNAMED.fullmatch, classes)):  # any two sets of masks may have 0 and 255
            return draft
        shape = card.segmentation.model_dump(include=PixelRecipe.keys_of("decoder"))
        return draft.keeping(shape | {"size": card.preprocessing.size})

    def _estimate(self, splits: Splits, draft: PixelDraft) -> TimeEstimate:
        """Return the time of the draft's run, by the rates that a throwaway model shows."""
        recipe = draft.recipe
        job = timing.trial_job(recipe, self.runtime, timing.timed_steps(recipe))
        model = self._initial_model(splits, recipe, draft.start)

        # A run decodes each image once. So a few are decoded and timed before the steps are.
        sample = splits.train.where(fixed_sample(splits.train, recipe.data.batch_size))
        batcher = CropBatcher(sample, model.card, job)
        started = time.perf_counter()
        batcher.cropper.decode_all()
        decoding = (time.perf_counter() - started) * len(splits.train) / len(sample)
        per_step = timing.seconds_per_step(_phase(model, batcher, job), job)

        per_image = self._seconds_per_scored_image(model, splits)
        scored = timing.scored_images(splits, recipe) / self.runtime.group.size + WORST_IMAGES
        return TimeEstimate(per_step, decoding / self.runtime.threads + scored * per_image)

    def _announce(self, recipe: PixelRecipe) -> None:
        size, tile = recipe.data.size, recipe.decoder.tile
        scale = f"to a short side of {size} px"
        if tile:
            scale = f"by {size / tile:.2g} whatever their size, so that thin parts stay visible"
        self.reporter.note(f"The task is {self.task.name}, on crops of images scaled {scale}.")

    def _initial_model(
        self, splits: Splits, recipe: PixelRecipe, start: Model[Any] | None
    ) -> Model[Segmenter]:
        image_side = PixelData.of(splits.train).typical_side
        card = backbones.initial_card(self.task.name, recipe, splits.classes, start).changed(
            segmentation=Segmentation(**dict(recipe.decoder), image_side=image_side)
        )
        with seeded(recipe.seed):
            network = Segmenter(card)
        if start:
            _inherit(network, card, start)
        return Model(card, self.runtime.place(network))

    def _evaluator(self, model: Model[Segmenter]) -> PixelEvaluator:
        return PixelEvaluator(TorchSegmenter(TorchModel(model, self.runtime)))


def _resolve(
    data: PixelData, settings: Settings, context: RecipeContext, start: Model[Any] | None
) -> PixelRecipe:
    return recipes.resolve(settings, context, data)


def _splits(data: DividedData) -> Splits:
    splits = divide(data.dataset, data.held_out)
    labelled = {name: split for name, split in splits.held_out.items() if split.labels.any()}
    return replace(splits, held_out=labelled)


def _inherit(network: Segmenter, card: Card, start: Model[Any]) -> None:
    """Copy any model's encoder. A model for pixels also gives its decoder, and its classes."""
    backbones.copy_backbone(start.network, network.body)
    if not isinstance(start.network, Segmenter):
        return
    source, target = start.network.decoder, network.decoder
    backbones.copy_matching(source, target, skipped=("classifier.",))
    if source.subdivision == target.subdivision:
        labels = backbones.known_labels(card, start.card)
        backbones.copy_outputs(source.classifier, target.classifier, labels, target.subdivision**2)


def _phase(model: Model[Segmenter], batcher: CropBatcher, job: PixelJob) -> loop.Phase:
    """Freeze what the recipe says, and return the phase."""
    recipe, body = job.recipe, model.network.body
    backbones.freeze(body, recipe)
    for module in model.network.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1 / min(NORM_BATCHES, max(1, recipe.schedule.steps / 10))

    stream: BatchStream = batcher
    if recipe.freezing.stages:
        # The first stage then runs ahead of the loss, at the speed of `predict`.
        stream = through_frozen_prefix(body.prefix(1), batcher, job.runtime, keeps_inputs=True)
    return loop.Phase(
        "network",
        PixelLoss(model.network, recipe.training.dice),
        stream,
        batcher.epoch_length,
        batcher.batch_size,
        recipe.optimizer,
        recipe.schedule,
        backbone=SlowBackbone(body, recipe.training.backbone_rate),
    )
