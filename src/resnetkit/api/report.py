"""`report`: a page about one run, or a comparison of several."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from resnetkit.config.hardware import Hardware
from resnetkit.config.own_functions import Function
from resnetkit.config.reading import Columns, ReadOptions
from resnetkit.core.errors import ResnetkitError
from resnetkit.core.files import PathLike, as_list, unused, write_atomically
from resnetkit.core.progress import ProgressCallback, Reporter
from resnetkit.data.dataset import Data
from resnetkit.reports import render
from resnetkit.results import ReportResult
from resnetkit.results.runs import run_of_model


def report(
    runs: PathLike | Sequence[PathLike],
    *,
    out: PathLike | None = None,
    data: Data | None = None,
    layout: str | None = None,
    label_column: Columns = None,
    box_columns: Columns = None,
    label_separator: str | None = None,
    group: str | None = None,
    network: Function | None = None,
    device: str | None = None,
    precision: str | None = None,
    threads: int | None = None,
    backend: str | None = None,
    progress: ProgressCallback | None = None,
) -> ReportResult:
    """Write one page for a run, or one that compares several and says which is better.

    They are scored on `data`, or else on the validation images that they share. If those or the
    models are gone, the page is still written, with no verdict.
    """
    read_options = ReadOptions.parse(layout, label_column, box_columns, label_separator)
    folders = [run_of_model(run) for run in as_list(runs)]
    if not folders:
        raise ResnetkitError("Give at least one run folder.")
    target = unused(out or _first_free_name())
    records = [render.RunRecord.read(folder) for folder in folders]
    hardware = Hardware.checked(device, precision, threads, backend)

    reporter, result = Reporter(progress), ReportResult(out="")
    if data is not None or len(folders) > 1:
        from resnetkit.workflows import comparing  # imports torch

        try:
            result = comparing.compare(
                folders, data, read_options, group, hardware, reporter, network
            )
        except ResnetkitError as error:
            if data is not None:
                raise
            reporter.note(
                f"There is no verdict. {error} --data scores runs of one task on other images."
            )
    result = replace(result, out=str(target), notes=reporter.notes)
    write_atomically(target, render.runs_page(records, result))
    return result


def _first_free_name() -> Path:
    number = 1
    while os.path.lexists(f"report-{number}.html"):
        number += 1
    return Path(f"report-{number}.html")
