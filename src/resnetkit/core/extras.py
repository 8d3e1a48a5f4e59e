"""Checks for optional dependencies, whose refusals say what to install."""

import importlib.util
from collections.abc import Sequence

from resnetkit.core.errors import ResnetkitError

# The modules that each extra in pyproject.toml installs.
MODULES = {
    "heic": ("pillow_heif",),
    "ilsvrc": ("scipy",),
    "parquet": ("pyarrow",),
    "video": ("av",),
    "export": ("onnx", "onnxscript", "onnxruntime"),
    "serve": ("fastapi", "uvicorn", "python_multipart", "prometheus_client"),
    "search": ("sklearn",),
    "tensorboard": ("tensorboard",),
}
SMALL_INSTALL_EXTRAS = ("heic", "video")  # those that deploy/pyproject.toml has too
# What every install has but the small one, which is built from deploy/pyproject.toml.
FULL_INSTALL = (
    "torch",
    "torchvision",
    "safetensors",
    "huggingface_hub",
    "jinja2",
    "matplotlib",
    "openpyxl",
)


def installed(extra: str) -> bool:
    """Return whether every module of the extra is installed."""
    return _importable(MODULES[extra])


def is_full_install() -> bool:
    """Return whether this install has PyTorch and the other packages that training needs."""
    return _importable(FULL_INSTALL)


def require(extra: str, what: object, modules: Sequence[str] | None = None) -> None:
    """Refuse `what` unless the extra is installed, or at least the given `modules` of it."""
    if _importable(modules or MODULES[extra]):
        return
    project = "./deploy" if extra in SMALL_INSTALL_EXTRAS and not is_full_install() else "."
    raise ResnetkitError(
        f"{what} needs the {extra} extra. In the resnetkit checkout, run "
        f'pip install "{project}[{extra}]"; or with the wheel, pip install "WHEEL[{extra}]".'
    )


def require_full_install(what: object) -> None:
    """Refuse `what` in the small install, which has no PyTorch."""
    if not is_full_install():
        raise ResnetkitError(
            f"{what} needs the full install, with PyTorch. This one only runs predict, serve and "
            'info on .onnx exports. In the resnetkit checkout, run pip install ".[all]".'
        )


def _importable(modules: Sequence[str]) -> bool:
    return all(map(importlib.util.find_spec, modules))
