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
from resnetkit.data.opening import open_dataset


def as_split(images, labels):
    pixels = np.array([np.asarray(image.convert("RGB").resize((64, 64))) for image in images])
    return Split.of_pixels("all", pixels, np.asarray(labels))


def groups_of(images, labels):
    split = as_split(images, labels)
    return splitting.units(split, twins.find([split], 0, Reporter()).first_twin)


def products(seeds):
    """Return four shots of each of these products, one product after another."""
    images = []
    for number, seed in enumerate(seeds):
        images += shots(blotches(seed), 4, number)
    return images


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
    images = [edit(shot) for shot in products(range(100 * seed, 100 * seed + 30))]
    truth = np.arange(120) // 4
    assert adjusted_rand_score(truth, groups_of(images, truth % 2)) > 0.9


def test_mirrored_and_rotated_copies_fit_and_other_pictures_do_not():
    picture = blotches(0)
    images = [picture, *map(picture.transpose, Image.Transpose), *map(blotches, range(1, 21))]
    pixels = torch.tensor(
        np.array([np.asarray(image.resize((alignment.SIDE,) * 2)) for image in images])
    )
    levels = alignment.pyramid(pixels.permute(0, 3, 1, 2).float())
    mismatch = alignment.mismatch(levels, torch.zeros(27, dtype=torch.long), torch.arange(1, 28))
    assert mismatch[:7].max() < 0.02
    assert mismatch[7:].min() > twins.TWIN_DISTANCE


@pytest.mark.parametrize(("count", "pan"), [(8, 0), (60, 0), (60, 60)])
def test_each_video_is_one_group(count, pan):
    images = []
    for video in range(6):
        images += frames(video, count, pan)
    truth = np.arange(6 * count) // count
    assert adjusted_rand_score(truth, groups_of(images, np.zeros(6 * count))) == 1


def test_unrelated_pictures_stay_apart():
    sizes = np.bincount(groups_of(map(blotches, range(400)), np.arange(400) % 2))
    assert sizes.max() <= 3
    assert len(sizes) > 380


def test_one_fixed_camera_is_not_one_group():
    split = as_split(frames(0, 200, 0), np.arange(200) % 2)
    result = twins.find([split], 0, Reporter())
    assert result.one_scene == 200
    assert np.bincount(splitting.units(split, result.first_twin)).max() <= 16


def test_garments_that_all_look_alike_still_give_a_fair_split():
    split = open_dataset(SAMPLE, Reporter()).splits["train"]
    split = split.where(np.arange(len(split)) < 1000)
    first_twin = twins.find([split], 0, Reporter()).first_twin
    held_out = splitting.hold_out(split, 0.2, first_twin, 0, split.names)
    assert 0.14 < held_out.mean() < 0.26
    assert split.where(held_out).counts(10).all()


def test_the_pairs_that_are_aligned_grow_as_the_images_do(monkeypatch):
    aligned, mismatch = [], alignment.mismatch

    def counting_mismatch(levels, first, second):
        aligned.append(len(first))
        return mismatch(levels, first, second)

    monkeypatch.setattr(alignment, "mismatch", counting_mismatch)
    monkeypatch.setattr(histograms, "REDUCED_FROM", 200)  # as for large data
    images = products(range(150))
    assert adjusted_rand_score(np.arange(600) // 4, groups_of(images, np.zeros(600))) > 0.9
    assert 600 < sum(aligned) < 6 * 600
