"""Training and running torchvision's own detectors. Only the labels are read by resnetkit."""

import itertools
import random

import numpy as np
import timm
import torch
from PIL import Image
from torch.utils._pytree import tree_map
from torchvision.transforms.functional import to_tensor

from resnetkit.core.errors import NoMasks
from resnetkit.core.progress import Reporter
from resnetkit.data import masks
from resnetkit.data.dataset import LabelKind
from resnetkit.data.opening import open_dataset
from resnetkit.results import Object
from resnetkit.runtime import has_bf16

BATCH = 2
WARMUP = 0.1  # of the run
MAX_GRADIENT_NORM = 5


def open_boxes(data):
    """Return the data set, with masks if it has them."""
    try:
        dataset = open_dataset(data, Reporter(), LabelKind.MASKS)
    except NoMasks:
        dataset = open_dataset(data, Reporter(), LabelKind.BOXES)
    if not {"train", "val"} <= dataset.splits.keys():
        raise SystemExit(f"{data} needs a training and a validation split.")
    return dataset


def load_backbone(model, name):
    """Give `model` the pretrained weights that resnetkit starts from."""
    pretrained = timm.create_model(f"{name}.a1_in1k", pretrained=True).state_dict()
    body = model.backbone.body
    body.load_state_dict({key: pretrained[key] for key in body.state_dict()})


def example(split, index, with_masks):
    """Return an image and its target as torchvision takes them, mirrored half of the time."""
    image = to_tensor(split.image(index))
    _, height, width = image.shape
    objects = split.objects[split.names[index]]
    rows = np.flatnonzero(objects.counted)
    boxes = torch.from_numpy(objects.boxes[rows])
    target = {"boxes": boxes, "labels": torch.from_numpy(objects.labels[rows] + 1)}
    if with_masks:
        bitmaps = [
            masks.bitmap(objects, row).resize(objects.size, Image.Resampling.NEAREST)
            for row in rows
        ]
        stacked = np.array(bitmaps, bool).reshape(-1, height, width)
        target["masks"] = torch.from_numpy(stacked).byte()
    if random.random() < 0.5:
        image = image.flip(2)
        boxes[:, [0, 2]] = width - boxes[:, [2, 0]]
        if with_masks:
            target["masks"] = target["masks"].flip(2)
    return image, target


def endless_shuffles(count):
    while True:
        yield from random.sample(range(count), count)


def keep_boxes_in_fp32(model):
    """Convert the outputs whose dtype anchors and proposals take, since bf16 can flatten a box."""
    for part in (model.backbone, model.rpn.head, model.roi_heads.box_predictor):
        part.register_forward_hook(
            lambda _part, _inputs, outputs: tree_map(torch.Tensor.float, outputs)
        )


def fit(model, split, progress, lr=5e-4):
    """Train with AdamW, a warm-up and a linear decay, and return the number of steps.

    `progress` maps the steps taken to the fraction of the run that is done, so a run's length can
    be given in seconds. It trains in bf16 where the processor has that.
    """
    model.to(memory_format=torch.channels_last).train()
    keep_boxes_in_fp32(model)
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trainable, fused=True)
    order = endless_shuffles(len(split))
    with_masks = model.roi_heads.has_mask()
    steps = 0
    while True:
        done = progress(steps)
        if done >= 1:
            return steps
        optimizer.param_groups[0]["lr"] = lr * min(0.05 + done / WARMUP, 1 - done)
        batch = [example(split, index, with_masks) for index in itertools.islice(order, BATCH)]
        images, targets = zip(*batch, strict=True)
        with torch.autocast("cpu", enabled=has_bf16(torch.device("cpu"))):
            loss = sum(model(list(images), list(targets)).values())
        loss.backward()
        # A peer that diverged would score 0, and look beaten.
        torch.nn.utils.clip_grad_norm_(
            model.parameters(), MAX_GRADIENT_NORM, error_if_nonfinite=True
        )
        optimizer.step()
        optimizer.zero_grad()
        steps += 1


@torch.no_grad()
def detect(model, image, classes):
    """Return the objects that `model` finds in one image, in fp32."""
    (output,) = model.eval()([to_tensor(image)])
    objects = []
    for row, label in enumerate(output["labels"].tolist()):
        mask = masks.encode(output["masks"][row, 0].numpy() > 0.5) if "masks" in output else None
        box = tuple(output["boxes"][row].tolist())
        objects.append(Object(classes[label - 1], output["scores"][row].item(), box, mask))
    return objects
