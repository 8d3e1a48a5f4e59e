"""Refusing second derivatives, which the kernels do not have."""

import functools
from collections.abc import Callable
from typing import Any

import torch


def first_order_only(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Make a `backward` refuse `create_graph=True`.

    torch's `once_differentiable` can let that pass, and a penalty on gradients then lacks terms.
    """

    @functools.wraps(backward)
    def checked(ctx: Any, *gradients: Any) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "The native kernels have no second derivatives. For create_graph=True, call the "
                "original module in place of the accelerated one."
            )
        return backward(ctx, *gradients)

    return checked
