"""Each task's commands on the accelerator, against the CPU."""

import shutil
from pathlib import Path

import numpy as np
import pixel_helpers
import pytest
from box_helpers import FEWEST, scene
from helpers import FIXTURES, TINY, Crash, save, stop_at

import resnetkit
from resnetkit import runtime
from resnetkit.config.hardware import Hardware
from resnetkit.labelling.features import FrozenNetwork
from resnetkit.weights import file

ON_CPU = {"device": "cpu", "precision": "fp32", "backend": "torch"}
SHORT = {"steps": 5, "batch_size": 4}


@pytest.fixture(scope="module")
def tagged(few, tmp_path_factory):
    """A table of the same images, in which every other one has a second label."""
    folder = shutil.copytree(few, tmp_path_factory.mktemp("tagged") / "images").parent
    rows = ["image,labels"]
    for name in "abc":
        for seed in range(8):
            labels = f"{name};odd" if seed % 2 else name
            rows.append(f"images/{name}/{seed}.png,{labels}")
    (folder / "labels.csv").write_text("\n".join(rows))
    return folder / "labels.csv"


@pytest.fixture(scope="module")
def start(few, tmp_path_factory):
    return resnetkit.train(few, **TINY, **SHORT, out=tmp_path_factory.mktemp("start")).run


def stopped_and_resumed(data, settings, **options):
    """Train in the folder `run` on the device, with a crash halfway, and return the result."""
    options |= {**SHORT, "out": "run", "set": settings | {"checkpoint_steps": 1}}
    with pytest.raises(Crash):
        resnetkit.train(data, **options, progress=stop_at("network", 2))
    result = resnetkit.train(data, **options, resume=True)
    assert result.device != "cpu"
    assert "Going on from step 2 of 5." in result.notes
    assert not [note for note in result.notes if "CUDA graph" in note]
    return result


def scores(model, image, **options):
    (prediction,) = resnetkit.predict(model, image, **options).predictions
    return {entry.label: entry.score for entry in prediction.top}


def objects(model, image, **options):
    """Return the two best objects in an image."""
    return resnetkit.predict(model, image, min_score=0.02, **options).predictions[0].objects[:2]


def assert_same_objects(actual, expected):
    assert expected
    for detection, reference in zip(actual, expected, strict=True):
        assert detection.label == reference.label
        assert detection.box == pytest.approx(reference.box, abs=0.1)
        assert detection.score == pytest.approx(reference.score, abs=2e-3)


@pytest.mark.parametrize(("task", "data"), [("classify", "few"), ("multilabel", "tagged")])
def test_fine_tuning_a_classifier(request, tmp_path, few, start, task, data):
    data, image = request.getfixturevalue(data), few / "b/0.png"
    separator = {"label_separator": ";"} if task == "multilabel" else {}
    result = stopped_and_resumed(
        data, {"augment": "crop", "frozen_stages": 1}, model=start, **separator
    )
    assert result.task == task
    assert resnetkit.eval("run", data, report="page.html", **separator).images == result.images
    expected = scores("run", image, **ON_CPU)
    assert scores("run", image, precision="fp32") == pytest.approx(expected, abs=1e-3)
    resnetkit.export("run", out="model.onnx")
    assert scores("model.onnx", image) == pytest.approx(expected, abs=1e-3)
    resnetkit.predict("run", image, embeddings="vectors.npy")
    assert np.load("vectors.npy").shape == (1, 64)
    resnetkit.index("run", few, out="index", precision="fp32")
    assert resnetkit.search("index", image, precision="fp32").matches[0].path == str(image)


def test_folds(few, start):
    result = resnetkit.train(few, model=start, steps=1, folds=2, set={"intermediate_head": False})
    assert result.device != "cpu"
    assert result.folds == 2


def assert_scores_as_on_the_cpu(model, image, protocol="center"):
    expected = scores(model, image, protocol=protocol, **ON_CPU)
    on_device = scores(model, image, protocol=protocol, precision="fp32")
    assert on_device == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("recipe", "model", "settings"),
    [("paper", "cifar-resnet8", {"evaluations": 2}), ("fast", "fast-16-16-16", {})],
)
def test_training_from_scratch(few, recipe, model, settings):
    stopped_and_resumed(few, settings, recipe=recipe, model=model)
    assert_scores_as_on_the_cpu("run", few / "a/0.png")


def test_the_papers_training_and_testing_for_imagenet(few):
    settings = {"augment": "scale-jitter", "colour_noise": 0.1, "norm_batches": 1, "size": 24}
    stopped_and_resumed(few, settings, **TINY)
    for protocol in ("ten-crop", "dense"):
        assert_scores_as_on_the_cpu("run", few / "a/0.png", protocol)


def test_distilling_with_every_augmentation(few, start):
    settings = {"recompute": True, "cutmix": 1, "erasing": 0.5, "trivial_augment": True}
    stopped_and_resumed(few, settings, recipe="modern", model="cifar-preact8", teacher=start)
    assert_scores_as_on_the_cpu("run", few / "a/0.png")


@pytest.mark.parametrize(
    ("task", "settings"),
    [("detect", {"design": "conv4", "context": True}), ("segment", {}), ("localize", {})],
)
def test_training_on_boxes(boxes, start, task, settings):
    stopped_and_resumed(boxes, FEWEST | settings, model=start, task=task)
    assert resnetkit.eval("run", boxes, report="page.html").images == 2


def test_training_on_pixels(start):
    data = pixel_helpers.mask_folders(Path("data"), {"train": 6, "val": 2})
    stopped_and_resumed(data, pixel_helpers.SMALL | {"frozen_stages": 1}, model=start)
    on_device = resnetkit.eval("run", data, report="page.html", precision="fp32")
    assert on_device.miou == pytest.approx(resnetkit.eval("run", data, **ON_CPU).miou, abs=2e-3)


def test_fine_tuning_a_detr(boxes):
    model = FIXTURES / "probed-detr-7.safetensors"
    stopped_and_resumed(boxes, {"channels": 8}, model=model, task="segment")
    assert resnetkit.eval("run", boxes).images == 2


def test_a_detectors_export_agrees_with_the_device(tmp_path):
    model, image = FIXTURES / "detector-1.safetensors", save(scene(3)[0], tmp_path / "scene.png")
    assert_same_objects(
        objects(model, image, precision="fp32"),
        objects(resnetkit.export(model, out="a.onnx").out, image),
    )


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("detector-1", {"protocol": "multi-scale", "refine": True}),
        ("detector-1", {"tiles": 64}),
        ("detector-3", {}),
        ("detr-7", {}),
        ("localizer-1", {}),
    ],
)
def test_boxes_are_found_as_on_the_cpu(tmp_path, model, options):
    model, image = FIXTURES / f"{model}.safetensors", save(scene(3)[0], tmp_path / "scene.png")
    assert_same_objects(
        objects(model, image, **options, precision="fp32"),
        objects(model, image, **options, **ON_CPU),
    )


def test_a_study_measures_layers(few):
    result = resnetkit.study("responses", few, depths=[8], steps=2, batch_size=4, out="study")
    assert Path(result.report).is_file()


def test_the_labelling_pages_features_are_the_cpus(few, start):
    def features(hardware):
        network = FrozenNetwork(
            file.load(Path(start, "model.safetensors")), runtime.start(hardware)
        )
        return next(network.run([few / "a/0.png"])).features

    np.testing.assert_allclose(
        features(Hardware(precision="fp32")), features(Hardware(**ON_CPU)), atol=1e-3
    )
