"""Exports against the models that they come from."""

import json
import re
import shutil
from pathlib import Path

import onnx
import pytest
from helpers import (
    CROP,
    ROOT,
    as_json,
    class_folders,
    code_blocks,
    finished,
    held_out,
    model_file,
    picture,
    python,
    refusal,
    save,
)
from PIL import Image

import resnetkit
from resnetkit.config.card import Preprocessing
from resnetkit.core import extras
from resnetkit.core.progress import Reporter
from resnetkit.data.opening import open_dataset, open_unlabelled
from resnetkit.exporting import calibration, exporter, graph, quantising
from resnetkit.models.heads import VggHidden

EXAMPLE = code_blocks(ROOT / "docs/deployment.md", "python")[0]
ORIENTATION_TAG = 0x0112


@pytest.fixture(scope="module")
def exported(trained, tmp_path_factory):
    return resnetkit.export(trained.run, out=tmp_path_factory.mktemp("export") / "model.onnx")


@pytest.fixture
def traced_once(exported, monkeypatch):
    """Tracing takes seconds, and `trained` always gives the same graph."""
    monkeypatch.setattr(graph, "trace", lambda model: onnx.load(exported.out))


def assert_same_answers(model, export, images):
    expected_answers = resnetkit.load(model, precision="fp32").predict(images)
    answers = resnetkit.load(export, precision="fp32").predict(images)
    for answer, expected in zip(answers, expected_answers, strict=True):
        assert [(score.label, score.score) for score in answer.top] == [
            (score.label, pytest.approx(score.score, abs=1e-4)) for score in expected.top
        ]
        labels = [score.label for score in answer.labels or ()]
        assert labels == [score.label for score in expected.labels or ()]
        assert answer.unfamiliar == expected.unfamiliar


def test_the_file_alone_gives_the_models_answers(tmp_path, exported, trained):
    assert [path.name for path in Path(exported.out).parent.iterdir()] == ["model.onnx"]
    assert b"resnetkit/models" not in Path(shutil.copy(exported.out, tmp_path)).read_bytes()
    assert_same_answers(trained.run, "model.onnx", [picture(seed, seed) for seed in range(5)])
    data = class_folders(tmp_path / "data", {"b": 3, "a": 3, "c": 3}, first_seed=100)
    scored = as_json("eval", "model.onnx", data, "--report", "page.html")
    assert scored["confusion"] == as_json("eval", trained.run, data)["confusion"]
    assert "resnetkit.layers" in [entry.key for entry in onnx.load("model.onnx").metadata_props]
    assert as_json("info", "model.onnx") == as_json("info", trained.run)


@pytest.mark.parametrize(
    ("name", "card"),
    [
        ("cifar-preact11-bottleneck", {"task": "multilabel", "thresholds": (0, 1, 0.5)}),
        ("cifar-highway8", {"temperature": 3}),
        ("fast-8-8-8", {"preprocessing": Preprocessing(size=28, mirror=True)}),
        ("vgg16", {"preprocessing": Preprocessing(size=32)}),
    ],
)
def test_each_family_exports(tmp_path, monkeypatch, name, card):
    monkeypatch.setattr(VggHidden, "outputs", 8)  # otherwise it takes 500 MB
    model_file(tmp_path / "model.safetensors", name, **card)
    assert as_json("export", "model.safetensors", "--out", "model.onnx")["agreement"] == 1
    assert_same_answers(
        "model.safetensors", "model.onnx", [picture(seed, seed) for seed in range(3)]
    )


def test_the_example_in_the_docs_needs_no_torch(tmp_path, exported, trained):
    model_file(tmp_path / "crop.safetensors", "plain18", CROP.changed(interpolation="bicubic"))
    resnetkit.export("crop.safetensors", out="crop.onnx")
    Path("label.py").write_text(
        "import sys; sys.modules.update(torch=None, resnetkit=None)\n" + EXAMPLE
    )
    exif = picture(0, 0).getexif()
    exif[ORIENTATION_TAG] = 6  # rotated by a quarter
    for model, export, size in (
        (trained.run, exported.out, (90, 40)),
        ("crop.safetensors", "crop.onnx", (701, 333)),
    ):
        photo = save(picture(3, 0, size), tmp_path / "photo.jpg", exif=exif)
        label, score = finished(python("label.py", export, photo))[0].split()
        (expected,) = resnetkit.load(model, precision="fp32").predict(photo)
        assert (label, float(score)) == (expected.label, pytest.approx(expected.score, abs=1e-4))


def test_an_export_that_answers_otherwise_is_not_written(tmp_path, traced_once):
    model_file(tmp_path / "other.safetensors", preprocessing=Preprocessing(size=32))
    assert "differ from the model's" in refusal(
        "export", "other.safetensors", "--out", "model.onnx"
    )
    assert not list(tmp_path.glob("*.onnx*"))


def test_int8_calibrates_on_some_images_and_is_measured_on_others(
    trained, photos, exported, traced_once
):
    result = as_json("export", trained.run, "--out", "small.onnx", "--int8", "--data", photos)
    assert (result["split"], result["images"]) == ("val", trained.images)
    assert result["source_accuracy"] == trained.top1
    assert result["accuracy"] >= 0.99 * trained.top1
    assert not any("too easy" in note for note in result["notes"])
    assert 0 < result["max_difference"] < 0.2
    assert result["bytes"] < exported.bytes / 2
    stored = onnx.load("small.onnx").graph.initializer
    kernels = [onnx.numpy_helper.to_array(tensor) for tensor in stored if len(tensor.dims) == 4]
    assert sorted(str(kernel.dtype) for kernel in kernels) == ["float32"] + ["int8"] * 6
    assert max(abs(kernel.astype(int)).max() for kernel in kernels) <= 64  # so nothing overflows
    usual = [picture(seed % 3, 900 + seed) for seed in range(60)]
    strange = [picture(4, seed) for seed in range(10)]
    for path in (exported.out, "small.onnx"):
        model = resnetkit.load(path)
        assert sum(answer.unfamiliar for answer in model.predict(usual)) <= 6
        assert all(answer.unfamiliar for answer in model.predict(strange))


def test_int8_is_never_measured_on_images_that_the_model_has_learnt(trained, photos, traced_once):
    shutil.copy(Path(trained.run, "model.safetensors"), "alone.safetensors")
    result = as_json(
        "export", "alone.safetensors", "--out", "small.onnx", "--int8", "--data", photos
    )
    assert (result["split"], result["images"]) == ("val", trained.images)
    assert as_json("eval", "small.onnx", photos)["images"] == trained.images
    shutil.copytree(photos, "learnt")
    for name in held_out(trained.run):
        Path("learnt", name).unlink()
    assert "has not seen" in refusal(
        "export", "alone.safetensors", "--out", "other.onnx", "--int8", "--data", "learnt"
    )


def test_int8_that_loses_accuracy_keeps_more_in_floating_point_then_is_refused(
    tmp_path, trained, traced_once, monkeypatch
):
    far_too_tight = calibration.Range(0, 1e-3)
    monkeypatch.setattr(calibration, "METHODS", {"far too tight": lambda values: far_too_tight})
    monkeypatch.setattr(quantising, "SEGMENTS", 3)
    monkeypatch.setattr(quantising, "MAX_FLOAT_SEGMENTS", 1)
    data = class_folders(tmp_path / "data", {"a": 14, "b": 14, "c": 14}, first_seed=100)
    message = refusal("export", trained.run, "--out", "small.onnx", "--int8", "--data", data)
    attempts = message.split("Error")[1]
    first, second, _ = re.findall(r"against 100.00% on 21 images of 'all', with ([0-9])", attempts)
    assert int(first) < int(second)
    assert not Path("small.onnx").exists()


def test_int8_on_unlabelled_photos_estimates_the_accuracy_that_it_keeps(
    tmp_path, trained, traced_once, monkeypatch
):
    for seed in range(60):
        blend = Image.blend(picture(0, 700 + seed), picture(1, 800 + seed), 0.35 + seed / 200)
        save(blend, tmp_path / "pile" / f"{seed}.png")
    command = ["export", trained.run, "--int8", "--unlabelled", "pile", "--out"]
    result = as_json(*command, "small.onnx")
    assert (result["split"], result["images"], result["accuracy"]) == ("unlabelled", 30, None)
    assert result["latency_ms"] > 0

    measured = exporter.divide_for_int8({"all": open_unlabelled("pile").first_split}).choosing
    files = [measured.source.path(name) for name in measured.names]
    expected = resnetkit.load(trained.run, precision="fp32").predict(files)
    labels = [answer.label for answer in resnetkit.load("small.onnx").predict(files)]
    chances = [{score.label: score.score for score in answer.top} for answer in expected]
    kept = sum(chance[label] for chance, label in zip(chances, labels, strict=True))
    relative_accuracy = kept / sum(answer.score for answer in expected)
    assert result["relative_accuracy"] == pytest.approx(relative_accuracy, abs=1e-4)

    monkeypatch.setattr(calibration, "METHODS", {"tight": lambda _: calibration.Range(0, 1e-3)})
    monkeypatch.setattr(quantising, "SEGMENTS", 2)
    monkeypatch.setattr(quantising, "MAX_FLOAT_SEGMENTS", 1)
    assert "of the answers on 30 images of 'unlabelled'" in refusal(*command, "other.onnx")
    assert "not both" in refusal(*command, "other.onnx", "--data", "pile")


def test_a_test_split_only_confirms(tmp_path):
    for name, count in (("train", 30), ("test", 11)):
        class_folders(tmp_path / name, {"a": count, "b": count})
    images = exporter.divide_for_int8(open_dataset(tmp_path, Reporter()).splits)
    assert (images.choosing_name, len(images.choosing), len(images.test)) == ("train", 30, 22)
    assert not set(images.calibration.names) & set(images.choosing.names)


def test_an_export_teaches_as_its_model_does(photos, trained, exported):
    def first_loss(teacher, temperature):
        options = {
            "model": "cifar-resnet8",
            "recipe": "modern",
            "steps": 1,
            "batch_size": 8,
            "precision": "fp32",
        }
        settings = {"evaluations": 0, "teacher_temperature": temperature}
        run = resnetkit.train(photos, **options, teacher=teacher, set=settings).run
        return json.loads(Path(run, "metrics.jsonl").read_text())["loss"]

    by_export = first_loss(exported.out, 2)
    assert by_export == pytest.approx(first_loss(trained.run, 2), rel=0.02)
    # The teacher's temperature changes it, so the loss is the teacher's.
    assert by_export != pytest.approx(first_loss(exported.out, 0.2), rel=0.2)


def test_mistakes_are_refused(tmp_path, trained, exported, photos):
    Path("half.onnx").write_bytes(Path(exported.out).read_bytes()[:9999])
    proto = onnx.load(exported.out)
    proto.ClearField("metadata_props")
    onnx.save(proto, "foreign.onnx")
    for arguments, cause in [
        (["export", trained.run, "--out", exported.out], "never overwritten"),
        (["export", trained.run, "--out", "model.bin"], "ends in .onnx"),
        (["export", trained.run, "--out", "model.onnx", "--int8"], "--data"),
        (["export", exported.out, "--out", "model.onnx"], "the model that it came from"),
        (["train", photos, "--model", exported.out], "the model that it came from"),
        (["predict", exported.out, photos, "--maps", "maps"], "the model that it came from"),
        (["predict", "half.onnx", photos], "not a whole ONNX file"),
        (["predict", "foreign.onnx", photos], "has no card"),
    ]:
        assert cause in refusal(*arguments)


@pytest.mark.parametrize(
    ("extra", "arguments"),
    [
        ("export", ["export", "m", "--out", "m.onnx"]),
        ("serve", ["serve", "m"]),
        ("search", ["search", "i", "a.jpg"]),
        ("tensorboard", ["train", "photos", "--tensorboard"]),
    ],
)
def test_a_missing_extra_gives_its_install_command(monkeypatch, extra, arguments):
    monkeypatch.setitem(extras.MODULES, extra, ("not_installed",))
    assert f'pip install ".[{extra}]"' in refusal(*arguments)
