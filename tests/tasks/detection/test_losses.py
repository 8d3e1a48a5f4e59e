"""What a detector's losses teach: which candidates train, and towards what."""

import pytest
import torch
from torchvision.ops import box_iou

from resnetkit.models.detection import geometry
from resnetkit.models.detection.pooling import Regions
from resnetkit.tasks.detection import losses
from resnetkit.tasks.detection.losses import QualityLoss


def test_ignored_places_are_not_background():
    on_object, in_ignored_box, elsewhere = [0.0, 0, 20, 20], [30, 30, 50, 50], [100, 0, 120, 20]
    sample = losses.sample_candidates(
        candidates=torch.tensor([on_object, in_ignored_box, elsewhere]),
        boxes=torch.tensor([on_object, [25, 25, 90, 90]]),
        labels=torch.tensor([1, losses.IGNORED]),
        matcher=losses.SampledLoss.region_matcher,
        count=8,
        positive_fraction=0.5,
    )
    assert sample.positive.tolist() == [0]
    assert sample.objects.tolist() == [0]
    assert sample.negative.tolist() == [2]


def test_a_mask_target_is_what_the_region_sees_of_the_mask():
    full = torch.full((1, 56, 56), 255, dtype=torch.uint8)
    box, half_outside = torch.tensor([[10.0, 10, 30, 30]]), torch.tensor([[20.0, 10, 40, 30]])
    (target,) = losses.mask_targets(full, box, half_outside)
    assert target[:, :14].min() > 0.9
    assert target[:, 14:].max() < 0.1


def test_a_tiny_object_gets_as_many_anchors_as_a_large_one():
    anchors = geometry.centred_anchors(torch.zeros(1, 1, 32, 32), 8, (16, 64), (0.5, 1, 2))
    tiny, large, out_of_reach = [20.0, 20, 25, 25], [120, 120, 190, 190], [900, 900, 910, 910]
    boxes = torch.tensor([tiny, large, out_of_reach])
    positive, objects = QualityLoss.assign_anchors(anchors, anchors, boxes)
    assert objects.bincount().tolist() == [QualityLoss.ANCHORS_PER_OBJECT] * 2
    overlaps = box_iou(boxes, anchors)
    for row in (0, 1):
        best = overlaps[row].topk(QualityLoss.ANCHORS_PER_OBJECT).values
        assert overlaps[row, positive[objects == row]].sum() == pytest.approx(best.sum())


def test_a_region_learns_a_score_that_rises_with_its_fit_and_every_class_learns_its_box():
    # Their IoUs with the object are 0.9, 0.575 and 0.
    boxes = torch.tensor([[0.0, 0, 100, 90], [0, 0, 100, 57.5], [200, 200, 220, 220]])
    chosen = losses.TrainingRegions(
        regions=Regions.in_one_image(boxes),
        labels=torch.tensor([0, 1, 2]),
        objects=torch.tensor([0, 1, -1]),
        positive=torch.arange(2),
        true_boxes=torch.tensor([[0.0, 0, 100, 100]] * 2),
    )
    logits = torch.zeros(3, 3, requires_grad=True)
    deltas = torch.zeros(3, 2, 4, requires_grad=True)
    loss, _ = QualityLoss(None, 3, 0).second_stage(logits, deltas, chosen)
    loss.backward()

    # The gradient of cross-entropy is the softmax less the target, here weighted by 2 / 3.
    targets = 1 / 3 - 1.5 * logits.grad
    assert torch.allclose(targets, torch.tensor([[1, 0, 0], [0, 0.5, 0.5], [0, 0, 1]]), atol=1e-5)
    assert torch.equal(deltas.grad[:, 0], deltas.grad[:, 1])
    assert deltas.grad.flatten(1).any(1).tolist() == [True, True, False]
