"""`convert --to`: the libraries give our scores or it refuses, and a failure leaves nothing."""

import errno
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import torchvision
from helpers import as_json, class_folders, model_file, refusal, resnet
from PIL import Image
from torchvision import transforms
from weights_helpers import PHOTOS, assert_scores, randomised, timm_logits

import resnetkit
from resnetkit.config.card import Card, Preprocessing
from resnetkit.models.network import Network
from resnetkit.weights import file

SMALL = Preprocessing(size=32)


def torchvision_logits(result, network, photos):
    """Return the logits of the written weights, after the transform that the command printed."""
    network.load_state_dict(torch.load(result.out))
    (note,) = (note for note in result.notes if "Compose" in note)
    transform = eval(note.partition(" with ")[2].rstrip("."), vars(transforms).copy())
    return network.eval().requires_grad_(False)(torch.stack([transform(photo) for photo in photos]))


def save_model(path, name="resnet10", preprocessing=SMALL, classes="abc", **fields):
    card = Card(architecture=name, classes=tuple(classes), preprocessing=preprocessing, **fields)
    network = randomised(Network(card.spec, len(classes), card.intermediate_head))
    mean_image = torch.rand(32, 32, 3) / 10 if preprocessing.per_pixel_mean else None
    file.save(file.Model(card, network, mean_image), Path(path))
    return path


@pytest.mark.parametrize(
    "preprocessing", [SMALL, Preprocessing(size=32, resize="crop", scale_to=37)]
)
def test_both_libraries_give_the_calibrated_scores(preprocessing):
    model = save_model("ours.safetensors", "resnet18", preprocessing, temperature=0.3)
    resnetkit.convert(model, to="timm", out="folder")
    assert_scores(model, timm_logits("folder", PHOTOS).softmax(1))
    result = resnetkit.convert(model, to="torchvision", out="state.pth")
    assert_scores(
        model,
        torchvision_logits(result, torchvision.models.resnet18(num_classes=3), PHOTOS).softmax(1),
    )


def test_a_small_stem_loads_into_torchvision_as_the_note_says():
    model = save_model("ours.safetensors", "resnet18-small")
    result = resnetkit.convert(model, to="torchvision", out="a.pth")
    network = torchvision.models.resnet18(num_classes=3)
    network.conv1 = torch.nn.Conv2d(3, 64, 3, 1, 1, bias=False)
    network.maxpool = torch.nn.Identity()
    assert "conv1 = Conv2d(3, 64, 3, 1, 1, bias=False) and maxpool = Identity()" in result.notes[0]
    assert_scores(model, torchvision_logits(result, network, PHOTOS).softmax(1))


def test_several_labels_keep_their_scores_and_thresholds():
    thresholds = [0.01, 0.99, 0.123456789]
    model = save_model(
        "ours.safetensors", task="multilabel", thresholds=thresholds, temperature=1.5
    )
    resnetkit.convert(model, to="timm", out="folder")
    assert_scores(model, timm_logits("folder", PHOTOS).sigmoid())
    assert json.loads(Path("folder/config.json").read_text())["thresholds"] == thresholds
    for path in (model, "folder"):
        (answer,) = resnetkit.load(path).predict(PHOTOS[0])
        assert {score.label for score in answer.labels} == {"a", "c"}


EXTRAS = {
    "intermediate head": {"intermediate_head": True},
    "mirror image": {"preprocessing": SMALL.changed(mirror=True)},
    "mean image": {"preprocessing": SMALL.changed(per_pixel_mean=True)},
}


@pytest.mark.parametrize("extra", EXTRAS)
def test_a_part_that_the_libraries_lack_is_refused_until_single_head_replaces_it(extra, photos):
    model = save_model("ours.safetensors", **EXTRAS[extra])
    for library in ("timm", "torchvision"):
        message = refusal("convert", model, "--to", library, "--out", "written")
        assert extra in message
        assert "--single-head" in message
    assert not Path("written").exists()
    result = as_json(
        "convert", model, "--to", "timm", "--single-head", "--data", photos, "--out", "written"
    )
    assert 10 < result["images"] < 45  # about a fifth of 120
    new_folder = class_folders(Path("new"), {"a": 2, "b": 2, "c": 2}, first_seed=99)
    new_photos = map(Image.open, sorted(new_folder.glob("*/*")))
    assert timm_logits("written", new_photos).argmax(1).tolist() == [0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize("name", ["cifar-resnet8", "resnet18-a", "resnet18-c", "resnet10t"])
def test_a_network_that_torchvision_cannot_build_is_refused(name):
    model_file(Path("ours.safetensors"), name)
    message = refusal("convert", "ours.safetensors", "--to", "torchvision", "--out", "state.pth")
    assert ("give --to timm" if name == "resnet10t" else "`resnet export`") in message


@pytest.fixture(scope="module")
def noisy_run(tmp_path_factory):
    """A default fine-tune, on data in which a quarter of each class looks like the other."""
    root = tmp_path_factory.mktemp("noisy")
    for number, split in enumerate(("train", "val", "test")):
        class_folders(root / "data" / split, {"a": 18, "b": 18}, first_seed=100 * number)
        class_folders(root / "data" / split, {"b": 6, "a": 6}, first_seed=100 * number + 50)
    start = save_model(root / "start.safetensors")
    return resnetkit.train(
        root / "data", model=start, steps=1, set={"size": 32}, precision="fp32", out=root / "run"
    )


def test_single_head_is_calibrated_and_its_figures_are_those_of_the_written_model(noisy_run):
    assert "--single-head" in refusal("convert", noisy_run.run, "--to", "timm", "--out", "folder")
    result = resnetkit.convert(
        noisy_run.run, to="timm", single_head=True, precision="fp32", out="folder"
    )
    paths = sorted(Path(noisy_run.run).parent.glob("data/test/*/*"))
    labels = torch.tensor(["ab".index(path.parent.name) for path in paths])
    best_scores, answers = timm_logits("folder", map(Image.open, paths)).softmax(1).max(1)
    original = resnetkit.load(noisy_run.run, precision="fp32").predict(paths)
    original_answers = torch.tensor(["ab".index(answer.label) for answer in original])
    assert (result.split, result.images) == ("test", 48)
    assert result.agreement == pytest.approx((answers == original_answers).float().mean().item())
    assert result.accuracy == pytest.approx((answers == labels).float().mean().item())
    assert result.source_accuracy == pytest.approx(
        (original_answers == labels).float().mean().item()
    )
    # A layer that had seen these photos would know the odd ones too.
    assert 0.55 < result.accuracy < 0.85
    assert best_scores.mean().item() == pytest.approx(result.accuracy, abs=0.12)


def test_single_head_never_measures_on_images_that_the_model_trained_on(noisy_run):
    shutil.copytree(Path(noisy_run.run).parent / "data/train", "copy")
    flags = ["--to", "torchvision", "--single-head", "--data", "copy", "--out", "state.pth"]
    command = ("convert", noisy_run.run, *flags)
    assert "cannot be measured" in refusal(*command)
    class_folders(Path("copy"), {"a": 2, "b": 2}, first_seed=900)
    assert "On 4 images" in resnet(*command).stdout


def test_single_head_fits_thresholds_for_several_labels(photos):
    model = save_model(
        "ours.safetensors", task="multilabel", thresholds=(0.999,) * 3, intermediate_head=True
    )
    tags = {"a": "a;c", "b": "b", "c": "c"}
    rows = [f"{path},{tags[path.parent.name]}" for path in photos.glob("*/*")]
    Path("tags.csv").write_text("\n".join(["image,labels", *rows]))
    result = resnetkit.convert(
        model, to="timm", single_head=True, data="tags.csv", label_separator=";", out="folder"
    )
    assert result.accuracy > 0.95
    thresholds = torch.tensor(json.loads(Path("folder/config.json").read_text())["thresholds"])
    applies = timm_logits("folder", PHOTOS).sigmoid() >= thresholds
    assert applies.tolist() == [[True, False, True], [False, True, False]]


def test_single_head_names_what_it_lacks(photos):
    model = save_model("ours.safetensors", classes="abz", intermediate_head=True)
    command = ("convert", model, "--out", "folder")
    assert "Give them with --data" in refusal(*command, "--to", "timm", "--single-head")
    assert "no training images of 'z'" in refusal(
        *command, "--to", "timm", "--single-head", "--data", photos
    )
    assert "Give --to timm" in refusal(*command, "--single-head")
    assert "are for --single-head" in refusal(*command, "--to", "timm", "--data", photos)


def test_single_head_leaves_a_model_that_converts_as_it_is():
    model = save_model("ours.safetensors")
    assert resnetkit.convert(model, to="timm", single_head=True, out="folder").agreement == 1
    assert_scores(model, timm_logits("folder", PHOTOS).softmax(1))


@pytest.mark.parametrize(
    ("to", "files_that_fit"), [("timm", 0), ("timm", 1), ("torchvision", 0), ("resnetkit", 0)]
)
def test_a_full_disk_leaves_nothing_and_the_retry_works(monkeypatch, to, files_that_fit):
    source = save_model("source")
    if to == "resnetkit":
        torch.save(resnetkit.network("resnet10", 2).state_dict(), source)
    before, written = set(Path().iterdir()), []

    def sync(descriptor):
        if len(written) == files_that_fit:
            raise OSError(errno.ENOSPC, "No space left on device")
        written.append(descriptor)

    command = ("convert", "./source", "--to", to, "--out", "new/folders/model")
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", sync)
        assert "No space left" in refusal(*command)
    assert set(Path().iterdir()) == before
    as_json(*command)
    assert [path.name for path in Path("new/folders").iterdir()] == ["model"]


def test_nothing_that_convert_writes_holds_an_absolute_path(tmp_path):
    torch.save(resnetkit.network("resnet10", 2).state_dict(), "theirs.pth")
    written = tmp_path / "written"
    resnetkit.convert(tmp_path / "theirs.pth", out=written / "ours.safetensors")
    resnetkit.convert(written / "ours.safetensors", to="timm", out=written / "folder")
    resnetkit.convert(written / "folder", to="torchvision", out=written / "state.pth")
    contents = [path.read_bytes() for path in written.rglob("*.*")]
    assert len(contents) == 4
    assert not any(tmp_path.name.encode() in content for content in contents)
