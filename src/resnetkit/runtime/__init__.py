"""Where and how tensors are computed: the device, precision, threads and process group."""

from resnetkit.runtime.device import Runtime, cpu_features, has_bf16, start
from resnetkit.runtime.global_state import forked_rng, seeded, torch_defaults

__all__ = [
    "Runtime",
    "cpu_features",
    "forked_rng",
    "has_bf16",
    "seeded",
    "start",
    "torch_defaults",
]
