"""Generated scenes of coloured shapes, and writers of their labels in each format."""

import json

import numpy as np
from helpers import COLOURS, FIXTURES, LABELS, save
from PIL import Image, ImageDraw

from resnetkit.config.reading import ReadOptions
from resnetkit.core.errors import ResnetkitError
from resnetkit.core.progress import Reporter
from resnetkit.data import masks
from resnetkit.data.opening import open_dataset
from resnetkit.results import Object
from resnetkit.weights import file
from resnetkit.workflows.models import load_model

NAMES = ["blob", "gem"]
CATEGORY_IDS = {"gem": 0, "unused": 7, "blob": 90}
SIZE = (80, 64)
SMALL = [
    "--model",
    "cifar-resnet8",
    "--precision",
    "fp32",
    "--set",
    "channels=16",
    "--set",
    "size=48",
]
FEW = ["--set", "proposals=30", "--set", "regions=24", "--set", "region_size=4"]
FEWEST = {"channels": 16, "size": 48, "proposals": 8, "regions": 8, "region_size": 4}
# A block of small objects with one of another class in its middle, and two that stand alone,
# one of them in a corner.
CROWD_SIZE = (600, 400)
CROWD = [
    *(
        Object("crowded", 0.9, (x, y, x + 12, y + 12))
        for x in range(100, 300, 20)
        for y in (100, 120, 160, 180)
    ),
    Object("enclosed", 0.8, (200, 140, 212, 152)),
    Object("alone", 0.5, (450, 300, 462, 312)),
    Object("corner", 0.5, (588, 0, 600, 12)),
]


def white_share(picture, box):
    """How much of a box's inside is still white."""
    inside = picture.convert("RGB").crop(np.add(box, [1, 1, -1, -1]).tolist())
    return (np.asarray(inside) > 240).all(2).mean()


def outline(label, box):
    """A blob fills its box, and a gem is the diamond in it."""
    x1, y1, x2, y2 = box
    x, y = (x1 + x2) / 2, (y1 + y2) / 2
    return [x1, y1, x2, y1, x2, y2, x1, y2] if label == "blob" else [x, y1, x2, y, x, y2, x1, y]


def scene(seed, count=2):
    """An image, and its objects as (label, box): one in each half."""
    rng = np.random.default_rng(seed)
    image = Image.fromarray(rng.integers(90, 150, (6, 6, 3), dtype=np.uint8)).resize(
        SIZE, Image.Resampling.BICUBIC
    )
    objects = []
    for half in rng.permutation(2)[:count].tolist():
        label, (width, height) = int(rng.integers(2)), rng.integers(20, 34, 2).tolist()
        x, y = 40 * half + int(rng.integers(40 - width)), int(rng.integers(64 - height))
        objects.append((NAMES[label], (x, y, x + width, y + height)))
        ImageDraw.Draw(image).polygon(
            outline(NAMES[label], (x, y, x + width - 1, y + height - 1)), COLOURS[label]
        )
    return image, objects


def scenes(train=8, val=4, count=2):
    seeds = {"train": range(train), "val": range(1000, 1000 + val)}
    return {
        split: {f"s{seed}": scene(seed, count) for seed in own}
        for split, own in seeds.items()
        if own
    }


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path


def xml(objects, size=SIZE, extra=""):
    sides = "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>"
    listed = "".join(
        f"<object><name>{label}</name>{extra}{sides.format(*box)}</object>"
        for label, box in objects
    )
    stated_size = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return f"<annotation>{stated_size}{listed}</annotation>"


def voc(root, splits):
    for split, images in splits.items():
        write(root / f"ImageSets/Main/{split}.txt", "\n".join(images))
        for name, (image, objects) in images.items():
            save(image, root / f"JPEGImages/{name}.png")
            write(root / f"Annotations/{name}.xml", xml(objects, image.size))
    return root


def coco(root, splits):
    for split, images in splits.items():
        content = {
            "images": [],
            "annotations": [],
            "categories": [{"id": i, "name": n} for n, i in CATEGORY_IDS.items()],
        }
        for number, (name, (image, objects)) in enumerate(images.items(), 500):
            save(image, root / f"{split}2017/{name}.png")
            content["images"].append(
                {
                    "id": number,
                    "file_name": f"{name}.png",
                    "width": image.width,
                    "height": image.height,
                }
            )
            for label, (x1, y1, x2, y2) in objects:
                content["annotations"].append(
                    {
                        "id": len(content["annotations"]) + 1,
                        "image_id": number,
                        "category_id": CATEGORY_IDS[label],
                    }
                    | {
                        "bbox": [x1, y1, x2 - x1, y2 - y1],
                        "segmentation": [outline(label, (x1, y1, x2, y2))],
                    }
                )
        write(root / f"annotations/instances_{split}2017.json", json.dumps(content))
    return root


def yolo(root, splits):
    write(
        root / "data.yaml",
        "".join(f"{split}: images/{split}\n" for split in splits) + f"names: {NAMES[::-1]}\n",
    )
    for split, images in splits.items():
        for name, (image, objects) in images.items():
            save(image, root / f"images/{split}/{name}.png")
            rows = [
                [
                    1 - NAMES.index(label),
                    *np.divide(
                        [(x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1], image.size * 2
                    ).round(6),
                ]
                for label, (x1, y1, x2, y2) in objects
            ]
            write(
                root / f"labels/{split}/{name}.txt",
                "".join(" ".join(map(str, row)) + "\n" for row in rows),
            )
    return root


WRITERS = {"voc": voc, "coco": coco, "yolo": yolo}


def stored_detector(path, classes=NAMES, **detection):
    """A trained detector of these scenes, with masks, under a changed card."""
    model = load_model(FIXTURES / "detector-1.safetensors", Reporter())
    card = model.card.changed(classes=classes, detection=model.card.detection.changed(**detection))
    file.save(file.Model(card, model.network), path)
    return path


def opened(data, task=None, **options):
    """Return each split's (label, box) pairs by image stem, and the problems as (kind, path)."""
    dataset = open_dataset(data, Reporter(), LABELS.get(task), ReadOptions(**options))
    boxes = {
        name: {
            image.rpartition("/")[2].rpartition(".")[0]: [
                (dataset.classes[label], tuple(box))
                for label, box in zip(
                    own.labels, own.boxes.astype(float).round(2).tolist(), strict=True
                )
            ]
            for image, own in split.objects.items()
        }
        for name, split in dataset.splits.items()
    }
    return boxes, [(problem.kind, problem.path) for problem in dataset.problems]


def labels_of(splits):
    return {
        split: {name: objects for name, (_, objects) in images.items()}
        for split, images in splits.items()
    }


def only_image(data, task=None):
    """The (label, box) pairs of a data set that has one image."""
    (images,) = opened(data, task)[0].values()
    (objects,) = images.values()
    return objects


def said(data, task=None):
    """The notes and the problems, as one text."""
    reporter = Reporter()
    problems = open_dataset(data, reporter, LABELS.get(task)).problems
    return "\n".join(
        [
            *reporter.notes,
            *(f"{problem.kind} {problem.path}: {problem.detail}" for problem in problems),
        ]
    )


def masks_of(data):
    """The first image's masks, as arrays of true and false."""
    objects = next(iter(open_dataset(data, Reporter(), LABELS["segment"]).splits.values())).objects
    own = objects[min(objects)]
    return [np.asarray(masks.bitmap(own, at)) > 0 for at in range(len(own))]


def is_read_inside_its_images(data, task):
    """Return whether scenes are read. Boxes must be in bounds, and a refusal must name them."""
    try:
        splits, _ = opened(data, task)
    except ResnetkitError as error:
        assert data in str(error) or "labelled more than once" in str(error)
        return False
    objects = [pair for images in splits.values() for pairs in images.values() for pair in pairs]
    assert objects
    assert all(
        0 <= x1 < x2 <= SIZE[0] and 0 <= y1 < y2 <= SIZE[1] for _, (x1, y1, x2, y2) in objects
    )
    return True
