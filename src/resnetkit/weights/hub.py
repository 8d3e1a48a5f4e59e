"""ResNets that timm and transformers publish on the Hugging Face hub, read into our own network."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from resnetkit.config import architectures
from resnetkit.config.architectures import Architecture
from resnetkit.config.card import Preprocessing
from resnetkit.core.errors import ResnetkitError, listing
from resnetkit.core.files import explain, read_json
from resnetkit.core.progress import Reporter
from resnetkit.data import classes as class_names
from resnetkit.weights import adoption, checkpoint, downloads
from resnetkit.weights.file import Model

CONFIG, PROCESSOR = "config.json", "preprocessor_config.json"
WEIGHTS = ("model.safetensors", "pytorch_model.bin")  # in order of preference
PROBLEM_TYPE, MULTI_LABEL = "problem_type", "multi_label_classification"  # transformers' setting
# Arguments of timm's ResNet that show in the shapes of the tensors, or that matter only in training.
HARMLESS_ARGUMENTS = {"layers", "cardinality", "base_width", "stem_type", "stem_width", "avg_down", "num_classes"}
HARMLESS_ARGUMENTS |= {"in_chans", "img_size", "drop_rate", "drop_path_rate", "drop_block_rate", "zero_init_last"}
SUPPORTED_VALUES = [("global_pool", "avg"), ("output_stride", 32), ("block_args", {"attn_layer": "se"})]


@dataclass(frozen=True)
class Description:
    """What a repository's JSON files say."""

    spec: Architecture | None  # None if the tensors have to say
    classes: list[str]
    preprocessing: Preprocessing


def load(repository: str | Path, reporter: Reporter, spec: Architecture | None = None) -> Model:
    """From a hub id, or from a folder that holds a copy of the repository's files. `spec` overrides what they say."""

    def fetch(*names: str) -> Path:
        if isinstance(repository, Path):
            return next((repository / name for name in names if (repository / name).is_file()), repository / names[0])
        return downloads.fetch(repository, names, reporter if names == WEIGHTS else Reporter())

    config = read_json(fetch(CONFIG), dict[str, Any])
    try:
        if "pretrained_cfg" in config:
            described = _timm(config, reporter)
        elif config.get("model_type") == "resnet":
            described = _transformers(config, read_json(fetch(PROCESSOR), dict[str, Any]))
        else:
            raise ValueError("it is not a ResNet from timm or transformers")
        content = checkpoint.read(fetch(*WEIGHTS), str(repository))
        weights = adoption.extract(content, reporter, spec or described.spec, classes=len(described.classes) or None)
        names = described.classes if weights.outputs else []
        if weights.outputs == 1000 and (not names or names[0].startswith("tench")):
            names = list(class_names.imagenet().values())
        classes = tuple(names or class_names.numbered(weights.outputs))
        multilabel = config.get(PROBLEM_TYPE) == MULTI_LABEL and bool(classes)
        return adoption.as_model(weights, classes, described.preprocessing, str(repository), multilabel)
    except (KeyError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise ResnetkitError(
            f"Cannot use {repository}: {explain(error)}. `resnet info` lists some that work."
        ) from error


def _timm(config: dict[str, Any], reporter: Reporter) -> Description:
    name, settings = config["architecture"], config["pretrained_cfg"]
    try:
        spec = architectures.parse(name)
    except ResnetkitError:
        spec = None
    if spec is None or "resne" not in name:
        raise ValueError(f"'{name}' is not a ResNet, ResNeXt, Wide ResNet, ResNet-D, SE-ResNet or CLIP ResNet")
    if spec.branch == "bottleneck":
        spec = architectures.parse(f"{name}-v1.5")
    arguments = {"global_pool": config.get("global_pool", "avg")} | (config.get("model_args") or {})
    if spec.head == "attention" and arguments["global_pool"] == "token":
        del arguments["global_pool"]
    if unknown := [
        f"{key}={value}"
        for key, value in arguments.items()
        if key not in HARMLESS_ARGUMENTS and (key, value) not in SUPPORTED_VALUES
    ]:
        raise ValueError(f"it changes {name} by {listing(unknown)}")

    size, share, mode = settings["input_size"][-1], settings["crop_pct"], settings.get("crop_mode", "center")
    squash = mode == "squash" and share == 1
    if (mode != "center" and not squash) or settings["input_size"][-2] != size:
        reporter.note(
            f"Images are cropped to a square of {size} px, which is not quite how timm resizes for this model."
        )
    mean, std = (values * 3 if len(values) == 1 else values for values in (settings["mean"], settings["std"]))
    preprocessing = Preprocessing(
        size=size,
        resize="squash" if squash else "crop",
        scale_to=None if squash else math.floor(size / share),
        interpolation=settings["interpolation"],
        mean=mean,
        std=std,
    )
    names = config.get("label_names") or []
    names = _in_order(names) if isinstance(names, dict) else names
    return Description(None if config.get("model_args") else spec, names, preprocessing)


def _transformers(config: dict[str, Any], processor: dict[str, Any]) -> Description:
    bottleneck = config["layer_type"] == "bottleneck"
    depth = 2 + sum(config["depths"]) * (3 if bottleneck else 2)
    known = depth in architectures.IMAGENET_DEPTHS or (depth == 26 and not config.get("downsample_in_bottleneck"))
    if not known or config.get("downsample_in_first_stage") or config["hidden_act"] != "relu":
        raise ValueError("it is not one of the paper's networks")
    spec = architectures.parse(f"resnet{depth}")
    if spec.branch == "bottleneck" and not config.get("downsample_in_bottleneck"):
        spec = architectures.parse(f"resnet{depth}-v1.5")
    size = processor["size"]["shortest_edge"] if isinstance(processor["size"], dict) else processor["size"]
    preprocessing = Preprocessing(
        size=size,
        resize="crop" if size < 384 else "squash",  # the rule of its image processor
        scale_to=int(size / processor["crop_pct"]) if size < 384 else None,
        interpolation="bicubic" if processor["resample"] == 3 else "bilinear",
        mean=processor["image_mean"],
        std=processor["image_std"],
    )
    return Description(spec, _in_order(config.get("id2label", {})), preprocessing)


def _in_order(names: dict[str, str]) -> list[str]:
    return [names[str(index)] for index in range(len(names))]
