"""Everything that `train` decides before the first step: recipe, weights, validation split and compilation."""

import importlib.metadata
import itertools
import platform
import statistics
import time
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from resnetkit.backends import choosing, compiling
from resnetkit.config import architectures
from resnetkit.config.recipes import Recipe, Settings, Situation
from resnetkit.core.errors import ResnetkitError, counted
from resnetkit.core.version import VERSION
from resnetkit.data import groups, splitting
from resnetkit.data.checks import hashes, inspection
from resnetkit.data.checks.inspection import Checked, training_split
from resnetkit.data.dataset import Dataset
from resnetkit.data.sources.thumbnails import Thumbnails
from resnetkit.results.runs import Manifest, Plan, trained_on
from resnetkit.tasks import registry
from resnetkit.tasks.protocol import Task
from resnetkit.tasks.splits import Splits
from resnetkit.tasks.timing import Budget
from resnetkit.tasks.trainer import Trainer
from resnetkit.weights import file

VALIDATION_SHARE, MAX_HELD_OUT = 0.2, 20_000
MAX_THUMBNAIL_BYTES = 10 << 30
SMALLEST_THUMBNAIL = 256  # more than any default of `finetune` needs


@dataclass(frozen=True)
class Planner:
    task: Task
    trainer: Trainer[Any]
    label_separator: str | None
    started: float  # when the command began, by `time.perf_counter`

    def new(self, given: Settings) -> tuple[Plan, Checked]:
        trainer, dataset, runtime = self.trainer, self.trainer.dataset, self.trainer.runtime
        listed = len(training_split(dataset))
        name, model = trainer.choose(given)
        asked, given = given, given | {"name": name, "model": model}
        trainer.load_models(given)
        situation = Situation(
            architecture=self._architecture(model),
            images=listed,
            side=None,
            fixed_size=trainer.start.card.preprocessing.size if trainer.start else _square_side(dataset),
            mirrorable=dataset.mirrorable,
            accelerated=runtime.accelerated,
            device_memory=runtime.device_memory,
            filter_scale=_filter_scale(trainer.start) if trainer.start else 0,
        )
        # The check needs to know the image size, and the defaults need what the check finds. So a draft comes first.
        draft = trainer.recipe(given, situation)
        if folds := draft.data.folds:
            trainer.check_folds(draft)
        share = 0 if folds else _validation_share(given, dataset, trainer.needs_validation(draft))
        checked = self._check(draft)
        if folds and (most := splitting.units(training_split(checked.dataset), checked.duplicates).max() + 1) < folds:
            raise ResnetkitError(f"--folds {folds} needs as many groups or different images. This data has {most}.")
        held, seen = _hold_out(checked, share, draft, trained_on([model, *trainer.other_models]))
        train = training_split(checked.dataset).where(~held)
        situation = replace(situation, images=len(train), side=checked.short_side)
        if asked.get("model") is None:
            given["model"] = trainer.reconsider_weights(draft, train, checked.short_side)
            situation = self._with_weights(situation, given["model"])
        recipe = trainer.recipe(given | {"validation": share}, situation)
        held_out = training_split(checked.dataset).where(held).names
        if recipe.schedule.minutes:
            splits = trainer.splits(checked.dataset, held_out, checked.duplicates, recipe)
            recipe = self._for_minutes(recipe, asked, situation, splits)
        trainer.remark(recipe, self._architecture(recipe.model), bool(held.any() or folds))
        if not dataset.mirrorable and recipe.data.mirror == "none":
            trainer.reporter.note(
                "These may be digits or letters, so they are not mirrored. --set mirror=random overrides that."
            )
        manifest = self._manifest(recipe, checked, compiled_before=None)
        return Plan(manifest, registry.stored_settings(recipe), held_out, sorted(seen)), checked

    def resumed(self, stored: Plan, given: Settings, finished: bool) -> tuple[Plan, Checked]:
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
        manifest = self._manifest(recipe, checked, before.compiled)
        replaced = [model for model, digest in before.weights.items() if manifest.weights.get(model) != digest]
        if replaced and not finished:
            raise ResnetkitError(
                f"{replaced[0]} no longer holds the weights that this run was started with, so going on would mix two "
                "models. Put it back as it was, or start a new run with another --out."
            )
        return replace(stored, manifest=manifest, settings=registry.stored_settings(recipe)), checked

    def _for_minutes(self, usual: Recipe, given: Settings, situation: Situation, splits: Splits) -> Recipe:
        """The recipe that the trainer chooses for the time. What the user has `given` stands."""
        trainer, loaded = self.trainer, usual.model
        choosing.choose(trainer.runtime, trainer.reporter)  # which may compile kernels, and so must not be timed
        deadline = self.started + 60 * (usual.schedule.minutes or 0)

        def recipe(chosen: Settings) -> Recipe:
            nonlocal loaded
            settings = {"name": usual.name, "model": usual.model} | chosen | given
            if settings["model"] != loaded:
                trainer.load_models(settings)
                loaded = settings["model"]
            settings |= {"validation": usual.data.validation}
            return trainer.recipe(settings, self._with_weights(situation, loaded))

        def seconds_left() -> float:
            return trainer.runtime.group.decide(lambda: deadline - time.perf_counter(), float)

        planned = recipe(trainer.plan_minutes(Budget(given, splits, recipe, seconds_left, trainer.reporter)))
        epochs = planned.epochs(len(splits.train))
        frozen = f", with {counted(planned.freezing.stages, 'stage')} frozen" if planned.freezing.stages else ""
        trainer.reporter.note(
            f"For --minutes {usual.schedule.minutes:g} on this machine, the plan is {epochs:.1f} epochs of "
            f"{planned.model} at {planned.data.size} px{frozen}."
        )
        return planned

    def _with_weights(self, situation: Situation, model: str) -> Situation:
        """`model` is the one that the trainer has loaded."""
        scale = _filter_scale(self.trainer.start) if self.trainer.start else 0
        return replace(situation, architecture=self._architecture(model), filter_scale=scale)

    def _architecture(self, model: str) -> architectures.Architecture:
        return self.trainer.start.card.spec if self.trainer.start else architectures.parse(model)

    def _check(self, recipe: Recipe) -> Checked:
        dataset, reporter, limit = self.trainer.dataset, self.trainer.reporter, recipe.data.check_limit
        if dataset.in_memory:
            return inspection.check_listing(dataset)
        if dataset.size > limit:
            reporter.note(f"With over {limit:,} files, only the listing is checked. `resnet check` decodes them all.")
            return inspection.check_listing(dataset)
        # The side must not depend on what the check finds, or a resumed run would see other pixels.
        needed = self.trainer.thumbnail_side(recipe)
        side = max(needed or 0, SMALLEST_THUMBNAIL)
        thumbnails = Thumbnails(side) if needed and dataset.size * side * side * 4 <= MAX_THUMBNAIL_BYTES else None
        return inspection.check_files(dataset, self.trainer.runtime.threads, reporter, thumbnails)

    def _manifest(self, recipe: Recipe, checked: Checked, compiled_before: bool | None) -> Manifest:
        trainer, runtime = self.trainer, self.trainer.runtime
        backend = choosing.choose(runtime, trainer.reporter)
        compiled = backend.compilable and trainer.compiles(recipe, self._architecture(recipe.model), compiled_before)
        if recipe.flat().get("compile") and not backend.compilable:
            trainer.reporter.note(
                "On the native back end the network trains uncompiled. To compile, add --backend torch."
            )
        if compiled and not (compiled := compiling.can_compile(runtime)):
            trainer.reporter.note("There is no compiler here that PyTorch can use, so the network trains uncompiled.")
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
            weights=trainer.other_models | ({recipe.model: file.digest(trainer.start)} if trainer.start else {}),
            groups=groups.digest(trainer.dataset),
            later_data=[str(path.resolve()) for path in trainer.dataset.later_paths],
        )


def _validation_share(given: Settings, dataset: Dataset, needed: bool) -> float:
    """The share of the training images to hold out."""
    if "val" in dataset.splits:
        if given.get("validation"):
            raise ResnetkitError("This data has a validation split of its own, so leave out --set validation.")
        return 0
    usual = min(VALIDATION_SHARE, MAX_HELD_OUT / len(training_split(dataset)))
    return given.get("validation", usual if needed or "test" not in dataset.splits else 0)


def _hold_out(checked: Checked, share: float, recipe: Recipe, seen: set[str]) -> tuple[np.ndarray, set[str]]:
    """A mask of the validation images, and the hashes of every file that the finished model will have learnt from.

    `seen` has the hashes of the files that the starting weights or a teacher trained on. Validation avoids those.
    """
    train = training_split(checked.dataset)
    in_memory, held = checked.dataset.in_memory, np.zeros(len(train), dtype=bool)
    is_read = bool(share) if in_memory else checked.dataset.size <= recipe.data.check_limit
    file_hashes = hashes.of(train) if is_read else [""] * len(train)
    contents = [own or name for own, name in zip(file_hashes, train.names, strict=True)]
    for avoided in (seen, set()):  # if all were seen, a flattering score that is reported as one is better than none
        if share and not held.any():
            barred = hashes.among(train, avoided)
            held = splitting.hold_out(train, share, checked.duplicates, recipe.seed, contents, barred)
    return held, seen if in_memory else seen | set(itertools.compress(file_hashes, ~held)) - {""}


def _filter_scale(model: file.Model[Any]) -> float:
    return statistics.median(float(p.detach().std()) for p in model.network.parameters() if p.ndim == 4)


def _square_side(dataset: Dataset) -> int | None:
    pixels = training_split(dataset).pixels
    return pixels.shape[1] if pixels is not None and 16 <= pixels.shape[1] == pixels.shape[2] <= 64 else None


def _changed(dataset: Dataset) -> ResnetkitError:
    return ResnetkitError(
        f"{dataset.path} is not the data that this run was started on: images, labels or groups differ. "
        "Put the data back as it was, or start a new run with another --out."
    )
