"""The parts of a detector, against torchvision, the paper and figures worked by hand."""

import pytest
import torch
import torchvision.ops
from box_helpers import NAMES, scene
from helpers import FIXTURES, on_cpu
from safetensors.torch import load_file

import resnetkit
from resnetkit.config.card import Card, Detection, Preprocessing
from resnetkit.models.detection import geometry, pooling
from resnetkit.models.detection.detector import Detector
from resnetkit.tasks.detection.inference import DetectorView, InferenceNetwork
from resnetkit.tasks.detection.predictor import MULTI_SCALE, SCALES
from resnetkit.tasks.detection.resizing import Picture
from resnetkit.tasks.predictor import TorchModel
from resnetkit.weights.file import Model

SETTINGS = Detection(
    design="conv4",
    long_side=80,
    anchor_sizes=(8, 16, 32),
    anchor_ratios=(0.5, 1, 2),
    channels=8,
    region_size=14,
    proposals=4,
    nms=0.3,
    max_objects=9,
)


def card(architecture="cifar-resnet8", size=48, **settings):
    return Card(
        architecture=architecture,
        classes=NAMES,
        preprocessing=Preprocessing(size=size, resize="whole"),
        task="detect",
        detection=SETTINGS.changed(**settings),
    )


def detector(architecture="cifar-resnet8", **settings):
    return Detector(card(architecture, **settings), masks=False)


def random_boxes(count):
    """Return boxes whose corners lie from 0 to 2."""
    return torch.rand(count, 2, 2).cumsum(1).flatten(1)


def test_the_parts_keep_the_names_and_the_order_that_stored_files_rely_on():
    """A checkpoint holds the optimizer's state by the position of each parameter."""
    stored = FIXTURES / "detector-1.safetensors"
    network = resnetkit.load(stored).module
    assert network.state_dict().keys() == load_file(stored).keys()
    parts = dict.fromkeys(name.split(".")[0] for name, _ in network.named_parameters())
    assert list(parts) == ["body", "pyramid", "hidden", "rpn", "siblings", "mask_head"]


@pytest.mark.parametrize("coder", [geometry.ANCHOR_CODER, geometry.REGION_CODER])
def test_moving_boxes_is_torchvisions_decoding(coder):
    torch.manual_seed(0)
    boxes, deltas = 99 * random_boxes(50), 12 * torch.randn(50, 4)
    moved = geometry.apply_deltas(boxes, deltas, coder)
    torch.testing.assert_close(moved, coder.decode_single(deltas, boxes), atol=1e-3, rtol=1e-4)


def test_paired_iou_is_the_diagonal_of_torchvisions():
    torch.manual_seed(0)
    boxes, others = random_boxes(50), random_boxes(50)
    expected = torchvision.ops.box_iou(boxes, others).diagonal()
    assert 0 < expected.count_nonzero() < 50
    assert torch.allclose(geometry.paired_iou(boxes, others), expected)


@pytest.mark.parametrize(("bins", "samples"), [(7, 2), (14, 1)])
def test_pooling_in_training_has_torchvisions_values_and_gradients(bins, samples):
    torch.manual_seed(0)
    feature_map = torch.randn(3, 5, 9, 12, requires_grad=True)
    regions = pooling.Regions(10 * random_boxes(40) - 2, torch.randint(3, (40,)))
    rois = torch.cat([regions.images[:, None], regions.boxes], 1)
    expected = torchvision.ops.roi_align(feature_map, rois, bins, 1, samples, aligned=True)
    pooled = pooling.roi_align(feature_map, regions, bins, samples)
    torch.testing.assert_close(pooled, expected, atol=1e-4, rtol=1e-4)

    weights = torch.randn_like(pooled)
    gradient = torch.autograd.grad(pooled, feature_map, weights)
    expected_gradient = torch.autograd.grad(expected, feature_map, weights)
    torch.testing.assert_close(gradient, expected_gradient, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("design", "shift", "moved"), [("conv4", 4, 1), ("pyramid", 4, 0), ("pyramid", 2, 0.5)]
)
def test_voting_weights_overlapping_boxes_of_a_class_by_score(design, shift, moved):
    boxes = torch.tensor([[0.0, 0, 20, 20], [shift, 0, 20 + shift, 20], [15, 0, 35, 20]])
    scores = torch.tensor([[0.6, 0], [0.2, 0.7], [0.9, 0]])
    network = detector(design=design)
    voted, _, labels = network.select(scores, boxes[:, None].expand(3, 2, 4), must_vote=True)
    assert labels.tolist() == [0, 1, 0]
    expected = torch.stack([boxes[2], boxes[1], boxes[0] + torch.tensor([moved, 0, moved, 0])])
    torch.testing.assert_close(voted, expected)


@pytest.mark.parametrize(("objectness", "factor"), [(0.125, 0.5), (0.9, 1)])
@torch.no_grad()
def test_a_proposal_that_the_rpn_doubts_lowers_its_scores(objectness, factor):
    plain, weighted = detector().eval(), detector(rpn_scores=True).eval()
    plain.rpn.cls_logits.weight.zero_()
    plain.rpn.cls_logits.bias.fill_(torch.tensor(objectness).logit())
    weighted.load_state_dict(plain.state_dict())
    inputs = torch.randn(1, 3, 48, 48, generator=torch.Generator().manual_seed(0))
    _, plain_scores, _ = plain(inputs)
    _, weighted_scores, _ = weighted(inputs)
    torch.testing.assert_close(weighted_scores[0], factor * plain_scores[0])


def test_multi_scale_is_maxout_over_the_two_scales_around_a_regions_best_size():
    small = card(size=60, long_side=100, region_size=4)
    model = TorchModel(Model(small, Detector(small, masks=False)), on_cpu())
    image, _ = scene(0)
    picture = Picture(image.resize((60, 60)), (60, 60))
    view = DetectorView(InferenceNetwork(model, small), picture, SCALES[MULTI_SCALE])

    lower_scale_by_side = {20: 2, 58: 0, 4: 3, 28: 1}  # a region is best seen at a side of 22.4
    regions = torch.tensor([[0.0, 0, side, side] for side in lower_scale_by_side])
    expected = []
    for region, lower in zip(regions[:, None], lower_scale_by_side.values(), strict=True):
        expected.append(
            view.features_at(lower, region).maximum(view.features_at(lower + 1, region))
        )
    torch.testing.assert_close(view.features(regions), torch.cat(expected), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("architecture", "shared_layers", "channels", "features"),
    [
        ("resnet101", 91, 1024, 2048),
        ("resnet18", 13, 256, 512),
        ("preact18", 13, 256, 512),
        ("vgg16", 13, 512, 4096),
    ],
)
def test_appendix_a_shares_the_layers_up_to_stride_16(
    architecture, shared_layers, channels, features
):
    with torch.device("meta"):
        body = detector(architecture).body.eval()
        assert body(torch.empty(1, 3, 64, 96))[0].shape == (1, channels, 4, 6)
        assert body.on_regions(torch.empty(5, channels, 14, 14)).shape == (5, features)
    names = body.prefix(body.shared_stages).state_dict()
    layers = [name for name in names if name.endswith("conv.weight") and "shortcut" not in name]
    assert len(layers) == shared_layers


def test_rescaling_the_filters_leaves_the_maps_as_they_were():
    body, images = detector().body, torch.randn(4, 3, 16, 16)
    body.stem.layer.conv.weight.data *= 7
    body(images)  # gives BatchNorm means that are not zero
    before = body.eval()(images)
    body.rescale()
    torch.testing.assert_close(body(images), before, atol=1e-4, rtol=1e-4)
    assert body.stem.layer.conv.weight.std().item() == pytest.approx((2 / (16 * 9)) ** 0.5)
