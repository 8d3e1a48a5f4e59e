"""Deep Residual Learning for Image Recognition (He et al., 2015) as software.

The names in `__all__` are the whole public API. They load on first use, so that `resnet --help`
imports no torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from resnetkit.core import extras as _extras
from resnetkit.core.errors import ResnetkitError
from resnetkit.core.version import VERSION

if TYPE_CHECKING:
    from resnetkit.api.accelerate import accelerate
    from resnetkit.api.check import check
    from resnetkit.api.convert import convert
    from resnetkit.api.demo import demo
    from resnetkit.api.eval import eval
    from resnetkit.api.export import export
    from resnetkit.api.index import index
    from resnetkit.api.info import info
    from resnetkit.api.label import label
    from resnetkit.api.load import load
    from resnetkit.api.network import network
    from resnetkit.api.predict import predict
    from resnetkit.api.report import report
    from resnetkit.api.search import search
    from resnetkit.api.serve import serve
    from resnetkit.api.study import study
    from resnetkit.api.train import train

__version__ = VERSION
__all__ = [
    "ResnetkitError",
    "accelerate",
    "check",
    "convert",
    "demo",
    "eval",
    "export",
    "index",
    "info",
    "label",
    "load",
    "network",
    "predict",
    "report",
    "search",
    "serve",
    "study",
    "train",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'resnetkit' has no attribute '{name}'")
    if name not in ("info", "load", "predict", "serve"):
        _extras.require_full_install(f"`{name}`")
    return getattr(importlib.import_module(f"resnetkit.api.{name}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
