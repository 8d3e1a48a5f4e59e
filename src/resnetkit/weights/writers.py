"""Our models in the forms that torchvision and timm load."""

import io
import json
import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from resnetkit.config import architectures
from resnetkit.config.architectures import Architecture
from resnetkit.core.errors import ResnetkitError
from resnetkit.core.files import write_atomically
from resnetkit.core.progress import Reporter
from resnetkit.weights import file, hub, key_names

# The arguments of timm's ResNet that build each of our stems.
TIMM_STEMS: dict[architectures.Stem, dict[str, Any]] = {
    "imagenet": {},
    "deep": {"stem_type": "deep", "stem_width": 32},
    "deep-tiered": {"stem_type": "deep_tiered", "stem_width": 32},
    "deep-wide": {"stem_type": "deep", "stem_width": 64},
}
TIMM_PLAIN_NAMES = ("resnet18", "resnet34", *(f"resnet{depth}-v1.5" for depth in (50, 101, 152, 200)))


def to_torchvision(model: file.Model, target: Path, reporter: Reporter) -> None:
    """A state dict, as safetensors if the name ends so."""
    spec = model.card.spec
    residual = spec.unit == "original" and spec.shortcut not in ("none", "pooled")
    if not residual or spec.branch == "bottleneck" or spec.stem not in ("imagenet", "small"):
        raise ResnetkitError(
            f"torchvision has no network like {spec.name}: under its key names these weights would be refused, or "
            "would load and give wrong answers. Only basic and v1.5 residual networks, ResNeXt and Wide ResNet convert."
            + (
                " `resnet export` writes it as ONNX."
                if _lacking_in_timm(model)
                else " timm has this one: give --to timm."
            )
            + " A model trained with --model resnet50 converts."
        )
    tensors = _renamed(model, key_names.OURS, reporter)
    if target.suffix == ".safetensors":
        write_atomically(target, file.to_bytes(tensors))
    else:
        buffer = io.BytesIO()
        torch.save(tensors, buffer)
        write_atomically(target, buffer.getvalue())
    reporter.note("A state dict holds no classes or preprocessing. `resnet info` shows the model's.")
    if model.mean_image is not None:
        reporter.note("Its inputs need the model's mean image, which is `resnetkit.load(...).mean_image`.")


def to_timm(model: file.Model, target: Path, reporter: Reporter) -> None:
    """A folder like a repository of the hub."""
    card, spec = model.card, model.card.spec
    if lacking := _lacking_in_timm(model):
        raise ResnetkitError(
            f"timm cannot express this {spec.name}: it has no {lacking}. `resnet export` writes any model as ONNX."
        )
    rules = key_names.OURS + (key_names.COUNT_FIRST_POOL if spec.shortcut == "pooled" else ())
    rules = key_names.OURS_TO_CLIP if spec.name in architectures.CLIP_NAMES else rules
    rules += key_names.OURS_TO_CLIP_ATTENTION if spec.head == "attention" else ()
    config = _timm_network(spec) | {
        "num_classes": len(card.classes),
        "num_features": model.network.head.fc.in_features,
        "label_names": list(card.classes),
        "pretrained_cfg": _timm_preprocessing(model) | {"num_classes": len(card.classes)},
    }
    if card.thresholds:
        config[hub.PROBLEM_TYPE] = hub.MULTI_LABEL
        thresholds = ", ".join(f"{threshold:.3g}" for threshold in card.thresholds[:20])
        more = ", ..." if len(card.thresholds) > 20 else ""
        reporter.note(f"timm gives logits only. Take a sigmoid of each, and the thresholds {thresholds}{more}.")
    if card.temperature != 1 and not card.intermediate_head:
        reporter.note(f"timm has no calibration. For this model's scores, divide the logits by {card.temperature:.4g}.")
    if card.preprocessing.mirror:
        reporter.note(
            "This model averages the logits of each image and its mirror image. timm looks at the image alone."
        )
    # The configuration comes last, so that an unfinished folder is not taken for a model.
    write_atomically(target / hub.WEIGHTS[0], file.to_bytes(_renamed(model, rules, reporter)))
    write_atomically(target / hub.CONFIG, json.dumps(config, indent=2).encode() + b"\n")
    reporter.note(f'Load it with timm.create_model("local-dir:{target}", pretrained=True).')


def _renamed(model: file.Model, rules: key_names.Rules, reporter: Reporter) -> dict[str, Tensor]:
    """A backbone's last layer has no rows, and is left out."""
    tensors = {key: value for key, value in model.network.state_dict().items() if not key.startswith("intermediate.")}
    if model.card.intermediate_head:
        reporter.note(
            "timm and torchvision have no place for this model's intermediate head. Without it the scores differ, and "
            "the accuracy may be lower. `resnet export` keeps it, and a model trained with "
            "--set intermediate_head=false converts exactly."
        )
    return {key_names.translate(key, rules): tensor for key, tensor in tensors.items() if tensor.numel()}


def _lacking_in_timm(model: file.Model) -> str | None:
    spec = model.card.spec
    if spec.name in architectures.CLIP_NAMES:
        return None
    if spec.unit not in ("original", "squeeze-excitation") or spec.shortcut == "none":
        return f"{spec.kind} blocks in its ResNet"
    if spec.stem not in TIMM_STEMS:
        return "stem for small images"
    if spec.shortcut not in ("b", "pooled"):
        return f"shortcut {spec.shortcut.upper()}"
    if spec.branch == "bottleneck":
        return "bottleneck that strides on its 1x1 convolution, as the paper's does, only v1.5"
    return None if model.mean_image is None else "mean image in its preprocessing"


def _timm_network(spec: Architecture) -> dict[str, Any]:
    """timm's name for the network; if it has none, a plain ResNet with the arguments that turn it into this one."""
    if spec.head == "attention":  # its positions are for this size, whatever that of the images
        return {"architecture": spec.name, "model_args": {"img_size": spec.input_size}}
    for name in (*TIMM_PLAIN_NAMES, *architectures.TIMM_NAMES):
        if architectures.parse(name).layout == spec.layout:
            return {"architecture": name.removesuffix("-v1.5")}
    arguments = TIMM_STEMS[spec.stem] | {
        "layers": list(spec.blocks),
        "cardinality": spec.groups,
        "base_width": spec.group_width,
        "avg_down": spec.shortcut == "pooled",
    }
    if spec.unit == "squeeze-excitation":
        arguments["block_args"] = {"attn_layer": "se"}
    return {"architecture": "resnet18" if spec.branch == "basic" else "resnet50", "model_args": arguments}


def _timm_preprocessing(model: file.Model) -> dict[str, Any]:
    given, stem, attention = model.card.preprocessing, model.card.spec.stem, model.card.spec.head == "attention"
    side = given.short_side if given.resize == "crop" else given.size
    share = given.size / side
    if math.floor(given.size / share) < side:  # timm gets the side back by rounding this quotient down
        share = math.nextafter(share, 0)
    return {
        "input_size": [3, given.size, given.size],
        "interpolation": given.interpolation,
        "crop_mode": "center" if given.resize == "crop" else "squash",
        "crop_pct": share,
        "mean": given.mean,
        "std": given.std,
        "first_conv": {"imagenet": "conv1", "deep-averaged": "stem.conv1.conv"}.get(stem, "conv1.0"),
        "classifier": "head.proj" if attention else "head.fc" if stem == "deep-averaged" else "fc",
    }


WRITERS = {"timm": to_timm, "torchvision": to_torchvision}
