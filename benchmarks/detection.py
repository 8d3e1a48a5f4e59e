"""`resnet train` on sets of boxes, beside torchvision's detector trained for as long, with the errors of both.

The peer is Faster R-CNN, or Mask R-CNN where the data has masks, on a pyramid of the ResNet-18 that ours starts from.
"""

import argparse
import json
import random
import shlex
import sys
import tempfile
import time
from pathlib import Path

import box_peer
import numpy as np
import torch
from box_errors import FOUND, KINDS, SIZES, Breakdown
from common import measured, train
from torchvision.models.detection import FasterRCNN, MaskRCNN
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

import resnetkit
from resnetkit.data.dataset import LabelKind
from resnetkit.results import Object
from resnetkit.tasks.detection.metrics import coco_precisions

REGIONS, PROPOSALS = (
    128,
    300,
)  # torchvision's 512 and 1,000 or more are sized for a GPU, and would cost it steps


def validation_images(dataset):
    return map(dataset.splits["val"].image, range(len(dataset.splits["val"])))


def peer(data, seconds, size, seed, threads):
    """Only its training steps count towards `seconds`."""
    random.seed(seed)
    torch.manual_seed(seed)
    torch.set_num_threads(threads)
    dataset = box_peer.opened(data)
    model = (MaskRCNN if dataset.label_kind is LabelKind.MASKS else FasterRCNN)(
        resnet_fpn_backbone(backbone_name="resnet18", weights=None),
        len(dataset.classes) + 1,
        min_size=size,
        box_batch_size_per_image=REGIONS,
        rpn_post_nms_top_n_test=PROPOSALS,
        box_score_thresh=0.01,  # as ours
    )
    box_peer.load_backbone(model, "resnet18")
    started = time.perf_counter()
    steps = box_peer.fit(
        model, dataset.splits["train"], lambda _: (time.perf_counter() - started) / seconds
    )
    trained = time.perf_counter() - started
    answers = [
        list(map(vars, box_peer.answer(model, image, dataset.classes)))
        for image in validation_images(dataset)
    ]
    return {"answers": answers, "images": steps * box_peer.BATCH, "counted": trained}


def ours(data, dataset, options):
    """Its name, size, images trained on, seconds, peak memory and answers. It is timed as a whole command."""
    task = "segment" if dataset.label_kind is LabelKind.MASKS else "detect"
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch, "run")
        shared = ["--task", task, "--seed", options.seed, "--threads", options.threads]
        result = train(data, run, *shared, *shlex.split(options.train))
        recipe = json.loads((run / "recipe.json").read_text())
        model = resnetkit.load(run, threads=options.threads)
        answers = [
            model.predict(image, min_score=0)[0].objects for image in validation_images(dataset)
        ]
    images = recipe["steps"] * recipe["batch_size"] / recipe["crops"]
    return "ours", recipe["size"], images, result["seconds"], result["peak_gb"], answers


def contestants(data, dataset, options):
    """For each, what `ours` gives."""
    if options.peer_alone:
        seconds, our_size = options.peer_alone
    else:
        yield (own := ours(data, dataset, options))
        _, our_size, _, seconds, _, _ = own
    for size in (round(scale * our_size) for scale in options.peer_scales):
        own = measured(
            __file__, data, "--peer", json.dumps([seconds, size, options.seed, options.threads])
        )
        answers = [[Object(**one) for one in image] for image in own["answers"]]
        yield "torchvision", size, own["images"], own["counted"], own["peak_gb"], answers


def table(headings, rows):
    lines = ["| " + " | ".join(map(str, cells)) + " |" for cells in (headings, *rows)]
    print("\n".join([lines[0], "|---" * len(headings) + "|", *lines[1:]]), end="\n\n", flush=True)


def figure(value, form=".3f"):
    return "" if np.isnan(value) else format(value, form)


def compare(data, options):
    dataset, scores, gains, sizes = box_peer.opened(data), [], [], []
    truths = [dataset.splits["val"].objects[name] for name in dataset.splits["val"].names]
    kinds = (False, True) if dataset.label_kind is LabelKind.MASKS else (False,)
    for name, size, images, seconds, peak, answers in contestants(data, dataset, options):
        name = f"{name}, {size} px"
        precisions = [
            coco_precisions(truths, answers, dataset.classes, of_masks) for of_masks in kinds
        ]
        means = [figure(np.nanmean(part)) for own in precisions for part in (own, own[0])]
        scores.append(
            [
                name,
                *means,
                f"{images / len(dataset.splits['train']):.2f}",
                f"{seconds:.0f}",
                f"{peak:.1f}",
            ]
        )
        errors = Breakdown(truths, answers, dataset.classes)
        gains.append([name, *(figure(gain, "+.3f") for gain in errors.gains().values())])
        counts = errors.counts(min_score := errors.best_min_score())
        for own in SIZES:
            cells = [counts[own, kind] for kind in (FOUND, *KINDS)]
            sizes.append([name, own, figure(errors.map50_of(own)), f"{min_score:.2f}", *cells])
    print(f"## {data.name}\n")
    headings = [f"{'mask ' * of_masks}{name}" for of_masks in kinds for name in ("mAP", "mAP@.5")]
    table(["", *headings, "epochs", "seconds", "peak GB"], scores)
    table(["mAP@.5 gained by mending", *KINDS], gains)
    table(["", "objects", "mAP@.5", "minimum score", FOUND, *KINDS], sizes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "data",
        type=Path,
        nargs="+",
        help="boxes in any layout, with a training and a validation split",
    )
    parser.add_argument(
        "--train", default="", help='options for ours, as in --train="--set levels=4"'
    )
    parser.add_argument(
        "--peer-scales",
        type=float,
        nargs="*",
        default=[1, 0.6],
        help="its sizes, as shares of ours",
    )
    parser.add_argument(
        "--peer-alone", type=int, nargs=2, metavar=("SECONDS", "SIZE"), help="as in a run of ours"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--peer", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.peer:
        print(json.dumps(peer(options.data[0], *options.peer)))
        sys.exit()
    if missing := [str(data) for data in options.data if not data.exists()]:
        parser.error(f"there is no {', '.join(missing)}")
    for data in options.data:
        compare(data, options)
