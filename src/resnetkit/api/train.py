"""`train`: from DATA to a run folder."""

import os
from collections.abc import Mapping, Sequence

from resnetkit.config import settings
from resnetkit.config.hardware import Hardware
from resnetkit.config.own_functions import Function, OwnFunctions
from resnetkit.config.reading import Columns, ReadOptions
from resnetkit.core import host
from resnetkit.core.errors import choose
from resnetkit.core.files import PathLike
from resnetkit.core.progress import ProgressCallback, Reporter
from resnetkit.data.dataset import Data
from resnetkit.results import TrainResult
from resnetkit.tasks import registry
from resnetkit.workflows.training_request import TrainRequest, open_early


def train(
    data: Data,
    *,
    model: PathLike | Function | None = None,
    recipe: str | None = None,
    task: str | None = None,
    out: PathLike | None = None,
    epochs: float | None = None,
    steps: int | None = None,
    minutes: float | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    seed: int | None = None,
    teacher: PathLike | None = None,
    unlabelled: PathLike | None = None,
    recall: Mapping[str, float] | Sequence[str] | None = None,
    loss: Function | None = None,
    optimizer: Function | None = None,
    set: Mapping[str, object] | Sequence[str] | None = None,
    resume: bool = False,
    layout: str | None = None,
    label_column: Columns = None,
    box_columns: Columns = None,
    label_separator: str | None = None,
    group: str | None = None,
    folds: int | None = None,
    tensorboard: bool = False,
    device: str | None = None,
    precision: str | None = None,
    threads: int | None = None,
    backend: str | None = None,
    progress: ProgressCallback | None = None,
) -> TrainResult:
    """Train a model on `data`, and write it with its report into the run folder `out`.

    `data` may be a list of paths. For an image that is in two of them, the later label stands.
    For a classifier, `model`, `loss` and `optimizer` may be functions, as in docs/research.md.
    """
    model_name = os.fspath(model) if isinstance(model, str | os.PathLike) else None
    own = OwnFunctions.checked(model if model_name is None else None, loss, optimizer)
    flags = {
        "name": recipe,
        "model": model_name,
        "epochs": epochs,
        "steps": steps,
        "batch_size": batch_size,
        "lr": lr,
        "seed": seed,
        "teacher": teacher and os.fspath(teacher),
        "unlabelled": None if unlabelled is None else os.fspath(unlabelled),
        "recall": recall or None,
        "minutes": minutes,
        "group": group,
        "folds": folds,
    }
    overrides = settings.parse(flags, set, registry.setting_fields())
    if "name" in overrides:
        choose("recipe", overrides["name"], registry.recipe_names())
    request = TrainRequest(
        data=data,
        overrides=overrides,
        hardware=Hardware.checked(device, precision, threads, backend),
        out=out,
        task=task,
        read_options=ReadOptions.parse(layout, label_column, box_columns, label_separator),
        resume=resume,
        tensorboard=tensorboard,
        own=own,
    )
    reporter = Reporter(progress)
    opened = open_early(request, reporter)
    with host.importing():
        from resnetkit.workflows import training  # imports torch

    return training.train(request, reporter, opened)
