"""Recognising, surviving and explaining a device that runs out of memory."""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from resnetkit.core.errors import ResnetkitError


def is_out_of_memory(error: RuntimeError) -> bool:
    """Return whether `error` says that a device is full. MPS has no exception type for that."""
    from_mps = str(error).startswith("MPS backend out of memory")
    return from_mps or isinstance(error, torch.OutOfMemoryError)


def run_in_halves_if_needed(
    compute: Callable[[Tensor], list[Tensor]], batch: Tensor
) -> list[Tensor]:
    """Return `compute(batch)`, halving the batch until it fits the device's memory.

    Each of the results must have a row for each image.
    """
    try:
        return compute(batch)
    except RuntimeError as error:
        if len(batch) == 1 or not is_out_of_memory(error):
            raise
    # This is outside the handler, where the traceback would keep the failed pass's tensors alive.
    first, second = (run_in_halves_if_needed(compute, half) for half in batch.chunk(2))
    return [torch.cat(pair) for pair in zip(first, second, strict=True)]


@contextlib.contextmanager
def explaining_out_of_memory() -> Iterator[None]:
    """Turn running out of device memory inside the block into a refusal with remedies."""
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise ResnetkitError(
            "The GPU ran out of memory. Close other programs that use it, or give --device cpu. "
            "A new training run needs less with a lower --set micro_batch or --set size."
        ) from error
