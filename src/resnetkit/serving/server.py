"""Listening, and running the server until it is stopped."""

import contextlib
import socket
from typing import Any

import uvicorn

from resnetkit.core.errors import ResnetkitError
from resnetkit.core.progress import Reporter
from resnetkit.results import Served
from resnetkit.serving import app
from resnetkit.serving.access import Access
from resnetkit.serving.batching import Batcher
from resnetkit.serving.guards import Guards, Limits
from resnetkit.tasks.predictor import Predictor
from resnetkit.web.listening import listen


def limits_for(queue: int | None) -> Limits:
    if queue is None:
        return Limits()
    if queue < 1:
        raise ResnetkitError(f"--queue must be 1 or more, not {queue}.")
    return Limits(queue=queue, files=min(queue, Limits.files))


class _Server(uvicorn.Server):
    """Uvicorn waits for every request in flight, however slow its upload. This one tells the guards that it stops."""

    def __init__(self, config: uvicorn.Config, guards: Guards) -> None:
        super().__init__(config)
        self.guards = guards

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self.guards.stop_receiving()
        await super().shutdown(sockets)


def run(
    predictor: Predictor[Any, Any],
    limits: Limits,
    access: Access,
    host: str,
    port: int,
    reporter: Reporter,
) -> Served:
    batcher = Batcher(predictor)
    with (
        listen(host, port) as listener,
        contextlib.suppress(KeyboardInterrupt),
    ):  # Uvicorn raises its signal again
        address, port, *_ = listener.getsockname()
        url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        guards = Guards(limits, access.at(address, reporter))
        config = uvicorn.Config(
            app.build(batcher, guards), log_config=None, log_level="error", ws="none"
        )
        reporter.note(f"Serving at {url}")
        _Server(config, guards).run([listener])
    return Served(url=url, images=batcher.images, batches=batcher.batches, notes=reporter.notes)
