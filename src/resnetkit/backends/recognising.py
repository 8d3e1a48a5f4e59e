"""Telling whether a module is exactly one of ours, so that replacing it drops nothing."""

from collections.abc import Collection
from typing import TypeGuard, TypeVar

from torch import nn

from resnetkit.models.blocks import Block
from resnetkit.models.layers import ConvNorm, ZeroPadding

M = TypeVar("M", bound=nn.Module)


def is_exactly(module: object, kind: type[M], children: Collection[str] = ()) -> TypeGuard[M]:
    """Whether `module` is a `kind` and no subclass, with just these children, no hooks and its class's `forward`."""
    if type(module) is not kind:
        return False
    assert isinstance(module, nn.Module)
    hooks = (
        module._forward_hooks,
        module._forward_pre_hooks,
        module._backward_hooks,
        module._backward_pre_hooks,
    )
    present = {name for name, _ in module.named_children()}
    return present == set(children) and not any(hooks) and "forward" not in vars(module)


def is_conv_norm(module: object) -> TypeGuard[ConvNorm]:
    """Whether `module` is our layer around a plain, zero-padded convolution. Its pooling and norm may be anything."""
    return (
        is_exactly(module, ConvNorm, ("conv", "pool", "norm"))
        and is_exactly(module.conv, nn.Conv2d)
        and module.conv.padding_mode == "zeros"
    )


def is_papers_block(module: nn.Module) -> TypeGuard[Block]:
    """Whether `module` is ReLU(F(x) + shortcut(x)), with F made of `ConvNorm` layers and one of our shortcuts."""
    shortcut = getattr(module, "shortcut", None)
    if not is_exactly(module, Block, ["layers"] if shortcut is None else ["layers", "shortcut"]):
        return False
    parameter_free = (
        shortcut is None or is_exactly(shortcut, nn.Identity) or is_exactly(shortcut, ZeroPadding)
    )
    return all(map(is_conv_norm, module.layers)) and (parameter_free or is_conv_norm(shortcut))
