"""The native kernels as a back end."""

from torch import nn

from resnetkit.backends import onednn
from resnetkit.backends.eager import folded
from resnetkit.backends.native import inference, supported, training
from resnetkit.backends.native.accelerated import Precision, accelerated
from resnetkit.backends.protocol import Backend
from resnetkit.backends.replacing import shallow_copy, with_replacements
from resnetkit.models.own_network import OwnNetwork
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
        return with_replacements(objective, self._for_training)

    def _for_training(self, module: nn.Module) -> nn.Module | None:
        int16 = self.runtime.precision == "int16"
        if not isinstance(module, OwnNetwork):
            return training.replacement(module, int16)
        network = shallow_copy(module, OwnNetwork)
        network.module = accelerated(module.module, Precision(int16, bf16=True))
        return network

    def _onednn_block(self, module: nn.Module) -> nn.Module | None:
        """Return oneDNN's version of a block that the kernels lack, such as ResNeXt's."""
        if onednn.is_fusable(module) and not supported.is_block(module, supported.is_folded):
            return onednn.FusedBlock(module.to(self.runtime.dtype))
        return None
