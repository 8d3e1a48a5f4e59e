"""A labelling session in this process, with its page on loopback, and steps to take there."""

import contextlib
import csv
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import uvicorn
from helpers import on_cpu, picture, save

from resnetkit.core.progress import Reporter
from resnetkit.labelling.server import build_app
from resnetkit.labelling.session import open_session

NO_MARK = {"label": None, "status": None}
# The photos in the wrong folders of the fixture `doubting`, with their true classes.
MISFILED = {"b/x.png": "a", "a/y.png": "c", "c/z.png": "b"}


def heap(root, count=60, colours=3):
    """Unlabelled photos. Each one's name starts with its colour's number."""
    for number in range(count):
        save(
            picture(number % colours, 500 + number), Path(root, f"{number % colours}-{number}.png")
        )
    return Path(root)


def rows(table="labels.csv"):
    with Path(table).open(encoding="utf-8-sig", newline="") as file:
        header, *rest = csv.reader(file)
    assert header == ["image", "label"]
    return dict(rest)


@contextlib.contextmanager
def block_writes(file):
    """Make writing this file fail, even for root, by a folder where its temporary file goes."""
    obstacle = Path(f"{file}.partial")
    obstacle.mkdir()
    yield
    obstacle.rmdir()


def wait_for_features():
    for thread in threading.enumerate():
        if thread.name == "features":
            thread.join()


class Client(httpx.Client):
    def ask(self, route, **body):
        return self.post(route, json=body).raise_for_status().json()

    def summary(self):
        return self.ask("/summary", names=[])["summary"]

    def grid(self, **body):
        return self.ask("/grid", **body)["grid"]

    def decide(self, labels, status=None):
        """Give each photo its label, after adding any class that is new."""
        known = {entry["name"] for entry in self.summary()["classes"]}
        for label in dict.fromkeys(labels.values()):
            if label and label not in known:
                self.ask("/classes", old=None, new=label)
        marks = zip(labels, self.ask("/summary", names=list(labels))["marks"], strict=True)
        changes = [
            {"name": name, "was": was, "now": {"label": labels[name], "status": status}}
            for name, was in marks
        ]
        return self.ask("/decisions", changes=changes)["summary"]


@contextlib.contextmanager
def labelling(photos, model, out="labels.csv", port=0, wait=True):
    reporter = Reporter()
    with (
        open_session(Path(photos), Path(out), model, on_cpu(), reporter) as session,
        socket.create_server(("127.0.0.1", port)) as listener,
        ThreadPoolExecutor(1) as pool,
    ):
        running = uvicorn.Server(uvicorn.Config(build_app(session), log_level="error"))
        pool.submit(running.run, [listener])
        try:
            address = f"http://127.0.0.1:{listener.getsockname()[1]}"
            with Client(base_url=address, timeout=60, trust_env=False) as client:
                client.notes = reporter.notes
                if wait:
                    wait_for_features()
                yield client
        finally:
            running.should_exit = True


def wait_until(condition, step=lambda: time.sleep(0.01)):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        step()


def settled(page):
    """Move the page's stopped clock on until the page takes keys again."""
    wait_until(
        lambda: page.evaluate("document.body.ariaBusy") == "false",
        lambda: page.clock.fast_forward(600),
    )


def wait_for_pictures(page):
    wait_until(lambda: page.evaluate("[...document.images].every(image => image.complete)"))


def let_poll(page):
    """Let the tab ask once what has happened elsewhere. Otherwise it is hidden, and does not."""
    answers = page.evaluate("answersRead")
    page.evaluate("isHidden = false")
    page.clock.run_for(1500)
    page.evaluate("isHidden = true")
    wait_until(lambda: page.evaluate("answersRead") > answers)
    settled(page)


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)
        settled(page)


def click(page, button):
    page.get_by_role("button", name=button, exact=True).click()
    settled(page)


def shown(page, selector="figure"):
    titles = page.eval_on_selector_all(selector, "figures => figures.map(figure => figure.title)")
    return [f"photos/{title}" for title in titles]


def outlined(page):
    return shown(page, "figure[aria-selected=true]")
