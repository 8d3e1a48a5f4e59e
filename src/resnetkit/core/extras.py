"""Optional dependencies."""

import importlib.util
from collections.abc import Sequence

from resnetkit.core.errors import ResnetkitError

MODULES = {
    "heic": ("pi_heif",),
    "ilsvrc": ("scipy",),
    "parquet": ("pyarrow",),
    "video": ("av",),
    "export": ("onnx", "onnxscript", "onnxruntime"),
    "serve": ("fastapi", "uvicorn", "python_multipart", "prometheus_client"),
    "search": ("sklearn",),
    "tensorboard": ("tensorboard",),
}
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
    return _found(MODULES[extra])


def is_full_install() -> bool:
    return _found(FULL_INSTALL)


def require(extra: str, what: object, modules: Sequence[str] | None = None) -> None:
    """`modules` are the part of the extra that is needed, if not all of it."""
    if not _found(modules or MODULES[extra]):
        project = "./deploy" if extra == "video" and not is_full_install() else "."
        raise ResnetkitError(
            f'{what} needs the {extra} extra. In the resnetkit checkout, run pip install "{project}[{extra}]"; '
            f'or with the wheel, pip install "WHEEL[{extra}]".'
        )


def require_full_install(what: object) -> None:
    if not is_full_install():
        raise ResnetkitError(
            f"{what} needs the full install, with PyTorch. This one only runs predict, serve and info on .onnx "
            'exports. In the resnetkit checkout, run pip install ".[all]".'
        )


def _found(modules: Sequence[str]) -> bool:
    return all(map(importlib.util.find_spec, modules))
