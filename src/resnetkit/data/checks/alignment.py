"""How well one picture fits on another once it is shifted, scaled, rotated or mirrored.

The affine map between two pictures is found by Lucas-Kanade steps, from coarse to fine. Each place
in a picture is first divided by its own contrast. So lighting does not matter, and a faint texture
counts as much as a bold outline, which different objects of one kind would share.

Shapes: N images, P pairs, C channels, and a level of n x n pixels. A map (P, 2, 3) takes the
coordinates of a pair's *fixed* picture, which go from -1 to 1, to those of its *moving* one.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

SIDE = 48  # of the pictures that `pyramid` takes
QUANTUM = 1 / 24  # levels are kept as int8, in multiples of this
STEPS = (5, 5, 4, 1)  # at each level of the pyramid
OVERSHOOT = 1.3  # noise in the gradients makes the steps too short
DAMPING = 1e-3
# A map is plausible only within these limits.
MIN_OVERLAP = 0.35
MAX_ZOOM = 1.8
ORIENTATIONS = 8  # four quarter turns, of the picture and of its mirror image
# A pair is aligned from another orientation too, if that adds this much to the coarse correlation.
MIN_ORIENTATION_GAIN = 0.3

Pyramid = list[Tensor]  # int8 (N, C, n, n) for each level, from coarse to fine


def pyramid(pictures: Tensor) -> Pyramid:
    """Return the levels that `mismatch` compares, for floats (N, 3, SIDE, SIDE) from 0 to 255."""
    coarse = F.avg_pool2d(pictures, 4)
    grey = pictures.mean(1, keepdim=True)
    colours = coarse - coarse.mean((2, 3), keepdim=True)
    levels = [
        local_mean(colours / (colours.std((1, 2, 3), keepdim=True) + 1), 3),
        _local_contrast(coarse, window=5, noise=4),
        _local_contrast(local_mean(F.avg_pool2d(grey, 2), 3), window=7, noise=2),
        _local_contrast(grey, window=5, noise=2),
    ]
    return [(level / QUANTUM).round().clamp(-127, 127).to(torch.int8) for level in levels]


def mismatch(levels: Pyramid, first: Tensor, second: Tensor) -> Tensor:
    """Return 1 less the correlation of each aligned pair's detail: near 0 for views of one scene.

    `first` and `second` (P,) are positions in `levels`.
    """
    fixed = [level[first] * QUANTUM for level in levels]
    moving = [level[second] * QUANTUM for level in levels]
    correlation = _aligned_correlation(fixed, moving)

    pairs, orientations = _better_orientations(fixed[1], moving[1])
    if len(pairs):
        reoriented = []
        for level in moving:
            pictures = [_oriented(level[pair], int(orientations[pair])) for pair in pairs]
            reoriented.append(torch.stack(pictures))
        retried = _aligned_correlation([level[pairs] for level in fixed], reoriented)
        correlation[pairs] = torch.maximum(correlation[pairs], retried)
    return 1 - correlation


def local_mean(pictures: Tensor, window: int) -> Tensor:
    """Return the mean of the square of side `window` around each pixel."""
    positions = torch.arange(pictures.shape[-1])
    band = ((positions[:, None] - positions).abs() <= window // 2).float()
    band /= band.sum(1, keepdim=True)
    return band @ pictures @ band.T


def _local_contrast(pictures: Tensor, window: int, noise: float) -> Tensor:
    """Return the detail in units of its local strength. Detail under `noise` levels fades out."""
    detail = pictures - local_mean(pictures, window)
    return detail / (local_mean(detail.square().mean(1, keepdim=True), window) + noise**2).sqrt()


def _better_orientations(fixed: Tensor, moving: Tensor) -> tuple[Tensor, Tensor]:
    """Return the pairs that fit clearly better in another orientation, and every pair's best."""
    correlations = []
    for orientation in range(ORIENTATIONS):
        reoriented = _oriented(moving, orientation)
        correlations.append(F.cosine_similarity(fixed.flatten(1), reoriented.flatten(1)))
    best, orientations = torch.stack(correlations).max(0)
    is_better = best > correlations[0].clamp(min=0) + MIN_ORIENTATION_GAIN
    return torch.nonzero(is_better).flatten(), orientations


def _oriented(pictures: Tensor, orientation: int) -> Tensor:
    """Return the pictures in one of the `ORIENTATIONS`. Orientation 0 changes nothing."""
    is_mirrored, quarter_turns = divmod(orientation, 4)
    if is_mirrored:
        pictures = pictures.flip(-1)
    return pictures.rot90(quarter_turns, (-2, -1))


def _aligned_correlation(fixed: list[Tensor], moving: list[Tensor]) -> Tensor:
    """Return the finest level's correlation under the best map, or 0 if that is not plausible."""
    maps = torch.eye(2, 3).expand(len(fixed[0]), 2, 3)
    for fixed_level, moving_level, steps in zip(fixed, moving, STEPS, strict=True):
        for _ in range(steps):
            maps = _gauss_newton_step(maps, fixed_level, moving_level)
    warped, overlap = _warped(moving[-1], maps)
    correlation = F.cosine_similarity(
        (fixed[-1].flatten(2) * overlap).flatten(1), (warped * overlap).flatten(1)
    )
    most_zoom, least_zoom = torch.linalg.svdvals(maps[:, :, :2].nan_to_num()).unbind(1)
    overlaps_enough = overlap.mean((1, 2)) > MIN_OVERLAP
    is_plausible = overlaps_enough & (most_zoom < MAX_ZOOM) & (least_zoom > 1 / MAX_ZOOM)
    return torch.where(is_plausible, correlation, 0)


def _gauss_newton_step(maps: Tensor, fixed: Tensor, moving: Tensor) -> Tensor:
    """Return the maps after one step on the six numbers of each."""
    side = fixed.shape[-1]
    warped, overlap = _warped(moving, maps)
    midway = (fixed + warped.view(fixed.shape)) / 2
    dy, dx = torch.gradient(midway, spacing=2 / side, dim=(2, 3))
    dy, dx = dy.flatten(2), dx.flatten(2)  # (P, C, n * n)
    residual = fixed.flatten(2) - warped
    residual -= (residual * overlap).sum(2, keepdim=True) / (overlap.sum(2, keepdim=True) + 1)
    # Large residuals count for less, so that a moving object does not pull the map along.
    weights = overlap / (1 + 2 * residual.square().mean(1, keepdim=True))

    # A pixel's Jacobian is the outer product of (dx, dy) and (x, y, 1).
    points = _pixel_centres(side)
    moments = (points[:, :, None] * points[:, None]).flatten(1)  # (n * n, 9)
    structure = torch.stack([dx * dx, dx * dy, dx * dy, dy * dy], 1).sum(2) * weights
    hessian = (structure @ moments).view(-1, 2, 2, 3, 3).transpose(2, 3).reshape(-1, 6, 6)
    damping = DAMPING * (1 + hessian.diagonal(dim1=1, dim2=2).mean(1))
    gradient = (torch.stack([dx * residual, dy * residual], 1).sum(2) * weights) @ points
    step = torch.linalg.solve(hessian + damping[:, None, None] * torch.eye(6), gradient.flatten(1))
    return maps + OVERSHOOT * maps[:, :, :2] @ step.view(-1, 2, 3)


def _warped(pictures: Tensor, maps: Tensor) -> tuple[Tensor, Tensor]:
    """Return the values (P, C, n * n) at the mapped pixels, and which (P, 1, n * n) are inside."""
    side = pictures.shape[-1]
    mapped = (_pixel_centres(side) @ maps.mT)[:, None]
    values = F.grid_sample(pictures, mapped, padding_mode="border", align_corners=False)
    is_inside = mapped.abs().amax(-1) < 1 - 1 / side
    return values[:, :, 0], is_inside.float()


@functools.cache
def _pixel_centres(side: int) -> Tensor:
    """Return x, y and 1 for the centre of each pixel, as (side * side, 3)."""
    centres = (2 * torch.arange(side) + 1) / side - 1
    y, x = torch.meshgrid(centres, centres, indexing="ij")
    return torch.stack([x, y, torch.ones_like(x)], -1).view(-1, 3)
