"""The later ResNets against timm and torchvision: converted, run, exported and written back."""

import json
from pathlib import Path

import pytest
import timm
import torch
from box_helpers import FEW, coco, scenes
from helpers import as_json, model_file, refusal
from safetensors.torch import load_file
from torchvision.models.resnet import Bottleneck, ResNet
from weights_helpers import (
    IMAGES,
    PHOTOS,
    SQUASHED,
    assert_same_logits,
    assert_same_scores,
    assert_scores,
    convert,
    randomised,
    timm_logits,
)

import resnetkit
from resnetkit.config.card import Preprocessing

# With these, resnet14t has every new part: a deep stem, pooled shortcuts, grouped convolutions and
# squeeze-and-excitation.
COMBINED = {"cardinality": 4, "base_width": 8, "block_args": {"attn_layer": "se"}}


def timm_network(name, **arguments):
    return randomised(timm.create_model(name, num_classes=5, **arguments))


@pytest.mark.parametrize(
    ("name", "arguments", "ours"),
    [
        ("resnet18d", {}, "resnet18d"),
        ("resnet10t", {}, "resnet10t"),
        ("seresnet18", {"layers": (1, 1, 1, 1)}, "seresnet10"),
        ("seresnext26d_32x4d", {}, "seresnext26d_32x4d"),
        ("resnet50c", {"layers": (1, 1, 1, 1)}, "resnet14c"),
        ("resnet50s", {"layers": (1, 1, 1, 1)}, "resnet14s"),
        ("resnet14t", {"cardinality": 64, "base_width": 4}, "resnext14t_64x4d"),
    ],
)
def test_timms_networks_are_recognised_and_give_its_logits(name, arguments, ours):
    reference = timm_network(name, **arguments)
    model, _ = convert(reference.state_dict(), size=33, **SQUASHED)
    assert resnetkit.info(model).architecture == ours
    assert_same_logits(model, reference)
    for backend in ("auto", "torch"):
        assert_same_scores(model, reference, 33, backend=backend)


@pytest.mark.parametrize(
    ("name", "groups", "width"), [("resnext14_32x4d", 32, 4), ("wide_resnet14_2", 1, 128)]
)
def test_torchvisions_networks_are_recognised_and_come_back(name, groups, width):
    reference = randomised(
        ResNet(Bottleneck, [1, 1, 1, 1], num_classes=5, groups=groups, width_per_group=width)
    )
    model, notes = convert(reference.state_dict(), size=32, **SQUASHED)
    assert f"those of {name}." in notes
    assert_same_logits(model, reference)
    assert_same_scores(model, reference, 32)
    resnetkit.convert(model, to="torchvision", out="back.pth")
    torch.testing.assert_close(torch.load("back.pth"), dict(reference.state_dict()), atol=0, rtol=0)


def test_the_export_gives_timms_logits():
    reference = timm_network("resnet14t", **COMBINED)
    model, _ = convert(reference.state_dict(), size=33, **SQUASHED)
    resnetkit.export(model, out="model.onnx")
    assert_same_scores("model.onnx", reference, 33)


def test_a_variant_fine_tunes_and_exports_as_int8(photos):
    model, _ = convert(timm_network("resnet14t", **COMBINED).state_dict(), size=32, resize="squash")
    result = resnetkit.train(photos, model=model, steps=2, batch_size=8, precision="fp32")
    assert (result.architecture, result.top1 > 0.9) == ("seresnext14t_4x8d", True)
    exported = resnetkit.export(result.run, out="model.onnx", int8=True, data=photos)
    assert exported.accuracy > 0.9
    assert exported.bytes < Path(result.run, "model.safetensors").stat().st_size / 2


@pytest.mark.parametrize(
    ("name", "preprocessing"),
    [
        ("resnet18", Preprocessing(size=56, resize="crop", scale_to=99, mean=(0.1, 0.2, 0.3))),
        (
            "resnet14t",
            Preprocessing(size=40, resize="squash", interpolation="bicubic", std=(0.3, 0.2, 0.1)),
        ),
        # timm has no name for this one.
        ("seresnext14d_4x8d", Preprocessing(size=48, resize="crop", scale_to=59)),
    ],
)
def test_timm_loads_the_folder_with_the_same_logits_classes_and_preprocessing(name, preprocessing):
    model_file(Path("ours.safetensors"), name, preprocessing, classes=("chat", "été", "a,b"))
    as_json("convert", "ours.safetensors", "--to", "timm", "--out", "folder")
    theirs = timm.create_model("local-dir:folder", pretrained=True).eval().requires_grad_(False)
    assert theirs.pretrained_cfg["label_names"] == ["chat", "été", "a,b"]
    assert_same_logits("ours.safetensors", theirs)
    expected = timm_logits("folder", PHOTOS).softmax(1)
    for model in ("ours.safetensors", "folder"):
        assert resnetkit.info(model).preprocessing == preprocessing
        assert_scores(model, expected)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("cifar-resnet8", "small images"),
        ("resnet18-a", "shortcut A"),
        ("plain18", "plain"),
        ("resnet50", "1x1"),
    ],
)
def test_what_timm_cannot_express_is_refused(name, cause):
    model_file(Path("ours.safetensors"), name)
    assert cause in refusal("convert", "ours.safetensors", "--to", "timm", "--out", "folder")
    assert not Path("folder").exists()


def test_a_backbone_goes_to_timm_without_classes():
    reference = randomised(timm.create_model("resnet10t", num_classes=0))
    resnetkit.convert(convert(reference.state_dict())[0], to="timm", out="folder")
    assert json.loads(Path("folder/config.json").read_text())["num_classes"] == 0
    assert torch.equal(
        timm.create_model("local-dir:folder", pretrained=True).eval()(IMAGES), reference(IMAGES)
    )


def test_a_variant_is_a_detectors_backbone():
    torch.save(timm_network("resnet14t", **COMBINED).state_dict(), "theirs.pth")
    data = coco(Path("boxes"), scenes(4, 2))
    options = ["--steps", 2, "--precision", "fp32", "--set", "channels=16", "--set", "size=48"]
    result = as_json("train", data, "--model", "theirs.pth", *options, *FEW)
    assert result["architecture"] == "seresnext14t_4x8d"
    trained = load_file(Path(result["run"], "model.safetensors"))
    gate = trained["body.stages.conv5.0.se.expand.weight"]
    start = torch.load("theirs.pth")["layer4.0.se.fc2.weight"]
    # It started from the checkpoint, and was trained.
    assert 0 < (gate - start).abs().max() < 0.1 * start.abs().max()
