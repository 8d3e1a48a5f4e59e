"""A server in this process, on loopback."""

import contextlib
import io
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import uvicorn
from helpers import picture

from resnetkit.config.hardware import Hardware
from resnetkit.serving import app, batching, guards
from resnetkit.serving.access import Access
from resnetkit.workflows.loading import open_predictor

NAMES = ("<img src=x onerror=alert(1)>", "b", "c")
TOKEN = {"Authorization": "Bearer secret"}
LIMITS = guards.Limits(request_bytes=200_000, files=4, pixels=1_000_000, queue=12, upload_seconds=1)


def encoded(image, kind, **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def jpeg(seed=0):
    return encoded(picture(seed, seed, (90, 60)), "JPEG")


def files(*contents):
    return [("file", (f"{number}.jpg", content)) for number, content in enumerate(contents)]


def batcher_of(model):
    return batching.Batcher(open_predictor([model], Hardware("cpu", "fp32"), None))


@contextlib.contextmanager
def serving(batcher, limits=LIMITS, token="secret", port=0):
    routes = app.build(batcher, guards.Guards(limits, Access(token)))
    server = uvicorn.Server(uvicorn.Config(routes, log_level="error"))
    with socket.create_server(("127.0.0.1", port)) as listener, ThreadPoolExecutor(1) as pool:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        pool.submit(server.run, [listener])
        try:
            with httpx.Client(
                base_url=address, headers=TOKEN, timeout=60, trust_env=False
            ) as client:
                yield client
        finally:
            server.should_exit = True


@contextlib.contextmanager
def held(batcher):
    """No batch finishes in here. It gives an event that is set once one has started."""
    started, go, run = threading.Event(), threading.Event(), batcher._run
    batcher._run = lambda batch: started.set() or (go.wait(60) and run(batch))
    try:
        yield started
    finally:
        go.set()
        del batcher._run


def wait_for(client, queued):
    for _ in range(2000):
        if client.get("/health").json()["queued"] == queued:
            return
        time.sleep(0.01)
    pytest.fail(f"the queue never held {queued}")
