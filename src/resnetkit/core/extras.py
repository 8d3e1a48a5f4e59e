"""Optional dependencies."""

import importlib.util

from resnetkit.core.errors import ResnetkitError

MODULES = {
    "heic": ("pi_heif",),
    "ilsvrc": ("scipy",),
    "parquet": ("pyarrow",),
    "video": ("av",),
    "export": ("onnx", "onnxscript", "onnxruntime"),
    "serve": ("fastapi", "uvicorn", "python_multipart", "prometheus_client"),
    "search": ("sklearn", "faiss"),
}


def installed(extra: str) -> bool:
    return all(map(importlib.util.find_spec, MODULES[extra]))


def require(extra: str, what: object) -> None:
    if not installed(extra):
        raise ResnetkitError(
            f'{what} needs the {extra} extra. In the resnetkit checkout, run pip install ".[{extra}]"; '
            f'or with the wheel, pip install "WHEEL[{extra}]".'
        )
