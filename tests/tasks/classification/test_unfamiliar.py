"""Marking images that are unlike the training images."""

import csv
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import FIXTURES, as_json, class_folders, picture, refusal, resnet, save
from safetensors.torch import save_file
from scipy.spatial.distance import mahalanobis
from sklearn.decomposition import PCA
from sklearn.preprocessing import normalize

import resnetkit
from resnetkit.tasks.classification import unfamiliar
from resnetkit.tasks.evaluation import SUMMARISING
from resnetkit.weights import file

USUAL = [picture(seed % 3, 900 + seed) for seed in range(60)]
# Of colours that no class has.
STRANGE = [picture(3, seed) for seed in range(10)] + [picture(4, seed) for seed in range(10)]


def marked(model, images):
    return np.mean([answer.unfamiliar for answer in resnetkit.load(model).predict(images)])


@pytest.mark.parametrize("images", [30, 200])  # fewer than the features, and more
def test_the_distance_is_mahalanobis_under_probabilistic_pca(monkeypatch, images):
    monkeypatch.setattr(unfamiliar, "MAX_COMPONENTS", 6)
    generator, width = np.random.default_rng(0), 40
    features = generator.normal(size=(images + 5, width)) * np.geomspace(3, 0.1, width) + 1
    features = features.astype(np.float32)
    known, new = normalize(features[5:].astype(float)), normalize(features[:5])
    pca, total = PCA(6, svd_solver="full").fit(known), known.var(0, ddof=1).sum()
    shared = (total - pca.explained_variance_.sum()) / (width - 6) + 0.5 * total / width
    covariance = pca.components_.T @ np.diag(pca.explained_variance_) @ pca.components_
    covariance += shared * np.eye(width)
    expected = [mahalanobis(row, pca.mean_, np.linalg.inv(covariance)) * shared**0.5 for row in new]
    summary = unfamiliar.fit_summary(torch.from_numpy(features[5:]))
    assert summary(torch.from_numpy(features[:5])).tolist() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("value", [0, 1])
def test_features_that_never_vary_give_finite_distances(value):
    summary = unfamiliar.fit_summary(torch.full((20, 64), float(value)))
    same, other = summary(
        torch.stack([torch.full((64,), float(value)), torch.arange(64.0)])
    ).tolist()
    assert same < 1e-3 < other < 2


@pytest.mark.parametrize("images", [33, 100, 1000])
def test_the_threshold_marks_the_stated_share_of_new_images(images):
    # They are uniform, so a threshold is its own quantile.
    draws = np.random.default_rng(0).random((400, images))
    assert 1 - np.mean([unfamiliar.fit_threshold(draw) for draw in draws]) == pytest.approx(
        unfamiliar.FALSE_ALARM_RATE, rel=0.25
    )


def test_predict_says_so_in_json_text_and_the_table(trained):
    save(USUAL[0], Path("new/1.png"))
    save(STRANGE[0], Path("new/2.png"))
    lines = as_json("predict", trained.run, "new", "--csv", "answers.csv")
    assert [(line["unfamiliar"], line["label"] in "abc") for line in lines] == [
        (False, True),
        (True, True),
    ]
    with Path("answers.csv").open(encoding="utf-8-sig") as table:
        assert [row["unfamiliar"] for row in csv.DictReader(table)] == ["false", "true"]
    printed = resnet("predict", trained.run, "new").stdout.splitlines()
    assert [line.endswith("(unfamiliar)") for line in printed] == [False, True]
    for options in (["--protocol", "ten-crop"], ["--ensemble", trained.run]):
        assert [
            line["unfamiliar"] for line in as_json("predict", trained.run, "new", *options)
        ] == [False, True]


def test_a_network_from_scratch(trained):
    assert (marked(trained.run, USUAL) <= 0.1, marked(trained.run, STRANGE)) == (True, 1)


@pytest.mark.parametrize(("lr", "stage"), [(None, "network"), (1, "head")])
def test_the_summary_is_of_the_network_that_is_kept_and_needs_no_further_pass(
    photos, trained, lr, stage
):
    events = []
    result = resnetkit.train(photos, model=trained.run, steps=4, lr=lr, progress=events.append)
    assert (result.stage, SUMMARISING in {event.stage for event in events}) == (stage, False)
    assert (marked(result.run, USUAL) <= 0.1, marked(result.run, STRANGE)) == (True, 1)


def test_with_no_validation_images_the_training_images_are_cross_validated(trained, tmp_path):
    data = class_folders(tmp_path / "data", {"a": 10, "b": 10, "c": 10})
    run = resnetkit.train(data, model=trained.run, steps=2, set={"validation": 0}).run
    assert (marked(run, USUAL) <= 0.15, marked(run, STRANGE)) == (True, 1)


def test_too_few_images_give_no_summary_even_if_the_starting_model_has_one(trained, tmp_path):
    data = class_folders(tmp_path / "data", {"a": 4, "b": 4, "c": 4}, first_seed=100)
    result = resnetkit.train(data, model=trained.run, steps=2, lr=1)
    assert any("Unfamiliar images will not be marked" in note for note in result.notes)
    assert {
        line["unfamiliar"] for line in as_json("predict", result.run, data, "--csv", "answers.csv")
    } == {None}
    assert "unfamiliar" not in Path("answers.csv").read_text(encoding="utf-8")


@pytest.mark.parametrize("name", ["run-1", "export-1.onnx", "detector-1.onnx"])
def test_a_model_without_a_summary_does_not_say(name):
    assert resnetkit.load(FIXTURES / name).predict(USUAL[0])[0].unfamiliar is None


@pytest.mark.parametrize("name", ["classifier-4.safetensors", "export-4.onnx"])
def test_format_4(name):
    answers = resnetkit.load(FIXTURES / name, precision="fp32").predict([USUAL[0], STRANGE[0]])
    assert (answers[0].label, [answer.unfamiliar for answer in answers]) == ("a", [False, True])


@pytest.mark.parametrize("components", [None, torch.zeros(3, 5), torch.full((3, 64), torch.nan)])
def test_a_damaged_summary_is_refused(trained, photos, components):
    tensors, metadata = file.read_tensors(Path(trained.run, "model.safetensors"))
    tensors["summary.components"] = components
    save_file(
        {key: value for key, value in tensors.items() if value is not None},
        "model.safetensors",
        metadata,
    )
    assert "no summary of features that fits" in refusal("predict", "model.safetensors", photos)
