"""`resnet train --task semantic` beside segmentation_models.pytorch's U-Net and FPN.

Each DATA needs a training and a validation split, with class masks or polygons. The peers get the
same ResNet-18, the same scale and size of crops, channels-last, a fused optimizer, and bf16 where
the processor has it. Each trains for a multiple of the CPU time that resnetkit's whole command
took, with its start, its checks and its scoring. scikit-learn counts everyone's pixels, at the
originals' size.
"""

import json
import os
import random
import tempfile
import time
from pathlib import Path

import numpy as np
import segmentation_models_pytorch as smp
import timm
import torch
import torch.nn.functional as F
from box_peer import endless_shuffles
from common import parser_for, print_headings, print_row, train
from PIL import Image
from sklearn.metrics import confusion_matrix
from torchvision import tv_tensors
from torchvision.transforms import v2

import resnetkit
from resnetkit.config.card import IMAGENET_MEAN, IMAGENET_STD
from resnetkit.core.progress import Reporter
from resnetkit.data import masks
from resnetkit.data.dataset import LabelKind
from resnetkit.data.opening import open_dataset
from resnetkit.data.regions import IGNORED
from resnetkit.runtime import has_bf16
from resnetkit.tasks.semantic.scaling import Scaling

PEERS = {"U-Net": smp.Unet, "FPN": smp.FPN}
BATCH = 8
LR = 1e-3
WARMUP = 0.05  # of the run
NORMALISE = v2.Compose(
    [v2.ToDtype(torch.float32, scale=True), v2.Normalize(IMAGENET_MEAN, IMAGENET_STD)]
)


def mean_iou(split, class_count, predict):
    """Return the mean IoU of `predict`, which takes an image to its class map."""
    labels = np.arange(class_count)
    table = np.zeros((class_count, class_count), np.int64)
    for index in range(len(split)):
        truth, predicted = split.regions(index).class_map(), predict(split.image(index))
        counted = truth != IGNORED
        table += confusion_matrix(truth[counted], predicted[counted], labels=labels)
    unions = table.sum(0) + table.sum(1) - table.diagonal()
    return np.mean(table.diagonal()[unions > 0] / unions[unions > 0])


def our_predictor(run, classes, threads):
    model = resnetkit.load(run, threads=threads)

    def predict(image):
        class_map = np.zeros(image.size[::-1], np.uint8)
        for name, encoded in model.predict(image)[0].masks.items():
            class_map[masks.expand(encoded)] = classes.index(name)
        return class_map

    return predict


def scaled_examples(split, scaling):
    """Return each image with its mask, in memory at the network's scale."""
    examples = []
    for index in range(len(split)):
        size = scaling.scaled_size(split.original_size(index))
        image = split.image(index).resize(size, Image.Resampling.BILINEAR)
        mask = Image.fromarray(split.regions(index).class_map()).resize(size, Image.NEAREST)
        examples.append((v2.functional.to_image(image), tv_tensors.Mask(np.array(mask))))
    return examples


def zoomed(image, mask):
    size = [round(side * 1.4 ** random.uniform(-0.5, 1)) for side in mask.shape]
    nearest = v2.InterpolationMode.NEAREST_EXACT
    zoomed_mask = v2.functional.resize(mask.data[None], size, nearest)[0]
    return v2.functional.resize(image, size), tv_tensors.Mask(zoomed_mask)


def trained_peer(build, examples, class_count, crop, seconds):
    """Train on cross-entropy plus Dice, with AdamW and a linear decay. Return it and its steps."""
    torch.manual_seed(0)
    random.seed(0)
    model = build("resnet18", encoder_weights=None, classes=class_count)
    model.encoder.load_state_dict(timm.create_model("resnet18.a1_in1k", True).state_dict())
    model.to(memory_format=torch.channels_last).train()
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05, fused=True)
    dice = smp.losses.DiceLoss("multiclass", ignore_index=IGNORED)
    fill = {tv_tensors.Image: 128, tv_tensors.Mask: IGNORED}
    augment = v2.Compose(
        [v2.RandomCrop(crop, pad_if_needed=True, fill=fill), v2.RandomHorizontalFlip()]
    )
    order, started, steps = endless_shuffles(len(examples)), time.process_time(), 0
    while True:
        done = (time.process_time() - started) / seconds
        if done >= 1:
            return model.eval(), steps
        optimizer.param_groups[0]["lr"] = LR * min(0.05 + done / WARMUP, 1 - done)
        batch = [augment(*zoomed(*examples[next(order)])) for _ in range(BATCH)]
        images, targets = map(torch.stack, zip(*batch, strict=True))
        inputs = NORMALISE(images).contiguous(memory_format=torch.channels_last)
        with torch.autocast("cpu", enabled=has_bf16(torch.device("cpu"))):
            logits = model(inputs)
        logits, targets = logits.float().contiguous(), targets.long()
        loss = F.cross_entropy(logits, targets, ignore_index=IGNORED) + dice(logits, targets)
        loss.backward()
        # A peer that diverged would score 0, and look beaten.
        torch.nn.utils.clip_grad_norm_(model.parameters(), 5, error_if_nonfinite=True)
        optimizer.step()
        optimizer.zero_grad()
        steps += 1


def peer_predictor(model, scaling):
    @torch.no_grad()
    def predict(image):
        width, height = scaling.scaled_size(image.size)
        scaled = image.resize((width, height), Image.Resampling.BILINEAR)
        inputs = NORMALISE(v2.functional.to_image(scaled))[None]
        logits = model(F.pad(inputs, (0, -width % 32, 0, -height % 32)))[..., :height, :width]
        return F.interpolate(logits, image.size[::-1], mode="bilinear")[0].argmax(0).numpy()

    return predict


def children_seconds():
    """Return the CPU time of all the processes that this one has started and waited for."""
    times = os.times()
    return times.children_user + times.children_system


def compare(data, options, train_options):
    dataset = open_dataset(data, Reporter(), LabelKind.PIXELS)
    if not {"train", "val"} <= dataset.splits.keys():
        raise SystemExit(f"{data} needs a training and a validation split.")
    name, validation, class_count = Path(data).name, dataset.splits["val"], len(dataset.classes)
    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder, "run")
        before = children_seconds()
        ours = train(data, run, "--task", "semantic", "--threads", options.threads, *train_options)
        our_seconds = children_seconds() - before
        recipe = json.loads((run / "recipe.json").read_text())
        predict = our_predictor(run, dataset.classes, options.threads)
        score = mean_iou(validation, class_count, predict)
    cells = ours["steps"], f"{our_seconds:.0f}", f"{ours['peak_gb']:.1f}", f"{score:.3f}"
    print_row(name, "resnetkit", *cells)

    scaling = Scaling(recipe["size"], recipe["tile"])
    examples = scaled_examples(dataset.splits["train"], scaling)
    seconds = options.times * our_seconds
    for peer in options.peers:
        model, steps = trained_peer(PEERS[peer], examples, class_count, recipe["crop"], seconds)
        score = mean_iou(validation, class_count, peer_predictor(model, scaling))
        print_row(name, peer, steps, f"{seconds:.0f}", "", f"{score:.3f}")


def main():
    parser = parser_for(f"{__doc__}\nOther options, such as --steps 500, go to `resnet train`.")
    parser.add_argument("data", nargs="+")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--times", type=float, default=2, help="a peer's time, over resnetkit's")
    parser.add_argument("--threads", type=int, default=1)
    options, train_options = parser.parse_known_args()
    torch.set_num_threads(options.threads)
    print_headings("data", "trained by", "steps", "CPU seconds", "peak GB", "mean IoU")
    for data in options.data:
        compare(data, options, train_options)


if __name__ == "__main__":
    main()
