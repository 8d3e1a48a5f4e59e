"""Where training crops lie, and the objects that they teach."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from box_helpers import NAMES, coco, scene, scenes
from helpers import COLOURS, LABELS, on_cpu

from resnetkit.config import architectures
from resnetkit.config.card import Card, Detection, Preprocessing
from resnetkit.config.recipes import RecipeContext
from resnetkit.core.progress import Reporter
from resnetkit.data.objects import Objects
from resnetkit.data.opening import open_dataset
from resnetkit.tasks.detection import batches, recipes
from resnetkit.tasks.detection.losses import IGNORED


def training_split(folder, splits, task):
    return open_dataset(coco(folder, splits), Reporter(), LABELS[task]).splits["train"]


def batcher_for(split, **settings):
    """Return the batches of the default recipe with these settings."""
    context = RecipeContext(
        architecture=architectures.parse("resnet18"),
        images=len(split),
        side=None,
        fixed_size=None,
        mirrorable=True,
        accelerated=False,
        device_memory=0,
    )
    settings = {"name": "finetune", "model": "resnet18", "lighting": 0.05, "steps": 3} | settings
    recipe = recipes.resolve(settings, context, recipes.BoxData.of(split))
    card = Card(
        architecture="resnet18",
        classes=NAMES,
        preprocessing=Preprocessing(size=recipe.data.size, resize="whole"),
        task="segment",
        detection=Detection(**dict(recipe.detector)),
    )
    job = SimpleNamespace(recipe=recipe, runtime=on_cpu(), workers=0, unreadable={})
    return batches.BoxBatcher(batches.detector_crops(split, card, job), card, job)


def fixed(*uniforms):
    return batches.RandomNumbers(uniforms)


def mask_agreement(pixels, box, label, mask):
    """Return the fraction of a mask that says rightly whether the object's colour is there."""
    x1, y1, x2, y2 = box.tolist()
    centres = (np.arange(len(mask)) + 0.5) / len(mask)
    xs = (x1 + centres * (x2 - x1)).astype(int)
    ys = (y1 + centres * (y2 - y1)).astype(int)
    has_colour = np.abs(pixels[np.ix_(ys, xs)] - np.array(COLOURS[label])).max(2) < 50
    return (has_colour == (mask.numpy() > 127)).mean()


@pytest.mark.parametrize(
    ("settings", "source", "least_agreement"),
    [
        ({"size": 128, "window": None, "jitter": 1}, batches.WholeImages, 0.88),
        ({"size": 128, "window": 96}, batches.Windows, 0.85),
        ({"size": 128, "tile": 45}, batches.Tiles, 0.85),
    ],
)
def test_boxes_and_masks_stay_on_their_objects(tmp_path, settings, source, least_agreement):
    split = training_split(tmp_path / "data", scenes(12, 0), "segment")
    batcher = batcher_for(split, batch_size=8, **settings)
    assert type(batcher.source) is source
    preprocessing = batcher.source.card.preprocessing
    agreements = []
    for ((inputs, _, boxes, labels, masks, _),) in batcher(0):
        if source is batches.Windows:
            assert inputs.shape == (8, 3, 96, 96)
        pixels = 255 * (inputs.permute(0, 2, 3, 1).numpy() * preprocessing.std + preprocessing.mean)
        for image, row in (labels >= 0).nonzero().tolist():
            box, label, mask = boxes[image, row], labels[image, row], masks[image, row]
            agreements.append(mask_agreement(pixels[image], box, label, mask))
    assert len(agreements) > 18
    assert min(agreements) > least_agreement


def test_an_object_that_is_scaled_to_under_a_pixel_is_ignored(tmp_path):
    image, _ = scene(0)
    objects = [("blob", (5, 5, 6, 9)), ("gem", (9, 9, 40, 40))]
    split = training_split(tmp_path / "data", {"train": {"a": (image, objects)}}, "detect")
    source = batcher_for(split, size=48, window=None, jitter=0).source
    crop = source.crop(0, None, fixed(0.5, 0.5, 0.5))
    assert (crop.labels == IGNORED).tolist() == [True, False]


def test_an_object_that_a_window_cuts_is_ignored(tmp_path):
    image, _ = scene(0)
    # The window ends at x = 50, and so holds 100%, 90% and 60% of these.
    objects = [("blob", (0, 0, 10, 20)), ("gem", (41, 0, 51, 20)), ("gem", (44, 20, 54, 40))]
    split = training_split(tmp_path / "data", {"train": {"a": (image, objects)}}, "detect")
    source = batcher_for(split, size=64, window=50, jitter=0).source
    crop = source.crop(0, None, fixed(0.5, 0.5, 0, 0))  # no zoom or stretch, at the top left
    assert crop.pixels.shape == (50, 50, 3)
    assert (crop.labels == IGNORED).tolist() == [False, False, True]


def test_a_rare_class_gets_more_windows_than_its_fraction_of_the_objects():
    common = Objects(
        size=(9, 9),
        boxes=np.float32([[0, 0, 5, 5]]),
        labels=np.array([0]),
        difficult=np.zeros(1, bool),
        crowd=np.zeros(1, bool),
        outlines=(),
        frame=(9, 9),
    )
    rare = replace(common, labels=np.array([1]))
    targets, probabilities = batches.window_targets([common] * 9 + [rare])
    on_objects = probabilities[[index is not None for _, index in targets]]
    assert probabilities.sum() == pytest.approx(1)
    assert on_objects.sum() == pytest.approx(0.75)
    assert on_objects[-1] / on_objects[0] == pytest.approx(3)


def test_a_window_holds_its_object_and_stays_in_the_image():
    rng = np.random.default_rng(0)
    image_size = (90, 85)
    for top_left, size in rng.uniform(2, 42, (100, 2, 2)):
        box = np.concatenate([top_left, top_left + size])
        region = batches.region_around(box, np.array([45, 60]), image_size, fixed(*rng.random(2)))
        in_order = [(0, 0), region[:2], box[:2], box[2:], region[2:], image_size]
        assert np.diff(in_order, axis=0).min() > -1e-4
        assert region[2:] - region[:2] == pytest.approx([45, 60])


@pytest.mark.parametrize("settings", [{"window": None}, {"window": 48}, {"tile": 48}])
def test_an_image_that_has_become_unreadable_is_reported_and_teaches_nothing(tmp_path, settings):
    split = training_split(tmp_path / "data", scenes(2, 0), "segment")
    batcher = batcher_for(split, size=64, batch_size=2, steps=8, **settings)
    for file in (tmp_path / "data").rglob("*.png"):
        file.write_bytes(b"not an image")
    labels = [labels for ((_, _, _, labels, _, _),) in batcher(0)]
    assert torch.cat(labels).unique().tolist() == [IGNORED]
    assert batcher.job.unreadable.keys() == set(split.names)
