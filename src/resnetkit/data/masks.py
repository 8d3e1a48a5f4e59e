"""Outlines as pixels: polygons, COCO's run-length encoding, and instance PNGs."""

import functools
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from pycocotools import mask as rle

from resnetkit.core.errors import UnreadableImage
from resnetkit.data import decode
from resnetkit.data.objects import Instance, Objects, Outline, Polygons, UnusableLabels

VOID = 255  # in a palette image, VOC's band around each object
MAX_INSTANCES = 1000  # more values than this make a photo, not a mask


def bitmap(objects: Objects, index: int) -> Image.Image:
    """One object's pixels as 255 among 0, upright. Its size is the outlines' own, which may not be the image's."""
    outline = objects.outlines[index]
    assert outline is not None
    image = Image.fromarray(_pixels(outline, objects.frame).astype(np.uint8) * 255)
    return decode.turned(image, objects.orientation)


def patch(objects: Objects, index: int, box: np.ndarray, side: int) -> Image.Image:
    """The part of `bitmap` under a box of the image, as a square of `side`. Its cost is not that of the whole image."""
    outline, (width, height) = objects.outlines[index], objects.frame
    assert outline is not None
    steps = (np.arange(side) + 0.5) / side
    x, y = np.meshgrid(
        *((box[at] + steps * (box[at + 2] - box[at])) / objects.size[at] for at in (0, 1))
    )
    x, y = (
        1 - x if objects.orientation in (2, 3, 6, 7) else x,
        1 - y if objects.orientation in (3, 4, 7, 8) else y,
    )
    x, y = (y, x) if objects.orientation >= 5 else (x, y)
    columns, rows = (
        (x * width).astype(int).clip(0, width - 1),
        (y * height).astype(int).clip(0, height - 1),
    )
    if isinstance(outline, Instance):
        inside = values(outline.path)[rows, columns] == outline.value
    else:
        inside = sampled(_encoded(outline, objects.frame), columns, rows)
    return Image.fromarray(inside.astype(np.uint8) * 255)


def sampled(encoded: dict[str, Any], columns: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Whether each of these pixels is in the mask. Runs alternate between outside and inside."""
    ends = np.cumsum(_runs(encoded["counts"]) or [])
    return np.searchsorted(ends, columns * encoded["size"][0] + rows, "right") % 2 == 1


def of_object(objects: Objects, index: int) -> dict[str, Any]:
    """One object's mask, encoded over the upright image."""
    outline = objects.outlines[index]
    if isinstance(outline, list | dict) and (objects.frame, objects.orientation) == (
        objects.size,
        1,
    ):
        return _encoded(outline, objects.frame)
    return encode(
        np.asarray(bitmap(objects, index).resize(objects.size, Image.Resampling.NEAREST)) > 0
    )


def _encoded(outline: Polygons | dict[str, Any], frame: tuple[int, int]) -> dict[str, Any]:
    encoded = rle.frPyObjects(outline, frame[1], frame[0])
    return _as_json(rle.merge(encoded) if isinstance(outline, list) else encoded)


def encode(pixels: np.ndarray) -> dict[str, Any]:
    return _as_json(rle.encode(np.asfortranarray(pixels, np.uint8)))


def _as_json(encoded: Any) -> dict[str, Any]:
    return {"size": list(map(int, encoded["size"])), "counts": encoded["counts"].decode()}


def pasted(
    probabilities: np.ndarray, box: Sequence[float], size: tuple[int, int]
) -> dict[str, Any]:
    """A mask that spans `box`, encoded over an image of `size`."""
    left, top, right, bottom = map(round, box)
    if right <= left or bottom <= top:
        return encode_patch(np.zeros((0, 0), bool), 0, 0, size)
    stretched = Image.fromarray(probabilities).resize(
        (right - left, bottom - top), Image.Resampling.BILINEAR
    )
    return encode_patch(np.asarray(stretched) > 0.5, left, top, size)


def encode_patch(pixels: np.ndarray, left: int, top: int, size: tuple[int, int]) -> dict[str, Any]:
    """What `encode` gives for an image of `size` that is blank outside this patch."""
    ends, repeats = np.unique(
        np.cumsum(placed(pixels, left, top, size)["counts"])[:-1], return_counts=True
    )
    ends = ends[
        (repeats == 1) & (ends < size[0] * size[1])
    ]  # a run may go on into the next column, or end the image
    counts = np.diff(ends, prepend=0, append=size[0] * size[1]).tolist()
    return _encoded({"size": [size[1], size[0]], "counts": counts}, size)


def pasted_as_torchvision(
    probabilities: np.ndarray, box: Sequence[float], size: tuple[int, int]
) -> dict[str, Any]:
    """The mask gets a border of zeros, its box grows to match, and both end pixels of each side count."""
    margins = np.subtract(box[2:], box[:2]) / len(probabilities)
    left, top, right, bottom = (np.r_[-margins, margins] + box).astype(int) + np.array([0, 0, 1, 1])
    stretched = Image.fromarray(np.pad(probabilities, 1)).transform(
        (right - left, bottom - top),
        Image.Transform.EXTENT,
        (0, 0, *[len(probabilities) + 2] * 2),
        Image.Resampling.BILINEAR,
    )
    inside = np.asarray(stretched)[max(0, -top) : size[1] - top, max(0, -left) : size[0] - left]
    return encode_patch(inside > 0.5, max(0, left), max(0, top), size)


def expand(encoded: Any) -> np.ndarray:
    with warnings.catch_warnings(
        action="ignore", category=DeprecationWarning
    ):  # pycocotools under NumPy 2
        return rle.decode(encoded) > 0


def area(encoded: Any) -> int:
    return int(rle.area(encoded))


def placed(pixels: np.ndarray, left: int, top: int, size: tuple[int, int]) -> dict[str, Any]:
    """A patch of true and false that lies inside an image of `size`, encoded without drawing the whole image."""
    columns, rows = np.nonzero(np.diff(pixels.T, axis=1, prepend=False, append=False))
    changes = (left + columns) * size[1] + top + rows  # COCO counts down each column in turn
    return {
        "size": [size[1], size[0]],
        "counts": np.diff(changes, prepend=0, append=size[0] * size[1]).tolist(),
    }


def union(outlines: Sequence[Outline], frame: tuple[int, int]) -> Outline | None:
    """One outline for the parts of an object."""
    if all(isinstance(outline, list) for outline in outlines):
        return [
            polygon for outline in outlines if isinstance(outline, list) for polygon in outline
        ] or None
    parts = [_pixels(safe, frame) for outline in outlines if (safe := checked(outline, frame))]
    return encode(functools.reduce(np.logical_or, parts))


def bounds(encoded: dict[str, Any]) -> tuple[float, float, float, float]:
    """The box around a run-length encoded mask."""
    size = encoded.get("size")
    is_size = (
        isinstance(size, list)
        and len(size) == 2
        and all(type(side) is int and side > 0 for side in size)
    )
    if not (
        size
        and is_size
        and size[0] * size[1] <= decode.MAX_PIXELS
        and (safe := checked(encoded, size[::-1]))
    ):
        raise UnusableLabels("an object has no box, and its run-length mask is damaged")
    left, top, width, height = rle.toBbox(rle.frPyObjects(safe, *size)).tolist()
    return left, top, left + width, top + height


def panoptic_value(segment_id: int) -> int:
    """What `values` gives for a segment of COCO's panoptic PNGs, whose ids have red as their lowest byte."""
    return int.from_bytes((segment_id & 0xFFFFFF).to_bytes(3, "little"), "big")


def checked(outline: Outline | None, frame: tuple[int, int]) -> Outline | None:
    """The outline in a form that is safe to draw, or None. pycocotools trusts its input."""
    if isinstance(outline, Instance):
        return outline if values(outline.path).shape == frame[::-1] else None
    if isinstance(outline, list):
        points = [
            np.reshape(p, (-1, 2))
            for p in outline
            if len(p) >= 6 and len(p) % 2 == 0 and np.isfinite(p).all()
        ]
        return [own.clip(0, frame).round(2).ravel().tolist() for own in points] or None
    if not isinstance(outline, dict) or outline.get("size") != [frame[1], frame[0]]:
        return None
    counts = outline.get("counts")
    if isinstance(counts, str):
        counts = _runs(counts)
    whole = isinstance(counts, list) and all(type(run) is int and run >= 0 for run in counts)
    return (
        {"size": [frame[1], frame[0]], "counts": counts}
        if whole and sum(counts) == frame[0] * frame[1]
        else None
    )  # type: ignore[arg-type]


def _runs(text: str) -> list[int] | None:
    """Compressed counts: five bits a character, lowest first, and from the fourth on relative to the last but one."""
    runs: list[int] = []
    value = shift = 0
    for character in text:
        if not 0 <= (bits := ord(character) - 48) < 64 or shift > 30:
            return None
        value, shift = value | (bits & 31) << shift, shift + 5
        if not bits & 32:
            runs.append(value - (bool(bits & 16) << shift) + (runs[-2] if len(runs) > 2 else 0))
            value = shift = 0
    return runs


def instances(path: Path) -> tuple[tuple[int, int], dict[int, tuple[float, float, float, float]]]:
    """The PNG's size, and the box around each of its values."""
    pixels, boxes = values(path), dict[int, tuple[float, float, float, float]]()
    if len(found := np.unique(pixels[pixels > 0])) > MAX_INSTANCES:
        raise UnusableLabels(
            f"{path.name} has {len(found):,} values, so it looks like a photo or an anti-aliased mask"
        )
    for value in found.tolist():
        rows, columns = (np.flatnonzero((pixels == value).any(axis)).tolist() for axis in (1, 0))
        boxes[value] = (columns[0], rows[0], columns[-1] + 1, rows[-1] + 1)
    return (pixels.shape[1], pixels.shape[0]), boxes


def _pixels(outline: Outline, frame: tuple[int, int]) -> np.ndarray:
    if isinstance(outline, Instance):
        return values(outline.path) == outline.value
    return expand(_encoded(outline, frame))


@functools.lru_cache(maxsize=4)
def _stored_values(path: Path, changed: int) -> np.ndarray:
    image = decode.raw(path)
    if image.mode in ("RGB", "RGBA", "LA"):
        return np.asarray(image.convert("RGB")).astype(np.int32) @ np.array(
            [1 << 16, 1 << 8, 1], np.int32
        )
    pixels = np.asarray(image).astype(np.int32)
    return np.where(pixels == VOID, 0, pixels) if image.mode == "P" else pixels


def values(path: Path) -> np.ndarray:
    """A mask PNG as one integer for each pixel, with 0 for the background. A colour has red as its highest byte."""
    try:
        return _stored_values(path, path.stat().st_mtime_ns)
    except UnreadableImage as error:
        raise UnusableLabels(f"{path.name} cannot be read ({error.reason})") from None
    except OSError as error:
        raise UnusableLabels(f"{path.name} cannot be read ({error.strerror})") from None
