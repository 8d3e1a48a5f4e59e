"""Chooses among the networks of one checkpoint, such as live and averaged weights, or MoCo's two encoders."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from resnetkit.core.errors import ResnetkitError, listing
from resnetkit.core.progress import Reporter
from resnetkit.weights import backbones
from resnetkit.weights.backbones import Backbone
from resnetkit.weights.checkpoint import Checkpoint
from resnetkit.weights.key_names import words

AVERAGED_WORDS = {"ema", "swa", "averaged", "shadow"}
# Copies that only serve training: MoCo's and BYOL's second encoder, and what Lightning's callbacks keep. Its unfinished
# SWA average has no BatchNorm statistics of its own yet.
TRAINING_COPY_WORDS = {"k", "key", "momentum", "target", "callbacks"}
MAIN_NAMES = {
    "state_dict",
    "model_state_dict",
    "model",
    "net",
    "module",
}  # where scripts keep the model in training


@dataclass(frozen=True)
class Selected:
    backbone: Backbone
    others: dict[
        str, Tensor
    ]  # the tensors beside it that are not another network's, among them any last layer


def select(
    checkpoint: Checkpoint, prefix: str | None, fits: Callable[[Backbone], bool], reporter: Reporter
) -> Selected:
    """`prefix` is the user's choice. `fits` says whether a network has the architecture that the user gave."""
    found = backbones.find(checkpoint)
    chosen = found if prefix is None else _under(prefix, found, checkpoint.source)
    if len(chosen) > 1:
        chosen = [backbone for backbone in chosen if fits(backbone)] or chosen
    averaged = [backbone for backbone in chosen if _is_averaged(backbone, checkpoint)]
    chosen = averaged or chosen
    chosen = [
        backbone for backbone in chosen if not words(backbone.prefix) & TRAINING_COPY_WORDS
    ] or chosen
    if not all(chosen[0].equals(other) for other in chosen[1:]):
        chosen = [
            backbone for backbone in chosen if set(backbone.name.split(".")) <= MAIN_NAMES
        ] or chosen
    backbone = chosen[0]
    if not all(
        backbone.equals(other) for other in chosen[1:]
    ):  # a module may hold one network under two names
        raise ResnetkitError(
            f"{checkpoint.source} holds several networks: {listing((one.name for one in chosen), 8)}. "
            "Choose one with `resnet convert --prefix`."
        )
    rivals = [other for other in found if all(other is not one for one in chosen)]
    if rivals and prefix is None:
        which = "averaged (EMA) weights" if averaged else "network"
        reporter.note(
            f"Took the {which} under '{backbone.name}', not {listing(rival.name for rival in rivals)}. "
            "`resnet convert --prefix` chooses another."
        )
    if averaged and "bn1.running_mean" not in backbone.tensors:
        # Some libraries average only the parameters, and evaluate those with the live BatchNorm statistics.
        live = next((rival.tensors for rival in rivals if "bn1.running_mean" in rival.tensors), {})
        backbone = backbone.with_tensors(live | backbone.tensors)
    in_backbones = frozenset().union(*(one.keys for one in found))
    others = {key: tensor for key, tensor in checkpoint.tensors.items() if key not in in_backbones}
    others = _nearest_to(chosen, rivals, others)
    if not averaged and (
        unused := {key for key in others if words(key) & AVERAGED_WORDS - words(backbone.prefix)}
    ):
        reporter.note(
            f"The averaged weights such as '{min(unused)}' are not a whole named network, so they are not used."
        )
        others = {key: tensor for key, tensor in others.items() if key not in unused}
    return Selected(backbone, others)


def _under(prefix: str, found: list[Backbone], source: str) -> list[Backbone]:
    name = prefix.strip(".")
    exact = [backbone for backbone in found if backbone.name == name]
    if chosen := exact or [backbone for backbone in found if f".{name}." in f".{backbone.prefix}"]:
        return chosen
    raise ResnetkitError(
        f"{source} has no network under '{prefix}'. It has {listing((one.name for one in found), 8)}."
    )


def _is_averaged(backbone: Backbone, checkpoint: Checkpoint) -> bool:
    def has(start: str) -> bool:
        return any(key.startswith(start) for key in checkpoint.tensors)

    # mmengine and Lightning put the averaged weights in `state_dict`. mmengine's `ema_state_dict` has the live ones.
    if has("state_dict.") and (has("ema_state_dict.steps") or has("current_model_state.")):
        return backbone.prefix.startswith("state_dict.")
    # DINO's teacher is the average of its student. In distillation a teacher is another network.
    dino = any("dino" in key or ".last_layer." in key for key in checkpoint.tensors)
    own = words(backbone.prefix)
    return bool(own & AVERAGED_WORDS and "online" not in own) or (dino and "teacher" in own)


def _nearest_to(
    chosen: list[Backbone], rivals: list[Backbone], tensors: dict[str, Tensor]
) -> dict[str, Tensor]:
    """Those whose names are at least as near to the chosen network's as to any rival's."""
    if not rivals:
        return tensors
    prefix_words = {backbone.prefix: words(backbone.prefix) for backbone in (*chosen, *rivals)}
    telling = set.union(*prefix_words.values()) - set.intersection(*prefix_words.values())

    def nearness(key: str, among: list[Backbone]) -> tuple[int, int]:
        """First the parts that two names start with, then the words that pair `head_ema` with `backbone_ema`."""
        own = words(key)
        return max(
            (_shared_parts(key, one.prefix), -len((own ^ prefix_words[one.prefix]) & telling))
            for one in among
        )

    return {
        key: tensor
        for key, tensor in tensors.items()
        if nearness(key, chosen) >= nearness(key, rivals)
    }


def _shared_parts(first: str, second: str) -> int:
    pairs = zip(first.split("."), second.split("."), strict=False)
    return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
