"""These tests run with --gpu or --pretend-device. In the whole suite, e2e/test_pretend_device.py starts them."""

import pretend_device
import pytest
from box_helpers import coco, scenes
from helpers import class_folders

from resnetkit import runtime
from resnetkit.config.hardware import Hardware


def pytest_ignore_collect(collection_path, config):
    if config.getoption("--pretend-device"):
        return None
    real = config.getoption("--gpu") and runtime.start(Hardware(), training=True).accelerated
    return None if real and not collection_path.name.startswith("test_pretend") else True


@pytest.fixture(autouse=True)
def card(monkeypatch):
    """The pretend device's properties, new for each test."""
    monkeypatch.setattr(pretend_device, "card", pretend_device.Card())
    return pretend_device.card


@pytest.fixture(scope="session")
def few(tmp_path_factory):
    return class_folders(tmp_path_factory.mktemp("few"), {"a": 8, "b": 8, "c": 8})


@pytest.fixture(scope="session")
def boxes(tmp_path_factory):
    return coco(tmp_path_factory.mktemp("boxes"), scenes(6, 2))
