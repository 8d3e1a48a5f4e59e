"""Running out of a device's memory."""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from resnetkit.core.errors import ResnetkitError


def is_out_of_memory(error: RuntimeError) -> bool:
    """Apple's back end has no exception type for it."""
    return isinstance(error, torch.OutOfMemoryError) or str(error).startswith(
        "MPS backend out of memory"
    )


def run_in_halves_if_needed(
    compute: Callable[[Tensor], list[Tensor]], batch: Tensor
) -> list[Tensor]:
    """`compute` of `batch`, or of its halves if the whole does not fit. Results have a row for each image."""
    try:
        return compute(batch)
    except RuntimeError as error:
        if len(batch) == 1 or not is_out_of_memory(error):
            raise
    return [
        torch.cat(parts)
        for parts in zip(
            *(run_in_halves_if_needed(compute, half) for half in batch.chunk(2)), strict=True
        )
    ]


@contextlib.contextmanager
def explaining_out_of_memory() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise ResnetkitError(
            "The GPU ran out of memory. Close other programs that use it, or give --device cpu. "
            "A new training run needs less with a lower --set micro_batch or --set size."
        ) from error
