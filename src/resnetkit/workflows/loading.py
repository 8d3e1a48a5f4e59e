"""From MODEL to something that runs. An export is opened without importing torch."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from resnetkit.backends.onnx import Export
from resnetkit.config.hardware import AUTO, Hardware
from resnetkit.core import extras
from resnetkit.core.errors import ResnetkitError
from resnetkit.core.files import PathLike
from resnetkit.core.progress import Reporter
from resnetkit.tasks import registry
from resnetkit.tasks.predictor import Member, Predictor, TestOptions, TorchModel
from resnetkit.weights.header import is_export, no_such_model

MAX_MEMBERS = 32


def open_export(model: PathLike, threads: int) -> Export:
    if not Path(model).is_file():
        raise no_such_model(model)
    export = Export.read(Path(model), threads)
    registry.of_card(export.card, model)
    return export


def open_member(
    model: PathLike, hardware: Hardware, reporter: Reporter, backbone: bool = False
) -> Member:
    if is_export(model):
        if hardware.device not in (AUTO, "cpu"):
            reporter.note(f"{model} is an export, so it runs on the CPU.")
        return open_export(model, hardware.workers)
    extras.require_full_install(f"{model} is not an .onnx export, so it")
    from resnetkit import runtime
    from resnetkit.backends import choosing
    from resnetkit.workflows.models import load_model

    member = TorchModel(
        runtime=runtime.start(hardware, reporter), model=load_model(model, reporter, backbone)
    )
    choosing.choose(
        member.runtime, reporter, training=False
    )  # here, the first use can say that it is compiling
    return member


def open_predictor(
    models: Sequence[PathLike],
    hardware: Hardware,
    reporter: Reporter,
    options: TestOptions | None = None,
) -> Predictor[Any, Any]:
    if len(models) > MAX_MEMBERS:
        raise ResnetkitError(f"An ensemble has at most {MAX_MEMBERS} models, not {len(models):,}.")
    members = [open_member(model, hardware, reporter) for model in models]
    if len(names := list(dict.fromkeys(member.card.task for member in members))) > 1:
        raise ResnetkitError(
            f"An ensemble cannot mix the tasks {' and '.join(names)}. Its models need the same task and classes."
        )
    return registry.named(names[0]).predictor(members, options or TestOptions())
