"""The native kernels as a back end."""

from torch import nn

from resnetkit.backends import onednn
from resnetkit.backends.eager import folded
from resnetkit.backends.native import inference, supported, training
from resnetkit.backends.protocol import Backend
from resnetkit.backends.replacing import with_replacements
from resnetkit.runtime import Runtime


class Native:
    """Runs what it can on the kernels. `fallback` is the back end that would be used otherwise."""

    name = "native"
    compilable = False
    # The filters are transformed once for each batch, so a larger batch spreads that cost.
    batch_multiple = 4

    def __init__(self, runtime: Runtime, fallback: Backend) -> None:
        self.runtime = runtime
        self.fallback = fallback

    def for_inference(self, layers: nn.Module) -> nn.Module:
        layers = self.runtime.place(folded(layers))
        if isinstance(self.fallback, onednn.OneDnn):
            layers = with_replacements(layers, self._onednn_block)
        return inference.for_inference(layers, self.runtime.precision).to(self.runtime.dtype)

    def for_training(self, objective: nn.Module) -> nn.Module:
        return training.for_training(objective, int16=self.runtime.precision == "int16")

    def _onednn_block(self, module: nn.Module) -> nn.Module | None:
        """Return oneDNN's version of a block that the kernels lack, such as ResNeXt's."""
        if onednn.is_fusable(module) and not supported.is_block(module, supported.is_folded):
            return onednn.FusedBlock(module.to(self.runtime.dtype))
        return None
