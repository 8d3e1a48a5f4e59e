"""Ten-crop, dense and ensemble testing against torchvision and plain PyTorch."""

from pathlib import Path

import pytest
import torch
from helpers import as_json, class_folders, model_file, picture, refusal, save, text_of
from torchvision.transforms import functional as T

import resnetkit
from resnetkit.config.card import Preprocessing
from resnetkit.tasks.classification import predictor

FP32 = ("--precision", "fp32")


def scores(*arguments):
    (answer,) = as_json("predict", *arguments, *FP32)
    by_label = {entry["label"]: entry["score"] for entry in answer["top"]}
    return torch.tensor([by_label[label] for label in sorted(by_label)])


@pytest.mark.parametrize("size", [(150, 100), (90, 131)])
def test_ten_crop_equals_torchvisions(tmp_path, size):
    forward, image = model_file(tmp_path / "model.safetensors"), picture(0, 0, size)
    expected = forward(T.ten_crop(T.resize(image, 64), 56)).softmax(1).mean(0)
    actual = scores("model.safetensors", save(image, tmp_path / "a.png"), "--protocol", "ten-crop")
    torch.testing.assert_close(actual, expected)


def test_dense_averages_five_scales_and_their_mirrors(tmp_path):
    forward, image = model_file(tmp_path / "model.safetensors"), picture(0, 0, (150, 100))
    wholes = [T.resize(image, side // 4) for side in (224, 256, 384, 480, 640)]
    expected = torch.cat([forward([whole, T.hflip(whole)]) for whole in wholes]).softmax(1).mean(0)
    torch.testing.assert_close(
        scores("model.safetensors", save(image, tmp_path / "a.png"), "--protocol", "dense"),
        expected,
    )


def test_dense_testing_at_the_models_own_size_is_the_ordinary_pass(tmp_path, monkeypatch):
    preprocessing = Preprocessing(size=224, resize="crop", scale_to=256)
    forward = model_file(tmp_path / "model.safetensors", "resnet18", preprocessing)
    monkeypatch.setattr(predictor, "DENSE_SIDES", [224])
    crop = picture(0, 0, (224, 224))
    dense = scores("model.safetensors", save(crop, tmp_path / "a.png"), "--protocol", "dense")
    expected = forward([crop, T.hflip(crop)]).softmax(1).mean(0)
    torch.testing.assert_close(dense.log(), expected.log(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("protocol", ["center", "ten-crop", "dense"])
def test_an_ensemble_averages_its_members_by_class_name(tmp_path, protocol):
    model_file(tmp_path / "one.safetensors")
    other = Preprocessing(size=32, mean=(0.5, 0.5, 0.5), mirror=True)
    model_file(tmp_path / "two.safetensors", "cifar-resnet14", other, "cab", temperature=2)
    rest = save(picture(0, 0), tmp_path / "a.png"), "--protocol", protocol
    alone = [scores(name, *rest) for name in ("one.safetensors", "two.safetensors")]
    assert not torch.allclose(*alone, atol=0.01)
    torch.testing.assert_close(
        scores("one.safetensors", *rest, "--ensemble", "two.safetensors"), sum(alone) / 2
    )


def test_an_ensemble_for_several_labels_averages_its_thresholds_too(tmp_path):
    for name, classes, thresholds in (("one", "abc", (0, 1, 0)), ("two", "cab", (0.2, 0, 1))):
        model_file(
            tmp_path / f"{name}.safetensors",
            classes=classes,
            task="multilabel",
            thresholds=thresholds,
        )
    data = class_folders(tmp_path / "data", {"a": 2, "b": 2, "c": 2})
    scored = resnetkit.eval("one.safetensors", data, ensemble="two.safetensors")
    assert [score.threshold for score in scored.per_class] == [0, 1, 0.1]


def test_eval_counts_what_predict_answers(tmp_path, trained):
    model_file(tmp_path / "other.safetensors")
    data = class_folders(tmp_path / "data", {"c": 3, "b": 3, "a": 3}, first_seed=100)
    (data / "a/empty.png").touch()
    options = {"protocol": "ten-crop", "ensemble": ["other.safetensors"]}
    scored = resnetkit.eval(trained.run, data, report="page.html", **options)
    predictions = resnetkit.predict(trained.run, data, **options).predictions
    answers = [answer for answer in predictions if not answer.error]
    assert (scored.images, scored.protocol) == (9, "ten-crop")
    assert scored.ensemble == ["other.safetensors"]
    right = sum(Path(answer.path).parent.name == answer.label for answer in answers)
    assert 0 < scored.top1 == right / 9
    assert "by ten-crop testing, in an ensemble with other.safetensors" in text_of("page.html")


def test_what_cannot_be_tested_so_is_refused(tmp_path, photos, trained):
    model_file(tmp_path / "other.safetensors", classes="abd")
    assert "same task and classes" in refusal(
        "eval", trained.run, photos, "--ensemble", "other.safetensors"
    )
    assert "mean image" in refusal("eval", trained.run, photos, "--protocol", "dense")
    assert "Did you mean 'ten-crop'" in refusal(
        "predict", trained.run, photos, "--protocol", "tencrop"
    )
