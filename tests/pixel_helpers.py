"""Generated images with a class for each pixel."""

import numpy as np
from helpers import blotches, save
from PIL import Image, ImageDraw

from resnetkit.config.reading import ReadOptions
from resnetkit.core.progress import Reporter
from resnetkit.data.dataset import LabelKind
from resnetkit.data.opening import open_dataset

NAMES = ["background", "disc", "wire"]
COLOURS = np.array([(0, 0, 0), (230, 40, 40), (40, 80, 250)], np.uint8)
SIZE = (72, 56)
SMALL = {"size": 56, "crop": 32, "crops": 1, "channels": 32, "mirror": "random", "twins": False}


def scene(seed, size=SIZE):
    """Return an image with a disc and a wire of two pixels, and its labels."""
    rng = np.random.default_rng(seed)
    mask = Image.new("L", size)
    pen = ImageDraw.Draw(mask)
    pen.circle((rng.uniform(0.25, 0.75, 2) * size).tolist(), rng.uniform(7, 12), fill=1)
    pen.line([0, rng.uniform(0, size[1]), size[0], rng.uniform(0, size[1])], fill=2, width=2)
    labels = np.array(mask)
    ground = np.asarray(blotches(seed).convert("L").resize(size))[..., None] // 2 + 60
    return Image.fromarray(np.where(labels[..., None], COLOURS[labels], ground)), labels


def mask_folders(root, counts=None, as_mask=Image.fromarray, names=NAMES, suffix="png"):
    """Write `images/` beside `masks/` in a folder for each split, and return `root`."""
    seed = 0
    for split, count in (counts or {"": 6}).items():
        for _ in range(count):
            image, labels = scene(seed)
            save(image, root / split / f"images/{seed}.png")
            save(as_mask(labels), root / split / f"masks/{seed}.{suffix}")
            seed += 1
    if names:
        (root / "classes.txt").write_text("\n".join(names))
    return root


def opened(data, task=None, layout=None):
    kind = LabelKind.PIXELS if task == "semantic" else None
    return open_dataset(data, Reporter(), kind, ReadOptions(layout))


def class_maps(dataset):
    """Return each image's labels by its name."""
    maps = {}
    for split in dataset.splits.values():
        for index, name in enumerate(split.names):
            maps[name] = split.regions(index).class_map()
    return maps
