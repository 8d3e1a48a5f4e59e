"""`label`: a page on which to label photos."""

from pathlib import Path

from resnetkit.backends import choosing
from resnetkit.config.hardware import Hardware
from resnetkit.core import extras
from resnetkit.core.files import PathLike
from resnetkit.core.progress import ProgressCallback, Reporter
from resnetkit.results import LabelResult


def label(
    photos: PathLike,
    *,
    out: PathLike,
    model: PathLike = "resnet50_clip_gap",
    port: int = 8100,
    device: str | None = None,
    precision: str | None = None,
    threads: int | None = None,
    backend: str | None = None,
    progress: ProgressCallback | None = None,
) -> LabelResult:
    """Serve the labelling page on loopback until Ctrl-C or SIGTERM.

    Each decision is in the table `out` at once.
    """
    extras.require("serve", "resnet label")
    from resnetkit.labelling import server

    reporter = Reporter(progress)
    started = choosing.start_runtime(
        Hardware.checked(device, precision, threads, backend), reporter
    )
    with started.applied():
        return server.run(Path(photos), Path(out), model, port, started, reporter)
