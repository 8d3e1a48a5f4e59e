import pytest
import torch
from helpers import class_folders, model_file, picture, save
from labelling_helpers import MISFILED, settled
from playwright.sync_api import expect

import resnetkit
from resnetkit.config.card import Preprocessing

expect.set_options(timeout=60_000)

# For `let_poll`: a switch for whether the tab is hidden, and a count of the answers it has read.
PROBES = """
    Object.assign(window, {isHidden: true, answersRead: 0});
    Object.defineProperty(document, "hidden", {get: () => isHidden});
    const readJson = Response.prototype.json;
    Response.prototype.json = function () {
        return readJson.call(this).finally(() => answersRead++);
    };
"""


@pytest.fixture(scope="session")
def backbone(tmp_path_factory):
    """Random weights, which tell colours apart. Its classes are too many to start with."""
    path = tmp_path_factory.mktemp("backbone") / "model.safetensors"
    with torch.random.fork_rng():
        model_file(
            path,
            preprocessing=Preprocessing(size=16),
            classes=[f"class {number}" for number in range(501)],
        )
    return path


@pytest.fixture(scope="session")
def doubting(trained, tmp_path_factory):
    """A run on class folders, with three photos in the wrong one."""
    data = class_folders(tmp_path_factory.mktemp("doubted") / "data", {"a": 39, "b": 39, "c": 39})
    for name, true in MISFILED.items():
        save(picture("abc".index(true), 100), data / name)
    run = resnetkit.train(
        data, model=trained.run, steps=1, out=data.parent / "run", set={"validation": 0}
    )
    assert {error.path for error in run.label_errors} == set(MISFILED)
    return data, run


@pytest.fixture
def tabs(browser):
    """Open tabs, each with a stopped clock. No script may fail, or call another server."""
    contexts, faults = [], []

    def open_tab(address, **options):
        contexts.append(browser.new_context(**options))
        page, address = contexts[-1].new_page(), str(address)
        page.clock.install(time=0)
        page.clock.pause_at(3600)
        page.add_init_script(PROBES)
        page.on("pageerror", faults.append)
        page.on("dialog", faults.append)
        page.on(
            "request", lambda request: request.url.startswith(address) or faults.append(request.url)
        )
        page.goto(address)
        settled(page)
        return page

    yield open_tab
    for context in contexts:
        context.close()
    assert faults == []
