"""Round trips through datumaro, which is CVAT's library, and Label Studio's converter.

Each tool exports known boxes, polygons, masks and tags, on photos in all eight EXIF orientations,
and resnetkit reads the export. Each also imports what `predict --dataset` writes and exports it
again. The exit status is 1 if any trip loses, moves or adds a shape.
"""

import json
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from common import parser_for, print_headings, print_row
from PIL import ExifTags, Image
from pycocotools import mask as coco

import resnetkit
from resnetkit.core.errors import ResnetkitError
from resnetkit.core.progress import Reporter
from resnetkit.data import masks
from resnetkit.data.dataset import LabelKind
from resnetkit.data.opening import open_dataset

DETECTOR = Path(__file__).parents[1] / "tests/fixtures/detector-1.safetensors"  # it has masks
CLASSES = ["bolt", "hex nut", "écrou"]
SIZE = (180, 240)  # of every upright photo
CELL = 60  # each shape has a square of its own
BOX_TOLERANCE = 2  # pixels. Label Studio's VOC rounds the corner down, and then the size.
LEAST_MASK_IOU = 0.9  # Label Studio traces a brush through the centres of its outer pixels
# What stores an upright picture under each EXIF orientation.
STORING = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


@dataclass
class Shape:
    label: str
    box: list | None = None  # None for a tag
    pixels: np.ndarray | None = None

    def is_like(self, other):
        if self.label != other.label or self.box is None:
            return self.label == other.label
        if np.abs(np.subtract(self.box, other.box)).max() > BOX_TOLERANCE:
            return False
        if self.pixels is None or other.pixels is None:
            return True
        shared, either = self.pixels & other.pixels, self.pixels | other.pixels
        return shared.sum() >= LEAST_MASK_IOU * either.sum()


def draw_shape(kind, cell, random, mask_file):
    """Return a shape in one cell of the photo. A polygon or mask has pixels in `mask_file`."""
    row, column = divmod(cell, SIZE[0] // CELL)
    left, top = (np.array([column, row]) * CELL + random.integers(1, 8, 2)).tolist()
    right, bottom = (np.array([left, top]) + random.integers(40, 52, 2)).tolist()
    shape = {"kind": kind, "label": str(random.choice(CLASSES)), "box": [left, top, right, bottom]}
    pixels = np.zeros(SIZE[::-1], bool)
    if kind == "polygon":
        shape["points"] = [[left, top], [right, top + 9], [left + 12, bottom]]
        (encoded,) = coco.frPyObjects([np.ravel(shape["points"]).tolist()], *SIZE[::-1])
        pixels = masks.expand(encoded)
    elif kind == "mask":  # an L
        pixels[top:bottom, left:right] = True
        pixels[top : top + 12, right - 15 : right] = False
    if pixels.any():
        Image.fromarray(pixels).save(mask_file)
        shape["mask"] = str(mask_file)
    return shape


def make_scenes(folder):
    """Write the photos, and return them with their shapes."""
    random = np.random.default_rng(0)
    (folder / "photos").mkdir()
    photos = []
    for number in range(16):
        shapes = [{"kind": "tag", "label": CLASSES[number % len(CLASSES)]}]
        cells = random.permutation(SIZE[0] * SIZE[1] // CELL**2).tolist()
        for kind, cell in zip(["box", "polygon", "mask", "rotated box"] * 2, cells, strict=False):
            shapes.append(draw_shape(kind, cell, random, folder / f"mask-{number}-{cell}.png"))
        coarse = random.integers(0, 256, (8, 6, 3), dtype=np.uint8)
        image, exif = Image.fromarray(coarse).resize(SIZE), Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation = 1 + number % 8
        stored = image.transpose(STORING[orientation]) if orientation in STORING else image
        path = folder / f"photos/part {number}.jpg"
        stored.save(path, exif=exif)
        split = "val" if number >= 12 else "train"
        photos.append({"path": str(path), "size": SIZE, "split": split, "shapes": shapes})
    return photos


def drawn(photos, kinds):
    """Return the shapes of these kinds that went in, by the photo's stem."""
    expected = {}
    for photo in photos:
        shapes = expected[Path(photo["path"]).stem] = []
        for shape in photo["shapes"]:
            if shape["kind"] in kinds.split("+"):
                pixels = np.array(Image.open(shape["mask"])) if "mask" in shape else None
                shapes.append(Shape(shape["label"], shape.get("box"), pixels))
    return expected


def make_drafts(folder):
    """Write a draft in each format, and return the objects in each, by the photo's stem."""
    drafts = {}
    for name in ("yolo", "yolo-flat", "voc", "coco"):
        options = {"dataset": folder / "drafts" / name, "format": name, "min_score": 0.2}
        drafts[name] = {}
        for prediction in resnetkit.predict(DETECTOR, folder / "photos", **options).predictions:
            shapes = drafts[name][Path(prediction.path).stem] = []
            for answer in prediction.objects:
                pixels = masks.expand(answer.mask) if name == "coco" else None
                shapes.append(Shape(answer.label, answer.box, pixels))
    return drafts


def read(folder, with_masks):
    """Return the shapes that resnetkit would train on or score, by the photo's stem."""
    dataset = open_dataset(folder, Reporter(), LabelKind.MASKS if with_masks else None)
    by_stem = {}
    for split in dataset.splits.values():
        for position, name in enumerate(split.names):
            shapes = by_stem[Path(name).stem] = []
            objects = split.objects.get(name)
            if objects is None:
                shapes += [Shape(dataset.classes[label]) for label in split.labels_of(position)]
                continue
            for index in np.flatnonzero(objects.counted):
                pixels = masks.expand(masks.of_object(objects, index)) if with_masks else None
                label = dataset.classes[objects.labels[index]]
                shapes.append(Shape(label, objects.boxes[index], pixels))
    return by_stem


def compare(expected, actual):
    """Return how many shapes were read rightly, and how many others were read."""
    right_count = 0
    for stem, shapes in expected.items():
        unmatched = list(actual.get(stem, ()))
        for shape in shapes:
            matches = [index for index, other in enumerate(unmatched) if shape.is_like(other)]
            if matches:
                del unmatched[matches[0]]
                right_count += 1
    return right_count, sum(map(len, actual.values())) - right_count


def outcome(trip, expected):
    """Return a trip's result in words, and whether it is right."""
    if trip["error"]:
        return f"the tool stops: {trip['error']}", False
    shapes = [shape for photo_shapes in expected.values() for shape in photo_shapes]
    with_masks = all(shape.pixels is not None for shape in shapes)
    try:
        right_count, wrong_count = compare(expected, read(trip["folder"], with_masks))
    except ResnetkitError as error:
        return f"refused: {error}", False
    text = f"{right_count} of {len(shapes)}" + (", with their pixels" if with_masks else "")
    if wrong_count:
        text += f"; {wrong_count} wrong"
    return text, 0 < right_count == len(shapes) and not wrong_count


def run(folder, tools_python):
    photos = make_scenes(folder)
    (folder / "scenes.json").write_text(json.dumps({"classes": CLASSES, "photos": photos}))
    drafts = make_drafts(folder)
    subprocess.run(
        [tools_python, Path(__file__).with_name("round_trip_tools.py"), folder], check=True
    )

    print_headings("tool", "format", "holds", "shapes read rightly")
    failures = 0
    for trip in json.loads((folder / "trips.json").read_text()):
        is_draft = trip["holds"] == "draft"
        expected = drafts[trip["format"]] if is_draft else drawn(photos, trip["holds"])
        text, is_right = outcome(trip, expected)
        print_row(trip["tool"], trip["format"], trip["holds"], text)
        failures += not is_right
    return failures


def main():
    parser = parser_for(__doc__)
    parser.add_argument("python", help="a Python that has datumaro and label-studio-sdk")
    parser.add_argument("--keep", type=Path, help="a new folder in which to leave the files")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.keep or Path(scratch)).absolute()
        folder.mkdir(exist_ok=True)
        failures = run(folder, options.python)
    sys.exit(f"{failures} trips failed." if failures else 0)


if __name__ == "__main__":
    main()
