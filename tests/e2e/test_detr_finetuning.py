"""Fine-tuning a DETR, and the trial that chooses it or Faster R-CNN.

The tiny DETR here puts every query's box in one place, so it suits only objects that are there.
"""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from box_helpers import COLOURS, NAMES, coco, outline, scene, scenes
from helpers import FIXTURES, Crash, model_file, refusal, stop_at, stored_card, weights
from PIL import Image, ImageDraw
from serving_helpers import batcher_of, encoded, files, serving

import resnetkit
from resnetkit.cli.text import as_text
from resnetkit.core.progress import Reporter
from resnetkit.data.dataset import LabelKind, Split
from resnetkit.data.objects import Objects
from resnetkit.data.opening import open_dataset
from resnetkit.models.detection.pooling import box_means
from resnetkit.tasks.detection import detr_trial, mosaics, probing, recipes, trainer
from resnetkit.weights import catalogue, file
from resnetkit.workflows.models import load_model

BOX = (20, 16, 60, 48)  # the middle half of a scene, each way
SMALL = {"size": 64, "channels": 32, "checkpoint_steps": 10}


def centred_scene(seed):
    """A scene with an object in `BOX`. Every third has none."""
    image, _ = scene(seed, count=0)
    if seed % 3 == len(NAMES):
        return image, []
    label = seed % 3
    ImageDraw.Draw(image).polygon(outline(NAMES[label], BOX), COLOURS[label])
    return image, [(NAMES[label], BOX)]


def centred_data(root, train=12, first_seed=0):
    seeds = {"train": range(first_seed, first_seed + train), "val": range(999, 1005)}
    splits = {}
    for split, split_seeds in seeds.items():
        splits[split] = {f"s{seed}": centred_scene(seed) for seed in split_seeds}
    return coco(Path(root), splits)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds the DETR, a classifier for its crops, and the data."""
    folder = tmp_path_factory.mktemp("detr")
    detr = load_model(FIXTURES / "detr-7.safetensors", Reporter())
    for parameter in detr.network.box_layers[-1].parameters():
        torch.nn.init.zeros_(parameter)
    file.save(detr, folder / "detr.safetensors")
    model_file(folder / "classifier.safetensors")
    centred_data(folder / "data")
    return folder


def finetune(folder, **options):
    return resnetkit.train(
        folder / "data",
        task="segment",
        model=folder / "detr.safetensors",
        steps=60,
        batch_size=8,
        set=SMALL | {"crop_model": str(folder / "classifier.safetensors"), "lr": 0.01},
        **options,
    )


@pytest.fixture(scope="module")
def trained(folder):
    return finetune(folder, out=folder / "run")


def assert_knows_scenes(model):
    for seed in (2001, 2002, 2003):
        image, objects = centred_scene(seed)
        (answer,) = resnetkit.load(model).predict(image, min_score=0.5)
        assert [(detection.label, detection.box) for detection in answer.objects] == objects


def test_it_learns_the_classes_the_background_and_the_masks(folder, trained):
    assert trained.design == "detr"
    assert next(as_text(trained)).startswith("Trained new heads for DETR in ")
    assert trained.map == pytest.approx(1)
    assert trained.mask_map > 0.9  # a gem's whole box has an IoU of only 0.5 with its mask
    assert resnetkit.eval(trained.run, folder / "data").mask_map == trained.mask_map
    assert_knows_scenes(trained.run)
    rows = [layer.name for layer in resnetkit.info(trained.run).layers]
    assert rows == ["shared", "queries", "fit", "crops", "mask"]


def test_the_classes_are_also_learnt_from_the_small_objects_of_mosaics(folder, monkeypatch):
    widths = set()

    def boxes_to_crop(proposals, truth, original=probing.boxes_to_crop):
        boxes, objects = original(proposals, truth)
        true_boxes = truth.boxes[objects[objects >= 0].numpy()]
        widths.update(((true_boxes[:, 2] - true_boxes[:, 0]) / truth.size[0]).round(2).tolist())
        return boxes, objects

    monkeypatch.setattr(probing, "boxes_to_crop", boxes_to_crop)
    finetune(folder)
    assert widths == {1 / 2, 1 / 4}  # a larger grid has more objects than this DETR has queries


@pytest.mark.parametrize("stage", ["boxes of train", "crops of train"])
def test_an_image_that_breaks_in_training_is_named_and_its_mosaics_are_not(folder, stage):
    copy = shutil.copytree(folder, Path("copy"), ignore=shutil.ignore_patterns("run"))
    (broken,) = (copy / "data").rglob("s4.*")

    def progress(event):
        if event.stage == stage:
            broken.write_bytes(b"no longer an image")

    result = finetune(copy, progress=progress)
    unreadable = [problem for problem in result.problems if problem.kind == "unreadable"]
    assert [Path(problem.path).name for problem in unreadable] == [broken.name]
    assert_knows_scenes(result.run)


def test_its_stored_recipe_repeats_a_run(folder, trained):
    stored = json.loads((Path(trained.run) / "recipe.json").read_text())
    again = resnetkit.train(folder / "data", task="segment", set=stored)
    assert weights(again.run) == weights(trained.run)


def test_format_7_of_a_fine_tuned_detr():
    assert_knows_scenes(FIXTURES / "probed-detr-7.safetensors")


def test_it_exports_and_serves(folder, trained):
    assert resnetkit.export(trained.run, data=folder / "data", out="model.onnx").agreement == 1
    assert_knows_scenes("model.onnx")
    image, [(label, _)] = centred_scene(2001)
    for model in (trained.run, "model.onnx"):
        with serving(batcher_of(model)) as client:
            response = client.post("/predict", files=files(encoded(image, "PNG")))
        assert response.json()["predictions"][0]["label"] == label


@pytest.mark.parametrize("phase", ["fit", "masks", "network"])
def test_a_resumed_run_ends_with_the_same_weights(folder, trained, phase):
    with pytest.raises(Crash):
        finetune(folder, out="run", progress=stop_at(phase, 15))
    events = []
    resnetkit.train(folder / "data", out="run", resume=True, progress=events.append)
    assert weights("run") == weights(trained.run)
    assert "boxes of train" not in {event.stage for event in events}


def test_a_run_is_not_resumed_with_another_network_for_crops(folder):
    copy = shutil.copytree(folder, Path("copy"), ignore=shutil.ignore_patterns("run"))
    with pytest.raises(Crash):
        finetune(copy, out="run", progress=stop_at("fit", 15))
    model_file(copy / "classifier.safetensors", "cifar-resnet14")
    assert "no longer holds the weights" in refusal("train", copy / "data", "--out=run", "--resume")


def test_a_run_that_goes_on_keeps_what_the_probes_knew(trained):
    data = centred_data("new", train=3, first_seed=300)
    assert_knows_scenes(resnetkit.train(data, model=trained.run, steps=1).run)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--minutes", 5], "'minutes' does not apply"),
        (["--set", "tile=40"], "'tile' does not apply"),
        (["--set", "mirror=random"], "'mirror' does not apply"),
        (["--task", "detect", "--lr", "0.1"], "'lr' does not apply"),
        (["--set", "crop_model=cifar-resnet20"], "keeps the network that it has"),
        (["--set", "design=detr", "--recipe", "paper"], "are for a DETR"),
    ],
)
def test_settings_that_do_not_apply_are_refused(folder, trained, options, message):
    assert message in refusal("train", folder / "data", "--model", trained.run, *options)


# The trial


@pytest.fixture
def tiny_defaults(folder, monkeypatch):
    monkeypatch.setattr(trainer, "DETR_WEIGHTS", str(folder / "detr.safetensors"))
    monkeypatch.setattr(trainer, "CROP_MODEL", str(folder / "classifier.safetensors"))
    monkeypatch.setitem(catalogue.WEIGHTS, "resnet18", str(folder / "classifier.safetensors"))
    monkeypatch.setattr(recipes, "DETR_SIZES", (64, 64))


def planned(data, **options):
    """Start a run. Return the design that it chose, and its notes as one text."""
    notes = []

    def progress(event):
        notes.append(event.text)
        if event.stage in ("fit", "network"):
            raise Crash

    with pytest.raises(Crash):
        resnetkit.train(data, out="run", progress=progress, **options)
    return json.loads(Path("run/recipe.json").read_text())["design"], " ".join(notes)


def test_the_trial_takes_detr_where_its_boxes_fit_the_training_objects(tiny_defaults):
    splits = scenes(0, 4) | {"train": {f"s{seed}": centred_scene(seed) for seed in range(36)}}
    data = coco(Path("data"), splits)  # its validation objects lie elsewhere
    design, notes = planned(data)
    assert design == "detr"
    assert "a recall of 100%" in notes
    assert resnetkit.train(data, out="run", resume=True).map < 0.2


def test_a_recall_leaves_the_choice_to_the_trial(tiny_defaults):
    train = {f"s{seed}": centred_scene(seed) for seed in range(36)}
    val = {f"s{seed}": centred_scene(seed) for seed in range(100, 145)}
    data = coco(Path("data"), {"train": train, "val": val})
    result = resnetkit.train(data, recall={NAMES[0]: 0.9}, set={"twins": False})
    assert stored_card(result.run)["detection"]["design"] == "detr"
    (score,) = [score for score in result.per_class if score.target_recall]
    assert (score.label, score.target_recall) == (NAMES[0], 0.9)


def test_the_trial_leaves_other_objects_to_faster_rcnn(tiny_defaults):
    design, notes = planned(coco(Path("data"), scenes(36)))
    assert design == "pyramid"
    assert "That is too low" in notes


def test_a_design_leaves_out_the_trial(tiny_defaults):
    design, notes = planned(centred_data("data", 36), set={"design": "pyramid"})
    assert design == "pyramid"
    assert "DETR" not in notes


@pytest.mark.parametrize(
    ("images", "options", "reason"),
    [
        (36, {"epochs": 1}, "'epochs' is set"),
        (36, {"set": {"mirror": "random"}}, "'mirror' is set"),
        (12, {}, "there are under 32 training images"),
        (48, {}, "there are over 30 objects"),
    ],
)
def test_a_run_without_the_trial_says_why(tiny_defaults, monkeypatch, images, options, reason):
    monkeypatch.setattr(detr_trial, "MOST_OBJECTS", 30)
    design, notes = planned(centred_data("data", images), **options)
    assert design == "pyramid"
    assert f"Faster R-CNN with no trial of DETR, since {reason}" in notes


def test_a_run_that_takes_detr_needs_no_other_backbone(tiny_defaults, monkeypatch):
    monkeypatch.setitem(catalogue.WEIGHTS, "resnet18", "missing.safetensors")
    assert planned(centred_data("data", 36))[0] == "detr"


@pytest.mark.parametrize("missing", ["DETR_WEIGHTS", "CROP_MODEL"])
def test_without_its_weights_the_trial_falls_to_faster_rcnn(tiny_defaults, monkeypatch, missing):
    monkeypatch.setattr(trainer, missing, "missing.safetensors")
    design, notes = planned(centred_data("data", 36))
    assert design == "pyramid"
    assert "missing.safetensors could not be fetched" in notes


def test_too_few_images_for_a_mosaic_still_train_and_resume(folder):
    options = {"model": FIXTURES / "probed-detr-7.safetensors", "steps": 4, "out": "run"}
    data = centred_data("data", 3, first_seed=300)
    with pytest.raises(Crash):
        resnetkit.train(data, progress=stop_at("network", 2), **options)
    assert resnetkit.train(data, resume=True, **options).map == pytest.approx(1)


# Parts


def mosaics_of(data, most_objects=100):
    split = open_dataset(data, Reporter()).splits["train"]
    both = mosaics.added_to(split, 192, most_objects, seed=0)
    assert both.names[: len(split)] == split.names
    assert both.image(0) == split.image(0)
    return both.where(~both.among(split.names))


def test_a_mosaic_has_its_boxes_and_classes_on_its_objects():
    grids = mosaics_of(centred_data("data", 18))
    truths = [grids.objects[name] for name in grids.names]
    assert len(grids) == 18 // 4 + 18 // 9 + 18 // 16
    assert len(truths[4]) + len(truths[5]) == 12
    for index, truth in enumerate(truths):
        image = grids.image(index)
        assert image.size == truth.size
        centres = truth.boxes.reshape(-1, 2, 2).mean(1).round().astype(int).tolist()
        assert [image.getpixel((x, y)) for x, y in centres] == [COLOURS[i] for i in truth.labels]


def test_a_mosaic_keeps_the_shapes_of_images_and_ignores_crowds_and_tiny_objects():
    image = Image.new("RGB", (50, 100), COLOURS[0])
    wide = image.resize((100, 50))
    images = {"tall": image, "crowd": wide, "tiny": wide, "plain": wide}
    objects = {}
    for name, picture in images.items():
        boxes = np.array([[0, 0, *((4, 4) if name == "tiny" else picture.size)]], np.float32)
        labels, difficult, crowd = np.zeros(1, int), np.zeros(1, bool), np.array([name == "crowd"])
        objects[name] = Objects(picture.size, boxes, labels, difficult, crowd, (), picture.size)
    source = SimpleNamespace(image=lambda name, short_side: images[name])
    split = mosaics.added_to(Split.of_objects(objects, 1, source, LabelKind.BOXES), 80, 100, seed=0)

    truth = split.objects[split.names[4]]
    assert truth.size == (160, 80)
    counted_sides = truth.boxes[truth.counted, 2:] - truth.boxes[truth.counted, :2]
    assert sorted(counted_sides.tolist()) == [[20, 40], [80, 40]]
    is_object = (np.asarray(split.image(4)) == COLOURS[0]).all(2)
    assert is_object.sum() == 20 * 40 + 3 * 80 * 40
    for left, top, right, bottom in truth.boxes.round().astype(int):
        assert is_object[top:bottom, left:right].all()


def test_mosaics_have_a_bounded_number_of_objects(monkeypatch):
    data = coco(Path("data"), scenes(18, count=1))
    assert len(mosaics_of(data, most_objects=8)) == 18 // 4
    monkeypatch.setattr(mosaics, "OBJECTS_PER_GRID_SIZE", 9)
    grids = mosaics_of(data)
    assert [len(grids.objects[name]) for name in grids.names] == [4, 4, 9]


def test_box_means_weigh_each_cell_by_its_area_in_the_box():
    feature_map = torch.rand(1, 3, 4, 5)
    in_half_cells = feature_map[0].repeat_interleave(2, 1).repeat_interleave(2, 2)
    means = box_means(feature_map, torch.tensor([[0.5, 1, 4, 2.5]]))
    torch.testing.assert_close(means[0], in_half_cells[:, 2:5, 1:8].mean((1, 2)))


def test_a_box_in_a_crowd_is_neither_an_object_nor_background():
    boxes = np.array([[0, 0, 50, 50], [60, 0, 70, 10]], np.float32)
    crowd = np.array([True, False])
    truth = Objects((99, 99), boxes, np.zeros(2, int), np.zeros(2, bool), crowd, (), (99, 99))
    in_crowd, on_object, half_off, elsewhere = (
        [5, 5, 15, 15],
        [61, 0, 70, 10],
        [64, 0, 74, 10],
        [80, 80, 90, 90],
    )
    proposals = torch.tensor([in_crowd, on_object, half_off, elsewhere]).float()
    cropped, objects = probing.boxes_to_crop(proposals, truth)
    assert cropped.tolist() == [boxes[1].tolist(), on_object, elsewhere]
    assert objects.tolist() == [1, 1, -1]
