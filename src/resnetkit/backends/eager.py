"""PyTorch's own operators, which run any module on any device. The others build on this."""

import copy

from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from resnetkit.backends.replacing import is_conv_norm, is_exactly, is_identity
from resnetkit.core.errors import ResnetkitError
from resnetkit.models.network import Stage
from resnetkit.runtime import Runtime


class Eager:
    """The back end that replaces nothing. For inference it only folds BatchNorm."""

    name = "torch"
    compilable = True
    batch_multiple = 1

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime

    def for_inference(self, layers: nn.Module) -> nn.Module:
        layers = self.runtime.place(folded(layers), self.runtime.dtype)
        if self.runtime.precision == "fp16":
            _watch_for_overflow(layers)
        return layers

    def for_training(self, objective: nn.Module) -> nn.Module:
        return objective


def _watch_for_overflow(layers: nn.Module) -> None:
    """Check the output of each stage, or of `layers` if it has none, against fp16's 65,504.

    Past that, a classifier would give an arbitrary label, and a detector no objects.
    """
    stages: list[nn.Module] = [module for module in layers.modules() if isinstance(module, Stage)]
    for part in stages or [layers]:
        part.register_forward_hook(_refuse_overflow)


def _refuse_overflow(part: nn.Module, inputs: object, maps: Tensor) -> None:
    if not maps.isfinite().all():
        raise ResnetkitError(
            "This model's activations are too large for fp16. Give --precision fp32."
        )


def folded(layers: nn.Module) -> nn.Module:
    """Return a forward-only copy of `layers`, with BatchNorm folded into the convolutions."""
    layers = copy.deepcopy(layers).eval().requires_grad_(False)
    for layer in list(layers.modules()):
        if not (is_conv_norm(layer) and is_exactly(layer.norm, nn.BatchNorm2d)):
            continue
        # Max pooling between the two commutes with BatchNorm only where its scale is positive.
        commutes = is_exactly(layer.pool, nn.MaxPool2d) and bool((layer.norm.weight > 0).all())
        if commutes or is_identity(layer.pool):
            layer.conv = fuse_conv_bn_eval(layer.conv, layer.norm)
            layer.norm = nn.Identity()
    return layers
