"""`convert`: bringing weights in from other libraries, and writing them for those."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from resnetkit import runtime
from resnetkit.backends import choosing
from resnetkit.config.hardware import Hardware
from resnetkit.config.reading import Columns, ReadOptions
from resnetkit.core.errors import ResnetkitError, choose
from resnetkit.core.files import PathLike, removing_new_folders_on_failure, unused, writable
from resnetkit.core.progress import ProgressCallback, Reporter
from resnetkit.data.dataset import Data
from resnetkit.results import ConvertResult
from resnetkit.weights import conversion, writers
from resnetkit.weights import file as model_file
from resnetkit.weights.options import ConvertOptions
from resnetkit.workflows.models import load_classifier
from resnetkit.workflows.single_head import fit_single_head


def convert(
    file: PathLike,
    *,
    out: PathLike,
    arch: str | None = None,
    classes: str | Sequence[str] | None = None,
    mean: str | float | Sequence[float] | None = None,
    std: str | float | Sequence[float] | None = None,
    to: str = "resnetkit",
    multilabel: bool = False,
    size: int | None = None,
    resize: str | None = None,
    scale_to: int | None = None,
    interpolation: str | None = None,
    prefix: str | None = None,
    long_side: int | None = None,
    single_head: bool = False,
    data: Data = None,
    layout: str | None = None,
    label_column: Columns = None,
    box_columns: Columns = None,
    label_separator: str | None = None,
    device: str | None = None,
    precision: str | None = None,
    threads: int | None = None,
    backend: str | None = None,
    progress: ProgressCallback | None = None,
) -> ConvertResult:
    """Turn another library's checkpoint into a model file.

    With `to` "timm" or "torchvision" it goes the other way, and `file` is any MODEL.
    """
    read_options = ReadOptions.parse(layout, label_column, box_columns, label_separator)
    target = unused(out)
    reporter = Reporter(progress)
    options = ConvertOptions(
        arch=arch,
        prefix=prefix,
        classes=classes,
        multilabel=multilabel,
        mean=mean,
        std=std,
        size=size,
        resize=resize,
        scale_to=scale_to,
        interpolation=interpolation,
        long_side=long_side,
    )
    library = writers.LIBRARIES.get(choose("format", to, ["resnetkit", *writers.LIBRARIES]))
    if single_head and not library:
        raise ResnetkitError(
            "--single-head is for writing a model for another library. "
            "Give --to timm or torchvision."
        )
    if not single_head and (data is not None or read_options != ReadOptions()):
        raise ResnetkitError(
            "--data, and the flags that say how to read it, are for --single-head. "
            "Add that, or leave them out."
        )
    if not library:
        converted = conversion.convert(Path(file), options, reporter)
        with removing_new_folders_on_failure(target):
            model_file.save(converted, target)
        return ConvertResult(out=str(target), notes=reporter.notes)

    options.refuse(vars(options), "describes a checkpoint. Leave it out with --to.")
    model = load_classifier(file, reporter, backbone=True)
    result = ConvertResult(out=str(target))
    if single_head and writers.unportable_parts(model.card):
        # Fitting takes time, so first refuse what could not be written afterwards.
        library.check_architecture(model.card.spec)
        writable(target)
        started = choosing.start_runtime(
            Hardware.checked(device, precision, threads, backend), reporter
        )
        with runtime.forked_rng(), started.applied():
            model, result = fit_single_head(model, file, data, read_options, started, reporter)
    elif single_head:
        reporter.note(f"{library.name} can hold this model as it is, so nothing was fitted.")
        result = replace(result, agreement=1.0)
    with removing_new_folders_on_failure(target):
        library.write(model, unused(target), reporter)
    return replace(result, out=str(target), notes=reporter.notes)
