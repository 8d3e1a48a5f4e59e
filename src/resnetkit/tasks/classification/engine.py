"""A classifier's network on its back end."""

import collections
import copy
import itertools
from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from resnetkit.backends import choosing
from resnetkit.data.transforms.normalize import Normalize
from resnetkit.runtime import Runtime, torch_defaults
from resnetkit.runtime.memory import explaining_out_of_memory, run_in_halves_if_needed
from resnetkit.tasks.classification.scheme import BatchOutputs
from resnetkit.weights.file import Model


class Engine:
    """Works on a copy of the network. Every method takes pixels (N, H, W, 3) on the scale 0 to 255."""

    @torch_defaults()
    @explaining_out_of_memory()
    def __init__(self, model: Model, runtime: Runtime) -> None:
        self.card, self.runtime, network = model.card, runtime, model.network
        self.normalize = Normalize(model.card.preprocessing, model.mean_image).to(runtime.device)
        self.head, intermediate = copy.deepcopy((network.head, network.intermediate))
        self.heads = [
            head.requires_grad_(False).to(runtime.device)
            for head in (self.head, intermediate)
            if head
        ]
        self.embedding_size: int = network.head.fc.in_features
        self.summary = copy.deepcopy(model.summary).to(runtime.device) if model.summary else None
        self.backend = choosing.choose(runtime, training=False)
        # The layers are cut after each stage that the intermediate head reads.
        layers, read = (
            [network.stem, *network.stages],
            network.intermediate.stages if network.intermediate else 0,
        )
        cuts = [0, *range(2, read + 2), len(layers)]
        self.segments = [
            self.backend.for_inference(nn.Sequential(*layers[start:end]))
            for start, end in itertools.pairwise(cuts)
        ]

    @torch.no_grad()
    def _outputs(self, pixels: np.ndarray | Tensor) -> Iterator[Tensor]:
        """Each segment's maps, which the next one may write over."""
        maps = self.normalize(self.runtime.send(pixels)).to(self.runtime.dtype)
        for segment in self.segments:
            yield (maps := segment(maps))

    def maps(self, pixels: np.ndarray | Tensor) -> Tensor:
        """The last stage's output (N, channels, h, w), on the device."""
        with self.runtime.applied():
            return run_in_halves_if_needed(
                lambda some: list(collections.deque(self._outputs(some), 1)),
                self.runtime.send(pixels),
            )[0]

    def features(self, pixels: np.ndarray) -> list[Tensor]:
        """What each head's linear layer takes, averaged with the mirror image's if the card says so."""
        with self.runtime.applied():
            pooled = run_in_halves_if_needed(self._pooled, sent := self.runtime.send(pixels))
            if not self.card.preprocessing.mirror:
                return pooled
            return [
                (own + other) / 2
                for own, other in zip(
                    pooled, run_in_halves_if_needed(self._pooled, sent.flip(2)), strict=True
                )
            ]

    def _pooled(self, pixels: Tensor) -> list[Tensor]:
        readers = [self.heads[-1]] * (len(self.segments) - 1) + [self.heads[0]]
        *earlier, last = (
            head.pool(maps) for head, maps in zip(readers, self._outputs(pixels), strict=True)
        )
        return [last, torch.cat(earlier, 1)] if earlier else [last]

    def head_logits(self, features: list[Tensor]) -> Tensor:
        """(N, heads, classes), from what `features` gave."""
        with self.runtime.applied():
            return torch.stack(
                [head.fc(own) for head, own in zip(self.heads, features, strict=True)], 1
            )

    def logits(self, pixels: np.ndarray) -> np.ndarray:
        return self.head_logits(self.features(pixels)).cpu().numpy().sum(1)

    def outputs(self, pixels: np.ndarray) -> BatchOutputs:
        features = self.features(pixels)
        with self.runtime.applied():
            distances = self.summary(features[0]).cpu().numpy() if self.summary else None
        return BatchOutputs(
            self.head_logits(features).cpu().numpy().sum(1), features[0].cpu().numpy(), distances
        )

    def activation_map(self, pixels: np.ndarray, label: int) -> np.ndarray:
        """(size, size), for one image: how much more each place counts for `label` than for the average class."""
        weights = [
            head.fc.weight[label] - (head.fc.weight.mean(0) if len(self.card.classes) > 1 else 0)
            for head in self.heads
        ]
        with self.runtime.applied():
            *earlier, last = (
                maps[0].to(torch.float32, copy=True) for maps in self._outputs(np.array([pixels]))
            )
        cells = self.head.evidence(last, weights[0])[None, None].cpu()
        heat = self._enlarged(cells)
        if earlier:
            for maps, own in zip(
                earlier, weights[1].split([2 * len(maps) for maps in earlier]), strict=True
            ):
                cells = _evidence(maps.cpu(), *own.cpu().chunk(2))[None, None]
                heat += _smoothed(self._enlarged(cells), len(heat[0, 0]) // last.shape[1])
        return heat[0, 0].numpy()

    def _enlarged(self, cells: Tensor) -> Tensor:
        # A padded convolution with a stride centres each cell on the top left corner of its square, not on the middle.
        strided = self.card.spec.unit not in ("pooled", "vgg", "anti-aliased")
        cells = F.pad(cells, (0, 1, 0, 1), mode="replicate") if strided else cells
        return F.interpolate(
            cells, self.card.preprocessing.size, mode="bicubic", align_corners=strided
        )


def _evidence(maps: Tensor, of_means: Tensor, of_maxima: Tensor) -> Tensor:
    """(h, w): each cell's part in an intermediate head's logit, less the mean part. A maximum counts where it lies.

    The mean is taken off because these stages are active everywhere, which the head's bias cancels.
    """
    flat = maps.flatten(1)
    maxima, places = flat.max(1)
    cells = (of_means @ flat).index_add(0, places, of_maxima * maxima * flat.shape[1])
    return (cells - cells.mean()).view(maps.shape[1:])


def _smoothed(heat: Tensor, side: int) -> Tensor:
    """Averaged over squares of about `side` pixels, so that single cells of a fine map do not outshine a coarse one."""
    reach = side // 2
    for kernel, padding in (((2 * reach + 1, 1), (reach, 0)), ((1, 2 * reach + 1), (0, reach))):
        heat = F.avg_pool2d(heat, kernel, 1, padding, count_include_pad=False)
    return heat
