"""Scoring a finished model on DATA: which images, under which classes, and whether it has seen them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from resnetkit.config.card import Card
from resnetkit.config.reading import ReadOptions
from resnetkit.core.errors import ResnetkitError, counted, listing
from resnetkit.core.files import PathLike
from resnetkit.core.problems import Problem
from resnetkit.core.progress import Reporter
from resnetkit.data import groups
from resnetkit.data.checks import hashes, twins
from resnetkit.data.dataset import SPLIT_NAMES, UNSPLIT, Data, Dataset, LabelKind, Split
from resnetkit.data.readers import predictions
from resnetkit.data.splitting import relabel
from resnetkit.results import Evaluation, Findings
from resnetkit.results.runs import StoredPlan, plan_of_model, run_of_model
from resnetkit.runtime.group import ProcessGroup
from resnetkit.tasks import continuing, registry
from resnetkit.tasks.predictor import Predictor
from resnetkit.workflows import reading

MOST_SEARCHED = 20_000  # scored images, among which twins are looked for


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
    read_options: ReadOptions,
    group: ProcessGroup,
    reporter: Reporter,
    group_pattern: str | None = None,
) -> Scored:
    """`models` are where the predictor's members came from."""
    task = registry.named(predictor.card.task)
    plan = plan_of_model(models[0])
    dataset = reading.open_for_model(
        predictor.card, plan, data, read_options, reporter, group_pattern
    )
    learnt = set[str]().union(*map(continuing.learnt_by, models, predictor.member_cards))
    asked = split and SPLIT_NAMES.get(split.lower(), split.lower())
    listed = splits_of(dataset, plan, reporter)
    dataset, splits = unseen_splits(dataset, listed, learnt, reporter, asked)
    name = asked or next(iter(splits))
    if (
        name == "train" and not asked and list(listed) != ["train"]
    ) or name in listed.keys() - splits.keys():
        raise ResnetkitError(
            f"{models[0]} was trained on all these images of {dataset.path}, or on their groups, so they cannot score "
            "it. Give images that it has not seen. Its run's report has its score, and --split train scores these."
        )
    if name not in splits:
        raise ResnetkitError(
            f"{dataset.path} has no split '{name}', only {listing(listed)}. Leave out --split, or name one."
        )
    images, unknown = in_classes_of(predictor.card, splits[name], dataset)
    if unknown:
        lost = counted(sum(unknown.values()), "label")
        reporter.note(f"The model lacks {listing(unknown)}, which leaves {lost} unscored.")
    evaluator, is_own = (
        task.torch_side().evaluator(predictor),
        plan is not None and reading.is_runs_data(dataset, plan),
    )
    # Only accuracy has an interval, which twins would make too narrow.
    has_interval = task.label_kind is LabelKind.ONE_CLASS and name != "train"
    if has_interval and not is_own and finds_twins(plan):
        images = caching_miniatures(images)
    per_image = evaluator.run(name, images, group, reporter)
    if plan and is_own:
        per_image = replace(
            per_image, split=groups.with_twins(per_image.split, plan.division.twins)
        )
    else:
        per_image = replace(
            per_image, split=with_twins(per_image.split, predictor.threads, group, reporter)
        )
    result = evaluator.summarise(name, per_image)
    if is_own and name == "val":
        _note_cross_fitted(models[0], reporter)
    reporter.note_problems(problems := dataset.problems + result.problems)
    others = [str(model) for model in models[1:]]
    result = replace(
        result, ensemble=others, unknown_classes=unknown, problems=problems, notes=reporter.notes
    )
    return Scored(result, lambda: evaluator.findings(per_image), dataset.path)


def finds_twins(plan: StoredPlan | None) -> bool:
    """Return whether twins count as one when a model is scored. They do unless its run had `twins=false`."""
    return plan is None or plan.settings.get("twins", True)


def caching_miniatures(split: Split) -> Split:
    """Return `split` with a source that keeps what `with_twins` needs, unless it is a published set or very large."""
    if split.source.in_memory or len(split) > MOST_SEARCHED:
        return split
    return replace(split, source=twins.MiniatureCache(split.source))


def with_twins(split: Split, workers: int, group: ProcessGroup, reporter: Reporter) -> Split:
    """Return a split from `caching_miniatures` with each set of near twins as a group, and any other as it is."""
    if not isinstance(split.source, twins.MiniatureCache):
        return split
    first_twin = group.decide(
        lambda: twins.find([groups.ungrouped(split)], workers, reporter).first_twin, dict[str, str]
    )
    return groups.with_twins(split, first_twin)


def _note_cross_fitted(model: PathLike, reporter: Reporter) -> None:
    run = run_of_model(model)
    if run.finished and (result := run.results().result).cross_fitted:
        honest = registry.named(result.task).score_text(result)
        reporter.note(
            f"These images chose a few of the model's settings. Cross-fitted, the run reported {honest}."
        )


def open_splits(
    model: PathLike, card: Card, data: Data, read_options: ReadOptions, reporter: Reporter
) -> tuple[Dataset, dict[str, Split]]:
    """Open DATA to fit something to a model and then measure it: its `unseen_splits`, under the model's classes.

    If data with no splits has images that the model has learnt, those are `train` and the others `val`.
    """
    plan = plan_of_model(model)
    dataset = reading.open_for_model(card, plan, data, read_options, reporter)
    dataset, splits = unseen_splits(
        dataset, splits_of(dataset, plan, reporter), continuing.learnt_by(model, card), reporter
    )
    if UNSPLIT in splits and "train" in splits:
        splits["val"] = splits.pop(UNSPLIT)
    return dataset, {name: in_classes_of(card, split, dataset)[0] for name, split in splits.items()}


def unseen_splits(
    dataset: Dataset,
    splits: dict[str, Split],
    learnt: set[str],
    reporter: Reporter,
    asked: str | None = None,
) -> tuple[Dataset, dict[str, Split]]:
    """Return the data's `splits`, of which only `train` has images with the digests `learnt`, or from their groups.

    The data set gains a problem for each image that is taken out of another split. Data that the run has divided is
    not also given whole, unless that split is `asked` for.
    """
    splits, problems = dict(splits), list(dataset.problems)
    if "val" in splits and asked != UNSPLIT:
        splits.pop(UNSPLIT, None)
    for name in [name for name in splits if name != "train"]:
        split = splits[name]
        is_learnt = hashes.among(split, learnt)
        is_related = hashes.in_groups_of(split, dataset.splits.values(), learnt) & ~is_learnt
        if not (is_seen := is_learnt | is_related).any():
            continue
        for mask, what in ((is_learnt, "this image"), (is_related, "its group")):
            detail = f"the model has been trained on {what}, so it is not scored"
            problems += [Problem("trained-on", image, detail) for image in split.where(mask).names]
        reporter.note(
            f"Left out {is_seen.sum():,} of the {counted(len(split), 'image')} of '{name}': "
            f"the model was trained on those{' or on their groups' if is_related.any() else ''}."
        )
        splits[name] = split.where(~is_seen)
        splits.setdefault("train", split.where(is_seen))
    return replace(dataset, problems=problems), {
        name: split for name, split in splits.items() if len(split)
    }


def splits_of(dataset: Dataset, plan: StoredPlan | None, reporter: Reporter) -> dict[str, Split]:
    """The splits in the order in which they are preferred for scoring.

    If the run held out a validation split from this very data, that split is among them. No split has predicted labels.
    """
    splits = {name: split.scorable for name, split in dataset.splits.items()}
    if not any(splits.values()):
        raise ResnetkitError(
            f"These labels came from `predict`, so they cannot score a model. {predictions.REMEDY}"
        )
    whole = splits.get("train") or splits.get(UNSPLIT)
    if (
        plan
        and plan.held_out
        and whole
        and "val" not in splits
        and reading.is_runs_data(dataset, plan)
    ):
        held = whole.among(plan.held_out)
        if held.any():
            splits |= {"val": whole.where(held), "train": whole.where(~held)}
            if gone := len(plan.held_out) - held.sum():
                reporter.note(
                    f"{gone:,} of the run's validation images have moved or gone, so they are not in 'val'."
                )
            reporter.note(
                f"Here 'val' is the {held.sum():,} of {len(whole):,} images that the run held out."
            )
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
