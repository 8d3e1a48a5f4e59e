"""The model file: safetensors, with a format version and the card in its header."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn
from typing_extensions import TypeVar

from resnetkit.config.card import Card
from resnetkit.core.errors import ResnetkitError, listing
from resnetkit.core.files import from_json, to_json, write_atomically
from resnetkit.models.feature_summary import FeatureSummary
from resnetkit.models.network import Network, meta_network, shapes_only
from resnetkit.weights.header import HEADER_KEY, damaged_card, read_card, write_header

MEAN_IMAGE, SUMMARY = "mean_image", "summary."
T = TypeVar("T")
N = TypeVar("N", bound=nn.Module, default=Network)
# Makes the untrained network that a card describes. Given where the card is from, it may refuse it.
Builder = Callable[[Card, object], N]


@dataclass(frozen=True)
class Model(Generic[N]):
    card: Card
    network: N
    mean_image: Tensor | None = None  # (size, size, 3), on the 0 to 1 scale
    summary: FeatureSummary | None = None  # goes with the card's `unfamiliar_above`
    # From the pooled features to the embeddings that CLIP was trained by, (embedding, features). It is never saved.
    projection: Tensor | None = None


def to_bytes(tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> bytes:
    return safetensors.torch.save(
        {key: value.detach().cpu().contiguous() for key, value in tensors.items()}, metadata
    )


def pack_json(value: object) -> Tensor:
    return torch.frombuffer(bytearray(to_json(value).encode()), dtype=torch.uint8)


def unpack_json(tensor: Tensor, kind: type[T]) -> T:
    return from_json(tensor.numpy().tobytes(), kind)


def serialise(model: Model[Any]) -> bytes:
    tensors = model.network.state_dict()
    if model.mean_image is not None:
        tensors[MEAN_IMAGE] = model.mean_image
    if model.summary:
        tensors |= model.summary.state_dict(prefix=SUMMARY)
    return to_bytes(tensors, {HEADER_KEY: write_header(model.card)})


def save(model: Model[Any], path: Path) -> None:
    write_atomically(path, serialise(model))


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            return {key: file.get_tensor(key) for key in file.offset_keys()}, file.metadata() or {}
    except (OSError, safetensors.SafetensorError) as error:
        raise ResnetkitError(
            f"{path} is not a whole safetensors file ({error}). If it was cut short, copy it again; "
            "if it is a PyTorch state dict, pass it through `resnet convert`."
        ) from error


def is_model_file(path: Path) -> bool:
    """Whether resnetkit wrote it, by its header alone."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            return HEADER_KEY in (file.metadata() or {})
    except (OSError, safetensors.SafetensorError):
        return False


def digest(model: Model[Any]) -> str:
    """A hash of all that decides a model's features. Indexes and runs store it, so it must never change."""
    found = hashlib.sha256(model.card.preprocessing.model_dump_json().encode())
    for tensor in (
        *model.network.state_dict().values(),
        *([] if model.mean_image is None else [model.mean_image]),
    ):
        found.update(tensor.contiguous().numpy().tobytes())
    return found.hexdigest()


def plain_network(card: Card, source: object) -> Network:
    return Network(card.spec, len(card.classes), card.intermediate_head)


def load(path: Path, build: Builder[Any] = plain_network) -> Model[Any]:
    tensors, metadata = read_tensors(path)
    if HEADER_KEY not in metadata:
        raise ResnetkitError(
            f"{path} was not written by resnetkit. Pass it through `resnet convert` first."
        )
    card = read_card(metadata[HEADER_KEY], path)
    with shapes_only():
        empty = build(card, path)
    mean_image, size = None, card.preprocessing.size
    if card.preprocessing.per_pixel_mean:
        mean_image = tensors.pop(MEAN_IMAGE, torch.empty(0)).float()
        if mean_image.shape != (size, size, 3):
            raise damaged_card(path, "it has no mean image of that size")
    summary = None if card.unfamiliar_above is None else _summary(tensors, empty, path)
    return Model(card, filled(empty, card, tensors, str(path), None), mean_image, summary)


def _summary(tensors: dict[str, Tensor], network: nn.Module, path: Path) -> FeatureSummary:
    """Takes its tensors out of `tensors`."""
    mean, components = (
        tensors.pop(SUMMARY + key, torch.empty(0)).float() for key in ("mean", "components")
    )
    fits = isinstance(network, Network) and mean.shape == components.shape[1:] == (
        network.head.fc.in_features,
    )
    if not (fits and mean.isfinite().all() and components.isfinite().all()):
        raise damaged_card(path, "it has no summary of features that fits its network")
    return FeatureSummary(mean, components)


def assemble(
    card: Card, tensors: Mapping[str, Tensor], source: str, names: Mapping[str, str] | None = None
) -> Network:
    """The card's network holding exactly `tensors`. `names` maps each of our keys to the key that `tensors` use."""
    return filled(meta_network(card.spec, len(card.classes)), card, tensors, source, names)


def filled(
    network: N,
    card: Card,
    tensors: Mapping[str, Tensor],
    source: str,
    names: Mapping[str, str] | None,
) -> N:
    expected = {
        (names[key] if names else key): (key, like) for key, like in network.state_dict().items()
    }
    # Files from before PyTorch 0.4.1 lack these counters, which nothing reads.
    tensors = {
        **{name: torch.tensor(0) for name in expected if name.endswith("num_batches_tracked")},
        **tensors,
    }
    faults = {
        "it lacks": [name for name in expected if name not in tensors],
        "it has no place for": [name for name in tensors if name not in expected],
        "the shape differs for": [
            n for n in tensors if n in expected and tensors[n].shape != expected[n][1].shape
        ],
        "there are infinite or NaN values in": [
            name for name in tensors if not tensors[name].isfinite().all()
        ],
    }
    if found := [f"{fault} {listing(keys, 3)}" for fault, keys in faults.items() if keys]:
        raise ResnetkitError(f"{source} does not fit {card.architecture}: {'; '.join(found)}.")
    state = {key: tensors[name].to(like.dtype, copy=True) for name, (key, like) in expected.items()}
    network.load_state_dict(state, assign=True)
    return network.eval()
