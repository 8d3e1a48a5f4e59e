"""Cutting images into tiles and crops, and putting detections and masks together again."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from box_helpers import coco, scenes
from helpers import COLOURS, LABELS
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.ops import batched_nms

from resnetkit.core.progress import Reporter
from resnetkit.data import decode, masks
from resnetkit.data.objects import Objects
from resnetkit.data.readers.layouts import open_dataset
from resnetkit.data.sources import caches
from resnetkit.tasks.detection import tile_batches, tiles
from resnetkit.tasks.detection.found import Found, areas, intersections

SEEDS = st.integers(0, 10**6)


@given(st.integers(1, 900), st.integers(1, 900), st.integers(32, 400))
def test_tiles_cover_the_image_and_overlap_by_a_quarter(width, height, side):
    grid, covered = tiles.grid((width, height), side), np.zeros((height, width), bool)
    for left, top, right, bottom in grid:
        covered[top:bottom, left:right] = True
    assert (covered.all(), len(grid)) == (True, tiles.count((width, height), side))
    assert (grid[:, 2:] - grid[:, :2] == np.minimum(side, (width, height))).all()
    assert all(
        np.diff(np.unique(grid[:, axis])).max(initial=0) < 0.75 * side + 1 for axis in (0, 1)
    )


@given(SEEDS)
def test_a_perfect_detector_gives_each_object_once_however_the_tiles_cut_it(seed):
    """The objects lie in cells of their own, and are from far under the overlap to over two tiles long."""
    rng, size = np.random.default_rng(seed), (750, 500)
    cells = np.array([(x, y) for x in (0, 250, 500) for y in (0, 250)])
    sides = np.exp(rng.uniform(np.log(5), np.log(245), (6, 2)))
    first = cells + rng.random((6, 2)) * (245 - sides)
    boxes, labels, grid, parts = (
        np.hstack([first, first + sides]),
        rng.integers(2, size=6),
        tiles.grid(size, 100),
        [],
    )
    for tile in grid:
        pieces = Found(
            intersections(boxes, tile),
            rng.uniform(0.5, 1, 6),
            labels,
            np.ones((6, 28, 28), np.float32),
        )
        parts.append(pieces[areas(pieces.boxes) > 0])
    found = tiles.merged(parts, grid, size, 0.5)
    own, true = np.argsort(found.boxes[:, 0]), np.argsort(boxes[:, 0])
    assert found.boxes[own] == pytest.approx(boxes[true])
    assert (found.labels[own].tolist(), found.masks.min()) == (
        labels[true].tolist(),
        pytest.approx(1),
    )


def test_the_pieces_of_a_mask_keep_their_places():
    upper = np.float32(np.arange(28) < 14)[None, :, None].repeat(28, 2)
    pieces = [([20.0, 10, 100, 50], upper), ([75.0, 10, 160, 50], 1 - upper)]
    parts = [Found(np.array([box]), np.ones(1), np.zeros(1, int), mask) for box, mask in pieces]
    (mask,) = tiles.merged(parts, tiles.grid((175, 100), 100), (175, 100), 0.5).masks
    assert mask[np.ix_([3, 24], [3, 13, 24])].tolist() == [[1, 1, 0], [0, 1, 1]]


def test_suppression_by_tiles_is_torchvisions():
    rng = np.random.default_rng(0)
    first = rng.random((600, 2)) * 270
    found = Found(
        np.hstack([first, first + rng.uniform(20, 30, (600, 2))]),
        rng.random(600),
        rng.integers(2, size=600),
    )
    kept = batched_nms(*map(torch.from_numpy, (found.boxes, found.scores, found.labels)), 0.5)
    assert (
        tiles.suppressed(found, tiles.grid((300, 300), 160), 0.5).scores.tolist()
        == found.scores[kept].tolist()
    )


@given(SEEDS)
def test_a_patch_is_encoded_as_pycocotools_encodes_the_whole_image(seed):
    rng = np.random.default_rng(seed)
    (left, right), (top, bottom) = np.sort(rng.integers(0, [[6], [4]], (2, 2))).tolist()
    patch, image = rng.random((bottom - top, right - left)) < 0.7, np.zeros((3, 5), bool)
    image[top:bottom, left:right] = patch
    assert masks.encode_patch(patch, left, top, (5, 3)) == masks.encode(image)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_patch_of_a_mask_is_that_part_of_its_bitmap(orientation):
    flags, size = np.zeros((2, 1), bool), decode.upright_size((40, 30), orientation)
    polygon = Objects(
        size,
        np.zeros((1, 4)),
        np.zeros(1),
        *flags,
        ([[2, 3, 38, 9, 14, 27]],),
        (40, 30),
        orientation,
    )
    runs = masks.checked(masks.encode(np.random.default_rng(0).random((30, 40)) < 0.5), (40, 30))
    for objects in (polygon, replace(polygon, outlines=(runs,))):
        expected = masks.bitmap(objects, 0)
        assert np.array_equal(
            masks.patch(objects, 0, np.array([3, 7, 23, 27]), 20), expected.crop((3, 7, 23, 27))
        )
        assert masks.of_object(objects, 0) == masks.encode(np.asarray(expected) > 0)


def test_boxes_and_masks_stay_on_their_objects_in_crops(tmp_path):
    split = open_dataset(
        coco(tmp_path / "data", scenes(12, 0)), Reporter(), LABELS["segment"]
    ).splits["train"]
    rng, checked = np.random.default_rng(0), 0
    for index, name in enumerate(split.names):
        region = tile_batches.placed(split.objects[name], 45.5, rng.random(4).tolist())
        picture = split.image(index).resize((120, 120), box=tuple(region))
        window = tile_batches.labelled(
            picture, split.objects[name], region, 56, tile_batches.LEAST_VISIBLE
        )
        window = window.mirrored() if index % 2 else window
        for box, label, mask in zip(window.boxes, window.labels, window.masks, strict=True):
            if label >= 0:
                xs, ys = (
                    np.linspace(box[axis], box[axis + 2], 113)[1::2].astype(int) for axis in (0, 1)
                )
                coloured = (
                    np.abs(window.pixels[np.ix_(ys, xs)] - np.array(COLOURS[label])).max(2) < 50
                )
                assert (coloured == (mask > 127)).mean() > 0.85
                checked += 1
    assert checked >= 10


@pytest.mark.parametrize(("room", "decodings"), [(10**6, 2), (0, 4)])
def test_regions_are_the_same_with_or_without_room_to_keep_them(monkeypatch, room, decodings):
    monkeypatch.setattr(caches, "MAX_REGION_BYTES", room)
    images, decoded = (
        np.random.default_rng(0).integers(256, size=(2, 20, 30, 3), dtype=np.uint8),
        [],
    )
    cache = caches.RegionCache(
        lambda index: decoded.append(index) or Image.fromarray(images[index])
    )
    for index in (0, 1, 0, 1):
        rows, box = cache.region(index, (0.1, 0.25, 0.5, 0.75))
        assert np.array_equal(rows.crop(box), images[index, 5:15, 3:15])
    assert len(decoded) == decodings
