"""`export`: writing a model as an ONNX file."""

from dataclasses import replace

from resnetkit import runtime
from resnetkit.config import training_record
from resnetkit.config.card import Card
from resnetkit.config.hardware import Hardware
from resnetkit.config.own_functions import Function
from resnetkit.config.reading import Columns, ReadOptions
from resnetkit.core import extras
from resnetkit.core.errors import ResnetkitError
from resnetkit.core.files import PathLike, unused, write_atomically
from resnetkit.core.progress import ProgressCallback, Reporter
from resnetkit.data.checks import hashes
from resnetkit.data.dataset import Data, Split
from resnetkit.data.opening import open_unlabelled
from resnetkit.results import ExportResult
from resnetkit.results.runs import plan_of_model
from resnetkit.tasks import continuing
from resnetkit.weights.header import is_export
from resnetkit.workflows import reading, scoring
from resnetkit.workflows.models import load_model


def export(
    model: PathLike,
    *,
    out: PathLike,
    int8: bool = False,
    data: Data = None,
    unlabelled: PathLike | None = None,
    layout: str | None = None,
    label_column: Columns = None,
    box_columns: Columns = None,
    label_separator: str | None = None,
    network: Function | None = None,
    threads: int | None = None,
    progress: ProgressCallback | None = None,
) -> ExportResult:
    """Write `model` as one ONNX file, once that is seen to give the model's answers."""
    read_options = ReadOptions.parse(layout, label_column, box_columns, label_separator)
    extras.require("export", "resnet export")
    from resnetkit.exporting.exporter import Exporter  # it imports the extra's packages

    target = unused(out)
    reporter = Reporter(progress)
    if not is_export(target):
        raise ResnetkitError(
            f"The name of an export ends in .onnx, which is how commands know it. {out} does not."
        )
    if int8 and data is None and unlabelled is None:
        raise ResnetkitError(
            "--int8 calibrates and measures on images. Give labelled ones with --data, or a folder "
            "of photos with --unlabelled."
        )
    if data is not None and unlabelled is not None:
        raise ResnetkitError("Give --data or --unlabelled, not both.")

    source = load_model(model, reporter, network=network)
    # The export stands alone, so its card takes in any record that only the run folder has.
    learnt = continuing.learnt_by(model, source.card)
    source = replace(source, card=source.card.changed(trained_on=training_record.packed(learnt)))
    splits: dict[str, Split] = {}
    if unlabelled is not None:
        splits = open_unlabelled(unlabelled).windowed(source.card.windowing).splits
    elif int8:
        splits = _splits_for_int8(model, source.card, data, read_options, reporter)
    elif data is not None:  # any images will do, to compare the export with its model
        dataset = reading.open_for_model(
            source.card, plan_of_model(model), data, read_options, reporter
        )
        splits = dataset.splits

    on_cpu = runtime.start(Hardware.checked("cpu", "fp32", threads))
    with runtime.forked_rng(), on_cpu.applied():  # torch's exporter touches the random generator
        exporter = Exporter(source, on_cpu, reporter)
        content, result = exporter.int8(splits) if int8 else exporter.floating(splits)
    write_atomically(unused(target), content)
    return replace(result, out=str(target), bytes=len(content), notes=reporter.notes)


def _splits_for_int8(
    model: PathLike, card: Card, data: Data, read_options: ReadOptions, reporter: Reporter
) -> dict[str, Split]:
    """Return the splits to calibrate and measure on. Refuse them if the model has learnt them."""
    dataset, splits = scoring.open_splits(model, card, data, read_options, reporter)
    if list(splits) == ["train"]:
        is_learnt = hashes.among(splits["train"], training_record.unpacked(card.trained_on))
        if is_learnt.any():
            raise ResnetkitError(
                f"{model} was trained on the images of {dataset.path}, so they cannot show what "
                "int8 loses. Give --data with labelled images that it has not seen, or "
                "--unlabelled with a folder of photos."
            )
    return splits
