"""Opening DATA: for a task, or for a model whose run remembers how its own data was read."""

import functools
from dataclasses import dataclass, replace

from resnetkit.config.card import Card
from resnetkit.config.reading import ReadOptions
from resnetkit.core.errors import ResnetkitError
from resnetkit.core.progress import Progress, Reporter
from resnetkit.data import groups
from resnetkit.data.dataset import Data, Dataset
from resnetkit.data.opening import open_dataset
from resnetkit.data.splitting import by_class_numbers
from resnetkit.results.runs import StoredPlan
from resnetkit.tasks import continuing, registry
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
    """Return the data to score or calibrate a model on, with its images as the model gets them."""
    dataset = open_unwindowed(card, plan, data, options, reporter, group_pattern)
    return dataset.windowed(card.windowing)


def open_unwindowed(
    card: Card,
    plan: StoredPlan | None,
    data: Data,
    options: ReadOptions,
    reporter: Reporter,
    group_pattern: str | None = None,
) -> Dataset:
    """Return the data for a model, before any window. `plan` is that of the model's run, if any.

    The run's read options and its pattern of groups count where the user states none.
    """
    if plan is None:
        dataset, pattern = _read(card, data, options, reporter), group_pattern
    else:
        dataset = _read_as_remembered(card, plan, data, options, reporter)
        pattern = group_pattern or plan.settings.get("group")
    return groups.by_pattern(dataset, pattern, reporter, must_match=bool(group_pattern))


def is_runs_data(dataset: Dataset, plan: StoredPlan) -> bool:
    """Return whether a run was trained on this data, which may since have been moved or edited."""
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


@dataclass(frozen=True)
class _TrialReading:
    """The data under options that may not apply to it. Its notes wait until it is accepted."""

    dataset: Dataset
    notes: list[str]

    def accept(self, reporter: Reporter) -> Dataset:
        for note in self.notes:
            reporter.note(note)
        return self.dataset


def _read_as_remembered(
    card: Card, plan: StoredPlan, data: Data, stated: ReadOptions, reporter: Reporter
) -> Dataset:
    """Open the data with those of the run's options that suit it.

    The run's own data gets them all. For other data, the first of these readings that has any of
    the model's classes is taken:

    1. with the run's label columns, which a table either has by name or is refused for lacking;
    2. with nothing but the run's label separator;
    3. with the run's layout and box columns too, which other files could fit by mere chance.
    """
    remembered = plan.manifest.read_options
    plain = stated.over(ReadOptions(label_separator=remembered.label_separator))
    as_the_run = stated.over(remembered)
    if as_the_run == plain:
        return _read(card, data, plain, reporter)

    try_reading = functools.cache(functools.partial(_try_reading, card, data, reporter))
    trial = try_reading(as_the_run)
    if trial and is_runs_data(trial.dataset, plan):
        return trial.accept(reporter)
    for options in (replace(plain, label_columns=as_the_run.label_columns), plain, as_the_run):
        trial = try_reading(options)
        if trial and continuing.shares_classes(card, trial.dataset.classes):
            if options != plain:
                reporter.note(f"{trial.dataset.path} is read with the run's {options.flags()}.")
            return trial.accept(reporter)
    return _read(card, data, plain, reporter)  # so that the refusal is the usual one


def _try_reading(
    card: Card, data: Data, reporter: Reporter, options: ReadOptions
) -> _TrialReading | None:
    """Return the data under `options`, or None if it is refused. `reporter` gets no notes."""

    def pass_on_progress(event: Progress) -> None:
        if event.stage:
            reporter.advance(event.stage, event.done, event.total, event.text)

    quiet = Reporter(pass_on_progress)
    try:
        return _TrialReading(_read(card, data, options, quiet), quiet.notes)
    except ResnetkitError:
        return None
