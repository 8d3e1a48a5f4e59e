"""Section 3.4's recipe, and ILSVRC as it is distributed."""

import itertools
import shutil
import tarfile

import numpy as np
import pytest
import scipy.io
import torch
import torchvision
from helpers import (
    Crash,
    as_json,
    class_folders,
    history,
    picture,
    read,
    recipe_for,
    refusal,
    save,
    stop_at,
)
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import load_file

import resnetkit
from resnetkit.data.formats.ilsvrc import DEVKIT, META, SOLUTION, TRUTH
from resnetkit.data.transforms import augment
from resnetkit.results import Metric
from resnetkit.tasks.classification.batches import random_crop
from resnetkit.training.schedules import PLATEAU, Schedule

RECIPE = recipe_for("paper", "resnet18", 1_281_167, None)
CHEAP = {"model": "cifar-resnet8", "recipe": "paper", "batch_size": 8}
# The development kit does not number the classes in the order of their names.
KIT_ORDER = ["n02119789", "n01440764", "n02100735"]
TRUE_IDS = [2, 1, 3, 1]
EXPECTED = [KIT_ORDER[number - 1] for number in TRUE_IDS]


def test_the_settings_of_section_3_4():
    stated = {
        "batch_size": 256,
        "lr": 0.1,
        "momentum": 0.9,
        "weight_decay": 1e-4,
        "schedule": "plateau",
    }
    stated |= {"size": 224, "mirror": "random", "colour_noise": 0.1}
    assert {key: RECIPE.flat()[key] for key in stated} == stated
    assert RECIPE.flat()["steps"] == pytest.approx(600_000, rel=0.001)


@given(st.floats(0, 1), st.floats(0, 1))
def test_a_crop_is_224_px_of_a_short_side_from_256_to_480(place, scale):
    ramp = Image.fromarray(
        np.broadcast_to(np.arange(240, dtype=np.uint8)[:, None, None], (240, 320, 3))
    )
    crop = random_crop(ramp, [place, place, scale], False, RECIPE)
    assert crop.shape == (224, 224, 3)
    assert np.ptp(crop) == pytest.approx(240 * 224 / (256 + scale * 224), abs=2)


def test_colour_noise_has_alexnets_principal_components():
    noise = augment.colour_noise(np.random.default_rng(0).random((20_000, 8), np.float32), 0.1)
    variances, directions = torch.linalg.eigh(noise.T.cov())
    assert variances.sqrt().tolist() == pytest.approx([0.00045, 0.00188, 0.02175], rel=0.03)
    assert directions[:, -1].abs().tolist() == pytest.approx([0.5675, 0.5808, 0.5836], abs=0.005)


@pytest.mark.parametrize(
    ("errors", "split", "cuts"),
    [
        ([0.9 - 0.01 * turn for turn in range(20)], "val", []),
        ([0.9, 0.5, 0.5, 0.499, 0.6, 0.5, 0.3], "val", [5]),
        ([0.5] * 30, "val", [4, 9, 14]),
        ([0.5] * 30, "test", []),
    ],
)
def test_the_plateau_rule(errors, split, cuts):
    lines = []
    for turn, error in enumerate(errors):
        values = ("network", turn, 0, 0, 0.1, 1, 0.9 - 0.01 * turn, split, error)
        lines.append(Metric(*values, Schedule(RECIPE.schedule).event([*lines, Metric(*values)])))
    assert [line.step for line in lines if line.event == PLATEAU] == cuts


def test_a_plateau_cuts_the_rate_of_a_run_and_of_its_resumption(tmp_path):
    data = class_folders(tmp_path / "data", {"a": 6, "b": 6})
    settings = {
        "schedule": "plateau",
        "evaluations": 20,
        "checkpoint_steps": 1,
        "augment": "scale-jitter",
    }
    options = {**CHEAP, "steps": 20, "out": "run", "set": settings, "resume": True}
    with pytest.raises(Crash):
        resnetkit.train(data, **options, progress=stop_at("network", 16))
    resnetkit.train(data, **options)
    lines = history("run")
    assert PLATEAU in [line.get("event") for line in lines[:16]]
    for before, after in itertools.pairwise(lines):
        assert after["lr"] == pytest.approx(before["lr"] * (0.1 if before.get("event") else 1))


def test_batchnorm_ends_with_a_true_average_over_the_final_weights(tmp_path):
    data = class_folders(tmp_path / "data", {"a": 8, "b": 8})
    settings = {"norm_batches": 2, "shift": 0, "mirror": "none", "validation": 0}
    model = resnetkit.load(
        resnetkit.train(data, **CHEAP, steps=20, set=settings, out="run", precision="fp32").run
    )
    images = np.array(
        [Image.open(path).resize((32, 32), Image.Resampling.BILINEAR) for path in data.glob("*/*")]
    )
    inputs = (torch.from_numpy(images) / 255 - model.mean_image).permute(0, 3, 1, 2)
    stage = model.module.stem.layer
    torch.testing.assert_close(
        stage.norm.running_mean, stage.conv(inputs).mean((0, 2, 3)), atol=1e-5, rtol=0
    )
    assert load_file("run/model.safetensors")["stem.layer.norm.num_batches_tracked"] == 2


def images(root, train="train", val="val"):
    class_folders(root / train, dict.fromkeys(KIT_ORDER, 3))
    for number, label in enumerate(TRUE_IDS, 1):
        save(picture(label - 1, 50 + number), root / val / f"ILSVRC2012_val_{number:08}.JPEG")
    return root


def devkit(root, packed=False):
    folder = root / DEVKIT / "data"
    folder.mkdir(parents=True)
    rows = [
        (n, name, "words", "gloss", int(n > 3))
        for n, name in enumerate([*KIT_ORDER, "n00001740"], 1)
    ]
    fields = [
        (name, object) for name in ("ILSVRC2012_ID", "WNID", "words", "gloss", "num_children")
    ]
    scipy.io.savemat(folder / META, {"synsets": np.array(rows, fields)[:, None]})
    (folder / TRUTH).write_text("".join(f"{number}\n" for number in TRUE_IDS))
    if packed:
        with tarfile.open(root / f"{DEVKIT}.tar.gz", "w:gz") as archive:
            archive.add(root / DEVKIT, DEVKIT)
        shutil.rmtree(root / DEVKIT)
    return root


def kaggle(root):
    images(root / "ILSVRC/Data/CLS-LOC")
    rows = [
        f"ILSVRC2012_val_{n:08},{name} 1 2 30 40 {name} 5 6 7 8 \n"
        for n, name in enumerate(EXPECTED, 1)
    ]
    (root / SOLUTION).write_text("ImageId,PredictionString\n" + "".join(reversed(rows)))
    (root / "LOC_sample_submission.csv").write_text("ImageId,PredictionString\n")
    return root


@pytest.mark.parametrize(
    ("make", "val"),
    [
        (
            lambda root: devkit(images(root, "ILSVRC2012_img_train", "ILSVRC2012_img_val")),
            "ILSVRC2012_img_val",
        ),
        (lambda root: devkit(images(root), packed=True), "val"),
        (kaggle, "ILSVRC/Data/CLS-LOC/val"),
    ],
)
def test_each_distribution_gives_the_same_labels(tmp_path, make, val):
    root = make(tmp_path / "data")
    splits = read(root)
    assert list(splits["val"].values()) == list(read(root / val)["val"].values()) == EXPECTED
    assert all(f"/{label}/" in name for name, label in splits["train"].items())
    assert as_json("check", root)["splits"] == {"train": 9, "val": 4}


def test_torchvision_reads_the_same_labels_from_the_kit(tmp_path, monkeypatch):
    root = devkit(images(tmp_path / "data"), packed=True)
    monkeypatch.setattr(torchvision.datasets.imagenet, "_verify_archive", lambda *_: None)
    torchvision.datasets.imagenet.parse_devkit_archive(root)
    assert torchvision.datasets.imagenet.load_meta_file(root)[1] == list(read(root)["val"].values())


def test_the_recipe_trains_on_it(tmp_path):
    options = "--recipe", "paper", "--model", "resnet18", "--steps", 2, "--set", "size=32"
    result = as_json("train", kaggle(tmp_path / "data"), *options)
    assert (result["split"], result["images"]) == ("val", 4)


@pytest.mark.parametrize(
    ("path", "content", "cause"),
    [
        (f"{DEVKIT}/data/{META}", None, "Class numbers alone will not do"),
        (f"{DEVKIT}/data/{META}", "nonsense", "is not ILSVRC 2012's"),
        (f"{DEVKIT}/data/{TRUTH}", "2\n1\n3\n", "has 3 labels"),
        (f"{DEVKIT}/data/{TRUTH}", "1\n0\n2\n0\n", "does not list as classes"),
        (
            SOLUTION,
            "ImageId,PredictionString\nILSVRC2012_val_00000001,n01440764 1 2 3 4\n",
            "has no label for",
        ),
        (SOLUTION, "ImageId,PredictionString\nILSVRC2012_val_00000001,65\n", "line 2"),
        ("train/n03000134.tar", "", "Unpack each"),
        ("val/cat.jpg", "", "not ILSVRC's"),
    ],
)
def test_labels_that_could_be_misread_are_refused(tmp_path, path, content, cause):
    root = devkit(images(tmp_path / "data"))
    if content is None:
        (root / path).unlink()
    else:
        (root / path).write_text(content)
    assert cause in refusal("check", root)
