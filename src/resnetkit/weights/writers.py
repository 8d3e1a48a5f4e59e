"""Writing our models in the forms that torchvision and timm load.

What is written gives the model's own scores. A model for which it would not is refused.
"""

import io
import json
import math
import secrets
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from resnetkit.config import architectures
from resnetkit.config.architectures import Architecture
from resnetkit.config.card import Card, Preprocessing
from resnetkit.core.errors import ResnetkitError
from resnetkit.core.files import rename, write_atomically, writing
from resnetkit.core.progress import Reporter
from resnetkit.weights import file, hub_settings, key_names

# The arguments of timm's ResNet that build each of our stems.
TIMM_STEMS: dict[architectures.Stem, dict[str, Any]] = {
    "imagenet": {},
    "deep": {"stem_type": "deep", "stem_width": 32},
    "deep-tiered": {"stem_type": "deep_tiered", "stem_width": 32},
    "deep-wide": {"stem_type": "deep", "stem_width": 64},
}
# Our names for timm's plain ResNets. timm leaves out the suffix.
TIMM_PLAIN_NAMES = (
    "resnet18",
    "resnet34",
    "resnet50-v1.5",
    "resnet101-v1.5",
    "resnet152-v1.5",
    "resnet200-v1.5",
)


@dataclass(frozen=True)
class TargetLibrary:
    """A library that `convert --to` writes for."""

    name: str
    check_architecture: Callable[[Architecture], None]  # refuses one that the library cannot build
    write_files: Callable[[file.Model, Path, Reporter], None]

    def write(self, model: file.Model, target: Path, reporter: Reporter) -> None:
        """Write `model`, or refuse it if the library would give other scores."""
        self.check_architecture(model.card.spec)
        parts = unportable_parts(model.card)
        if parts:
            raise ResnetkitError(
                f"{self.name} has no place for this model's {' or '.join(parts)}, so it would give "
                "other answers. --single-head fits one last layer that does without, and says how "
                "much that changes. `resnet export` writes the model as it is, as ONNX."
            )
        self.write_files(model, target, reporter)
        if not model.card.thresholds:  # those have the targets' too, and are noted already
            for recall_target in model.card.recall_targets:
                reporter.note(
                    f"{self.name} has no place for this model's threshold. Answer "
                    f"'{recall_target.label}' wherever its softmax score is "
                    f"{recall_target.threshold:.6g} or more."
                )
        window = model.card.windowing.window
        if window:
            reporter.note(
                f"{self.name} has no place for this model's window. Before anything else, stretch "
                f"each deep image so that {window[0]!r} is 0 and {window[1]!r} is 255, and clip it."
            )


def unportable_parts(card: Card) -> list[str]:
    """Name the parts of a model that decide its scores, and that neither library can hold."""
    has_part = {
        "intermediate head": card.intermediate_head,
        "averaging over the mirror image": card.preprocessing.mirror,
        "mean image": card.preprocessing.per_pixel_mean,
    }
    return [part for part in has_part if has_part[part]]


def _state_dict(model: file.Model, rules: key_names.Rules) -> dict[str, Tensor]:
    """Return the tensors under another library's names, with the temperature folded in."""
    tensors = model.network.state_dict()
    for key in ("head.fc.weight", "head.fc.bias"):
        if model.card.classes:
            tensors[key] = tensors[key] / model.card.temperature
        else:  # a backbone's last layer has no rows
            del tensors[key]
    return {key_names.translate(key, rules): tensor for key, tensor in tensors.items()}


# torchvision


def _check_for_torchvision(spec: Architecture) -> None:
    same_blocks = spec.unit == "original" and spec.shortcut == "b" and spec.branch != "bottleneck"
    if same_blocks and spec.stem in ("imagenet", "small", "small-pooled") and len(spec.blocks) == 4:
        return
    if _lacking_in_timm(spec):
        remedy = "`resnet export` writes it as ONNX."
    else:
        remedy = "timm has this one: give --to timm."
    raise ResnetkitError(
        f"torchvision has no network like {spec.name}: under its key names these weights would be "
        "refused, or would load and give wrong answers. Only basic and v1.5 ResNets of four stages "
        f"with shortcut B, ResNeXt and Wide ResNet convert. {remedy} A model trained with "
        "--model resnet50 converts."
    )


def _write_for_torchvision(model: file.Model, target: Path, reporter: Reporter) -> None:
    """Write a state dict, as safetensors if the name ends so, and note what it cannot hold."""
    card = model.card
    tensors = _state_dict(model, key_names.OURS_TO_TORCHVISION)
    if target.suffix == ".safetensors":
        write_atomically(target, file.to_bytes(tensors))
    else:
        buffer = io.BytesIO()
        torch.save(tensors, buffer)
        write_atomically(target, buffer.getvalue())
    if card.spec.small_images:
        no_pooling = " and maxpool = Identity()" if card.spec.stem == "small" else ""
        reporter.note(
            f"In torchvision's ResNet, set conv1 = Conv2d(3, 64, 3, 1, 1, bias=False){no_pooling}."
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
    """Return the preprocessing as code, in the names of `torchvision.transforms`."""
    size = preprocessing.size
    interpolation = f"InterpolationMode.{preprocessing.interpolation.upper()}"
    if preprocessing.resize == "crop":
        resizing = f"Resize({preprocessing.short_side}, {interpolation}), CenterCrop({size})"
    else:
        resizing = f"Resize(({size}, {size}), {interpolation})"
    normalising = f"Normalize({preprocessing.mean}, {preprocessing.std})"
    return f"Compose([{resizing}, ToTensor(), {normalising}])"


# timm


def _check_for_timm(spec: Architecture) -> None:
    lacking = _lacking_in_timm(spec)
    if lacking:
        raise ResnetkitError(
            f"timm cannot express this {spec.name}: it has no {lacking}. "
            "`resnet export` writes any model as ONNX."
        )


def _lacking_in_timm(spec: Architecture) -> str | None:
    """Name a part of the architecture that timm cannot build, if there is one."""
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


def _write_for_timm(model: file.Model, target: Path, reporter: Reporter) -> None:
    """Write a folder like a repository of the hub."""
    card = model.card
    pretrained_cfg = _timm_preprocessing(card.preprocessing) | _timm_layer_names(card.spec)
    config = _timm_network(card.spec) | {
        "num_classes": len(card.classes),
        "num_features": model.network.head.fc.in_features,
        "label_names": list(card.classes),
        "pretrained_cfg": pretrained_cfg | {"num_classes": len(card.classes)},
    }
    if card.thresholds:
        config[hub_settings.PROBLEM_TYPE_KEY] = hub_settings.MULTI_LABEL
        config[hub_settings.THRESHOLDS_KEY] = list(card.thresholds)
    files = {
        hub_settings.SAFETENSORS_FILE: file.to_bytes(_state_dict(model, _timm_rules(card.spec))),
        hub_settings.CONFIG_FILE: json.dumps(config, indent=2).encode() + b"\n",
    }
    _write_folder(target, files)
    reporter.note(f'Load it with timm.create_model("local-dir:{target}", pretrained=True).')
    if card.thresholds:
        reporter.note(
            f"The scores are the sigmoids of the logits. {hub_settings.CONFIG_FILE} has each "
            "class's threshold."
        )


def _timm_rules(spec: Architecture) -> key_names.Rules:
    """Return the rules that take our key names to timm's for this architecture."""
    if spec.head == "attention":
        return key_names.OURS_TO_CLIP + key_names.OURS_TO_CLIP_ATTENTION
    if spec.name in architectures.CLIP_NAMES:
        return key_names.OURS_TO_CLIP
    if spec.shortcut == "pooled":
        return key_names.OURS_TO_TORCHVISION + key_names.COUNT_FIRST_POOL
    return key_names.OURS_TO_TORCHVISION


def _timm_network(spec: Architecture) -> dict[str, Any]:
    """Return timm's name for the network, or a plain ResNet's with arguments that change it."""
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
    plain_name = "resnet18" if spec.branch == "basic" else "resnet50"
    return {"architecture": plain_name, "model_args": arguments}


def _timm_preprocessing(preprocessing: Preprocessing) -> dict[str, Any]:
    size = preprocessing.size
    crops = preprocessing.resize == "crop"
    short_side = preprocessing.short_side if crops else size
    crop_fraction = size / short_side
    # timm gets the short side back by rounding this quotient down, which must not lose a pixel.
    if math.floor(size / crop_fraction) < short_side:
        crop_fraction = math.nextafter(crop_fraction, 0)
    return {
        "input_size": [3, size, size],
        "interpolation": preprocessing.interpolation,
        "crop_mode": "center" if crops else "squash",
        "crop_pct": crop_fraction,
        "mean": preprocessing.mean,
        "std": preprocessing.std,
    }


def _timm_layer_names(spec: Architecture) -> dict[str, Any]:
    """Return the names of the two layers that timm adapts to other channels or classes."""
    if spec.name in architectures.CLIP_NAMES:
        classifier = "head.proj" if spec.head == "attention" else "head.fc"
        return {"first_conv": "stem.conv1.conv", "classifier": classifier}
    return {"first_conv": "conv1" if spec.stem == "imagenet" else "conv1.0", "classifier": "fc"}


def _write_folder(folder: Path, files: Mapping[str, bytes]) -> None:
    """Write `files`, by their names, into a new folder. It gets its name only once it is whole."""
    unfinished = folder.with_name(f"{folder.name}.{secrets.token_hex(4)}.partial")
    try:
        for name, content in files.items():
            write_atomically(unfinished / name, content)
        with writing(folder):
            rename(unfinished, folder)
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)


LIBRARIES = {
    "timm": TargetLibrary("timm", _check_for_timm, _write_for_timm),
    "torchvision": TargetLibrary("torchvision", _check_for_torchvision, _write_for_torchvision),
}
