"""What later releases must keep: the reference's public surface, and every stored format."""

import dataclasses
import inspect
import json
import re
import shutil
from pathlib import Path

import pixel_helpers
import pytest
import typer
from box_helpers import FEWEST, coco, scene, scenes
from helpers import (
    FIXTURES,
    ROOT,
    TINY,
    Crash,
    as_json,
    class_folders,
    finished,
    held_out,
    picture,
    python,
    refusal,
    stop_at,
    stored_photos,
    text_of,
    weights,
)

import resnetkit
from resnetkit import results
from resnetkit.cli.commands import app
from resnetkit.core.problems import Problem
from resnetkit.results import studies
from resnetkit.tasks import registry

HARDWARE = "device precision threads backend"
READING = "layout label_column box_columns label_separator"


@dataclasses.dataclass
class Command:
    """The names of a command's parameters, separated by spaces."""

    positional: str
    options: str  # keywords in Python, and flags on the command line
    other_keywords: str = f"{HARDWARE} progress"  # though every command has the hardware's flags


SURFACE = {
    "train": Command(
        "data",
        "model recipe task out epochs steps minutes batch_size lr seed teacher unlabelled recall "
        f"set resume group folds tensorboard {READING}",
        f"{HARDWARE} progress loss optimizer",
    ),
    "eval": Command(
        "model data",
        f"split protocol ensemble refine tiles report group {READING}",
        f"{HARDWARE} progress network",
    ),
    "predict": Command(
        "model paths",
        "top min_score csv maps sort embeddings masks draw coco dataset format every protocol "
        "ensemble refine tiles",
        f"{HARDWARE} progress stream network",
    ),
    "label": Command("photos", "out model port"),
    "check": Command("data", f"task items report group {READING}", "threads progress"),
    "report": Command("runs", f"out data group {READING}", f"{HARDWARE} progress network"),
    "study": Command(
        "name data",
        f"out depths highway seeds epochs steps batch_size set run resume {READING}",
        f"{HARDWARE} progress model loss optimizer",
    ),
    "export": Command("model", f"out int8 data unlabelled {READING}", "threads progress network"),
    "serve": Command("model", "host port token open_to_all queue"),
    "index": Command("model folder", "out encoding dimensions whiten"),
    "search": Command("index image", "top report"),
    "info": Command("model", "", "progress"),
    "convert": Command(
        "file",
        "out arch classes mean std to multilabel size resize scale_to interpolation prefix "
        f"long_side single_head data {READING}",
    ),
    "demo": Command("", "out"),
}
KEYS = {
    results.Evaluation: (
        "split images top1 top5 interval map f1 mirrored per_class confusion unknown_classes "
        "problems report notes protocol ensemble map50 voc_11_point voc_all_point mask_map "
        "mask_map50 top5_error true_class_error rpn_error refined task operating_point tiled "
        "groups folds cross_fitted miou pixel_accuracy"
    ),
    results.TrainResult: (
        "top1 run architecture recipe steps seconds images_per_second device precision stages "
        "stage label_errors estimated_label_errors backend"
    ),
    results.DemoResult: "top1 run predictions",
    results.Prediction: (
        "path label score top labels activation_map error objects drawing counts tiles frame "
        "seconds unfamiliar areas masks mask_file"
    ),
    results.OperatingPoint: "min_score precision recall",
    results.Object: "label score box mask area",
    results.CheckResult: "images classes task splits problems notes groups report",
    results.ModelInfo: (
        "architecture depth parameters macs layers classes task preprocessing origin detection "
        "segmentation notes"
    ),
    results.KnownNames: "architectures weights recipes data notes",
    results.Written: "out notes",
    results.ConvertResult: "out agreement images split accuracy source_accuracy",
    results.ReportResult: "out verdict better p_value evaluations notes",
    results.ExportResult: (
        "out bytes images agreement max_difference split accuracy source_accuracy calibration "
        "float_layers latency_ms relative_accuracy"
    ),
    results.Served: "url images batches",
    results.LabelResult: "out labelled",
    results.IndexResult: "out images added changed removed encoding dimensions problems",
    results.SearchResult: "matches report notes",
    results.Match: "path score",
    results.Score: "label score",
    results.ClassScore: (
        "label images precision recall average_precision threshold objects ap50 target_recall "
        "false_alarms specificity auc recall_interval specificity_interval auc_interval "
        "iou dice iou_interval dice_interval"
    ),
    results.Confusion: "label predicted images",
    Problem: "kind path detail",
    results.Mistake: "path label predicted score",
    results.Layer: "name shape parameters macs",
    results.Metric: "phase step epoch seconds lr loss train_error split error event",
    studies.StudyResult: (
        "out study data report shortened conclusion claims own_claims results notes"
    ),
    studies.Claim: "claim verdict evidence",
    studies.NetworkResult: (
        "model kind depth parameters steps split protocol train_error error response paper_error "
        "learnt paper_source trials curve responses gradients initial_gradients"
    ),
    studies.Trial: "run seed train_error train_images error images response",
    studies.Point: "step train_error error",
}


def documented(page):
    """Return every name that a page of the manual shows as code."""
    return set(re.findall(r"`([^`\n]+)`", text_of(ROOT / "docs" / page)))


def flags_of(name):
    """Return the long options that a command takes."""
    flags = set()
    for parameter in typer.main.get_command(app).commands[name].params:
        flags.update(flag for flag in parameter.opts if flag.startswith("--"))
    return flags


@pytest.mark.parametrize("name", SURFACE)
def test_keywords_and_flags(name):
    command = SURFACE[name]
    positional, options = command.positional.split(), command.options.split()
    parameters = list(inspect.signature(getattr(resnetkit, name)).parameters)
    assert parameters[: len(positional)] == positional
    assert set(parameters) == {*positional, *options, *command.other_keywords.split()}

    options += [*HARDWARE.split(), "json", "version"]
    assert flags_of(name) == {"--" + option.replace("_", "-") for option in options}
    assert flags_of(name) <= documented("reference.md")


def test_the_reference_shows_no_flag_that_the_commands_lack():
    shown = {name for name in documented("reference.md") if re.fullmatch(r"--[\w-]+", name)}
    assert shown == set().union(*map(flags_of, SURFACE))


@pytest.mark.parametrize("kind", KEYS)
def test_json_keys(kind):
    fields = {field.name for field in dataclasses.fields(kind)}
    assert set(KEYS[kind].split()) <= fields
    assert fields <= documented("reference.md")


def test_every_public_name_and_recipe_field_is_known():
    assert set(resnetkit.__all__) == {*SURFACE, "accelerate", "load", "network", "ResnetkitError"}
    assert set(registry.setting_fields()) <= documented("recipes.md")


def test_help_imports_no_torch():
    _, imports = finished(python("-X", "importtime", "-m", "resnetkit", "train", "--help"))
    assert "typer" in imports
    assert "torch" not in imports


def test_model_format_1():
    model = resnetkit.load(FIXTURES / "run-1/model.safetensors", precision="fp32")
    (answer,) = model.predict(picture(1, 1000))
    assert [entry.label for entry in answer.top] == ["b", "a"]
    assert [entry.score for entry in answer.top] == pytest.approx([0.5721, 0.4279], abs=1e-3)


def test_run_format_1_is_reported_and_scored(tmp_path):
    run, data = FIXTURES / "run-1", stored_photos(tmp_path)
    assert "fast-8-8-8" in text_of(as_json("report", run)["out"])
    scored = as_json("eval", run, data)
    assert (scored["split"], scored["images"]) == ("val", 6)


def test_an_unfinished_run_of_format_1_resumes(tmp_path):
    data = stored_photos(tmp_path)
    run = shutil.copytree(FIXTURES / "run-1-unfinished", tmp_path / "run")
    events = []
    result = resnetkit.train(data, out=run, resume=True, progress=events.append)
    steps = [event.done for event in events if event.stage == "network"]
    assert (steps[0], steps[-1], result.top1) == (10, 20, 1)


def test_a_run_from_a_later_release_is_refused(tmp_path):
    manifest = shutil.copytree(FIXTURES / "run-1", tmp_path / "run") / "run.json"
    manifest.write_text(manifest.read_text().replace('"format": 1', '"format": 99'))
    assert "run format 99" in refusal("report", "run")


def stored_answer(name, image):
    """Return the prediction of a model among the fixtures."""
    (answer,) = resnetkit.load(FIXTURES / name, precision="fp32").predict(image)
    return answer


def assert_finds(answer, objects):
    expected = [(label, pytest.approx(box, abs=4)) for label, box in sorted(objects)]
    assert sorted((detection.label, detection.box) for detection in answer.objects) == expected


def test_export_format_1():
    image = picture(1, 1000)
    expected = stored_answer("run-1", image).score
    assert stored_answer("export-1.onnx", image).score == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("name", ["detector-1.safetensors", "detector-1.onnx"])
def test_format_1_of_a_detector(name):
    image, objects = scene(1002)
    answer = stored_answer(name, image)
    assert_finds(answer, objects)
    assert all(detection.mask["size"] == [64, 80] for detection in answer.objects)


def test_format_3_of_a_detector_with_a_pyramids_options():
    image, objects = scene(1002)
    assert_finds(stored_answer("detector-3.safetensors", image), objects)


@pytest.mark.parametrize("name", ["detr-7.safetensors", "detr-7.onnx"])
def test_format_7_of_a_detr(name):
    best = stored_answer(name, scene(1002)[0]).objects[0]  # its weights are random
    assert (best.label, best.score) == ("blob", pytest.approx(0.7311, abs=1e-3))
    assert best.box == pytest.approx((0, 26.24, 45.75, 64), abs=0.1)


@pytest.mark.parametrize("name", ["semantic-7.safetensors", "semantic-7.onnx"])
def test_format_7_of_a_model_for_pixels(name):
    image, labels = pixel_helpers.scene(1002)
    expected = {label: (labels == at).sum() for at, label in enumerate(pixel_helpers.NAMES)}
    assert stored_answer(name, image).areas == pytest.approx(expected, rel=0.1)


def test_format_1_of_a_localizer():
    image, [(label, box)] = scene(1002, count=1)
    answer = stored_answer("localizer-1.safetensors", image)
    assert (answer.label, answer.objects[0].box) == (label, pytest.approx(box, abs=5))


def test_index_format_1_is_searched_and_updated(tmp_path):
    data = stored_photos(tmp_path)
    index = shutil.copytree(FIXTURES / "index-1", "index")
    (match,) = resnetkit.search(index, data / "b/3.png", top=1, precision="fp32").matches
    assert Path(match.path).match("b/3.png")
    assert match.score == pytest.approx(1, abs=0.01)
    updated = resnetkit.index(FIXTURES / "run-1", data, out=index)
    assert (updated.images, updated.added) == (30, 0)
    assert (updated.encoding, updated.dimensions) == ("vlad", 8)


def test_study_format_1_lends_its_settings_to_new_runs(tmp_path):
    data = stored_photos(tmp_path)
    folder = shutil.copytree(FIXTURES / "study-1", "study")
    result = resnetkit.study("activation", data, depths=[8], out=folder, resume=True)
    runs = [(entry.model, entry.steps) for entry in result.results]
    assert runs == [("cifar-resnet8", 2), ("cifar-preact8", 2)]


@pytest.mark.parametrize("model", ["cifar-resnet20", "cifar-resnet56", "cifar-plain20"])
def test_a_detector_starts_from_the_packaged_weights(tmp_path, model):
    data = coco(tmp_path / "boxes", scenes(4, 1))
    result = resnetkit.train(data, model=model, steps=1, set={"size": 48, "frozen_stages": 1})
    packaged = resnetkit.load(model).module.state_dict()["stem.layer.conv.weight"]
    assert weights(result.run)["body.stem.layer.conv.weight"] == packaged.tolist()


def test_an_unfinished_detector_of_format_1_goes_on_from_its_random_start(tmp_path):
    data = coco(tmp_path / "boxes", scenes(4, 1))
    options = {
        "model": "cifar-plain20",
        "steps": 2,
        "set": FEWEST | {"pretrained": False, "checkpoint_steps": 1},
    }
    unbroken = resnetkit.train(data, **options)
    assert resnetkit.info(unbroken.run).origin.endswith("from random weights")
    with pytest.raises(Crash):
        resnetkit.train(data, **options, out="run", progress=stop_at("network", 1))
    for name, added_key in (("recipe.json", "pretrained"), ("run.json", "contents")):
        stored = json.loads(Path("run", name).read_text())
        del stored[added_key]
        if name == "run.json":
            stored["format"] = 1
        Path("run", name).write_text(json.dumps(stored))
    Path("run/division.json").unlink()
    assert weights(resnetkit.train(data, out="run", resume=True).run) == weights(unbroken.run)


@pytest.mark.parametrize("name", ["run-2", "run-2/model.safetensors", "export-5.onnx"])
def test_run_format_2_and_model_format_5_know_their_training_images(tmp_path, name):
    source = FIXTURES / name
    model = source if source.is_dir() else shutil.copy(source, f"copy{source.suffix}")
    pairs = [(picture(0, seed), "a") for seed in range(15)]
    pairs += [(picture(1, seed), "b") for seed in range(15)]
    scored = resnetkit.eval(model, pairs)
    assert (scored.images, scored.top1) == (len(held_out(FIXTURES / "run-2")), 1)


def test_run_format_2_is_reported():
    assert "fast-8-8-8" in text_of(as_json("report", FIXTURES / "run-2")["out"])


def test_the_seal_of_format_1_marks_predictions():
    assert "came from `predict`" in refusal("eval", FIXTURES / "run-2", FIXTURES / "sorted-1")


def test_a_run_that_knows_classes_by_number_is_scored_beside_a_label_map(tmp_path):
    images = class_folders(tmp_path / "data", {"x": 15, "y": 15}).glob("*/*")
    table = tmp_path / "train.csv"
    table.write_text(
        "image,label\n" + "".join(f"{path},{'xy'.index(path.parent.name)}\n" for path in images)
    )
    options = {**TINY, "steps": 6, "batch_size": 8, "set": {"checkpoint_steps": 2}}
    unbroken = resnetkit.train(table, **options)
    with pytest.raises(Crash):
        resnetkit.train(table, **options, out="run", progress=stop_at("network", 3))
    Path("label_map.json").write_text('{"0": "rust", "1": "blight"}')
    assert resnetkit.check(table).classes == ["blight", "rust"]
    assert "not the data that this run" in refusal("train", table, "--out", "run", "--resume")
    assert resnetkit.eval(unbroken.run, table).confusion == unbroken.confusion
