"""`serve`: a model's answers over HTTP."""

from resnetkit.config.hardware import Hardware
from resnetkit.core import extras
from resnetkit.core.files import PathLike
from resnetkit.core.host import return_freed_memory
from resnetkit.core.progress import ProgressCallback, Reporter
from resnetkit.results import Served
from resnetkit.weights.header import is_export
from resnetkit.workflows import loading


def serve(
    model: PathLike,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    token: str | None = None,
    open_to_all: bool = False,
    queue: int | None = None,
    device: str | None = None,
    precision: str | None = None,
    threads: int | None = None,
    backend: str | None = None,
    progress: ProgressCallback | None = None,
) -> Served:
    """Answer HTTP requests until Ctrl-C or SIGTERM, then finish those in flight.

    Port 0 takes any free one. If other machines can reach `host` and there is no token, one is made
    and sent to `progress`, unless `open_to_all`.
    """
    extras.require("serve", "resnet serve")
    from resnetkit.serving import server
    from resnetkit.serving.access import Access
    from resnetkit.serving.uploads import UploadLimits

    access = Access.from_options(token, open_to_all)
    limits = UploadLimits.for_queue(queue)
    reporter = Reporter(progress)
    if is_export(model):
        return_freed_memory()
    predictor = loading.open_predictor(
        [model], Hardware.checked(device, precision, threads, backend), reporter
    )
    return server.run(predictor, limits, access, host, port, reporter)
