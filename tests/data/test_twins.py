"""Finding near twins from the images alone."""

import numpy as np
import pytest
import torch
from helpers import blotches, shots
from PIL import Image, ImageDraw, ImageOps
from sklearn.metrics import adjusted_rand_score

from resnetkit.api.demo import SAMPLE
from resnetkit.core.progress import Reporter
from resnetkit.data import splitting
from resnetkit.data.checks import alignment, histograms, twins
from resnetkit.data.dataset import Split
from resnetkit.data.readers.layouts import open_dataset


def as_split(images, labels):
    pixels = np.array([np.asarray(image.convert("RGB").resize((64, 64))) for image in images])
    return Split.of_pixels("all", pixels, np.asarray(labels))


def groups_of(images, labels):
    split = as_split(images, labels)
    return splitting.units(split, twins.find([split], 0, Reporter()).first_twin)


def frames(seed, count, pan):
    """A camera that moves by `pan` pixels in all, over a scene in which two discs jump about."""
    rng, scene = np.random.default_rng(seed), blotches(seed, 160)
    for left in np.linspace(0, pan, count):
        frame = scene.crop((left, 0, left + 100, 100))
        for colour, (x, y) in zip(("white", "red"), rng.uniform(0, 84, (2, 2)), strict=True):
            ImageDraw.Draw(frame).ellipse((x, y, x + 16, y + 16), colour)
        yield frame


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("edit", [Image.Image.copy, ImageOps.grayscale])
def test_shots_of_one_product_are_one_group(seed, edit):
    images = [
        edit(shot)
        for product in range(30)
        for shot in shots(blotches(100 * seed + product), 4, product)
    ]
    products = np.arange(120) // 4
    assert adjusted_rand_score(products, groups_of(images, products % 2)) > 0.9


def test_mirrored_and_quarter_turned_copies_fit_and_other_pictures_do_not():

    picture = blotches(0)
    images = [picture, *map(picture.transpose, Image.Transpose), *map(blotches, range(1, 21))]
    pixels = torch.tensor(
        np.array([np.asarray(image.resize((alignment.SIDE,) * 2)) for image in images])
    )
    levels = alignment.pyramid(pixels.permute(0, 3, 1, 2).float())
    mismatch = alignment.mismatch(levels, torch.zeros(27, dtype=torch.long), torch.arange(1, 28))
    assert mismatch[:7].max() < 0.02 and mismatch[7:].min() > twins.TWIN_DISTANCE


@pytest.mark.parametrize(("count", "pan"), [(8, 0), (60, 0), (60, 60)])
def test_each_video_is_one_group(count, pan):
    images = [frame for video in range(6) for frame in frames(video, count, pan)]
    assert (
        adjusted_rand_score(np.arange(6 * count) // count, groups_of(images, np.zeros(6 * count)))
        == 1
    )


def test_unrelated_pictures_stay_apart():
    sizes = np.bincount(groups_of(map(blotches, range(400)), np.arange(400) % 2))
    assert (sizes.max() <= 3, len(sizes) > 380) == (True, True)


def test_one_fixed_camera_is_not_one_group():
    split = as_split(frames(0, 200, 0), np.arange(200) % 2)
    found = twins.find([split], 0, Reporter())
    assert (found.one_scene, np.bincount(splitting.units(split, found.first_twin)).max() <= 16) == (
        200,
        True,
    )


def test_garments_that_all_look_alike_still_give_a_fair_split():
    split = open_dataset(SAMPLE, Reporter()).splits["train"]
    split = split.where(np.arange(len(split)) < 1000)
    held = splitting.hold_out(
        split, 0.2, twins.find([split], 0, Reporter()).first_twin, 0, split.names
    )
    assert 0.14 < held.mean() < 0.26 and split.where(held).counts(10).all()


def test_the_pairs_that_are_aligned_grow_as_the_images_do(monkeypatch):
    aligned, mismatch = [], alignment.mismatch
    monkeypatch.setattr(
        alignment, "mismatch", lambda *given: aligned.append(len(given[1])) or mismatch(*given)
    )
    monkeypatch.setattr(histograms, "REDUCED_FROM", 200)  # as for large data
    images = [shot for product in range(150) for shot in shots(blotches(product), 4, product)]
    assert adjusted_rand_score(np.arange(600) // 4, groups_of(images, np.zeros(600))) > 0.9
    assert sum(aligned) < 6 * 600
