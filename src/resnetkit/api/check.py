"""`check`: find what is wrong with data, and show what was read, before any training."""

from dataclasses import replace
from pathlib import Path

from resnetkit.config.hardware import Hardware
from resnetkit.config.reading import Columns, ReadOptions
from resnetkit.core.errors import ResnetkitError, counted
from resnetkit.core.files import PathLike, unused, writable, write_atomically
from resnetkit.core.progress import ProgressCallback, Reporter
from resnetkit.data import groups
from resnetkit.data.checks import depths
from resnetkit.data.checks.inspection import check_files, training_split
from resnetkit.data.dataset import Data, Dataset
from resnetkit.reports.items import json_lines
from resnetkit.results import CheckResult
from resnetkit.workflows import reading


def check(
    data: Data,
    *,
    task: str | None = None,
    items: PathLike | None = None,
    report: PathLike | None = None,
    layout: str | None = None,
    label_column: Columns = None,
    box_columns: Columns = None,
    label_separator: str | None = None,
    group: str | None = None,
    threads: int | None = None,
    progress: ProgressCallback | None = None,
) -> CheckResult:
    """Decode every image of `data` and list what is wrong. Raise if it cannot be trained on.

    `items` names a new file for what was read, as a line of JSON for each usable image. `report`
    names a new page for samples of each class, as the network gets them. Both are also written
    for data that is then refused.
    """
    read_options = ReadOptions.parse(layout, label_column, box_columns, label_separator)
    items_file, report_file = _new_file(items), _new_file(report)
    if items_file and report_file and items_file.resolve() == report_file.resolve():
        raise ResnetkitError(f"--items and --report both name {report_file}. Give two files.")
    reporter = Reporter(progress)
    workers = Hardware.checked(None, None, threads).workers

    chosen_task, dataset = reading.open_data(data, task, read_options, reporter)
    dataset = groups.by_pattern(dataset, group, reporter)
    dataset = dataset.windowed(depths.for_training(dataset, workers, reporter))
    checked = check_files(dataset, workers, reporter)
    dataset = checked.dataset
    groups.note_sizes(dataset, reporter)
    refusal = _reason_not_to_train(dataset)
    result = CheckResult(
        images=dataset.size,
        classes=list(dataset.classes),
        task=chosen_task.name,
        splits={name: len(split) for name, split in dataset.splits.items()},
        groups=groups.count(dataset),
        problems=dataset.problems,
        report=str(report_file) if report_file else None,
        notes=list(reporter.notes),
    )
    if dataset.label_kind.has_boxes:
        result = _with_object_counts(result, dataset)

    if items_file:
        write_atomically(items_file, json_lines(dataset))
        reporter.note(f"Listed {counted(dataset.size, 'image')} in {items_file}.")
    if report_file:
        from resnetkit.reports.samples import check_page  # Jinja is slow to import

        preview = chosen_task.preview(dataset, checked.short_side)
        page = check_page(dataset, result, preview, refusal, workers, reporter)
        write_atomically(report_file, page)
    if refusal:
        reporter.note_problems(dataset.problems)  # they are often the cause
        raise ResnetkitError(f"{refusal} {report_file} shows what was read." if report else refusal)
    return replace(result, notes=reporter.notes)


def _new_file(path: PathLike | None) -> Path | None:
    """Refuse a path that is taken or cannot be written, before the images are decoded."""
    return None if path is None else writable(unused(path))


def _with_object_counts(result: CheckResult, dataset: Dataset) -> CheckResult:
    total = crowds = difficult = 0
    for split in dataset.splits.values():
        for name in split.names:
            objects = split.objects[name]
            total += len(objects)
            crowds += int(objects.crowd.sum())
            difficult += int((objects.difficult & ~objects.crowd).sum())
    return replace(result, objects=total, crowds=crowds, difficult=difficult)


def _reason_not_to_train(dataset: Dataset) -> str | None:
    try:
        training_split(dataset)
    except ResnetkitError as error:
        return str(error)
    return None
