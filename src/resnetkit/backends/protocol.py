"""What a back end does, for prediction and for the training step."""

from typing import Protocol

from torch import nn


class Backend(Protocol):
    """A way to run modules. It replaces those that it recognises exactly, and leaves the rest."""

    name: str  # as `--backend` and run.json spell it
    compilable: bool  # whether torch.compile can be applied to what `for_training` returns
    batch_multiple: int  # how many times the usual batch it predicts fastest with

    def for_inference(self, layers: nn.Module) -> nn.Module:
        """Return a forward-only copy of `layers` on the device.

        The copy takes channels-last inputs of the runtime's dtype, and may write over them.
        """

    def for_training(self, objective: nn.Module) -> nn.Module:
        """Return a module that computes what `objective` does, sharing its parameters and buffers.

        `objective` is in training mode. It must be left as it is, since it is saved, copied and
        evaluated between steps.
        """
