"""Detectors, masks and localizers, end to end through the command."""

import json
import re
from collections import Counter
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from box_helpers import FEW, SMALL, WRITERS, coco, scene, scenes, voc
from helpers import (
    ROOT,
    Crash,
    as_json,
    code_blocks,
    csv_rows,
    finished,
    python,
    refusal,
    save,
    save_on_its_side,
    stop_at,
    stored_card,
    text_of,
    weights,
)
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from safetensors.torch import load_file
from tensorboard_helpers import assert_events_hold_the_history
from torchvision.ops import box_iou

import resnetkit
from resnetkit.core.progress import Reporter
from resnetkit.weights import file
from resnetkit.workflows.models import load_model

SCENES = scenes(64, 10)


@pytest.fixture(scope="module")
def boxes(tmp_path_factory):
    return coco(tmp_path_factory.mktemp("boxes"), SCENES)


@pytest.fixture(scope="module")
def detector(boxes, tmp_path_factory):
    options = ["--task", "segment", "--steps", 110, "--lr", 0.006, "--threads", 1]
    return as_json(
        "train", boxes, *SMALL, *FEW, *options, "--out", tmp_path_factory.mktemp("detector")
    )


def fine_tune(detector, data, *options):
    """Train on from `detector`, at the size that it was trained at."""
    same_size = ["--precision", "fp32", "--set", "channels=16", "--set", "size=48"]
    return as_json("train", data, "--model", detector["run"], *same_size, *FEW, *options)


def mosaic(side):
    """Return an image of `side` x `side` different scenes."""
    image = Image.new("RGB", (80 * side, 64 * side))
    for column, row in np.ndindex(side, side):
        image.paste(scene(3 * column + row)[0], (80 * column, 64 * row))
    return image


def all_objects(lines):
    """Return the objects of all the lines that `predict` printed."""
    objects = []
    for line in lines:
        objects += line["objects"]
    return objects


def overlaps(prediction, truths, scale=1):
    """Return for each true object its best IoU with a predicted object of its class."""
    best = []
    for label, box in truths:
        boxes = [answer["box"] for answer in prediction["objects"] if answer["label"] == label]
        ious = box_iou(torch.tensor(boxes).reshape(-1, 4), torch.tensor([box]) * scale)
        best.append(max(ious.flatten().tolist(), default=0))
    return best


def test_it_learns_boxes_and_masks_and_eval_agrees(detector, boxes):
    for key in ("map50", "mask_map50", "voc_11_point", "voc_all_point"):
        assert detector[key] > 0.8
    scored = as_json("eval", detector["run"], boxes, "--precision", "fp32")
    assert scored["map"] == pytest.approx(detector["map"], abs=0.01)
    stored = load_file(Path(detector["run"], "model.safetensors"))
    sizes = [tensor.numel() for key, tensor in stored.items() if key.endswith(("weight", "bias"))]
    assert as_json("info", detector["run"])["parameters"] == sum(sizes)


def test_coco_results_score_the_same_under_pycocotools(detector, boxes):
    labels = boxes / "annotations/instances_val2017.json"
    lines = as_json("predict", detector["run"], labels, "--coco", "results.json")
    lowest_score = min(answer["score"] for answer in all_objects(lines))
    assert lowest_score >= detector["operating_point"]["min_score"]
    assert {row["category_id"] for row in json.loads(text_of("results.json"))} == {0, 90}

    ours = as_json("eval", detector["run"], boxes)
    truth = COCO(labels)
    truth.dataset["info"] = {}
    for annotation in truth.anns.values():
        annotation |= {"area": 100, "iscrowd": 0}
    for kind, keys in (("bbox", ("map", "map50")), ("segm", ("mask_map", "mask_map50"))):
        scorer = COCOeval(truth, truth.loadRes("results.json"), kind)
        scorer.evaluate()
        scorer.accumulate()
        scorer.summarize()
        assert [ours[key] for key in keys] == pytest.approx(scorer.stats[:2], abs=1e-9)


def test_a_recall_gives_one_class_a_threshold_that_predict_and_eval_obey(detector, boxes):
    label = "blob"
    result = fine_tune(detector, boxes, "--steps", 1, "--recall", f"{label}=0.9999")
    card, run = stored_card(result["run"]), result["run"]
    (target,) = card["recall_targets"]
    min_score = card["detection"]["min_score"]
    assert target["threshold"] < min_score

    def thresholded(answer):
        return answer["score"] >= (target["threshold"] if answer["label"] == label else min_score)

    lines = as_json("predict", run, boxes / "val2017", "--precision", "fp32")
    every = as_json("predict", run, boxes / "val2017", "--precision", "fp32", "--min-score", 0)
    assert all_objects(lines) == list(filter(thresholded, all_objects(every)))
    # With a minimum score that nothing reaches, only the threshold lets answers through.
    model = load_model(run, Reporter())
    strict = model.card.changed(detection=model.card.detection.changed(min_score=0.999))
    file.save(replace(model, card=strict), Path("strict.safetensors"))
    kept = as_json("predict", "strict.safetensors", boxes / "val2017", "--precision", "fp32")
    assert all_objects(kept) == [found for found in all_objects(lines) if found["label"] == label]
    assert all_objects(kept)

    hits = 0
    for line, (_, truths) in zip(lines, SCENES["val"].values(), strict=True):
        hits += sum(iou >= 0.5 for iou in overlaps(line, truths))
    scored = as_json("eval", run, boxes, "--precision", "fp32")
    assert scored["misses_per_image"] == (20 - hits) / 10
    assert scored["false_alarms_per_image"] == (len(all_objects(lines)) - hits) / 10
    targets = {score["label"]: score["target_recall"] for score in scored["per_class"]}
    assert targets == {"gem": None, label: 0.9999}
    rows = csv_rows(Path(run, "predictions.csv"))
    cells = {(cell["label"], cell["predicted"]): cell["images"] for cell in scored["confusion"]}
    assert Counter((row["label"], row["predicted"]) for row in rows) == cells

    assert "The classes are" in refusal("train", boxes, *SMALL, "--recall", "unicorn=0.9")
    localize = ["--task", "localize", "--recall", f"{label}=0.9"]
    assert "Leave out --recall" in refusal("train", boxes, "--model=cifar-resnet8", *localize)


def test_predict_counts_at_the_stored_minimum_score_and_eval_says_what_that_finds(detector, boxes):
    point = as_json("eval", detector["run"], boxes, "--precision", "fp32")["operating_point"]
    assert point["min_score"] == as_json("info", detector["run"])["detection"]["min_score"]

    lines = as_json("predict", detector["run"], boxes / "val2017", "--precision", "fp32")
    hits = 0
    for line, (_, truths) in zip(lines, SCENES["val"].values(), strict=True):
        assert line["counts"] == Counter(answer["label"] for answer in line["objects"])
        hits += sum(iou >= 0.5 for iou in overlaps(line, truths))
    assert (point["recall"], point["precision"]) == (hits / 20, hits / len(all_objects(lines)))

    page = re.sub("<.*?>", "", text_of(detector["report"]))
    headline = f"It finds {detector['operating_point']['recall']:.0%} of the objects"
    assert page.index(headline) < page.index("mAP@.5")


@pytest.mark.parametrize("wrong", ["val", "test"])
def test_the_minimum_score_is_chosen_on_validation_images_and_never_on_test_images(
    tmp_path, detector, wrong
):
    """Labels that no answer matches give no minimum score."""
    splits = {"train": SCENES["train"], "val": {"v": scene(1002)}, "test": {"t": scene(1003)}}
    for name, (image, _) in splits[wrong].items():
        splits[wrong][name] = image, [("gem", (0, 0, 4, 4))]
    result = fine_tune(detector, voc(tmp_path / "data", splits), "--steps", 1, "--lr", 1e-9)
    has_min_score = "min_score" in stored_card(result["run"])["detection"]
    assert has_min_score == (wrong == "test")


def test_coco_results_take_the_category_ids_of_the_file_that_lists_the_images(tmp_path, detector):
    labels = coco(tmp_path / "other", scenes(0, 4)) / "annotations/instances_val2017.json"
    only_gems = json.loads(labels.read_text()) | {"categories": [{"id": 90, "name": "gem"}]}
    labels.write_text(json.dumps(only_gems))
    lines = as_json("predict", detector["run"], labels, "--coco", "all.json", "--min-score", 0.3)
    expected = [(90, answer["score"]) for answer in all_objects(lines) if answer["label"] == "gem"]
    assert expected
    assert [
        (row["category_id"], row["score"]) for row in json.loads(text_of("all.json"))
    ] == expected


def test_a_model_with_masks_is_scored_on_data_that_has_only_boxes(tmp_path, detector):
    result = as_json("eval", detector["run"], voc(tmp_path / "data", scenes(0, 4)))
    assert result["map50"] > 0.7
    assert result["mask_map"] is None


def test_the_three_formats_train_the_same_detector(tmp_path):
    scores = {}
    for name, write in WRITERS.items():
        data = write(tmp_path / name, scenes(4, 2))
        result = as_json("train", data, *SMALL, *FEW, "--steps", 2, "--out", f"run-{name}")
        scores[name] = result["per_class"]
    assert weights("run-voc") == weights("run-coco") == weights("run-yolo")
    assert scores["voc"] == scores["coco"] == scores["yolo"]


def test_boxes_are_in_the_upright_originals_pixels(tmp_path, detector):
    image, truths = SCENES["val"]["s1002"]
    save_on_its_side(image.resize((1600, 1280)), tmp_path / "new/=big.jpg")
    save(scene(5, count=0)[0], tmp_path / "new/empty.png")
    big, empty = as_json("predict", detector["run"], "new", "--draw", "drawn", "--csv", "all.csv")
    assert min(overlaps(big, truths, 20)) > 0.6
    assert big["objects"][0]["mask"]["size"] == [1280, 1600]
    assert Image.open(big["drawing"]).size == (1600, 1280)
    assert (empty["objects"], empty["label"]) == ([], None)
    assert "--min-score" in resnetkit.predict(detector["run"], "new/empty.png").notes[0]

    rows_of_big = csv_rows("all.csv")[:-1]
    assert [float(row["x2"]) for row in rows_of_big] == [
        answer["box"][2] for answer in big["objects"]
    ]
    (from_array,) = resnetkit.load(detector["run"]).predict(np.asarray(image))
    assert min(overlaps(asdict(from_array), truths)) > 0.6


def test_each_option_of_appendix_b_changes_the_answer_and_keeps_it_right(detector, boxes):
    other = fine_tune(detector, boxes, "--task", "segment", "--steps", 2, "--lr", 1e-4)
    path = boxes / "val2017/s1002.png"
    _, truths = SCENES["val"]["s1002"]
    (plain,) = as_json("predict", detector["run"], path, "--min-score", 0.2)
    for options in (["--refine"], ["--protocol", "multi-scale"], ["--ensemble", other["run"]]):
        (answer,) = as_json("predict", detector["run"], path, "--min-score", 0.2, *options)
        assert answer["objects"] != plain["objects"]
        assert min(overlaps(answer, truths)) > 0.5


def test_the_papers_detector_keeps_batchnorm_fixed(tmp_path, trained):
    data = voc(tmp_path / "data", scenes(4, 2))
    settings = {"size": 48, "context": True, "region_size": 4, "evaluations": 2}
    result = resnetkit.train(data, recipe="paper", model=trained.run, steps=2, lr=0.1, set=settings)
    before = load_file(Path(trained.run, "model.safetensors"))
    after = load_file(Path(result.run, "model.safetensors"))

    def direction(tensor):  # since each tensor may be rescaled as a whole
        return F.normalize(tensor.flatten().float(), dim=0)

    backbone = [key for key in before if key.startswith(("stem", "stages"))]
    changed = []
    for key in backbone:
        if not direction(before[key]).allclose(direction(after[f"body.{key}"]), atol=1e-6, rtol=0):
            changed.append(key)
    assert changed
    assert changed == [key for key in backbone if re.match(r"stages.conv[34].*conv.weight", key)]
    detection = resnetkit.info(result.run).detection
    assert (detection.design, detection.proposals, detection.nms) == ("conv4", 300, 0.3)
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
    if task == "segment":
        settings["window"] = 32
    options = {"model": "cifar-resnet8", "task": task, "steps": 5, "batch_size": 2, "set": settings}
    resnetkit.train(coco(tmp_path / "data", splits), out="unbroken", **options)
    with pytest.raises(Crash):
        resnetkit.train("data", out="run", **options, tensorboard=True, progress=stop_at(stage, 3))
    resnetkit.train("data", out="run", resume=True)
    assert weights("run") == weights("unbroken")
    assert_events_hold_the_history("run")


def test_a_detector_is_the_average_of_its_weights(tmp_path):
    data = coco(tmp_path / "data", scenes(4, 1))
    settings = {"channels": 8, "size": 40, "schedule": "cuts", "cuts": "", "warmup": 0}

    def trained(steps, averaging):
        given = settings | {"averaging": averaging}
        run = resnetkit.train(data, model="cifar-resnet8", steps=steps, set=given).run
        return torch.tensor(weights(run)["siblings.scores.weight"])

    first, second, third = (trained(steps, 0) for steps in (1, 2, 3))
    torch.testing.assert_close(trained(3, 2 / 3), first / 4 + second / 4 + third / 2)


def test_a_localizer_learns_classes_and_boxes(tmp_path):
    data = voc(tmp_path / "data", scenes(48, 10, count=1))
    options = ["--task", "localize", "--steps", 60, "--lr", 0.004, "--set", "region_size=16"]
    result = as_json("train", data, *SMALL, *options)
    assert max(result[key] for key in ("top5_error", "true_class_error", "rpn_error")) <= 0.2

    validation_images = sorted(data.glob("JPEGImages/s100?.png"))
    guesses = as_json("predict", result["run"], *validation_images, "--top", 1)
    ious = [overlaps(guess, scene(seed, 1)[1])[0] for seed, guess in enumerate(guesses, 1000)]
    assert np.mean(np.array(ious) > 0.5) >= 0.7

    misplaced = {}
    for name, (image, [(label, _)]) in scenes(0, 3, 1)["val"].items():
        misplaced[name] = image, [(label, (0, 0, 9, 9))]
    wrong_boxes = voc(tmp_path / "wrong", {"val": misplaced})
    assert as_json("eval", result["run"], wrong_boxes)["top5_error"] == 1
    assert "do not export" in refusal("export", result["run"], "--out", "model.onnx")


def test_one_class_can_be_picked_out(tmp_path):
    data = voc(tmp_path / "data", scenes(4, 4))
    result = as_json("train", data, *SMALL, *FEW, "--steps", 1, "--set", "classes=gem")
    assert [score["label"] for score in result["per_class"]] == ["gem"]
    assert "'blob', 'gem'" in refusal("train", data, "--set", "classes=germ", *SMALL)


@pytest.mark.pages
def test_the_report_pictures_misses_and_false_alarms(tmp_path, detector):
    image, (labelled, (unlabelled_class, _)) = SCENES["val"]["s1002"]
    wrong = {"val": {"&lt;i&gt;": (image, [labelled, ("blob", (36, 50, 44, 62))])}}
    as_json("eval", detector["run"], coco(tmp_path / "wrong", wrong), "--report", "page.html")
    page = text_of("page.html")

    def section(name):
        return page.split(f'id="{name}"')[1].split("<h2")[0]

    assert section("misses").count("<figure>") == 1
    assert "<b>blob</b>" in section("misses")
    assert "&amp;lt;i" in section("misses")
    assert f"<b>{unlabelled_class}</b>" in section("false-alarms")
    assert "matching no labelled box" in section("false-alarms")
    assert 'alt="precision against recall"' in page


def assert_same_objects(actual, expected):
    for answer, reference in zip(actual.objects, expected.objects, strict=True):
        assert answer.label == reference.label
        assert answer.score == pytest.approx(reference.score, abs=0.05)
        assert answer.box == pytest.approx(reference.box, abs=0.05)


def test_the_export_gives_the_same_objects_at_any_size(tmp_path, detector):
    assert as_json("export", detector["run"], "--out", "model.onnx")["agreement"] > 0.95
    image = SCENES["val"]["s1002"][0]
    images = {
        "plain": image,
        "tall": image.resize((333, 517)),
        "strip": image.resize((900, 31)),
        "blank": Image.new("RGB", (1, 1)),
        "no objects": scene(5, 0)[0],
        "busy": mosaic(2),
        "tiled": mosaic(3),
    }

    def predictions(model, backend):
        loaded = resnetkit.load(model, precision="fp32", backend=backend)
        return dict(zip(images, loaded.predict(list(images.values()), min_score=0.3), strict=True))

    on_torch = predictions(detector["run"], "torch")
    by_default = predictions(detector["run"], "auto")
    exported = predictions("model.onnx", "auto")
    assert on_torch["plain"].objects
    assert not exported["no objects"].objects
    assert on_torch["tiled"].tiles == exported["tiled"].tiles == 20
    for name in images:
        assert_same_objects(exported[name], on_torch[name])
        if name != "blank":  # all its anchors tie, and Winograd's rounding orders them differently
            assert_same_objects(exported[name], by_default[name])

    save(image, tmp_path / "a.png")
    assert "runs alone" in refusal("predict", "model.onnx", "a.png", "--refine")
    example = code_blocks(ROOT / "docs/deployment.md", "python")[-1]
    printed = finished(python("-c", example, "model.onnx", "a.png"))[0].splitlines()
    best = on_torch["plain"].objects[0]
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
    options = ["--task", "segment", "--steps", 1, "--lr", 1e-9, "--set", "context=true"]
    widened = fine_tune(detector, boxes, *options)
    assert as_json("info", widened["run"])["detection"]["context"]
    assert widened["map"] == pytest.approx(detector["map"], abs=0.005)
