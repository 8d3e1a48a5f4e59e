"""These tests run with --gpu or --pretend-device.

In the whole suite, e2e/test_pretend_device.py starts them in a process of their own.
"""

import pretend_device
import pytest
from box_helpers import coco, scenes
from helpers import class_folders

from resnetkit import runtime
from resnetkit.config.hardware import Hardware


def pytest_ignore_collect(collection_path, config):
    """Return True to leave a file out, or None to let pytest decide."""
    if config.getoption("--pretend-device"):
        return None
    has_gpu = config.getoption("--gpu") and runtime.start(Hardware(), training=True).accelerated
    if has_gpu and not collection_path.name.startswith("test_pretend"):
        return None
    return True


@pytest.fixture(autouse=True)
def gpu(monkeypatch):
    """The pretend device's properties, new for each test."""
    monkeypatch.setattr(pretend_device, "gpu", pretend_device.Gpu())
    return pretend_device.gpu


@pytest.fixture(scope="session")
def few(tmp_path_factory):
    return class_folders(tmp_path_factory.mktemp("few"), {"a": 8, "b": 8, "c": 8})


@pytest.fixture(scope="session")
def boxes(tmp_path_factory):
    return coco(tmp_path_factory.mktemp("boxes"), scenes(6, 2))
