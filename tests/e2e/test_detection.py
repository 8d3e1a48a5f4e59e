"""Detectors, masks and localizers, end to end through the command."""

import contextlib
import csv
import io
import json
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from box_helpers import FEW, SMALL, WRITERS, coco, scene, scenes, voc
from helpers import Crash, as_json, finished, python, refusal, save, stop_at, weights
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from safetensors import safe_open
from safetensors.torch import load_file
from tensorboard_helpers import assert_events_hold_the_history
from torchvision.ops import box_iou

import resnetkit

SCENES = scenes(64, 10)
DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture(scope="module")
def boxes(tmp_path_factory):
    return coco(tmp_path_factory.mktemp("boxes"), SCENES)


@pytest.fixture(scope="module")
def detector(boxes, tmp_path_factory):
    options = ["--task", "segment", "--steps", 110, "--lr", 0.006, "--threads", 1]
    return as_json(
        "train", boxes, *SMALL, *FEW, *options, "--out", tmp_path_factory.mktemp("detector")
    )


def overlaps(prediction, objects, scale=1):
    """For each true object, the best IoU among the finds of its class."""
    found = [
        [one["box"] for one in prediction["objects"] if one["label"] == label]
        for label, _ in objects
    ]
    pairs = zip(found, objects, strict=True)
    return [
        float(box_iou(torch.tensor(own), torch.tensor([box]) * scale).max()) if own else 0
        for own, (_, box) in pairs
    ]


def test_it_learns_boxes_and_masks_and_eval_agrees(detector, boxes):
    assert (
        min(detector[key] for key in ("map50", "mask_map50", "voc_11_point", "voc_all_point")) > 0.8
    )
    assert as_json("eval", detector["run"], boxes, "--precision", "fp32")["map"] == pytest.approx(
        detector["map"], abs=0.01
    )
    described = as_json("info", detector["run"])
    stored = load_file(Path(detector["run"], "model.safetensors"))
    assert described["parameters"] == sum(
        v.numel() for key, v in stored.items() if key.endswith(("weight", "bias"))
    )


def test_coco_results_score_the_same_under_pycocotools(detector, boxes):
    labels = boxes / "annotations/instances_val2017.json"
    lines = as_json("predict", detector["run"], labels, "--coco", "results.json")
    assert (
        min(one["score"] for line in lines for one in line["objects"])
        >= detector["operating_point"]["min_score"]
    )
    ours = as_json("eval", detector["run"], boxes)
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO(labels)
        truth.dataset["info"] = {}
        for annotation in truth.anns.values():
            annotation |= {"area": 100, "iscrowd": 0}
        for kind, prefix in (("bbox", ""), ("segm", "mask_")):
            scorer = COCOeval(truth, truth.loadRes("results.json"), kind)
            scorer.evaluate(), scorer.accumulate(), scorer.summarize()
            assert [ours[prefix + "map"], ours[prefix + "map50"]] == pytest.approx(
                scorer.stats[:2], abs=1e-9
            )
    assert {row["category_id"] for row in json.loads(Path("results.json").read_text())} == {0, 90}


def test_predict_counts_at_the_stored_minimum_score_and_eval_says_what_that_finds(detector, boxes):
    point = as_json("eval", detector["run"], boxes, "--precision", "fp32")["operating_point"]
    assert point["min_score"] == as_json("info", detector["run"])["detection"]["min_score"]
    lines = as_json("predict", detector["run"], boxes / "val2017", "--precision", "fp32")
    truths = [objects for _, objects in SCENES["val"].values()]
    hits = sum(
        iou >= 0.5 for line, own in zip(lines, truths, strict=True) for iou in overlaps(line, own)
    )
    found = sum(sum(line["counts"].values()) for line in lines)
    assert (point["recall"], point["precision"]) == (hits / 20, hits / found)
    assert [line["counts"] for line in lines] == [
        Counter(one["label"] for one in line["objects"]) for line in lines
    ]
    page = re.sub("<.*?>", "", Path(detector["report"]).read_text(encoding="utf-8"))
    assert (
        0
        < page.index(f"It finds {detector['operating_point']['recall']:.0%} of the objects")
        < page.index("mAP@.5")
    )


@pytest.mark.parametrize("wrong", ["val", "test"])
def test_the_minimum_score_is_chosen_on_validation_images_and_never_on_test_images(
    tmp_path, detector, wrong
):
    """Labels that no answer matches give no minimum score."""
    splits = {"train": SCENES["train"], "val": {"v": scene(1002)}, "test": {"t": scene(1003)}}
    splits[wrong] = {
        name: (image, [("gem", (0, 0, 4, 4))]) for name, (image, _) in splits[wrong].items()
    }
    options = [*SMALL[2:], *FEW, "--model", detector["run"], "--steps", 1, "--lr", 1e-9]
    result = as_json("train", voc(tmp_path / "data", splits), *options)
    with safe_open(Path(result["run"], "model.safetensors"), "pt") as file:
        stored = json.loads(file.metadata()["resnetkit"])
    assert (stored["card"]["detection"]["min_score"] is not None) == (wrong == "test")


def test_coco_results_take_the_category_ids_of_the_file_that_lists_the_images(tmp_path, detector):
    labels = coco(tmp_path / "other", scenes(0, 4)) / "annotations/instances_val2017.json"
    labels.write_text(
        json.dumps(json.loads(labels.read_text()) | {"categories": [{"id": 90, "name": "gem"}]})
    )
    lines = as_json(
        "predict", detector["run"], labels, "--coco", "results.json", "--min-score", 0.3
    )
    gems = [one["score"] for line in lines for one in line["objects"] if one["label"] == "gem"]
    rows = json.loads(Path("results.json").read_text())
    assert (
        [(row["category_id"], row["score"]) for row in rows]
        == [(90, score) for score in gems]
        != []
    )


def test_a_model_with_masks_is_scored_on_data_that_has_only_boxes(tmp_path, detector):
    result = as_json("eval", detector["run"], voc(tmp_path / "data", scenes(0, 4)))
    assert (result["map50"] > 0.7, result["mask_map"]) == (True, None)


def test_the_three_formats_train_the_same_detector(tmp_path):
    results = [
        as_json(
            "train",
            write(tmp_path / name, scenes(4, 2)),
            *SMALL,
            *FEW,
            "--steps",
            2,
            "--out",
            f"run-{name}",
        )
        for name, write in WRITERS.items()
    ]
    assert weights("run-voc") == weights("run-coco") == weights("run-yolo")
    assert results[0]["per_class"] == results[1]["per_class"] == results[2]["per_class"]


def test_boxes_are_in_the_upright_originals_pixels(tmp_path, detector):
    image, objects = SCENES["val"]["s1002"]
    exif = Image.Exif()
    exif[0x0112] = 6
    save(
        image.resize((1600, 1280)).transpose(Image.Transpose.ROTATE_90),
        tmp_path / "new/=big.jpg",
        exif=exif,
    )
    save(scene(5, count=0)[0], tmp_path / "new/empty.png")
    big, empty = as_json(
        "predict", detector["run"], "new", "--draw", "drawn", "--csv", "objects.csv"
    )
    assert min(overlaps(big, objects, 20)) > 0.6
    assert big["objects"][0]["mask"]["size"] == [1280, 1600]
    assert (empty["objects"], empty["label"], Image.open(big["drawing"]).size) == (
        [],
        None,
        (1600, 1280),
    )
    assert "--min-score" in resnetkit.predict(detector["run"], "new/empty.png").notes[0]
    rows = list(csv.DictReader(Path("objects.csv").read_text(encoding="utf-8-sig").splitlines()))
    assert [float(row["x2"]) for row in rows[:-1]] == [one["box"][2] for one in big["objects"]]
    (loaded,) = resnetkit.load(detector["run"]).predict(np.asarray(image))
    assert min(overlaps({"objects": list(map(vars, loaded.objects))}, objects)) > 0.6


def test_each_option_of_appendix_b_changes_the_answer_and_keeps_it_right(tmp_path, detector, boxes):
    other = as_json(
        "train",
        boxes,
        *FEW,
        *SMALL[2:],
        "--model",
        detector["run"],
        "--task",
        "segment",
        "--steps",
        2,
        "--lr",
        1e-4,
    )
    path, objects = boxes / "val2017/s1002.png", SCENES["val"]["s1002"][1]
    (plain,) = as_json("predict", detector["run"], path, "--min-score", 0.2)
    for options in (["--refine"], ["--protocol", "multi-scale"], ["--ensemble", other["run"]]):
        (answer,) = as_json("predict", detector["run"], path, "--min-score", 0.2, *options)
        assert answer["objects"] != plain["objects"]
        assert min(overlaps(answer, objects)) > 0.5


def test_the_papers_detector_keeps_batchnorm_fixed(tmp_path, trained):
    data = voc(tmp_path / "data", scenes(4, 2))
    options = [
        "--recipe",
        "paper",
        "--model",
        trained.run,
        "--steps",
        2,
        "--set",
        "size=48",
        "--set",
        "context=true",
    ]
    options += ["--lr", 0.1]
    result = as_json("train", data, *options, "--set", "region_size=4", "--set", "evaluations=2")
    before, after = (
        load_file(Path(run, "model.safetensors")) for run in (trained.run, result["run"])
    )
    # Each tensor may be rescaled as a whole.
    units = {
        key: [F.normalize(v.flatten().float(), dim=0) for v in (value, after[f"body.{key}"])]
        for key, value in before.items()
        if key.startswith("st")
    }
    same = {key: torch.allclose(*pair, atol=1e-6, rtol=0) for key, pair in units.items()}
    assert [key for key in same if not same[key]] == [
        key for key in same if re.match(r"stages.conv[34].*conv.weight", key)
    ]
    settings = as_json("info", result["run"])["detection"]
    assert (settings["design"], settings["proposals"], settings["nms"]) == ("conv4", 300, 0.3)
    assert after["siblings.scores.weight"].shape == (3, 2 * 64)


@pytest.mark.parametrize(("task", "stage"), [("segment", "network"), ("localize", "r-cnn")])
def test_a_resumed_run_equals_an_unbroken_one_even_through_batches_with_no_objects(
    tmp_path, task, stage
):
    splits = scenes(2, 2)
    splits["train"] |= {f"empty{seed}": scene(seed, count=0) for seed in range(10, 18)}
    settings = {
        "channels": 8,
        "size": 40,
        "proposals": 8,
        "regions": 4,
        "region_size": 8,
        "checkpoint_steps": 2,
    }
    settings |= {"window": 32} if task == "segment" else {}
    options = {"model": "cifar-resnet8", "task": task, "steps": 5, "batch_size": 2, "set": settings}
    resnetkit.train(coco(tmp_path / "data", splits), out="unbroken", **options)
    with pytest.raises(Crash):
        resnetkit.train("data", out="run", **options, tensorboard=True, progress=stop_at(stage, 3))
    resnetkit.train("data", out="run", resume=True)
    assert weights("run") == weights("unbroken")
    assert_events_hold_the_history("run")


def test_a_localizer_learns_classes_and_boxes(tmp_path):
    data = voc(tmp_path / "data", scenes(48, 10, count=1))
    options = ["--task", "localize", "--steps", 60, "--lr", 0.004, "--set", "region_size=16"]
    result = as_json("train", data, *SMALL, *options)
    assert max(result[key] for key in ("top5_error", "true_class_error", "rpn_error")) <= 0.2
    guesses = as_json(
        "predict", result["run"], *sorted(data.glob("JPEGImages/s100?.png")), "--top", 1
    )
    assert (
        np.mean(
            [overlaps(guess, scene(1000 + at, 1)[1])[0] > 0.5 for at, guess in enumerate(guesses)]
        )
        >= 0.7
    )
    swapped = {
        "val": {
            name: (image, [(label, (0, 0, 9, 9))])
            for name, (image, [(label, _)]) in scenes(0, 3, 1)["val"].items()
        }
    }
    assert as_json("eval", result["run"], voc(tmp_path / "wrong", swapped))["top5_error"] == 1
    assert "do not export" in refusal("export", result["run"], "--out", "model.onnx")


def test_one_class_can_be_picked_out(tmp_path):
    result = as_json(
        "train",
        voc(tmp_path / "data", scenes(4, 4)),
        *SMALL,
        *FEW,
        "--steps",
        1,
        "--set",
        "classes=gem",
    )
    assert [score["label"] for score in result["per_class"]] == ["gem"]
    assert "'blob', 'gem'" in refusal("train", "data", "--set", "classes=germ", *SMALL)


@pytest.mark.pages
def test_the_report_pictures_misses_and_false_alarms(tmp_path, detector):
    image, objects = SCENES["val"]["s1002"]
    wrong = {"val": {"&lt;i&gt;": (image, [objects[0], ("blob", (36, 50, 44, 62))])}}
    as_json("eval", detector["run"], coco(tmp_path / "wrong", wrong), "--report", "page.html")
    page = Path("page.html").read_text(encoding="utf-8")
    misses, alarms = (
        page.split(f'id="{name}"')[1].split("<h2")[0] for name in ("misses", "false-alarms")
    )
    assert (misses.count("<figure>"), "<b>blob</b>" in misses, "&amp;lt;i" in misses) == (
        1,
        True,
        True,
    )
    assert (f"<b>{objects[1][0]}</b>" in alarms, "matching no labelled box" in alarms) == (
        True,
        True,
    )
    assert 'alt="precision against recall"' in page


def test_the_export_gives_the_same_objects_at_any_size(tmp_path, detector):
    assert as_json("export", detector["run"], "--out", "model.onnx")["agreement"] > 0.95
    image = SCENES["val"]["s1002"][0]
    busy = Image.fromarray(
        np.block([[[np.asarray(scene(3 * x + y)[0])] for x in range(2)] for y in range(2)])
    )
    images = [
        image,
        image.resize((333, 517)),
        image.resize((900, 31)),
        Image.new("RGB", (1, 1)),
        scene(5, 0)[0],
        busy,
    ]
    images.append(
        Image.fromarray(
            np.block([[[np.asarray(scene(3 * x + y)[0])] for x in range(3)] for y in range(3)])
        )
    )
    source, default, export = (
        resnetkit.load(model, precision="fp32", backend=backend).predict(images, min_score=0.3)
        for model, backend in (
            (detector["run"], "torch"),
            (detector["run"], "auto"),
            ("model.onnx", "auto"),
        )
    )
    assert source[0].objects and not export[4].objects
    assert source[-1].tiles == export[-1].tiles == 20
    pairs = list(zip(source, export, strict=True))
    # Every anchor of the blank image ties, and Winograd's rounding breaks the ties in another order.
    pairs += [pair for index, pair in enumerate(zip(default, export, strict=True)) if index != 3]
    for expected, own in pairs:
        assert [
            (o.label, pytest.approx([o.score, *o.box], abs=0.05)) for o in expected.objects
        ] == [(o.label, [o.score, *o.box]) for o in own.objects]
    assert "runs alone" in refusal(
        "predict", "model.onnx", save(image, tmp_path / "a.png"), "--refine"
    )
    example = re.findall(r"```python\n(.*?)```", (DOCS / "deployment.md").read_text(), re.DOTALL)[-1]
    printed = finished(python("-c", example, "model.onnx", "a.png"))[0].splitlines()
    best = source[0].objects[0]
    assert printed[0] == f"{best.label} {best.score:.2f} {[round(x) for x in best.box]}"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("train BOXES --recipe fast", "finetune, paper"),
        ("train BOXES --set mixup=1", "setting for classifiers"),
        ("train PHOTOS --set nms=0.4", "setting for boxes"),
        ("train BOXES --model cifar-resnet8 --set anchor_sizes=8,16", "multiple of"),
        ("train BOXES --model cifar-resnet8 --set levels=4", "has 3 stages"),
        (
            "train BOXES --model cifar-resnet8 --recipe paper --set box_convs=2",
            "only for design=pyramid",
        ),
        ("train BOXES --model fast-8-8-8", "cannot be a backbone"),
        ("train PHOTOS --model DETECTOR", "needs a classifier"),
        ("index DETECTOR PHOTOS --out index", "needs a classifier"),
        ("eval DETECTOR PHOTOS", "needs boxes"),
        ("eval CLASSIFIER BOXES", "has boxes"),
        ("eval DETECTOR BOXES --protocol dense", "multi-scale"),
        ("eval DETECTOR BOXES --ensemble CLASSIFIER", "cannot mix"),
        ("predict CLASSIFIER PHOTOS --draw drawn", "is a classifier"),
        ("predict DETECTOR PHOTOS --maps maps", "--draw"),
        ("export DETECTOR --out model.onnx --int8 --data BOXES", "for classifiers"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(
    tmp_path, detector, boxes, trained, photos, arguments, cause
):
    names = {
        "BOXES": boxes,
        "PHOTOS": photos,
        "DETECTOR": detector["run"],
        "CLASSIFIER": trained.run,
    }
    assert cause in refusal(*(names.get(word, word) for word in arguments.split()))
    assert not list(tmp_path.iterdir())


def test_context_added_to_a_trained_detector_starts_with_its_answers(boxes, detector):
    options = [
        *SMALL[2:],
        *FEW,
        "--task",
        "segment",
        "--steps",
        1,
        "--lr",
        1e-9,
        "--set",
        "context=true",
    ]
    widened = as_json("train", boxes, "--model", detector["run"], *options)
    assert as_json("info", widened["run"])["detection"]["context"]
    assert widened["map"] == pytest.approx(detector["map"], abs=0.005)
