"""Where and how tensors are computed: the device, the precision, the threads and the process group."""

from resnetkit.runtime.device import Runtime, has_bf16, start, suits
from resnetkit.runtime.randomness import own_randomness

__all__ = ["Runtime", "has_bf16", "own_randomness", "start", "suits"]
