"""The features of a frozen classification network: computing them, for a batch or a whole split.

Shapes:
    pixels   (N, H, W, 3), on the scale 0 to 255
    maps     (N, channels, h, w): a stage's output
    last     (N, width): the last stage's maps, pooled. The last layer takes them.
    earlier  (N, 2 * channels of all other stages): each one's means, then its maxima.
             An intermediate head takes them.
    logits   (N, heads, classes). A model's logits are the sum over its heads.
"""

import collections
import copy
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from resnetkit.backends import choosing
from resnetkit.backends.protocol import Backend
from resnetkit.core.progress import Reporter
from resnetkit.data.dataset import Split
from resnetkit.data.transforms.normalize import Normalize
from resnetkit.data.transforms.preprocess import fit
from resnetkit.models.heads import IntermediateHead
from resnetkit.models.network import Network
from resnetkit.models.own_network import OwnNetwork
from resnetkit.runtime import Runtime, torch_defaults
from resnetkit.runtime.memory import explaining_out_of_memory, run_in_halves_if_needed
from resnetkit.tasks.evaluation import AS_ARRAY, run_over
from resnetkit.tasks.predictor import Batch, ImageLoader, IndexedImages, images_per_batch
from resnetkit.training.checkpoints import Checkpoints
from resnetkit.weights.file import Model, pack_json, unpack_json


@dataclass(frozen=True)
class Features:
    """The pooled features of some images. `earlier` has no columns if they were not asked for."""

    last: Tensor
    earlier: Tensor
    earlier_channels: tuple[int, ...]  # of each stage in `earlier`

    def of_earlier_stage(self, index: int) -> tuple[Tensor, Tensor]:
        """Return one stage's means and maxima. The stage before the last has the index -1."""
        widths = [2 * channels for channels in self.earlier_channels]
        means, maxima = self.earlier.split(widths, dim=1)[index].chunk(2, dim=1)
        return means, maxima

    def of_all_stages(self) -> Tensor:
        """Return `last` and `earlier` side by side."""
        return torch.cat([self.last, self.earlier], dim=1)


class FeatureExtractor(ImageLoader[np.ndarray]):
    """A forward-only copy of a model on its back end, which loads images as the card says.

    It pools the earlier stages if `earlier_stages` is set, or the model has a head on them.
    """

    @torch_defaults()
    @explaining_out_of_memory()
    def __init__(self, model: Model, runtime: Runtime, earlier_stages: bool = False) -> None:
        network = model.network
        self.card = model.card
        self.runtime = runtime
        self.width: int = network.head.fc.in_features
        self.earlier_channels: tuple[int, ...] = ()
        if earlier_stages or network.intermediate:
            self.earlier_channels = tuple(network.channels[:-1])

        self.head = copy.deepcopy(network.head).requires_grad_(False).to(runtime.device)
        self.intermediate = copy.deepcopy(network.intermediate)
        if self.intermediate:
            self.intermediate.requires_grad_(False).to(runtime.device)
        self._normalize = Normalize(self.card.preprocessing, model.mean_image).to(runtime.device)
        backend = choosing.choose(runtime)
        self._segments: list[Callable[[Tensor], Tensor]]
        if isinstance(network, OwnNetwork):
            self._segments = [_forward_only(network, backend, runtime)]
        else:
            segments = _cut_after_stages(network, len(self.earlier_channels))
            self._segments = [backend.for_inference(segment) for segment in segments]

        self.only_preprocessing = self.card.preprocessing
        self.threads = runtime.threads
        self.prefetch = runtime.prefetch
        self.batch_size = images_per_batch(
            self.card.preprocessing.size, runtime.accelerated, backend.batch_multiple
        )

    def prepare(self, images: IndexedImages, index: int) -> np.ndarray:
        preprocessing = self.card.preprocessing
        return fit(images.image(index, preprocessing.short_side), preprocessing)

    def from_pixels(self, pixels: np.ndarray) -> np.ndarray:
        return pixels

    @torch.no_grad()
    def stage_maps(self, pixels: np.ndarray | Tensor) -> Iterator[Tensor]:
        """Yield the maps of each earlier stage that is pooled, and then those of the last.

        A back end may write one stage's maps over those before, so use each before taking the
        next. Call this under `runtime.applied()`.
        """
        maps = self._normalize(self.runtime.send(pixels)).to(self.runtime.dtype)
        for segment in self._segments:
            maps = segment(maps)
            yield maps

    def maps(self, pixels: np.ndarray | Tensor) -> Tensor:
        """Return the last stage's maps, on the device. The mirror image plays no part."""

        def last_maps(part: Tensor) -> list[Tensor]:
            return list(collections.deque(self.stage_maps(part), maxlen=1))

        with self.runtime.applied():
            return run_in_halves_if_needed(last_maps, self.runtime.send(pixels))[0]

    def features(self, pixels: np.ndarray) -> Features:
        """Return the features, on the device, averaged with the mirror's if the card says so."""
        with self.runtime.applied():
            on_device = self.runtime.send(pixels)
            last, earlier = run_in_halves_if_needed(self._pool, on_device)
            if self.card.preprocessing.mirror:
                mirrored_last, mirrored_earlier = run_in_halves_if_needed(
                    self._pool, on_device.flip(2)
                )
                last = (last + mirrored_last) / 2
                earlier = (earlier + mirrored_earlier) / 2
        return Features(last, earlier, self.earlier_channels)

    def head_logits(self, features: Features) -> Tensor:
        """Return the logits of each of the model's heads, on the device."""
        with self.runtime.applied():
            logits = [self.head.fc(features.last)]
            if self.intermediate:
                logits.append(self.intermediate.fc(features.earlier))
            return torch.stack(logits, dim=1)

    def _pool(self, pixels: Tensor) -> list[Tensor]:
        """Return `last` and `earlier`."""
        stages = self.stage_maps(pixels)
        earlier = [IntermediateHead.pool(next(stages)) for _ in self.earlier_channels]
        last = self.head.pool(next(stages))
        return [last, torch.cat(earlier, dim=1) if earlier else last[:, :0]]


def _forward_only(
    network: OwnNetwork, backend: Backend, runtime: Runtime
) -> Callable[[Tensor], Tensor]:
    """Return what runs a copy of the user's network, whose layers cannot be folded or cast."""
    module = backend.for_training(runtime.place(copy.deepcopy(network)).eval())

    def forward(inputs: Tensor) -> Tensor:
        with runtime.autocast():
            return module(inputs.float())

    return forward


def _cut_after_stages(network: Network, stages: int) -> list[nn.Sequential]:
    """Return the layers before the head, cut after each of the first `stages` stages."""
    layers = [network.stem, *network.stages]
    cuts = [0, *range(2, stages + 2), len(layers)]
    return [nn.Sequential(*layers[start:end]) for start, end in itertools.pairwise(cuts)]


# Whole splits


@dataclass(frozen=True)
class SplitFeatures:
    """The features of a split's images, on the CPU."""

    split: Split  # the readable images
    features: Features
    unreadable: dict[str, str]  # why each of the others cannot be read

    def last_only(self) -> "SplitFeatures":
        """Return a copy without the earlier stages' features, which lets their memory go."""
        last = self.features.last.contiguous()
        return replace(self, features=Features(last, last[:, :0], ()))


@dataclass(frozen=True)
class SplitLogits:
    """Each head's logits for a split's images, with the last layer's input, on the CPU."""

    split: Split  # the readable images
    last: Tensor
    logits: Tensor
    unreadable: dict[str, str]  # why each of the others cannot be read


@dataclass(frozen=True)
class FeatureCache:
    """A file among a run's checkpoints, which spares a resumed run one pass over the images."""

    checkpoints: Checkpoints
    name: str


def read_features(
    extractor: FeatureExtractor,
    split: Split,
    reporter: Reporter,
    progress_label: str,
    cache: FeatureCache | None = None,
    half: bool = False,
) -> SplitFeatures:
    """Return the features of every image of `split`, in half precision if `half` is set.

    `progress_label` is the stage that the progress shows.
    """

    def to_rows(features: Features) -> Tensor:
        rows = features.of_all_stages()
        return (rows.half() if half else rows).nan_to_num()  # a diverged network may overflow

    rows = _read_rows(extractor, split, to_rows, reporter, progress_label, cache)
    last, earlier = rows.values.tensor_split([extractor.width], dim=1)
    features = Features(last, earlier, extractor.earlier_channels)
    return SplitFeatures(rows.split, features, rows.unreadable)


def read_logits(
    extractor: FeatureExtractor,
    split: Split,
    reporter: Reporter,
    progress_label: str,
    cache: FeatureCache | None = None,
) -> SplitLogits:
    """Return each head's logits for every image of `split`."""

    def to_rows(features: Features) -> Tensor:
        return torch.cat([features.last, extractor.head_logits(features).flatten(1)], dim=1)

    rows = _read_rows(extractor, split, to_rows, reporter, progress_label, cache)
    last, logits = rows.values.tensor_split([extractor.width], dim=1)
    logits = logits.unflatten(1, (-1, len(extractor.card.classes)))
    return SplitLogits(rows.split, last, logits, rows.unreadable)


@dataclass(frozen=True)
class _Rows:
    """One row for each readable image: the form in which processes and the cache hold results."""

    split: Split
    values: Tensor
    unreadable: dict[str, str]


def _read_rows(
    extractor: FeatureExtractor,
    split: Split,
    to_rows: Callable[[Features], Tensor],
    reporter: Reporter,
    progress_label: str,
    cache: FeatureCache | None,
) -> _Rows:
    def process(batch: Batch[np.ndarray]) -> list[np.ndarray]:
        features = extractor.features(np.stack(batch.prepared))
        return list(to_rows(features).cpu().numpy())

    def compute() -> dict[str, Tensor]:
        group = extractor.runtime.group
        per_image = run_over(split, extractor, process, AS_ARRAY, group, reporter, progress_label)
        values = torch.from_numpy(np.array(per_image.results))
        return {"values": values, "unreadable": pack_json(per_image.unreadable)}

    tensors = cache.checkpoints.remember(cache.name, compute) if cache else compute()
    unreadable = unpack_json(tensors["unreadable"], dict[str, str])
    return _Rows(split.where(~split.among(unreadable)), tensors["values"], unreadable)
