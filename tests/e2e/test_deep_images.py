"""A window, from training to every command that sees pixels."""

import base64
import io
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from box_helpers import FEWEST, coco, scenes
from deep_helpers import frame, in_8_bits, scaled, texture, thermal_folders, write
from helpers import (
    FIXTURES,
    ROOT,
    TINY,
    Crash,
    as_json,
    code_blocks,
    finished,
    python,
    refusal,
    stop_at,
    stored_card,
    text_of,
    weights,
)
from labelling_helpers import labelling
from PIL import Image
from serving_helpers import batcher_of, files, serving

import resnetkit

SHORT = {**TINY, "steps": 40, "batch_size": 16, "precision": "fp32"}
EARLIER = FIXTURES / "run-2"


def window_of(model):
    return stored_card(model)["preprocessing"]["windowing"]["window"]


def contrast(jpeg):
    return int(np.ptp(Image.open(io.BytesIO(jpeg)).convert("L")))


def pictures_in(page):
    return [base64.b64decode(text) for text in re.findall(r'jpeg;base64,([^"]+)', text_of(page))]


@pytest.fixture(scope="module")
def frames(tmp_path_factory):
    return thermal_folders(tmp_path_factory.mktemp("frames"), count=60)


@pytest.fixture(scope="module")
def run(frames, tmp_path_factory):
    return resnetkit.train(frames, **SHORT, out=tmp_path_factory.mktemp("run")).run


@pytest.fixture(scope="module")
def export(run, tmp_path_factory):
    return resnetkit.export(run, out=tmp_path_factory.mktemp("export") / "model.onnx").out


def as_twins(root, window):
    """Copy a folder, with its PNGs in 8 bits through `window`."""
    copy = shutil.copytree(root, "twins")
    for path in Path(copy).rglob("*.png"):
        write(path, in_8_bits(np.asarray(Image.open(path)), window))
    return copy


# Training


def test_the_card_has_the_window_and_scoring_applies_it(run):
    assert window_of(run) == pytest.approx([30_000, 31_500], abs=10)
    new = thermal_folders("new", first_seed=100)
    assert resnetkit.eval(shutil.copy(Path(run, "model.safetensors"), "."), new).top1 == 1


@pytest.mark.parametrize("task", ["classify", "multilabel", "detect", "segment", "localize"])
def test_each_task_learns_what_it_would_from_the_same_levels_in_8_bits(task):
    if task in ("classify", "multilabel"):
        root, options = thermal_folders("data", count=6), {**TINY, "set": {}}
    else:
        root = coco(Path("data"), scenes(4, 2, count=1))
        options = {"model": "cifar-resnet8", "set": {"size": 48} if task == "localize" else FEWEST}
        for path in root.rglob("*.png"):
            write(path, np.asarray(Image.open(path).convert("L"), np.uint16) * 4 + 30_000)
    settings = options.pop("set") | {"validation": 0}
    options |= {"task": task, "steps": 2, "batch_size": 2, "precision": "fp32"}
    deep = resnetkit.train(root, **options, set=settings | {"deep_window": "30000,31020"})
    plain = resnetkit.train(as_twins(root, (30_000, 31_020)), **options, set=settings)
    assert weights(deep.run) == weights(plain.run)
    assert (window_of(deep.run), window_of(plain.run)) == ([30_000, 31_020], None)


def test_a_resumed_run_keeps_its_window_and_an_earlier_one_its_rule():
    root = thermal_folders("data", count=8)
    options = {**SHORT, "steps": 4, "set": {"checkpoint_steps": 2}}
    unbroken = resnetkit.train(root, **options)
    with pytest.raises(Crash):
        resnetkit.train(root, **options, out="run", progress=stop_at("network", 3))
    shutil.copytree("run", "earlier")
    assert weights(resnetkit.train(root, out="run", resume=True).run) == weights(unbroken.run)
    assert window_of("run") == window_of(unbroken.run)

    manifest = json.loads(text_of("earlier/run.json"))
    del manifest["windowing"]
    Path("earlier/run.json").write_text(json.dumps(manifest))
    resnetkit.train(root, out="earlier", resume=True)
    assert stored_card("earlier")["preprocessing"]["windowing"] == {"depths": [], "window": None}


def test_going_on_from_a_model_keeps_its_window_only_if_it_suits(run):
    options = {"model": run, "set": {"heads_only": True}}
    alike = resnetkit.train(thermal_folders("alike", 10, first_seed=100), **options)
    assert window_of(alike.run) == window_of(run)
    for path in thermal_folders("other", 10, first_seed=200).rglob("*.png"):
        write(path, np.asarray(Image.open(path)) - 20_000)
    other = resnetkit.train("other", **options)
    assert window_of(other.run) == pytest.approx([10_000, 11_500], abs=10)


def test_a_student_takes_its_teachers_window(run):
    root = thermal_folders("new", 6, first_seed=100)
    student = resnetkit.train(root, model="cifar-resnet8", recipe="modern", teacher=run, steps=1)
    assert window_of(student.run) == window_of(run)


def test_runs_with_different_windows_are_compared_but_are_no_ensemble(frames, run):
    other = resnetkit.train(frames, **SHORT, set={"deep_window": (0, 65535)}).run
    new = thermal_folders("new", first_seed=100)
    for order in ([run, other], [other, run]):
        compared = resnetkit.report(order, data=new, out=f"{order.index(run)}.html").evaluations
        alone = [resnetkit.eval(model, new) for model in order]
        assert [result.confusion for result in compared] == [result.confusion for result in alone]
    assert "different windows" in refusal("predict", run, new, "--ensemble", other)


def test_a_window_needs_deep_images_and_two_rising_values(photos, frames):
    assert "leave out --set deep_window" in refusal(
        "train",
        photos,
        "--model",
        EARLIER,
        "--set",
        "deep_window=0,9",
        "--set",
        "forget_classes=true",
    )
    assert "below that for white" in refusal("train", frames, "--set", "deep_window=9,9")


def test_arrays_train_and_predict_by_the_same_rule():
    arrays = np.stack([frame(seed % 2, seed) for seed in range(60)]).astype(np.float32) - 31_000
    arrays[:, 0, 0] = np.nan
    result = resnetkit.train((arrays, ["cool", "warm"] * 30), **SHORT)
    assert window_of(result.run) == pytest.approx([-1000, 500], abs=10)
    answers = resnetkit.load(result.run).predict(list(arrays[:2]))
    assert [(answer.label, answer.warning) for answer in answers] == [
        ("cool", None),
        ("warm", None),
    ]


def test_the_checks_page_shows_what_the_network_gets(frames):
    as_json("check", frames, "--report", "check.html")
    assert min(map(contrast, pictures_in("check.html"))) > 80


# Predicting


def test_every_way_to_predict_gives_the_same_scores(run, export):
    values = scaled(texture(500), 30_400, 31_100)  # between the classes, so scores are sensitive
    path = write("new.png", values)
    model = resnetkit.load(run, precision="fp32")
    answers = model.predict([path, values, Image.fromarray(values), path.read_bytes()])
    answers += resnetkit.predict(export, path).predictions
    scores = [answer.score for answer in answers]
    assert [answer.warning for answer in answers] == [None] * 5

    with serving(batcher_of(export)) as client:
        served = client.post("/predict?preview=true", files=files(path.read_bytes())).json()
    scores.append(served["predictions"][0]["score"])
    assert contrast(base64.b64decode(served["previews"][0]["jpeg"])) > 80

    script = code_blocks(ROOT / "docs/deployment.md", "python")[0]
    for image in (path, write("colour.tif", np.dstack([values] * 3), compression="lzw")):
        scores.append(float(finished(python("-c", script, export, image))[0].split()[1]))
    assert scores == pytest.approx([scores[0]] * 8, abs=1e-4)
    assert scores[0] < 0.999


def test_int8_is_calibrated_through_the_window(frames, run):
    result = resnetkit.export(run, out="small.onnx", int8=True, data=frames)
    assert result.accuracy == result.source_accuracy == 1
    assert resnetkit.eval("small.onnx", thermal_folders("new", first_seed=100)).top1 == 1


def test_a_deep_model_does_not_answer_other_depths_in_silence(run):
    warm = frame(True, 0)
    model = resnetkit.load(run)
    plain, same_units, degrees, colder = model.predict(
        [scaled(texture(0), 0, 255, "u1"), warm.astype("f4"), warm / 1000, warm - 20_000]
    )
    assert "it has 8 bits" in plain.error
    assert (same_units.label, "same units" in same_units.warning) == ("warm", True)
    assert "units of the training images" in degrees.error
    assert "black or white" in colder.warning
    with serving(batcher_of(run)) as client:
        content = write("plain.png", scaled(texture(0), 0, 255, "u1")).read_bytes()
        assert client.post("/predict", files=files(content)).status_code == 415


def test_an_8_bit_model_takes_only_deep_images_that_fill_their_range(trained):
    levels = scaled(texture(0, colour=True), 0, 255, "u1")
    paths = [write("8.png", levels), write("16.png", levels * np.uint16(257))]
    paths += [write("12.png", levels * np.uint16(16)), write("degrees.tif", levels.astype("f4"))]
    result = resnetkit.predict(trained.run, paths)
    plain, full, *refused = result.predictions
    assert (full.score, plain.warning) == (plain.score, None)
    assert any("16.png" in note and "taken for white" in note for note in result.notes)
    assert all("is for 8-bit images" in prediction.error for prediction in refused)


def test_an_earlier_model_keeps_its_rule_even_when_exported_again():
    values = frame(True, 0)
    paths = [write("a/deep.png", values), write("b/plain.png", in_8_bits(values, (0, 65535)))]
    for model in (EARLIER, resnetkit.export(EARLIER, out="again.onnx").out):
        deep, plain = resnetkit.load(model, precision="fp32").predict(paths)
        assert deep.score == pytest.approx(plain.score)
        assert "before windows were kept" in deep.warning
    problems = resnetkit.eval(EARLIER, ".").problems
    assert ("other-scale", "a/deep.png") in [(problem.kind, problem.path) for problem in problems]


@pytest.mark.parametrize("name", ["classifier-6.safetensors", "export-6.onnx"])
def test_format_6(name):
    answers = resnetkit.load(FIXTURES / name).predict([frame(False, 100), frame(True, 100)])
    assert [answer.label for answer in answers] == ["cool", "warm"]


def test_a_detector_draws_through_its_window_and_copies_deep_files_whole():
    root = coco(Path("data"), scenes(4, 0))
    for path in root.rglob("*.png"):
        values = np.asarray(Image.open(path), np.uint16) * 4 + 30_000
        write(path, values)
    run = resnetkit.train(root, model="cifar-resnet8", steps=1, set=FEWEST).run
    new = write("new.tif", values)
    (line,) = as_json(
        "predict", run, new, "--draw", "drawn", "--dataset", "draft", "--min-score", 1
    )
    assert contrast(Path(line["drawing"]).read_bytes()) > 30
    assert next(Path("draft").rglob("new.tif")).read_bytes() == new.read_bytes()


# Other uses of a model


@pytest.mark.parametrize("has_window", [True, False], ids=["its own", "fitted to the folder"])
def test_an_index_keeps_one_window(run, has_window):
    model, root = run if has_window else "cifar-resnet20", thermal_folders("data", count=6)
    resnetkit.index(model, root, out="index")
    window = window_of("index/model.safetensors")
    assert window == pytest.approx([30_000, 31_500], abs=10)
    write(root / "hotter.png", scaled(texture(99), 31_000, 31_900))
    assert resnetkit.index(model, root, out="index").added == 1
    assert window_of("index/model.safetensors") == window

    (match,) = resnetkit.search("index", root / "warm/3.png", top=1, report="page.html").matches
    assert Path(match.path).match("warm/3.png")
    assert match.score == pytest.approx(1, abs=0.01)
    assert min(map(contrast, pictures_in("page.html"))) > 80


@pytest.mark.parametrize("has_window", [True, False], ids=["its own", "fitted to the folder"])
def test_the_labelling_page_shows_and_reads_deep_photos(run, has_window):
    root = thermal_folders("data", count=6, first_seed=100)
    with labelling(root, run if has_window else "cifar-resnet20") as client:
        assert client.summary()["ready"] == 12
        assert contrast(client.get("/photo", params={"name": "warm/100.png"}).content) > 80


def test_labelling_with_an_earlier_model_says_that_the_photos_are_deep():
    with labelling(thermal_folders("data", count=2), EARLIER) as client:
        assert any("before windows were kept" in note for note in client.notes)
