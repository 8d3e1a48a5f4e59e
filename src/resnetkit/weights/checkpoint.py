"""Another library's file of weights, read into flat tables.

Every value in the file gets a dotted name that says where it was, such as `state_dict.fc.weight`.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from resnetkit.core import pickles
from resnetkit.core.errors import ResnetkitError
from resnetkit.weights import file, torch_files
from resnetkit.weights.header import HEADER_KEY
from resnetkit.weights.torch_files import StoredTensor

MAX_NESTING = 64
MAX_NAME_LENGTH = 1000
MAX_TENSORS = 200_000
MAX_SETTING_LENGTH = 100
MAX_SETTING_VALUE = 1e6
# Parts of a name that say how an object was stored or wrapped, and not which layer it is.
WRAPPER_PARTS = {
    pickles.ATTRIBUTES,
    "_modules",
    "_parameters",
    "_buffers",
    "_orig_mod",
    "_checkpoint_wrapped_module",
}
CLASS_LIST_KEYS = {
    "classes",
    "class_names",
    "classnames",
    "label_names",
    "class_to_idx",
    "idx_to_class",
}
# The keys under which scripts record how they prepared the inputs, each with the option of
# `convert` that says the same.
SETTING_OPTIONS = {
    "mean": "mean",
    "std": "std",
    "img_size": "size",
    "image_size": "size",
    "input_size": "size",
    "crop_size": "size",
    "val_crop_size": "size",
    "crop_pct": "scale_to",
    "val_resize_size": "scale_to",
    "interpolation": "interpolation",
}
Setting = str | tuple[float, ...]  # a word, or one to three numbers


@dataclass(frozen=True)
class Checkpoint:
    """What a file holds, by dotted names."""

    source: str  # names the file in messages
    tensors: dict[str, Tensor] = field(default_factory=dict)
    texts: dict[str, str] = field(default_factory=dict)  # every string, such as `args.arch`
    settings: dict[str, Setting] = field(default_factory=dict)  # see SETTING_OPTIONS
    class_lists: dict[str, tuple[str, ...]] = field(default_factory=dict)
    # Those of CLASS_LIST_KEYS that hold something other than plain names, such as a NumPy array.
    unread_class_lists: set[str] = field(default_factory=set)


def read_checkpoint(path: Path, source: str | None = None) -> Checkpoint:
    """Read a safetensors file or a file from `torch.save`, whatever its suffix.

    `source` names it in messages, in place of its path.
    """
    if not path.is_file():
        raise ResnetkitError(f"There is no file named '{path}'.")
    if path.stat().st_size > torch_files.MAX_BYTES:
        raise ResnetkitError(
            f"{path} is over the limit of {torch_files.MAX_BYTES // 10**9} GB for a checkpoint."
        )
    checkpoint = Checkpoint(source or str(path))
    if _is_safetensors(path):
        _read_safetensors(path, checkpoint)
    else:
        _read_torch_file(path, checkpoint)
    _apply_pruning(checkpoint.tensors)
    return checkpoint


def origin_of(path: Path) -> str:
    """Return the `origin` in the card of a converted checkpoint. It gives away no folder."""
    return f"converted from {path.name}"


def last_part(name: str) -> str:
    """Return what follows the last dot of a name."""
    return name.rpartition(".")[2]


def _first_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as stream:
            return stream.read(32)
    except OSError as error:
        raise ResnetkitError(f"Cannot read {path}: {error.strerror}.") from error


def _is_safetensors(path: Path) -> bool:
    # It starts with the header's length in eight bytes, of which the last is zero, and then JSON.
    return _first_bytes(path)[7:9] == b"\0{"


def _read_safetensors(path: Path, checkpoint: Checkpoint) -> None:
    tensors, metadata = file.read_tensors(path)
    if HEADER_KEY in metadata:
        raise ResnetkitError(
            f"{path} is a resnetkit model already. To convert it back, give --to timm."
        )
    _flatten(tensors | metadata, checkpoint)


def _read_torch_file(path: Path, checkpoint: Checkpoint) -> None:
    try:
        with torch_files.open_file(path) as torch_file:
            _flatten(torch_file.content, checkpoint, torch_file.read_tensor)
    except ResnetkitError:
        raise
    except pickles.TooManyInstructions:
        raise ResnetkitError(
            f"{path} holds too many Python objects. Save `model.state_dict()` alone."
        ) from None
    except Exception as error:  # a damaged archive or pickle raises nearly any type
        raise ResnetkitError(f"{path} {_why_unreadable(path)}") from error


def _why_unreadable(path: Path) -> str:
    start = _first_bytes(path)
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, without the weights. Fetch them with `git lfs pull`."
    starts_as_zip_or_pickle = start.startswith((b"PK", b"\x80"))
    if starts_as_zip_or_pickle or not start:
        return "is cut short or damaged. Copy it again."
    return (
        "is neither a PyTorch checkpoint nor a safetensors file. "
        "If it was downloaded, download it again."
    )


def _flatten(
    content: Any,
    checkpoint: Checkpoint,
    read_tensor: Callable[[StoredTensor], Tensor | None] | None = None,
) -> None:
    """Enter every value of the nested `content` in the checkpoint's tables.

    The search is breadth first and visits each container once. So a container gets its shortest
    name, and cycles and shared objects cost nothing.
    """
    queue: deque[tuple[str, Any, int]] = deque([("", {pickles.ATTRIBUTES: content}, 0)])
    visited: set[int] = set()
    while queue:
        parent_name, container, depth = queue.popleft()
        entries = container.items() if isinstance(container, dict) else enumerate(container)
        for key_or_index, value in entries:
            key = str(key_or_index)
            if not _can_matter(key, value) or len(parent_name) + len(key) > MAX_NAME_LENGTH:
                continue
            name = _dotted_name(parent_name, key)
            if read_tensor and isinstance(value, StoredTensor):
                value = read_tensor(value)
            _enter_value(checkpoint, name, key, value)

            if not _is_container(value) or id(value) in visited or depth >= MAX_NESTING:
                continue
            visited.add(id(value))
            if key.lower() in CLASS_LIST_KEYS:
                class_names = _as_class_names(value)
                if class_names:
                    checkpoint.class_lists[name] = class_names
                    continue
                checkpoint.unread_class_lists.add(key)
            queue.append((name, value, depth + 1))


def _is_setting(key: str) -> bool:
    return last_part(key).lower() in SETTING_OPTIONS


def _can_matter(key: str, value: Any) -> bool:
    """Return whether a value is worth naming. Most bare numbers are not, and there can be many."""
    return isinstance(value, str | dict | list | tuple | Tensor | StoredTensor) or _is_setting(key)


def _is_container(value: Any) -> bool:
    """Return whether a value may hold weights. An optimizer's state does not count."""
    if isinstance(value, dict):
        return "param_groups" not in value
    return isinstance(value, list | tuple)


def _dotted_name(parent_name: str, key: str) -> str:
    parts = (parent_name, *key.split("."))
    return ".".join(part for part in parts if part and part not in WRAPPER_PARTS)


def _enter_value(checkpoint: Checkpoint, name: str, key: str, value: Any) -> None:
    """Enter a setting, a text or a tensor in its table. One value may belong in two of them."""
    if _is_setting(key):
        setting = _as_setting(value)
        if setting:
            checkpoint.settings[name] = setting
    if isinstance(value, str):
        checkpoint.texts[name] = value
    elif isinstance(value, Tensor) and value.dtype in torch_files.DTYPES.values():
        checkpoint.tensors[name] = value
        if len(checkpoint.tensors) > MAX_TENSORS:
            raise ResnetkitError(
                f"{checkpoint.source} is over the limit of {MAX_TENSORS:,} tensors."
            )


def _as_setting(value: Any) -> Setting | None:
    """Return a recorded value as a word or as numbers, or None if it is neither."""
    if isinstance(value, str):
        text = value[:MAX_SETTING_LENGTH]
        try:
            value = [float(part) for part in text.strip("[]()").split(",")]
        except ValueError:
            return text
    if isinstance(value, Tensor) and value.numel() <= 3:
        value = value.flatten().tolist()
    numbers = value if isinstance(value, list | tuple) else [value]
    if len(numbers) > 3:
        return None
    if all(isinstance(n, int | float) and abs(n) < MAX_SETTING_VALUE for n in numbers):
        return tuple(map(float, numbers))
    return None


def _as_class_names(value: Any) -> tuple[str, ...]:
    """Return the names in a list, or in a mapping to or from indices. Anything else gives none."""
    if isinstance(value, dict):
        name_at = value
        if all(isinstance(index, int) for index in value.values()):
            name_at = {index: name for name, index in value.items()}
        value = [name_at.get(index) for index in range(len(name_at))]
    return tuple(value) if all(isinstance(name, str) for name in value) else ()


def _apply_pruning(tensors: dict[str, Tensor]) -> None:
    """Multiply out each tensor that torch.nn.utils.prune stored as its values and a mask."""
    for key in [key for key in tensors if key.endswith("_orig")]:
        name = key.removesuffix("_orig")
        mask_key = f"{name}_mask"
        if mask_key in tensors and tensors[mask_key].shape == tensors[key].shape:
            tensors[name] = tensors.pop(key) * tensors.pop(mask_key)
