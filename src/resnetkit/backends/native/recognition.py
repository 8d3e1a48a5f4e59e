"""Which modules the kernels can stand in for.

A module counts only if its type, its children and its settings are exactly the expected ones and it has no hooks.
Anything else stays with PyTorch, although the modules inside it are looked at in their turn.
"""

import copy
from collections.abc import Callable
from typing import TypeGuard, TypeVar

import torch
from torch import Tensor, nn

from resnetkit.backends.native import library
from resnetkit.backends.native.convolution import Geometry
from resnetkit.backends.recognising import is_conv_norm, is_exactly
from resnetkit.models.blocks import AntiAliasedBlock, Block, PooledBlock
from resnetkit.models.layers import ConvNorm
from resnetkit.models.stems import AveragedStem, Stem, WhiteningStem

M = TypeVar("M", bound=nn.Module)


def is_identity(module: nn.Module) -> bool:
    return is_exactly(module, nn.Identity)


def is_conv(module: nn.Module) -> TypeGuard[nn.Conv2d]:
    """A square, dense convolution in fp32 on the CPU."""
    if not is_exactly(module, nn.Conv2d) or isinstance(module.padding, str):
        return False
    square = all(
        first == second for first, second in (module.kernel_size, module.stride, module.padding)
    )
    plain = module.groups == 1 and module.dilation == (1, 1) and module.padding_mode == "zeros"
    return (
        square
        and plain
        and module.padding[0] <= module.kernel_size[0] // 2
        and all(map(_is_float, module.parameters()))
    )


def is_faster_alone(module: nn.Module) -> TypeGuard[nn.Conv2d]:
    """A convolution that gains even with nothing fused to it."""
    return is_conv(module) and Geometry.of(module).winograd


def is_norm(module: nn.Module) -> TypeGuard[nn.BatchNorm2d]:
    if not is_exactly(module, nn.BatchNorm2d):
        return False
    vectors = (module.weight, module.bias, module.running_mean, module.running_var)
    return all(
        vector is not None and _is_float(vector) and vector.is_contiguous() for vector in vectors
    )


def is_pool(module: nn.Module, side: int) -> bool:
    """One of the two kinds that pooling.py has."""
    if not is_exactly(module, nn.MaxPool2d) or module.ceil_mode or module.return_indices:
        return False
    return (module.kernel_size, module.stride, module.padding, module.dilation) == (
        side,
        2,
        (side - 1) // 2,
        1,
    )


def is_layer(module: nn.Module, pooled: bool = False) -> TypeGuard[ConvNorm]:
    """A convolution whose outputs fill whole vectors, with BatchNorm or without, and with 2x2 pooling if `pooled`."""
    if not (is_conv_norm(module) and is_conv(module.conv)):
        return False
    norm = is_identity(module.norm) or (
        is_norm(module.norm) and module.norm.num_features == module.conv.out_channels
    )
    pool = is_pool(module.pool, 2) if pooled else is_identity(module.pool)
    return norm and pool and module.conv.out_channels % library.lanes() == 0


def is_block(module: nn.Module, suits: Callable[[ConvNorm], bool]) -> TypeGuard[Block]:
    """The paper's block, all of whose branch `suits`. The shortcut can be anything."""
    if not (
        is_exactly(module, Block, ["layers", "shortcut"]) or is_exactly(module, Block, ["layers"])
    ):
        return False
    return _is_branch(module.layers, suits)


def is_anti_aliased_block(
    module: nn.Module, suits: Callable[[ConvNorm], bool]
) -> TypeGuard[AntiAliasedBlock]:
    """Its pooling and its shortcut can be anything."""
    return is_exactly(module, AntiAliasedBlock, ["layers", "shortcut", "pool"]) and _is_branch(
        module.layers, suits
    )


def _is_branch(layers: nn.ModuleList, suits: Callable[[ConvNorm], bool]) -> bool:
    return all(
        is_layer(layer) and suits(layer) and Geometry.of(layer.conv).has_input_gradient
        for layer in layers
    )


def is_averaged_stem(
    module: nn.Module, suits: Callable[[ConvNorm], bool]
) -> TypeGuard[AveragedStem]:
    """Its pooling can be anything."""
    return is_exactly(module, AveragedStem, ["layers", "pool"]) and all(
        is_layer(layer) and suits(layer) for layer in module.layers
    )


def is_stem(module: nn.Module, suits: Callable[[ConvNorm], bool]) -> TypeGuard[Stem]:
    if not is_exactly(module, Stem, ["layer", "pool"]):
        return False
    return (
        is_layer(module.layer)
        and suits(module.layer)
        and (is_identity(module.pool) or is_pool(module.pool, 3))
    )


def is_whitening_stem(module: nn.Module) -> TypeGuard[WhiteningStem]:
    return is_exactly(module, WhiteningStem, ["conv"]) and is_conv(module.conv)


def is_pooled_block(module: nn.Module, suits: Callable[[ConvNorm], bool]) -> TypeGuard[PooledBlock]:
    if not is_exactly(module, PooledBlock, ["widen", "residual"]):
        return False
    widen, residual = module.widen, module.residual
    if not (
        is_layer(widen, pooled=True) and is_layer(residual) and suits(widen) and suits(residual)
    ):
        return False
    return (Geometry.of(widen.conv), Geometry.of(residual.conv)) == (
        Geometry(3, 1, 0, True),
        Geometry(3, 1, 1, True),
    )


def accepts(conv: nn.Conv2d, x: Tensor) -> bool:
    """Whether the kernels can take `x`. PyTorch gets empty batches, single images, and images that need a gradient."""
    return (
        x.ndim == 4
        and x.numel() > 0
        and (not x.requires_grad or Geometry.of(conv).has_input_gradient)
    )


def with_replacements(
    module: nn.Module, replacement: Callable[[nn.Module], nn.Module | None]
) -> nn.Module:
    """`module` with each part that has a replacement swapped for it. Nothing is modified, and no tensor is copied."""
    replaced = replacement(module)
    if replaced is not None:
        return replaced
    children = {
        name: child if child is None else with_replacements(child, replacement)
        for name, child in module._modules.items()
    }
    if all(child is module._modules[name] for name, child in children.items()):
        return module
    result = twin(module, type(module))
    result._modules.update(children)
    return result


def twin(module: nn.Module, kind: type[M]) -> M:
    """A module of type `kind` with the attributes of `module`. Its table of children is its own; all else is shared."""
    result = kind.__new__(kind)
    vars(result).update(vars(module), _modules=copy.copy(module._modules))
    return result


def _is_float(tensor: Tensor) -> bool:
    return tensor.dtype == torch.float32 and tensor.is_cpu
