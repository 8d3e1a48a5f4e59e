"""A detector's mAP@.5 on validation photos: apart, pasted into large sheets, and each enlarged to 12 megapixels."""

import argparse
import json
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

import resnetkit
from resnetkit.core.progress import Reporter
from resnetkit.data.readers.layouts import open_dataset

SHEET, ENLARGED_PIXELS = (6000, 4000), 12e6
MOST_GAP = 120  # pixels between photos. Random gaps keep them out of step with the tiles.


def photos(data, split):
    """Each image, with its boxes and their class names."""
    dataset = open_dataset(data, Reporter())
    images = dataset.splits[split]
    for index in np.random.default_rng(0).permutation(len(images)).tolist():
        objects = images.objects[images.names[index]]
        yield (
            images.image(index),
            objects.boxes,
            [dataset.classes[label] for label in objects.labels],
        )


def sheets(apart):
    """The photos in rows, at their own size, on grey."""
    rng, places, x, y, bottom = np.random.default_rng(0), [[]], 0, 0, 0
    for photo in apart:
        (width, height), (gap, drop) = photo[0].size, rng.integers(MOST_GAP, size=2).tolist()
        if x + gap + width > SHEET[0]:
            x, y = 0, bottom
        if y + drop + height > SHEET[1]:
            places, x, y, bottom = [*places, []], 0, 0, 0
        places[-1].append(((x + gap, y + drop), *photo))
        x, bottom = x + gap + width, max(bottom, y + drop + height)
    for own in places:
        sheet = Image.new("RGB", SHEET, "grey")
        for corner, image, _, _ in own:
            sheet.paste(image, corner)
        boxes = np.concatenate([boxes + corner * 2 for corner, _, boxes, _ in own])
        yield sheet, boxes, [name for *_, names in own for name in names]


def enlarged(apart):
    for image, boxes, names in apart:
        scale = (ENLARGED_PIXELS / (image.width * image.height)) ** 0.5
        yield (
            image.resize((round(image.width * scale), round(image.height * scale))),
            boxes * scale,
            names,
        )


def write(folder, split, labelled):
    """As COCO."""
    (folder / split).mkdir(parents=True)
    images, annotations, ids = [], [], {}
    for number, (image, boxes, names) in enumerate(labelled):
        image.save(folder / split / f"{number}.jpg", quality=95)
        images.append({"id": number, "file_name": f"{number}.jpg"})
        for (x1, y1, x2, y2), name in zip(boxes.tolist(), names, strict=True):
            category = ids.setdefault(name, len(ids))
            annotations.append(
                {"image_id": number, "category_id": category, "bbox": [x1, y1, x2 - x1, y2 - y1]}
            )
    categories = [{"id": key, "name": name} for name, key in ids.items()]
    content = {"images": images, "annotations": annotations, "categories": categories}
    (folder / split / "labels.json").write_text(json.dumps(content))
    return folder


def row(title, model, data, tiles, threads):
    started = time.process_time()
    result = resnetkit.eval(model, data, tiles=tiles, threads=threads)
    point, seconds = result.operating_point, time.process_time() - started
    cells = (
        title,
        tiles,
        result.images,
        result.tiled,
        f"{result.map50:.3f}",
        f"{point.recall:.2f}",
    )
    print(
        "|",
        " | ".join(map(str, cells)),
        f"| {point.precision or 0:.2f} | {seconds:.0f} |",
        flush=True,
    )
    return result.map50


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="boxes with train and val splits")
    parser.add_argument("--model", help="a detector that was trained on DATA")
    parser.add_argument(
        "--enlarged", type=int, default=30, help="how many of the photos to enlarge"
    )
    parser.add_argument(
        "--write", type=Path, help="write both splits as sheets into this folder, to train on"
    )
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    if options.write:
        for split in ("train", "val"):
            write(options.write, split, sheets(photos(options.data, split)))
    if options.model:
        apart = list(photos(options.data, "val"))
        print(
            "| images | `--tiles` | count | tiled | mAP@.5 | recall | precision | CPU seconds |\n"
            + "|---" * 8
            + "|"
        )
        with tempfile.TemporaryDirectory() as scratch:
            alone = row(
                "apart",
                options.model,
                write(Path(scratch, "apart"), "val", apart),
                "auto",
                options.threads,
            )
            scores = {}
            for title, labelled in (
                ("sheets", sheets(apart)),
                ("enlarged", enlarged(apart[: options.enlarged])),
            ):
                data = write(Path(scratch, title), "val", labelled)
                scores[title] = [
                    row(title, options.model, data, tiles, options.threads)
                    for tiles in ("off", "auto")
                ]
        print(
            f"\nOn sheets, tiling keeps {scores['sheets'][1] / alone:.1%} of the mAP@.5 that the photos get apart."
        )
