"""The default detector's crops and loss."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from box_helpers import NAMES, coco, scenes
from helpers import COLOURS, LABELS, on_cpu
from PIL import Image
from torchvision.ops import box_convert, box_iou

from resnetkit.config import architectures
from resnetkit.config.card import Card, Detection, Preprocessing
from resnetkit.config.recipes import RecipeContext
from resnetkit.core.progress import Reporter
from resnetkit.data.objects import Objects
from resnetkit.data.readers.layouts import open_dataset
from resnetkit.models.detection import geometry
from resnetkit.tasks.detection import quality_loss, recipes, tile_batches, window_batches


def random_boxes(count, seed):
    return box_convert(
        20 * torch.rand(count, 4, generator=torch.Generator().manual_seed(seed)) + 1, "xywh", "xyxy"
    )


def test_paired_iou_is_the_diagonal_of_torchvisions():
    first, second = random_boxes(50, 0), random_boxes(50, 1)
    assert torch.allclose(quality_loss.paired_iou(first, second), box_iou(first, second).diagonal())


def test_a_tiny_object_gets_as_many_anchors_as_a_large_one():
    anchors = geometry.anchors(torch.zeros(1, 1, 32, 32), 8, (16, 64), (0.5, 1, 2))
    boxes = torch.tensor(
        [[20.0, 20, 25, 25], [120, 120, 190, 190], [900, 900, 910, 910]]
    )  # no anchor reaches the last
    positive, objects = quality_loss.assigned(anchors, anchors, boxes)
    assert objects.bincount().tolist() == [quality_loss.ANCHORS_PER_OBJECT] * 2
    overlaps = box_iou(boxes, anchors)
    for row in (0, 1):
        best = overlaps[row].topk(quality_loss.ANCHORS_PER_OBJECT).values
        assert overlaps[row, positive[objects == row]].sum() == pytest.approx(best.sum())


def test_a_region_learns_a_score_that_rises_with_its_fit_and_every_class_learns_its_box():
    wanted = torch.tensor([[0.0, 0, 100, 100]] * 2)
    regions = torch.tensor(
        [[0.0, 0, 100, 90], [0, 0, 100, 57.5], [200, 200, 220, 220]]
    )  # IoUs of 0.9, 0.575 and 0
    scores, deltas = torch.zeros(3, 3, requires_grad=True), torch.zeros(3, 2, 4, requires_grad=True)
    objective = quality_loss.QualityLoss(None, 3, 0)
    objective.second_stage(
        scores, deltas, regions, torch.tensor([0, 1, 2]), torch.arange(2), wanted
    )[0].backward()
    targets = (
        1 / 3 - 1.5 * scores.grad
    )  # the gradient of cross-entropy is the softmax less the target
    assert torch.allclose(targets, torch.tensor([[1, 0, 0], [0, 0.5, 0.5], [0, 0, 1]]), atol=1e-5)
    assert torch.equal(deltas.grad[:, 0], deltas.grad[:, 1])
    assert deltas.grad.flatten(1).any(1).tolist() == [True, True, False]


def test_a_rare_class_is_cropped_more_often_than_its_share():
    def image(label):
        flags = np.zeros((2, 1), bool)
        return Objects((9, 9), np.float32([[0, 0, 5, 5]]), np.array([label]), *flags, (), (9, 9))

    rows, chances = window_batches.targets([image(0)] * 9 + [image(1)])
    on_objects = chances[rows[:, 1] != window_batches.ANYWHERE]
    assert (chances.sum(), on_objects.sum(), on_objects[-1] / on_objects[0]) == pytest.approx(
        (1, 0.75, 3)
    )


def test_a_crop_holds_its_object_and_stays_in_the_image():
    rng = np.random.default_rng(0)
    for box in 2 * random_boxes(100, 2).numpy():
        region = window_batches.around(box, np.array([45, 60]), (90, 85), rng.random(2).tolist())
        assert (
            np.diff([np.zeros(2), region[:2], box[:2], box[2:], region[2:], (90, 85)], axis=0).min()
            > -1e-4
        )
        assert region[2:] - region[:2] == pytest.approx([45, 60])


def test_an_object_that_a_crop_cuts_is_ignored():
    boxes, flags = (
        np.float32([[0, 0, 10, 20], [41, 0, 51, 20], [44, 20, 54, 40]]),
        np.zeros((2, 3), bool),
    )
    objects, region = (
        Objects((99, 99), boxes, np.arange(3), *flags, (), (99, 99)),
        np.array([0, 0, 50, 50]),
    )
    window = tile_batches.labelled(
        Image.new("RGB", (50, 50)), objects, region, 0, window_batches.NEARLY_WHOLE
    )
    assert window.labels.tolist() == [0, 1, tile_batches.IGNORED]


def test_boxes_and_masks_stay_on_their_objects_in_windows(tmp_path):
    split = open_dataset(
        coco(tmp_path / "data", scenes(8, 0)), Reporter(), LABELS["segment"]
    ).splits["train"]
    situation = RecipeContext(
        architectures.parse("resnet18"), len(split), None, None, True, False, 0
    )
    given = {
        "name": "finetune",
        "model": "resnet18",
        "size": 128,
        "window": 96,
        "lighting": 0.05,
        "steps": 3,
    }
    recipe = recipes.resolve(given, situation, recipes.Shapes.of(split, False))
    whole, detection = Preprocessing(size=128, resize="whole"), Detection(**dict(recipe.detector))
    card = Card(
        architecture="resnet18",
        classes=NAMES,
        preprocessing=whole,
        task="segment",
        detection=detection,
    )
    job, checked = SimpleNamespace(recipe=recipe, runtime=on_cpu(), workers=0), 0
    batches = window_batches.WindowBatches(split, card, job)
    for ((inputs, _, boxes, labels, masks, _),) in batches(0):
        assert inputs.shape == (8, 3, 96, 96)
        pixels = (inputs.permute(0, 2, 3, 1).numpy() * whole.std + whole.mean) * 255
        for at, row in (labels >= 0).nonzero().tolist():
            xs, ys = (
                np.linspace(*boxes[at, row, axis::2].tolist(), 113)[1::2].astype(int)
                for axis in (0, 1)
            )
            coloured = (
                np.abs(pixels[at][np.ix_(ys, xs)] - np.array(COLOURS[labels[at, row]])).max(2) < 50
            )
            assert (coloured == (masks[at, row].numpy() > 127)).mean() > 0.85
            checked += 1
    assert checked > 18
