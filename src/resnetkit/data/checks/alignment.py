"""How well one picture fits on another once it is shifted, scaled, turned or mirrored.

The affine map between two pictures is found by Lucas-Kanade steps, from coarse to fine. Each place in a picture is
first divided by its own contrast. So lighting does not matter, and a faint texture counts as much as a bold outline,
which different objects of one kind would share.

Shapes: P pairs, C channels, and a level of n x n pixels. A map (P, 2, 3) takes the first picture's coordinates, from -1
to 1, to the second's.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

SIDE = 48  # of the pictures that `pyramid` takes
STEPS = (5, 5, 4, 1)  # at each level of the pyramid
OVERSHOOT = 1.3  # noise in the gradients makes the steps too short
LEAST_OVERLAP, LARGEST_ZOOM = 0.35, 1.8
# A pair is also aligned from a mirrored or quarter-turned start, if that adds this much to the coarse correlation.
LEAST_ORIENTATION_GAIN = 0.3
QUANTUM = 1 / 24  # levels are kept as int8

Pyramid = list[Tensor]  # int8 (images, C, n, n) for each level


def pyramid(pictures: Tensor) -> Pyramid:
    """Return the levels that `mismatch` compares, for float pictures (N, 3, SIDE, SIDE) on the scale 0 to 255."""
    coarse, grey = F.avg_pool2d(pictures, 4), pictures.mean(1, keepdim=True)
    colours = coarse - coarse.mean((2, 3), keepdim=True)
    levels = [
        local_mean(colours / (colours.std((1, 2, 3), keepdim=True) + 1), 3),
        _local_contrast(coarse, window=5, noise=4),
        _local_contrast(local_mean(F.avg_pool2d(grey, 2), 3), window=7, noise=2),
        _local_contrast(grey, window=5, noise=2),
    ]
    return [(level / QUANTUM).round().clamp(-127, 127).to(torch.int8) for level in levels]


def mismatch(levels: Pyramid, first: Tensor, second: Tensor) -> Tensor:
    """Return 1 less the correlation of each pair's fine detail, once aligned: near 0 for views of one scene.

    `first` and `second` (P,) are positions in `levels`.
    """
    fixed = [level[first] * QUANTUM for level in levels]
    moving = [level[second] * QUANTUM for level in levels]
    correlation = _aligned_correlation(fixed, moving)

    by_orientation = []
    for orientation in range(8):
        by_orientation.append(
            F.cosine_similarity(fixed[1].flatten(1), _oriented(moving[1], orientation).flatten(1))
        )
    best, orientations = torch.stack(by_orientation).max(0)
    pairs = torch.nonzero(best > by_orientation[0].clamp(min=0) + LEAST_ORIENTATION_GAIN).flatten()
    if len(pairs):
        turned = [
            torch.stack([_oriented(level[at], int(orientations[at])) for at in pairs])
            for level in moving
        ]
        retried = _aligned_correlation([level[pairs] for level in fixed], turned)
        correlation[pairs] = torch.maximum(correlation[pairs], retried)
    return 1 - correlation


def local_mean(pictures: Tensor, window: int) -> Tensor:
    """Return the mean of the square of side `window` around each pixel."""
    places = torch.arange(pictures.shape[-1])
    band = ((places[:, None] - places).abs() <= window // 2).float()
    band /= band.sum(1, keepdim=True)
    return band @ pictures @ band.T


def _local_contrast(pictures: Tensor, window: int, noise: float) -> Tensor:
    """Return the detail in units of its local strength. Detail under `noise` grey levels fades out."""
    detail = pictures - local_mean(pictures, window)
    return detail / (local_mean(detail.square().mean(1, keepdim=True), window) + noise**2).sqrt()


def _oriented(pictures: Tensor, orientation: int) -> Tensor:
    """Return one of the eight quarter turns and mirror images. Orientation 0 changes nothing."""
    mirrored = pictures.flip(-1) if orientation >= 4 else pictures
    return mirrored.rot90(orientation % 4, (-2, -1))


def _aligned_correlation(fixed: list[Tensor], moving: list[Tensor]) -> Tensor:
    """Return the finest level's correlation under the best map, or 0 if that map is not a plausible one."""
    maps = torch.eye(2, 3).expand(len(fixed[0]), 2, 3)
    for fixed_level, moving_level, steps in zip(fixed, moving, STEPS, strict=True):
        for _ in range(steps):
            maps = _improved(maps, fixed_level, moving_level)
    warped, overlap = _warped(moving[-1], maps)
    correlation = F.cosine_similarity(
        (fixed[-1].flatten(2) * overlap).flatten(1), (warped * overlap).flatten(1)
    )
    most_zoom, least_zoom = torch.linalg.svdvals(maps[:, :, :2].nan_to_num()).unbind(1)
    plausible = (
        (overlap.mean((1, 2)) > LEAST_OVERLAP)
        & (most_zoom < LARGEST_ZOOM)
        & (least_zoom > 1 / LARGEST_ZOOM)
    )
    return torch.where(plausible, correlation, 0)


def _improved(maps: Tensor, fixed: Tensor, moving: Tensor) -> Tensor:
    """Take one Gauss-Newton step on the six numbers of each map."""
    side = fixed.shape[-1]
    warped, overlap = _warped(moving, maps)
    between = (fixed + warped.view(fixed.shape)) / 2
    dy, dx = (
        gradient.flatten(2) for gradient in torch.gradient(between, spacing=2 / side, dim=(2, 3))
    )
    residual = fixed.flatten(2) - warped
    residual -= (residual * overlap).sum(2, keepdim=True) / (overlap.sum(2, keepdim=True) + 1)
    weights = overlap / (
        1 + 2 * residual.square().mean(1, keepdim=True)
    )  # so that a moving object does not pull

    places = _places(side)
    moments = (places[:, :, None] * places[:, None]).flatten(1)
    structure = torch.stack([dx * dx, dx * dy, dx * dy, dy * dy], 1).sum(2) * weights
    hessian = (structure @ moments).view(-1, 2, 2, 3, 3).transpose(2, 3).reshape(-1, 6, 6)
    damping = 1e-3 * (1 + hessian.diagonal(dim1=1, dim2=2).mean(1))
    gradient = (torch.stack([dx * residual, dy * residual], 1).sum(2) * weights) @ places
    step = torch.linalg.solve(hessian + damping[:, None, None] * torch.eye(6), gradient.flatten(1))
    return maps + OVERSHOOT * maps[:, :, :2] @ step.view(-1, 2, 3)


def _warped(pictures: Tensor, maps: Tensor) -> tuple[Tensor, Tensor]:
    """Return the pictures' values at the mapped places (P, C, n * n), and a mask (P, 1, n * n) of those inside."""
    side = pictures.shape[-1]
    mapped = (_places(side) @ maps.mT)[:, None]
    values = F.grid_sample(pictures, mapped, padding_mode="border", align_corners=False)
    return values[:, :, 0], (mapped.abs().amax(-1) < 1 - 1 / side).float()


@functools.cache
def _places(side: int) -> Tensor:
    """Return x, y and 1 for the centre of each pixel, as (side * side, 3)."""
    centres = (2 * torch.arange(side) + 1) / side - 1
    y, x = torch.meshgrid(centres, centres, indexing="ij")
    return torch.stack([x, y, torch.ones_like(x)], -1).view(-1, 3)
