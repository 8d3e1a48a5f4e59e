"""`accelerate`: one's own PyTorch network on the native kernels."""

import warnings
from typing import TypeVar

import torch
from torch import nn

from resnetkit.backends import choosing
from resnetkit.backends.native.accelerated import Precision, accelerated
from resnetkit.config.hardware import Hardware
from resnetkit.core.errors import ResnetkitError
from resnetkit.runtime import start

M = TypeVar("M", bound=nn.Module)
WRAPPERS = (nn.parallel.DistributedDataParallel, nn.DataParallel, torch.jit.ScriptModule)


def accelerate(module: M, *, precision: str = "fp32") -> M:
    """Return a module that computes what `module` does, on the native CPU kernels where it can.

    The two share their parameters, buffers, children and mode. `module` itself stays on PyTorch's
    operators. `precision` is fp32 or int16. Where the kernels cannot run, this warns and returns
    `module`.
    """
    if not isinstance(module, nn.Module):
        raise ResnetkitError(
            f"accelerate takes a torch.nn.Module, not {module!r:.60}. Build the network first."
        )
    if isinstance(module, WRAPPERS):
        raise ResnetkitError(
            f"accelerate takes the network itself, not a {type(module).__name__}. "
            "Accelerate the network, and then wrap the result."
        )
    if precision not in ("fp32", "int16"):
        raise ResnetkitError(
            f"accelerate computes in fp32 or int16, not {precision!r}. "
            "For bf16, call the result under torch.autocast."
        )
    fp32, bf16, int16 = (start(Hardware("cpu", name)) for name in ("fp32", "bf16", "int16"))
    if choosing.choose(fp32).name != "native":
        reason = choosing.native_obstacle(fp32) or "it is not the faster one on this processor"
        warnings.warn(f"The back end native will not run this module: {reason}.", stacklevel=2)
        return module
    obstacle = precision == "int16" and choosing.native_obstacle(int16)
    if obstacle:
        raise ResnetkitError(f"int16 cannot run: {obstacle}. Leave out precision.")
    has_bf16 = choosing.choose(bf16).name == "native"
    return accelerated(module, Precision(int16=precision == "int16", bf16=has_bf16))
