"""What the JSON files of a timm or transformers repository say about its model.

A setting that changes the results is either followed or refused, and never ignored.
"""

import math
from dataclasses import dataclass
from typing import Any

from resnetkit.config import architectures
from resnetkit.config.architectures import Architecture
from resnetkit.config.card import IMAGENET_MEAN, IMAGENET_STD, Preprocessing
from resnetkit.core.errors import ResnetkitError, listing

CONFIG_FILE = "config.json"  # every repository of a model has it
SAFETENSORS_FILE = "model.safetensors"
WEIGHTS_FILES = (SAFETENSORS_FILE, "pytorch_model.bin")  # in order of preference
PILLOW_FILTERS = {2: "bilinear", 3: "bicubic"}

# This key and its two values are transformers'. The folders that we write for timm have it too.
PROBLEM_TYPE_KEY = "problem_type"
SINGLE_LABEL = "single_label_classification"
MULTI_LABEL = "multi_label_classification"
THRESHOLDS_KEY = "thresholds"  # only in the folders that we write

# Arguments of timm's ResNet that show in the shapes of the tensors, or matter only in training.
TIMM_HARMLESS_ARGUMENTS = {
    "layers",
    "cardinality",
    "base_width",
    "stem_type",
    "stem_width",
    "avg_down",
    "num_classes",
    "in_chans",
    "img_size",
    "drop_rate",
    "drop_path_rate",
    "drop_block_rate",
    "zero_init_last",
}
# Its other arguments, with the one value of each that our networks can follow.
TIMM_SUPPORTED_VALUES = {
    "global_pool": "avg",
    "output_stride": 32,
    "block_args": {"attn_layer": "se"},
}
TRANSFORMERS_CLASSES = ("ResNetForImageClassification", "ResNetModel", "ResNetBackbone")
TRANSFORMERS_SQUASHES_FROM = 384  # from this size on, its image processor does not crop

# What each library takes for a setting that the file leaves out.
TIMM_DEFAULTS: dict[str, Any] = {
    "input_size": (3, 224, 224),
    "crop_pct": 0.875,
    "crop_mode": "center",
    "interpolation": "bicubic",
    "mean": IMAGENET_MEAN,
    "std": IMAGENET_STD,
}
TRANSFORMERS_DEFAULTS = {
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


@dataclass(frozen=True)
class RepositorySettings:
    spec: Architecture | None  # None if only the tensors can say
    classes: list[str]  # empty if it lists none
    preprocessing: Preprocessing
    multilabel: bool
    thresholds: list[float] | None = None


class UnsupportedSetting(Exception):
    """The message says which setting cannot be followed, and then what to do."""


def unsupported_preprocessing(setting: str) -> UnsupportedSetting:
    return UnsupportedSetting(
        f"it prepares images with {setting}, and resnetkit cannot do the same. To choose another "
        "rule, give its weights file to `resnet convert` with --resize, --size, --interpolation, "
        "--mean and --std."
    )


def _unsupported_outputs(setting: str) -> UnsupportedSetting:
    return UnsupportedSetting(
        f"with {setting}, its outputs are not the logits of a plain classifier. To start from its "
        "backbone, give its weights file to `resnet train --model`."
    )


# timm


def from_timm(config: dict[str, Any]) -> RepositorySettings:
    """Return what timm's config.json says."""
    settings = _with_defaults(config["pretrained_cfg"], TIMM_DEFAULTS)
    arguments = config.get("model_args") or {}
    spec = _timm_architecture(config["architecture"])
    pooling = {"global_pool": config.get("global_pool", "avg")}
    _check_timm_arguments(config["architecture"], spec, pooling | arguments)
    _check_weights_file(settings.get("hf_hub_filename"))
    if settings.get("label_offset"):
        raise _unsupported_outputs(f"label_offset={settings['label_offset']}")
    if settings.get("fixed_input_size") and arguments.get("img_size"):
        size = arguments["img_size"]
        settings["input_size"] = size if isinstance(size, list) else [size, size]
    names = config.get("label_names") or settings.get("label_names") or []
    return RepositorySettings(
        spec=None if arguments else spec,  # they may have turned it into another network
        classes=in_index_order(names) if isinstance(names, dict) else names,
        preprocessing=_timm_preprocessing(settings),
        multilabel=_is_multilabel(config),
        thresholds=config.get(THRESHOLDS_KEY),
    )


def _timm_architecture(name: str) -> Architecture:
    try:
        spec = architectures.parse(name)
    except ResnetkitError:
        spec = None
    if spec is None or "resne" not in name:  # our vgg16, for one, is not timm's
        raise ValueError(
            f"'{name}' is not a ResNet, ResNeXt, Wide ResNet, ResNet-D, SE-ResNet or CLIP ResNet"
        )
    if spec.branch == "bottleneck":  # timm's resnet50 is our resnet50-v1.5
        return architectures.parse(f"{name}-v1.5")
    return spec


def _check_timm_arguments(name: str, spec: Architecture, arguments: dict[str, Any]) -> None:
    supported = list(TIMM_SUPPORTED_VALUES.items())
    if spec.head == "attention":
        supported.append(("global_pool", "token"))
    changes = []
    for key, value in arguments.items():
        if key not in TIMM_HARMLESS_ARGUMENTS and (key, value) not in supported:
            changes.append(f"{key}={value}")
    if changes:
        raise ValueError(f"it changes {name} by {listing(changes)}")


def _timm_preprocessing(settings: dict[str, Any]) -> Preprocessing:
    height, width = settings["input_size"][-2:]
    if height != width:
        raise unsupported_preprocessing(f"an input of {height}x{width} px")
    mode = settings["crop_mode"]
    short_side = math.floor(width / settings["crop_pct"])
    crops = mode == "center" and short_side >= width
    squashes = mode == "squash" and short_side == width
    if not (crops or squashes):
        raise unsupported_preprocessing(f"crop_mode={mode} and crop_pct={settings['crop_pct']}")
    if settings["interpolation"] not in PILLOW_FILTERS.values():
        raise unsupported_preprocessing(f"interpolation={settings['interpolation']}")
    return Preprocessing(
        size=width,
        resize="crop" if crops else "squash",
        scale_to=short_side if crops else None,
        interpolation=settings["interpolation"],
        mean=_for_each_colour(settings["mean"]),
        std=_for_each_colour(settings["std"]),
    )


# transformers


def from_transformers(config: dict[str, Any], processor: dict[str, Any]) -> RepositorySettings:
    """Return what transformers' config.json and preprocessor_config.json say."""
    _check_weights_file(config.get("transformers_weights"))
    if config.get("auto_map"):
        raise _unsupported_outputs("code of its own (auto_map)")
    for name in config.get("architectures") or []:
        if name not in TRANSFORMERS_CLASSES:
            raise _unsupported_outputs(f"the class {name}")
    return RepositorySettings(
        spec=_transformers_architecture(config),
        classes=in_index_order(config.get("id2label", {})),
        preprocessing=_transformers_preprocessing(_with_defaults(processor, TRANSFORMERS_DEFAULTS)),
        multilabel=_is_multilabel(config),
    )


def _transformers_architecture(config: dict[str, Any]) -> Architecture:
    convs_per_block = 3 if config["layer_type"] == "bottleneck" else 2
    depth = 2 + sum(config["depths"]) * convs_per_block
    strides_on_3x3 = not config.get("downsample_in_bottleneck")
    # resnet26 is timm's, so it comes only with timm's stride.
    is_known = depth in architectures.IMAGENET_DEPTHS or (depth == 26 and strides_on_3x3)
    if not is_known or config.get("downsample_in_first_stage") or config["hidden_act"] != "relu":
        raise ValueError("it is not one of the paper's networks")
    spec = architectures.parse(f"resnet{depth}")
    if spec.branch == "bottleneck" and strides_on_3x3:
        return architectures.parse(f"resnet{depth}-v1.5")
    return spec


def _transformers_preprocessing(processor: dict[str, Any]) -> Preprocessing:
    """Follow ConvNeXt's image processor, which is the one that transformers gives its ResNets."""
    kind = processor.get("image_processor_type") or processor.get("feature_extractor_type")
    if processor.get("auto_map") or (kind and not kind.startswith("ConvNext")):
        raise unsupported_preprocessing(f"the processor {processor.get('auto_map') or kind}")
    if not processor["do_resize"]:
        raise unsupported_preprocessing("do_resize=false")
    size = processor["size"]
    if isinstance(size, dict):
        size = size["shortest_edge"]
    crop_size = processor.get("crop_size")
    crop_cuts_nothing = crop_size in (size, {"height": size, "width": size})
    if processor.get("do_center_crop") and not crop_cuts_nothing:
        raise unsupported_preprocessing(f"a second crop, crop_size={crop_size}")
    if processor["resample"] not in PILLOW_FILTERS:
        raise unsupported_preprocessing(f"resample={processor['resample']}")

    mean = processor["image_mean"] if processor["do_normalize"] else 0
    std = processor["image_std"] if processor["do_normalize"] else 1
    # It normalises values from 0 to `white`, and we those from 0 to 1.
    white = 255 * processor["rescale_factor"] if processor["do_rescale"] else 255
    crops = size < TRANSFORMERS_SQUASHES_FROM
    return Preprocessing(
        size=size,
        resize="crop" if crops else "squash",
        scale_to=int(size / processor["crop_pct"]) if crops else None,
        interpolation=PILLOW_FILTERS[processor["resample"]],
        mean=[value / white for value in _for_each_colour(mean)],
        std=[value / white for value in _for_each_colour(std)],
    )


# Both libraries


def _is_multilabel(config: dict[str, Any]) -> bool:
    problem_type = config.get(PROBLEM_TYPE_KEY)
    if problem_type not in (None, SINGLE_LABEL, MULTI_LABEL):
        raise _unsupported_outputs(f"{PROBLEM_TYPE_KEY}={problem_type}")
    return problem_type == MULTI_LABEL


def _check_weights_file(name: str | None) -> None:
    if name and name not in WEIGHTS_FILES:
        raise UnsupportedSetting(
            f"it keeps its weights in {name}. Pass that file through `resnet convert`."
        )


def _with_defaults(settings: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """Return `settings` with a default in place of each one that is absent or null."""
    return defaults | {key: value for key, value in settings.items() if value is not None}


def _for_each_colour(values: Any) -> Any:
    """Repeat a single number, bare or in a list, for red, green and blue."""
    numbers = list(values) if isinstance(values, list | tuple) else [values]
    return numbers * 3 if len(numbers) == 1 else numbers


def in_index_order(name_by_index: dict[str, str]) -> list[str]:
    """Return the names of a JSON object whose keys count from "0"."""
    return [name_by_index[str(index)] for index in range(len(name_by_index))]
