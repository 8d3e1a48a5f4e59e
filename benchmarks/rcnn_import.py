"""Has torchvision train its ResNet-50 detectors briefly, converts them, and compares answers."""

import random
from pathlib import Path

import box_peer
import numpy as np
import torch
from common import parser_for, print_table
from pycocotools import mask as rle
from torchvision.models import get_model
from torchvision.ops import FrozenBatchNorm2d

import resnetkit
from resnetkit.data.dataset import LabelKind

MIN_SCORE = 0.05  # torchvision gives nothing lower
BOX_TOLERANCE = 0.05  # in pixels of the original
SCORE_TOLERANCE = 0.001


def build(name, classes, size):
    """Return torchvision's model. Only the regions that it trains on are cut, to save time."""
    model = get_model(
        name,
        weights_backbone=None,
        num_classes=classes + 1,
        min_size=size,
        box_batch_size_per_image=32,
    )
    if not name.endswith("v2"):  # as torchvision builds the first version around pretrained weights
        for key, layer in list(model.backbone.body.named_modules()):
            if isinstance(layer, torch.nn.BatchNorm2d):
                model.backbone.body.set_submodule(key, FrozenBatchNorm2d(layer.num_features))
    return model


def gaps_to_nearest(detection, others):
    """Return the gaps in box and score to the nearest of `others`, and their masks' IoU."""
    rivals = [other for other in others if other.label == detection.label]
    if not rivals:
        return np.inf, np.inf, np.nan
    box_gaps = [np.abs(np.subtract(detection.box, rival.box)).max() for rival in rivals]
    nearest = rivals[np.argmin(box_gaps)]
    if not detection.mask:
        mask_iou = np.nan
    elif detection.mask == nearest.mask:  # also if both are empty
        mask_iou = 1
    else:
        mask_iou = rle.iou([detection.mask], [nearest.mask], [0])[0, 0]
    return min(box_gaps), abs(detection.score - nearest.score), mask_iou


def differences(theirs, ours):
    """Return `gaps_to_nearest` for each object of either side, against the other side."""
    theirs = [detection for detection in theirs if detection.score > MIN_SCORE]
    ours = [detection for detection in ours if detection.score > MIN_SCORE]
    gaps = [gaps_to_nearest(detection, ours) for detection in theirs]
    return gaps + [gaps_to_nearest(detection, theirs) for detection in ours]


def row(name, gaps):
    box_gaps, score_gaps, mask_ious = np.reshape(gaps, (-1, 3)).T
    matched = (box_gaps <= BOX_TOLERANCE) & (score_gaps <= SCORE_TOLERANCE)
    if not matched.any():
        return [name, len(matched), 0, "", "", ""]
    box_cell = f"{box_gaps[matched].max():.3f}"
    score_cell = f"{score_gaps[matched].max():.0e}"
    mask_cell = "" if np.isnan(mask_ious[matched]).all() else f"{mask_ious[matched].mean():.4f}"
    return [name, len(matched), matched.sum(), box_cell, score_cell, mask_cell]


def compare(data, version, options):
    dataset = box_peer.open_boxes(data)
    family = "maskrcnn" if dataset.label_kind is LabelKind.MASKS else "fasterrcnn"
    name = f"{family}_resnet50_fpn{version}"
    checkpoint = options.out / f"{data.name}-{name}.pth"
    random.seed(0)
    torch.manual_seed(0)
    model = build(name, len(dataset.classes), options.size)
    if not checkpoint.exists():
        box_peer.load_backbone(model, "resnet50")
        box_peer.fit(model, dataset.splits["train"], lambda steps: steps / options.steps)
        torch.save(model.state_dict(), checkpoint)
    model.load_state_dict(torch.load(checkpoint))
    converted = checkpoint.with_suffix(".safetensors")
    converted.unlink(missing_ok=True)
    resnetkit.convert(checkpoint, out=converted, classes=dataset.classes, size=options.size)
    ours = resnetkit.load(converted, precision="fp32", threads=options.threads)
    split = dataset.splits["val"]
    gaps = []
    for index in np.linspace(0, len(split) - 1, options.images, dtype=int):
        image = split.image(index)
        theirs = box_peer.detect(model, image, dataset.classes)
        gaps += differences(theirs, ours.predict(image, min_score=0)[0].objects)
    return row(f"{name} on {data.name}", gaps)


def main():
    parser = parser_for(__doc__)
    parser.add_argument(
        "data", type=Path, nargs="+", help="boxes for Faster R-CNN, or masks for Mask R-CNN"
    )
    parser.add_argument(
        "--out", type=Path, required=True, help="a folder for checkpoints, which later runs reuse"
    )
    parser.add_argument("--steps", type=int, default=48)
    parser.add_argument("--size", type=int, default=160)
    parser.add_argument("--images", type=int, default=4)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    options.out.mkdir(parents=True, exist_ok=True)
    rows = []
    for data in options.data:
        rows += [compare(data, version, options) for version in ("", "_v2")]
    headings = ["", "objects of both", "matched", "largest gap, px", "in score", "mean mask IoU"]
    print_table(headings, rows)


if __name__ == "__main__":
    main()
