"""Ten-crop, dense and ensemble testing against torchvision and plain PyTorch."""

import pytest
import torch
from helpers import as_json, class_folders, model_file, on_cpu, picture, refusal, save
from torchvision.transforms import functional as T

import resnetkit
from resnetkit.config.card import Preprocessing
from resnetkit.tasks.classification import views
from resnetkit.tasks.classification.one_label import OneLabel
from resnetkit.tasks.classification.predictor import Classifier, Prepared
from resnetkit.tasks.predictor import TorchModel
from resnetkit.weights import file

FP32 = ("--precision", "fp32")


def scores(*arguments):
    (answer,) = as_json("predict", *arguments, *FP32)
    return torch.tensor(
        [one["score"] for one in sorted(answer["top"], key=lambda one: one["label"])]
    )


@pytest.mark.parametrize("size", [(150, 100), (90, 131)])
def test_ten_crop_equals_torchvisions(tmp_path, size):
    forward, image = model_file(tmp_path / "model.safetensors"), picture(0, 0, size)
    expected = forward(T.ten_crop(T.resize(image, 64), 56)).softmax(1).mean(0)
    found = scores("model.safetensors", save(image, tmp_path / "a.png"), "--protocol", "ten-crop")
    torch.testing.assert_close(found, expected)


def test_dense_averages_five_scales_and_their_mirrors(tmp_path):
    forward, image = model_file(tmp_path / "model.safetensors"), picture(0, 0, (150, 100))
    wholes = [T.resize(image, side // 4) for side in (224, 256, 384, 480, 640)]
    expected = torch.cat([forward([whole, T.hflip(whole)]) for whole in wholes]).softmax(1).mean(0)
    torch.testing.assert_close(
        scores("model.safetensors", save(image, tmp_path / "a.png"), "--protocol", "dense"),
        expected,
    )


def test_dense_testing_of_one_224_crop_is_the_ordinary_pass(tmp_path, monkeypatch):
    forward = model_file(
        tmp_path / "model", "resnet18", Preprocessing(size=224, resize="crop", scale_to=256)
    )
    monkeypatch.setattr(views, "DENSE_SIDES", [224])
    dense = Classifier(OneLabel(), [TorchModel(file.load(tmp_path / "model"), on_cpu())], "dense")
    unmirrored, _ = views.of(
        crop := picture(0, 0, (224, 224)), dense.runners[0].card.preprocessing, "dense"
    )
    logits = torch.from_numpy(dense.logits([Prepared(unmirrored[0], [[unmirrored]])]))
    torch.testing.assert_close(logits, forward([crop]).log_softmax(1), atol=1e-4, rtol=1e-4)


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
    assert [one.threshold for one in scored.per_class] == [0, 1, 0.1]


def test_eval_counts_what_predict_answers(tmp_path, trained):
    model_file(tmp_path / "other.safetensors")
    data = class_folders(tmp_path / "data", {"c": 3, "b": 3, "a": 3}, first_seed=100)
    (data / "a/empty.png").touch()
    options = {"protocol": "ten-crop", "ensemble": ["other.safetensors"]}
    scored = resnetkit.eval(trained.run, data, report="page.html", **options)
    answers = [
        one for one in resnetkit.predict(trained.run, data, **options).predictions if not one.error
    ]
    assert (scored.images, scored.protocol, scored.ensemble) == (
        9,
        "ten-crop",
        ["other.safetensors"],
    )
    assert 0 < scored.top1 == sum(f"/{one.label}/" in one.path for one in answers) / 9
    assert (
        "by ten-crop testing, in an ensemble with other.safetensors"
        in (tmp_path / "page.html").read_text()
    )


def test_what_cannot_be_tested_so_is_refused(tmp_path, photos, trained):
    model_file(tmp_path / "other.safetensors", classes="abd")
    assert "same task and classes" in refusal(
        "eval", trained.run, photos, "--ensemble", "other.safetensors"
    )
    assert "mean image" in refusal("eval", trained.run, photos, "--protocol", "dense")
    assert "Did you mean 'ten-crop'" in refusal(
        "predict", trained.run, photos, "--protocol", "tencrop"
    )
