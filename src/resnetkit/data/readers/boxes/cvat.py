"""CVAT's own XML: "CVAT for images", with shapes under each image, and "CVAT for video", with tracks over frames."""

import itertools
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from resnetkit.core.errors import ResnetkitError
from resnetkit.data.objects import UnusableLabels
from resnetkit.data.readers.boxes import documents, paths, shapes
from resnetkit.data.readers.boxes.image_finder import ImageFinder
from resnetkit.data.readers.boxes.listing import Box, LabelledImage, Listing, Size
from resnetkit.data.readers.claims import Request

WITH_AREA = ("box", "polygon", "ellipse", "mask")
FRAME_NAME = re.compile(r"(?:frame_?)?(\d{1,9})", re.IGNORECASE)


def read(path: Path, request: Request) -> Listing | None:
    root, names = paths.label_files(path, ".xml")
    found, tops = Listing(root, "CVAT"), dict[str, Element]()
    for name in names:
        if re.search(rb"<annotations[\s>]|<!DOCTYPE annotations", documents.head(root / name)):
            try:
                tops[name] = documents.read_xml(root / name)
            except UnusableLabels as fault:
                raise ResnetkitError(
                    f"{root / name} is not a whole CVAT file: {fault}. Export it again."
                ) from None
    tags = {element.tag for top in tops.values() for element in top.iterfind("*/*[@label]")}
    has_tracks = any(top.find("track") is not None for top in tops.values())
    if not any(top.tag == "annotations" for top in tops.values()) or (
        tags == {"tag"} and not has_tracks
    ):
        return None  # tags alone are labels of whole images
    found.label_files, finder = list(tops), ImageFinder(found)
    for name, split in paths.splits_of_files(found, list(tops)).items():
        for element in tops[name].iterfind("image"):
            subset, written = element.get("subset", ""), element.get("name", "")
            own_split = paths.split_in(subset) or split
            image = finder.find(f"images/{subset}/{written}", name, own_split) if subset else None
            if image := image or finder.require(written, name, own_split):
                _add(
                    found, LabelledImage(image, name, own_split, []), list(element), element.attrib
                )
        if tops[name].find("track") is not None:
            _add_tracks(found, finder, name, split, tops[name])
    return found


def _add_tracks(
    found: Listing, finder: ImageFinder, name: str, split: str | None, top: Element
) -> None:
    """CVAT writes a shape for every frame of a track, and saves the frames as frame_000000.PNG and so on."""
    visible: dict[tuple[str | None, int], list[Element]] = defaultdict(list)
    gaps: list[
        tuple[str | None, int, int]
    ] = []  # between two shapes of a track, with none listed for the frames
    for track in top.iterfind("track"):
        own_split = paths.split_in(track.get("subset", "")) or split
        if not all(re.fullmatch(r"\d{1,9}", shape.get("frame", "")) for shape in track):
            raise ResnetkitError(
                f"In {found.root / name}, a track has a shape with no frame number. Export it again."
            )
        ordered = sorted(
            ((int(shape.attrib["frame"]), shape) for shape in track), key=lambda pair: pair[0]
        )
        for (frame, shape), (following, _) in itertools.pairwise([*ordered, *ordered[-1:]]):
            if shape.get("outside") != "1":
                shape.attrib |= {key: track.get(key, "") for key in ("label", "group_id")}
                visible[own_split, frame].append(shape)
                gaps += [(own_split, frame, following)] * (following > frame + 1)
    splits, frames = {key[0] for key in visible}, dict[tuple[str | None, int], str]()
    for image in finder.images:
        match = FRAME_NAME.fullmatch(paths.stem(image.rpartition("/")[2]))
        if match and (
            not paths.split_of_folders(name) or image.startswith(name.split("/")[0] + "/")
        ):
            own_split = (
                paths.split_of_folders(image) if paths.split_of_folders(image) in splits else split
            )
            if frames.setdefault((own_split, int(match[1])), image) != image:
                raise ResnetkitError(
                    f"{found.root / name} has tracks, and {frames[own_split, int(match[1])]} and {image} have the same "
                    "frame number. Export it as 'CVAT for images'."
                )
    if not frames:
        raise ResnetkitError(
            f"{found.root / name} is CVAT for video, and its frames are not beside it. Export it with 'Save images'."
        )
    sides = {
        side: top.findtext(f"meta//original_size/{side}") or "" for side in ("width", "height")
    }
    for (own_split, frame), image in frames.items():
        if any(own_split == where and first < frame < last for where, first, last in gaps):
            found.report(
                "unlabelled", image, f"a track of {name} passes through it with no shape listed"
            )
        else:
            _add(
                found,
                LabelledImage(image, name, own_split, []),
                visible.get((own_split, frame), []),
                sides,
            )
    for _, frame in visible.keys() - frames.keys():
        found.report("missing", f"frame_{frame:06}", f"it has shapes in {name}, but is not found")


def _add(
    found: Listing, entry: LabelledImage, elements: list[Element], sides: dict[str, str]
) -> None:
    with found.reading(entry.label_file, entry.image):
        width, height = (documents.number(sides.get(side) or "0") for side in ("width", "height"))
        size, grouped = found.size(entry.image, (width, height)), []
        for element in elements:
            if element.tag not in WITH_AREA:
                found.unused(
                    entry.label_file, f"<{element.tag}> elements, which are neither boxes nor masks"
                )
                continue
            attributes = {one.get("name", ""): one.text for one in element.iterfind("attribute")}
            difficult, crowd = (
                documents.truth(attributes.pop(key, None), key) for key in ("difficult", "is_crowd")
            )
            for key in attributes:
                found.unused(entry.label_file, f"the attribute '{key}'")
            box = replace(_box(element, size), difficult=difficult, crowd=crowd)
            # Grouped outlines are the visible parts of one object. Grouped boxes stay apart, as in CVAT's own exports.
            group = element.get("group_id")
            grouped.append((box, group if box.outline and group not in ("", "0") else None))
        found.entries.append(
            replace(entry, boxes=shapes.join_groups(grouped, size), stated_size=size)
        )


def _box(element: Element, size: Size) -> Box:
    def numbers(*keys: str) -> list[float]:
        return [documents.number(element.get(key, "")) for key in keys]

    label, degrees = element.get("label", ""), documents.number(element.get("rotation") or "0")
    if element.tag == "box":
        left, top, right, bottom = numbers("xtl", "ytl", "xbr", "ybr")
        return shapes.rectangle(label, (left, top, right, bottom), degrees)
    if element.tag == "ellipse":
        x, y, radius_x, radius_y = numbers("cx", "cy", "rx", "ry")
        return shapes.ellipse(label, x, y, radius_x, radius_y, degrees)
    if element.tag == "polygon":
        return shapes.polygon(
            label, [documents.number(cell) for cell in re.split("[,;]", element.get("points", ""))]
        )
    # A mask's runs go along the rows of its own box, and the first is of empty pixels.
    runs, place = (
        list(map(documents.number, element.get("rle", "").split(","))),
        numbers("left", "top", "width", "height"),
    )
    if not all(value.is_integer() for value in [*runs, *place]) or min(*runs, *place[2:]) < 0:
        raise UnusableLabels("a mask has a number that is not a count of pixels")
    column, row, width, height = map(int, place)
    if not 0 < sum(runs) == width * height <= (size[0] + 1) * (size[1] + 1):
        raise UnusableLabels("the runs of a mask do not fill its box")
    pixels = np.repeat(np.arange(len(runs)) % 2 == 1, np.array(runs, np.int64)).reshape(
        height, width
    )
    return shapes.bitmap(label, pixels, column, row, size)
