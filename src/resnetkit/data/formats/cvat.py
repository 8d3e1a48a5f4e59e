"""CVAT's own XML: "for images", with tags and shapes under each, and "for video", with tracks."""

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from resnetkit.core.errors import ResnetkitError, counted
from resnetkit.data import vocabulary
from resnetkit.data.formats import label_files
from resnetkit.data.formats.protocol import Format, FormatMatch
from resnetkit.data.masks import Size
from resnetkit.data.objects import UnusableLabels
from resnetkit.data.parsing import documents
from resnetkit.data.pipeline import splits
from resnetkit.data.pipeline.records import Inventory, Item, Request
from resnetkit.data.pipeline.shapes import Ellipse, Painting, Polygon, Rectangle, Shape
from resnetkit.data.tree import Tree, file_name, folder_of, without_suffix

LAYOUT = "CVAT"
TOP_TAG = re.compile(rb"<annotations[\s>]|<!DOCTYPE annotations")
ANY_SHAPE = rb"<(box|polygon|ellipse|mask|track|polyline|points|skeleton|cuboid)\s"
WITH_AREA = ("box", "polygon", "ellipse", "mask")
MODE_OF_IMAGES = "annotation"  # a task of uploaded images. A video's is "interpolation".
FRAME_NUMBER = re.compile(r"\d{1,9}")
FRAME_STEP = re.compile(r"step\s*=\s*([1-9]\d{0,8})")
FRAME_NAME = re.compile(r"(?:frame_?)?(\d{1,9})", re.IGNORECASE)

FrameKey = tuple[str | None, int]  # a split, and a frame's number in it


def detect(tree: Tree, request: Request) -> FormatMatch | None:
    tree = label_files.rooted(tree)
    names = label_files.for_many_images(tree, ".xml")
    names = [name for name in names if TOP_TAG.search(documents.head(tree.root / name))]
    if not names:
        return None
    has_shapes = any(documents.mentions(tree.root / name, ANY_SHAPE) for name in names)
    has_tags = any(documents.mentions(tree.root / name, rb"<tag\s") for name in names)
    return FormatMatch(tree, names, has_shapes or not has_tags)


def read(match: FormatMatch, request: Request) -> Inventory:
    has_objects = bool(match.has_objects)
    inventory = Inventory(match.tree, LAYOUT if has_objects else "CVAT tags", has_objects)
    for name, split in splits.of_label_files(inventory, match.files).items():
        inventory.used_files.add(name)
        with documents.whole_file(inventory.root / name, LAYOUT):
            top = documents.read_xml(inventory.root / name)
        for element in top.iterfind("image"):
            subset = element.get("subset", "")
            image = _image_name(match.tree, name, subset, element.get("name", ""))
            item = Item(image, name, split=vocabulary.split_mentioned(subset) or split)
            _add(inventory, item, list(element), element.attrib)
        if top.find("track") is not None:
            _add_frames(inventory, name, split, top)
    if not has_objects:
        splits.train_on_the_rest(inventory)
        inventory.path = match.tree.root / match.files[0] if len(match.files) == 1 else None
    return inventory


FORMAT = Format("cvat", LAYOUT, "CVAT's annotations.xml", detect, read)


def _image_name(tree: Tree, label_file: str, subset: str, written: str) -> str:
    """Where a project has subsets, each one's images are in a folder of its name."""
    for prefix in (f"images/{subset}/", f"{subset}/") if subset else ():
        if tree.has_file(folder_of(label_file) + prefix + written):
            return prefix + written
    return written


def _add(inventory: Inventory, item: Item, elements: list[Element], size: dict[str, str]) -> None:
    inventory.add(item)
    if not inventory.has_objects:
        item.labels = tuple(filter(None, (element.get("label", "") for element in elements)))
        return
    with item.parsing():
        width, height = (documents.number(size.get(side) or "0") for side in ("width", "height"))
        item.stated_size = (width, height)
        item.shapes = list(_shapes(inventory, item, elements))


def _shapes(inventory: Inventory, item: Item, elements: list[Element]) -> Iterator[Shape]:
    for element in elements:
        if element.tag not in WITH_AREA:
            what = f"<{element.tag}> elements, which are neither boxes nor masks"
            inventory.report_unused(item.origin, what)
            if element.tag != "tag":
                item.unused_shape_count += 1
            continue
        shape = _shape(element)
        attributes = {child.get("name", ""): child.text for child in element.iterfind("attribute")}
        shape.difficult = documents.flag(attributes.pop("difficult", None), "difficult")
        shape.crowd = documents.flag(attributes.pop("is_crowd", None), "is_crowd")
        for key in attributes:
            inventory.report_unused(item.origin, f"the attribute '{key}'")
        # Grouped outlines are one object's visible parts. Grouped boxes stay apart, as in CVAT.
        if element.tag != "box" and element.get("group_id", "") not in ("", "0"):
            shape.group = element.get("group_id")
        yield shape


def _shape(element: Element) -> Shape:
    def numbers(*keys: str) -> list[float]:
        return [documents.number(element.get(key, "")) for key in keys]

    label, degrees = element.get("label", ""), documents.number(element.get("rotation") or "0")
    if element.tag == "box":
        return Rectangle(label, numbers("xtl", "ytl", "xbr", "ybr"), degrees=degrees)
    if element.tag == "ellipse":
        x, y, radius_x, radius_y = numbers("cx", "cy", "rx", "ry")
        return Ellipse(label, (x, y), (radius_x, radius_y), degrees)
    if element.tag == "polygon":
        texts = re.split("[,;]", element.get("points", ""))
        return Polygon(label, [list(map(documents.number, texts))])

    runs = list(map(documents.number, element.get("rle", "").split(",")))
    place = numbers("left", "top", "width", "height")
    if not all(value.is_integer() for value in [*runs, *place]) or min(*runs, *place[2:]) < 0:
        raise UnusableLabels("a mask has a number that is not a count of pixels")
    left, top, width, height = map(int, place)
    return Painting(label, functools.partial(_mask_pixels, runs, width, height), left, top)


def _mask_pixels(runs: list[float], width: int, height: int, image_size: Size) -> np.ndarray:
    """Expand runs that go along the rows of a mask's own box. The first is of empty pixels."""
    most_pixels = (image_size[0] + 1) * (image_size[1] + 1)
    if sum(runs) != width * height or not 0 < width * height <= most_pixels:
        raise UnusableLabels("the runs of a mask do not fill its box")
    is_painted = np.arange(len(runs)) % 2 == 1
    return np.repeat(is_painted, np.array(runs, np.int64)).reshape(height, width)


def _add_frames(inventory: Inventory, name: str, split: str | None, top: Element) -> None:
    """Add the images that tracks pass through. CVAT writes a shape for every frame of a track."""
    visible: dict[FrameKey, list[Element]] = defaultdict(list)
    gaps: list[tuple[str | None, range]] = []  # frames inside a track for which it lists nothing
    for track in top.iterfind("track"):
        track_split = vocabulary.split_mentioned(track.get("subset", "")) or split
        if not all(FRAME_NUMBER.fullmatch(shape.get("frame", "")) for shape in track):
            raise ResnetkitError(
                f"In {inventory.root / name}, a track has a shape with no frame number. "
                "Export it again."
            )
        by_frame = sorted(track, key=lambda shape: int(shape.attrib["frame"]))
        for shape, following in itertools.pairwise([*by_frame, *by_frame[-1:]]):
            frame, next_frame = int(shape.attrib["frame"]), int(following.attrib["frame"])
            if shape.get("outside") != "1":
                shape.attrib |= {key: track.get(key, "") for key in ("label", "group_id")}
                visible[track_split, frame].append(shape)
                if next_frame > frame + 1:
                    gaps.append((track_split, range(frame + 1, next_frame)))

    frames = _frames(inventory, name, split, top, {key[0] for key in visible})
    size = {side: top.findtext(f"meta//original_size/{side}") or "" for side in ("width", "height")}
    for (frame_split, frame), image in frames.items():
        item = Item(image, name, split=frame_split)
        if any(frame_split == gap_split and frame in gap for gap_split, gap in gaps):
            item.lack_of_labels = f"a track of {name} passes through it with no shape listed"
        _add(inventory, item, visible.get((frame_split, frame), []), size)
    for _, frame in visible.keys() - frames.keys():
        detail = f"it has shapes in {name}, but is not found"
        inventory.report("missing", f"frame_{frame:06}", detail)


def _frames(
    inventory: Inventory, name: str, split: str | None, top: Element, track_splits: set[str | None]
) -> dict[FrameKey, str]:
    """Return the image of each frame.

    CVAT saves a video's frames under their numbers. Uploaded images keep their names, and so do
    frames that another program extracted, so their frames are their positions in the task.
    """
    prefix = name.partition("/")[0] + "/" if vocabulary.split_of_folders(name) else ""
    path, images = inventory.root / name, inventory.tree.images_under(prefix)
    if not images:
        raise ResnetkitError(
            f"{path} is CVAT for video, and its frames are not beside it. "
            "Export it with 'Save images'."
        )
    numbers = _frame_numbers(top)
    is_video = all(mode.text != MODE_OF_IMAGES for mode in top.iterfind("meta//mode"))
    if is_video:
        frames = _frames_by_name(path, images, split, track_splits)
        if frames and (numbers is None or all(number in numbers for _, number in frames)):
            return frames

    # A task's order is not in the file. It is by name unless the user chose otherwise.
    images = sorted(images)
    is_order_clear = images == sorted(images, key=_with_numbers_padded)
    if numbers is None or len(numbers) != len(images) or not is_order_clear:
        raise ResnetkitError(
            f"{path} has tracks, which give each frame's position and not its file, and the "
            f"{counted(len(images), 'image')} beside it cannot be matched to those positions. "
            "Export it as 'CVAT for images', with 'Save images'."
        )
    inventory.notes.note(
        f"The frames of {name} are taken to be the images in the order of their names. If the task "
        "was sorted otherwise, export it as 'CVAT for images'."
    )
    task_split = next(iter(track_splits), split)
    return {(task_split, number): image for number, image in zip(numbers, images, strict=True)}


def _frame_numbers(top: Element) -> range | None:
    """Return the numbers of the exported frames, if the file is of one task or job."""
    tasks = top.findall("meta//size/..")
    if len(tasks) != 1:
        return None
    size, start = tasks[0].findtext("size", ""), tasks[0].findtext("start_frame") or "0"
    stated_step = FRAME_STEP.search(tasks[0].findtext("frame_filter", ""))
    if not (FRAME_NUMBER.fullmatch(size) and FRAME_NUMBER.fullmatch(start)):
        return None
    step = int(stated_step[1]) if stated_step else 1
    return range(int(start), int(start) + int(size) * step, step)


def _with_numbers_padded(name: str) -> str:
    """Return a key by which 2.jpg comes before 10.jpg."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)


def _frames_by_name(
    path: Path, images: list[str], split: str | None, track_splits: set[str | None]
) -> dict[FrameKey, str]:
    """Return the images that are named as CVAT saves frames, such as frame_000000.PNG."""
    frames: dict[FrameKey, str] = {}
    for image in images:
        match = FRAME_NAME.fullmatch(without_suffix(file_name(image)))
        if match is None:
            continue
        by_folder = vocabulary.split_of_folders(image)
        key = (by_folder if by_folder in track_splits else split, int(match[1]))
        if frames.setdefault(key, image) != image:
            raise ResnetkitError(
                f"{path} has tracks, and {frames[key]} and {image} have the same frame number. "
                "Export it as 'CVAT for images'."
            )
    return frames
