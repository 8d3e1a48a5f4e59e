"""What the JSON files of a timm or transformers repository say. A setting that changes results is read or refused."""

import math
from dataclasses import dataclass
from typing import Any

from resnetkit.config import architectures
from resnetkit.config.architectures import Architecture
from resnetkit.config.card import IMAGENET_MEAN, IMAGENET_STD, Preprocessing
from resnetkit.core.errors import ResnetkitError, listing

WEIGHTS = ("model.safetensors", "pytorch_model.bin")  # in order of preference
# transformers' setting and its values. The folders that we write for timm have it too, and the thresholds.
PROBLEM_TYPE, THRESHOLDS = "problem_type", "thresholds"
SINGLE_LABEL, MULTI_LABEL = "single_label_classification", "multi_label_classification"

# Arguments of timm's ResNet that show in the shapes of the tensors, or that matter only in training.
HARMLESS_ARGUMENTS = {
    "layers",
    "cardinality",
    "base_width",
    "stem_type",
    "stem_width",
    "avg_down",
    "num_classes",
}
HARMLESS_ARGUMENTS |= {
    "in_chans",
    "img_size",
    "drop_rate",
    "drop_path_rate",
    "drop_block_rate",
    "zero_init_last",
}
SUPPORTED_VALUES = [
    ("global_pool", "avg"),
    ("output_stride", 32),
    ("block_args", {"attn_layer": "se"}),
]
# What each library takes for a setting that the file leaves out.
TIMM_DEFAULTS: dict[str, Any] = {
    "input_size": (3, 224, 224),
    "crop_pct": 0.875,
    "crop_mode": "center",
    "interpolation": "bicubic",
    "mean": IMAGENET_MEAN,
    "std": IMAGENET_STD,
}
PROCESSOR_DEFAULTS = {
    "do_resize": True,
    "size": 384,
    "crop_pct": 0.875,
    "resample": 3,
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "do_normalize": True,
    "image_mean": 0.5,
    "image_std": 0.5,
}
TRANSFORMERS_CLASSES = ("ResNetForImageClassification", "ResNetModel", "ResNetBackbone")
PILLOW_FILTERS = {2: "bilinear", 3: "bicubic"}
SQUASHED_FROM = 384  # from this size on, transformers' image processor for ResNets does not crop


class UnsupportedSetting(Exception):
    """The message says which setting cannot be followed, and then what to do."""


@dataclass(frozen=True)
class Description:
    spec: Architecture | None  # None if the tensors have to say
    classes: list[str]
    preprocessing: Preprocessing
    multilabel: bool
    thresholds: list[float] | None = None


def unsupported_preprocessing(setting: str) -> UnsupportedSetting:
    return UnsupportedSetting(
        f"it prepares images with {setting}, and resnetkit cannot do the same. To choose another rule, give its "
        "weights file to `resnet convert` with --resize, --size, --interpolation, --mean and --std."
    )


def _unsupported_outputs(setting: str) -> UnsupportedSetting:
    return UnsupportedSetting(
        f"with {setting}, its outputs are not the logits of a plain classifier. To start from its backbone, give "
        "its weights file to `resnet train --model`."
    )


def from_timm(config: dict[str, Any]) -> Description:
    """Reads timm's config.json."""
    settings = TIMM_DEFAULTS | _without_nulls(config["pretrained_cfg"])
    arguments = config.get("model_args") or {}
    spec = _timm_architecture(
        config["architecture"], {"global_pool": config.get("global_pool", "avg")} | arguments
    )
    _check_weights_file(settings.get("hf_hub_filename"))
    if settings.get("label_offset"):
        raise _unsupported_outputs(f"label_offset={settings['label_offset']}")
    if settings.get("fixed_input_size") and arguments.get("img_size"):
        size = arguments["img_size"]
        settings["input_size"] = size if isinstance(size, list) else [size, size]
    names = config.get("label_names") or settings.get("label_names") or []
    return Description(
        spec=None if arguments else spec,
        classes=_in_order(names) if isinstance(names, dict) else names,
        preprocessing=_timm_preprocessing(settings),
        multilabel=_is_multilabel(config),
        thresholds=config.get(THRESHOLDS),
    )


def _timm_architecture(name: str, arguments: dict[str, Any]) -> Architecture:
    try:
        spec = architectures.parse(name)
    except ResnetkitError:
        spec = None
    if spec is None or "resne" not in name:
        raise ValueError(
            f"'{name}' is not a ResNet, ResNeXt, Wide ResNet, ResNet-D, SE-ResNet or CLIP ResNet"
        )
    if spec.branch == "bottleneck":
        spec = architectures.parse(f"{name}-v1.5")
    supported = (
        [*SUPPORTED_VALUES, ("global_pool", "token")]
        if spec.head == "attention"
        else SUPPORTED_VALUES
    )
    changes = []
    for key, value in arguments.items():
        if key not in HARMLESS_ARGUMENTS and (key, value) not in supported:
            changes.append(f"{key}={value}")
    if changes:
        raise ValueError(f"it changes {name} by {listing(changes)}")
    return spec


def _timm_preprocessing(settings: dict[str, Any]) -> Preprocessing:
    height, width = settings["input_size"][-2:]
    mode, crop_fraction, interpolation = (
        settings["crop_mode"],
        settings["crop_pct"],
        settings["interpolation"],
    )
    if height != width:
        raise unsupported_preprocessing(f"an input of {height}x{width} px")
    short_side = math.floor(width / crop_fraction)
    crops = mode == "center" and short_side >= width
    squashes = mode == "squash" and short_side == width
    if not (crops or squashes):
        raise unsupported_preprocessing(f"crop_mode={mode} and crop_pct={crop_fraction}")
    if interpolation not in PILLOW_FILTERS.values():
        raise unsupported_preprocessing(f"interpolation={interpolation}")
    return Preprocessing(
        size=width,
        resize="crop" if crops else "squash",
        scale_to=short_side if crops else None,
        interpolation=interpolation,
        mean=_for_each_colour(settings["mean"]),
        std=_for_each_colour(settings["std"]),
    )


def from_transformers(config: dict[str, Any], processor: dict[str, Any]) -> Description:
    """Reads transformers' config.json and preprocessor_config.json."""
    _check_weights_file(config.get("transformers_weights"))
    if config.get("auto_map"):
        raise _unsupported_outputs("code of its own (auto_map)")
    for name in config.get("architectures") or []:
        if name not in TRANSFORMERS_CLASSES:
            raise _unsupported_outputs(f"the class {name}")
    return Description(
        spec=_transformers_architecture(config),
        classes=_in_order(config.get("id2label", {})),
        preprocessing=_transformers_preprocessing(PROCESSOR_DEFAULTS | _without_nulls(processor)),
        multilabel=_is_multilabel(config),
    )


def _transformers_architecture(config: dict[str, Any]) -> Architecture:
    bottleneck = config["layer_type"] == "bottleneck"
    depth = 2 + sum(config["depths"]) * (3 if bottleneck else 2)
    known = depth in architectures.IMAGENET_DEPTHS or (
        depth == 26 and not config.get("downsample_in_bottleneck")
    )
    if not known or config.get("downsample_in_first_stage") or config["hidden_act"] != "relu":
        raise ValueError("it is not one of the paper's networks")
    spec = architectures.parse(f"resnet{depth}")
    if spec.branch == "bottleneck" and not config.get("downsample_in_bottleneck"):
        return architectures.parse(f"resnet{depth}-v1.5")
    return spec


def _transformers_preprocessing(processor: dict[str, Any]) -> Preprocessing:
    """Follows ConvNeXt's image processor, which is the one that transformers gives its ResNets."""
    kind = (
        processor.get("image_processor_type")
        or processor.get("feature_extractor_type")
        or "ConvNext"
    )
    if not kind.startswith("ConvNext") or processor.get("auto_map"):
        raise unsupported_preprocessing(f"the processor {processor.get('auto_map') or kind}")
    if not processor["do_resize"]:
        raise unsupported_preprocessing("do_resize=false")
    size = (
        processor["size"]["shortest_edge"]
        if isinstance(processor["size"], dict)
        else processor["size"]
    )
    if processor.get("do_center_crop") and processor.get("crop_size") not in (
        size,
        {"height": size, "width": size},
    ):
        raise unsupported_preprocessing(f"a second crop, crop_size={processor.get('crop_size')}")
    if processor["resample"] not in PILLOW_FILTERS:
        raise unsupported_preprocessing(f"resample={processor['resample']}")
    mean, std = (
        (processor["image_mean"], processor["image_std"]) if processor["do_normalize"] else (0, 1)
    )
    # It normalises values from 0 to `white`, and we those from 0 to 1.
    white = 255 * processor["rescale_factor"] if processor["do_rescale"] else 255
    crops = size < SQUASHED_FROM
    return Preprocessing(
        size=size,
        resize="crop" if crops else "squash",
        scale_to=int(size / processor["crop_pct"]) if crops else None,
        interpolation=PILLOW_FILTERS[processor["resample"]],
        mean=[value / white for value in _for_each_colour(mean)],
        std=[value / white for value in _for_each_colour(std)],
    )


def _is_multilabel(config: dict[str, Any]) -> bool:
    problem_type = config.get(PROBLEM_TYPE)
    if problem_type not in (None, SINGLE_LABEL, MULTI_LABEL):
        raise _unsupported_outputs(f"{PROBLEM_TYPE}={problem_type}")
    return problem_type == MULTI_LABEL


def _check_weights_file(name: str | None) -> None:
    if name and name not in WEIGHTS:
        raise UnsupportedSetting(
            f"it keeps its weights in {name}. Pass that file through `resnet convert`."
        )


def _without_nulls(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if value is not None}


def _for_each_colour(values: Any) -> Any:
    """Repeats a single number, bare or in a list, for red, green and blue."""
    numbers = list(values) if isinstance(values, list | tuple) else [values]
    return numbers * 3 if len(numbers) == 1 else numbers


def _in_order(names: dict[str, str]) -> list[str]:
    return [names[str(index)] for index in range(len(names))]
