"""The options and fixtures that all tests share."""

import os
import shutil
import tempfile

import pretend_device
import pytest
import torch
from helpers import TINY, class_folders
from hypothesis import settings

import resnetkit
from resnetkit.core import host
from resnetkit.reports import plots

BROWSERS = ("chromium", "chromium-browser", "google-chrome")
BROWSER_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]

# Tests import other libraries directly, so resnetkit cannot turn their telemetry off.
os.environ.update(host.NO_TELEMETRY)
settings.register_profile("quick", max_examples=60, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption(
        "--pretend-device", action="store_true", help="make a simulated GPU the default device"
    )
    parser.addoption("--gpu", action="store_true", help="leave a real GPU visible")


def pytest_configure(config):
    if config.getoption("--pretend-device"):
        pretend_device.install()
    elif not config.getoption("--gpu"):  # most tests expect the CPU's exact results
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
        torch.mps.device_count = lambda: 0


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    """Start each test in an empty folder, and restore torch's thread count afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RESNETKIT_HOME", str(tmp_path / "home"))
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture(autouse=True)
def blank_plots(request, monkeypatch):
    """Skip the plots, which take most of a tiny run's time, unless a test is marked `pages`."""
    if not request.node.get_closest_marker("pages"):
        monkeypatch.setattr(plots, "as_svg", lambda figure: b"")


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """Folders for the classes a, b and c, with 40 pictures each."""
    return class_folders(tmp_path_factory.mktemp("photos"), {"a": 40, "b": 40, "c": 40})


@pytest.fixture(scope="session")
def trained(photos, tmp_path_factory):
    """A run that tells the three classes apart. Fine-tuning tests start from its weights."""
    return resnetkit.train(
        photos, **TINY, steps=60, batch_size=16, out=tmp_path_factory.mktemp("trained")
    )


@pytest.fixture(scope="module")
def browser():
    """Chromium, driven by Playwright. Without it a test skips, except in CI."""
    installed = [shutil.which(name) for name in BROWSERS if shutil.which(name)]
    executable = installed[0] if installed else None
    if not executable and not os.environ.get("CI"):
        pytest.skip("needs Chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=BROWSER_FLAGS)


@pytest.fixture
def scratch(tmp_path_factory, monkeypatch):
    """A temporary folder of the test's own. Calling it lists what is unpacked there."""
    folder = tmp_path_factory.mktemp("scratch")
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setenv("TMPDIR", str(folder))
    return lambda: [path for path in folder.glob("resnetkit-*/*/**/*") if path.is_file()]
