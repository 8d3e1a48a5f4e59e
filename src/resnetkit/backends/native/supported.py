"""Which modules the kernels can stand in for.

A module counts only if its type, its children and its settings are exactly the expected ones.
Anything else stays with PyTorch, although the modules inside it are looked at in their turn.

The tests of blocks and stems take `is_ready`, which each of their layers must also pass:
`has_batch_norm` for training, and `is_folded` for inference.
"""

from collections.abc import Callable
from typing import TypeGuard

import torch
from torch import Tensor, nn

from resnetkit.backends.native import library
from resnetkit.backends.native.convolution import Geometry, padding_of
from resnetkit.backends.replacing import is_conv_norm, is_exactly, is_identity, is_papers_block
from resnetkit.models.blocks import AntiAliasedBlock, Block, PooledBlock
from resnetkit.models.layers import ConvNorm
from resnetkit.models.stems import AveragedStem, Stem, WhiteningStem

LayerTest = Callable[[ConvNorm], bool]


def has_batch_norm(layer: ConvNorm) -> bool:
    """Return whether `layer` has a BatchNorm, and no bias before it."""
    return isinstance(layer.norm, nn.BatchNorm2d) and layer.conv.bias is None


def is_folded(layer: ConvNorm) -> bool:
    """Return whether `layer` has no BatchNorm left."""
    return isinstance(layer.norm, nn.Identity)


def is_conv(module: nn.Module) -> TypeGuard[nn.Conv2d]:
    """Return whether `module` is a square, dense convolution in fp32 on the CPU."""
    if not is_exactly(module, nn.Conv2d):
        return False
    sizes = (module.kernel_size, module.stride, padding_of(module))
    if not all(isinstance(size, tuple) and size == (size[0], size[0]) for size in sizes):
        return False
    side = module.kernel_size[0]
    is_dense = module.groups == 1 and module.dilation == (1, 1)
    pads_zeros = module.padding_mode == "zeros" and padding_of(module)[0] <= side // 2
    # The kernels trust these shapes, which swapping a layer's weights can make untrue.
    has_filters = _is_cpu_fp32(module.weight, (module.out_channels, module.in_channels, side, side))
    bias_fits = module.bias is None or _is_vector(module.bias, module.out_channels)
    return is_dense and pads_zeros and has_filters and bias_fits


def is_faster_alone(module: nn.Module) -> TypeGuard[nn.Conv2d]:
    """Return whether `module` is a convolution that gains even with nothing fused to it."""
    return is_conv(module) and Geometry.of(module).winograd


def can_normalise(norm: object, conv: nn.Conv2d) -> TypeGuard[nn.BatchNorm2d]:
    """Return whether `norm` is a BatchNorm that the kernels can fuse with `conv`."""
    return _is_batch_norm(norm, conv.out_channels) and conv.out_channels % library.lanes() == 0


def is_layer(module: nn.Module, pooled: bool = False) -> TypeGuard[ConvNorm]:
    """Return whether `module` is a `ConvNorm` whose output channels fill whole vectors.

    It may have a BatchNorm or none. It must have 2x2 max pooling if `pooled`, and otherwise none.
    """
    if not (is_conv_norm(module) and is_conv(module.conv)):
        return False
    channels = module.conv.out_channels
    norm_fits = is_identity(module.norm) or _is_batch_norm(module.norm, channels)
    pool_fits = is_max_pool(module.pool, side=2) if pooled else is_identity(module.pool)
    return norm_fits and pool_fits and channels % library.lanes() == 0


def is_block(module: nn.Module, is_ready: LayerTest) -> TypeGuard[Block]:
    """Return whether `module` is the paper's block. Its shortcut may be anything."""
    return is_papers_block(module) and _is_branch(module.layers, is_ready)


def is_anti_aliased_block(module: nn.Module, is_ready: LayerTest) -> TypeGuard[AntiAliasedBlock]:
    """Return whether `module` is CLIP's block. Its pooling and its shortcut may be anything."""
    if not is_exactly(module, AntiAliasedBlock, ["layers", "shortcut", "pool"]):
        return False
    return _is_branch(module.layers, is_ready)


def is_pooled_block(module: nn.Module, is_ready: LayerTest) -> TypeGuard[PooledBlock]:
    """Return whether `module` is the block of the `fast` recipe."""
    if not is_exactly(module, PooledBlock, ["widen", "residual"]):
        return False
    return (
        is_layer(module.widen, pooled=True)
        and is_layer(module.residual)
        and is_ready(module.widen)
        and is_ready(module.residual)
        and Geometry.of(module.widen.conv) == Geometry(3, stride=1, padding=0, winograd=True)
        and Geometry.of(module.residual.conv) == Geometry(3, stride=1, padding=1, winograd=True)
    )


def is_stem(module: nn.Module, is_ready: LayerTest) -> TypeGuard[Stem]:
    """Return whether `module` is the paper's stem."""
    if not is_exactly(module, Stem, ["layer", "pool"]):
        return False
    pool_fits = is_identity(module.pool) or is_max_pool(module.pool, side=3)
    return pool_fits and is_layer(module.layer) and is_ready(module.layer)


def is_averaged_stem(module: nn.Module, is_ready: LayerTest) -> TypeGuard[AveragedStem]:
    """Return whether `module` is CLIP's stem. Its pooling may be anything."""
    if not is_exactly(module, AveragedStem, ["layers", "pool"]):
        return False
    return all(is_layer(layer) and is_ready(layer) for layer in module.layers)


def is_whitening_stem(module: nn.Module) -> TypeGuard[WhiteningStem]:
    """Return whether `module` is the stem of the `fast` recipe."""
    return is_exactly(module, WhiteningStem, ["conv"]) and is_conv(module.conv)


def accepts(conv: nn.Conv2d, x: Tensor) -> bool:
    """Return whether the kernels can train `conv` on `x`.

    They cannot take an empty batch or an unbatched image, nor give a stem's input its gradient.
    """
    if x.ndim != 4 or x.numel() == 0:
        return False
    return not x.requires_grad or Geometry.of(conv).has_input_gradient


def _is_branch(layers: nn.ModuleList, is_ready: LayerTest) -> bool:
    return all(
        is_layer(layer) and is_ready(layer) and Geometry.of(layer.conv).has_input_gradient
        for layer in layers
    )


def _is_batch_norm(module: object, channels: int) -> bool:
    if not is_exactly(module, nn.BatchNorm2d) or module.num_features != channels:
        return False
    vectors = (module.weight, module.bias, module.running_mean, module.running_var)
    is_tracked = module.track_running_stats and module.num_batches_tracked is not None
    return is_tracked and all(_is_vector(vector, channels) for vector in vectors)


def is_max_pool(module: object, side: int) -> bool:
    """Return whether `module` pools as `pooling.max_pool` does with this side."""
    return (
        is_exactly(module, nn.MaxPool2d)
        and module.kernel_size == side
        and module.stride == 2
        and module.padding == (side - 1) // 2
        and module.dilation == 1
        and not module.ceil_mode
        and not module.return_indices
    )


def _is_vector(tensor: Tensor | None, length: int) -> bool:
    return tensor is not None and _is_cpu_fp32(tensor, (length,)) and tensor.is_contiguous()


def _is_cpu_fp32(tensor: Tensor, shape: tuple[int, ...]) -> bool:
    has_own_memory = type(tensor) in (Tensor, nn.Parameter)  # a sharded or quantised one has not
    return (
        has_own_memory and tensor.is_cpu and (tensor.dtype, tensor.shape) == (torch.float32, shape)
    )
