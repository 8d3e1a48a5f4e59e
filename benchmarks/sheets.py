"""A detector's mAP@.5 on photos: apart, pasted into large sheets, and enlarged to 12 megapixels."""

import json
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from common import CAMERA_PIXELS, parser_for, print_headings, print_row
from PIL import Image

import resnetkit
from resnetkit.core.progress import Reporter
from resnetkit.data.opening import open_dataset

SHEET_WIDTH = 6000
SHEET_HEIGHT = 4000
MAX_GAP = 120  # pixels between photos. Random gaps keep them out of step with the tiles.


class Photo(NamedTuple):
    image: Image.Image
    boxes: np.ndarray  # (objects, 4): x1, y1, x2, y2
    names: list[str]  # of their classes


def read_photos(data, split_name):
    """Yield the photos of a split, shuffled."""
    dataset = open_dataset(data, Reporter())
    split = dataset.splits[split_name]
    for index in np.random.default_rng(0).permutation(len(split)).tolist():
        objects = split.objects[split.names[index]]
        names = [dataset.classes[label] for label in objects.labels]
        yield Photo(split.image(index), objects.boxes, names)


def sheets(photos):
    """Yield sheets with the photos in rows, at their own size."""
    rng = np.random.default_rng(0)
    placed = []
    x = y = row_bottom = 0
    for photo in photos:
        width, height = photo.image.size
        left_gap, top_gap = rng.integers(MAX_GAP, size=2).tolist()
        if x + left_gap + width > SHEET_WIDTH:  # start a new row
            x, y = 0, row_bottom
        if y + top_gap + height > SHEET_HEIGHT:  # start a new sheet
            yield paste(placed)
            placed = []
            x = y = row_bottom = 0
        placed.append((photo, x + left_gap, y + top_gap))
        x += left_gap + width
        row_bottom = max(row_bottom, y + top_gap + height)
    yield paste(placed)


def paste(placed):
    sheet = Image.new("RGB", (SHEET_WIDTH, SHEET_HEIGHT), "grey")
    boxes, names = [], []
    for photo, left, top in placed:
        sheet.paste(photo.image, (left, top))
        boxes.append(photo.boxes + np.array([left, top, left, top]))
        names += photo.names
    return Photo(sheet, np.concatenate(boxes), names)


def enlarged(photos):
    for image, boxes, names in photos:
        scale = (CAMERA_PIXELS / (image.width * image.height)) ** 0.5
        size = (round(image.width * scale), round(image.height * scale))
        yield Photo(image.resize(size), boxes * scale, names)


def write_coco(folder, split, photos):
    (folder / split).mkdir(parents=True)
    images, annotations, category_ids = [], [], {}
    for number, (image, boxes, names) in enumerate(photos):
        image.save(folder / split / f"{number}.jpg", quality=95)
        images.append({"id": number, "file_name": f"{number}.jpg"})
        for (x1, y1, x2, y2), name in zip(boxes.tolist(), names, strict=True):
            category = category_ids.setdefault(name, len(category_ids))
            box = [x1, y1, x2 - x1, y2 - y1]
            annotations.append({"image_id": number, "category_id": category, "bbox": box})
    categories = [{"id": category, "name": name} for name, category in category_ids.items()]
    content = {"images": images, "annotations": annotations, "categories": categories}
    (folder / split / "labels.json").write_text(json.dumps(content))
    return folder


def evaluate(data, tiles, options):
    """Print a row of the table, and return its mAP@.5."""
    started = time.process_time()
    result = resnetkit.eval(options.model, data, tiles=tiles, threads=options.threads)
    seconds = time.process_time() - started
    point = result.operating_point
    scores = [f"{result.map50:.3f}", f"{point.recall:.2f}", f"{point.precision or 0:.2f}"]
    print_row(data.name, tiles, result.images, result.tiled, *scores, f"{seconds:.0f}")
    return result.map50


def compare(options, scratch):
    photos = list(read_photos(options.data, "val"))
    print_headings(
        "images", "`--tiles`", "count", "tiled", "mAP@.5", "recall", "precision", "CPU seconds"
    )
    apart = evaluate(write_coco(scratch / "apart", "val", photos), "auto", options)
    pasted = write_coco(scratch / "sheets", "val", sheets(photos))
    evaluate(pasted, "off", options)
    tiled = evaluate(pasted, "auto", options)
    large = write_coco(scratch / "enlarged", "val", enlarged(photos[: options.enlarged]))
    evaluate(large, "off", options)
    evaluate(large, "auto", options)
    print(f"\nOn sheets, tiling keeps {tiled / apart:.1%} of the mAP@.5 that the photos get apart.")


def main():
    parser = parser_for(__doc__)
    parser.add_argument("data", help="boxes with train and val splits")
    parser.add_argument("--model", help="a detector that was trained on DATA")
    parser.add_argument("--enlarged", type=int, default=30, help="how many photos to enlarge")
    parser.add_argument(
        "--write", type=Path, help="write both splits as sheets into this folder, to train on"
    )
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    if options.write:
        for split in ("train", "val"):
            write_coco(options.write, split, sheets(read_photos(options.data, split)))
    if options.model:
        with tempfile.TemporaryDirectory() as scratch:
            compare(options, Path(scratch))


if __name__ == "__main__":
    main()
