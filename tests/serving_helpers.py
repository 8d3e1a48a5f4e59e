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
from resnetkit.serving.access import Access
from resnetkit.serving.batching import RequestBatcher
from resnetkit.serving.server import build_app
from resnetkit.serving.uploads import UploadLimits, UploadReceiver
from resnetkit.workflows.loading import open_predictor

NAMES = ("<img src=x onerror=alert(1)>", "b", "c")
TOKEN = {"Authorization": "Bearer secret"}
LIMITS = UploadLimits(request_bytes=200_000, files=4, pixels=1_000_000, queue=12, upload_seconds=1)


def encoded(image, kind, **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def jpeg(seed=0):
    return encoded(picture(seed, seed, (90, 60)), "JPEG")


def files(*contents):
    return [("file", (f"{number}.jpg", content)) for number, content in enumerate(contents)]


def batcher_of(model):
    return RequestBatcher(open_predictor([model], Hardware("cpu", "fp32"), None))


@contextlib.contextmanager
def serving(batcher, limits=LIMITS, token="secret", port=0):
    routes = build_app(batcher, UploadReceiver(limits), Access(token))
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
    """Let no batch finish in this block. Yield an event that is set once one has started."""
    started = threading.Event()
    released = threading.Event()
    stream = batcher.predictor.stream

    def stream_once_released(images):
        started.set()
        assert released.wait(60)
        return stream(images)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(batcher.predictor, "stream", stream_once_released)
        try:
            yield started
        finally:
            released.set()


def wait_for(client, queued):
    for _ in range(2000):
        if client.get("/health").json()["queued"] == queued:
            return
        time.sleep(0.01)
    pytest.fail(f"the queue never held {queued}")
