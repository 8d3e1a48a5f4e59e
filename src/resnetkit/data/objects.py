"""The labelled objects of one image. `masks.py` turns their outlines into pixels."""

import itertools
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np


class UnusableLabels(Exception):
    """One image's labels cannot be trusted.

    The whole image is left out, since otherwise its objects would be taught as background.
    """


@dataclass(frozen=True)
class Instance:
    """The pixels of one value in an instance PNG."""

    path: Path = field(repr=False)  # kept out of the fingerprint, which must survive a move
    value: int


Polygons = list[list[float]]  # each is x, y, x, y, ...
Rle = dict[str, Any]  # COCO's run-length encoding
Outline = Polygons | Rle | Instance


@dataclass(frozen=True)
class Objects:
    """The n objects of one image.

    Boxes are x1, y1, x2, y2 in the upright image, from the outer corner of its first pixel.
    """

    size: tuple[int, int]  # width and height
    boxes: np.ndarray  # float32 (n, 4)
    labels: np.ndarray  # int64 (n,)
    difficult: np.ndarray  # bool (n,): detecting it counts as neither right nor wrong
    crowd: np.ndarray  # bool (n,): likewise, for any number of detections inside it
    outlines: tuple[Outline | None, ...]
    frame: tuple[int, int]  # the size of the picture on which the outlines were drawn
    orientation: int = 1  # the EXIF orientation that takes that picture upright
    id: int | str | None = None  # the image's, in a COCO file

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def counted(self) -> np.ndarray:
        """A mask of the objects that a detector is trained on and must find."""
        return ~(self.difficult | self.crowd)

    def relabelled(self, positions: np.ndarray) -> Self:
        """Return the objects with the labels `positions[label]`, without those that get -1."""
        labels = positions[self.labels]
        keep = labels >= 0
        return replace(
            self,
            boxes=self.boxes[keep],
            labels=labels[keep],
            difficult=self.difficult[keep],
            crowd=self.crowd[keep],
            outlines=tuple(itertools.compress(self.outlines, keep)),
        )

    def content(self) -> bytes:
        """Return what goes into the data set's fingerprint."""
        arrays = (self.boxes, self.labels, self.difficult, self.crowd)
        return b"".join(array.tobytes() for array in arrays) + repr(self.outlines).encode()
