"""The model file: safetensors, with the card in its header."""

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
from resnetkit.models.network import Network, shapes_only
from resnetkit.models.own_network import SAMPLE_IMAGES, OwnNetwork
from resnetkit.runtime import seeded
from resnetkit.weights.header import HEADER_KEY, damaged_card, read_card, write_header

# The file's tensors that are not the network's.
MEAN_IMAGE_KEY = "mean_image"
SUMMARY_PREFIX = "summary."
SAMPLE_LOGITS_KEY = "sample_logits"  # by which an own network's function is known again
SAMPLE_TOLERANCE = 1e-3  # as a fraction of the largest of them

T = TypeVar("T")
N = TypeVar("N", bound=nn.Module, default=Network)
# Builds the untrained network that a card describes, or refuses the card. The second argument names
# the card's file in messages. The caller supplies it, since only the tasks know their networks.
Builder = Callable[[Card, object], N]


@dataclass(frozen=True)
class Model(Generic[N]):
    """A network with its weights, and the card that says how to use it."""

    card: Card
    network: N
    mean_image: Tensor | None = None  # (size, size, 3), on the 0 to 1 scale
    summary: FeatureSummary | None = None  # goes with the card's `unfamiliar_above`
    # (embedding, features): takes CLIP's pooled features to its embeddings. It is never saved.
    projection: Tensor | None = None


def plain_network(card: Card, source: object) -> Network:
    """Build the classifier that `card` describes. This is the default `Builder`."""
    return Network(card.spec, len(card.classes), card.intermediate_head)


def save(model: Model[Any], path: Path) -> None:
    """Write a model file, atomically."""
    tensors = model.network.state_dict()
    if model.mean_image is not None:
        tensors[MEAN_IMAGE_KEY] = model.mean_image
    if isinstance(model.network, OwnNetwork):
        tensors[SAMPLE_LOGITS_KEY] = model.network.sample_logits(model.card.preprocessing.size)
    if model.summary:
        tensors |= model.summary.state_dict(prefix=SUMMARY_PREFIX)
    write_atomically(path, to_bytes(tensors, {HEADER_KEY: write_header(model.card)}))


def load(path: Path, build: Builder[Any] = plain_network) -> Model[Any]:
    """Read a model file of any format. Its network is on the CPU, in evaluation mode."""
    tensors, metadata = read_tensors(path)
    if HEADER_KEY not in metadata:
        raise ResnetkitError(
            f"{path} was not written by resnetkit. Pass it through `resnet convert` first."
        )
    card = read_card(metadata[HEADER_KEY], path)
    # The user's code may compute constants that are not in its `state_dict`.
    with seeded(0) if card.has_own_network else shapes_only():
        network = build(card, path)
    mean_image = None
    if card.preprocessing.per_pixel_mean:
        mean_image = _pop_mean_image(tensors, card.preprocessing.size, path)
    summary = None
    if card.unfamiliar_above is not None:
        summary = _pop_summary(tensors, network, path)
    if isinstance(network, OwnNetwork):
        _fill_own(network, tensors, card, path)
    else:
        fill(network, tensors, card.architecture, str(path))
    return Model(card, network, mean_image, summary)


def _fill_own(network: OwnNetwork, tensors: dict[str, Tensor], card: Card, path: Path) -> None:
    """Give `network` its weights, and refuse it unless it then answers as the saved one did."""
    expected = tensors.pop(SAMPLE_LOGITS_KEY, torch.empty(0))
    if expected.shape != (SAMPLE_IMAGES, len(card.classes)):
        raise damaged_card(path, "it has no sample of its network's logits")
    fill(network, tensors, "the network that your function builds", str(path))
    gap = (network.sample_logits(card.preprocessing.size) - expected).abs().max()
    if not gap <= SAMPLE_TOLERANCE * expected.abs().max():
        raise ResnetkitError(
            f"With the weights of {path}, your function's network answers otherwise than "
            f"{card.architecture} did. Give the function as it was in training, with all of the "
            "network's random values in its state_dict."
        )


def _pop_mean_image(tensors: dict[str, Tensor], size: int, path: Path) -> Tensor:
    mean_image = tensors.pop(MEAN_IMAGE_KEY, torch.empty(0)).float()
    if mean_image.shape != (size, size, 3):
        raise damaged_card(path, "it has no mean image of that size")
    return mean_image


def _pop_summary(tensors: dict[str, Tensor], network: nn.Module, path: Path) -> FeatureSummary:
    mean = tensors.pop(f"{SUMMARY_PREFIX}mean", torch.empty(0)).float()
    components = tensors.pop(f"{SUMMARY_PREFIX}components", torch.empty(0)).float()
    if isinstance(network, Network):
        feature_shape = (network.head.fc.in_features,)
        shapes_fit = mean.shape == components.shape[1:] == feature_shape
        if shapes_fit and mean.isfinite().all() and components.isfinite().all():
            return FeatureSummary(mean, components)
    raise damaged_card(path, "it has no summary of features that fits its network")


def fill(
    network: nn.Module,
    tensors: Mapping[str, Tensor],
    architecture: str,
    source: str,
    rename: Callable[[str], str] = str,
) -> None:
    """Give `network` copies of exactly these `tensors`, or say how they do not fit it.

    The network may have been built with shapes only, and is left in evaluation mode. `rename` takes
    one of its keys to the name that `tensors` use. `architecture` and `source` are for messages.
    """
    placeholders = network.state_dict()
    key_of = {rename(key): key for key in placeholders}
    # Files from before PyTorch 0.4.1 lack these counters, which nothing reads.
    counters = {name: torch.tensor(0) for name in key_of if name.endswith("num_batches_tracked")}
    tensors = counters | dict(tensors)

    faults = _faults(tensors, {name: placeholders[key].shape for name, key in key_of.items()})
    if faults:
        raise ResnetkitError(f"{source} does not fit {architecture}: {'; '.join(faults)}.")
    state = {
        key: tensors[name].to(placeholders[key].dtype, copy=True) for name, key in key_of.items()
    }
    network.load_state_dict(state, assign=not isinstance(network, OwnNetwork))  # it may tie weights
    network.eval()


def _faults(tensors: Mapping[str, Tensor], shapes: Mapping[str, torch.Size]) -> list[str]:
    """Return a phrase for each way in which `tensors` are not finite ones of these `shapes`."""
    names_by_fault = {
        "it lacks": [name for name in shapes if name not in tensors],
        "it has no place for": [name for name in tensors if name not in shapes],
        "the shape differs for": [
            name for name in tensors if name in shapes and tensors[name].shape != shapes[name]
        ],
        "there are infinite or NaN values in": [
            name for name in tensors if not _is_finite(tensors[name])
        ],
    }
    return [f"{fault} {listing(names, 3)}" for fault, names in names_by_fault.items() if names]


def _is_finite(tensor: Tensor) -> bool:
    # The sum is several times as quick as `isfinite`, but finite values can overflow it.
    return bool(tensor.sum().isfinite() or tensor.isfinite().all())


def is_model_file(path: Path) -> bool:
    """Return whether resnetkit wrote this file, going by its header alone."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            return HEADER_KEY in (file.metadata() or {})
    except (OSError, safetensors.SafetensorError):
        return False


def digest(model: Model[Any]) -> str:
    """Return a hash of all that decides a model's features.

    Indexes and runs store it, so it must never change.
    """
    tensors = list(model.network.state_dict().values())
    if model.mean_image is not None:
        tensors.append(model.mean_image)
    unused = None if model.card.windowing.window else {"windowing"}
    hasher = hashlib.sha256(model.card.preprocessing.model_dump_json(exclude=unused).encode())
    for tensor in tensors:
        hasher.update(tensor.contiguous().numpy().tobytes())
    return hasher.hexdigest()


# Plain safetensors files, which checkpoints, caches and indexes use too.


def to_bytes(tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> bytes:
    """Return the content of a safetensors file. The tensors may be on any device."""
    on_cpu, storages = {}, set()
    for key, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        on_cpu[key] = tensor.clone() if storage in storages else tensor  # the format shares none
        storages.add(storage)
    return safetensors.torch.save(on_cpu, metadata)


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return the tensors and the metadata of a safetensors file."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            tensors = {key: file.get_tensor(key) for key in file.offset_keys()}
            return tensors, file.metadata() or {}
    except (OSError, safetensors.SafetensorError) as error:
        raise ResnetkitError(
            f"{path} is not a whole safetensors file ({error}). If it was cut short, copy it "
            "again; if it is a PyTorch state dict, pass it through `resnet convert`."
        ) from error


def pack_json(value: object) -> Tensor:
    """Return `value` as JSON in a tensor of bytes, so that it can be stored beside tensors."""
    return torch.frombuffer(bytearray(to_json(value).encode()), dtype=torch.uint8)


def unpack_json(tensor: Tensor, kind: type[T]) -> T:
    """Return the value that `pack_json` stored, validated as `kind`."""
    return from_json(tensor.numpy().tobytes(), kind)
