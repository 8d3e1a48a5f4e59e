"""What each column of one table of boxes is for."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from resnetkit.core.errors import ResnetkitError, listing
from resnetkit.data import groups
from resnetkit.data.readers.boxes import columns, table_cells
from resnetkit.data.readers.boxes.conventions import Convention
from resnetkit.data.readers.sheets import Sheet


@dataclass(frozen=True)
class Table:
    """A sheet, and the position of each column that is read."""

    path: Path
    name: str  # relative to the data's root
    sheet: Sheet
    box: columns.BoxColumns
    image: int
    label: int | None
    split: int | None
    angle: int | None
    crowd: int | None
    difficult: int | None
    error: int | None  # `predict` fills this for an image that it could not read
    image_size: tuple[int, ...]
    area: int | None
    in_percent: bool

    @classmethod
    def of(cls, path: Path, name: str, sheet: Sheet, image: int) -> Self:
        if (box := columns.box_columns(sheet.header)) is None:
            raise ResnetkitError(
                f"{path} has only three of a box's four coordinates among {listing(sheet.header, 12)}. "
                "Name them xmin, ymin, xmax and ymax."
            )
        keys, taken = list(map(columns.key, sheet.header)), [image, *box.positions]
        roles = (
            columns.SPLIT,
            columns.ANGLE,
            columns.CROWD,
            columns.DIFFICULT,
            ["error"],
            ["area"],
        )
        split, angle, crowd, difficult, error, area = (
            columns.position(sheet.header, one, taken) for one in roles
        )
        label = columns.label_position(sheet.header, taken)
        if twice := [
            keys[at] for at in (*taken, label) if at is not None and keys.count(keys[at]) > 1
        ]:
            raise ResnetkitError(
                f"{path} has more than one column named '{twice[0]}'. Rename all but one."
            )
        pairs = (
            [columns.position(sheet.header, [side], taken) for side in pair]
            for pair in columns.IMAGE_SIZE
        )
        size = next(
            (
                (width, height)
                for width, height in pairs
                if width is not None and height is not None
            ),
            (),
        )
        in_percent = all(columns.PERCENT.search(sheet.header[at]) for at in box.positions)
        if set(keys) >= columns.LABEL_STUDIO and table_cells.are_within_100(sheet, box):
            in_percent, box = True, replace(box, conventions=(Convention.XYWH,))
        return cls(
            path,
            name,
            sheet,
            box,
            image,
            label,
            split,
            angle,
            crowd,
            difficult,
            error,
            size,
            area,
            in_percent,
        )

    @property
    def group(self) -> int | None:
        return columns.position(self.sheet.header, list(groups.HEADINGS), [self.image])

    def unread_headings(self) -> list[str]:
        read = {
            self.image,
            self.label,
            self.split,
            self.angle,
            self.crowd,
            self.difficult,
            self.error,
        }
        read |= {*self.box.positions, *self.image_size, self.group}
        return [
            heading for at, heading in enumerate(self.sheet.header) if heading and at not in read
        ]
