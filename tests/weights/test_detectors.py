"""torchvision's Faster R-CNN and Mask R-CNN as our detector, compared with torchvision itself."""

import functools
import hashlib
import json
import math
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from box_helpers import coco, scenes
from helpers import as_json, picture, refusal, save
from mock_sites import folder_site
from safetensors.torch import load_file
from torch import nn
from torchvision.models import detection, get_model
from torchvision.models.detection._utils import overwrite_eps
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.faster_rcnn import (
    FastRCNNConvFCHead,
    FastRCNNPredictor,
    TwoMLPHead,
)
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.models.detection.rpn import RPNHead
from torchvision.models.resnet import BasicBlock, ResNet
from torchvision.ops import FrozenBatchNorm2d
from torchvision.transforms.functional import to_tensor
from weights_helpers import convert, randomised, under

import resnetkit
from resnetkit import ResnetkitError
from resnetkit.core.progress import Reporter
from resnetkit.data import masks
from resnetkit.models.detection.pooling import Regions
from resnetkit.tasks.detection.resizing import Picture, input_pixels
from resnetkit.weights import catalogue, checkpoint, extraction, rcnn
from resnetkit.workflows.models import load_classifier_for_features, load_model

WIDTH = 8  # of the pyramid and the heads
SIZE = 70
IMAGE = picture(0, 0, (171, 93))  # it is resized, to sides that are not multiples of 32
COCO = detection.MaskRCNN_ResNet50_FPN_V2_Weights.COCO_V1


@functools.cache
def theirs(version=2, with_masks=True, outputs=4):
    """Return a detector as torchvision assembles each version, but narrow and on a ResNet-10."""
    torch.manual_seed(0)
    norm = nn.BatchNorm2d if version == 2 else None
    stages = {"layer1": "0", "layer2": "1", "layer3": "2", "layer4": "3"}
    body = randomised(ResNet(BasicBlock, [1, 1, 1, 1]))
    parts = {"rpn_head": RPNHead(WIDTH, 3, conv_depth=version)}
    if version == 2:
        parts["box_head"] = FastRCNNConvFCHead((WIDTH, 7, 7), [WIDTH] * 4, [32], norm)
    else:
        parts["box_head"] = TwoMLPHead(WIDTH * 49, 32)
    parts["box_predictor"] = FastRCNNPredictor(32, outputs)
    if with_masks:
        parts["mask_head"] = MaskRCNNHeads(WIDTH, [WIDTH] * 4, 1, norm)
        parts["mask_predictor"] = MaskRCNNPredictor(WIDTH, WIDTH, outputs)
    backbone = BackboneWithFPN(body, stages, [64, 128, 256, 512], WIDTH, norm_layer=norm)
    build = detection.MaskRCNN if with_masks else detection.FasterRCNN
    model = randomised(build(backbone, min_size=SIZE, box_score_thresh=0.01, **parts))
    if version == 1:
        freeze_batch_norms(model.backbone.body)
    standardise_logits(model)
    return model


def freeze_batch_norms(body):
    for name, layer in list(body.named_modules()):
        if isinstance(layer, nn.BatchNorm2d):
            frozen = FrozenBatchNorm2d(layer.num_features)
            frozen.load_state_dict(layer.state_dict())
            body.set_submodule(name, frozen)


def standardise_logits(model):
    """Spread the scores. Random layers give one class every region, with nearly tied scores."""
    scores = model.roi_heads.box_predictor.cls_score
    logits = []
    with scores.register_forward_hook(lambda layer, inputs, output: logits.append(output)):
        model([to_tensor(IMAGE)])
    scores.weight.div_(logits[0].std(0)[:, None])
    scores.bias.sub_(logits[0].mean(0)).div_(logits[0].std(0))


def has_match(objects, name, box, score, mask):
    """Return whether the nearest of our `objects` of that class is the same as torchvision's."""
    of_class = [candidate for candidate in objects if candidate.label == name]
    if not of_class:
        return False
    nearest = min(of_class, key=lambda candidate: np.abs(box - candidate.box).max())
    if mask is not None and not np.array_equal(masks.expand(nearest.mask), mask):
        return False
    return np.abs(box - nearest.box).max() < 0.02 and abs(nearest.score - score) < 1e-3


def assert_same_objects(model, reference, image=IMAGE, names="0123", **hardware):
    """Compare our objects with those of torchvision's `reference`, whose labels have `names`."""
    (expected,) = reference([to_tensor(image)])
    (answer,) = resnetkit.load(model, precision="fp32", **hardware).predict(image, min_score=0)
    matches, classes = [], set()
    for index, label in enumerate(expected["labels"]):
        if names[label] == "N/A":
            continue
        box = expected["boxes"][index].numpy()
        score = float(expected["scores"][index])
        mask = expected["masks"][index, 0] > 0.5 if "masks" in expected else None
        matches.append(has_match(answer.objects, names[label], box, score, mask))
        classes.add(names[label])
    assert len(matches) > 10
    assert len(classes) > 1
    assert np.mean(matches) >= 0.95  # rounding can tip NMS, or move a mask's first pixel
    if "masks" in expected:
        assert (expected["masks"] > 0.5).any()
    if "N/A" not in list(names):
        assert len(answer.objects) == len(matches)


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """Mask R-CNN v2 as a model file, with its checkpoint beside it."""
    source = tmp_path_factory.mktemp("converted") / "mask.pth"
    torch.save(theirs().state_dict(), source)
    model = source.with_suffix(".safetensors")
    as_json("convert", source, "--size", SIZE, "--classes", "gem,cat,dog", "--out", model)
    return model


def test_mask_rcnn_v2_gives_torchvisions_objects_on_each_back_end(converted):
    for backend in ("auto", "torch"):
        assert_same_objects(converted, theirs(), names=["", "gem", "cat", "dog"], backend=backend)


def test_version_1_converts_under_the_key_names_of_its_published_file():
    def old_name(key):
        key = re.sub(r"(_blocks\.\d)\.0", r"\1", key.replace("head.conv.0.0", "head.conv"))
        for index in range(4):
            key = key.replace(f"mask_head.{index}.0", f"mask_head.mask_fcn{index + 1}")
        return key

    state = {old_name(key): tensor for key, tensor in theirs(1).state_dict().items()}
    assert "rpn.head.conv.bias" in state
    assert "backbone.fpn.inner_blocks.3.bias" in state
    assert "roi_heads.mask_head.mask_fcn4.bias" in state
    assert_same_objects(convert(state, size=SIZE)[0], theirs(1))


def test_faster_rcnn_is_found_inside_a_training_checkpoint():
    model = theirs(1, with_masks=False)
    content = {
        "state_dict": under("model", model.state_dict()),
        "classes": ["__background__", *"abc"],
    }
    assert_same_objects(convert(content, size=SIZE)[0], model, names=" abc")


def test_anchors_and_pooling_on_every_level_are_torchvisions_in_training_too(converted):
    torch.manual_seed(0)
    network = load_model(converted, Reporter()).network
    reference = theirs()
    canvas = (800, 1056)  # 64 divides neither side
    maps = []
    for stride in (4, 8, 16, 32, 64):
        height, width = (math.ceil(side / stride) for side in canvas)
        maps.append(torch.randn(2, WIDTH, height, width, requires_grad=True))
    images = detection.image_list.ImageList(torch.empty(2, 0, *canvas), [canvas] * 2)
    assert network.rpn(maps).anchors.equal(reference.rpn.anchor_generator(images, maps)[0])

    # Thirty boxes for each of two images, with sides from 1 to 800 px so that every level is used.
    corners = torch.rand(60, 2) * 300
    sides = 2 ** (torch.rand(60, 1) * 3 + torch.arange(60)[:, None] % 3 * 3.3)
    boxes = torch.cat([corners, corners + sides], 1)
    maps_by_name = dict(zip("0123", maps, strict=False))
    expected = reference.roi_heads.box_roi_pool(maps_by_name, list(boxes.split(30)), [canvas] * 2)
    pooled = network.pooler(maps, Regions(boxes, torch.arange(60) // 30), 7)
    torch.testing.assert_close(pooled, expected, atol=1e-3, rtol=0)

    upstream = torch.randn(60, WIDTH, 7, 7)
    gradients = torch.autograd.grad(pooled, maps[:4], upstream)
    expected_gradients = torch.autograd.grad(expected, maps[:4], upstream)
    torch.testing.assert_close(gradients, expected_gradients, atol=1e-3, rtol=0)
    assert all(gradient.any() for gradient in gradients)


@pytest.mark.parametrize("shape", [(640, 480), (37, 53), (999, 250)])
def test_images_are_resized_as_torchvision_does(converted, shape):
    card = load_model(converted, Reporter()).card
    card = card.changed(detection=card.detection.changed(long_side=200))
    image = picture(0, 0, shape).effect_spread(9)
    transform = detection.transform.GeneralizedRCNNTransform(SIZE, 200, [0] * 3, [1] * 3).eval()
    expected = transform.resize(to_tensor(image))[0].permute(1, 2, 0) * 255
    np.testing.assert_allclose(input_pixels(Picture(image, shape), card), expected, atol=0.02)


def test_the_published_first_versions_run_without_an_epsilon(monkeypatch):
    published = (
        detection.FasterRCNN_ResNet50_FPN_Weights,
        detection.MaskRCNN_ResNet50_FPN_Weights,
        detection.KeypointRCNN_ResNet50_FPN_Weights,
    )
    hashes = tuple(torch.hub.HASH_REGEX.search(weights.COCO_V1.url)[1] for weights in published)
    assert hashes == rcnn.HASHES_WITHOUT_EPSILON
    model = theirs.__wrapped__(1, with_masks=False)  # not the cached one, since this changes it
    # With a tiny variance, the epsilon matters.
    model.backbone.body.bn1.running_var.mul_(1e-6)
    model.backbone.body.bn1.weight.mul_(1e-3)
    overwrite_eps(model, 0)
    torch.save(model.state_dict(), "v1.pth")
    file_hash = hashlib.sha256(Path("v1.pth").read_bytes()).hexdigest()
    monkeypatch.setattr(rcnn, "HASHES_WITHOUT_EPSILON", (file_hash[:8],))
    assert_same_objects(resnetkit.convert("v1.pth", size=SIZE, out="v1.safetensors").out, model)


@pytest.mark.parametrize("name", ["fasterrcnn_resnet50_fpn", "maskrcnn_resnet50_fpn_v2"])
def test_the_full_size_networks_have_the_layers_that_are_looked_for(name):
    with torch.device("meta"):
        content = checkpoint.Checkpoint(
            name, dict(get_model(name, weights_backbone=None).state_dict())
        )
    weights = extraction.extract_weights(content, Reporter())
    assert weights.spec.name == "resnet50-v1.5"
    layers = rcnn.find_layers(content, "", weights.spec)
    parts = (layers.rpn_convs, layers.box_convs, layers.box_linears, layers.mask_hidden)
    assert list(map(len, parts)) == ([2, 4, 1, 5] if "v2" in name else [1, 0, 2, 0])
    assert (layers.mask_logits is not None) == ("mask" in name)


def test_the_export_gives_torchvisions_objects(converted):
    assert as_json("export", converted, "--out", "model.onnx")["agreement"] > 0.95
    for image in (IMAGE, picture(0, 2, (50, 140))):
        assert_same_objects("model.onnx", theirs(), image, names=["", "gem", "cat", "dog"])


def test_fine_tuning_keeps_every_layer_and_the_outputs_of_known_classes(tmp_path, converted):
    data = coco(tmp_path / "data", scenes(4, 1))
    options = {"steps": 1, "precision": "fp32", "set": {"size": 48, "proposals": 8, "regions": 8}}
    run = resnetkit.train(data, model=converted, task="segment", lr=1e-6, **options).run
    before = load_file(converted)
    after = load_file(Path(run, "model.safetensors"))
    assert before.keys() == after.keys()
    assert_unchanged = functools.partial(torch.testing.assert_close, atol=1e-5, rtol=0)
    rows_per_class = {"siblings.scores": 1, "siblings.deltas": 4, "mask_head.10": 1}
    for key, tensor in before.items():
        rows = rows_per_class.get(key.rpartition(".")[0])
        if rows:  # gem was the first class, and now follows blob
            assert_unchanged(after[key][rows : 2 * rows], tensor[:rows])
            assert not torch.allclose(after[key][:rows], tensor[:rows], atol=1e-3)
        else:
            assert_unchanged(after[key], tensor)
    assert not after["hidden.convs.0.weight"].equal(before["hidden.convs.0.weight"])
    background = -1
    assert_unchanged(
        after["siblings.scores.weight"][background], before["siblings.scores.weight"][background]
    )

    direct = resnetkit.train(data, model=converted.with_suffix(".pth"), **options)
    described = resnetkit.info(direct.run)
    assert (described.task, described.classes) == ("detect", ["blob", "gem"])
    assert described.detection.box_convs == 4


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"rpn.head.cls_logits.weight": torch.ones(9, WIDTH, 1, 1)}, "9 anchors a cell"),
        ({"roi_heads.box_head.5.weight": torch.ones(16, WIDTH * 49)}, "other widths"),
        (
            {"roi_heads.box_predictor.bbox_pred.weight": torch.ones(4, 32)},
            "not for the same classes",
        ),
        ({"roi_heads.iou_head.weight": torch.ones(1, 32)}, "'roi_heads.iou_head.weight'"),
    ],
)
def test_a_changed_detector_gives_only_its_backbone_and_says_why(changes, cause):
    model, notes = convert(theirs().state_dict() | changes)
    assert cause in notes
    assert not any(key.startswith("rpn") for key in load_file(model))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"classes": "a,b"}, "needs 3 different"),
        ({"resize": "crop"}, "for a classifier"),
        ({"long_side": 99}, "not 800"),
    ],
)
def test_options_that_do_not_fit_are_refused(converted, options, cause):
    with pytest.raises(ResnetkitError, match=cause):
        resnetkit.convert(converted.with_suffix(".pth"), out="model.safetensors", **options)


def test_a_converted_detector_is_described_and_takes_appendix_bs_options(converted):
    described = as_json("info", converted)
    tensors = load_file(converted)
    parameters = sum(tensors[key].numel() for key in tensors if key.endswith(("weight", "bias")))
    assert (described["task"], described["parameters"]) == ("segment", parameters)
    photo = save(IMAGE, Path("photo.png"))
    (one_scale,) = as_json("predict", converted, photo)
    (multi_scale,) = as_json("predict", converted, photo, "--protocol", "multi-scale")
    assert one_scale["objects"]
    assert multi_scale["objects"]
    assert one_scale["objects"] != multi_scale["objects"]


def test_an_image_in_which_nothing_scores_has_no_objects():
    state, key = theirs().state_dict(), "roi_heads.box_predictor.cls_score.bias"
    model, _ = convert(state | {key: state[key] + torch.tensor([99, 0, 0, 0])}, size=SIZE)
    assert resnetkit.load(model).predict(IMAGE, min_score=0)[0].objects == []


def test_labels_that_stand_for_no_class_still_share_the_softmax():
    names = ["background", "a", "N/A", "c"]
    assert_same_objects(
        convert(theirs().state_dict(), size=SIZE, classes=names)[0], theirs(), names=names
    )


@pytest.fixture
def served(tmp_path, monkeypatch):
    """Make `coco` name a small network with COCO's 91 outputs, and yield the served file."""
    path = tmp_path / "site/weights.pth"
    path.parent.mkdir()
    torch.save(theirs(outputs=91).state_dict(), path)
    with folder_site(path.parent) as address:
        published = catalogue.PUBLISHED["coco"]
        remote = replace(
            published.remote,
            url=f"{address}/weights.pth",
            checksum=hashlib.sha256(path.read_bytes()).hexdigest()[:8],
        )
        monkeypatch.setitem(catalogue.PUBLISHED, "coco", replace(published, remote=remote))
        monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(rcnn, "DEFAULT_SIZE", SIZE)
        yield path


def test_coco_is_the_file_that_torchvision_names():
    remote = catalogue.PUBLISHED["coco"].remote
    assert (remote.url, remote.checksum) == (COCO.url, torch.hub.HASH_REGEX.search(COCO.url)[1])
    assert as_json("info")["weights"]["coco"] == COCO.url


def test_coco_is_downloaded_once_and_predicts_with_its_names_and_ids(served):
    photo = save(IMAGE, Path("coco/7.png"))  # a folder of that name does not hide the weights
    (answer,) = as_json(
        "predict", "coco", photo, "--min-score", 0, "--coco", "results.json", "--draw", "drawn"
    )
    served.unlink()
    assert_same_objects("coco", theirs(outputs=91), names=COCO.meta["categories"])
    ids = [row["category_id"] for row in json.loads(Path("results.json").read_text())]
    labels = [detected["label"] for detected in answer["objects"]]
    assert [COCO.meta["categories"][category_id] for category_id in ids] == labels
    assert load_classifier_for_features("coco", Reporter()).card.classes == ()
    Path("torch/hub/checkpoints/weights.pth").write_bytes(b"other")
    assert "fails its checksum. Delete it" in refusal("info", "coco")


@pytest.mark.parametrize(
    ("spoil", "cause"), [(Path.unlink, "404"), (lambda path: path.write_bytes(b"x"), "checksum")]
)
def test_a_failed_download_leaves_nothing_and_says_what_to_put_where(served, spoil, cause):
    spoil(served)
    message = refusal("info", "coco")
    assert cause in message
    assert "checkpoints" in message
    assert not Path("torch").exists()


def test_a_download_over_the_limit_is_stopped(served, monkeypatch):
    monkeypatch.setattr("resnetkit.core.downloads.MAX_BYTES", 10**6)
    assert "the server sends over 1 MB" in refusal("info", "coco")
    assert not Path("torch").exists()
