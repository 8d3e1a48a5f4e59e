"""Where and how tensors are computed: the device, precision, threads and process group."""

from resnetkit.runtime.device import Runtime, has_bf16, start, supports_precision
from resnetkit.runtime.global_state import forked_rng, seeded, torch_defaults

__all__ = [
    "Runtime",
    "forked_rng",
    "has_bf16",
    "seeded",
    "start",
    "supports_precision",
    "torch_defaults",
]
