"""Our models in the forms that torchvision and timm load. What is written gives the model's own scores."""

import io
import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from resnetkit.config import architectures
from resnetkit.config.architectures import Architecture
from resnetkit.config.card import Card, Preprocessing
from resnetkit.core.errors import ResnetkitError
from resnetkit.core.files import write_atomically
from resnetkit.core.progress import Reporter
from resnetkit.weights import downloads, file, hub_settings, key_names
from resnetkit.weights.saving import write_folder

# The arguments of timm's ResNet that build each of our stems.
TIMM_STEMS: dict[architectures.Stem, dict[str, Any]] = {
    "imagenet": {},
    "deep": {"stem_type": "deep", "stem_width": 32},
    "deep-tiered": {"stem_type": "deep_tiered", "stem_width": 32},
    "deep-wide": {"stem_type": "deep", "stem_width": 64},
}
TIMM_PLAIN_NAMES = (
    "resnet18",
    "resnet34",
    *(f"resnet{depth}-v1.5" for depth in (50, 101, 152, 200)),
)


@dataclass(frozen=True)
class Library:
    name: str
    check_architecture: Callable[[Architecture], None]  # refuses one that the library cannot build
    writer: Callable[[file.Model, Path, Reporter], None]

    def write(self, model: file.Model, target: Path, reporter: Reporter) -> None:
        """Writes `model`, or refuses it if the library would give other scores."""
        self.check_architecture(model.card.spec)
        extras = extras_of(model.card)
        if extras:
            raise ResnetkitError(
                f"{self.name} has no place for this model's {' or '.join(extras)}, so it would give other answers. "
                "--single-head fits one last layer that does without, and says how much that changes. "
                "`resnet export` writes the model as it is, as ONNX."
            )
        self.writer(model, target, reporter)


def extras_of(card: Card) -> list[str]:
    """Names the parts of a model that decide its scores, and that neither timm nor torchvision can hold."""
    present = {
        "intermediate head": card.intermediate_head,
        "averaging over the mirror image": card.preprocessing.mirror,
        "mean image": card.preprocessing.per_pixel_mean,
    }
    return [name for name in present if present[name]]


def _check_for_torchvision(spec: Architecture) -> None:
    same_blocks = spec.unit == "original" and spec.shortcut == "b" and spec.branch != "bottleneck"
    if same_blocks and spec.stem in ("imagenet", "small") and len(spec.blocks) == 4:
        return
    remedy = (
        "`resnet export` writes it as ONNX."
        if _lacking_in_timm(spec)
        else "timm has this one: give --to timm."
    )
    raise ResnetkitError(
        f"torchvision has no network like {spec.name}: under its key names these weights would be refused, or "
        "would load and give wrong answers. Only basic and v1.5 ResNets of four stages with shortcut B, ResNeXt and "
        f"Wide ResNet convert. {remedy} A model trained with --model resnet50 converts."
    )


def _write_state_dict(model: file.Model, target: Path, reporter: Reporter) -> None:
    """Writes a state dict for torchvision, as safetensors if the name ends so."""
    card, tensors = model.card, _renamed(model, key_names.OURS)
    if target.suffix == ".safetensors":
        write_atomically(target, file.to_bytes(tensors))
    else:
        buffer = io.BytesIO()
        torch.save(tensors, buffer)
        write_atomically(target, buffer.getvalue())
    if card.spec.stem == "small":
        reporter.note(
            "In torchvision's ResNet, set conv1 = Conv2d(3, 64, 3, 1, 1, bias=False) and maxpool = Identity()."
        )
    reporter.note(f"Prepare RGB images with {_torchvision_transform(card.preprocessing)}.")
    if card.classes:
        reporter.note("`resnet info` lists the model's classes, in the order of the logits.")
    if card.thresholds:
        thresholds = ", ".join(f"{threshold:.6g}" for threshold in card.thresholds)
        reporter.note(
            f"The scores are the sigmoids of the logits. The classes apply from {thresholds}."
        )


def _torchvision_transform(preprocessing: Preprocessing) -> str:
    """The preprocessing as code, in the names of `torchvision.transforms`."""
    size, interpolation = (
        preprocessing.size,
        f"InterpolationMode.{preprocessing.interpolation.upper()}",
    )
    if preprocessing.resize == "crop":
        resizing = f"Resize({preprocessing.short_side}, {interpolation}), CenterCrop({size})"
    else:
        resizing = f"Resize(({size}, {size}), {interpolation})"
    return (
        f"Compose([{resizing}, ToTensor(), Normalize({preprocessing.mean}, {preprocessing.std})])"
    )


def _check_for_timm(spec: Architecture) -> None:
    lacking = _lacking_in_timm(spec)
    if lacking:
        raise ResnetkitError(
            f"timm cannot express this {spec.name}: it has no {lacking}. `resnet export` writes any model as ONNX."
        )


def _write_timm_folder(model: file.Model, target: Path, reporter: Reporter) -> None:
    """Writes a folder like a repository of the hub."""
    card, spec = model.card, model.card.spec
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
        config[hub_settings.PROBLEM_TYPE] = hub_settings.MULTI_LABEL
        config[hub_settings.THRESHOLDS] = list(card.thresholds)
    files = {
        hub_settings.WEIGHTS[0]: file.to_bytes(_renamed(model, rules)),
        downloads.CONFIG: json.dumps(config, indent=2).encode() + b"\n",
    }
    write_folder(target, files)
    reporter.note(f'Load it with timm.create_model("local-dir:{target}", pretrained=True).')
    if card.thresholds:
        reporter.note(
            f"The scores are the sigmoids of the logits. {downloads.CONFIG} has each class's threshold."
        )


def _renamed(model: file.Model, rules: key_names.Rules) -> dict[str, Tensor]:
    """The tensors under another library's names, with the temperature folded into the last layer."""
    tensors = model.network.state_dict()
    for key in ("head.fc.weight", "head.fc.bias"):
        tensors[key] = tensors[key] / model.card.temperature
    # A backbone's last layer has no rows, and is left out.
    return {
        key_names.translate(key, rules): tensor for key, tensor in tensors.items() if tensor.numel()
    }


def _lacking_in_timm(spec: Architecture) -> str | None:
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
    return None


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
    return {
        "architecture": "resnet18" if spec.branch == "basic" else "resnet50",
        "model_args": arguments,
    }


def _timm_preprocessing(model: file.Model) -> dict[str, Any]:
    given, stem, attention = (
        model.card.preprocessing,
        model.card.spec.stem,
        model.card.spec.head == "attention",
    )
    side = given.short_side if given.resize == "crop" else given.size
    share = given.size / side
    if (
        math.floor(given.size / share) < side
    ):  # timm gets the side back by rounding this quotient down
        share = math.nextafter(share, 0)
    return {
        "input_size": [3, given.size, given.size],
        "interpolation": given.interpolation,
        "crop_mode": "center" if given.resize == "crop" else "squash",
        "crop_pct": share,
        "mean": given.mean,
        "std": given.std,
        "first_conv": {"imagenet": "conv1", "deep-averaged": "stem.conv1.conv"}.get(
            stem, "conv1.0"
        ),
        "classifier": "head.proj" if attention else "head.fc" if stem == "deep-averaged" else "fc",
    }


LIBRARIES = {
    "timm": Library("timm", _check_for_timm, _write_timm_folder),
    "torchvision": Library("torchvision", _check_for_torchvision, _write_state_dict),
}
