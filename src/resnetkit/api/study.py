"""`study`: one of the paper's experiments."""

from collections.abc import Mapping, Sequence

from resnetkit.config import settings
from resnetkit.config.hardware import Hardware
from resnetkit.config.own_functions import Function
from resnetkit.config.reading import Columns, ReadOptions
from resnetkit.core import host
from resnetkit.core.files import PathLike, as_list
from resnetkit.core.progress import ProgressCallback
from resnetkit.data.dataset import Data
from resnetkit.results.runs import Run
from resnetkit.results.studies import StudyResult
from resnetkit.studies import own_candidates
from resnetkit.studies.concluding import conclude_from_packaged_runs
from resnetkit.studies.folder import StudyFolder
from resnetkit.studies.request import StudyRequest
from resnetkit.tasks import registry


def study(
    name: str,
    data: Data | None = None,
    *,
    out: PathLike | None = None,
    depths: str | Sequence[int] | None = None,
    highway: bool = False,
    model: Function | None = None,
    loss: Function | None = None,
    optimizer: Function | None = None,
    seeds: int | None = None,
    epochs: float | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    set: Mapping[str, object] | Sequence[str] | None = None,
    run: PathLike | Sequence[PathLike] | None = None,
    resume: bool = False,
    layout: str | None = None,
    label_column: Columns = None,
    box_columns: Columns = None,
    label_separator: str | None = None,
    device: str | None = None,
    precision: str | None = None,
    threads: int | None = None,
    backend: str | None = None,
    progress: ProgressCallback | None = None,
) -> StudyResult:
    """Rerun one of the paper's experiments on `data`, and write its page into the folder `out`.

    Without `data`, the study "figures" draws the full CIFAR-10 runs that come with the package.
    `model`, `loss` and `optimizer` put one's own idea beside the paper's, as in docs/research.md.
    """
    flags = {"epochs": epochs, "steps": steps, "batch_size": batch_size}
    request = StudyRequest(
        name=name.lower(),
        data=data,
        settings=settings.parse(flags, set, registry.setting_fields()),
        hardware=Hardware.checked(device, precision, threads, backend),
        out=out,
        depths=depths,
        highway=highway,
        own=own_candidates.checked_functions(model, loss, optimizer),
        seeds=seeds,
        existing_runs=[Run(folder) for folder in as_list(run)],
        resume=resume,
        read_options=ReadOptions.parse(layout, label_column, box_columns, label_separator),
    )
    if data is None:
        folder = StudyFolder(request.folder_name())
        folder.require_unused()
        return conclude_from_packaged_runs(folder.path)
    with host.importing():
        from resnetkit.studies import running  # imports torch

    return running.run(request, progress)
