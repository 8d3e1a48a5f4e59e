"""Finding the ResNets in a checkpoint by the names of their tensors, and choosing one of them.

A checkpoint may hold several, each under a prefix of its own: live and averaged weights, a student
and a teacher, or MoCo's two encoders.
"""

import enum
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from resnetkit.core.errors import ResnetkitError, listing
from resnetkit.core.progress import Reporter
from resnetkit.weights import key_names
from resnetkit.weights.checkpoint import Checkpoint
from resnetkit.weights.key_names import words

MAX_NETWORKS = 64
ATTENTION_PREFIX = "attention."  # of the tensors of CLIP's pooling
PROFILER_BUFFERS = ("total_ops", "total_params")  # thop leaves these in each module

# Words in a name that say what the tensors under it are for.
DETECTOR_WORDS = {"rpn", "roi", "fpn", "bbox", "box", "anchor", "anchors"}
AVERAGED_WORDS = {"ema", "swa", "averaged", "shadow"}
# Copies that only serve training: MoCo's and BYOL's second encoder, and what Lightning's callbacks
# keep. Its unfinished SWA average has no BatchNorm statistics of its own yet.
TRAINING_COPY_WORDS = {"k", "key", "momentum", "target", "callbacks"}
# Where scripts keep the model that they train.
MAIN_MODEL_NAMES = {"state_dict", "model_state_dict", "model", "net", "module"}


class Naming(enum.Enum):
    """How a checkpoint names a network's tensors."""

    NUMBERED = enum.auto()  # `nn.Sequential(*resnet.children())`, as fastai builds it
    NAMED = enum.auto()  # torchvision, timm, transformers, mmpretrain and networks written by hand
    CLIP = enum.auto()  # timm, for CLIP's networks
    OURS = enum.auto()  # `resnetkit.network`


# Each matches a tensor of a network's first block, and its first group is that network's prefix.
# Where two match under one prefix, the later one holds.
_FIRST_BLOCK = {
    Naming.NUMBERED: re.compile(r"(|.*\.)(\d{1,3})\.0\.conv1\.weight"),
    Naming.NAMED: re.compile(
        r"(|.*\.)(?:layer1\.0\.conv1|encoder\.stages\.0\.layers\.0\.layer\.0\.convolution)\.weight"
    ),
    Naming.CLIP: re.compile(r"(|.*\.)stages\.0\.0\.shortcut\.conv\.bn\.weight"),
    Naming.OURS: re.compile(r"(|.*\.)stages\.conv2\.0\..*"),
}
_TORCHVISION_BACKBONE_KEY = re.compile(r"(conv1|bn1|maxpool|layer\d\.\d{1,4}\.\w+)\..*")
_OUR_BACKBONE_KEY = re.compile(r"(stem|stages|head\.attention)\.")


@dataclass(frozen=True, eq=False)
class StoredBackbone:
    """A network in a checkpoint, without its last layer."""

    prefix: str  # of its names in the checkpoint, with a closing dot unless it is empty
    naming: Naming
    stored_keys: frozenset[str]  # the names of its tensors in the checkpoint
    tensors: dict[str, Tensor]  # the same tensors, under torchvision's names

    @property
    def name(self) -> str:
        return self.prefix.removesuffix(".")

    @property
    def has_attention(self) -> bool:
        return f"{ATTENTION_PREFIX}pos_embed" in self.tensors

    @property
    def has_statistics(self) -> bool:
        """Whether its BatchNorms' running statistics were saved, going by the stem's."""
        return "bn1.running_mean" in self.tensors

    def without_attention(self) -> "StoredBackbone":
        keys = [key for key in self.tensors if not key.startswith(ATTENTION_PREFIX)]
        return replace(self, tensors={key: self.tensors[key] for key in keys})

    def has_same_weights(self, other: "StoredBackbone") -> bool:
        return self.tensors.keys() == other.tensors.keys() and all(
            tensor.dtype == other.tensors[key].dtype and torch.equal(tensor, other.tensors[key])
            for key, tensor in self.tensors.items()
        )


@dataclass(frozen=True)
class BackboneSelection:
    backbone: StoredBackbone
    # The tensors beside it that are not another network's. Any last layer is among them.
    other_tensors: dict[str, Tensor]


# Finding


def find_backbones(checkpoint: Checkpoint) -> list[StoredBackbone]:
    """Return every ResNet in the checkpoint, under any prefix. Refuse it if there is none."""
    naming_by_prefix: dict[str, Naming] = {}
    for naming, first_block in _FIRST_BLOCK.items():
        for key in checkpoint.tensors:
            match = first_block.fullmatch(key)
            if match:
                naming_by_prefix[match[1]] = naming
    if len(naming_by_prefix) > MAX_NETWORKS:
        raise ResnetkitError(
            f"{checkpoint.source} is over the limit of {MAX_NETWORKS} networks in one file."
        )
    if not naming_by_prefix:
        raise ResnetkitError(f"{checkpoint.source} {_why_no_backbone(checkpoint)}")
    return [
        _read_backbone(checkpoint.tensors, prefix, naming)
        for prefix, naming in naming_by_prefix.items()
    ]


def _why_no_backbone(checkpoint: Checkpoint) -> str:
    if not checkpoint.tensors:
        return (
            "holds no tensors. Other objects are never loaded, since that could run code: "
            "save `model.state_dict()`."
        )
    reason = (
        "holds no ResNet under the key names of torchvision, timm, transformers, mmpretrain or "
        f"resnetkit. It has {listing(checkpoint.tensors, 3)}."
    )
    if any(words(key) & DETECTOR_WORDS for key in checkpoint.tensors):
        return f"is a detector, and {reason}"
    return reason


def _read_backbone(stored: Mapping[str, Tensor], prefix: str, naming: Naming) -> StoredBackbone:
    keys = [
        key.removeprefix(prefix)
        for key in stored
        if key.startswith(prefix) and not key.endswith(PROFILER_BUFFERS)
    ]
    key_mapping = _key_mapping(keys, naming)
    tensors = {name: stored[prefix + key] for key, name in key_mapping.items()}
    if "layer1.0.downsample.2.weight" in tensors:
        rules = key_names.SKIP_FIRST_POOL
        tensors = {key_names.translate(name, rules): tensor for name, tensor in tensors.items()}
    _fold_convolution_biases(tensors)
    return StoredBackbone(prefix, naming, frozenset(prefix + key for key in key_mapping), tensors)


def _key_mapping(keys: list[str], naming: Naming) -> dict[str, str]:
    """Return torchvision's name for each of `keys` that belongs to a backbone."""
    if naming is Naming.OURS:
        backbone_keys = filter(_OUR_BACKBONE_KEY.match, keys)
        return {key: key_names.torchvision_name(key) for key in backbone_keys}
    is_clip = naming is Naming.CLIP
    rules = key_names.CLIP_TO_TORCHVISION if is_clip else key_names.OTHERS_TO_TORCHVISION
    child_names = _names_of_numbered_children(keys) if naming is Naming.NUMBERED else {}
    mapping = {}
    for key in keys:
        child, dot, rest = key.partition(".")
        name = key_names.translate(child_names.get(child, child) + dot + rest, rules)
        is_attention = is_clip and name.startswith(ATTENTION_PREFIX)
        if is_attention or _TORCHVISION_BACKBONE_KEY.fullmatch(name):
            mapping[key] = name
    return mapping


def _names_of_numbered_children(keys: list[str]) -> dict[str, str]:
    """Return the name that each numbered child of a Sequential had in the ResNet."""
    children, stages = set(), set()
    for key in keys:
        match = re.match(r"(\d{1,3})\.", key)
        if match:
            children.add(int(match[1]))
            if key == f"{match[1]}.0.conv1.weight":
                stages.add(int(match[1]))
    stem = [child for child in sorted(children) if child < min(stages)]
    stem_names = ("conv1", "bn1") if len(stem) > 1 else ("stem",)
    names = {str(child): name for child, name in zip(stem, stem_names, strict=False)}
    for number, child in enumerate(sorted(stages), 1):
        names[str(child)] = f"layer{number}"
    return names


def _fold_convolution_biases(tensors: dict[str, Tensor]) -> None:
    """Move each convolution's bias into the mean that the BatchNorm after it subtracts.

    Our convolutions have no bias, and this changes no output.
    """
    for key in list(tensors):
        mean_key = re.sub(r"conv(\d)\.bias$", r"bn\1.running_mean", key)
        mean_key = mean_key.replace("downsample.0.bias", "downsample.1.running_mean")
        is_bias_before_norm = mean_key != key and mean_key in tensors
        if is_bias_before_norm and tensors[mean_key].shape == tensors[key].shape:
            tensors[mean_key] = tensors[mean_key].float() - tensors.pop(key).float()


# Choosing


def select_backbone(
    checkpoint: Checkpoint,
    prefix: str | None,
    fits: Callable[[StoredBackbone], bool],
    reporter: Reporter,
) -> BackboneSelection:
    """Return the network to convert, with the other tensors that go with it.

    `prefix` is the user's choice, if any. `fits` says whether a network has the architecture that
    the user gave. Each preference below is passed over if it would leave no network.
    """
    backbones = find_backbones(checkpoint)
    chosen = backbones if prefix is None else _under_prefix(prefix, backbones, checkpoint.source)
    if len(chosen) > 1:
        chosen = [backbone for backbone in chosen if fits(backbone)] or chosen
    averaged = [backbone for backbone in chosen if _is_averaged(backbone, checkpoint)]
    chosen = averaged or chosen
    chosen = [backbone for backbone in chosen if not _is_training_copy(backbone)] or chosen
    if not _are_one_network(chosen):
        chosen = [backbone for backbone in chosen if _is_main_model(backbone)] or chosen
    if not _are_one_network(chosen):
        raise ResnetkitError(
            f"{checkpoint.source} holds several networks: {_list_names(chosen, 8)}. "
            "Choose one with `resnet convert --prefix`."
        )

    selected = chosen[0]
    rivals = [backbone for backbone in backbones if backbone not in chosen]
    if rivals and prefix is None:
        kind = "averaged (EMA) weights" if averaged else "network"
        reporter.note(
            f"Took the {kind} under '{selected.name}', not {_list_names(rivals, 5)}. "
            "`resnet convert --prefix` chooses another."
        )
    other_tensors = _tensors_beside(chosen, rivals, checkpoint)
    if averaged:
        return BackboneSelection(_with_statistics(selected, rivals), other_tensors)
    return BackboneSelection(selected, _without_averaged_tensors(other_tensors, selected, reporter))


def _list_names(backbones: list[StoredBackbone], limit: int) -> str:
    return listing([backbone.name for backbone in backbones], limit)


def _under_prefix(
    prefix: str, backbones: list[StoredBackbone], source: str
) -> list[StoredBackbone]:
    """Return the network with exactly this name, or else those that have it within their names."""
    name = prefix.strip(".")
    exact = [backbone for backbone in backbones if backbone.name == name]
    partial = [backbone for backbone in backbones if f".{name}." in f".{backbone.prefix}"]
    if not (exact or partial):
        raise ResnetkitError(
            f"{source} has no network under '{prefix}'. It has {_list_names(backbones, 8)}."
        )
    return exact or partial


def _is_averaged(backbone: StoredBackbone, checkpoint: Checkpoint) -> bool:
    """Return whether a network's weights are an average over training, such as an EMA."""

    def has_key_starting(*starts: str) -> bool:
        return any(key.startswith(starts) for key in checkpoint.tensors)

    # mmengine and Lightning put the average in `state_dict`, and the live weights under these keys.
    live_weights_are_apart = has_key_starting("ema_state_dict.steps", "current_model_state.")
    if live_weights_are_apart and has_key_starting("state_dict."):
        return backbone.prefix.startswith("state_dict.")
    prefix_words = words(backbone.prefix)
    if prefix_words & AVERAGED_WORDS and "online" not in prefix_words:
        return True
    # DINO's teacher is the average of its student. In distillation a teacher is another network.
    is_dino = any("dino" in key or ".last_layer." in key for key in checkpoint.tensors)
    return is_dino and "teacher" in prefix_words


def _is_training_copy(backbone: StoredBackbone) -> bool:
    return bool(words(backbone.prefix) & TRAINING_COPY_WORDS)


def _is_main_model(backbone: StoredBackbone) -> bool:
    return set(backbone.name.split(".")) <= MAIN_MODEL_NAMES


def _are_one_network(backbones: list[StoredBackbone]) -> bool:
    """Return whether all have the same weights, as when a module holds one under two names."""
    return all(backbones[0].has_same_weights(other) for other in backbones[1:])


def _with_statistics(averaged: StoredBackbone, rivals: list[StoredBackbone]) -> StoredBackbone:
    """Return averaged weights with BatchNorm statistics, which are the live network's if need be.

    Some libraries average only the parameters, and evaluate them with the live statistics.
    """
    live_networks = [rival for rival in rivals if rival.has_statistics]
    if averaged.has_statistics or not live_networks:
        return averaged
    return replace(averaged, tensors=live_networks[0].tensors | averaged.tensors)


def _without_averaged_tensors(
    tensors: dict[str, Tensor], live: StoredBackbone, reporter: Reporter
) -> dict[str, Tensor]:
    """Drop averaged weights that make no whole network, so that none is taken for a last layer."""
    averaged_words = AVERAGED_WORDS - words(live.prefix)
    averaged_keys = {key for key in tensors if words(key) & averaged_words}
    if averaged_keys:
        reporter.note(
            f"The averaged weights such as '{min(averaged_keys)}' are not a whole named network, "
            "so they are not used."
        )
    return {key: tensor for key, tensor in tensors.items() if key not in averaged_keys}


def _tensors_beside(
    chosen: list[StoredBackbone], rivals: list[StoredBackbone], checkpoint: Checkpoint
) -> dict[str, Tensor]:
    """Return the tensors outside every backbone, less those named more like a rival than `chosen`.

    `chosen` is one network, under each of its names.
    """
    backbones = [*chosen, *rivals]
    backbone_keys = frozenset().union(*(backbone.stored_keys for backbone in backbones))
    outside = {key: value for key, value in checkpoint.tensors.items() if key not in backbone_keys}
    if not rivals:
        return outside
    prefix_words = {backbone: words(backbone.prefix) for backbone in backbones}
    telling_words = set.union(*prefix_words.values()) - set.intersection(*prefix_words.values())

    def likeness(key: str, backbone: StoredBackbone) -> tuple[int, int]:
        """Rank by a common start, and then by the words that pair `head_ema` with `body_ema`."""
        differing_words = (words(key) ^ prefix_words[backbone]) & telling_words
        return _count_common_parts(key, backbone.prefix), -len(differing_words)

    beside = {}
    for key, tensor in outside.items():
        like_chosen = max(likeness(key, backbone) for backbone in chosen)
        like_rival = max(likeness(key, backbone) for backbone in rivals)
        if like_chosen >= like_rival:
            beside[key] = tensor
    return beside


def _count_common_parts(first: str, second: str) -> int:
    """Return how many parts two dotted names start with in common."""
    count = 0
    for first_part, second_part in zip(first.split("."), second.split("."), strict=False):
        if first_part != second_part:
            break
        count += 1
    return count
