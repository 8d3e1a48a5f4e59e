"""Flips are decided from the training data."""

import json
from pathlib import Path

import numpy as np
import pytest
from box_helpers import FEWEST, scenes, voc
from helpers import TINY, blotches, save
from PIL import Image, ImageDraw

import resnetkit
from resnetkit.api.demo import SAMPLE


def arrow(seed, points_right, side=64):
    """A picture with an arrow somewhere in it, and the arrow's box."""
    image, length = Image.eval(blotches(seed, side), lambda value: value // 2), side // 3
    x, y = np.random.default_rng(seed).integers(1, side - length - 1, 2).tolist()
    base, tip = (x, x + length) if points_right else (x + length, x)
    ImageDraw.Draw(image).polygon([(base, y), (base, y + length), (tip, y + length // 2)], "white")
    return image, (x, y, x + length, y + length)


def disc(seed, is_right):
    """A picture with a disc in one half, and the disc's box."""
    image, (x, y) = blotches(seed, 64), np.random.default_rng(seed).integers(0, (14, 46)).tolist()
    box = (x + 34 * is_right, y, x + 34 * is_right + 16, y + 16)
    ImageDraw.Draw(image).ellipse(box, "white")
    return image, box


def flips_of(data, **options):
    run = resnetkit.train(data, steps=1, **options).run
    return json.loads(Path(run, "recipe.json").read_text())["mirror"]


def test_arrays_of_left_and_right_arrows_are_learnt():
    labels = np.arange(300) % 2
    images = np.array([np.asarray(arrow(seed, label, 32)[0]) for seed, label in enumerate(labels)])
    result = resnetkit.train(
        (images, labels), recipe="fast", model="fast-16-16-16", steps=60, batch_size=32
    )
    assert (result.top1 > 0.9, result.mirrored) == (True, False)
    assert "A mirror turns '0' into '1', so images are not flipped." in result.notes


@pytest.mark.parametrize("task", ["classify", "multilabel"])
def test_one_mirrored_pair_among_other_classes_is_enough(photos, tmp_path, task):
    for seed in range(24):
        save(
            arrow(seed, seed % 2)[0], tmp_path / f"arrows/{('left', 'right')[seed % 2]}/{seed}.png"
        )
    assert flips_of([photos, "arrows"], task=task, **TINY) == "none"
    assert flips_of(photos, task=task, **TINY) == "random"


@pytest.mark.parametrize("draw", [arrow, disc])
def test_objects_whose_class_is_their_direction_or_their_side(tmp_path, draw):
    train = {}
    for seed in range(40):
        image, box = draw(seed, seed % 2)
        train[f"s{seed}"] = image, [("ab"[seed % 2], box)]
    data = voc(tmp_path / "boxes", {"train": train})
    assert flips_of(data, model="cifar-resnet8", set=FEWEST) == "none"


def test_other_objects_keep_their_flips(tmp_path):
    data = voc(tmp_path / "boxes", scenes(30, 2))
    assert flips_of(data, model="cifar-resnet8", set=FEWEST) == "random"


def test_shoes_that_all_point_left_keep_their_flips():
    assert flips_of(SAMPLE, **TINY) == "random"


def test_the_users_setting_stands_and_none_also_turns_off_mirrored_testing(photos, tmp_path):
    for seed in range(24):
        save(arrow(seed, seed % 2)[0], tmp_path / f"arrows/{seed % 2}/{seed}.png")
    assert flips_of("arrows", **TINY, set={"mirror": "random"}) == "random"
    assert not resnetkit.train(
        photos, recipe="fast", model="fast-8-8-8", steps=1, set={"mirror": "none"}
    ).mirrored
