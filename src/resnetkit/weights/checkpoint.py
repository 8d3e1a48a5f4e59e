"""Any file of weights as one flat table, in which each value has a dotted name such as `state_dict.fc.weight`."""

from collections import deque
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from resnetkit.core.errors import ResnetkitError
from resnetkit.weights import file, pickles, torch_files
from resnetkit.weights.header import HEADER_KEY

MAX_NESTING = 64
MAX_NAME_LENGTH = 1000
MAX_TENSORS = 200_000
# Parts of a name that say how an object was stored or wrapped, and nothing about which layer it is.
STORAGE_PARTS = {
    "__dict__",
    "_modules",
    "_parameters",
    "_buffers",
    "_orig_mod",
    "_checkpoint_wrapped_module",
}
CLASS_LISTS = (
    "classes",
    "class_names",
    "classnames",
    "label_names",
    "class_to_idx",
    "idx_to_class",
)
# Keys under which scripts record how they prepared the inputs, and the option of `convert` that says the same.
SETTING_OPTIONS = {
    "mean": "mean",
    "std": "std",
    **dict.fromkeys(("img_size", "image_size", "input_size", "crop_size", "val_crop_size"), "size"),
    **dict.fromkeys(("crop_pct", "val_resize_size"), "scale_to"),
    "interpolation": "interpolation",
}
Setting = str | tuple[float, ...]  # a name, or one to three numbers


@dataclass(frozen=True)
class Checkpoint:
    source: str  # for messages
    tensors: dict[str, Tensor] = field(default_factory=dict)
    texts: dict[str, str] = field(
        default_factory=dict
    )  # settings that it records, such as `args.arch`
    class_lists: dict[str, tuple[str, ...]] = field(default_factory=dict)
    settings: dict[str, Setting] = field(
        default_factory=dict
    )  # those whose names end in a key of `SETTING_OPTIONS`
    unread_class_lists: set[str] = field(
        default_factory=set
    )  # keys whose values are not plain lists of names


def is_safetensors(path: Path) -> bool:
    """By its content: eight bytes of length, and then a JSON header."""
    try:
        with path.open("rb") as stream:
            return stream.read(9)[7:] == b"\0{"
    except OSError as error:
        raise ResnetkitError(f"Cannot read {path}: {error.strerror}.") from error


def read(path: Path, source: str | None = None) -> Checkpoint:
    if not path.is_file():
        raise ResnetkitError(f"There is no file named '{path}'.")
    if path.stat().st_size > torch_files.MAX_BYTES:
        raise ResnetkitError(
            f"{path} is over the limit of {torch_files.MAX_BYTES // 10**9} GB for a checkpoint."
        )
    checkpoint = Checkpoint(source or str(path))
    if is_safetensors(path):
        tensors, metadata = file.read_tensors(path)
        if HEADER_KEY in metadata:
            raise ResnetkitError(
                f"{path} is a resnetkit model already. To convert it back, give --to timm."
            )
        _flatten(tensors | metadata, lambda stored: None, checkpoint)
        _apply_pruning(checkpoint.tensors)
        return checkpoint
    try:
        with torch_files.opened(path) as (content, read_tensor):
            _flatten(content, read_tensor, checkpoint)
    except ResnetkitError:
        raise
    except pickles.TooManyInstructions:
        raise ResnetkitError(
            f"{path} holds too many Python objects. Save `model.state_dict()` alone."
        ) from None
    except Exception as error:  # a damaged archive or pickle raises nearly any type
        raise ResnetkitError(f"{path} {_why_unreadable(path)}") from error
    _apply_pruning(checkpoint.tensors)
    return checkpoint


def _apply_pruning(tensors: dict[str, Tensor]) -> None:
    """torch.nn.utils.prune stores a pruned tensor as its original values and a mask."""
    for name in [key.removesuffix("_orig") for key in tensors if key.endswith("_orig")]:
        if (
            f"{name}_mask" in tensors
            and tensors[f"{name}_mask"].shape == tensors[f"{name}_orig"].shape
        ):
            tensors[name] = tensors.pop(f"{name}_orig") * tensors.pop(f"{name}_mask")


def _why_unreadable(path: Path) -> str:
    with path.open("rb") as stream:
        start = stream.read(32)
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, without the weights. Fetch them with `git lfs pull`."
    if start.startswith((b"PK", b"\x80")) or not start:
        return "is cut short or damaged. Copy it again."
    return "is neither a PyTorch checkpoint nor a safetensors file. If it was downloaded, download it again."


def _flatten(content: Any, read_tensor: torch_files.ReadTensor, checkpoint: Checkpoint) -> None:
    """Visits each container once, by its shortest name, so that cycles and shared objects cost nothing."""
    queue: deque[tuple[str, Any, int]] = deque([("", {"__dict__": content}, 0)])
    visited: set[int] = set()
    while queue:
        parent, container, depth = queue.popleft()
        for key, value in (
            container.items() if isinstance(container, dict) else enumerate(container)
        ):
            key = str(key)
            is_setting = key.rpartition(".")[2].lower() in SETTING_OPTIONS
            if not (
                is_setting
                or isinstance(value, str | dict | list | tuple | Tensor | pickles.StoredTensor)
            ):
                continue
            if len(parent) + len(key) > MAX_NAME_LENGTH:
                continue
            name = ".".join(
                part for part in (parent, *key.split(".")) if part and part not in STORAGE_PARTS
            )
            if is_setting:
                setting = _setting(
                    read_tensor(value) if isinstance(value, pickles.StoredTensor) else value
                )
                if setting:
                    checkpoint.settings[name] = setting
            if isinstance(value, str):
                checkpoint.texts[name] = value
            elif isinstance(value, Tensor | pickles.StoredTensor):
                tensor = value if isinstance(value, Tensor) else read_tensor(value)
                if tensor is not None and tensor.dtype in torch_files.DTYPES.values():
                    checkpoint.tensors[name] = tensor
                if len(checkpoint.tensors) > MAX_TENSORS:
                    raise ResnetkitError(
                        f"{checkpoint.source} is over the limit of {MAX_TENSORS:,} tensors."
                    )
            elif _is_worth_entering(value) and id(value) not in visited and depth < MAX_NESTING:
                visited.add(id(value))
                if key.lower() in CLASS_LISTS and (names := _class_list(value)):
                    checkpoint.class_lists[name] = names
                else:
                    if key.lower() in CLASS_LISTS:
                        checkpoint.unread_class_lists.add(key)
                    queue.append((name, value, depth + 1))


def _setting(value: Any) -> Setting | None:
    """A recorded value as a name or as numbers. Returns None if it is neither."""
    if isinstance(value, str):
        try:
            value = [float(part) for part in value[:100].strip("[]()").split(",")]
        except ValueError:
            return value[:100]
    if isinstance(value, Tensor) and value.numel() <= 3:
        value = value.flatten().tolist()
    numbers = value if isinstance(value, list | tuple) else [value]
    if len(numbers) <= 3 and all(
        isinstance(number, int | float) and abs(number) < 1e6 for number in numbers
    ):
        return tuple(map(float, numbers))
    return None


def _is_worth_entering(value: Any) -> bool:
    """Whether it is a container, and not an optimizer's state."""
    return isinstance(value, list | tuple) or (
        isinstance(value, dict) and "param_groups" not in value
    )


def _class_list(value: Any) -> tuple[str, ...]:
    """Names in the order of their indices, from a list of them or from a mapping in either direction."""
    if isinstance(value, dict):
        if all(isinstance(index, int) for index in value.values()):
            value = {index: name for name, index in value.items()}
        value = [value.get(index) for index in range(len(value))]
    return tuple(value) if all(isinstance(name, str) for name in value) else ()
