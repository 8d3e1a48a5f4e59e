"""Whether a network's activations fit in memory, or must be computed twice (activation checkpointing)."""

from resnetkit.config.architectures import Architecture
from resnetkit.runtime import Runtime
from resnetkit.tasks.classification.settings import ClassifierRecipe

CPU_ACTIVATION_BYTES = 5e9


def recomputes(recipe: ClassifierRecipe, architecture: Architecture, runtime: Runtime) -> bool:
    if recipe.execution.recompute is not None:
        return recipe.execution.recompute
    data = recipe.data
    side = data.size / (1 if architecture.small_images else 4)
    stages = enumerate(zip(architecture.blocks, architecture.widths, strict=True))
    cells = sum(
        count * sum(architecture.branch_channels(width)) * (side / 2**index) ** 2
        for index, (count, width) in stages
    )
    kept = 2 * cells  # before and after BatchNorm
    images = min(data.batch_size / runtime.group.size, data.micro_batch or data.batch_size)
    return kept * images * runtime.dtype.itemsize > (
        runtime.device_memory / 2 or CPU_ACTIVATION_BYTES
    )
