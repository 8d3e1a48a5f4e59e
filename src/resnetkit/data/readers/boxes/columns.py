"""Which columns of a table hold the boxes, and under which convention."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from resnetkit.data.readers.boxes.conventions import Convention
from resnetkit.data.readers.sheets import Sheet

# Headings are compared in lower case, without spaces or punctuation. In each list, the first that is present counts.
IMAGE = [
    "path",
    "filepath",
    "imagepath",
    "imgpath",
    "image",
    "img",
    "file",
    "filename",
    "fname",
    "imagefile",
]
IMAGE += ["imagefilename", "imagename", "imgname", "photo", "picture", "imageid", "imgid"]
LABEL = [
    "classname",
    "labelname",
    "categoryname",
    "label",
    "class",
    "category",
    "labels",
    "classes",
    "categories",
]
LABEL += [
    "species",
    "objectname",
    "object",
    "tag",
    "annotationtag",
    "name",
    "type",
    "celltype",
    "target",
]
LABEL += ["classid", "labelid", "categoryid", "cls"]
LABEL_ENDINGS = ("label", "labels", "class", "classname", "category")  # as in `Finding Label`
SPLIT = ["split", "subset", "partition", "set"]
IMAGE_SIZE = [
    (f"{prefix}width", f"{prefix}height") for prefix in ("image", "img", "im", "original", "")
]
IMAGE_SIZE += [("imgw", "imgh"), ("imagew", "imageh")]
ANGLE = [
    name + unit
    for name in ("angle", "rotation", "theta")
    for unit in ("degrees", "deg", "radians", "rad", "")
]
CROWD = ["iscrowd", "crowd", "isgroupof"]
DIFFICULT = ["difficult", "isdifficult", "ignore"]

PREFIX = re.compile(r"^(boundingbox|bndbox|bbox|box|bb|roi|rect)(?=.)")
SUFFIX = re.compile(r"(px|pixels?|norm|normali[sz]ed|rel|pct|percent)$")
PERCENT = re.compile(r"(%|pct|percent)\W*$", re.IGNORECASE)
LABEL_STUDIO = {
    "x",
    "y",
    "width",
    "height",
    "originalwidth",
    "originalheight",
}  # the fields of its regions
CELLS = (
    "bbox",
    "bboxes",
    "box",
    "boxes",
    "boundingbox",
    "boundingboxes",
    "annotations",
    "coordinates",
    "coords",
)
QUADRILATERAL = tuple(f"{axis}{corner}" for corner in "1234" for axis in "xy")
CORNERS = [
    ("xmin", "ymin", "xmax", "ymax"),
    ("minx", "miny", "maxx", "maxy"),
    ("x0", "y0", "x1", "y1"),
    ("x1", "y1", "x2", "y2"),
    ("left", "top", "right", "bottom"),
    ("xtl", "ytl", "xbr", "ybr"),
    ("startx", "starty", "endx", "endy"),
    ("xstart", "ystart", "xend", "yend"),
    ("xleft", "ytop", "xright", "ybottom"),
    ("topleftx", "toplefty", "bottomrightx", "bottomrighty"),
    ("upperleftx", "upperlefty", "lowerrightx", "lowerrighty"),
    ("upperleftcornerx", "upperleftcornery", "lowerrightcornerx", "lowerrightcornery"),
]
CENTRES = [("cx", "cy"), ("xc", "yc"), ("xmid", "ymid")]
CENTRES += [
    pair
    for word in ("center", "centre")
    for pair in ((f"x{word}", f"y{word}"), (f"{word}x", f"{word}y"))
]
SIZES = [("w", "h"), ("width", "height")]
AZURE_SHAPE = re.compile(r'"(topX|polygon)":')
NUMBER = r"-?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?"


@dataclass(frozen=True)
class BoxColumns:
    positions: tuple[
        int, ...
    ]  # four columns; eight for the corners of a rotated box; or one that holds whole boxes
    conventions: tuple[Convention, ...]  # those that the headings allow, the most usual first


def key(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.casefold())


def position(
    header: list[str], names: Iterable[str], taken: Iterable[int | None] = ()
) -> int | None:
    skipped = set(taken)
    keys = {
        key(heading): at for at, heading in reversed(list(enumerate(header))) if at not in skipped
    }
    return next((keys[name] for name in names if name in keys), None)


def label_position(header: list[str], taken: list[int]) -> int | None:
    """The column with a usual heading, or else the only one whose heading ends like one."""
    likely = [name for name in map(key, header) if name.endswith(LABEL_ENDINGS)]
    return position(header, LABEL + likely * (len(likely) == 1), taken)


def box_columns(header: list[str]) -> BoxColumns | None:
    keys = _coordinate_keys(header)

    def find(groups: Iterable[tuple[str, ...]]) -> tuple[int, ...]:
        return next(
            (tuple(keys[name] for name in group) for group in groups if keys.keys() >= set(group)),
            (),
        )

    if corners := find([QUADRILATERAL, *CORNERS]):
        return BoxColumns(corners, (Convention.XYXY,))
    if sizes := find(SIZES):
        if centre := find(CENTRES):
            return BoxColumns(centre + sizes, (Convention.CXCYWH,))
        if corner := find(group[:2] for group in CORNERS):
            return (
                BoxColumns(corner + sizes, (Convention.XYWH,))
                if not _lacks_one_corner(keys)
                else None
            )
        if point := find([("x", "y")]):
            return BoxColumns(point + sizes, (Convention.XYWH, Convention.CXCYWH))
    for convention in Convention:
        if cell := find([(convention.name.lower(),)]):  # as in bbox_xyxy
            return BoxColumns(cell, (convention,))
    cell_at = position(header, CELLS)
    return (
        None
        if cell_at is None
        else BoxColumns((cell_at,), (Convention.XYWH, Convention.XYXY, Convention.CXCYWH))
    )


def is_header(cells: list[str]) -> bool:
    return sum(map(bool, cells)) > 1 and (
        box_columns(cells) is not None or _lacks_one_corner(_coordinate_keys(cells))
    )


def lists_boxes(sheet: Sheet) -> bool:
    """Whether the table is one of boxes. A column named `box` may also hold the number of a carton."""
    if any(AZURE_SHAPE.search(cell) for _, cells in sheet.rows[:200] for cell in cells):
        return True
    columns = box_columns(sheet.header)
    if columns is None or len(columns.positions) > 1:
        return is_header(sheet.header)
    filled = [
        cell for _, cells in sheet.rows if (cell := cells[columns.positions[0]]) not in ("", "[]")
    ]
    return any(len(re.findall(NUMBER, cell)) >= 4 for cell in filled[:20])


def _coordinate_keys(header: list[str]) -> dict[str, int]:
    """Headings without a prefix such as `bbox_`. Beside `bbox_width`, a bare `width` is the image's."""
    ordered = sorted(enumerate(map(key, header)), key=lambda pair: bool(PREFIX.match(pair[1])))
    return {SUFFIX.sub("", PREFIX.sub("", name)): at for at, name in ordered}


def _lacks_one_corner(keys: dict[str, int]) -> bool:
    return any(len(keys.keys() & set(group)) == 3 for group in CORNERS)
