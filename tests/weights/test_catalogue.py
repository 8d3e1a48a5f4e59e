"""The weights that names and hub ids stand for, against their libraries and against the paper."""

import hashlib
import itertools
import json
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from helpers import as_json, finished, python, refusal, save
from matplotlib import cbook
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file

import resnetkit
from resnetkit.data.transforms.normalize import Normalize
from resnetkit.data.transforms.preprocess import fit

PACKAGE_FOLDER = Path(resnetkit.__file__).parent / "weights"
PACKAGED_HASHES = {
    "cifar-resnet20": "41b817513a3c093ea101965c9cbc354dcd1f31386d5cd18bfb152cc8288b7956",
    "cifar-resnet56": "2473e2621bf2cd911f78a2769f9f38f0038fe3f712d2364377affca95e06dae1",
    "cifar-plain20": "fc4f690a750d80076c5c6d02b2d9ed4320f70fbe9c6e3e2337af48aa52875591",
    "cifar-plain56": "c99f03633db1588fb730d158ef05ae8f42cf5bb0800589ad87c2e8de98816562",
}


def real_photos():
    with cbook.get_sample_data("grace_hopper.jpg") as content:
        photo = Image.open(content).convert("RGB")
    return [photo, photo.crop((0, 100, 511, 433))]


def our_logits(model, images):
    loaded = resnetkit.load(model)
    pixels = torch.from_numpy(np.stack([fit(image, loaded.preprocessing) for image in images]))
    return loaded.module(Normalize(loaded.preprocessing)(pixels))


def run_offline(*command, status=0):
    """Run the command with no hub and an empty cache. Return what it printed, and its errors."""
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(Path("empty").absolute())}
    return finished(python("-m", "resnetkit", *command, **offline), status)


@pytest.mark.hub
@pytest.mark.parametrize("name", ["timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k"])
def test_logits_equal_timms(name):
    reference = timm.create_model(f"hf-hub:{name}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(reference))
    expected = reference(torch.stack([transform(image) for image in real_photos()]))
    torch.testing.assert_close(our_logits(name, real_photos()), expected, atol=1e-4, rtol=0)


@pytest.mark.hub
def test_logits_equal_transformers():
    import transformers

    name = "microsoft/resnet-50"
    processor = transformers.AutoImageProcessor.from_pretrained(name, use_fast=False)
    reference = transformers.ResNetForImageClassification.from_pretrained(name).eval()
    expected = reference(**processor(real_photos(), return_tensors="pt")).logits
    torch.testing.assert_close(our_logits(name, real_photos()), expected, atol=1e-4, rtol=0)


@pytest.mark.hub
def test_imagenet_classes_are_readable_and_match_wordnet_ids():
    photo = save(real_photos()[0], Path("data/n03763968/photo.jpg"))
    (answer,) = as_json("predict", "resnet50", photo)
    assert "military uniform" in [score["label"] for score in answer["top"]]
    assert as_json("eval", "resnet50", "data")["top5"] == 1


def test_offline_says_how_to_supply_weights(photos):
    _, errors = run_offline("train", photos, status=2)
    assert "Offline, copy its model.safetensors" in errors
    assert not Path("runs").exists()


def scores_by_the_paper(model, image):
    """Run section 4.2's network, written out from the paper, on the packaged tensors."""
    path = PACKAGE_FOLDER / f"{model}.safetensors"
    tensors = load_file(path)
    with safe_open(path, "pt") as opened:
        card = json.loads(opened.metadata()["resnetkit"])["card"]

    def layer(x, name, stride=1):
        x = F.conv2d(x, tensors[f"{name}.conv.weight"], stride=stride, padding=1)
        parts = ("running_mean", "running_var", "weight", "bias")
        return F.batch_norm(x, *(tensors[f"{name}.norm.{part}"] for part in parts))

    def shortcut_a(x):
        padding = x.shape[1] // 2
        return F.pad(x[..., ::2, ::2], (0, 0, 0, 0, padding, padding))

    mean = torch.tensor(card["preprocessing"]["mean"])
    std = torch.tensor(card["preprocessing"]["std"])
    x = (torch.from_numpy(np.array(image)) / 255 - mean - tensors["mean_image"]) / std
    x = layer(x.permute(2, 0, 1)[None], "stem.layer").relu()
    depth = int(model[-2:])
    for stage, block in itertools.product((2, 3, 4), range((depth - 2) // 6)):
        name = f"stages.conv{stage}.{block}.layers"
        halves = stage > 2 and block == 0
        branch = layer(layer(x, f"{name}.0", stride=2 if halves else 1).relu(), f"{name}.1")
        if "resnet" in model:
            branch += shortcut_a(x) if halves else x
        x = branch.relu()
    logits = F.linear(x.mean((2, 3)), tensors["head.fc.weight"], tensors["head.fc.bias"])[0]
    scores = (logits / card["temperature"]).softmax(0)
    return dict(zip(card["classes"], scores.tolist(), strict=True))


@pytest.mark.parametrize("model", PACKAGED_HASHES)
def test_the_packaged_weights_work_offline(model):
    image = real_photos()[0].resize((32, 32))
    photo = save(image, Path("photo.png"))
    output, _ = run_offline("predict", model, photo, "--top", 10, "--precision", "fp32", "--json")
    scores = {score["label"]: score["score"] for score in json.loads(output)["top"]}
    assert scores == pytest.approx(scores_by_the_paper(model, image), abs=1e-4)


def test_only_the_packaged_networks_own_shortcut_may_be_spelt_out():
    classes = as_json("info", "CIFAR-ResNet20-a")["classes"]
    assert " ".join(classes) == "airplane automobile bird cat deer dog frog horse ship truck"
    message = refusal("predict", "cifar-resnet20-b", save(real_photos()[0], Path("photo.png")))
    assert "no pretrained weights for cifar-resnet20-b" in message


def test_the_packaged_weights_are_those_that_the_docs_score():
    files = PACKAGE_FOLDER.glob("*.safetensors")
    hashes = {path.stem: hashlib.sha256(path.read_bytes()).hexdigest() for path in files}
    assert hashes == PACKAGED_HASHES


def test_the_papers_recipe_does_not_start_from_the_packaged_weights(photos):
    def late_weight(model):
        return resnetkit.load(model).module.stages[2][1].layers[0].conv.weight.flatten()

    options = {"recipe": "paper", "steps": 1, "batch_size": 4, "seed": 1}
    result = resnetkit.train(photos, model="cifar-resnet20", **options)
    similarity = torch.cosine_similarity(late_weight(result.run), late_weight("cifar-resnet20"), 0)
    assert abs(similarity) < 0.2
    assert any("from random weights" in note for note in result.notes)


def test_info_on_a_name_points_to_its_weights():
    assert "`resnet info timm/resnet18.a1_in1k`" in as_json("info", "resnet18")["notes"][0]
    assert as_json("info", "plain18")["notes"] == []
