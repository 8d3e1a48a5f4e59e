"""Running a classifier's PyTorch weights: its logits, and its class activation maps.

A class activation map (Zhou et al. 2016) shows how much each place of an image counts for a class.

Shapes:
    maps   (channels, h, w): a stage's output for one image
    cells  (h, w): the evidence for a class at each place of those maps
    heat   (1, 1, size, size): the same at each pixel
"""

import copy

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from resnetkit.runtime import Runtime, torch_defaults
from resnetkit.runtime.memory import explaining_out_of_memory
from resnetkit.tasks.classification.predictor import BatchOutputs, Runner
from resnetkit.tasks.features import FeatureExtractor, Features
from resnetkit.weights.file import Model

UNITS_THAT_POOL = ("pooled", "vgg", "anti-aliased")  # the others shrink maps by a stride


class Engine(Runner):
    """A copy of the model's weights as they are now, on the runtime's back end."""

    @torch_defaults()
    @explaining_out_of_memory()
    def __init__(self, model: Model, runtime: Runtime) -> None:
        self.card = model.card
        self.runtime = runtime
        self.threads = runtime.threads
        self.prefetch = runtime.prefetch
        self.extractor = FeatureExtractor(model, runtime)
        self.batch_size = self.extractor.batch_size
        # Nothing is known of the inside of the user's own network.
        self.has_activation_maps = not self.card.has_own_network
        self.embedding_size = None if self.card.has_own_network else self.extractor.width
        self.summary = copy.deepcopy(model.summary).to(runtime.device) if model.summary else None

    def logits(self, pixels: np.ndarray) -> np.ndarray:
        return self._logits(self.extractor.features(pixels))

    def outputs(self, pixels: np.ndarray) -> BatchOutputs:
        features = self.extractor.features(pixels)
        with self.runtime.applied():
            distances = self.summary(features.last).cpu().numpy() if self.summary else None
        embeddings = features.last.cpu().numpy() if self.embedding_size else None
        return BatchOutputs(self._logits(features), embeddings, distances)

    def _logits(self, features: Features) -> np.ndarray:
        return self.extractor.head_logits(features).cpu().numpy().sum(1)

    def activation_map(self, pixels: np.ndarray, label: int) -> np.ndarray:
        head, intermediate = self.extractor.head, self.extractor.intermediate
        with self.runtime.applied():
            stages = self.extractor.stage_maps(np.array([pixels]))
            *earlier, last = [maps[0].to(torch.float32, copy=True) for maps in stages]
        heat = self._enlarge(head.evidence(last, _contrast(head.fc.weight, label)).cpu())
        if intermediate:
            weight = _contrast(intermediate.fc.weight, label).cpu()
            by_stage = weight.split([2 * len(maps) for maps in earlier])
            last_cell_side = self.card.preprocessing.size // last.shape[1]
            for maps, stage_weight in zip(earlier, by_stage, strict=True):
                cells = _intermediate_evidence(maps.cpu(), stage_weight)
                heat += _smooth(self._enlarge(cells), last_cell_side)
        return heat[0, 0].numpy()

    def _enlarge(self, cells: Tensor) -> Tensor:
        """Return the heat of `cells`."""
        heat, size = cells[None, None], self.card.preprocessing.size
        if self.card.spec.unit in UNITS_THAT_POOL:
            return F.interpolate(heat, size, mode="bicubic", align_corners=False)
        # A padded convolution with a stride centres a cell on the top left corner of its square.
        heat = F.pad(heat, (0, 1, 0, 1), mode="replicate")
        return F.interpolate(heat, size, mode="bicubic", align_corners=True)


def _contrast(weight: Tensor, label: int) -> Tensor:
    """Return a layer's weights for `label`, less those of the average class if it has several."""
    return weight[label] - weight.mean(0) if len(weight) > 1 else weight[label]


def _intermediate_evidence(maps: Tensor, weight: Tensor) -> Tensor:
    """Return each cell's part in an intermediate head's logit. A maximum counts where it lies.

    The mean part is taken off, because these stages are active everywhere, which the head's bias
    cancels.
    """
    mean_weight, maximum_weight = weight.chunk(2)
    flat = maps.flatten(1)
    maxima, places = flat.max(1)
    cells = (mean_weight @ flat).index_add(0, places, maximum_weight * maxima * flat.shape[1])
    return (cells - cells.mean()).view(maps.shape[1:])


def _smooth(heat: Tensor, side: int) -> Tensor:
    """Average over squares of about `side`, so that a fine map does not outshine a coarse one."""
    reach = side // 2
    window = 2 * reach + 1
    heat = F.avg_pool2d(heat, (window, 1), 1, (reach, 0), count_include_pad=False)
    return F.avg_pool2d(heat, (1, window), 1, (0, reach), count_include_pad=False)
