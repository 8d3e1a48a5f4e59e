"""The masks of objects: polygons, COCO's run-length encoding (RLE), and instance PNGs.

An RLE is a dict with a `size`, which is height then width, and `counts`. Those are the lengths of
runs that are in turn outside and inside the mask, going down each column from the left. They are a
list of integers, or compressed into a string.

Every other size here is width then height. A `frame` is the size of the picture that outlines were
drawn on, which may differ from the upright image's in scale and in orientation.
"""

import functools
import itertools
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np
from PIL import Image
from pycocotools import mask as coco

from resnetkit.core.errors import MAX_PIXELS, UnreadableImage
from resnetkit.data import decode
from resnetkit.data.objects import Instance, Objects, Outline, Polygons, Rle, UnusableLabels

VOID = 255  # in a palette image, VOC's band around each object
MAX_INSTANCES = 1000  # more values than this make a photo, not a mask

Size = tuple[int, int]
Box = tuple[float, float, float, float]  # x1, y1, x2, y2


# The mask of a labelled object


def bitmap(objects: Objects, index: int) -> Image.Image:
    """Return one object's pixels as 255 among 0. It is upright, but at the scale of the frame."""
    outline = objects.outlines[index]
    assert outline is not None
    return decode.apply_orientation(_as_image(_pixels(outline, objects.frame)), objects.orientation)


def patch(objects: Objects, index: int, box: np.ndarray, side: int) -> Image.Image:
    """Return the part of `bitmap` under a box of the image, as a square of `side`.

    Only that many points are looked up, so a large image costs no more than a small one.
    """
    outline = objects.outlines[index]
    assert outline is not None
    left, top, right, bottom = box
    steps = (np.arange(side) + 0.5) / side
    x, y = np.meshgrid(  # as fractions of the upright image
        (left + steps * (right - left)) / objects.size[0],
        (top + steps * (bottom - top)) / objects.size[1],
    )
    if objects.orientation in decode.MIRRORED_ACROSS:
        x = 1 - x
    if objects.orientation in decode.MIRRORED_DOWN:
        y = 1 - y
    if objects.orientation in decode.SIDEWAYS:
        x, y = y, x
    width, height = objects.frame
    columns = (x * width).astype(int).clip(0, width - 1)
    rows = (y * height).astype(int).clip(0, height - 1)
    if isinstance(outline, Instance):
        return _as_image(values(outline.path)[rows, columns] == outline.value)
    return _as_image(sampled(_compress(outline, objects.frame), columns, rows))


def of_object(objects: Objects, index: int) -> Rle:
    """Return one object's mask, encoded over the upright image."""
    outline = objects.outlines[index]
    frame_is_the_image = objects.frame == objects.size and objects.orientation == 1
    if frame_is_the_image and isinstance(outline, list | dict):
        return _compress(outline, objects.frame)
    resized = bitmap(objects, index).resize(objects.size, Image.Resampling.NEAREST)
    return encode(np.asarray(resized) > 0)


def _pixels(outline: Outline, frame: Size) -> np.ndarray:
    """Return an outline as bool (height, width)."""
    if isinstance(outline, Instance):
        return values(outline.path) == outline.value
    return expand(_compress(outline, frame))


def _as_image(inside: np.ndarray) -> Image.Image:
    return Image.fromarray(inside.astype(np.uint8) * 255)


# Run-length encoding


def encode(pixels: np.ndarray) -> Rle:
    """Return the compressed RLE of bool (height, width)."""
    return _as_json(coco.encode(np.asfortranarray(pixels, np.uint8)))


def expand(encoded: Any) -> np.ndarray:
    """Return a compressed RLE as bool (height, width)."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # under NumPy 2
        return coco.decode(encoded) > 0


def area(*encoded: Any) -> int:
    """Return the number of pixels that are in any of these compressed RLEs."""
    return int(coco.area(coco.merge(list(encoded))))


def sampled(encoded: Rle, columns: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return whether each of these pixels is inside a compressed RLE."""
    height = encoded["size"][0]
    run_ends = np.cumsum(_decompress(encoded["counts"]) or [])
    return np.searchsorted(run_ends, columns * height + rows, "right") % 2 == 1


def placed(pixels: np.ndarray, left: int, top: int, size: Size) -> Rle:
    """Return the uncompressed RLE of an image of `size` that is blank but for a boolean patch.

    The whole image is never drawn. Some runs may be empty.
    """
    width, height = size
    columns, rows = np.nonzero(np.diff(pixels.T, axis=1, prepend=False, append=False))
    changes = (left + columns) * height + top + rows
    counts = np.diff(changes, prepend=0, append=width * height)
    return {"size": [height, width], "counts": counts.tolist()}


def encode_patch(pixels: np.ndarray, left: int, top: int, size: Size) -> Rle:
    """Return exactly what `encode` gives for an image of `size` that is blank but for a patch."""
    width, height = size
    changes = np.cumsum(placed(pixels, left, top, size)["counts"])[:-1]
    # Where a run goes on into the next column, two changes fall on one pixel and cancel.
    changes, repeats = np.unique(changes, return_counts=True)
    changes = changes[(repeats == 1) & (changes < width * height)]
    counts = np.diff(changes, prepend=0, append=width * height)
    return _compress({"size": [height, width], "counts": counts.tolist()}, size)


def _compress(outline: Polygons | Rle, frame: Size) -> Rle:
    """Return the compressed RLE of polygons, or of an uncompressed one."""
    width, height = frame
    encoded = coco.frPyObjects(outline, height, width)
    return _as_json(coco.merge(encoded) if isinstance(outline, list) else encoded)


def _as_json(encoded: Any) -> Rle:
    """Return pycocotools' RLE with plain integers, and a string in place of bytes."""
    return {"size": [int(side) for side in encoded["size"]], "counts": encoded["counts"].decode()}


def _decompress(text: str) -> list[int] | None:
    """Return the run lengths in a compressed `counts`, or None if it is damaged.

    A character, less 48, has five bits of a signed number, the lowest first. Its sixth bit says
    that the number goes on. From the fourth run on, a number is relative to the last run but one.
    """
    runs: list[int] = []
    number = shift = 0
    for character in text:
        bits = ord(character) - 48
        if not 0 <= bits < 64 or shift > 30:
            return None
        number |= (bits & 0b011111) << shift
        shift += 5
        if bits & 0b100000:
            continue
        if bits & 0b010000:  # the sign
            number -= 1 << shift
        if len(runs) > 2:
            number += runs[-2]
        runs.append(number)
        number = shift = 0
    return runs


def as_polygon(encoded: Rle) -> list[int]:
    """Return one polygon, x, y, x, y, ..., that encloses exactly the pixels of a compressed RLE.

    Holes and separate pieces are joined to it by cuts of no width. An empty mask gives no points.
    """
    left, top, right, bottom = map(int, bounds(encoded))
    columns, rows = np.meshgrid(np.arange(left, right), np.arange(top, bottom))
    rings = _rings(sampled(encoded, columns, rows))
    if not rings:
        return []
    points = rings[0]
    for ring in rings[1:]:
        nearest = int(np.square(points - ring[0]).sum(1).argmin())
        points = np.concatenate([points[: nearest + 1], ring, ring[:1], points[nearest:]])
    flat: list[int] = np.add(points, (left, top)).ravel().tolist()
    return flat


def _rings(pixels: np.ndarray) -> list[np.ndarray]:
    """Return the closed paths (n, 2) along the pixels' edges: clockwise, but for those of holes."""
    padded = np.pad(pixels, 1).astype(np.int8)
    # At each corner of a pixel: 1 where a path turns, and 2 where two paths touch.
    turns = np.abs(np.diff(np.diff(padded, axis=0), axis=1))
    corners = np.repeat(np.argwhere(turns), turns[turns > 0], axis=0)[:, ::-1]  # (n, 2) as x, y
    # In row order, each two corners are the ends of a horizontal edge. In column order, they are
    # those of a vertical one. `across` and `down` give the other end of each corner's two edges.
    across = _with_pairs_swapped(np.arange(len(corners)))
    by_column = np.argsort(corners[:, 0], kind="stable")
    down = np.empty_like(by_column)
    down[by_column] = _with_pairs_swapped(by_column)

    rings = []
    is_used = np.zeros(len(corners), bool)
    for start, (x, y) in enumerate(corners):
        path, corner = [], start
        while not is_used[corner]:
            path += [corner, across[corner]]
            is_used[path[-2:]] = True
            corner = down[path[-1]]
        if path:
            is_hole = not padded[y + 1, x + 1]  # the pixel inside the ring's top left corner
            rings.append(corners[path[::-1] if is_hole else path])
    return rings


def _with_pairs_swapped(indices: np.ndarray) -> np.ndarray:
    """Return a, b, c, d, ... as b, a, d, c, ..."""
    return indices.reshape(-1, 2)[:, ::-1].ravel()


# Predicted masks, which are a small square of probabilities that spans a box


def pasted(probabilities: np.ndarray, box: Sequence[float], size: Size) -> Rle:
    """Return the mask stretched over `box`, and encoded over an image of `size`."""
    left, top, right, bottom = map(round, box)
    if right <= left or bottom <= top:
        return encode_patch(np.zeros((0, 0), bool), 0, 0, size)
    stretched = Image.fromarray(probabilities).resize(
        (right - left, bottom - top), Image.Resampling.BILINEAR
    )
    return encode_patch(np.asarray(stretched) > 0.5, left, top, size)


def pasted_as_torchvision(probabilities: np.ndarray, box: Sequence[float], size: Size) -> Rle:
    """Return what `pasted` does, but by the arithmetic of torchvision's Mask R-CNN.

    The mask gets a border of zeros, its box grows to match, and both end pixels of a side count.
    """
    width, height = size
    padded = np.pad(probabilities, 1)
    border = np.subtract(box[2:], box[:2]) / len(probabilities)
    grown_box = np.concatenate([-border, border]) + box
    left, top, last_column, last_row = grown_box.astype(int)
    stretched = Image.fromarray(padded).transform(
        (last_column + 1 - left, last_row + 1 - top),
        Image.Transform.EXTENT,
        (0, 0, len(padded), len(padded)),
        Image.Resampling.BILINEAR,
    )
    in_image = np.asarray(stretched)[max(0, -top) : height - top, max(0, -left) : width - left]
    return encode_patch(in_image > 0.5, max(0, left), max(0, top), size)


# Outlines from a user's files


def checked(outline: Outline | None, frame: Size) -> Outline | None:
    """Return the outline in a form that is safe to draw, or None. pycocotools trusts its input."""
    width, height = frame
    if isinstance(outline, Instance):
        return outline if values(outline.path).shape == (height, width) else None
    if isinstance(outline, list):
        return _checked_polygons(outline, frame)
    if not isinstance(outline, dict) or outline.get("size") != [height, width]:
        return None
    counts = outline.get("counts")
    if isinstance(counts, str):
        counts = _decompress(counts)
    if not _are_counts(counts) or sum(counts) != width * height:
        return None
    return {"size": [height, width], "counts": counts}


def _checked_polygons(polygons: Polygons, frame: Size) -> Polygons | None:
    """Return the polygons that have three or more finite points, clipped to the frame."""
    usable = []
    for polygon in polygons:
        if len(polygon) >= 6 and len(polygon) % 2 == 0 and np.isfinite(polygon).all():
            points = np.reshape(polygon, (-1, 2))
            usable.append(points.clip(0, frame).round(2).ravel().tolist())
    return usable or None


def _are_counts(value: object) -> TypeGuard[list[int]]:
    return isinstance(value, list) and all(type(count) is int and count >= 0 for count in value)


def union(outlines: Sequence[Outline], frame: Size) -> Outline | None:
    """Return one outline for the parts of an object."""
    polygon_lists = [outline for outline in outlines if isinstance(outline, list)]
    if len(polygon_lists) == len(outlines):
        return list(itertools.chain.from_iterable(polygon_lists)) or None
    safe_outlines = [checked(outline, frame) for outline in outlines]
    parts = [_pixels(outline, frame) for outline in safe_outlines if outline]
    return encode(functools.reduce(np.logical_or, parts))


def bounds(encoded: Rle) -> Box:
    """Return the box around an RLE, or raise `UnusableLabels` if that is damaged."""
    damaged = UnusableLabels("an object has no box, and its run-length mask is damaged")
    size = encoded.get("size")
    if not _are_counts(size) or len(size) != 2:
        raise damaged
    height, width = size
    if not 0 < width * height <= MAX_PIXELS:
        raise damaged
    safe = checked(encoded, (width, height))
    if safe is None:
        raise damaged
    left, top, box_width, box_height = coco.toBbox(coco.frPyObjects(safe, height, width)).tolist()
    return left, top, left + box_width, top + box_height


# Instance PNGs, in which each object has a value of its own


def values(path: Path) -> np.ndarray:
    """Return a PNG as one integer for each pixel, with 0 for the background.

    A colour has red as its highest byte. Raises `UnusableLabels` if the file cannot be read.
    """
    try:
        return _cached_values(path, path.stat().st_mtime_ns)
    except UnreadableImage as error:
        raise UnusableLabels(f"{path.name} cannot be read ({error.reason})") from None
    except OSError as error:
        raise UnusableLabels(f"{path.name} cannot be read ({error.strerror})") from None


@functools.lru_cache(maxsize=4)
def _cached_values(path: Path, modified: int) -> np.ndarray:
    """Decode a PNG once for all its objects. `modified` is only part of the cache's key."""
    image = decode.raw(path)
    if image.mode in ("RGB", "RGBA", "LA"):
        channels = np.asarray(image.convert("RGB")).astype(np.int32)
        return channels @ np.array([1 << 16, 1 << 8, 1], np.int32)
    pixels = np.asarray(image).astype(np.int32)
    return np.where(pixels == VOID, 0, pixels) if image.mode == "P" else pixels


def instances(path: Path) -> tuple[Size, dict[int, Box]]:
    """Return the PNG's size, and the box around each of its values."""
    pixels = values(path)
    distinct = np.unique(pixels[pixels > 0]).tolist()
    if len(distinct) > MAX_INSTANCES:
        raise UnusableLabels(
            f"{path.name} has {len(distinct):,} values, "
            "so it looks like a photo or an anti-aliased mask"
        )
    boxes: dict[int, Box] = {}
    for value in distinct:
        inside = pixels == value
        rows = np.flatnonzero(inside.any(1)).tolist()
        columns = np.flatnonzero(inside.any(0)).tolist()
        boxes[value] = (columns[0], rows[0], columns[-1] + 1, rows[-1] + 1)
    height, width = pixels.shape[:2]
    return (width, height), boxes


def panoptic_value(segment_id: int) -> int:
    """Return what `values` gives for a COCO panoptic segment, whose id has red as lowest byte."""
    return int.from_bytes((segment_id & 0xFFFFFF).to_bytes(3, "little"), "big")
