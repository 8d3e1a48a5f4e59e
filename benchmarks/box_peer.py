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
from resnetkit.data.readers.layouts import open_dataset
from resnetkit.results import Object
from resnetkit.runtime import has_bf16

BATCH, WARMUP, MAX_GRADIENT_NORM = 2, 0.1, 5


def opened(data):
    """With masks, if it has them."""
    try:
        dataset = open_dataset(data, Reporter(), LabelKind.MASKS)
    except NoMasks:
        dataset = open_dataset(data, Reporter(), LabelKind.BOXES)
    if not {"train", "val"} <= dataset.splits.keys():
        raise SystemExit(f"{data} needs a training and a validation split.")
    return dataset


def load_backbone(model, name):
    """The weights that resnetkit starts from."""
    state = timm.create_model(f"{name}.a1_in1k", pretrained=True).state_dict()
    model.backbone.body.load_state_dict(
        {key: state[key] for key in model.backbone.body.state_dict()}
    )


def example(split, index, with_masks):
    """Mirrored half of the time."""
    image, objects = to_tensor(split.image(index)), split.objects[split.names[index]]
    rows = np.flatnonzero(objects.counted)
    target = {
        "boxes": torch.from_numpy(objects.boxes[rows]),
        "labels": torch.from_numpy(objects.labels[rows] + 1),
    }
    if with_masks:
        drawn = [
            masks.bitmap(objects, at).resize(objects.size, Image.Resampling.NEAREST) for at in rows
        ]
        target["masks"] = torch.from_numpy(
            np.array(drawn, bool).reshape(-1, *image.shape[1:])
        ).byte()
    if random.random() < 0.5:
        image, target["boxes"][:, ::2] = image.flip(2), image.shape[2] - target["boxes"][:, [2, 0]]
        target |= {"masks": target["masks"].flip(2)} if with_masks else {}
    return image, target


def keep_boxes_in_fp32(model):
    """torchvision's anchors and proposals take the dtype of these outputs, and bf16 can round a box's side to 0."""
    for part in (model.backbone, model.rpn.head, model.roi_heads.box_predictor):
        part.register_forward_hook(
            lambda _part, _inputs, outputs: tree_map(torch.Tensor.float, outputs)
        )


def fit(model, split, progress, lr=5e-4):
    """AdamW with a warm-up and a linear decay, in bf16 where the processor has it. Returns the number of steps.

    `progress` maps the steps taken to the share of the run that is done, so a run can be measured in seconds.
    """
    model.to(memory_format=torch.channels_last).train()
    keep_boxes_in_fp32(model)
    optimizer = torch.optim.AdamW(
        [own for own in model.parameters() if own.requires_grad], fused=True
    )
    order = itertools.chain.from_iterable(
        random.sample(range(len(split)), len(split)) for _ in itertools.count()
    )
    steps = 0
    while (done := progress(steps)) < 1:
        optimizer.param_groups[0]["lr"] = lr * min(0.05 + done / WARMUP, 1 - done)
        batch = [
            example(split, index, model.roi_heads.has_mask())
            for index in itertools.islice(order, BATCH)
        ]
        with torch.autocast("cpu", enabled=has_bf16(torch.device("cpu"))):
            loss = sum(model(*map(list, zip(*batch, strict=True))).values())
        loss.backward()
        # A peer that diverged would score 0, and look beaten.
        torch.nn.utils.clip_grad_norm_(
            model.parameters(), MAX_GRADIENT_NORM, error_if_nonfinite=True
        )
        optimizer.step()
        optimizer.zero_grad()
        steps += 1
    return steps


@torch.no_grad()
def answer(model, image, classes):
    """In fp32."""
    (found,) = model.eval()([to_tensor(image)])
    outlines = [
        masks.encode(own[0].numpy() > 0.5) for own in found.get("masks", ())
    ] or itertools.repeat(None)
    rows = zip(
        *(found[key].tolist() for key in ("labels", "scores", "boxes")), outlines, strict=False
    )
    return [Object(classes[label - 1], score, tuple(box), mask) for label, score, box, mask in rows]
