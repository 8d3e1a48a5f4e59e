"""Opening DATA: for a task, or for a model whose run remembers how its own data was read."""

import os
from dataclasses import replace
from pathlib import Path

from resnetkit.config.card import Card
from resnetkit.config.reading import ReadOptions
from resnetkit.core.errors import ResnetkitError
from resnetkit.core.progress import Progress, Reporter
from resnetkit.data import classes as class_names
from resnetkit.data import groups
from resnetkit.data.dataset import Data, Dataset
from resnetkit.data.readers.layouts import open_dataset
from resnetkit.data.splitting import by_class_numbers
from resnetkit.results.runs import Manifest, StoredPlan
from resnetkit.tasks import registry
from resnetkit.tasks.protocol import Task


def open_data(
    data: Data, task_name: str | None, options: ReadOptions, reporter: Reporter
) -> tuple[Task, Dataset]:
    """Return a task and the data as it needs it. With no `task_name`, the data decides."""
    if task_name:
        task = registry.named(task_name)
        return task, open_dataset(data, reporter, task.label_kind, options)
    dataset = open_dataset(data, reporter, None, options)
    return registry.for_labels(dataset.label_kind), dataset


def open_for_model(
    card: Card,
    plan: StoredPlan | None,
    data: Data,
    options: ReadOptions,
    reporter: Reporter,
    group_pattern: str | None = None,
) -> Dataset:
    """Return the data to score or calibrate a model on. `plan` is that of the model's run, if any.

    The run's read options and its pattern of groups count where the user states none.
    """
    if plan is None:
        dataset = _read(card, data, options, reporter)
    elif _is_at_runs_paths(data, plan.manifest):
        dataset = _read(card, data, options.over(plan.manifest.read_options), reporter)
    else:
        dataset = _read_other_data(card, data, options, plan.manifest.read_options, reporter)
    runs_pattern = plan.settings.get("group") if plan else None
    return groups.by_pattern(
        dataset, group_pattern or runs_pattern, reporter, must_match=bool(group_pattern)
    )


def is_runs_data(dataset: Dataset, plan: StoredPlan) -> bool:
    """Return whether a run was trained on this data, which may have been moved or edited since."""
    return plan.manifest.data == dataset.location or plan.manifest.listing == dataset.fingerprint()


def _read(card: Card, data: Data, options: ReadOptions, reporter: Reporter) -> Dataset:
    """Open the data for the model's task, with numbers for class names if the model has those."""
    dataset = registry.named(card.task).open_for_scoring(
        lambda label_kind: open_dataset(data, reporter, label_kind, options), reporter
    )
    known = set(card.classes)
    if known.isdisjoint(dataset.classes) and known & set(dataset.class_numbers.values()):
        return by_class_numbers(dataset)
    return dataset


def _is_at_runs_paths(data: Data, manifest: Manifest) -> bool:
    sources = data if isinstance(data, list | tuple) else [data]
    paths = [Path(source) for source in sources if isinstance(source, str | os.PathLike)]
    return [str(path.resolve()) for path in paths] == manifest.all_data


def _read_other_data(
    card: Card, data: Data, stated: ReadOptions, remembered: ReadOptions, reporter: Reporter
) -> Dataset:
    """Open data that the run has not seen, where what it `remembered` may or may not apply.

    The first reading that gives any of the model's classes is taken. Label columns are tried
    first, since a table either has those names or is refused. A layout and box columns prove
    nothing about other files, so they are tried only if the data cannot be read without them.
    """
    plain = stated.over(ReadOptions(label_separator=remembered.label_separator))
    with_everything = stated.over(remembered)
    if with_everything == plain:
        return _read(card, data, plain, reporter)

    def show_progress(event: Progress) -> None:
        if event.stage:
            reporter.advance(event.stage, event.done, event.total, event.text)

    with_label_columns = replace(plain, label_columns=with_everything.label_columns)
    for options in dict.fromkeys([with_label_columns, plain, with_everything]):
        trial_reporter = Reporter(show_progress)  # the notes of a failed reading would mislead
        try:
            dataset = _read(card, data, options, trial_reporter)
        except ResnetkitError:
            continue
        if len(class_names.missing(card.classes, dataset.classes)) < len(card.classes):
            if options != plain:
                reporter.note(f"Reading {dataset.path} with {options.flags()}, as the run did.")
            for note in trial_reporter.notes:
                reporter.note(note)
            return dataset
    return _read(card, data, plain, reporter)  # so that any refusal is the usual one
