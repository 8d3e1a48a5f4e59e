"""The labelled objects of one image."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np


class UnusableLabels(Exception):
    """One image's labels cannot be trusted. The image is left out, or its objects would be taught as background."""


@dataclass(frozen=True)
class Instance:
    """The pixels of one value in an instance PNG."""

    path: Path = field(repr=False)  # out of the fingerprint, which must survive a move
    value: int


Polygons = list[list[float]]  # each is x, y, x, y, ...
Outline = Polygons | dict[str, Any] | Instance  # the dict is COCO's run-length encoding


@dataclass(frozen=True)
class Objects:
    """Boxes are x1, y1, x2, y2 in the upright image, measured from the outer corner of its first pixel."""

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
        """Which objects a detector is trained on and must find."""
        return ~(self.difficult | self.crowd)

    def relabelled(self, positions: np.ndarray) -> Self:
        """Under the class that `positions` gives for each label, without the objects for which that is -1."""
        labels = positions[self.labels]
        keep = labels >= 0
        return replace(
            self,
            boxes=self.boxes[keep],
            labels=labels[keep],
            difficult=self.difficult[keep],
            crowd=self.crowd[keep],
            outlines=tuple(
                outline for outline, kept in zip(self.outlines, keep, strict=True) if kept
            ),
        )

    def content(self) -> bytes:
        """What goes into the data set's fingerprint."""
        arrays = (self.boxes, self.labels, self.difficult, self.crowd)
        return b"".join(array.tobytes() for array in arrays) + repr(self.outlines).encode()
