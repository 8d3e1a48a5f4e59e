"""`export`."""

from dataclasses import replace

from resnetkit import runtime
from resnetkit.config import training_record
from resnetkit.config.hardware import Hardware
from resnetkit.core import extras
from resnetkit.core.errors import ResnetkitError
from resnetkit.core.files import PathLike, unused, write_atomically
from resnetkit.core.progress import ProgressCallback, Reporter
from resnetkit.data.checks import hashes
from resnetkit.data.dataset import UNSPLIT, Data, Split
from resnetkit.results import ExportResult
from resnetkit.tasks import continuing
from resnetkit.tasks.models import load_model
from resnetkit.tasks.scoring import in_classes_of, open_splits
from resnetkit.weights.header import is_export


def export(
    model: PathLike,
    *,
    out: PathLike,
    int8: bool = False,
    data: Data = None,
    label_separator: str | None = None,
    threads: int | None = None,
    progress: ProgressCallback | None = None,
) -> ExportResult:
    """Write `model` as one ONNX file, once that is seen to give the model's answers."""
    extras.require("export", "resnet export")
    from resnetkit.exporting.exporter import Exporter

    target, reporter = unused(out), Reporter(progress)
    if not is_export(target):
        raise ResnetkitError(f"The name of an export ends in .onnx, which is how commands know it. {out} does not.")
    if int8 and data is None:
        raise ResnetkitError("--int8 calibrates and measures on labelled images. Give them with --data.")
    source, splits = load_model(model, reporter), dict[str, Split]()
    learnt = continuing.learnt_by(model, source.card)
    source = replace(source, card=source.card.changed(trained_on=training_record.packed(learnt)))
    if data is not None:
        dataset, splits = open_splits(model, source.card, data, label_separator, reporter)
        if (
            UNSPLIT in splits and "train" in splits
        ):  # the images that are new to the model, and those that it has learnt
            splits["val"] = splits.pop(UNSPLIT)
        if int8 and list(splits) == ["train"] and hashes.among(splits["train"], learnt).any():
            raise ResnetkitError(
                f"{model} was trained on the images of {dataset.path}, so they cannot show what int8 loses. "
                "Give --data with labelled images that it has not seen."
            )
        splits = {
            name: in_classes_of(source.card, split, dataset)[0] if int8 else split for name, split in splits.items()
        }
    on_cpu = runtime.start(Hardware.checked("cpu", "fp32", threads, "torch"))
    with runtime.own_randomness(), on_cpu.applied():  # the exporter saves and restores torch's generator
        exporter = Exporter(source, on_cpu, reporter)
        content, result = exporter.int8(splits) if int8 else exporter.floating(splits)
    write_atomically(unused(target), content)
    return replace(result, out=str(target), bytes=len(content), notes=reporter.notes)
