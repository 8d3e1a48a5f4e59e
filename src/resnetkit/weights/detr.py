"""Converting a repository of transformers' `DetrForObjectDetection` into our detector.

As in `hub_settings`, a setting that changes the results is either followed or refused.
"""

from typing import Any

from torch import Tensor

from resnetkit.config.card import (
    IMAGENET_MEAN,
    IMAGENET_STD,
    Card,
    Detection,
    Preprocessing,
    TransformerShape,
)
from resnetkit.core.progress import Reporter
from resnetkit.models.detection.detr import Detr
from resnetkit.models.network import shapes_only
from resnetkit.weights import file, hub_settings, key_names
from resnetkit.weights.checkpoint import Checkpoint
from resnetkit.weights.extraction import build_network, extract_weights
from resnetkit.weights.rcnn import COCO_NAMES, UNUSED_LABEL

BACKBONE_PREFIX = "model.backbone."
TILE_NMS = 0.5  # DETR needs no NMS, but the answers of overlapping tiles do
# The one value of each of these settings that our network can follow. It is also the default.
SUPPORTED_CONFIG = {
    "architectures": ["DetrForObjectDetection"],
    "activation_function": "relu",
    "position_embedding_type": "sine",
    "dilation": False,
    "auto_map": None,
}
SUPPORTED_PROCESSOR = {
    "do_resize": True,
    "do_rescale": True,
    "do_normalize": True,
    "rescale_factor": 1 / 255,
    "resample": 2,
    "pad_size": None,
    "auto_map": None,
}
TRANSFORMERS_TO_OURS: key_names.Rules = (
    (r"^model\.input_projection", "transformer.projection"),
    (r"^model\.query_position_embeddings\.weight", "transformer.queries"),
    (r"^model\.decoder\.layernorm", "transformer.norm"),
    (r"^model\.(encoder|decoder)\.layers", r"transformer.\1"),
    (r"_attn_layer_norm", "_attn.norm"),
    (r"\.self_attn\.", ".self_attention."),
    (r"\.encoder_attn\.", ".cross_attention."),
    (r"\.q_proj", ".query"),
    (r"\.k_proj", ".key"),
    (r"\.v_proj", ".value"),
    (r"\.o(ut)?_proj", ".output"),
    (r"(\.mlp)?\.(fc\d)", r".feed_forward.\2"),
    (r"\.final_layer_norm", ".feed_forward.norm"),
    (r"^bbox_predictor\.layers\.(\d)", lambda match: f"box_layers.{2 * int(match[1])}"),
    (r"^class_labels_classifier", "scores"),
)


def build_detector(
    config: dict[str, Any], processor: dict[str, Any], checkpoint: Checkpoint, origin: str
) -> file.Model[Detr]:
    """Return our detector, given a repository's two JSON files and its weights."""
    _refuse_other_values(config, SUPPORTED_CONFIG)
    _refuse_other_values(processor, SUPPORTED_PROCESSOR)
    _refuse_other_values(config.get("backbone_config") or {}, {"downsample_in_bottleneck": False})
    label_names = hub_settings.in_index_order(config["id2label"])
    is_coco = _are_cocos(label_names)
    if is_coco:  # the repository also names ten labels that COCO never used
        label_names = [UNUSED_LABEL, *COCO_NAMES]
    classes = {label: name for label, name in enumerate(label_names) if name != UNUSED_LABEL}
    unused_labels = [label for label in range(len(label_names)) if label not in classes]

    backbone = extract_weights(checkpoint, Reporter()).without_last_layer()
    size, long_side = _image_sides(processor)
    shape = _transformer_shape(config)
    card = Card(
        architecture=backbone.spec.name,
        classes=tuple(classes.values()),
        preprocessing=Preprocessing(
            size=size,
            resize="whole",
            mean=processor.get("image_mean", IMAGENET_MEAN),
            std=processor.get("image_std", IMAGENET_STD),
        ),
        task="detect",
        origin=origin,
        detection=Detection(
            design="detr",
            transformer=shape,
            long_side=long_side,
            nms=TILE_NMS,
            max_objects=shape.queries,
            unused_scores=len(unused_labels),
            category_ids=tuple(classes) if is_coco else None,
        ),
    )

    tensors = _tensors_outside_backbone(checkpoint, [*classes, *unused_labels, len(label_names)])
    for key, tensor in build_network(backbone).state_dict().items():
        if not key.startswith("head."):
            tensors[f"body.{key}"] = tensor
    with shapes_only():
        network = Detr(card)
    file.fill(network, tensors, f"DETR on {card.architecture}", checkpoint.source)
    return file.Model(card, network)


def _refuse_other_values(settings: dict[str, Any], supported: dict[str, Any]) -> None:
    for key, value in supported.items():
        if settings.get(key) not in (None, value):
            raise ValueError(f"it is a DETR with {key}={settings[key]}")


def _are_cocos(label_names: list[str]) -> bool:
    """Return whether each of COCO's classes has its category id as its label."""
    if len(label_names) != 1 + len(COCO_NAMES):
        return False
    pairs = zip(label_names[1:], COCO_NAMES, strict=True)
    return all(coco_name in (name, UNUSED_LABEL) for name, coco_name in pairs)


def _image_sides(processor: dict[str, Any]) -> tuple[int, int]:
    """Return the short side that images are scaled to, and the limit on their long side."""
    size = processor["size"]
    if isinstance(size, int):  # as transformers wrote it at first
        return size, processor["max_size"]
    if not (size.get("shortest_edge") and size.get("longest_edge")):
        raise ValueError(f"it is a DETR with size={size}")
    return size["shortest_edge"], size["longest_edge"]


def _transformer_shape(config: dict[str, Any]) -> TransformerShape:
    heads = config["encoder_attention_heads"]
    _refuse_other_values(config, {"decoder_attention_heads": heads})
    return TransformerShape(
        width=config["d_model"],
        hidden_width=config["encoder_ffn_dim"],
        heads=heads,
        encoder_layers=config["encoder_layers"],
        decoder_layers=config["decoder_layers"],
        queries=config["num_queries"],
    )


def _tensors_outside_backbone(checkpoint: Checkpoint, score_labels: list[int]) -> dict[str, Tensor]:
    """Return them by our names, with the scores in the order of `score_labels`."""
    tensors = {}
    for key, tensor in checkpoint.tensors.items():
        if not key.startswith(BACKBONE_PREFIX):
            tensors[key_names.translate(key, TRANSFORMERS_TO_OURS)] = tensor
    # A 1x1 convolution is a linear layer on each cell.
    tensors["transformer.projection.weight"] = tensors["transformer.projection.weight"].flatten(1)
    for key in ("scores.weight", "scores.bias"):
        if len(tensors[key]) != len(score_labels):
            raise ValueError("it does not have one score for each label")
        tensors[key] = tensors[key][score_labels]
    return tensors
