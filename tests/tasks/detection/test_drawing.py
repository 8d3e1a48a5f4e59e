"""The pictures of `predict --draw`."""

import numpy as np
from box_helpers import CROWD, CROWD_SIZE, white_share
from PIL import Image, ImageDraw

from resnetkit.data import masks
from resnetkit.results import Object
from resnetkit.tasks.detection import drawing

CLASSES = ["crowded", "enclosed", "alone", "corner"]


def test_tags_hide_no_small_object_and_every_class_is_named(monkeypatch):
    texts = []
    write = ImageDraw.ImageDraw.text

    def record_and_write(pen, corner, text, *style):
        texts.append(text)
        write(pen, corner, text, *style)

    monkeypatch.setattr(ImageDraw.ImageDraw, "text", record_and_write)
    picture = drawing.drawn(Image.new("RGB", CROWD_SIZE, "white"), CROWD, CLASSES)
    assert min(white_share(picture, detection.box) for detection in CROWD) > 0.85
    assert set(texts) == {"crowded 90%", "alone 50%", "corner 50%", "enclosed: 1"}


def test_an_object_that_fills_the_picture_and_one_with_no_area_get_frames():
    objects = [
        Object("alone", 0.9, (0, 0, *CROWD_SIZE)),
        Object("corner", 0.5, (300, 200, 300, 200)),
    ]
    pixels = np.asarray(drawing.drawn(Image.new("RGB", CROWD_SIZE, "white"), objects, CLASSES))
    frames_and_tag = pixels[[399, 200, 199, 3], [300, 599, 299, 1]]
    assert (frames_and_tag.min(1) < 200).all()


def test_a_mask_is_tinted_in_its_place_on_a_shrunken_picture():
    inside = np.zeros((10, 15), bool)
    inside[2:8, 3:5] = inside[6:8, 3:12] = True
    mask = masks.encode(inside.repeat(4, 0).repeat(4, 1))
    objects = [Object("alone", 0.9, (12, 8, 48, 32), mask)]
    picture, colours = drawing.tinted(Image.new("RGB", (15, 10), "white"), objects, CLASSES)
    assert np.array_equal(np.asarray(picture).min(2) < 255, inside)
    assert list(colours) == ["alone"]
