"""Everything that `train` decides before the first step: recipe, weights, validation split and compilation."""

import hashlib
import importlib.metadata
import platform
import statistics
import time
from dataclasses import dataclass, replace
from typing import Any

from resnetkit.backends import choosing
from resnetkit.config import architectures, training_record
from resnetkit.config.recipes import Recipe, RecipeContext, Settings
from resnetkit.core.errors import ResnetkitError, counted
from resnetkit.core.version import VERSION
from resnetkit.data import groups, splitting
from resnetkit.data.checks import inspection
from resnetkit.data.checks.inspection import Checked, training_split
from resnetkit.data.dataset import Dataset, Split
from resnetkit.data.sources.caches import Thumbnails
from resnetkit.results.runs import Manifest, StoredPlan
from resnetkit.tasks import continuing, dividing, mirroring, registry
from resnetkit.tasks.protocol import Task
from resnetkit.tasks.splits import Splits
from resnetkit.tasks.timing import Budget
from resnetkit.tasks.trainer import Trainer
from resnetkit.weights import catalogue, file

MAX_HELD_OUT = 20_000
MOST_UNVALIDATED = 0.2  # the fraction of the images whose classes a validation split may lack
MAX_THUMBNAIL_BYTES = 10 << 30
SMALLEST_THUMBNAIL = 256  # more than any default of `finetune` needs


@dataclass(frozen=True)
class Planner:
    task: Task
    trainer: Trainer[Any]
    label_separator: str | None
    started: float  # when the command began, by `time.perf_counter`

    def new(self, given: Settings) -> tuple[StoredPlan, Checked]:
        trainer, dataset, runtime = self.trainer, self.trainer.dataset, self.trainer.runtime
        name, model = trainer.choose(given)
        named = {"name": name, "model": model}
        trainer.load_models(given | named)
        situation = RecipeContext(
            architecture=self._architecture(model),
            images=len(training_split(dataset)),
            side=None,
            fixed_size=trainer.start.card.preprocessing.size
            if trainer.start
            else _square_side(dataset),
            mirrorable=dataset.mirrorable and given.get("mirror") != "none",
            accelerated=runtime.accelerated,
            device_memory=runtime.device_memory,
            filter_scale=_filter_scale(trainer.start) if trainer.start else 0,
        )
        # The check needs to know the image size, and the defaults need what the check finds. So a draft comes first.
        draft = trainer.recipe(given | named, situation)
        if kept := self._kept_from_start(draft, given):
            given = kept | given
            draft = trainer.recipe(given | named, situation)
        if draft.data.folds and (obstacle := trainer.folds_obstacle(draft)):
            raise ResnetkitError(obstacle)
        share = (
            0
            if draft.data.folds
            else _validation_share(given, dataset, trainer.needs_validation(draft))
        )

        checked = self._check(draft)
        file_hashes, learnt = (
            dividing.read_hashes(checked.dataset, draft),
            trainer.learnt_before(draft),
        )
        held_out, division = dividing.decide(
            checked, file_hashes, learnt, share, draft, runtime, trainer.reporter
        )
        divided = dividing.applied(checked.dataset, division)
        whole, given = training_split(divided), given | {"validation": share}
        if folds := self._folds(draft, share, held_out, whole):
            given, held_out = given | {"folds": folds}, []
        train = whole.where(~whole.among(held_out))

        situation = replace(situation, images=len(train), side=checked.short_side)
        if "mirror" not in given:
            situation = replace(
                situation, mirrorable=self._flips_keep_labels(train, checked.short_side, draft.seed)
            )
        if given.get("model") is None:
            named["model"] = trainer.reconsider_weights(draft, train, checked.short_side)
            situation = self._with_weights(situation, named["model"])
        recipe = trainer.recipe(given | named, situation)
        if recipe.schedule.minutes:
            recipe = self._for_minutes(
                recipe, given, situation, trainer.splits(divided, held_out, recipe)
            )
        trainer.remark(
            recipe, self._architecture(recipe.model), bool(held_out or recipe.data.folds)
        )
        learnt |= {
            training_record.digest(file_hashes[name]) for name in train.names if name in file_hashes
        }
        manifest = self._manifest(recipe, checked, file_hashes, compiled_before=None)
        return StoredPlan(
            manifest, registry.stored_settings(recipe), held_out, sorted(learnt), division
        ), checked

    def resumed(
        self, stored: StoredPlan, given: Settings, finished: bool
    ) -> tuple[StoredPlan, Checked]:
        """The stored plan on this hardware, provided that the data, the settings and the weights are the same."""
        before, dataset = stored.manifest, self.trainer.dataset
        if dataset.fingerprint() != before.listing:
            raise _changed(dataset)
        recipe = registry.recipe_of(stored).resumed(given)
        if groups.digest(dataset) != before.groups:
            raise _changed(dataset)
        self.trainer.load_models(recipe.flat())
        checked = self._check(recipe)
        if checked.fingerprint != before.fingerprint:
            raise _changed(dataset)
        file_hashes = dividing.read_hashes(checked.dataset, recipe) if before.read_files else {}
        manifest = self._manifest(recipe, checked, file_hashes, before.compiled)
        if not _has_same_images(stored, manifest, checked.dataset, file_hashes):
            raise _changed(dataset)
        replaced = [
            model
            for model, digest in before.weights.items()
            if manifest.weights.get(model) != digest
        ]
        if replaced and not finished:
            raise ResnetkitError(
                f"{replaced[0]} no longer holds the weights that this run was started with, so going on would mix two "
                "models. Put it back as it was, or start a new run with another --out."
            )
        division = replace(
            stored.division, twins=splitting.merge_twins(stored.division.twins, checked.duplicates)
        )
        return replace(
            stored, manifest=manifest, settings=registry.stored_settings(recipe), division=division
        ), checked

    def _kept_from_start(self, draft: Recipe, given: Settings) -> Settings:
        """Return the settings that a run keeps from the user's own model. It may not lose that model's classes."""
        start, dataset = self.trainer.start, self.trainer.dataset
        if (
            not start
            or catalogue.is_architecture(draft.model)
            or not continuing.is_users_own(start.card)
        ):
            return {}
        is_same_family = bool(start.card.detection) == self.task.label_kind.has_objects
        if is_same_family and not (draft.data.forget_classes or given.get("classes")):
            continuing.refuse_forgetting(
                draft.model, start.card, self.trainer.splits(dataset, [], draft).classes
            )
        return self.trainer.kept_settings(draft)

    def _folds(self, draft: Recipe, share: float, held_out: list[str], whole: Split) -> int | None:
        """Return the number of folds: those asked for, or as many as suit data that cannot spare a validation split."""
        trainer = self.trainer
        if draft.data.folds:
            _refuse_too_many_folds(whole, draft.data.folds)
            return draft.data.folds
        if not share or "test" in trainer.dataset.splits or trainer.folds_obstacle(draft):
            return None
        folds = _folds_in_place_of(held_out, whole, len(trainer.dataset.classes))
        if folds:
            trainer.reporter.note(
                "There are too few images of some classes to hold out, so all are cross-validated."
            )
        return folds

    def _flips_keep_labels(self, train: Split, short_side: int | None, seed: int) -> bool:
        runtime, reporter = self.trainer.runtime, self.trainer.reporter
        if not self.trainer.dataset.mirrorable:
            reporter.note(
                "These may be digits or letters, so they are not mirrored. --set mirror=random overrides that."
            )
            return False
        pair = runtime.group.decide(
            lambda: mirroring.mirrored_classes(train, short_side, seed, runtime, reporter),
            tuple[int, int] | None,
        )
        if pair:
            first, second = ([*self.trainer.dataset.classes, "no label"][label] for label in pair)
            reporter.note(f"A mirror turns '{first}' into '{second}', so images are not flipped.")
        return pair is None

    def _for_minutes(
        self, usual: Recipe, given: Settings, situation: RecipeContext, splits: Splits
    ) -> Recipe:
        """The recipe that the trainer chooses for the time. What the user has `given` stands."""
        trainer, loaded = self.trainer, usual.model
        choosing.choose(
            trainer.runtime, trainer.reporter
        )  # which may compile kernels, and so must not be timed
        deadline = self.started + 60 * (usual.schedule.minutes or 0)

        def recipe(chosen: Settings) -> Recipe:
            nonlocal loaded
            settings = {"name": usual.name, "model": usual.model} | chosen | given
            if settings["model"] != loaded:
                trainer.load_models(settings)
                loaded = settings["model"]
            return trainer.recipe(settings, self._with_weights(situation, loaded))

        def seconds_left() -> float:
            return trainer.runtime.group.decide(lambda: deadline - time.perf_counter(), float)

        planned = recipe(
            trainer.plan_minutes(Budget(given, splits, recipe, seconds_left, trainer.reporter))
        )
        epochs = planned.epochs(len(splits.train))
        frozen = (
            f", with {counted(planned.freezing.stages, 'stage')} frozen"
            if planned.freezing.stages
            else ""
        )
        trainer.reporter.note(
            f"For --minutes {usual.schedule.minutes:g} on this machine, the plan is {epochs:.1f} epochs of "
            f"{planned.model} at {planned.data.size} px{frozen}."
        )
        return planned

    def _with_weights(self, situation: RecipeContext, model: str) -> RecipeContext:
        """`model` is the one that the trainer has loaded."""
        scale = _filter_scale(self.trainer.start) if self.trainer.start else 0
        return replace(situation, architecture=self._architecture(model), filter_scale=scale)

    def _architecture(self, model: str) -> architectures.Architecture:
        return self.trainer.start.card.spec if self.trainer.start else architectures.parse(model)

    def _check(self, recipe: Recipe) -> Checked:
        dataset, reporter, limit = (
            self.trainer.dataset,
            self.trainer.reporter,
            recipe.data.check_limit,
        )
        if dataset.in_memory:
            return inspection.check_listing(dataset)
        if dataset.size > limit:
            reporter.note(
                f"With over {limit:,} files, only the listing is checked. `resnet check` decodes them all."
            )
            return inspection.check_listing(dataset)
        # The side must not depend on what the check finds, or a resumed run would see other pixels.
        needed = self.trainer.thumbnail_side(recipe)
        side = max(needed or 0, SMALLEST_THUMBNAIL)
        thumbnails = (
            Thumbnails(side)
            if needed and dataset.size * side * side * 4 <= MAX_THUMBNAIL_BYTES
            else None
        )
        return inspection.check_files(dataset, self.trainer.runtime.threads, reporter, thumbnails)

    def _manifest(
        self,
        recipe: Recipe,
        checked: Checked,
        file_hashes: dict[str, str],
        compiled_before: bool | None,
    ) -> Manifest:
        trainer, runtime = self.trainer, self.trainer.runtime
        backend = choosing.choose(runtime, trainer.reporter)
        compiled = backend.compilable and trainer.compiles(
            recipe, self._architecture(recipe.model), compiled_before
        )
        if recipe.flat().get("compile") and not backend.compilable:
            trainer.reporter.note(
                "On the native back end the network trains uncompiled. To compile, add --backend torch."
            )
        if compiled and not (compiled := choosing.can_compile(runtime)):
            trainer.reporter.note(
                "There is no compiler here that PyTorch can use, so the network trains uncompiled."
            )
        versions = {name: importlib.metadata.version(name) for name in ("torch", "pillow")}
        return Manifest(
            data=trainer.dataset.location,
            listing=trainer.dataset.fingerprint(),
            fingerprint=checked.fingerprint,
            task=self.task.name,
            label_separator=self.label_separator,
            device=str(runtime.device),
            precision=runtime.precision,
            threads=runtime.threads,
            processes=runtime.group.size,
            compiled=compiled,
            hardware=runtime.hardware,
            versions={"resnetkit": VERSION, "python": platform.python_version(), **versions},
            backend=backend.name,
            weights=trainer.other_models
            | ({recipe.model: file.digest(trainer.start)} if trainer.start else {}),
            groups=groups.digest(trainer.dataset),
            contents=hashlib.sha256(" ".join(file_hashes.values()).encode()).hexdigest()
            if file_hashes
            else "",
            later_data=[str(path.resolve()) for path in trainer.dataset.later_paths],
        )


def _validation_share(given: Settings, dataset: Dataset, needed: bool) -> float:
    """The share of the training images to hold out."""
    if "val" in dataset.splits:
        if given.get("validation"):
            raise ResnetkitError(
                "This data has a validation split of its own, so leave out --set validation."
            )
        return 0
    usual = min(
        splitting.VALIDATION_FRACTION, MAX_HELD_OUT / max(1, len(training_split(dataset).scorable))
    )
    return given.get("validation", usual if needed or "test" not in dataset.splits else 0)


def _has_same_images(
    stored: StoredPlan, now: Manifest, dataset: Dataset, file_hashes: dict[str, str]
) -> bool:
    """Return whether the images' bytes are those that a run began with. Format 1 knows only its training images'."""
    if stored.manifest.contents:
        return now.contents == stored.manifest.contents
    trained = set(training_split(dataset).names) - set(stored.held_out)
    digests = {training_record.digest(file_hashes[name]) for name in trained & file_hashes.keys()}
    return digests <= set(stored.trained_on)


def _folds_in_place_of(held_out: list[str], whole: Split, classes: int) -> int | None:
    """Return a number of folds, if the held-out images lack the classes of much of the data and folds would not."""
    scorable = whole.scorable
    is_unvalidated = whole.where(whole.among(held_out)).counts(classes) == 0
    if (
        not len(scorable)
        or splitting.has_any_class(whole, is_unvalidated).mean() < MOST_UNVALIDATED
    ):
        return None
    fewest_groups = int(
        splitting.groups_with_each_class(scorable, classes)[whole.counts(classes) > 0].min()
    )
    # With no more folds than that, each has every class, and no class is short of images where it is scored.
    return min(splitting.DEFAULT_FOLDS, fewest_groups) if fewest_groups >= 2 else None


def _refuse_too_many_folds(train: Split, folds: int) -> None:
    scorable = train.scorable
    if not len(scorable):
        raise ResnetkitError(
            "--folds has no image to score: each has a predicted label, or the model or the teacher has learnt it. "
            "Add new labelled images, or leave out --folds."
        )
    if (most := scorable.group_numbers.max() + 1) < folds:
        raise ResnetkitError(
            f"--folds {folds} needs as many groups or different images. This data has {most}."
        )


def _filter_scale(model: file.Model[Any]) -> float:
    return statistics.median(
        float(p.detach().std()) for p in model.network.parameters() if p.ndim == 4
    )


def _square_side(dataset: Dataset) -> int | None:
    pixels = training_split(dataset).pixels
    return (
        pixels.shape[1]
        if pixels is not None and 16 <= pixels.shape[1] == pixels.shape[2] <= 64
        else None
    )


def _changed(dataset: Dataset) -> ResnetkitError:
    return ResnetkitError(
        f"{dataset.path} is not the data that this run was started on: images, labels or groups differ. "
        "Put the data back as it was, or start a new run with another --out."
    )
