"""Choosing between ImageNet's weights and CLIP's."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import class_folders, model_file

import resnetkit
from resnetkit.config.card import Preprocessing
from resnetkit.tasks.classification import starting_weights
from resnetkit.weights import catalogue, file


@pytest.mark.parametrize("several", [False, True])
def test_only_telling_features_have_a_clear_lead(several):
    torch.manual_seed(0)
    labels = np.arange(90) % 3
    telling = torch.eye(3)[labels] @ torch.randn(3, 20) + torch.randn(90, 20)
    noise = torch.randn(90, 20)
    labels = np.eye(3, dtype=bool)[labels] if several else labels
    assert starting_weights.lead([noise, telling], [noise], labels) > starting_weights.CLEAR_LEAD
    assert starting_weights.lead([noise], [telling], labels) < -starting_weights.CLEAR_LEAD
    assert starting_weights.lead([telling], [telling], labels) == 0


def test_the_sample_has_several_images_of_each_of_its_classes():
    labels = np.concatenate([np.arange(500), np.repeat(np.arange(100, 130), 40)])
    counts = np.bincount(labels[starting_weights.trial_sample(labels, 0)])
    assert counts[counts > 0].tolist() == [12] * 20


@pytest.fixture
def stand_ins(monkeypatch):
    """Small networks under the two names. The blind one gives every image the same features."""
    for name in ("seeing", "blind"):
        model_file(Path(f"{name}.safetensors"), "resnet10", Preprocessing(size=32))
    path = Path("blind.safetensors")
    blind = file.load(path)
    torch.nn.init.zeros_(blind.network.stem.layer.conv.weight)
    file.save(blind, path)

    def use(imagenet, clip):
        monkeypatch.setitem(catalogue.WEIGHTS, "resnet50", f"{imagenet}.safetensors")
        monkeypatch.setitem(catalogue.WEIGHTS, "resnet50_clip", f"{clip}.safetensors")

    return use


@pytest.mark.parametrize(
    ("imagenet", "clip", "reason"),
    [
        ("blind", "seeing", "after trying"),
        ("seeing", "blind", "clearly better"),
        ("seeing", "absent", "be fetched"),
    ],
)
def test_the_better_weights_are_chosen_and_stored(tmp_path, stand_ins, imagenet, clip, reason):
    stand_ins(imagenet, clip)
    photos = class_folders(tmp_path / "data", {"a": 10, "b": 10}, size=(70, 70))
    result = resnetkit.train(photos, steps=1, set={"size": 32})
    (note,) = [note for note in result.notes if note.startswith("Chose the weights")]
    assert note.startswith("Chose the weights seeing.safetensors")
    assert reason in note
    assert json.loads(Path(result.run, "recipe.json").read_text())["model"] == "seeing.safetensors"
    assert result.top1 == 1


@pytest.mark.parametrize(
    ("imagenet", "clip", "images_read"), [("blind", "seeing", 20), ("seeing", "blind", 40)]
)
def test_the_trial_stops_halfway_if_clip_is_ahead(
    tmp_path, monkeypatch, stand_ins, imagenet, clip, images_read
):
    monkeypatch.setattr(starting_weights, "TRIAL_IMAGES", 20)
    stand_ins(imagenet, clip)
    photos = class_folders(tmp_path / "data", {"a": 10, "b": 10}, size=(70, 70))
    events = []
    settings = {"size": 32, "validation": 0, "heads_only": True}
    resnetkit.train(photos, set=settings, progress=events.append)
    passes = [event for event in events if event.stage == "comparing weights"]
    assert sum(event.total for event in passes if event.done == event.total) == images_read
