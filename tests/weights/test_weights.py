"""Pretrained and foreign weights against the libraries that they come from, and the model file."""

import hashlib
import itertools
import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
from helpers import FIXTURES, as_json, finished, picture, python, refusal, save
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib import cbook
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import resnetkit
from resnetkit.core.progress import Reporter
from resnetkit.data.transforms.normalize import Normalize
from resnetkit.data.transforms.preprocess import fit
from resnetkit.weights import catalogue, file, key_names


def real_photos():
    with cbook.get_sample_data("grace_hopper.jpg") as content:
        photo = Image.open(content).convert("RGB")
    return [photo, photo.crop((0, 100, 511, 433))]


def our_logits(model, images):
    loaded = resnetkit.load(model)
    pixels = torch.from_numpy(np.stack([fit(image, loaded.preprocessing) for image in images]))
    return loaded.module(Normalize(loaded.preprocessing)(pixels))


@pytest.mark.hub
@pytest.mark.parametrize("name", ["timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k"])
def test_logits_equal_timms(name):
    import timm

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
def test_imagenet_classes_are_readable_and_match_wordnet_ids(tmp_path):
    photo = save(real_photos()[0], tmp_path / "data/n03763968/photo.jpg")
    assert "military uniform" in [
        one["label"] for one in as_json("predict", "resnet50", photo)[0]["top"]
    ]
    assert as_json("eval", "resnet50", "data")["top5"] == 1


def test_offline_says_how_to_supply_weights(photos, tmp_path):
    process = python(
        "-m", "resnetkit", "train", photos, HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path / "empty")
    )
    assert "Offline, copy its model.safetensors" in finished(process, status=2)[1]
    assert not Path("runs").exists()


PACKAGED = {
    "cifar-resnet20": "41b817513a3c093ea101965c9cbc354dcd1f31386d5cd18bfb152cc8288b7956",
    "cifar-resnet56": "2473e2621bf2cd911f78a2769f9f38f0038fe3f712d2364377affca95e06dae1",
    "cifar-plain20": "fc4f690a750d80076c5c6d02b2d9ed4320f70fbe9c6e3e2337af48aa52875591",
    "cifar-plain56": "c99f03633db1588fb730d158ef05ae8f42cf5bb0800589ad87c2e8de98816562",
}


def packaged_scores(model, image):
    """Section 4.2's network, written out from the paper and run on the packaged tensors."""
    path = Path(resnetkit.__file__).parent / f"weights/{model}.safetensors"
    tensors = load_file(path)
    with safe_open(path, "pt") as opened:
        card = json.loads(opened.metadata()["resnetkit"])["card"]

    def layer(x, name, stride=1):
        norm = [
            tensors[f"{name}.norm.{part}"]
            for part in ("running_mean", "running_var", "weight", "bias")
        ]
        return F.batch_norm(
            F.conv2d(x, tensors[f"{name}.conv.weight"], stride=stride, padding=1), *norm
        )

    mean, std = (torch.tensor(card["preprocessing"][key]) for key in ("mean", "std"))
    x = (torch.from_numpy(np.array(image)) / 255 - mean - tensors["mean_image"]) / std
    x = layer(x.permute(2, 0, 1)[None], "stem.layer").relu()
    for stage, block in itertools.product((2, 3, 4), range((int(model[-2:]) - 2) // 6)):
        name, halves = f"stages.conv{stage}.{block}.layers", stage > 2 and block == 0
        shortcut = (
            F.pad(x[..., ::2, ::2], (0, 0, 0, 0, x.shape[1] // 2, x.shape[1] // 2)) if halves else x
        )
        x = (
            layer(layer(x, f"{name}.0", 1 + halves).relu(), f"{name}.1")
            + shortcut * ("resnet" in model)
        ).relu()
    logits = F.linear(x.mean((2, 3)), tensors["head.fc.weight"], tensors["head.fc.bias"])[0]
    return dict(
        zip(card["classes"], (logits / card["temperature"]).softmax(0).tolist(), strict=True)
    )


@pytest.mark.parametrize("model", PACKAGED)
def test_the_packaged_weights_work_offline(tmp_path, model):
    image = real_photos()[0].resize((32, 32))
    photo, expected = save(image, tmp_path / "photo.png"), packaged_scores(model, image)
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "empty")}
    command = ("predict", model, photo, "--top", 10, "--precision", "fp32", "--json")
    output, _ = finished(python("-m", "resnetkit", *command, **offline))
    assert {one["label"]: one["score"] for one in json.loads(output)["top"]} == pytest.approx(
        expected, abs=1e-4
    )
    described = as_json("info", "CIFAR-ResNet20-a")
    assert (
        " ".join(described["classes"])
        == "airplane automobile bird cat deer dog frog horse ship truck"
    )
    assert "no pretrained weights for cifar-resnet20-b" in refusal(
        "predict", "cifar-resnet20-b", photo
    )


def test_the_packaged_weights_are_those_that_the_docs_score():
    files = Path(resnetkit.__file__).parent.glob("weights/*.safetensors")
    assert {path.stem: hashlib.sha256(path.read_bytes()).hexdigest() for path in files} == PACKAGED


def test_the_papers_recipe_does_not_start_from_the_packaged_weights(photos):
    result = resnetkit.train(
        photos, model="cifar-resnet20", recipe="paper", steps=1, batch_size=4, seed=1
    )
    ours, packaged = (
        resnetkit.load(one).module.stages[2][1].layers[0].conv.weight
        for one in (result.run, "cifar-resnet20")
    )
    assert abs(torch.cosine_similarity(ours.flatten(), packaged.flatten(), 0)) < 0.2
    assert any("from random weights" in note for note in result.notes)


def test_info_on_a_name_points_to_its_weights():
    assert "`resnet info timm/resnet18.a1_in1k`" in as_json("info", "resnet18")["notes"][0]
    assert as_json("info", "plain18")["notes"] == []


def test_converting_a_name_points_to_the_other_direction():
    assert "give --to torchvision" in refusal(
        "convert", "cifar-resnet20", "--out", "out.safetensors"
    )


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "module._orig_mod."])
def test_torchvisions_weights_convert_and_come_back(prefix):
    reference = torchvision.models.resnet18(num_classes=3)
    reference(torch.randn(4, 3, 64, 64))
    state = reference.eval().state_dict()
    torch.save(
        {"epoch": 3, "state_dict": {prefix + key: value for key, value in state.items()}},
        "theirs.pth",
    )
    as_json(
        "convert",
        "theirs.pth",
        "--arch",
        "resnet18",
        "--classes",
        "x,y,z",
        "--out",
        "ours.safetensors",
    )
    ours, x = resnetkit.load("ours.safetensors"), torch.randn(2, 3, 64, 64)
    assert ours.classes == ["x", "y", "z"]
    torch.testing.assert_close(ours.module(x), reference(x))
    as_json("convert", "ours.safetensors", "--to", "torchvision", "--out", "back.pth")
    torch.testing.assert_close(torch.load("back.pth"), dict(state), atol=0, rtol=0)


def test_a_bottleneck_converts_only_as_v1_5():
    reference, x = torchvision.models.resnet50(num_classes=2).eval(), torch.randn(1, 3, 64, 64)
    torch.save(reference.state_dict(), "theirs.pth")
    assert "resnet50-v1.5" in refusal(
        "convert", "theirs.pth", "--arch", "resnet50", "--out", "m.safetensors"
    )
    as_json("convert", "theirs.pth", "--arch", "resnet50-v1.5", "--out", "m.safetensors")
    torch.testing.assert_close(
        resnetkit.load("m.safetensors").module(x), reference(x), atol=1e-3, rtol=1e-4
    )


def test_the_cifar_repositories_key_names(trained):
    state = {}
    for key, value in resnetkit.load(trained.run).module.state_dict().items():
        state["module." + key_names.torchvision_name(key).replace("fc.", "linear.")] = value
    torch.save(
        {"net": {key: value for key, value in state.items() if "tracked" not in key}}, "theirs.th"
    )
    resnetkit.convert("theirs.th", arch="cifar-resnet8", out="m.safetensors")
    x = torch.randn(2, 3, 32, 32)
    assert torch.equal(
        resnetkit.load("m.safetensors").module(x), resnetkit.load(trained.run).module(x)
    )
    assert "it lacks 'layer1.1" in refusal(
        "convert", "theirs.th", "--arch", "cifar-resnet20", "--out", "n.safetensors"
    )


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_unrelated_and_pickled_files_are_refused():
    torch.save({"encoder.weight": torch.zeros(2)}, "other.pth")
    assert "'encoder.weight'" in refusal(
        "convert", "other.pth", "--arch", "resnet18", "--out", "m.safetensors"
    )
    torch.save({"model": Payload()}, "object.pth")
    assert "never loaded" in refusal(
        "convert", "object.pth", "--arch", "resnet18", "--out", "m.safetensors"
    )
    assert sorted([path.name for path in Path().iterdir()]) == ["object.pth", "other.pth"]


def test_the_model_file_alone_predicts_offline(trained, tmp_path):
    shutil.copy(Path(trained.run, "model.safetensors"), "moved.safetensors")
    photo = save(picture(1, 999), tmp_path / "new.jpg")
    output, _ = finished(
        python(
            "-m", "resnetkit", "predict", "moved.safetensors", photo, "--json", HF_HUB_OFFLINE="1"
        )
    )
    assert json.loads(output)["label"] == "b"


def test_a_model_file_cut_anywhere_is_refused(trained):
    content = Path(trained.run, "model.safetensors").read_bytes()

    @given(st.integers(0, len(content) - 1))
    def cut(length):
        Path("cut.safetensors").write_bytes(content[:length])
        with pytest.raises(resnetkit.ResnetkitError, match="not a whole"):
            catalogue.load("cut.safetensors", Reporter())

    cut()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format": 5', '"format": 99', "Upgrade"),
        ('"trained_on": "', '"trained_on": "?', "damaged card"),
        ('"size": 32', '"size": 0', "damaged card"),
        ('"a", ', "", "shape differs"),
        ("cifar-resnet8", "cifar-resnet14", "it lacks"),
    ],
)
def test_a_card_that_does_not_fit_is_refused(trained, old, new, message):
    path = Path(trained.run, "model.safetensors")
    with safe_open(path, "pt") as opened:
        header = opened.metadata()[file.HEADER_KEY]
    save_file(load_file(path), "m.safetensors", {file.HEADER_KEY: header.replace(old, new)})
    assert message in refusal("info", "m.safetensors")


@pytest.mark.parametrize("fixture", ["run-1/model.safetensors", "detector-1.safetensors"])
def test_a_damaged_card_is_refused_or_gives_a_model_that_works(fixture):
    tensors, metadata = file.read_tensors(FIXTURES / fixture)
    text = metadata[file.HEADER_KEY]
    values = list(re.finditer(r'(?<=: )("[^"]*"|\[[^]]*\]|[\w.]+)', text))

    @given(
        st.sampled_from(values),
        st.sampled_from(
            [
                "0",
                "-1",
                "3",
                "1e999",
                "NaN",
                "null",
                "true",
                '""',
                '"crop"',
                "[]",
                "[0]",
                "{",
                '["a", "a"]',
            ]
        ),
    )
    def damage(value, junk):
        Path("model.safetensors").write_bytes(
            file.to_bytes(
                tensors, {file.HEADER_KEY: text[: value.start()] + junk + text[value.end() :]}
            )
        )
        try:
            model = resnetkit.load("model.safetensors", precision="fp32")
        except resnetkit.ResnetkitError:
            return
        (answer,) = model.predict(picture(0, 0), min_score=0)
        assert all(0 <= one.score <= 1 for one in answer.objects or answer.top)

    settings(max_examples=150)(damage)()
