"""The inputs of `wide.py` at two sizes, and the models that its rows need.

Each is made when a row first asks for it, and none of that is timed.
"""

import csv
import itertools
import json
import shutil
import sys
import tempfile
from collections import defaultdict
from functools import cached_property
from pathlib import Path

import torch
import torchvision
from common import IMAGENET_PIXELS, photos_of, resized

import resnetkit

SMALL, LARGE = 1, 10  # the scales, by which the numbers below are multiplied
PHOTOS = 44  # int8 needs 20 to calibrate on and 20 to measure on
BOXED_IMAGES = 10
DETECTOR_STEPS = 2
STUDY_STEPS = 5
CLASSES = 4  # at every scale
DETECTOR_BATCH = 2
# The second has 11 times the weights of the first.
ARCHITECTURES = {SMALL: "resnet18", LARGE: "wide_resnet101_2"}


class Models:
    """The trained models, which both scales share. They learn from a small set of their own."""

    def __init__(self, inputs):
        self.inputs = inputs

    @cached_property
    def classifier(self):
        return self._train(self.inputs.photos, model="resnet18", steps=2)

    @cached_property
    def rival(self):
        """A second run on the same images, to compare with."""
        return self._train(self.inputs.photos, model="resnet18", steps=2, lr=1e-4)

    @cached_property
    def default_classifier(self):
        return self._train(self.inputs.photos)

    @cached_property
    def detector(self):
        return self._train(self.inputs.boxes, steps=1, batch_size=DETECTOR_BATCH)

    @cached_property
    def export(self):
        return resnetkit.export(self.classifier, out=f"{self.inputs.new}.onnx").out

    def _train(self, data, **options):
        return resnetkit.train(data, out=self.inputs.new, **options).run


class Inputs:
    """The inputs at one scale. A row's command names them in braces, as in {photos}."""

    def __init__(self, photo_source, box_source, folder, scale, models=None):
        """Without `models`, these are the inputs that the models learn from."""
        self.photo_source = photo_source
        self.box_source = box_source
        self.folder = Path(tempfile.mkdtemp(dir=folder))
        self.scale = scale
        self.models = models
        self.architecture = ARCHITECTURES[scale]
        self.detector_steps = DETECTOR_STEPS * scale
        self.detector_batch = DETECTOR_BATCH
        self.study_steps = STUDY_STEPS * scale
        self._numbers = itertools.count()

    def __getitem__(self, name):
        return getattr(self, name)

    @property
    def new(self):
        """A path that is not used yet."""
        return self.folder / f"output-{next(self._numbers)}"

    @cached_property
    def photos(self):
        """Class folders, with copies from the source's largest classes."""
        by_class = defaultdict(list)
        for file in photos_of(self.photo_source):
            by_class[file.parent.name].append(file)
        largest = sorted(by_class.values(), key=len, reverse=True)[:CLASSES]
        in_turns = itertools.chain.from_iterable(itertools.zip_longest(*largest))
        files = [file for file in in_turns if file]
        description = f"JPEG files in the {CLASSES} largest classes of {self.photo_source}"
        for file in self._take(files, PHOTOS, description):
            class_folder = self.folder / "photos" / file.parent.name
            class_folder.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, class_folder)
        return self.folder / "photos"

    @property
    def files(self):
        return photos_of(self.photos)

    @cached_property
    def photo(self):
        """One photo, whose number of pixels grows with the scale."""
        return photos_of(resized(self.files[:1], self.new, IMAGENET_PIXELS * self.scale))[0]

    @cached_property
    def unlabelled(self):
        """The photos in one folder, which `train` must refuse."""
        folder = self.new
        folder.mkdir()
        for number, file in enumerate(self.files):
            shutil.copy(file, folder / f"{number}.jpg")
        return folder

    @cached_property
    def boxes(self):
        """Images with a table of their boxes, whatever the layout of the source."""
        folder = self.new
        folder.mkdir()
        rows = [("filename", "xmin", "ymin", "xmax", "ymax", "class")]
        for number, item in enumerate(self._boxed_items()):
            name = f"{number}{Path(item['path']).suffix}"
            shutil.copy(Path(self.box_source, item["path"]), folder / name)
            rows += [(name, *boxed["box"], boxed["label"]) for boxed in item["objects"]]
        _write_table(folder / "boxes.csv", rows)
        return folder

    @property
    def boxed_files(self):
        return [file for file in self.boxes.iterdir() if file.suffix != ".csv"]

    @cached_property
    def checkpoint(self):
        """torchvision's state dict of the architecture, with random weights."""
        path = f"{self.new}.pth"
        torch.save(torchvision.models.get_model(self.architecture).state_dict(), path)
        return path

    @cached_property
    def model_file(self):
        return resnetkit.convert(self.checkpoint, out=f"{self.new}.safetensors").out

    @cached_property
    def index(self):
        return resnetkit.index(self.models.classifier, self.photos, out=self.new).out

    @property
    def labels(self):
        """A new table for `label`, in which every other photo has its class."""
        path = Path(f"{self.new}.csv")
        rows = [(file.relative_to(self.folder), file.parent.name) for file in self.files[::2]]
        _write_table(path, [("image", "label"), *rows])
        return path

    def _boxed_items(self):
        """Return lines of `check --items` for images that have boxes."""
        listing = self.new
        resnetkit.check(self.box_source, items=listing)
        items = map(json.loads, listing.read_text(encoding="utf-8").splitlines())
        items = [item for item in items if item["objects"]]
        return self._take(items, BOXED_IMAGES, f"images with boxes in {self.box_source}")

    def _take(self, items, count, description):
        """Return `count` items times the scale. Those that the models learn from come first."""
        start = count if self.models else 0
        stop = start + count * self.scale
        if len(items) < stop:
            sys.exit(f"This needs {stop} {description}, and there are {len(items)}.")
        return items[start:stop]


def _write_table(path, rows):
    with path.open("w", encoding="utf-8", newline="") as table:
        csv.writer(table).writerows(rows)
