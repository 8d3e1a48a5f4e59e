"""The task `semantic`, from masks to a model, its scores, its outputs and its export."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    FIXTURES,
    Crash,
    as_json,
    csv_rows,
    history,
    refusal,
    resnet,
    save,
    stop_at,
    stored_card,
    text_of,
    weights,
)
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from pixel_helpers import NAMES, SMALL, class_maps, mask_folders, opened, scene
from sklearn import metrics

import resnetkit
from resnetkit.core.progress import Reporter
from resnetkit.data import masks
from resnetkit.data.pictures import mask_colours
from resnetkit.data.predicted import MASK_KEY
from resnetkit.tasks.semantic import scaling
from resnetkit.weights import file
from resnetkit.workflows.models import load_model

ENCODER = "cifar-resnet8"
STORED = FIXTURES / "semantic-7.safetensors"


def with_ignored_corner(labels):
    labels = labels.copy()
    labels[:9, :20] = 255
    return Image.fromarray(labels)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("masks")
    return mask_folders(root, {"train": 16, "val": 8}, with_ignored_corner)


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("semantic")
    return resnetkit.train(data, model=ENCODER, steps=60, lr=0.01, set=SMALL, out=out)


def class_map(prediction, classes=NAMES):
    return sum(classes.index(name) * masks.expand(rle) for name, rle in prediction.masks.items())


def test_it_learns_a_thin_class_and_reports_on_it(run):
    assert (run.task, run.split, run.images) == ("semantic", "val", 8)
    assert min(score.iou for score in run.per_class) > 0.85
    assert run.interval[0] <= run.miou <= run.interval[1]
    page = text_of(run.report)
    assert f"{run.miou:.1%}" in page and all(name in page for name in NAMES)


def test_a_report_names_every_class_that_is_never_found(data):
    model = load_model(FIXTURES / "semantic-7.safetensors", Reporter())
    classifier = model.network.decoder.classifier
    torch.nn.init.zeros_(classifier.weight)
    torch.nn.init.zeros_(classifier.bias)  # so the first class wins every tie
    file.save(model, Path("blind.safetensors"))
    resnetkit.eval("blind.safetensors", data, report="page.html")
    assert f'<b id="missed">{", ".join(NAMES[1:])}</b>' in text_of("page.html")


def test_the_figures_are_scikit_learns_for_the_masks_that_predict_writes(data):
    weak = resnetkit.train(data, model=ENCODER, steps=8, set=SMALL)
    lines = as_json("predict", weak.run, data / "val/images", "--masks", "masks")
    names = [Path(line["path"]).name for line in lines]
    assert [line["mask_file"] for line in lines] == [str(Path("masks", name)) for name in names]
    truth = np.array([Image.open(data / "val/masks" / name) for name in names])
    predicted = np.array([Image.open(line["mask_file"]) for line in lines])
    for line, labels in zip(lines, predicted, strict=True):
        assert line["areas"] == {name: (labels == at).sum() for at, name in enumerate(NAMES)}

    pixels = truth[truth != 255], predicted[truth != 255]
    for result in (weak, resnetkit.eval(weak.run, data, report="page.html")):
        assert 0.3 < result.miou < 0.95
        assert result.miou == pytest.approx(metrics.jaccard_score(*pixels, average="macro"))
        assert result.pixel_accuracy == pytest.approx(metrics.accuracy_score(*pixels))
        references = {"iou": metrics.jaccard_score, "dice": metrics.f1_score}
        for key, reference in (references | {"recall": metrics.recall_score}).items():
            figures = [getattr(score, key) for score in result.per_class]
            assert figures == pytest.approx(reference(*pixels, average=None))
        for score in result.per_class:
            assert score.iou_interval[0] <= score.iou <= score.iou_interval[1]
            assert score.dice_interval[0] <= score.dice <= score.dice_interval[1]
    assert text_of("page.html").count('class="overlays"') == 8


@pytest.mark.parametrize(
    ("model", "settings"),
    [("cifar-resnet20", {"turns": True}), ("resnet10t", {"pretrained": False, "stride": 2})],
)
def test_a_killed_run_resumes_bit_for_bit(data, model, settings):
    settings = SMALL | settings | {"checkpoint_steps": 2, "evaluations": 2}
    options = {"model": model, "steps": 5, "batch_size": 4}
    unbroken = resnetkit.train(data, **options, set=settings)
    with pytest.raises(Crash):
        resnetkit.train(data, **options, set=settings, out="run", progress=stop_at("network", 3))
    resumed = resnetkit.train(data, out="run", resume=True, set={"workers": 0})
    assert "Going on from step 2 of 5." in resumed.notes
    assert Path("run/model.safetensors").read_bytes() == (
        Path(unbroken.run, "model.safetensors").read_bytes()
    )
    assert history("run") == history(unbroken.run)


def test_a_run_whose_masks_have_changed_is_not_resumed():
    data = mask_folders(Path("data"))
    with pytest.raises(Crash):
        resnetkit.train(data, model=ENCODER, set=SMALL, out="run", progress=stop_at("network", 1))
    labels = scene(0)[1]
    labels[tuple(np.argwhere(labels == 1)[40])] = 0
    save(Image.fromarray(labels), data / "masks/0.png")
    assert "not the data that this run" in refusal("train", data, "--out", "run", "--resume")


def test_report_says_which_run_is_better(data, run):
    weak = resnetkit.train(data, model=ENCODER, steps=2, set=SMALL)
    verdict = as_json("report", weak.run, run.run)
    assert verdict["better"] == run.run
    assert f"{run.miou:.1%} mean IoU" in verdict["verdict"]


def test_going_on_from_a_model_keeps_its_classes_by_name(run):
    def swapped(labels):
        return Image.fromarray(np.array([0, 2, 1], np.uint8)[labels])

    counts, names = {"train": 4, "test": 24}, ["background", "wire", "disc"]
    data = mask_folders(Path("data"), counts, swapped, names)
    settings = {"frozen_norms": True, "twins": False, "validation": 0}
    result = resnetkit.train(data, model=run.run, steps=1, lr=1e-9, set=settings)
    assert result.images == 12  # the others are the first run's training images
    assert result.miou == pytest.approx(run.miou, abs=0.05)
    fewer = mask_folders(Path("fewer"), as_mask=lambda x: Image.fromarray(x % 2), names=NAMES[:2])
    assert "would forget" in refusal("train", fewer, "--model", run.run)


@pytest.mark.parametrize("names", [["background", "lesion"], None])
def test_a_shared_background_or_bare_values_do_not_make_the_classes_the_same(names):
    def binary(labels):
        return Image.fromarray(np.uint8(255) * (labels == 1))

    cracks = mask_folders(Path("cracks"), as_mask=binary, names=names and ["background", "crack"])
    first = resnetkit.train(cracks, model=ENCODER, steps=1, set=SMALL)
    lesions = mask_folders(Path("lesions"), {"": 12}, binary, names)
    second = resnetkit.train(lesions, model=first.run, steps=1, set={"twins": False})
    assert stored_card(second.run)["preprocessing"]["size"] != SMALL["size"]


def test_masks_that_share_only_the_background_with_the_model_are_not_scored():
    def binary(value):
        return lambda labels: Image.fromarray(np.uint8(value) * (labels == 1))

    white = mask_folders(Path("white"), as_mask=binary(255), names=None)
    model = resnetkit.train(white, model=ENCODER, steps=1, set=SMALL).run
    ones = mask_folders(Path("ones"), {"": 9}, binary(1), names=None)
    assert "A classes.txt names the values" in refusal("eval", model, ones)
    (ones / "classes.txt").write_text("0\n255")
    assert not as_json("eval", model, ones)["unknown_classes"]


def test_minutes_chooses_the_steps(data):
    result = resnetkit.train(data, model=ENCODER, minutes=0.001, set=SMALL)
    assert result.steps == 1
    assert [note for note in result.notes if "will overrun --minutes" in note]


def test_large_images_with_thin_classes_keep_their_scale_and_are_tiled():
    for seed in range(3):
        image, labels = scene(seed, (1100, 800))
        save(image, Path(f"data/images/{seed}.jpg"))
        save(Image.fromarray(labels == 2), Path(f"data/masks/{seed}.png"))
    settings = {"crop": 64, "channels": 8, "twins": False, "pretrained": False}
    result = resnetkit.train("data", model="resnet10t", steps=1, set=settings)
    segmentation = resnetkit.info(result.run).segmentation
    assert (segmentation.tile, segmentation.stride, result.tiled) == (512, 1, result.images)


def test_tiles_give_the_answer_for_the_whole_image(monkeypatch):
    image, labels = scene(5, (700, 330))
    save(image, Path("wide.png"))
    options = {"tiles": 56, "precision": "fp32"}
    (whole,) = resnetkit.predict(STORED, "wide.png", **options).predictions
    monkeypatch.setattr(scaling, "LARGEST_INPUT", 320)
    (tiled,) = resnetkit.predict(STORED, "wide.png", **options).predictions
    assert (whole.tiles, tiled.tiles) == (None, 18)
    assert np.array_equal(class_map(tiled), class_map(whole))
    assert metrics.jaccard_score(labels.ravel(), class_map(tiled).ravel(), average="macro") > 0.8


def test_a_mask_is_the_networks_logits_interpolated_at_the_originals_size():
    save(scene(5, (64, 56))[0].resize((1088, 952)), Path("large.png"))
    result = resnetkit.predict(STORED, "large.png", precision="fp32")
    assert [note for note in result.notes if "--tiles 56" in note]

    model = resnetkit.load(STORED)
    pixels = torch.full((64, 64, 3), 128.0)
    scaled = Image.open("large.png").resize((64, 56), Image.Resampling.BILINEAR)
    pixels[:56] = torch.from_numpy(np.array(scaled))
    mean, std = torch.tensor(model.preprocessing.mean), torch.tensor(model.preprocessing.std)
    logits = model.module(((pixels / 255 - mean) / std).permute(2, 0, 1)[None])
    enlarged = torch.nn.functional.interpolate(logits, (1088, 1088), mode="bilinear")
    assert (
        np.mean(class_map(result.predictions[0]) == enlarged[0, :, :952].argmax(0).numpy()) > 0.9999
    )


def test_what_predict_prints_and_writes():
    image, labels = scene(100)
    for folder in "ab":
        save(image, Path(folder, "same.png"))
    Path("b/broken.png").touch()
    outputs = "--masks", "masks", "--draw", "drawn", "--csv", "areas.csv"
    result = resnet("predict", STORED, "a", "b", *outputs)
    assert result.exit_code == 1
    assert sorted(path.name for path in Path("masks").iterdir()) == ["1-same.png", "3-same.png"]
    mask = Image.open("masks/1-same.png")
    assert (mask.mode, mask.size) == ("P", image.size)
    disc_area = int((np.asarray(mask) == 1).sum())
    assert f"disc {disc_area / labels.size:.1%}, {disc_area} px" in result.stdout
    rows = csv_rows("areas.csv")
    assert [row["label"] for row in rows] == [*NAMES, "", *NAMES]
    assert int(rows[1]["area"]) == disc_area
    change = np.abs(np.asarray(Image.open("drawn/1-same.jpeg"), int) - image).mean(2)
    assert change[labels == 1].mean() > 5 * change[labels == 0].mean()


def test_predicted_masks_are_read_with_their_names_and_never_scored():
    mask_folders(Path("data"), names=None)
    shutil.rmtree("data/masks")
    resnetkit.predict(STORED, "data/images", masks="data/masks")
    assert resnetkit.check("data").classes == NAMES
    assert "came from `predict`" in refusal("eval", STORED, "data")


@pytest.mark.parametrize(
    ("values", "names", "classes"),
    [
        ([0, 128, 255], NAMES, NAMES),
        ([0, 128, 255], None, ["0", "128", "255"]),
        ([0, 1, 3], None, ["0", "1", "3"]),
    ],
)
def test_predicted_masks_mix_with_the_masks_that_the_model_learnt_from(values, names, classes):
    values = np.array(values, np.uint8)
    data = mask_folders(Path("data"), as_mask=lambda x: Image.fromarray(values[x]), names=names)
    expected = class_maps(opened(data, "semantic"))
    model = resnetkit.train(data, task="semantic", model=ENCODER, steps=1, set=SMALL).run
    resnetkit.predict(model, "data/images/0.png", masks="predicted")
    mask = Image.open("predicted/0.png")
    mask.paste(Image.fromarray(scene(0)[1][::-1]).convert("P"))  # a correction with every class
    metadata = PngInfo()
    metadata.add_itxt(MASK_KEY, mask.info[MASK_KEY])
    mask.save("data/masks/0.png", pnginfo=metadata)

    mixed = opened(data, "semantic")
    assert list(mixed.classes) == classes
    np.testing.assert_equal(class_maps(mixed), expected | {"images/0.png": scene(0)[1][::-1]})

    mask.paste(3, (0, 0, 9, 9))
    mask.save("data/masks/0.png", pnginfo=metadata)
    assert "a class that its model lacks" in refusal("check", data, "--task", "semantic")


def test_masks_of_0_and_1_beside_masks_of_0_and_255_are_refused_despite_a_list_of_names():
    data = mask_folders(
        Path("data"), as_mask=lambda x: Image.fromarray(x % 2), names=["background", "disc"]
    )
    save(Image.fromarray(scene(0)[1] % 2 * 255), data / "masks/0.png")
    assert "have 0 and 1, and others 0 and 255" in refusal("check", data)


def test_the_colours_of_masks_are_distinct_and_keep_their_values():
    colours = mask_colours(["background", *map(str, range(1, 255))])
    assert len({*colours, (255, 255, 255)}) == 256
    assert colours[:3] == [(0, 0, 0), (0, 204, 60), (89, 0, 153)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["predict", STORED, "a.png", "--ensemble", STORED], "runs alone"),
        (["predict", STORED, "a.png", "--coco", "a.json"], "is a model for pixels"),
        (["predict", FIXTURES / "run-1", "a.png", "--masks", "out"], "--masks does not apply"),
        (["train", "data", "--set", "nms=0.5"], "a setting for boxes"),
        (["train", "data", "--set", "stride=3"], "1, 2 or 4"),
        (["train", "data", "--model", ENCODER, "--folds", "2"], "for classifiers"),
        (["train", "data", "--recipe", "paper"], "Unknown recipe for pixels"),
    ],
)
def test_what_does_not_apply_is_refused(arguments, message):
    save(scene(0)[0], Path("a.png"))
    mask_folders(Path("data"))
    assert message in refusal(*arguments)


@pytest.mark.parametrize("encoder", ["resnet26", "preact18", "vgg16", "cifar-resnet8-maxpool"])
@pytest.mark.parametrize("stride", [1, 2, 4])
def test_any_encoder_gives_logits_at_the_stride(encoder, stride):
    from resnetkit.config.card import Card, Preprocessing, Segmentation
    from resnetkit.models.network import shapes_only
    from resnetkit.models.segmenter import Segmenter

    card = Card(
        architecture=encoder,
        classes=("a", "b", "c"),
        preprocessing=Preprocessing(size=64, resize="whole"),
        segmentation=Segmentation(stride=stride, image_side=64),
    )
    with shapes_only():
        logits = Segmenter(card)(torch.zeros(2, 3, 64, 96))
    assert logits.shape == (2, 3, 64 // stride, 96 // stride)


def test_an_export_is_checked_and_scores_as_its_model(data, run):
    exported = resnetkit.export(run.run, out="model.onnx", data=data)
    assert exported.images > 8 and exported.agreement > 0.9999
    expected = resnetkit.eval(run.run, data, precision="fp32").miou
    assert resnetkit.eval("model.onnx", data).miou == pytest.approx(expected, abs=1e-4)
    info = resnetkit.info("model.onnx")
    tensors = weights(run.run).items()
    trained = [value for key, value in tensors if key.endswith(("weight", "bias"))]
    assert info.parameters == sum(map(np.size, trained))


def test_an_export_that_differs_from_its_model_is_not_written(monkeypatch):
    from resnetkit.exporting import graph

    def fold_wrongly(module, fold=graph.folded):
        module = fold(module)
        module.network.decoder.classifier.bias[0] += 0.5
        return module

    monkeypatch.setattr(graph, "folded", fold_wrongly)
    assert "Nothing was written" in refusal("export", STORED, "--out", "model.onnx")
    assert not Path("model.onnx").exists()
