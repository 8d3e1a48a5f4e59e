"""Repositories of the hub, served by a local stand-in: what loads, and each failure's remedy."""

import functools
import hashlib
import io
import json
import threading
import time
from pathlib import Path

import huggingface_hub
import pytest
import timm
import torch
from helpers import refusal
from mock_sites import QuietHandler, mock_site
from safetensors.torch import save
from weights_helpers import assert_same_logits, randomised

import resnetkit
from resnetkit.weights import catalogue
from resnetkit.weights.hub import PINNED_REVISIONS

NETWORK = randomised(timm.create_model("resnet10t", num_classes=3))
RETRAINED = randomised(timm.create_model("resnet10t", num_classes=3), seed=1)
CONFIG = {
    "architecture": "resnet10t",
    "label_names": ["a", "b", "c"],
    "pretrained_cfg": NETWORK.pretrained_cfg,
}
MISSING = (404, "EntryNotFound")


class StandInHub:
    """One repository. A file is its bytes, or the HTTP status and error code that it gets."""

    def __init__(self):
        self.revisions, self.requests = {}, []
        self.answering = threading.Event()
        self.answering.set()

    def push(self, files, revision=None):
        self.latest = revision or f"{len(self.revisions):040}"
        self.revisions[self.latest] = files

    def push_network(self, network, revision=None):
        config = json.dumps(CONFIG).encode()
        self.push(
            {"config.json": config, "model.safetensors": save(network.state_dict())}, revision
        )


@pytest.fixture
def hub(monkeypatch, tmp_path):
    stand_in = StandInHub()

    class Handler(QuietHandler):
        def do_HEAD(self):
            stand_in.requests.append(self.path)
            stand_in.answering.wait()
            revision, name = self.path.split("/")[-2:]
            revision = stand_in.latest if revision == "main" else revision
            answer = stand_in.revisions[revision].get(name, MISSING)
            if isinstance(answer, bytes):
                status, code, body = 200, "", answer
            else:
                status, code, body = *answer, b""
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.send_header("X-Repo-Commit", revision)
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
            self.send_header("Content-Length", len(body))
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with mock_site(Handler) as address:
        for name in ("hf_hub_download", "hf_hub_url"):
            local = functools.partial(getattr(huggingface_hub, name), endpoint=address)
            monkeypatch.setattr(huggingface_hub, name, local)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(time, "sleep", lambda seconds: None)  # the client waits between tries
        yield stand_in
        stand_in.answering.set()


def test_a_new_push_is_fetched_and_then_serves_offline(hub, monkeypatch):
    hub.push_network(NETWORK)
    assert_same_logits("someone/network", NETWORK)
    hub.push_network(RETRAINED)
    assert_same_logits("someone/network", RETRAINED)
    hub.requests.clear()
    assert_same_logits("someone/network", RETRAINED)
    assert hub.requests == ["/someone/network/resolve/main/config.json"]
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert_same_logits("someone/network", RETRAINED)


@pytest.mark.parametrize("failure", ["error", "silence"])
def test_the_cache_serves_when_the_hub_does_not(hub, monkeypatch, failure):
    hub.push_network(NETWORK)
    assert not any("cache" in note for note in resnetkit.info("someone/network").notes)
    hub.push({"config.json": (503, "")})
    if failure == "silence":
        hub.answering.clear()
        monkeypatch.setattr("resnetkit.weights.hub.WAIT_SECONDS", 0.1)
    assert_same_logits("someone/network", NETWORK)
    assert any("the copy in the cache" in note for note in resnetkit.info("someone/network").notes)


def test_a_catalogue_name_keeps_its_revision_and_asks_only_once(hub):
    hub.push_network(NETWORK, PINNED_REVISIONS[catalogue.WEIGHTS["resnet18"]])
    hub.push_network(RETRAINED)
    assert_same_logits("resnet18", NETWORK)
    hub.requests.clear()
    assert_same_logits(catalogue.WEIGHTS["resnet18"], NETWORK)
    assert hub.requests == []
    assert PINNED_REVISIONS.keys() <= set(resnetkit.info().weights.values())


def test_a_repository_with_only_pytorch_model_bin_loads_and_is_kept(hub, monkeypatch):
    buffer = io.BytesIO()
    torch.save(NETWORK.state_dict(), buffer)
    hub.push({"config.json": json.dumps(CONFIG).encode(), "pytorch_model.bin": buffer.getvalue()})
    assert_same_logits("someone/network", NETWORK)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert resnetkit.load("someone/network").classes == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("answer", "remedy"),
    [
        ((401, "GatedRepo"), "Accept its terms at https://huggingface.co/someone/network"),
        ((403, "GatedRepo"), "Accept its terms"),
        ((429, ""), "Try again in a few minutes"),
        ((401, "RepoNotFound"), "Check the name"),
        ((503, ""), "HTTP 503; try again later"),
        (MISSING, "has no config.json"),
    ],
)
def test_each_failure_has_its_own_remedy(hub, answer, remedy):
    hub.push({"config.json": answer})
    message = refusal("info", "someone/network")
    assert remedy in message
    assert ("Check the name" in message) == (remedy == "Check the name")


def test_offline_mode_is_named(hub, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert "(HF_HUB_OFFLINE is set). Offline, copy" in refusal("info", "someone/network")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"architecture": "resnetaa50d"}, "'resnetaa50d' is not a ResNet, ResNeXt"),
        ({"architecture": "vgg16"}, "'vgg16' is not a ResNet"),
        ({"global_pool": "max"}, "global_pool=max"),
        ({"model_args": {"output_stride": 8, "drop_rate": 0.1}}, "by 'output_stride=8'."),
    ],
)
def test_a_change_that_the_tensors_do_not_show_is_refused(change, cause):
    Path("copy").mkdir()
    Path("copy/config.json").write_text(json.dumps(CONFIG | change))
    torch.save(NETWORK.state_dict(), "copy/pytorch_model.bin")
    assert cause in refusal("info", "copy")


def test_each_name_stands_for_weights_that_timm_lists_under_a_free_licence():
    for name, repository in catalogue.WEIGHTS.items():
        if repository != catalogue.IN_PACKAGE:
            listed = timm.models.get_pretrained_cfg(repository.removeprefix("timm/"))
            whole = name.removesuffix("_gap")  # CLIP's repository also has the attention pooling
            assert (listed.hf_hub_id, repository.split(".")[0]) == (repository, f"timm/{whole}")
            assert listed.license in ("apache-2.0", "bsd-3-clause", "mit")
