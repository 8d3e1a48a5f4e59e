"""The forms of a row in a YOLO label file. After the class number, in shares of the image's sides:

    box                 x y width height, where x and y are the centre
    rotated box         x y width height angle
    pose                x y width height, and then x y or x y visibility for each keypoint
    polygon             x y for each of three or more vertices; an oriented box is a polygon of four

A confidence or a track id may end any of them. DOTA's rows differ: four corners in pixels, a name and a difficult flag.
"""

import contextlib
import math
import re
from dataclasses import replace

from resnetkit.core.errors import ResnetkitError
from resnetkit.core.progress import Reporter
from resnetkit.data.objects import UnusableLabels
from resnetkit.data.readers.boxes import class_lists, conventions, documents, shapes, yolo_pose
from resnetkit.data.readers.boxes.listing import Box, LabelledImage, Listing
from resnetkit.data.readers.boxes.yolo_config import Config

FILES_SAMPLED = 300
DOTA_ROW = re.compile(r"((?:[-+.\deE]+\s+){8})(\S+(?: \S+)*?)(?:\s+([012]))?")
DOTA_HEADINGS = ("imagesource:", "gsd:")


class RowReader:
    """A row's length alone does not give its form, so the form is decided from a sample of the whole data set."""

    def __init__(
        self,
        found: Listing,
        names: dict[int, str] | None,
        config: Config | None,
        files: list[str],
        reporter: Reporter,
    ) -> None:
        self._found, self._names = found, names
        sample = []
        for file in files[:: len(files) // FILES_SAMPLED + 1]:
            with contextlib.suppress(
                UnusableLabels
            ):  # reported when the file is read for its image
                sample += [_numbers(line)[1:] for line in self._lines(file)]
        long_rows = [row for row in sample if len(row) > 5]
        self._keypoints = (config and config.keypoints) or yolo_pose.infer(
            found.root, long_rows, bool(config)
        )
        if self._keypoints and not (config and config.keypoints):
            reporter.note(
                f"No kpt_shape is given. The rows are read as poses with kpt_shape {list(self._keypoints)}."
            )
        self._polygons_have_score = 2 * sum(len(row) % 2 for row in long_rows) > len(long_rows)
        self._oriented = bool(long_rows) and all(len(row) // 2 == 4 for row in long_rows)
        fifths = [row[4] for row in sample if len(row) == 5]
        is_angle = any(
            not (0 <= value <= 1 or (value.is_integer() and value > 0)) for value in fifths
        )
        self._degrees_per_unit = conventions.degrees_per_unit(fifths) if is_angle else 0

    def read(self, image: str, file: str, split: str | None) -> LabelledImage:
        lines = self._lines(file)
        if lines and ("labeltxt" in file.lower() or re.search(r"\s[^\W\d]", lines[0])):
            matches = list(map(DOTA_ROW.fullmatch, lines))
            if all(matches):
                return LabelledImage(
                    image, file, split, [_dota_box(match) for match in matches if match]
                )
        if lines and self._names is None:
            self._found.unnamed(".", "no data.yaml or classes.txt, so the classes are numbers")
        return LabelledImage(
            image, file, split, [self._box(line, image, file) for line in lines], normalised=True
        )

    def _lines(self, file: str) -> list[str]:
        try:
            lines = (
                line.partition("#")[0].strip() for line in documents.lines(self._found.root / file)
            )
        except ResnetkitError:
            raise UnusableLabels("it is too large, or is not text") from None
        return [line for line in lines if line and not line.startswith(DOTA_HEADINGS)]

    def _box(self, line: str, image: str, file: str) -> Box:
        number, *values = _numbers(line)
        name, count, angle = class_lists.name_of(number, self._names), len(values), 0.0
        if self._keypoints and count > 5:
            if count - 4 - math.prod(self._keypoints) not in (0, 1):
                raise UnusableLabels(
                    f"a row has {count + 1} numbers, which does not fit kpt_shape {list(self._keypoints)}"
                )
            self._found.unused(file, "keypoints; the box of each pose is read")
            values = values[:4]
        elif count == 5 and self._degrees_per_unit:
            angle = values.pop() * self._degrees_per_unit
        elif count == 5 or (count > 5 and count % 2 and self._polygons_have_score):
            self._found.unused(
                file, "the last number of a row, which is taken for a confidence or a track id"
            )
            values.pop()
        elif count < 4 or count % 2:
            raise UnusableLabels(
                f"a row has {count + 1} numbers, where a box has 5 and a polygon 7, 9 or more"
            )
        if max(map(abs, values)) > conventions.MAX_SHARE:
            raise UnusableLabels(
                "its coordinates look like pixels or keypoints, and YOLO's are shares from 0 to 1"
            )
        if len(values) > 4:
            rotated = (
                self._oriented
                and yolo_pose.is_parallelogram(values)
                and shapes.quadrilateral(name, values).rotated
            )
            return replace(shapes.polygon(name, values), rotated=rotated)
        if not angle:
            return Box(name, shapes.centred(*values))
        sides = (
            self._found.size(image) * 2
        )  # a rotation needs pixels, since the two sides of an image differ
        box = shapes.rectangle(
            name, shapes.centred(*(v * side for v, side in zip(values, sides, strict=True))), angle
        )
        left, top, right, bottom = (
            value / side for value, side in zip(box.corners, sides, strict=True)
        )
        return replace(box, corners=(left, top, right, bottom))


def _numbers(line: str) -> list[float]:
    cells = [cell.strip(",;") for cell in re.split(r"[\s;]+", line.rstrip(",;"))]
    return list(map(documents.number, cells if len(cells) > 1 else cells[0].split(",")))


def _dota_box(match: re.Match[str]) -> Box:
    box = shapes.quadrilateral(match[2], list(map(documents.number, match[1].split())))
    return replace(box, difficult=match[3] in ("1", "2"))
