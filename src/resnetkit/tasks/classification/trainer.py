"""A classifier's run, from top to bottom.

`plan` chooses the recipe, the network, the starting weights and the teacher. `fit` then calls
`finetune` or `train_from_scratch`, and `finish`.
"""

import functools
from dataclasses import dataclass, replace

from resnetkit.backends.choosing import repays_compiling
from resnetkit.config.recipes import RecipeContext, Settings
from resnetkit.core.errors import ResnetkitError, choose, listing
from resnetkit.core.progress import Reporter
from resnetkit.data.checks.inspection import training_split
from resnetkit.data.dataset import Dataset
from resnetkit.data.opening import open_unlabelled
from resnetkit.results.runs import Run
from resnetkit.tasks import planning, recall, timing
from resnetkit.tasks.classification import (
    heads,
    minutes,
    own_functions,
    recipes,
    starting_weights,
    unlabelled,
)
from resnetkit.tasks.classification.batches import largest_short_side
from resnetkit.tasks.classification.context import ClassifierContext
from resnetkit.tasks.classification.finetune import finetune
from resnetkit.tasks.classification.finishing import finish
from resnetkit.tasks.classification.network_phase import recomputes_activations
from resnetkit.tasks.classification.recipes import ClassifierRecipe
from resnetkit.tasks.classification.schemes import LabelScheme
from resnetkit.tasks.classification.scratch import train_from_scratch
from resnetkit.tasks.classification.teacher import Teacher
from resnetkit.tasks.classification.unlabelled import UnlabelledPhotos
from resnetkit.tasks.splits import DividedData, Splits, divide
from resnetkit.tasks.timing import TimeBudget, TimeEstimate
from resnetkit.tasks.trainer import FINETUNE, Fitted, Trainer, TrainingPlan, TrainingSetup
from resnetkit.training.job import Job
from resnetkit.weights import catalogue
from resnetkit.weights.file import Model

# The most images for which ResNet-50 is the default on a CPU. ResNet-18 takes under half the time.
RESNET50_UP_TO = {"bf16": 20_000, "int16": 5_000, "fp32": 5_000}

ClassifierDraft = planning.Draft[ClassifierRecipe]


@dataclass(frozen=True, kw_only=True)
class ClassifierPlan(TrainingPlan[ClassifierRecipe]):
    """A plan with any teacher to distil from, and any photos that it labels."""

    teacher: Teacher | None
    photos: UnlabelledPhotos | None

    def length_in_words(self) -> str:
        if self.recipe.head.only:
            return "new heads on the frozen network"
        if self.recipe.head.error_to_tune:
            return f"new heads and, if tuning pays, {super().length_in_words()}"
        return super().length_in_words()


class ClassifierTrainer(Trainer[ClassifierPlan]):
    """Trains `classify` and `multilabel`. The `scheme` has all that differs between the two."""

    def __init__(self, scheme: LabelScheme, setup: TrainingSetup) -> None:
        super().__init__(setup)
        self.scheme = scheme

    def plan(self) -> ClassifierPlan:
        setup = self.setup
        if setup.resumed:
            recipe = planning.resumed_recipe(setup, ClassifierRecipe)
            start = self._load_start(recipe.name, recipe.model)
            teacher = self._load_teacher(recipe.loss.teacher)
            data = planning.resumed_data(setup, recipe, thumbnail_side=_thumbnail_side(recipe))
            folder = _open_unlabelled(recipe.loss.unlabelled, teacher)
            photos, data = self._admit(folder, data, recipe, teacher)
            return self._plan_of(recipe, data, start, teacher, photos)

        name, model = self._recipe_and_model()
        start = self._load_start(name, model)
        teacher = self._load_teacher(setup.overrides.get("teacher"))
        folder = _open_unlabelled(setup.overrides.get("unlabelled"), teacher)
        draft = planning.first_draft(setup, _resolve, name, model, start)
        draft = draft.keeping(own_functions.settings_of(setup.own))
        if planning.continues_users_model(draft):
            planning.refuse_forgetting(setup, draft)
            draft = draft.keeping(_size_of_start(draft))
        data = planning.check_and_divide(
            setup,
            draft,
            thumbnail_side=_thumbnail_side(draft.recipe),
            folds_refusal=self._folds_refusal(name),
            also_learnt=teacher.learnt if teacher else (),
            teacher=teacher.card if teacher else None,
        )
        draft = planning.adapt_to_data(setup, draft, data)
        if setup.own.model is not None:
            draft = draft.with_weights(self._stand_in(draft.context.side), None)
        _check_recall(draft.recipe, data)
        if draft.start and "model" not in setup.overrides:
            draft = self._with_best_weights(draft, data)
        photos, data = self._admit(folder, data, draft.recipe, teacher)
        splits = unlabelled.with_photos(divide(data.dataset, data.held_out), photos)
        if photos:
            draft = replace(draft, context=replace(draft.context, images=len(splits.train)))
        if draft.recipe.schedule.minutes:
            draft = self._for_minutes(draft, splits, teacher)
            _check_recall(draft.recipe, data)  # the heads may now take fewer images
        self._warn(draft, data, teacher)
        return self._plan_of(draft.recipe, data, draft.start, teacher, photos)

    def fit(self, plan: ClassifierPlan, job: Job[ClassifierRecipe]) -> Fitted:
        context = ClassifierContext(self.scheme, plan.splits, job, plan.teacher, self.setup.own)
        if plan.photos:
            context = unlabelled.with_soft_labels(context, plan.photos)
        trained = finetune(plan.start, context) if plan.start else train_from_scratch(context)
        return finish(trained, context)

    def _plan_of(
        self,
        recipe: ClassifierRecipe,
        data: DividedData,
        start: Model | None,
        teacher: Teacher | None,
        photos: UnlabelledPhotos | None,
    ) -> ClassifierPlan:
        own, splits = self.setup.own, divide(data.dataset, data.held_out)
        return ClassifierPlan(
            recipe=recipe,
            data=data,
            splits=unlabelled.with_photos(splits, photos),
            start=start,
            teacher=teacher,
            photos=photos,
            unlabelled_digest=photos.digest if photos else "",
            other_models={str(recipe.loss.teacher): teacher.digest} if teacher else {},
            fingerprints=own_functions.fingerprints(own, recipe, self.scheme, len(splits.classes)),
            wants_compiling=self._compiles(recipe, start),
        )

    def _recipe_and_model(self) -> tuple[str, str]:
        """Return the recipe's name and the model: as given, or the defaults for this data."""
        if self.setup.own.model is not None:
            return self._recipe_for_own_network(), self._stand_in()
        overrides, is_small = self.setup.overrides, self.dataset.small_images
        model, images = overrides.get("model"), len(training_split(self.dataset))
        names_weights = model is not None and not catalogue.is_architecture(model)
        if overrides.get("name"):
            name = overrides["name"]
        elif names_weights or not is_small:
            name = FINETUNE
        elif overrides.get("teacher"):
            name = "modern"
        elif overrides.get("minutes") and not model:
            name = "fast"
        else:
            name = "paper"
        choose("recipe", name, list(recipes.RECIPES))
        if names_weights and name != FINETUNE:
            raise ResnetkitError(
                f"The recipe {name} starts from random weights, so --model must be an architecture "
                f"such as resnet18. To go on from {model}, give --recipe finetune."
            )
        if model is None and name == FINETUNE:
            runtime = self.runtime
            affords_resnet50 = runtime.accelerated or images <= RESNET50_UP_TO[runtime.precision]
            is_large = affords_resnet50 and not overrides.get("unlabelled")
            model = catalogue.WEIGHTS["resnet50" if is_large else "resnet18"]
        return name, model or recipes.default_network(name, overrides, images, is_small)

    def _recipe_for_own_network(self) -> str:
        overrides = self.setup.overrides
        name = overrides.get("name") or ("modern" if overrides.get("teacher") else "paper")
        if name == FINETUNE:
            raise ResnetkitError(
                "The recipe finetune works on the stages of resnetkit's networks. Train your own "
                "by the recipe paper, modern or fast. It keeps any weights that it is built with."
            )
        return choose("recipe", name, list(recipes.RECIPES))

    def _stand_in(self, side: int | None = None) -> str:
        """Return the architecture whose defaults the user's own network takes.

        `side` is the typical image's, which for files is known only once they are checked.
        """
        is_small = self.dataset.small_images or (side is not None and side <= recipes.TINY_SIDE)
        return self.setup.own.stand_in or recipes.default_network("paper", {}, 0, is_small)

    def _load_start(self, recipe_name: str, model: str) -> Model | None:
        return self.setup.loader.starting_classifier(model) if recipe_name == FINETUNE else None

    def _load_teacher(self, model: str | None) -> Teacher | None:
        """Return the teacher, if there is one, once it is seen to know every class."""
        if model is None:
            return None
        self.reporter.note(f"The teacher is {model}.")
        teacher = Teacher(model, self.setup.loader.teacher(model), self.scheme.task, self.runtime)
        classes = self.dataset.classes
        counts = training_split(self.dataset).counts(len(classes))
        trained_classes = [name for name, count in zip(classes, counts, strict=True) if count]
        teacher.columns(trained_classes)  # refuses a teacher that lacks one of them
        return teacher

    def _admit(
        self,
        folder: Dataset | None,
        data: DividedData,
        recipe: ClassifierRecipe,
        teacher: Teacher | None,
    ) -> tuple[UnlabelledPhotos | None, DividedData]:
        """Return any unlabelled photos to learn from, and `data` with its record of them."""
        if not (folder and teacher):
            return None, data
        side = _thumbnail_side(recipe)
        return unlabelled.admit(folder, data, recipe, teacher, self.scheme, self.setup, side)

    def _folds_refusal(self, recipe_name: str) -> str | None:
        """Return why this run cannot be cross-validated, or None if it can."""
        if recipe_name != FINETUNE:
            return planning.NO_FOLDS
        classes = len(self.dataset.classes)
        if classes > heads.MAX_CLASSES_FOR_FOLDS:
            return f"--folds takes up to {heads.MAX_CLASSES_FOR_FOLDS:,} classes, not {classes:,}."
        return None

    def _with_best_weights(self, draft: ClassifierDraft, data: DividedData) -> ClassifierDraft:
        """Return `draft` with CLIP's weights, unless the default ones clearly do better."""
        assert draft.start
        model, side = draft.recipe.model, data.checked.short_side
        reason = f"for {len(data.train):,} images on this hardware"
        if draft.recipe.loss.unlabelled:
            reason = "for a small student"
        has_tiny_images = side and side <= recipes.TINY_SIDE
        if model == catalogue.WEIGHTS["resnet50"] and not has_tiny_images:
            other = catalogue.WEIGHTS["resnet50_clip"]
            clip = self.if_available(lambda: self.setup.loader.starting_classifier(other))
            if not clip:
                reason = f"because {other}, which is often more accurate, could not be fetched"
            elif starting_weights.clearly_better(
                draft.start, clip, data.train, draft.recipe.seed, self.runtime, self.reporter
            ):
                reason = f"because on a sample of these images they did clearly better than {other}"
            else:
                reason = f"after trying {model} too, which had no clear lead here"
                model, draft = other, draft.with_weights(other, clip)
        self.reporter.note(f"Chose the weights {model} {reason}. --model chooses others.")
        return draft

    def _for_minutes(
        self, draft: ClassifierDraft, splits: Splits, teacher: Teacher | None
    ) -> ClassifierDraft:
        """Return the draft that makes the best of `--minutes`."""
        load_start = functools.partial(self._load_start, draft.recipe.name)
        budget = TimeBudget(self.setup, draft, splits, load_start)

        def estimate(tried: ClassifierDraft) -> TimeEstimate:
            steps = timing.timed_steps(tried.recipe)
            job = Job(Run(""), tried.recipe, self.runtime, Reporter(), compiled=False)
            context = ClassifierContext(self.scheme, splits, job, teacher, self.setup.own)
            if tried.start:  # several drafts may be measured, so each gets less time
                return minutes.estimate_finetune(tried.start, context, steps // 2)
            return minutes.estimate_from_scratch(context, steps)

        def measure(choices: Settings) -> TimeEstimate:
            return estimate(budget.draft(choices))

        if draft.start:
            choices = minutes.choose_finetune(budget, draft.start.card.spec, measure)
        else:
            choices = minutes.choose_from_scratch(budget, self.dataset.small_images, estimate)
        return budget.settle(choices)

    def _warn(self, draft: ClassifierDraft, data: DividedData, teacher: Teacher | None) -> None:
        """Warn of whatever is doubtful in a new run's plan."""
        dataset, recipe, note = self.dataset, draft.recipe, self.reporter.note
        cards = [model.card for model in (draft.start, teacher) if model]
        # Published weights have no record of their images, so only the classes can hint at a leak.
        suspects = [set(card.classes) for card in cards if not card.trained_on]
        if dataset.in_memory and (data.held_out or data.folds) and set(dataset.classes) in suspects:
            note(
                "If the model or the teacher was trained on this data, that flatters the "
                "validation score."
            )
        earlier_targets = [target.label for card in cards for target in card.recall_targets]
        if earlier_targets and not recipe.recall:
            note(
                f"The earlier model's threshold for {listing(earlier_targets)} does not carry "
                "over. Give --recall again to keep one."
            )
        is_for_photos = not draft.context.architecture.small_images
        if dataset.small_images and recipe.name != FINETUNE and is_for_photos:
            note(
                f"{recipe.model} scales every image up to {recipe.data.size} px. "
                "The cifar- networks suit small images."
            )

    def _compiles(self, recipe: ClassifierRecipe, start: Model | None) -> bool:
        """Return whether the training step should go through torch.compile."""
        if self.setup.own.model is not None:  # its code may not compile, so only if asked
            return bool(recipe.execution.compile)
        architecture = planning.architecture_of(recipe.model, start)
        # Compiled, activation checkpointing would update BatchNorm's running statistics twice.
        if recomputes_activations(recipe, architecture, self.runtime):
            return False
        if recipe.execution.compile is not None:
            return recipe.execution.compile
        if self.setup.resumed:
            return self.setup.resumed.manifest.compiled
        if recipe.schedule.minutes:  # the plan was measured without it
            return False
        if self.setup.own.by_keyword:  # a loss of the user's may not compile either
            return False
        pixels = recipe.schedule.steps * recipe.data.batch_size * recipe.data.size**2
        return repays_compiling(pixels, architecture.depth, self.runtime)


def _resolve(settings: Settings, context: RecipeContext, start: Model | None) -> ClassifierRecipe:
    recipe = recipes.resolve(settings, context)
    may_skip_tuning = recipe.head.only or recipe.head.error_to_tune
    if may_skip_tuning and (recipe.name != FINETUNE or recipe.schedule.minutes):
        raise ResnetkitError(
            "heads_only and error_to_tune are for --recipe finetune, and may leave no tuning for "
            "--minutes to plan."
        )
    return recipe


def _open_unlabelled(folder: str | None, teacher: Teacher | None) -> Dataset | None:
    if folder is None:
        return None
    if teacher is None:
        raise ResnetkitError(
            "--unlabelled needs a model to label the photos. Run `resnet train DATA` first, and "
            "give that run as --teacher."
        )
    return open_unlabelled(folder)


def _check_recall(recipe: ClassifierRecipe, data: DividedData) -> None:
    """Refuse a `--recall` that the validation images and any out-of-fold scores cannot serve."""
    if not recipe.recall:
        return
    splits = divide(data.dataset, data.held_out)
    evidence = [splits.held_out["val"]] if "val" in splits.held_out else []
    if recipe.name == FINETUNE and len(splits.classes) <= heads.MAX_CLASSES_FOR_FOLDS:
        evidence.append(heads.fitting_sample(splits.train, recipe).scorable)
    recall.refuse_too_few(recipe.recall, splits.classes, evidence)


def _size_of_start(draft: ClassifierDraft) -> Settings:
    """Return the setting that keeps the image size of the user's model, if that is needed."""
    assert draft.start
    size = draft.start.card.preprocessing.size
    return {} if size == draft.recipe.test_size else {"size": size}


def _thumbnail_side(recipe: ClassifierRecipe) -> int | None:
    """Return the largest short side that training reads, or None if it keeps all in memory."""
    if recipe.augmentation.kind == "shift":
        return None
    if recipe.schedule.minutes:  # the size is chosen after the thumbnails are made
        size = max(recipe.data.size, minutes.LARGEST_SIZE)
        recipe = recipe.changed(data=recipe.data.changed(size=size))
    return largest_short_side(recipe)
