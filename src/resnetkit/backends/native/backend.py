"""The native kernels as a back end."""

from torch import nn

from resnetkit.backends import onednn
from resnetkit.backends.eager import folded
from resnetkit.backends.native import inference, recognition, training
from resnetkit.backends.protocol import Backend
from resnetkit.runtime import Runtime


class Native:
    name = "native"
    compilable = False
    batch_multiple = (
        2  # the filters are transformed once for each batch, which costs the last stages most
    )

    def __init__(self, runtime: Runtime, fallback: Backend) -> None:
        self.runtime, self.fallback = runtime, fallback

    def for_inference(self, layers: nn.Module) -> nn.Module:
        layers = self.runtime.place(folded(layers))
        if isinstance(self.fallback, onednn.OneDnn):
            layers = recognition.with_replacements(layers, self._left_to_onednn)
        return inference.for_inference(layers, self.runtime.dtype).to(self.runtime.dtype)

    def for_training(self, objective: nn.Module) -> nn.Module:
        return training.for_training(objective)

    def _left_to_onednn(self, module: nn.Module) -> nn.Module | None:
        """Such as ResNeXt's blocks, whose convolutions are grouped."""
        ours = recognition.is_block(module, lambda layer: True)
        return (
            onednn.FusedBlock(module.to(self.runtime.dtype))
            if not ours and onednn.is_fusable(module)
            else None
        )
