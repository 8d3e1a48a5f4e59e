"""CLIP's ResNet against timm's: converted, on each back end, exported, and written back."""

import json
from pathlib import Path

import pytest
import timm
import torch
from helpers import as_json, refusal
from safetensors.torch import load_file
from weights_helpers import assert_same_logits, assert_same_scores, convert, randomised

import resnetkit
from resnetkit.core.progress import Reporter
from resnetkit.tasks.models import load_classifier_for_features

IMAGES = torch.randn(2, 3, 64, 32, generator=torch.Generator().manual_seed(0))  # timm's pooling needs even sides


def test_a_checkpoint_is_not_taken_for_resnet_d_and_goes_back_to_timm():
    reference = randomised(timm.create_model("resnet50_clip_gap", num_classes=5))
    model, _ = convert(reference.state_dict(), size=32, resize="squash", mean=0.5, std=0.25)
    assert resnetkit.info(model).architecture == "resnet50_clip_gap"
    assert_same_logits(model, reference, IMAGES)
    for backend in ("auto", "torch"):
        assert_same_scores(model, reference, 32, backend=backend)
    resnetkit.export(model, out="model.onnx")
    assert_same_scores("model.onnx", reference, 32)

    resnetkit.convert(model, to="timm", out="folder")
    assert torch.equal(timm.create_model("local-dir:folder", pretrained=True).eval()(IMAGES), reference(IMAGES))
    assert load_file("folder/model.safetensors").keys() == reference.state_dict().keys()
    assert json.loads(Path("folder/config.json").read_text())["architecture"] == "resnet50_clip_gap"
    assert_same_logits("folder", reference, IMAGES)
    assert "give --to timm" in refusal("convert", model, "--to", "torchvision", "--out", "state.pth")


def test_under_our_own_key_names_it_cannot_be_told_from_resnet_d():
    torch.save(resnetkit.network("resnet50_clip_gap", 3).state_dict(), "ours.pth")
    assert "'resnet50_clip_gap', 'resnet50d'" in refusal("convert", "ours.pth", "--out", "model.safetensors")


@pytest.mark.hub
def test_the_published_weights_give_timms_features():
    reference = timm.create_model("hf-hub:timm/resnet50_clip.openai", pretrained=True).eval().requires_grad_(False)
    assert as_json("info", "timm/resnet50_clip.openai")["architecture"] == "resnet50_clip_gap"
    ours = load_classifier_for_features("resnet50_clip_gap", Reporter())
    torch.testing.assert_close(ours.network.features(IMAGES), reference.forward_features(IMAGES), atol=1e-4, rtol=1e-4)
    assert ours.card.preprocessing.mean == pytest.approx(reference.pretrained_cfg["mean"])
