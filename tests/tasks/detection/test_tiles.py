"""Cutting images and masks into tiles, and putting detections and masks together again."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.ops import batched_nms

from resnetkit.data import decode, masks
from resnetkit.data.objects import Objects
from resnetkit.data.sources import caches
from resnetkit.tasks.detection import tiles
from resnetkit.tasks.detection.boxes import ScoredBoxes, areas, intersections, sides

SEEDS = st.integers(0, 10**6)


@given(st.integers(1, 900), st.integers(1, 900), st.integers(32, 400))
def test_tiles_cover_the_image_and_overlap_by_a_quarter(width, height, side):
    grid = tiles.grid((width, height), side)
    covered = np.zeros((height, width), bool)
    for left, top, right, bottom in grid:
        covered[top:bottom, left:right] = True
    assert covered.all()
    assert len(grid) == tiles.count((width, height), side)
    assert (sides(grid) == np.minimum(side, (width, height))).all()
    for starts in (grid[:, 0], grid[:, 1]):
        assert np.diff(np.unique(starts)).max(initial=0) < 0.75 * side + 1


@given(SEEDS)
def test_a_perfect_detector_gives_each_object_once_however_the_tiles_cut_it(seed):
    """Each object has a cell of its own, and is from far under the overlap to two tiles long."""
    rng = np.random.default_rng(seed)
    size = (750, 500)
    cells = 250 * np.array(list(np.ndindex(3, 2)))
    object_sizes = np.exp(rng.uniform(np.log(5), np.log(245), (6, 2)))
    top_left = cells + rng.random((6, 2)) * (245 - object_sizes)
    boxes = np.hstack([top_left, top_left + object_sizes])
    labels = rng.integers(2, size=6)
    full_masks = np.ones((6, 28, 28), np.float32)

    grid = tiles.grid(size, 100)
    by_tile = []
    for tile in grid:
        pieces = ScoredBoxes(intersections(boxes, tile), rng.uniform(0.5, 1, 6), labels, full_masks)
        by_tile.append(pieces[areas(pieces.boxes) > 0])
    merged = tiles.merge(by_tile, grid, size, 0.5)

    merged = merged[np.argsort(merged.boxes[:, 0])]
    left_to_right = np.argsort(boxes[:, 0])
    assert merged.boxes == pytest.approx(boxes[left_to_right])
    assert merged.labels.tolist() == labels[left_to_right].tolist()
    assert merged.masks.min() == pytest.approx(1)


def test_the_pieces_of_a_mask_keep_their_places():
    def piece(box, mask):
        return ScoredBoxes(np.array([box], float), np.ones(1), np.zeros(1, int), mask[None])

    upper_half = np.zeros((28, 28), np.float32)
    upper_half[:14] = 1
    by_tile = [piece([20, 10, 100, 50], upper_half), piece([75, 10, 160, 50], 1 - upper_half)]
    (mask,) = tiles.merge(by_tile, tiles.grid((175, 100), 100), (175, 100), 0.5).masks
    assert mask[np.ix_([3, 24], [3, 13, 24])].tolist() == [[1, 1, 0], [0, 1, 1]]


def test_suppression_by_tiles_is_torchvisions():
    rng = np.random.default_rng(0)
    top_left = rng.random((600, 2)) * 270
    boxes = np.hstack([top_left, top_left + rng.uniform(20, 30, (600, 2))])
    scores, labels = rng.random(600), rng.integers(2, size=600)
    expected = batched_nms(torch.tensor(boxes), torch.tensor(scores), torch.tensor(labels), 0.5)
    survivors = tiles.nms(ScoredBoxes(boxes, scores, labels), tiles.grid((300, 300), 160), 0.5)
    assert survivors.scores.tolist() == scores[expected].tolist()


@given(SEEDS)
def test_a_patch_is_encoded_as_pycocotools_encodes_the_whole_image(seed):
    rng = np.random.default_rng(seed)
    left, right = sorted(rng.integers(6, size=2).tolist())
    top, bottom = sorted(rng.integers(4, size=2).tolist())
    patch = rng.random((bottom - top, right - left)) < 0.7
    image = np.zeros((3, 5), bool)
    image[top:bottom, left:right] = patch
    assert masks.encode_patch(patch, left, top, (5, 3)) == masks.encode(image)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_patch_of_a_mask_is_that_part_of_its_bitmap(orientation):
    as_polygon = Objects(
        size=decode.upright_size((40, 30), orientation),
        boxes=np.zeros((1, 4)),
        labels=np.zeros(1),
        difficult=np.zeros(1, bool),
        crowd=np.zeros(1, bool),
        outlines=([[2, 3, 38, 9, 14, 27]],),
        frame=(40, 30),
        orientation=orientation,
    )
    runs = masks.checked(masks.encode(np.random.default_rng(0).random((30, 40)) < 0.5), (40, 30))
    box = (3, 7, 23, 27)
    for objects in (as_polygon, replace(as_polygon, outlines=(runs,))):
        bitmap = masks.bitmap(objects, 0)
        assert np.array_equal(masks.patch(objects, 0, np.array(box), 20), bitmap.crop(box))
        assert masks.of_object(objects, 0) == masks.encode(np.asarray(bitmap) > 0)


@pytest.mark.parametrize(("room", "decodings"), [(10**6, 2), (0, 4)])
def test_regions_are_the_same_with_or_without_room_to_keep_them(monkeypatch, room, decodings):
    monkeypatch.setattr(caches, "MAX_REGION_BYTES", room)
    images = np.random.default_rng(0).integers(256, size=(2, 20, 30, 3), dtype=np.uint8)
    decoded = []

    def decode_image(index):
        decoded.append(index)
        return Image.fromarray(images[index])

    cache = caches.RegionCache(decode_image)
    for index in (0, 1, 0, 1):
        rows, box = cache.region(index, (0.1, 0.25, 0.5, 0.75))
        assert np.array_equal(rows.crop(box), images[index, 5:15, 3:15])
    assert len(decoded) == decodings
