"""The arithmetic of detection, against torchvision, pycocotools and figures worked by hand."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from box_helpers import NAMES, coco, scenes
from helpers import COLOURS, LABELS, on_cpu
from sklearn.metrics import precision_recall_curve
from torchvision.models.detection._utils import Matcher
from torchvision.ops import roi_align

from resnetkit.config.card import Card, Detection, Preprocessing
from resnetkit.core.progress import Reporter
from resnetkit.data.objects import Objects
from resnetkit.data.readers.layouts import open_dataset
from resnetkit.models.detection import geometry, pooling
from resnetkit.results import Object
from resnetkit.tasks import registry
from resnetkit.tasks.detection import batches, coco_ap, inference, losses, min_score, voc_ap
from resnetkit.tasks.detection.networks import InferenceNetwork
from resnetkit.tasks.detection.predictor import SCALES, Picture
from resnetkit.tasks.predictor import TorchModel
from resnetkit.weights.file import Model

A, B, FAR = (0, 0, 20, 20), (30, 30, 50, 50), (100, 0, 120, 20)


def card(architecture="cifar-resnet8", task="detect", size=48, **changes):
    settings = {
        "design": "conv4",
        "long_side": 80,
        "anchor_sizes": (8, 16, 32),
        "anchor_ratios": (0.5, 1, 2),
    }
    settings |= {
        "channels": 8,
        "region_size": 14,
        "proposals": 4,
        "context": False,
        "nms": 0.3,
        "max_objects": 9,
    }
    return Card(
        architecture=architecture,
        classes=NAMES,
        preprocessing=Preprocessing(size=size, resize="whole"),
        task=task,
        detection=Detection(**settings | changes),
    )


def build(card):
    return registry.named(card.task).torch_side().network(card)


def truth(*boxes, difficult=(), crowd=()):
    flags = (np.isin(range(len(boxes)), own) for own in (difficult, crowd))
    return Objects(
        (200, 200),
        np.float32(boxes).reshape(-1, 4),
        np.zeros(len(boxes), int),
        *flags,
        (),
        (200, 200),
    )


def answers(*boxes):
    return [Object("a", 1 - rank / 10, box) for rank, box in enumerate(boxes)]


def scores(truths, found):
    """COCO's AP, then VOC's at 11 points and at all."""
    count = sum(own.counted.sum() for own in truths)
    voc = voc_ap.average_precisions(voc_ap.match(truths, found, ["a"]).objects, count)
    return (coco_ap.precisions(truths, found, ["a"], False).mean(), *voc)


def test_average_precision_by_hand():
    # Hit, miss, a second find of the first object, hit: the precision is 1 up to half of the objects, then a half.
    assert scores([truth(A, B)], [answers(A, FAR, A, B)]) == pytest.approx(
        (76 / 101, 8.5 / 11, 0.75)
    )
    assert scores([truth(A)], [[]]) == (0, 0, 0)


def test_a_find_in_an_image_with_no_objects_is_a_false_alarm():
    assert scores([truth(), truth(A)], [answers(A), answers(FAR, A)[1:]]) == pytest.approx(
        (0.5, 0.5, 0.5)
    )


def test_hits_on_crowds_and_difficult_objects_change_nothing():
    crowd, inside = (100, 100, 190, 190), [(110, 110, 130, 130), (150, 150, 170, 170)]
    marked = truth(A, B, crowd, difficult=[1], crowd=[2])
    assert (
        scores([marked], [answers(B, *inside, A)])
        == scores([marked], [answers(A)])
        == pytest.approx((1, 1, 1))
    )
    assert scores([truth(A)], [answers(B, *inside, A)]) == pytest.approx((0.25, 0.25, 0.25))


def test_the_minimum_score_has_the_best_f1_on_scikit_learns_curve():
    rng = np.random.default_rng(0)
    for skill in (0.3, 1, 4):
        scores = np.sort(rng.integers(5, 96, 400))[::-1] / 100
        right = rng.random(400) < scores**skill
        precision, recall, thresholds = precision_recall_curve(right, scores)
        matches = voc_ap.Matches(
            *np.zeros((3, 400), int), scores, np.where(right, 0, voc_ap.FALSE_ALARM)
        )
        assert (
            min_score.best(matches, right.sum())
            == thresholds[(precision * recall / (precision + recall)).argmax()]
        )
    assert (
        min_score.best(voc_ap.match([truth(A)], [answers(A)], ["a"]), 1) == 0.5
    )  # every score is as good
    assert min_score.best(voc_ap.match([truth(A)], [answers(B)], ["a"]), 1) is None


def test_voc_counts_both_end_pixels():
    assert voc_ap.overlaps(np.array([1, 1, 10, 10]), np.array([1, 1, 10, 5])) == 0.5


def test_moving_boxes_is_torchvisions_decoding():
    torch.manual_seed(0)
    boxes, deltas = torch.rand(50, 2, 2).cumsum(1).flatten(1) * 99, torch.randn(50, 4) * 12
    for coder in (geometry.ANCHOR_CODER, geometry.REGION_CODER):
        torch.testing.assert_close(
            geometry.decode_boxes(boxes, deltas, coder),
            coder.decode_single(deltas, boxes),
            atol=1e-3,
            rtol=1e-4,
        )


@pytest.mark.parametrize(("side", "samples"), [(7, 2), (14, 1)])
def test_pooling_in_training_has_torchvisions_values_and_gradients(side, samples):
    torch.manual_seed(0)
    maps, images = torch.randn(3, 5, 9, 12, requires_grad=True), torch.randint(3, (40,))
    boxes, weights = (
        torch.rand(40, 2, 2).cumsum(1).flatten(1) * 10 - 2,
        torch.randn(40, 5, side, side),
    )
    expected = roi_align(
        maps, torch.cat([images[:, None], boxes], 1), side, sampling_ratio=samples, aligned=True
    )
    pairs = (
        (own, torch.autograd.grad(own, maps, weights))
        for own in (pooling.aligned(maps, boxes, images, side, samples), expected)
    )
    torch.testing.assert_close(*pairs, atol=1e-4, rtol=1e-4)


def test_voting_weights_overlapping_boxes_of_a_class_by_score():
    boxes = torch.tensor([[0, 0, 20, 20], [4, 0, 24, 20], [15, 0, 35, 20]]).float()[:, None]
    scores = torch.tensor([[0.6, 0], [0.2, 0.7], [0.9, 0]])
    kept, _, labels = build(card()).select(scores, boxes.expand(3, 2, 4), voting=0.5)
    assert labels.tolist() == [0, 1, 0]
    torch.testing.assert_close(
        kept, torch.tensor([[15.0, 0, 35, 20], [4, 0, 24, 20], [1, 0, 21, 20]])
    )


@pytest.mark.parametrize(("objectness", "factor"), [(0.125, 0.5), (0.9, 1)])
def test_a_proposal_that_the_rpn_doubts_lowers_its_scores(objectness, factor):
    plain, weighted = (
        build(card(rpn_scores=flag)).eval().requires_grad_(False) for flag in (False, True)
    )
    plain.rpn.cls_logits.weight.zero_()
    plain.rpn.cls_logits.bias.fill_(torch.tensor(objectness).logit())
    weighted.load_state_dict(plain.state_dict())
    inputs = torch.randn(1, 3, 48, 48, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(weighted(inputs)[1][0], factor * plain(inputs)[1][0])


def test_multi_scale_is_maxout_over_the_two_scales_around_a_regions_best_size():
    own = card(size=60, long_side=100, region_size=4)
    member = InferenceNetwork(TorchModel(Model(own, build(own)), on_cpu()), own)
    image = scenes(1, 0)["train"]["s0"][0].resize((60, 60))
    view = inference._View(member, Picture(image, (60, 60)), SCALES)
    regions = torch.tensor(
        [[0.0, 0, side, side] for side in (20, 58, 4, 28)]
    )  # the best side is 22.4
    expected = [
        view._at(low, region[None]).maximum(view._at(low + 1, region[None]))
        for low, region in zip((2, 0, 3, 1), regions, strict=True)
    ]
    torch.testing.assert_close(view._features(regions), torch.cat(expected), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("architecture", "shared", "channels", "features"),
    [
        ("resnet101", 91, 1024, 2048),
        ("resnet18", 13, 256, 512),
        ("preact18", 13, 256, 512),
        ("vgg16", 13, 512, 4096),
    ],
)
def test_appendix_a_shares_the_layers_up_to_stride_16(architecture, shared, channels, features):
    with torch.device("meta"):
        body = build(card(architecture)).body.eval()
        assert body(torch.empty(1, 3, 64, 96))[0].shape == (1, channels, 4, 6)
        assert body.on_regions(torch.empty(5, channels, 14, 14)).shape == (5, features)
    names = [
        name
        for name, _ in body.prefix(body.shared).named_parameters()
        if name.endswith("conv.weight")
    ]
    assert sum("shortcut" not in name for name in names) == shared


def test_rescaling_the_filters_leaves_the_maps_as_they_were():
    body, images = build(card()).body, torch.randn(4, 3, 16, 16)
    body.stem.layer.conv.weight.data *= 7
    body(images)  # gives BatchNorm means that are not zero
    before = body.eval()(images)
    body.rescale()
    torch.testing.assert_close(body(images), before, atol=1e-4, rtol=1e-4)
    assert body.stem.layer.conv.weight.std().item() == pytest.approx((2 / (16 * 9)) ** 0.5)


def test_ignored_places_are_not_background():
    candidates, boxes = (
        torch.tensor([A, B, FAR]).float(),
        torch.tensor([A, (25, 25, 90, 90)]).float(),
    )
    drawn = losses.sample(
        candidates, boxes, torch.tensor([1, batches.IGNORED]), Matcher(0.5, 0.5), 8, 0.5
    )
    assert (drawn.positive.tolist(), drawn.negative.tolist(), drawn.objects.tolist()) == (
        [0],
        [2],
        [0],
    )


def test_a_mask_target_is_what_the_region_sees_of_the_mask():
    full = torch.full((1, 56, 56), 255, dtype=torch.uint8)
    (target,) = losses.mask_targets(
        full, torch.tensor([[10.0, 10, 30, 30]]), torch.tensor([[20.0, 10, 40, 30]])
    )
    assert (target[:, :14].min() > 0.9, target[:, 14:].max() < 0.1) == (True, True)


def test_boxes_and_masks_stay_on_their_objects_under_augmentation(tmp_path):
    split = open_dataset(
        coco(tmp_path / "data", scenes(12, 0)), Reporter(), LABELS["segment"]
    ).splits["train"]
    rng, own, checked = np.random.default_rng(0), card(task="segment", size=128, long_side=200), 0
    for index, name in enumerate(split.names):
        window = batches.window(
            split.image(index, 64),
            split.objects[name],
            rng.random(3).tolist(),
            index % 2,
            1,
            own,
            56,
        )
        for box, label, mask in zip(window.boxes, window.labels, window.masks, strict=True):
            if label >= 0:
                xs, ys = (
                    np.linspace(box[axis], box[axis + 2], 113)[1::2].astype(int) for axis in (0, 1)
                )
                coloured = (
                    np.abs(window.pixels[np.ix_(ys, xs)] - np.array(COLOURS[label])).max(2) < 50
                )
                assert (coloured == (mask > 127)).mean() > 0.88
                checked += 1
    assert checked > 12
    speck = replace(split.objects[name], boxes=np.float32([[5, 5, 5.2, 9], [9, 9, 40, 40]]))
    labels = batches.window(split.image(index, 64), speck, [0.5] * 3, False, 0, card()).labels
    assert (labels == batches.IGNORED).tolist() == [True, False]
