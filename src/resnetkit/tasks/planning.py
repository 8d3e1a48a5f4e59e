"""The steps that a `Trainer.plan` is made of. Each task calls those that it needs.

A recipe's defaults depend on the data, and checking the data needs the recipe's image size. So a
new run starts from a `Draft`, which is revised as more becomes known:

    draft = first_draft(...)                # from the listing and the starting weights
    data = check_and_divide(...)            # decodes the images, and holds some out
    draft = adapt_to_data(...)              # now the defaults can follow the images

A resumed run has `resumed_recipe` and `resumed_data` in their place.
"""

import functools
import statistics
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any, Generic, Self, TypeVar

from resnetkit.config import architectures
from resnetkit.config.card import Card, Windowing
from resnetkit.config.recipes import Recipe, RecipeContext, Settings
from resnetkit.core.errors import ResnetkitError
from resnetkit.data import splitting
from resnetkit.data.checks import depths, inspection
from resnetkit.data.checks.inspection import Checked, training_split
from resnetkit.data.dataset import Dataset, LabelKind, Split
from resnetkit.data.sources.caches import Thumbnails
from resnetkit.results.runs import StoredPlan
from resnetkit.tasks import continuing, mirroring, splits
from resnetkit.tasks.splits import DividedData
from resnetkit.tasks.trainer import FINETUNE, TrainingSetup
from resnetkit.weights import catalogue
from resnetkit.weights.file import Model

R = TypeVar("R", bound=Recipe)

MAX_HELD_OUT = 20_000  # images in a validation split that is made here
MOST_UNVALIDATED = 0.2  # the fraction of the images whose classes a validation split may lack
MAX_THUMBNAIL_BYTES = 10 << 30
SMALLEST_THUMBNAIL = 256  # more than any default of `finetune` needs
NO_FOLDS = (
    "--folds fits heads to a pretrained network's features, so it is for classifiers and "
    "--recipe finetune."
)


@dataclass(frozen=True)
class Draft(Generic[R]):
    """A new run's recipe while it is being decided. Each revision is a new `Draft`."""

    # The task's function from settings, a context and the starting weights to a whole recipe.
    resolve: Callable[[Settings, RecipeContext, Model[Any] | None], R]
    choices: Settings  # the trainer's: the recipe's name, the model, and any for `--minutes`
    overrides: Settings  # the user's, and those that planning has settled; they beat `choices`
    context: RecipeContext
    start: Model[Any] | None

    @functools.cached_property
    def recipe(self) -> R:
        return self.resolve(self.choices | self.overrides, self.context, self.start)

    def keeping(self, settings: Settings) -> Self:
        """Return this draft with `settings` among its overrides, below those of the user."""
        return replace(self, overrides=settings | self.overrides)

    def with_weights(self, model: str, start: Model[Any] | None) -> Self:
        """Return this draft for another `model`, whose weights are `start`."""
        context = replace(
            self.context,
            architecture=architecture_of(model, start),
            filter_scale=_filter_scale(start),
        )
        return replace(self, choices=self.choices | {"model": model}, context=context, start=start)


def architecture_of(model: str, start: Model[Any] | None) -> architectures.Architecture:
    """Return the architecture of the starting weights, or else the one that `model` names."""
    return start.card.spec if start else architectures.parse(model)


# A new run


def first_draft(
    setup: TrainingSetup,
    resolve: Callable[[Settings, RecipeContext, Model[Any] | None], R],
    recipe_name: str,
    model: str,
    start: Model[Any] | None = None,
) -> Draft[R]:
    """Return the draft that follows from what is known before any image is decoded."""
    dataset, runtime = setup.dataset, setup.runtime
    context = RecipeContext(
        architecture=architecture_of(model, start),
        images=len(training_split(dataset)),
        side=None,
        fixed_size=start.card.preprocessing.size if start else dataset.small_square_side,
        mirrorable=dataset.mirrorable and setup.overrides.get("mirror") != "none",
        accelerated=runtime.accelerated,
        device_memory=runtime.device_memory,
        filter_scale=_filter_scale(start),
        classes=len(dataset.classes),
    )
    return Draft(resolve, {"name": recipe_name, "model": model}, setup.overrides, context, start)


def continues_users_model(draft: Draft[Any]) -> bool:
    """Return whether the run starts from a model that `train` made, and not published weights."""
    if draft.start is None or catalogue.is_architecture(draft.recipe.model):
        return False
    return continuing.is_users_own(draft.start.card)


def refuse_forgetting(setup: TrainingSetup, draft: Draft[Any]) -> None:
    """Stop a run that goes on from the user's model, if it would lose classes unasked."""
    assert draft.start
    card, kind = draft.start.card, setup.dataset.label_kind
    is_same_family = (bool(card.detection), bool(card.segmentation)) == (
        kind.has_boxes,
        kind is LabelKind.PIXELS,
    )
    if is_same_family and not draft.recipe.data.forget_classes:
        classes = splits.divide(setup.dataset, []).classes
        continuing.refuse_forgetting(draft.recipe.model, card, classes)


def check_and_divide(
    setup: TrainingSetup,
    draft: Draft[Any],
    *,
    thumbnail_side: int | None = None,
    folds_refusal: str | None = NO_FOLDS,
    also_learnt: Collection[str] = (),
    teacher: Card | None = None,
) -> DividedData:
    """Check the images, and decide which are trained on and which are scored.

    `thumbnail_side` is the largest short side at which training reads a photo, if shrunken copies
    would help. `folds_refusal` says why the trainer cannot cross-validate, or is None if it can.
    `also_learnt` has the digests of images that are known to a model other than the starting one.
    `teacher` is the card of any model that will be shown the same pixels.
    """
    recipe: Recipe = draft.recipe
    if recipe.data.folds and folds_refusal:
        raise ResnetkitError(folds_refusal)
    fraction = _validation_fraction(setup, recipe)
    checked = check_images(setup, recipe, _windowing(setup, draft, teacher), thumbnail_side)
    learnt = set(also_learnt)
    if draft.start:
        learnt |= continuing.learnt_by(recipe.model, draft.start.card)
    data = splits.decide(checked, learnt, fraction, recipe, setup.runtime, setup.reporter)

    if recipe.data.folds:
        _refuse_too_many_folds(training_split(data.dataset), recipe.data.folds)
        return replace(data, folds=recipe.data.folds)
    may_cross_validate = fraction and not folds_refusal and "test" not in setup.dataset.splits
    folds = _folds_in_place_of_validation(data) if may_cross_validate else None
    if not folds:
        return data
    setup.reporter.note(
        "There are too few images of some classes to hold out, so all are cross-validated."
    )
    return replace(data, held_out=[], folds=folds)


def adapt_to_data(setup: TrainingSetup, draft: Draft[R], data: DividedData) -> Draft[R]:
    """Return `draft` for the images as they were found: their number, size and symmetry."""
    overrides = draft.overrides | {"validation": data.validation_fraction}
    if data.folds:
        overrides["folds"] = data.folds
    context = replace(draft.context, images=len(data.train), side=data.checked.short_side)
    if "mirror" not in overrides:
        context = replace(context, mirrorable=_flips_keep_labels(setup, data, draft.recipe.seed))
    return replace(draft, overrides=overrides, context=context)


def _filter_scale(start: Model[Any] | None) -> float:
    """Return the typical size of a weight in the pretrained filters, or 0 if there are none."""
    if start is None:
        return 0
    filters = [weight for weight in start.network.parameters() if weight.ndim == 4]
    return statistics.median(float(weight.detach().std()) for weight in filters)


def _validation_fraction(setup: TrainingSetup, recipe: Recipe) -> float:
    """Return the fraction of the training images to hold out."""
    dataset = setup.dataset
    if recipe.data.folds:
        return 0
    if "val" in dataset.splits:
        if setup.overrides.get("validation"):
            raise ResnetkitError(
                "This data has a validation split of its own, so leave out --set validation."
            )
        return 0
    if "validation" in setup.overrides:
        return setup.overrides["validation"]
    # A test split may give the score, but must not be used to make choices.
    chooses_by_score = recipe.name == FINETUNE or recipe.schedule.kind == "plateau"
    if "test" in dataset.splits and not (chooses_by_score or setup.overrides.get("recall")):
        return 0
    scorable = len(training_split(dataset).scorable)
    return min(splitting.VALIDATION_FRACTION, MAX_HELD_OUT / max(1, scorable))


def _windowing(setup: TrainingSetup, draft: Draft[Any], teacher: Card | None) -> Windowing:
    """Return how a new run's images become 8 bits. A student must share its teacher's window."""
    stated = draft.recipe.data.deep_window
    if teacher and teacher.windowing.window:
        if stated not in (None, teacher.windowing.window):
            raise ResnetkitError(
                "A student takes its teacher's window, so leave out --set deep_window."
            )
        return teacher.windowing
    earlier = draft.start.card.windowing.window if draft.start else None
    workers, reporter = setup.runtime.threads, setup.reporter
    windowing = setup.runtime.group.decide(
        lambda: depths.for_training(setup.dataset, workers, reporter, stated, earlier), Windowing
    )
    if teacher and "8-bit" not in windowing.depths:
        raise ResnetkitError(
            "These images are deep, and the teacher has no window for them. Fine-tune it on this "
            "data first, with `resnet train DATA --model TEACHER`, and give that run as --teacher."
        )
    return windowing


def check_images(
    setup: TrainingSetup, recipe: Recipe, windowing: Windowing, thumbnail_side: int | None
) -> Checked:
    """Decode every file, unless there are too many, and keep thumbnails if there is room."""
    dataset, limit = setup.dataset.windowed(windowing), recipe.data.check_limit
    if dataset.in_memory:
        return inspection.check_listing(dataset)
    if dataset.size > limit:
        setup.reporter.note(
            f"With over {limit:,} files, only the listing is checked. "
            "`resnet check` decodes them all."
        )
        return inspection.check_listing(dataset)
    thumbnails = None
    if thumbnail_side:
        # The side must not depend on what the check finds, or a resumed run would see other pixels.
        side = max(thumbnail_side, SMALLEST_THUMBNAIL)
        if dataset.size * side * side * 4 <= MAX_THUMBNAIL_BYTES:
            thumbnails = Thumbnails(side)
    return inspection.check_files(dataset, setup.runtime.threads, setup.reporter, thumbnails)


def _folds_in_place_of_validation(data: DividedData) -> int | None:
    """Return a number of folds, if they would score classes that the held-out images lack."""
    whole, class_count = training_split(data.dataset), len(data.dataset.classes)
    if not len(whole.scorable):
        return None
    is_unvalidated = whole.where(whole.among(data.held_out)).counts(class_count) == 0
    if splitting.has_any_class(whole, is_unvalidated).mean() < MOST_UNVALIDATED:
        return None
    groups_by_class = splitting.groups_with_each_class(whole.scorable, class_count)
    fewest_groups = int(groups_by_class[whole.counts(class_count) > 0].min())
    # With no more folds than that, each fold has every class.
    return min(splitting.DEFAULT_FOLDS, fewest_groups) if fewest_groups >= 2 else None


def _refuse_too_many_folds(train: Split, folds: int) -> None:
    scorable = train.scorable
    if not len(scorable):
        raise ResnetkitError(
            "--folds has no image to score: each has a predicted label, or the model or the "
            "teacher has learnt it. Add new labelled images, or leave out --folds."
        )
    group_count = scorable.group_numbers.max() + 1
    if group_count < folds:
        raise ResnetkitError(
            f"--folds {folds} needs as many groups or different images. "
            f"This data has {group_count}."
        )


def _flips_keep_labels(setup: TrainingSetup, data: DividedData, seed: int) -> bool:
    """Return whether an image's mirror image has its label, and tell the user if not."""
    runtime, reporter = setup.runtime, setup.reporter
    if not setup.dataset.mirrorable:
        reporter.note(
            "These may be digits or letters, so they are not mirrored. "
            "--set mirror=random overrides that."
        )
        return False
    side = data.checked.short_side
    pair = runtime.group.decide(
        lambda: mirroring.mirrored_classes(data.train, side, seed, runtime, reporter),
        tuple[int, int] | None,
    )
    if pair is None:
        return True
    names = [*setup.dataset.classes, "no label"]  # the class -1 stands for images with no label
    original, mirrored = names[pair[0]], names[pair[1]]
    reporter.note(f"A mirror turns '{original}' into '{mirrored}', so images are not flipped.")
    return False


# A resumed run


def resumed_recipe(setup: TrainingSetup, recipe_type: type[R]) -> R:
    """Return the recipe that the run was started with, unless the user now contradicts it."""
    assert setup.resumed
    return recipe_type.from_flat(setup.resumed.settings).resumed(setup.overrides)


def resumed_data(
    setup: TrainingSetup, recipe: Recipe, *, thumbnail_side: int | None = None
) -> DividedData:
    """Return the data as the run divided it, provided that its images have not changed."""
    stored = setup.resumed
    assert stored
    checked = check_images(setup, recipe, stored.manifest.windowing, thumbnail_side)
    if checked.fingerprint != stored.manifest.fingerprint:
        raise data_changed(setup.dataset)
    twins = splitting.merge_twins(stored.division.twins, checked.duplicates)
    data = DividedData(
        checked,
        splits.read_hashes(checked.dataset, recipe) if stored.manifest.read_files else {},
        stored.held_out,
        replace(stored.division, twins=twins),
        set(stored.trained_on),
        recipe.data.validation,
        recipe.data.folds,
    )
    if not _has_same_bytes(data, stored):
        raise data_changed(setup.dataset)
    return data


def data_changed(dataset: Dataset) -> ResnetkitError:
    """Return the error for a run that is resumed on other data than it began with."""
    return ResnetkitError(
        f"{dataset.path} is not the data that this run was started on: images, labels or groups "
        "differ. Put the data back as it was, or start a new run with another --out."
    )


def _has_same_bytes(data: DividedData, stored: StoredPlan) -> bool:
    if stored.manifest.contents:
        return data.contents == stored.manifest.contents
    # A run with no digest of all its images still has one of each image that it trained on.
    return data.trained_on <= set(stored.trained_on)
