"""From an image to its class map, at the original's size. This imports no torch.

The image is scaled, and cut into tiles if it is large. Each tile's logits are interpolated at the
original's pixels, so an outline is smooth however far the image was shrunk.
"""

import abc
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from resnetkit.backends.onnx import Export
from resnetkit.config.hardware import AUTO
from resnetkit.core.errors import MAX_PIXELS, UnreadableImage, counted
from resnetkit.data import masks, regions
from resnetkit.data.pictures import Overlay, css, mask_colours
from resnetkit.data.transforms.preprocess import GREY
from resnetkit.data.workers import chunks
from resnetkit.results import Prediction
from resnetkit.tasks.predictor import OFF, IndexedImages, Member, Predictor
from resnetkit.tasks.semantic import drawing
from resnetkit.tasks.semantic.scaling import SIZE_STEP, Scaling, Size, Span, resized, spans

EXPORT_INPUT, EXPORT_OUTPUT = "images", "logits"
BLOCK = 512  # the side of the squares of the original whose classes are decided at once
TIMES_TYPICAL_IMAGE = 3  # an image of so many times the training images' side may be a mosaic


@dataclass(frozen=True)
class ScaledImage:
    image: Image.Image
    original_size: Size


@dataclass(frozen=True)
class Segmented:
    class_map: np.ndarray  # of the upright original
    tiles: int | None  # how many, if the image was not seen whole


class PixelPredictor(Predictor[ScaledImage, Segmented]):
    """A network for pixels. A subclass says only how it runs."""

    batch_size = 2  # images are decoded side by side, but each runs alone, at its own size

    def __init__(self, member: Member, tiles: int | str) -> None:
        super().__init__([member])
        self.tiles = tiles
        self.scaling = Scaling.of(self.card)
        if isinstance(tiles, int):
            self.scaling = replace(self.scaling, tile=tiles)
        elif tiles == OFF:
            self.scaling = replace(self.scaling, tile=None)

    @abc.abstractmethod
    def logits(self, pixels: np.ndarray) -> np.ndarray:
        """Return float32 (classes, h, w) for uint8 (H, W, 3), with sides that SIZE_STEP divides."""

    def prepare(self, images: IndexedImages, index: int) -> ScaledImage:
        original_size = images.original_size(index)
        size = self.scaling.scaled_size(original_size)
        if math.prod(size) > MAX_PIXELS:
            reason = f"scaled for the model, it is over the limit of {MAX_PIXELS:,} pixels"
            raise UnreadableImage("the image", reason)
        return ScaledImage(resized(images.image(index, min(size)), size), original_size)

    def run(self, prepared: Sequence[ScaledImage]) -> list[Segmented]:
        return [self._segment(scaled) for scaled in prepared]

    def answer(
        self, path: str | None, output: Segmented, top: int, min_score: float | None
    ) -> Prediction:
        classes = self.card.classes
        areas = regions.areas(output.class_map, len(classes)).tolist()
        by_column = np.asfortranarray(output.class_map)  # the order of COCO's run lengths
        encoded = {}
        for label in np.flatnonzero(areas).tolist():
            encoded[classes[label]] = masks.encode(by_column == label)
        return Prediction(
            path, areas=dict(zip(classes, areas, strict=True)), masks=encoded, tiles=output.tiles
        )

    def overlay(self, picture: Image.Image, output: Segmented, answer: Prediction) -> Overlay:
        colours = mask_colours(self.card.classes)
        tinted = drawing.tinted(picture, output.class_map, colours)
        return Overlay(tinted, dict(zip(self.card.classes, map(css, colours), strict=True)))

    def remarks(self, predictions: Sequence[Prediction], min_score: float | None) -> list[str]:
        assert self.card.segmentation
        notes = []
        if min_score is not None:
            notes.append("Each pixel gets its likeliest class, so --min-score changes nothing.")
        side = round(self.card.segmentation.image_side)
        large = 0
        for prediction in predictions:
            sides = [min(mask["size"]) for mask in (prediction.masks or {}).values()]
            large += max(sides, default=0) >= TIMES_TYPICAL_IMAGE * side
        if large and self.tiles == AUTO and not self.scaling.tile:
            notes.append(
                f"Shrunk to the training images' scale: {counted(large, 'much larger image')}. "
                f"If they show a larger area, and not the same in more detail, give --tiles {side}."
            )
        return notes

    def _segment(self, scaled: ScaledImage) -> Segmented:
        width, height = scaled.original_size
        columns, rows = spans(scaled.image.width, width), spans(scaled.image.height, height)
        class_map = np.zeros((height, width), np.uint8)
        for row, column in itertools.product(rows, columns):
            tile = np.asarray(scaled.image.crop((column.start, row.start, column.end, row.end)))
            pixels = padded(tile)
            logits = self.logits(pixels)
            stride = pixels.shape[0] / logits.shape[1]
            across = _blocks(column, scaled.image.width / width, stride)
            down = _blocks(row, scaled.image.height / height, stride)
            for y_block, x_block in itertools.product(down, across):
                class_map[y_block.pixels, x_block.pixels] = _likeliest(logits, x_block, y_block)
        count = len(rows) * len(columns)
        return Segmented(class_map, count if count > 1 else None)


class ExportedSegmenter(PixelPredictor):
    """A network for pixels in an ONNX file."""

    def __init__(self, export: Export, tiles: int | str) -> None:
        super().__init__(export, tiles)
        self.export = export
        has_names = list(export.shapes) == [EXPORT_INPUT, EXPORT_OUTPUT]
        if not has_names or export.shapes[EXPORT_OUTPUT][1:2] != [len(self.card.classes)]:
            raise export.misfit()

    def logits(self, pixels: np.ndarray) -> np.ndarray:
        (logits,) = self.export.run(pixels[None], [EXPORT_OUTPUT])
        return logits[0]


def padded(pixels: np.ndarray) -> np.ndarray:
    """Return (H, W, 3) with grey to the right and below, up to the next multiples of SIZE_STEP."""
    height, width, _ = pixels.shape
    padding = ((0, -height % SIZE_STEP), (0, -width % SIZE_STEP), (0, 0))
    return np.pad(pixels, padding, constant_values=GREY)


@dataclass(frozen=True)
class _Block:
    """Some of the original's pixels along one side, and where they lie among a tile's logits."""

    pixels: slice
    cells: slice  # all that interpolating them reads
    start: float  # their extent, counted from the first of those cells
    end: float


def _blocks(span: Span, scale: float, stride: float) -> list[_Block]:
    """Divide what a tile answers for. `scale` takes the original's pixels to the scaled image's."""
    blocks = []
    for part in chunks(len(span.answered), BLOCK):
        pixels = span.answered[part.start : part.stop]
        start = max(0, (pixels.start * scale - span.start) / stride)
        end = min(pixels.stop * scale - span.start, span.end - span.start) / stride
        reach = math.ceil(max(1, scale / stride))
        first = max(0, math.floor(start) - reach)
        cells = slice(first, math.ceil(end) + reach)
        blocks.append(_Block(slice(pixels.start, pixels.stop), cells, start - first, end - first))
    return blocks


def _likeliest(logits: np.ndarray, across: _Block, down: _Block) -> np.ndarray:
    """Return the class map of a block. Only the classes that win some cell of it are tried."""
    logits = logits[:, down.cells, across.cells]
    size = across.pixels.stop - across.pixels.start, down.pixels.stop - down.pixels.start
    extent = across.start, down.start, across.end, down.end
    candidates = np.flatnonzero(np.bincount(logits.argmax(0).ravel())).tolist()
    labels = np.full(size[::-1], candidates[0], np.uint8)
    if len(candidates) == 1:
        return labels
    best = np.full(size[::-1], -np.inf, np.float32)
    for label in candidates:
        plane = Image.fromarray(logits[label]).resize(size, Image.Resampling.BILINEAR, extent)
        scores = np.asarray(plane)
        np.putmask(labels, scores > best, label)
        np.maximum(best, scores, out=best)
    return labels
