"""`index`: a folder of images, made searchable."""

import os
from pathlib import Path

from resnetkit.backends import choosing
from resnetkit.config.hardware import Hardware
from resnetkit.core import extras
from resnetkit.core.files import PathLike
from resnetkit.core.progress import ProgressCallback, Reporter
from resnetkit.results import IndexResult
from resnetkit.retrieval import updating
from resnetkit.retrieval.store import IndexFolder
from resnetkit.workflows.models import load_classifier_for_features


def index(
    model: PathLike,
    folder: PathLike,
    *,
    out: PathLike,
    encoding: str | None = None,
    dimensions: int | None = None,
    whiten: bool = False,
    device: str | None = None,
    precision: str | None = None,
    threads: int | None = None,
    backend: str | None = None,
    progress: ProgressCallback | None = None,
) -> IndexResult:
    """Index the images under `folder`. An existing index `out` is brought up to date."""
    extras.require("search", "resnet index")
    options = updating.IndexOptions(encoding and encoding.lower(), dimensions, whiten)
    reporter = Reporter(progress)
    started = choosing.start_runtime(
        Hardware.checked(device, precision, threads, backend), reporter
    )
    loaded = load_classifier_for_features(model, reporter)
    with started.applied():
        return updating.update(
            IndexFolder(out), Path(folder), loaded, os.fspath(model), options, started, reporter
        )
