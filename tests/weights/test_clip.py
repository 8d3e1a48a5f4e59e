"""CLIP's ResNet against timm's: converted, on each back end, exported, and written back."""

import json
from pathlib import Path

import pytest
import timm
import torch
from helpers import as_json, class_folders, refusal
from safetensors.torch import load_file
from weights_helpers import SQUASHED, assert_same_logits, assert_same_scores, convert, randomised

import resnetkit
from resnetkit.core.progress import Reporter
from resnetkit.models.attention_pool import AttentionPool
from resnetkit.workflows.models import load_classifier_for_features

# timm's pooling needs even sides.
IMAGES = torch.randn(2, 3, 64, 32, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("name", ["resnet50_clip", "resnet50_clip_gap"])
def test_a_checkpoint_is_not_taken_for_resnet_d_and_goes_back_to_timm(name):
    reference = randomised(timm.create_model(name, num_classes=5))
    model, _ = convert(reference.state_dict(), size=32, **SQUASHED)
    assert resnetkit.info(model).architecture == name
    assert_same_logits(model, reference, IMAGES)
    for backend in ("auto", "torch"):
        assert_same_scores(model, reference, 32, backend=backend)
    resnetkit.export(model, out="model.onnx")
    assert_same_scores("model.onnx", reference, 32)

    resnetkit.convert(model, to="timm", out="folder")
    written = timm.create_model("local-dir:folder", pretrained=True).eval()
    assert torch.equal(written(IMAGES), reference(IMAGES))
    assert load_file("folder/model.safetensors").keys() == reference.state_dict().keys()
    assert json.loads(Path("folder/config.json").read_text())["architecture"] == name
    assert_same_logits("folder", reference, IMAGES)
    assert "give --to timm" in refusal(
        "convert", model, "--to", "torchvision", "--out", "state.pth"
    )


def test_under_our_own_key_names_it_cannot_be_told_from_resnet_d():
    torch.save(resnetkit.network("resnet50_clip_gap", 3).state_dict(), "ours.pth")
    assert "'resnet50_clip_gap', 'resnet50d'" in refusal(
        "convert", "ours.pth", "--out", "model.safetensors"
    )


@pytest.mark.parametrize("sides", [(7, 7), (2, 1), (3, 5), (10, 9)])
def test_attention_pooling_has_timms_features_and_gradients(sides):
    torch.manual_seed(0)
    ours = AttentionPool(128)
    reference = timm.layers.AttentionPool2d(128, 7, num_heads=2, qkv_separate=True)
    for layer in (ours.q, ours.k, ours.v):
        torch.nn.init.normal_(layer.bias)
    reference.load_state_dict(ours.state_dict(), strict=False)
    maps = torch.randn(3, 128, *sides)
    features = ours(maps)
    expected = reference(maps, pre_logits=True)
    torch.testing.assert_close(features, expected, atol=1e-5, rtol=1e-4)
    (features.square().sum() + expected.square().sum()).backward()
    for name in ("pos_embed", "q.weight", "k.weight", "v.weight"):
        gradient = ours.get_parameter(name).grad
        torch.testing.assert_close(
            gradient, reference.get_parameter(name).grad, atol=1e-4, rtol=1e-3
        )


@torch.no_grad()
def test_the_cells_of_an_activation_map_average_to_the_logit():
    torch.manual_seed(0)
    pool, maps, weight = AttentionPool(128), torch.randn(128, 3, 5), torch.randn(128)
    pool.pos_embed.zero_()
    torch.testing.assert_close(
        pool.evidence(maps, weight).mean(), weight @ (pool(maps[None])[0] - pool.v.bias)
    )


def test_the_last_layer_reads_only_what_the_embeddings_hold():
    torch.manual_seed(0)
    tensors = timm.create_model("resnet50_clip").state_dict()
    tensors["head.proj.weight"][:, 1000:] = 0
    torch.save(tensors, "clip.pth")
    photos = class_folders(Path("photos"), {"a": 6, "b": 6})
    result = resnetkit.train(
        photos, model="clip.pth", steps=1, lr=1e-12, batch_size=2, set={"size": 32}
    )
    weight = resnetkit.load(result.run).module.head.fc.weight.abs()
    assert weight[:, 1000:].max() < 1e-6 < weight[:, :1000].max()


@pytest.mark.hub
def test_the_published_weights_give_timms_features_and_embeddings():
    reference = timm.create_model("hf-hub:timm/resnet50_clip.openai", pretrained=True)
    reference.eval().requires_grad_(False)
    assert as_json("info", "timm/resnet50_clip.openai")["architecture"] == "resnet50_clip"
    ours = load_classifier_for_features("resnet50_clip", Reporter())
    embeddings = ours.network.pooled(IMAGES)[0] @ ours.projection.T + reference.head.proj.bias
    torch.testing.assert_close(embeddings, reference(IMAGES), atol=1e-4, rtol=1e-4)
    assert ours.card.preprocessing.mean == pytest.approx(reference.pretrained_cfg["mean"])
    averaged = load_classifier_for_features("resnet50_clip_gap", Reporter())
    expected = reference.forward_features(IMAGES).mean((2, 3))
    torch.testing.assert_close(averaged.network.pooled(IMAGES)[0], expected, atol=1e-4, rtol=1e-4)
    assert averaged.projection is None
