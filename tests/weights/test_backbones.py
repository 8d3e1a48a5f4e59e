"""Weights without a usable last layer: `train` and `index` take them, and others refuse them."""

from pathlib import Path

import pytest
import torch
from helpers import FIXTURES, as_json, picture, refusal, save
from torch import nn
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.resnet import BasicBlock, ResNet
from weights_helpers import IMAGES, convert, linear, randomised, under

import resnetkit
from resnetkit import ResnetkitError
from resnetkit.core.progress import Reporter
from resnetkit.weights import loading

NETWORK = randomised(ResNet(BasicBlock, [1, 1, 1, 1], num_classes=3))
BODY = nn.Sequential(*list(NETWORK.children())[:-2])
BACKBONE = {
    key: tensor for key, tensor in NETWORK.state_dict().items() if not key.startswith("fc.")
}
OTHER = {key: tensor + 1 for key, tensor in BACKBONE.items()}
TWO_LAYERS = linear("fc.0", 512, 512) | linear("fc.2", 128, 512)
FASTAI_HEAD = nn.Sequential(
    nn.BatchNorm1d(1024), nn.Linear(1024, 512), nn.BatchNorm1d(512), nn.Linear(512, 3)
)
DINO_HEAD = linear("head.mlp.0", 64, 512) | {"head.last_layer.weight_v": torch.ones(9, 64)}


def moco(head):
    encoders = under("encoder_q", BACKBONE | head) | under("encoder_k", OTHER | head)
    queue = {"queue": torch.ones(128, 16), "queue_ptr": torch.zeros(1)}
    return {"state_dict": under("module", encoders | queue)}


def detector():
    pyramid = BackboneWithFPN(NETWORK, {"layer4": "0"}, [512], 8)
    scores = linear("roi_heads.box_predictor.cls_score", 3, 512)
    return under("backbone", pyramid.state_dict()) | scores


CASES = {
    "headless": (BACKBONE, "has no last layer"),
    "MoCo v1": (moco(linear("fc", 128, 512)), "self-supervised"),
    "MoCo v2": (moco(TWO_LAYERS), "self-supervised"),
    "DINO": (
        {
            "student": under("module", under("backbone", OTHER) | DINO_HEAD),
            "teacher": under("backbone", BACKBONE) | DINO_HEAD,
        },
        "'teacher.head.last_layer'",
    ),
    "SimCLR": (under("backbone", BACKBONE | TWO_LAYERS), "not one linear layer"),
    "a projection alone": (
        under("encoder", BACKBONE) | linear("projector", 64, 512),
        "only 'projector'",
    ),
    "fastai": (
        {"model": nn.Sequential(BODY, FASTAI_HEAD).state_dict(), "opt": {}},
        "not one linear layer",
    ),
    "a layer after fc": (
        under("net", BACKBONE | linear("fc", 1000, 512)) | linear("out", 3, 1000),
        "'net.fc', 'out'",
    ),
    "BatchNorm before fc": (
        BACKBONE | under("fc.0", nn.BatchNorm1d(512).state_dict()) | linear("fc.2", 3, 512),
        "'fc.0'",
    ),
    "GeM pooling": (NETWORK.state_dict() | {"pool.p": torch.ones(1)}, "'fc', 'pool'"),
    "a detector": (detector(), "is a detector"),
}


@pytest.mark.parametrize("case", CASES)
def test_the_backbone_is_taken_and_the_reason_given(case):
    content, reason = CASES[case]
    model, notes = convert(content)
    assert reason in notes
    loaded = loading.load(model, Reporter(), backbone=True)
    assert loaded.card.classes == ()
    torch.testing.assert_close(loaded.network.features(IMAGES), BODY(IMAGES), atol=1e-5, rtol=0)


def test_class_names_for_a_head_that_cannot_convert_are_refused():
    with pytest.raises(ResnetkitError, match=r"not one linear layer.*leave out --classes"):
        convert(CASES["fastai"][0], classes="a,b,c")


def test_commands_that_need_classes_refuse_a_backbone(photos):
    model = FIXTURES / "backbone-2.safetensors"
    for command in [
        ("predict", model, save(picture(0, 0), Path("photo.png"))),
        ("eval", model, photos),
        ("export", model, "--out", "m.onnx"),
        ("serve", model, "--port", 0),
        ("train", photos, "--model", model, "--teacher", model),
    ]:
        assert "is a backbone, with no last layer" in refusal(*command)
    described = as_json("info", model)
    assert (described["architecture"], described["classes"]) == ("cifar-resnet8", [])


def test_train_starts_from_a_checkpoint_as_from_its_conversion(photos):
    torch.save(moco(TWO_LAYERS), "moco.pth.tar")
    resnetkit.convert("moco.pth.tar", out="backbone.safetensors")
    settings = {"steps": 1, "batch_size": 4, "set": {"size": 32, "test_size": 32, "head_size": 32}}
    direct = resnetkit.train(photos, model="moco.pth.tar", **settings)
    converted = resnetkit.train(photos, model="backbone.safetensors", **settings)
    assert direct.top1 > 0.9
    expected = resnetkit.load(converted.run).module.state_dict()
    torch.testing.assert_close(
        resnetkit.load(direct.run).module.state_dict(), expected, atol=0, rtol=0
    )


def test_index_takes_a_checkpoint_and_predict_points_to_convert():
    torch.save(NETWORK.state_dict(), "classifier.pth")
    files = [save(picture(colour, 0), Path(f"photos/{colour}.png")) for colour in range(3)]
    as_json("index", "classifier.pth", "photos", "--out", "index")
    assert Path(as_json("search", "index", files[1])["matches"][0]["path"]).name == "1.png"
    assert "`resnet convert`" in refusal("predict", "classifier.pth", files[0])
