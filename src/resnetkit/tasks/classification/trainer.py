"""A classifier's choices before the first step: its recipe, its network, its starting weights and its teacher."""

from resnetkit.backends.choosing import repays_compiling
from resnetkit.config.architectures import Architecture
from resnetkit.config.recipes import RecipeContext, Settings
from resnetkit.core.errors import ResnetkitError, choose
from resnetkit.core.progress import Reporter
from resnetkit.data.checks.inspection import training_split
from resnetkit.data.dataset import Dataset, Split
from resnetkit.results.runs import Run
from resnetkit.runtime import Runtime
from resnetkit.tasks.classification import (
    final_evaluation,
    finetune,
    finetune_pace,
    finetune_plan,
    head_phase,
    memory,
    recipes,
    scratch,
    starting_weights,
)
from resnetkit.tasks.classification.batches import largest_short_side
from resnetkit.tasks.classification.context import Context
from resnetkit.tasks.classification.scheme import LabelScheme
from resnetkit.tasks.classification.settings import ClassifierRecipe
from resnetkit.tasks.classification.teacher import Teacher
from resnetkit.tasks.splits import Splits
from resnetkit.tasks.timing import Budget, Pace, timed_steps
from resnetkit.tasks.trainer import FINETUNE, Fitted, Trainer
from resnetkit.training.job import Job
from resnetkit.weights import catalogue
from resnetkit.weights.file import Model
from resnetkit.workflows.models import load_classifier_for_features

# The most images for which ResNet-50 is the default on a CPU. Beyond, ResNet-18 takes under half the time.
RESNET50_UP_TO = {"bf16": 20_000, "fp32": 5_000}


class ClassifierTrainer(Trainer[ClassifierRecipe]):
    def __init__(
        self, scheme: LabelScheme, dataset: Dataset, runtime: Runtime, reporter: Reporter
    ) -> None:
        super().__init__(dataset, runtime, reporter)
        self.scheme = scheme
        self.teacher: Teacher | None = None

    def choose(self, given: Settings) -> tuple[str, str]:
        model, small, images = (
            given.get("model"),
            self.dataset.small_images,
            len(training_split(self.dataset)),
        )
        names_weights = model is not None and not catalogue.is_architecture(model)
        from_scratch = (
            "modern"
            if given.get("teacher")
            else "fast"
            if given.get("minutes") and not model
            else "paper"
        )
        name = given.get("name") or (from_scratch if small and not names_weights else FINETUNE)
        choose("recipe", name, list(recipes.RECIPES))
        if names_weights and name != FINETUNE:
            raise ResnetkitError(
                f"The recipe {name} starts from random weights, so --model must be an architecture such as resnet18. "
                f"To go on from {model}, give --recipe finetune."
            )
        if model is None and name == FINETUNE:
            large = self.runtime.accelerated or images <= RESNET50_UP_TO[self.runtime.precision]
            model = catalogue.WEIGHTS["resnet50" if large else "resnet18"]
        return name, model or recipes.default_network(name, given, images, small)

    def load_models(self, settings: Settings) -> None:
        if settings["name"] == FINETUNE:
            self.start = load_classifier_for_features(settings["model"], self.reporter)
        if (teacher := settings.get("teacher")) is not None:
            self.reporter.note(f"The teacher is {teacher}.")
            self.teacher = Teacher(teacher, self.scheme.task, self.runtime, self.reporter)
            self.other_models[teacher] = self.teacher.digest
            classes = self.dataset.classes
            counts = training_split(self.dataset).counts(len(classes))
            self.teacher.columns(
                [name for name, count in zip(classes, counts, strict=True) if count]
            )

    def recipe(self, given: Settings, situation: RecipeContext) -> ClassifierRecipe:
        recipe = recipes.resolve(given, situation)
        if recipe.head.only and (recipe.name != FINETUNE or recipe.schedule.minutes):
            raise ResnetkitError(
                "heads_only is for --recipe finetune, and leaves no tuning for --minutes to plan."
            )
        return recipe

    def folds_obstacle(self, recipe: ClassifierRecipe) -> str | None:
        if recipe.name != FINETUNE:
            return super().folds_obstacle(recipe)
        if (classes := len(self.dataset.classes)) > head_phase.MOST_CLASSES_FOR_FOLDS:
            return f"--folds takes up to {head_phase.MOST_CLASSES_FOR_FOLDS:,} classes, not {classes:,}."
        return None

    def kept_settings(self, recipe: ClassifierRecipe) -> Settings:
        assert self.start
        size = self.start.card.preprocessing.size
        return {} if size == (recipe.input.test_size or recipe.data.size) else {"size": size}

    def learnt_before(self, recipe: ClassifierRecipe) -> set[str]:
        learnt = super().learnt_before(recipe)
        return learnt | self.teacher.learnt if self.teacher else learnt

    def thumbnail_side(self, recipe: ClassifierRecipe) -> int | None:
        if recipe.schedule.minutes:  # the size is chosen after the thumbnails are made
            recipe = recipe.changed(
                data=recipe.data.changed(size=max(recipe.data.size, finetune_plan.LEVELS[-1].size))
            )
        return None if recipe.augmentation.kind == "shift" else largest_short_side(recipe)

    def reconsider_weights(self, recipe: ClassifierRecipe, train: Split, side: int | None) -> str:
        if not self.start:
            return recipe.model
        model, reason = recipe.model, f"for {len(train):,} images on this hardware"
        if model == catalogue.WEIGHTS["resnet50"] and not (side and side <= recipes.TINY_SIDE):
            other = catalogue.WEIGHTS["resnet50_clip"]
            if not (clip := self._if_available(other)):
                reason = f"because {other}, which is often more accurate, could not be fetched"
            elif starting_weights.clearly_better(
                self.start, clip, train, recipe.seed, self.runtime, self.reporter
            ):
                reason = f"because on a sample of these images they did clearly better than {other}"
            else:
                self.start, model, reason = (
                    clip,
                    other,
                    f"after trying {model} too, which had no clear lead here",
                )
        self.reporter.note(f"Chose the weights {model} {reason}. --model chooses others.")
        return model

    def _if_available(self, weights: str) -> Model | None:
        """None unless every process can load them."""
        try:
            model = load_classifier_for_features(weights, self.reporter)
        except ResnetkitError:
            model = None
        return (
            None
            if b"failed" in self.runtime.group.gather(b"loaded" if model else b"failed")
            else model
        )

    def plan_minutes(self, budget: Budget[ClassifierRecipe]) -> Settings:
        def measure(recipe: ClassifierRecipe) -> Pace:
            assert self.start
            job = Job(
                Run(""), recipe, self.runtime, Reporter(), compiled=False
            )  # which writes nothing
            context = Context(self.scheme, budget.splits, job, self.teacher)
            return finetune_pace.measure(self.start, context, timed_steps(recipe) // 2)

        if self.start:
            return finetune_plan.choose(budget, self.start.card.spec, measure)
        chosen, usual = self.steps_to_fill(budget, {}), budget.recipe({})
        # A long run suits a wider network, which takes about half as many steps in the time.
        length = {"steps": chosen["steps"] // 2, "batch_size": usual.data.batch_size}
        model = recipes.default_network(usual.name, length, 0, self.dataset.small_images)
        if "model" in budget.given or model == usual.model:
            return chosen
        return self.steps_to_fill(budget, {"model": model})

    def remark(self, recipe: ClassifierRecipe, architecture: Architecture, holds_out: bool) -> None:
        dataset, note = self.dataset, self.reporter.note
        cards = [model.card for model in (self.start, self.teacher) if model]
        # Published weights have no record of their images, so a leak can only be suspected, from the classes.
        suspects = [set(card.classes) for card in cards if not card.trained_on]
        if dataset.in_memory and holds_out and set(dataset.classes) in suspects:
            note(
                "If the model or the teacher was trained on this data, that flatters the validation score."
            )
        if dataset.small_images and recipe.name != FINETUNE and not architecture.small_images:
            note(
                f"{recipe.model} scales every image up to {recipe.data.size} px. The cifar- networks suit small images."
            )

    def compiles(
        self, recipe: ClassifierRecipe, architecture: Architecture, before: bool | None
    ) -> bool:
        # Under torch.compile, activation checkpointing would update BatchNorm's running statistics twice.
        if memory.recomputes(recipe, architecture, self.runtime):
            return False
        if (
            decided := before if recipe.execution.compile is None else recipe.execution.compile
        ) is not None:
            return decided
        if recipe.schedule.minutes:  # the plan was measured without it
            return False
        pixels = recipe.schedule.steps * recipe.data.batch_size * recipe.data.size**2
        return repays_compiling(pixels, architecture.depth, self.runtime)

    def length_in_words(self, recipe: ClassifierRecipe, images: int) -> str:
        return (
            "new heads on the frozen network"
            if recipe.head.only
            else super().length_in_words(recipe, images)
        )

    def fit(self, splits: Splits, job: Job[ClassifierRecipe]) -> Fitted:
        context = Context(self.scheme, splits, job, self.teacher)
        trained = finetune.train(self.start, context) if self.start else scratch.train(context)
        return final_evaluation.finish(trained, context)
