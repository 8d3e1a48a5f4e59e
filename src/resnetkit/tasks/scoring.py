"""Scoring a finished model on DATA: which images, under which classes, and whether it has seen them."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from resnetkit.config.card import Card
from resnetkit.core.errors import ResnetkitError, counted, listing
from resnetkit.core.files import PathLike
from resnetkit.core.progress import Reporter
from resnetkit.data import groups
from resnetkit.data.checks import hashes
from resnetkit.data.dataset import SPLIT_NAMES, UNSPLIT, Data, Dataset, Split
from resnetkit.data.splitting import by_class_numbers, relabel
from resnetkit.results import Evaluation, Findings
from resnetkit.results.runs import Plan, plan_of_model, trained_on
from resnetkit.runtime.group import ProcessGroup
from resnetkit.tasks import registry
from resnetkit.tasks.predictor import Predictor


@dataclass(frozen=True)
class Scored:
    result: Evaluation
    findings: Callable[[], Findings]
    data: Path


def score(
    predictor: Predictor[Any, Any],
    models: Sequence[PathLike],
    data: Data,
    split: str | None,
    separator: str | None,
    group: ProcessGroup,
    reporter: Reporter,
    group_pattern: str | None = None,
) -> Scored:
    """`models` are where the predictor's members came from."""
    task = registry.named(predictor.card.task)
    dataset, splits = open_splits(models[0], predictor.card, data, separator, reporter, group_pattern)
    name = SPLIT_NAMES.get(split.lower(), split.lower()) if split else next(iter(splits))
    if name not in splits:
        raise ResnetkitError(
            f"{dataset.path} has no split '{name}', only {listing(splits)}. Leave out --split, or name one."
        )
    images, unknown = in_classes_of(predictor.card, splits[name], dataset)
    if unknown:
        lost = counted(sum(unknown.values()), "label")
        reporter.note(f"The model lacks {listing(unknown)}, which leaves {lost} unscored.")
    evaluator = task.evaluator(predictor)
    per_image = evaluator.run(name, images, group, reporter)
    result = evaluator.summarise(name, per_image)
    reporter.note_problems(problems := dataset.problems + result.problems)
    trained = trained_on(models) if name != "train" else set()
    files = hashes.among(per_image.split, trained)
    related = hashes.in_groups_of(per_image.split, dataset.splits.values(), trained) & ~files
    if (seen := files | related).any():
        problems += hashes.leaks(per_image.split, files) + hashes.leaks(per_image.split, related, "its group")
        text = f"The model was trained on {'the groups of ' * related.any().item()}{seen.sum():,} of these "
        text += f"{counted(len(seen), 'image')}, which flatters the score."
        if not seen.all():
            with contextlib.suppress(ResnetkitError):  # the others may hold nothing to score
                text += f" On the others it is {task.score(evaluator.evaluate(name, per_image.where(~seen))):.1%}."
        reporter.note(text)
    others = [str(model) for model in models[1:]]
    result = replace(result, ensemble=others, unknown_classes=unknown, problems=problems, notes=reporter.notes)
    return Scored(result, lambda: evaluator.findings(per_image), dataset.path)


def open_splits(
    model: PathLike, card: Card, data: Data, separator: str | None, reporter: Reporter, group_pattern: str | None = None
) -> tuple[Dataset, dict[str, Split]]:
    plan = plan_of_model(model)
    dataset = open_data(plan, card, data, separator, reporter, group_pattern)
    return dataset, splits_of(dataset, plan, reporter)


def open_data(
    plan: Plan | None, card: Card, data: Data, separator: str | None, reporter: Reporter, group_pattern: str | None
) -> Dataset:
    """With the label separator and the group pattern of the model's run, unless others are given."""
    separator = separator or (plan.manifest.label_separator if plan else None)
    dataset = registry.named(card.task).open_for_scoring(data, separator, reporter)
    if set(card.classes).isdisjoint(dataset.classes) and set(card.classes) & set(dataset.class_numbers.values()):
        dataset = by_class_numbers(dataset)
    pattern = group_pattern or (plan.settings.get("group") if plan else None)
    return groups.by_pattern(dataset, pattern, reporter, must_match=bool(group_pattern))


def is_own_data(plan: Plan, dataset: Dataset) -> bool:
    return plan.manifest.data == dataset.location or plan.manifest.listing == dataset.fingerprint()


def splits_of(dataset: Dataset, plan: Plan | None, reporter: Reporter) -> dict[str, Split]:
    """The splits in the order in which they are preferred for scoring.

    If the run held out a validation split from this very data, that split is among them.
    """
    splits = dict(dataset.splits)
    whole = splits.get("train") or splits.get(UNSPLIT)
    if plan and plan.held_out and whole and "val" not in splits and is_own_data(plan, dataset):
        held = whole.among(plan.held_out)
        if held.any():
            splits |= {"val": whole.where(held), "train": whole.where(~held)}
            if gone := len(plan.held_out) - held.sum():
                reporter.note(f"{gone:,} of the run's validation images have moved or gone, so they are not in 'val'.")
            reporter.note(f"Here 'val' is the {held.sum():,} of {len(whole):,} images that the run held out.")
    return {name: splits[name] for name in ("test", "val", UNSPLIT, "train") if splits.get(name)}


def in_classes_of(card: Card, split: Split, dataset: Dataset) -> tuple[Split, dict[str, int]]:
    """`split` under the model's classes, and the image count of each class that the model lacks."""
    images, unknown = relabel(split, dataset.classes, card.classes)
    if not images.counts(len(card.classes)).any():
        raise ResnetkitError(
            f"No class of {dataset.path} is one of the model's. The data has {listing(dataset.classes)}; the model "
            f"has {listing(card.classes)}. Classes match by name, so rename them, or train on this data."
        )
    return images, unknown
