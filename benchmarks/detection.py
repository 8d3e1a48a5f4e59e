"""`resnet train` on boxes, beside torchvision's detector trained for as long, with their errors.

The peer is Faster R-CNN, or Mask R-CNN where the data has masks, on a pyramid of the ResNet-18 that
ours starts from.
"""

import argparse
import json
import random
import shlex
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import box_peer
import numpy as np
import torch
from box_errors import ERROR_KINDS, FOUND, SIZES, Breakdown
from common import measured, parser_for, print_table, train
from torchvision.models.detection import FasterRCNN, MaskRCNN
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

import resnetkit
from resnetkit.data.dataset import LabelKind
from resnetkit.results import Object
from resnetkit.tasks.detection.metrics import coco_precisions

# torchvision's own 512 and 1,000 or more are sized for a GPU, and would cost it steps.
PEER_REGIONS = 128
PEER_PROPOSALS = 300


@dataclass(frozen=True)
class Entry:
    """One trained detector, and what it found in the validation images."""

    name: str
    size: int  # in pixels
    images_seen: float  # in training
    seconds: float
    peak_gb: float
    detections: list[list[Object]]


def validation_images(dataset):
    split = dataset.splits["val"]
    return map(split.image, range(len(split)))


def train_peer(data, seconds, size, seed, threads):
    """Train torchvision's detector for `seconds`, counting only its steps, and return JSON."""
    random.seed(seed)
    torch.manual_seed(seed)
    torch.set_num_threads(threads)
    dataset = box_peer.open_boxes(data)
    detector_type = MaskRCNN if dataset.label_kind is LabelKind.MASKS else FasterRCNN
    model = detector_type(
        resnet_fpn_backbone(backbone_name="resnet18", weights=None),
        len(dataset.classes) + 1,
        min_size=size,
        box_batch_size_per_image=PEER_REGIONS,
        rpn_post_nms_top_n_test=PEER_PROPOSALS,
        box_score_thresh=0.01,  # as ours
    )
    box_peer.load_backbone(model, "resnet18")
    started = time.perf_counter()
    steps = box_peer.fit(
        model, dataset.splits["train"], lambda _: (time.perf_counter() - started) / seconds
    )
    training_seconds = time.perf_counter() - started
    detections = []
    for image in validation_images(dataset):
        objects = box_peer.detect(model, image, dataset.classes)
        detections.append([vars(detection) for detection in objects])
    return {"detections": detections, "steps": steps, "training_seconds": training_seconds}


def peer_entry(data, seconds, size, options):
    """Run `train_peer` in a process of its own, whose memory can be measured."""
    arguments = json.dumps([seconds, size, options.seed, options.threads])
    result = measured(__file__, data, "--peer", arguments)
    detections = []
    for objects in result["detections"]:
        detections.append([Object(**fields) for fields in objects])
    images = result["steps"] * box_peer.BATCH
    return Entry(
        "torchvision", size, images, result["training_seconds"], result["peak_gb"], detections
    )


def our_entry(data, dataset, options):
    """Run `resnet train`, which is timed as a whole command."""
    task = "segment" if dataset.label_kind is LabelKind.MASKS else "detect"
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch, "run")
        flags = ["--task", task, "--seed", options.seed, "--threads", options.threads]
        result = train(data, run, *flags, *shlex.split(options.train))
        recipe = json.loads((run / "recipe.json").read_text())
        model = resnetkit.load(run, threads=options.threads)
        detections = [
            model.predict(image, min_score=0)[0].objects for image in validation_images(dataset)
        ]
    images = recipe["steps"] * recipe["batch_size"] / recipe["crops"]
    if recipe["design"] == "detr":  # its steps are on features, of each image once
        images = len(dataset.splits["train"])
    return Entry("ours", recipe["size"], images, result["seconds"], result["peak_gb"], detections)


def entries_for(data, dataset, options):
    if options.peer_alone:
        seconds, our_size = options.peer_alone
    else:
        ours = our_entry(data, dataset, options)
        seconds, our_size = ours.seconds, ours.size
        yield ours
    for scale in options.peer_scales:
        yield peer_entry(data, seconds, round(scale * our_size), options)


def cell(value, form=".3f"):
    return "" if np.isnan(value) else format(value, form)


def map_cells(truths, detections, classes, of_masks):
    """Return the mAP and the mAP@.5."""
    precisions = coco_precisions(truths, detections, classes, of_masks)
    return [cell(np.nanmean(precisions)), cell(np.nanmean(precisions[0]))]


def compare(data, options):
    dataset = box_peer.open_boxes(data)
    has_masks = dataset.label_kind is LabelKind.MASKS
    val = dataset.splits["val"]
    truths = [val.objects[name] for name in val.names]
    score_rows, gain_rows, size_rows = [], [], []
    for entry in entries_for(data, dataset, options):
        name = f"{entry.name}, {entry.size} px"
        scores = map_cells(truths, entry.detections, dataset.classes, of_masks=False)
        if has_masks:
            scores += map_cells(truths, entry.detections, dataset.classes, of_masks=True)
        epochs = entry.images_seen / len(dataset.splits["train"])
        costs = [f"{epochs:.2f}", f"{entry.seconds:.0f}", f"{entry.peak_gb:.1f}"]
        score_rows.append([name, *scores, *costs])

        errors = Breakdown(truths, entry.detections, dataset.classes)
        gain_rows.append([name, *(cell(gain, "+.3f") for gain in errors.gains().values())])
        min_score = errors.best_min_score()
        counts = errors.counts(min_score)
        for size in SIZES:
            by_kind = [counts[size, kind] for kind in (FOUND, *ERROR_KINDS)]
            map50 = cell(errors.map50_of(size))
            size_rows.append([name, size, map50, f"{min_score:.2f}", *by_kind])

    print(f"## {data.name}\n")
    mask_headings = ["mask mAP", "mask mAP@.5"] if has_masks else []
    print_table(["", "mAP", "mAP@.5", *mask_headings, "epochs", "seconds", "peak GB"], score_rows)
    print_table(["mAP@.5 gained by mending", *ERROR_KINDS], gain_rows)
    print_table(["", "objects", "mAP@.5", "minimum score", FOUND, *ERROR_KINDS], size_rows)


def main():
    parser = parser_for(__doc__)
    parser.add_argument(
        "data", type=Path, nargs="+", help="boxes with a training and a validation split"
    )
    parser.add_argument(
        "--train", default="", help='options for ours, as in --train="--set levels=4"'
    )
    parser.add_argument(
        "--peer-scales", type=float, nargs="*", default=[1, 0.6], help="its sizes, relative to ours"
    )
    parser.add_argument(
        "--peer-alone", type=int, nargs=2, metavar=("SECONDS", "SIZE"), help="as in a run of ours"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--peer", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.peer:
        print(json.dumps(train_peer(options.data[0], *options.peer)))
        return
    missing = [str(data) for data in options.data if not data.exists()]
    if missing:
        parser.error(f"there is no {', '.join(missing)}")
    for data in options.data:
        compare(data, options)


if __name__ == "__main__":
    main()
