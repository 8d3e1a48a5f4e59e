"""From MODEL to something that predicts. An export is opened without importing torch."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from resnetkit.backends.onnx import Export
from resnetkit.config.hardware import AUTO, Hardware
from resnetkit.config.own_functions import Function
from resnetkit.core import extras, host
from resnetkit.core.errors import ResnetkitError
from resnetkit.core.files import PathLike
from resnetkit.core.progress import Reporter
from resnetkit.tasks import registry
from resnetkit.tasks.predictor import Member, Predictor, TestOptions
from resnetkit.weights import catalogue
from resnetkit.weights.header import is_export, no_such_model

MAX_MEMBERS = 32


def open_predictor(
    models: Sequence[PathLike],
    hardware: Hardware,
    reporter: Reporter,
    options: TestOptions | None = None,
    network: Function | None = None,
) -> Predictor[Any, Any]:
    """Return the predictor of one model, or of an ensemble of several.

    `network` builds that of any model which was trained with the user's own.
    """
    if len(models) > MAX_MEMBERS:
        raise ResnetkitError(f"An ensemble has at most {MAX_MEMBERS} models, not {len(models):,}.")
    members = [open_member(model, hardware, reporter, network=network) for model in models]
    task_names = list(dict.fromkeys(member.card.task for member in members))
    if len(task_names) > 1:
        raise ResnetkitError(
            f"An ensemble cannot mix the tasks {' and '.join(task_names)}. "
            "Its models need the same task and classes."
        )
    windows = {member.card.windowing.window for member in members}
    if len(windows) > 1:
        raise ResnetkitError(
            "The models of an ensemble see the same pixels, and these have different windows for "
            "deep images. Train them with the same --set deep_window=LOW,HIGH."
        )
    return registry.named(task_names[0]).predictor(members, options or TestOptions())


def open_member(
    model: PathLike,
    hardware: Hardware,
    reporter: Reporter,
    backbone: bool = False,
    network: Function | None = None,
) -> Member:
    """Return an export or PyTorch weights, ready to run. `backbone` admits a model with no head."""
    if is_export(model):
        if hardware.device not in (AUTO, "cpu"):
            reporter.note(f"{model} is an export, so it runs on the CPU.")
        if hardware.precision not in (AUTO, "fp32") or hardware.backend != AUTO:
            reporter.note(f"{model} is an export, so --precision and --backend do not apply.")
        return open_export(model, hardware.workers)
    extras.require_full_install(f"{model} is not an .onnx export, so it")
    catalogue.refuse_unknown(model)
    with host.importing():
        from resnetkit.workflows import models  # imports torch

    return models.open_torch_model(model, hardware, reporter, backbone, network)


def open_export(model: PathLike, threads: int) -> Export:
    """Return an .onnx export, once its task has accepted its card."""
    if not Path(model).is_file():
        raise no_such_model(model)
    export = Export.read(Path(model), threads)
    registry.of_card(export.card, model)
    return export
