"""Telling copies of a picture from different scenes that look alike."""

import numpy as np
import pytest
from helpers import as_json, class_folders, picture, save
from PIL import Image, ImageDraw

from resnetkit.data.checks import duplicates


def scene(index, colour="white"):
    """One background, with a small object in another place each time."""
    image, left, top = picture(0, 0, (640, 480)), 40 + 70 * (index % 8), 50 + 90 * (index // 8)
    ImageDraw.Draw(image).rectangle((left, top, left + 7, top + 7), fill=colour)
    return image


@pytest.mark.parametrize(
    "colour", ["white", (60, 140, 60)], ids=["brighter", "as bright, in another hue"]
)
def test_among_scenes_from_a_fixed_camera_only_the_copies_are_found(tmp_path, colour):
    for index in range(20):
        save(scene(index, colour), tmp_path / f"data/{'ab'[index % 2]}/{index}.jpg", quality=90)
    smaller = scene(4, colour).resize((320, 240), Image.Resampling.BICUBIC)
    save(smaller, tmp_path / "data/a/smaller.jpg")
    save(scene(7, colour), tmp_path / "data/b/recompressed.jpg", quality=50)
    problems = as_json("check", "data")["problems"]
    assert {(problem["path"], problem["detail"]) for problem in problems} == {
        ("a/smaller.jpg", "the same picture as a/4.jpg"),
        ("b/recompressed.jpg", "the same picture as b/7.jpg"),
    }


@pytest.mark.parametrize("workers", [0, 2])
def test_comparisons_grow_in_step_with_the_images_when_all_look_alike(workers):
    generator, count, compared = np.random.default_rng(0), 1000, []
    background = generator.integers(0, 250, duplicates.SIGNATURE_BYTES)
    signatures = (background + generator.integers(0, 2, (count, len(background)))).astype(np.uint8)
    signatures[900:] = signatures[:100]

    def confirm(first, second):
        compared.append((first, second))
        return first % 900 == second % 900

    firsts = duplicates.first_copies(signatures, confirm, workers)
    assert np.array_equal(firsts, np.arange(count) % 900)
    assert 100 < len(compared) <= 100 + count


def test_a_class_of_one_image_is_counted_in_english(tmp_path):
    (problem,) = as_json("check", class_folders(tmp_path / "data", {"a": 10, "b": 1}))["problems"]
    assert problem["detail"].startswith("only 1 image to train on")
