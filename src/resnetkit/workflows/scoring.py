"""Scoring a finished model on DATA: which images, under which classes, and whether it saw them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from resnetkit.config.card import Card
from resnetkit.config.reading import ReadOptions
from resnetkit.core.errors import ResnetkitError, counted, listing
from resnetkit.core.files import PathLike
from resnetkit.core.problems import Problem, other_scale
from resnetkit.core.progress import Reporter
from resnetkit.data import classes as class_names
from resnetkit.data import groups, vocabulary
from resnetkit.data.checks import hashes, twins
from resnetkit.data.dataset import UNSPLIT, Data, Dataset, LabelKind, Split, training_images
from resnetkit.data.predicted import REMEDY_FOR_SCORING
from resnetkit.data.sources.wrappers import Windowed
from resnetkit.data.splitting import relabel
from resnetkit.results import Evaluation, Findings
from resnetkit.results.runs import StoredPlan, plan_of_model, run_of_model
from resnetkit.runtime.group import ProcessGroup
from resnetkit.tasks import continuing, registry
from resnetkit.tasks.predictor import Predictor
from resnetkit.workflows import reading

SPLITS_BY_PREFERENCE = ("test", "val", UNSPLIT, "train")  # for scoring
MOST_SEARCHED = 20_000  # scored images, among which twins are looked for


@dataclass(frozen=True)
class Scored:
    result: Evaluation
    findings: Callable[[], Findings]  # slow, so called only for a report
    data_path: Path


def score(
    predictor: Predictor[Any, Any],
    models: Sequence[PathLike],
    data: Data,
    *,
    split_name: str | None,
    read_options: ReadOptions,
    group_pattern: str | None,
    processes: ProcessGroup,
    reporter: Reporter,
) -> Scored:
    """Score `predictor` on one split of `data`. Its members were loaded from `models`."""
    card, plan = predictor.card, plan_of_model(models[0])
    task = registry.named(card.task)
    dataset = reading.open_for_model(card, plan, data, read_options, reporter, group_pattern)
    learnt: set[str] = set()
    for model, member_card in zip(models, predictor.member_cards, strict=True):
        learnt |= continuing.learnt_by(model, member_card)

    asked = (vocabulary.split_named(split_name) or split_name.lower()) if split_name else None
    listed = scorable_splits(dataset, plan, reporter)
    dataset, unseen = _without_learnt(dataset, listed, learnt, reporter, asked)
    name = _split_to_score(asked, listed, unseen, models[0], dataset)
    images, unknown = _in_classes_of(card, unseen[name], dataset)
    if unknown:
        lost = counted(sum(unknown.values()), "label")
        reporter.note(f"The model lacks {listing(unknown)}, which leaves {lost} unscored.")

    # Twins would make an interval too narrow, if the score has one. A run knows its own twins.
    is_own_data = plan is not None and reading.is_runs_data(dataset, plan)
    has_interval = task.label_kind in (LabelKind.ONE_CLASS, LabelKind.PIXELS) and name != "train"
    if has_interval and not is_own_data and finds_twins(plan):
        images = caching_miniatures(images)
    evaluator = task.torch_side().evaluator(predictor)
    per_image = evaluator.run(name, images, processes, reporter)
    if plan and is_own_data:
        grouped = groups.with_twins(per_image.split, plan.division.twins)
    else:
        grouped = with_twins(per_image.split, predictor.threads, processes, reporter)
    per_image = replace(per_image, split=grouped)

    result = evaluator.summarise(name, per_image)
    if is_own_data and name == "val":
        _note_cross_fitted(models[0], reporter)
    problems = dataset.problems + result.problems + other_scales(unseen[name])
    reporter.note_problems(problems)
    result = replace(
        result,
        ensemble=[str(model) for model in models[1:]],
        unknown_classes=unknown,
        problems=problems,
        notes=reporter.notes,
    )
    return Scored(result, lambda: evaluator.findings(per_image), dataset.path)


def other_scales(split: Split) -> list[Problem]:
    """Return a problem for each image read so far whose depth or values do not suit the model."""
    warnings = split.source.warnings if isinstance(split.source, Windowed) else {}
    return [other_scale(name, warnings[name]) for name in sorted(warnings)]


def _note_cross_fitted(model: PathLike, reporter: Reporter) -> None:
    run = run_of_model(model)
    if not run.finished:
        return
    result = run.results().result
    if result.cross_fitted:
        reporter.note(
            "These images chose a few of the model's settings. Cross-fitted, the run reported "
            f"{registry.named(result.task).score_text(result)}."
        )


# Which images


def open_splits(
    model: PathLike, card: Card, data: Data, read_options: ReadOptions, reporter: Reporter
) -> tuple[Dataset, dict[str, Split]]:
    """Open DATA to fit something to a model and then measure it.

    The splits are under the model's classes, and only `train` has images that it has learnt. If
    data with no splits has some such images, the others are `val`.
    """
    plan = plan_of_model(model)
    dataset = reading.open_for_model(card, plan, data, read_options, reporter)
    listed = scorable_splits(dataset, plan, reporter)
    dataset, splits = _without_learnt(dataset, listed, continuing.learnt_by(model, card), reporter)
    if UNSPLIT in splits and "train" in splits:
        splits["val"] = splits.pop(UNSPLIT)
    for name, split in splits.items():
        splits[name], _ = _in_classes_of(card, split, dataset)
    return dataset, splits


def scorable_splits(
    dataset: Dataset, plan: StoredPlan | None, reporter: Reporter
) -> dict[str, Split]:
    """Return the splits without any predicted labels, the most suitable for scoring first.

    If the run held out a validation split from this very data, that split is among them.
    """
    splits = {name: split.scorable for name, split in dataset.splits.items()}
    if not any(splits.values()):
        raise ResnetkitError(
            f"These labels came from `predict`, so they cannot score a model. {REMEDY_FOR_SCORING}"
        )
    whole = training_images(splits)
    lacks_validation = plan and plan.held_out and "val" not in splits
    if plan and whole and lacks_validation and reading.is_runs_data(dataset, plan):
        splits |= _as_the_run_split(whole, plan.held_out, reporter)
    return {name: splits[name] for name in SPLITS_BY_PREFERENCE if splits.get(name)}


def _as_the_run_split(whole: Split, held_out: list[str], reporter: Reporter) -> dict[str, Split]:
    """Return `whole` as `val` and `train`, or nothing if it has none of the held-out images."""
    is_held_out = whole.among(held_out)
    count = is_held_out.sum()
    if not count:
        return {}
    if count != len(held_out):
        reporter.note(
            f"{len(held_out) - count:,} of the run's validation images have moved or gone, "
            "so they are not in 'val'."
        )
    reporter.note(f"Here 'val' is the {count:,} of {len(whole):,} images that the run held out.")
    return {"val": whole.where(is_held_out), "train": whole.where(~is_held_out)}


def _without_learnt(
    dataset: Dataset,
    listed: dict[str, Split],
    learnt: set[str],
    reporter: Reporter,
    asked: str | None = None,
) -> tuple[Dataset, dict[str, Split]]:
    """Take the images with the digests `learnt`, and their groups, out of every split but `train`.

    The returned data set has a problem for each such image. Data that the run has divided is not
    also given whole, unless that split is `asked` for.
    """
    splits, problems = dict(listed), list(dataset.problems)
    if "val" in splits and asked != UNSPLIT:
        splits.pop(UNSPLIT, None)
    for name, split in list(splits.items()):
        if name == "train":
            continue
        is_learnt = hashes.among(split, learnt)
        is_related = hashes.in_groups_of(split, dataset.splits.values(), learnt) & ~is_learnt
        is_seen = is_learnt | is_related
        if not is_seen.any():
            continue
        for mask, what in ((is_learnt, "this image"), (is_related, "its group")):
            detail = f"the model has been trained on {what}, so it is not scored"
            problems += [Problem("trained-on", image, detail) for image in split.where(mask).names]
        or_groups = " or on their groups" if is_related.any() else ""
        reporter.note(
            f"Left out {is_seen.sum():,} of the {counted(len(split), 'image')} of '{name}': "
            f"the model was trained on those{or_groups}."
        )
        splits[name] = split.where(~is_seen)
        splits.setdefault("train", split.where(is_seen))
    with_images = {name: split for name, split in splits.items() if len(split)}
    return replace(dataset, problems=problems), with_images


def _split_to_score(
    asked: str | None,
    listed: dict[str, Split],
    unseen: dict[str, Split],
    model: PathLike,
    dataset: Dataset,
) -> str:
    """Return the name of the split that was `asked` for, or else of the best that is unseen."""
    name = asked or next(iter(unseen))
    falls_back_on_training = not asked and name == "train" and list(listed) != ["train"]
    was_all_seen = name in listed and name not in unseen
    if falls_back_on_training or was_all_seen:
        raise ResnetkitError(
            f"{model} was trained on all these images of {dataset.path}, or on their groups, so "
            "they cannot score it. Give images that it has not seen. Its run's report has its "
            "score, and --split train scores these."
        )
    if name not in unseen:
        raise ResnetkitError(
            f"{dataset.path} has no split '{name}', only {listing(listed)}. "
            "Leave out --split, or name one."
        )
    return name


def _in_classes_of(card: Card, split: Split, dataset: Dataset) -> tuple[Split, dict[str, int]]:
    """Return `split` under the model's classes, and the image count of each class that it lacks."""
    images, unknown = relabel(split, dataset.classes, card.classes)
    # Data with no classes is all background, on which a detector's false alarms are counted.
    shares_nothing = bool(dataset.classes) and not images.counts(len(card.classes)).any()
    shares_no_object = bool(unknown) and not continuing.shares_classes(card, dataset.classes)
    if shares_nothing or shares_no_object:
        remedy = registry.named(card.task).renaming_remedy
        is_imagenet = not class_names.missing(list(class_names.imagenet()), card.classes)
        if is_imagenet and all(map(str.isdecimal, dataset.classes)):
            remedy = "If the folders are ImageNet's numbers from 0, pass --layout imagenet-numbers."
        raise ResnetkitError(
            f"No class of {dataset.path} is one of the model's. The data has "
            f"{listing(dataset.classes)}; the model has {listing(card.classes)}. {remedy}"
        )
    return images, unknown


# Twins among the scored images


def finds_twins(plan: StoredPlan | None) -> bool:
    """Return whether twins count as one in a model's score, as they do unless `twins=false`."""
    return plan is None or plan.settings.get("twins", True)


def caching_miniatures(split: Split) -> Split:
    """Return `split` with a source that keeps what `with_twins` needs, as the images are scored.

    A published set, or a very large split, is returned as it is.
    """
    if split.source.in_memory or len(split) > MOST_SEARCHED:
        return split
    return replace(split, source=twins.MiniatureCache(split.source))


def with_twins(split: Split, workers: int, processes: ProcessGroup, reporter: Reporter) -> Split:
    """Return `split` with each set of near twins as a group, if it has cached miniatures."""
    if not isinstance(split.source, twins.MiniatureCache):
        return split
    first_twin = processes.decide(
        lambda: twins.find([groups.ungrouped(split)], workers, reporter).first_twin, dict[str, str]
    )
    return groups.with_twins(split, first_twin)
