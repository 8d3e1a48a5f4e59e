"""`eval`: a model's score on labelled images."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from resnetkit.config.hardware import AUTO, Hardware
from resnetkit.config.own_functions import Function
from resnetkit.config.reading import Columns, ReadOptions
from resnetkit.core import host
from resnetkit.core.files import PathLike, as_list, unused, write_atomically
from resnetkit.core.progress import ProgressCallback, Reporter
from resnetkit.data.dataset import Data
from resnetkit.results import Evaluation
from resnetkit.tasks.predictor import CENTER, TestOptions
from resnetkit.weights import catalogue
from resnetkit.workflows import loading


def eval(
    model: PathLike,
    data: Data,
    *,
    split: str | None = None,
    protocol: str = CENTER,
    ensemble: PathLike | Sequence[PathLike] | None = None,
    refine: bool = False,
    tiles: int | str = AUTO,
    report: PathLike | None = None,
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
) -> Evaluation:
    """Score `model` on the test split of `data`, else its validation split, else all of it."""
    read_options = ReadOptions.parse(layout, label_column, box_columns, label_separator)
    page = None if report is None else unused(report)
    hardware = Hardware.checked(device, precision, threads, backend)
    catalogue.refuse_unknown(model)
    with host.importing():  # both import torch
        from resnetkit.backends import choosing
        from resnetkit.workflows import scoring

    started = choosing.start_runtime(hardware, distributed=True)
    processes = started.group
    if processes.size > 1:  # each has a GPU of its own, and all have agreed on a precision
        hardware = replace(hardware, device=str(started.device), precision=started.precision)
    reporter = Reporter(progress if processes.leader else None)

    models, options = [model, *as_list(ensemble)], TestOptions(protocol, refine, tiles)
    scored = scoring.score(
        loading.open_predictor(models, hardware, reporter, options, network),
        models,
        data,
        split_name=split,
        read_options=read_options,
        group_pattern=group,
        processes=processes,
        reporter=reporter,
    )
    if page is None:
        return scored.result
    from resnetkit.reports import render  # Matplotlib is slow to import

    result = replace(scored.result, report=str(page))
    title = f"{Path(model).name} on {scored.data_path.name}"
    processes.lead(
        lambda: write_atomically(page, render.evaluation_page(title, result, scored.findings()))
    )
    return result
