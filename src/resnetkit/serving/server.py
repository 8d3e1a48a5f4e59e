"""Listening, and running the server until it is stopped."""

import contextlib
import ipaddress
import os
import socket
from typing import Any

import uvicorn

from resnetkit.core.errors import ResnetkitError
from resnetkit.core.progress import Reporter
from resnetkit.results import Served
from resnetkit.serving import app
from resnetkit.serving.batching import Batcher
from resnetkit.serving.guards import Guards, Limits
from resnetkit.tasks.predictor import Predictor
from resnetkit.web.listening import listen

TOKEN_VARIABLE = "RESNETKIT_TOKEN"


def guards_for(token: str | None, queue: int | None) -> Guards:
    token = os.environ.get(TOKEN_VARIABLE) if token is None else token
    if token is not None and not (token and token.isascii() and token.isprintable() and " " not in token):
        raise ResnetkitError(
            f"The token, from --token or {TOKEN_VARIABLE}, must be ASCII without spaces, and not empty."
        )
    if queue is not None and queue < 1:
        raise ResnetkitError(f"--queue must be 1 or more, not {queue}.")
    return Guards(Limits(queue=queue, files=min(queue, Limits.files)) if queue else Limits(), token)


class _Server(uvicorn.Server):
    """Uvicorn waits for every request in flight, however slow its upload. This one tells the guards that it stops."""

    def __init__(self, config: uvicorn.Config, guards: Guards) -> None:
        super().__init__(config)
        self.guards = guards

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self.guards.stop_receiving()
        await super().shutdown(sockets)


def run(predictor: Predictor[Any, Any], guards: Guards, host: str, port: int, reporter: Reporter) -> Served:
    batcher = Batcher(predictor)
    config = uvicorn.Config(app.build(batcher, guards), log_config=None, log_level="error", ws="none")
    with listen(host, port) as listener, contextlib.suppress(KeyboardInterrupt):  # Uvicorn raises its signal again
        address, port, *_ = listener.getsockname()
        url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        if not guards.token and not ipaddress.ip_address(address).is_loopback:
            reporter.note(f"Anyone who can reach this machine can use the server. {TOKEN_VARIABLE} sets a token.")
        reporter.note(f"Serving at {url}")
        _Server(config, guards).run([listener])
    return Served(url=url, images=batcher.images, batches=batcher.batches, notes=reporter.notes)
