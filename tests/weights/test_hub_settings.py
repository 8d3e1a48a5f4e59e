"""Settings in a transformers or timm folder: each gives that library's scores, or is refused."""

import json
from pathlib import Path

import pytest
import timm
import transformers
from helpers import refusal
from safetensors.torch import save_file
from weights_helpers import PHOTOS, assert_scores, randomised, timm_logits

import resnetkit


def edit_json(path, changes):
    """Change settings in a JSON file. A value of None removes its key."""
    settings = json.loads(path.read_text()) | changes
    path.write_text(
        json.dumps({key: value for key, value in settings.items() if value is not None})
    )


@pytest.fixture(scope="module")
def saved_by_transformers(tmp_path_factory):
    config = transformers.ResNetConfig(
        layer_type="basic", depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512], num_labels=3
    )
    network = randomised(transformers.ResNetForImageClassification(config))
    folder = tmp_path_factory.mktemp("saved")
    network.save_pretrained(folder)
    # transformers rounds half a pixel another way, but at this size both photos are cropped alike.
    transformers.ConvNextImageProcessor(
        size={"shortest_edge": 35}, image_mean=[0.3, 0.4, 0.5]
    ).save_pretrained(folder)
    return network, folder


@pytest.fixture
def transformers_network(saved_by_transformers):
    """Return the network, after copying its files to ./folder."""
    network, saved = saved_by_transformers
    Path("folder").mkdir()
    for path in saved.glob("*.json"):
        Path("folder", path.name).write_bytes(path.read_bytes())
    Path("folder/model.safetensors").hardlink_to(saved / "model.safetensors")
    return network


@pytest.mark.parametrize(
    "changes",
    [
        {"do_normalize": False},
        {"rescale_factor": 1 / 127.5},
        {"do_rescale": False, "image_mean": [120, 110, 100], "image_std": 60},
        {"image_mean": None, "image_std": None, "crop_pct": None, "resample": None},
        {"resample": 2, "do_center_crop": True, "crop_size": {"height": 35, "width": 35}},
    ],
)
def test_an_image_processor_gives_transformers_scores(transformers_network, changes):
    edit_json(Path("folder/preprocessor_config.json"), changes)
    processor = transformers.AutoImageProcessor.from_pretrained("folder", use_fast=False)
    assert_scores(
        "folder", transformers_network(**processor(PHOTOS, return_tensors="pt")).logits.softmax(1)
    )


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("config", {"problem_type": "regression"}, "problem_type=regression"),
        ("config", {"architectures": ["ResNetForAges"]}, "the class ResNetForAges"),
        ("config", {"auto_map": {"AutoModel": "mine.Model"}}, "auto_map"),
        ("config", {"transformers_weights": "best.safetensors"}, "best.safetensors"),
        ("preprocessor_config", {"do_resize": False}, "do_resize=false"),
        ("preprocessor_config", {"resample": 0}, "resample=0"),
        ("preprocessor_config", {"do_center_crop": True, "crop_size": 32}, "crop_size=32"),
        ("preprocessor_config", {"image_processor_type": "BitImageProcessor"}, "BitImageProcessor"),
    ],
)
def test_a_transformers_setting_that_cannot_be_followed_is_refused(
    transformers_network, name, changes, cause
):
    edit_json(Path(f"folder/{name}.json"), changes)
    message = refusal("info", "folder")
    assert cause in message
    assert "`resnet convert`" in message or "`resnet train --model`" in message


def test_a_folder_with_an_adapter_is_refused(transformers_network):
    Path("folder/adapter_config.json").write_text("{}")
    assert "merge_and_unload" in refusal("info", "folder")


def test_a_folders_model_records_no_absolute_path(transformers_network):
    assert resnetkit.info(Path("folder").resolve()).origin == "folder"


def save_for_timm(settings, **arguments):
    network = randomised(timm.create_model("resnet10t", num_classes=3, **arguments))
    config = {
        "architecture": "resnet10t",
        "num_classes": 3,
        "model_args": arguments,
        "pretrained_cfg": settings,
    }
    Path("folder").mkdir()
    Path("folder/config.json").write_text(json.dumps(config))
    save_file(network.state_dict(), "folder/model.safetensors")


@pytest.mark.parametrize(
    "settings",
    [
        {"input_size": [3, 40, 40], "label_names": ["x", "y", "z"]},
        {
            "input_size": [3, 40, 40],
            "crop_mode": "squash",
            "crop_pct": 0.99,
            "mean": [0.2],
            "std": [0.4],
        },
    ],
)
def test_a_timm_folder_gives_timms_scores(settings):
    save_for_timm(settings)
    assert_scores("folder", timm_logits("folder", PHOTOS).softmax(1))
    assert resnetkit.load("folder").classes == settings.get("label_names", ["0", "1", "2"])


@pytest.mark.parametrize(
    ("settings", "arguments", "cause"),
    [
        ({"crop_mode": "border"}, {}, "crop_mode=border"),
        ({"crop_mode": "squash", "crop_pct": 0.9}, {}, "crop_mode=squash and crop_pct=0.9"),
        ({"crop_pct": 1.15}, {}, "crop_pct=1.15"),
        ({"input_size": [3, 64, 32]}, {}, "64x32"),
        ({"interpolation": "nearest"}, {}, "interpolation=nearest"),
        ({"label_offset": 1}, {}, "label_offset=1"),
        ({"hf_hub_filename": "ema.safetensors"}, {}, "ema.safetensors"),
        ({}, {"in_chans": 1}, "for grey"),
    ],
)
def test_a_timm_setting_that_cannot_be_followed_is_refused(settings, arguments, cause):
    save_for_timm(settings, **arguments)
    assert cause in refusal("info", "folder")
