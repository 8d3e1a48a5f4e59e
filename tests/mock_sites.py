"""Web servers on this machine that stand in for others' sites."""

import contextlib
import functools
import http.server
import sys
import threading


class QuietHandler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        """Write nothing, since a test may be reading the command's standard error."""


class _Server(http.server.ThreadingHTTPServer):
    def handle_error(self, request, client_address):
        """Let a client hang up in silence, as one that refuses a download does."""
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)


@contextlib.contextmanager
def mock_site(handler):
    """Answer requests with `handler`, and yield the site's address."""
    with _Server(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def folder_site(folder):
    """Return a `mock_site` of the files in `folder`."""
    return mock_site(functools.partial(QuietHandler, directory=folder))
