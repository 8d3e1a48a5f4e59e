"""Has torchvision train its ResNet-50 detectors briefly, converts them, and compares their answers with its own."""

import argparse
import random
from pathlib import Path

import box_peer
import numpy as np
import torch
from detection import table
from pycocotools import mask as rle
from torchvision.models import get_model
from torchvision.ops import FrozenBatchNorm2d

import resnetkit
from resnetkit.data.dataset import LabelKind

LEAST_SCORE = 0.05  # torchvision gives nothing lower
BOX_TOLERANCE, SCORE_TOLERANCE = 0.05, 0.001  # the first in pixels of the original


def built(name, classes, size):
    """With its own settings for testing. Only the number of regions that it trains on is cut, to save time."""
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


def differences(theirs, ours):
    """For each object of either side, against the nearest on the other: the gaps in box and score, and mask IoU."""
    theirs, ours = ([one for one in own if one.score > LEAST_SCORE] for own in (theirs, ours))
    for objects, others in ((theirs, ours), (ours, theirs)):
        for one in objects:
            gaps = [
                np.abs(np.subtract(one.box, other.box)).max()
                if other.label == one.label
                else np.inf
                for other in others
            ]
            if not gaps:
                yield np.inf, np.inf, np.nan
                continue
            nearest = others[np.argmin(gaps)]
            overlap = np.nan
            if one.mask:
                overlap = (
                    1
                    if one.mask == nearest.mask
                    else rle.iou([one.mask], [nearest.mask], [0])[0, 0]
                )
            yield min(gaps), abs(one.score - nearest.score), overlap


def row(name, answers):
    boxes, scores, overlaps = np.reshape(
        [gap for pair in answers for gap in differences(*pair)], (-1, 3)
    ).T
    same = (boxes <= BOX_TOLERANCE) & (scores <= SCORE_TOLERANCE)
    if not same.any():
        return [name, len(same), 0, "", "", ""]
    masks = "" if np.isnan(overlaps[same]).all() else f"{overlaps[same].mean():.4f}"
    return [
        name,
        len(same),
        same.sum(),
        f"{boxes[same].max():.3f}",
        f"{scores[same].max():.0e}",
        masks,
    ]


def compare(data, version, options):
    dataset = box_peer.opened(data)
    name = (
        f"{'mask' if dataset.label_kind is LabelKind.MASKS else 'faster'}rcnn_resnet50_fpn{version}"
    )
    checkpoint = options.out / f"{data.name}-{name}.pth"
    random.seed(0)
    torch.manual_seed(0)
    model = built(name, len(dataset.classes), options.size)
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
    images = map(split.image, np.linspace(0, len(split) - 1, options.images, dtype=int))
    answers = [
        (box_peer.answer(model, one, dataset.classes), ours.predict(one, min_score=0)[0].objects)
        for one in images
    ]
    return row(f"{name} on {data.name}", answers)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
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
    rows = [compare(data, version, options) for data in options.data for version in ("", "_v2")]
    table(["", "objects of both", "matched", "largest gap, px", "in score", "mean mask IoU"], rows)
