"""Recognising a module exactly, and replacing it without changing the original.

A back end may replace a module only if it is exactly what the back end expects. A subclass, an
extra child or a hook might compute something that the replacement would drop.
"""

import copy
from collections.abc import Callable, Collection
from typing import TypeGuard, TypeVar

from torch import nn

from resnetkit.models.blocks import Block
from resnetkit.models.layers import ConvNorm

M = TypeVar("M", bound=nn.Module)
HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def is_unmodified(module: nn.Module) -> bool:
    """Return whether calling `module` runs the `forward` of its class, and no hook."""
    attributes = vars(module)
    return "forward" not in attributes and not any(attributes[table] for table in HOOK_TABLES)


def is_exactly(module: object, kind: type[M], children: Collection[str] = ()) -> TypeGuard[M]:
    """Return whether `module` is an unmodified `kind`, with just these children."""
    if type(module) is not kind:
        return False
    assert isinstance(module, nn.Module)
    return is_unmodified(module) and {name for name, _ in module.named_children()} == set(children)


def is_identity(module: object) -> bool:
    return is_exactly(module, nn.Identity)


def is_conv_norm(module: object) -> TypeGuard[ConvNorm]:
    """Return whether `module` is a `ConvNorm` around a plain, zero-padded convolution.

    Its pooling and its norm may be anything.
    """
    return (
        is_exactly(module, ConvNorm, ("conv", "pool", "norm"))
        and is_exactly(module.conv, nn.Conv2d)
        and module.conv.padding_mode == "zeros"
    )


def is_papers_block(module: object) -> TypeGuard[Block]:
    """Return whether `module` is a `Block` of `ConvNorm` layers. Its shortcut may be anything."""
    has_shortcut = getattr(module, "shortcut", None) is not None
    children = ["layers", "shortcut"] if has_shortcut else ["layers"]
    return is_exactly(module, Block, children) and all(map(is_conv_norm, module.layers))


def with_replacements(
    module: nn.Module, replacement: Callable[[nn.Module], nn.Module | None]
) -> nn.Module:
    """Return `module` with each outermost part that has a `replacement` swapped for it.

    `module` is not modified, and no tensor is copied.
    """
    replaced = replacement(module)
    if replaced is not None:
        return replaced
    new_children = {}
    for name, child in module._modules.items():
        if child is None:
            continue
        new_child = with_replacements(child, replacement)
        if new_child is not child:
            new_children[name] = new_child
    if not new_children:
        return module
    result = shallow_copy(module, type(module))
    result._modules.update(new_children)
    return result


def shallow_copy(module: nn.Module, kind: type[M]) -> M:
    """Return a module of the type `kind` that shares all the attributes of `module`.

    Only its table of children is its own, so a child can be swapped without affecting `module`.
    """
    result = kind.__new__(kind)
    vars(result).update(vars(module), _modules=copy.copy(module._modules))
    return result
