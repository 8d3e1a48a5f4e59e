"""Running networks for boxes with PyTorch: on their back end, and for a detector as in appendix B.

Appendix B adds box refinement, multi-scale testing and ensembles. With none of those, one pass here
computes what `Detector.forward` does. Shapes: R regions, K classes.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torchvision.ops import box_area

from resnetkit.backends import choosing
from resnetkit.config.card import Card
from resnetkit.data.transforms.normalize import Normalize
from resnetkit.models.backbone import Backbone
from resnetkit.models.detection import geometry
from resnetkit.models.detection.detector import Detector
from resnetkit.models.detection.pooling import Regions
from resnetkit.runtime import torch_defaults
from resnetkit.runtime.memory import explaining_out_of_memory
from resnetkit.tasks.detection.boxes import ScoredBoxes, scale_between
from resnetkit.tasks.detection.predictor import DetectorPredictor
from resnetkit.tasks.detection.resizing import Picture, input_pixels, size_of
from resnetkit.tasks.predictor import TorchModel, class_columns

BEST_REGION_SIDE = 224 / 600  # at which a region is best seen, as a fraction of the training size
REGIONS_AT_ONCE = 300

NetworkT = TypeVar("NetworkT", bound=nn.Module)


@dataclass(frozen=True)
class ScaledInput:
    """A picture at one scale, ready for a network."""

    inputs: Tensor  # normalised (1, 3, H, W)
    size: Tensor  # (2,): W and H
    box_scale: Tensor  # (4,): the factors that take a box in the original to one in `inputs`


class InferenceNetwork(Generic[NetworkT]):
    """A forward-only copy of one model of an ensemble, on its back end."""

    @torch_defaults()
    @explaining_out_of_memory()
    def __init__(self, member: TorchModel, ensemble_card: Card) -> None:
        self.card = member.card
        self.runtime = member.runtime
        self.columns = class_columns(ensemble_card, member.card)  # its label for each class
        device = self.runtime.device
        backend = choosing.choose(self.runtime)
        self.normalize = Normalize(self.card.preprocessing).to(device)
        self.network: NetworkT = copy.deepcopy(member.model.network)
        self.network.eval().requires_grad_(False).to(device)
        for name in _convolutional_parts(self.network):
            part = self.network.get_submodule(name)
            self.network.set_submodule(name, backend.for_inference(part))

    def inputs(self, pixels: np.ndarray) -> Tensor:
        """Return (N, H, W, 3) as the network's normalised input."""
        return self.normalize(self.runtime.send(pixels)).to(self.runtime.dtype)

    def scaled_input(self, picture: Picture, scale: float) -> ScaledInput:
        pixels = input_pixels(picture, self.card, scale)
        factors = scale_between(picture.size, size_of(pixels)).tolist()
        inputs = self.inputs(pixels[None])
        box_scale = torch.tensor(factors, device=self.runtime.device)
        return ScaledInput(inputs, geometry.input_size(inputs), box_scale)


def _convolutional_parts(module: nn.Module, prefix: str = "") -> list[str]:
    """Return the names of the backbones, and of the 3x3 convolutions outside them."""
    names = []
    for name, part in module.named_children():
        is_3x3 = isinstance(part, nn.Conv2d) and part.kernel_size == (3, 3)
        if is_3x3 or isinstance(part, Backbone):
            names.append(prefix + name)
        else:
            names += _convolutional_parts(part, f"{prefix}{name}.")
    return names


def as_scored_boxes(*columns: Tensor) -> ScoredBoxes:
    """Return boxes, scores, labels and any masks as arrays."""
    return ScoredBoxes(*(column.cpu().numpy() for column in columns))


def mean_of(tensors: Sequence[Tensor]) -> Tensor:
    return torch.stack(list(tensors)).mean(0)


class DetrPredictor(DetectorPredictor):
    """One DETR, whose `forward` does all the work."""

    def __init__(self, model: TorchModel, tiles: int | str) -> None:
        super().__init__([model], tiles)
        self.runtime = model.runtime
        self.member = InferenceNetwork[nn.Module](model, self.card)

    @torch.no_grad()
    def single_pass(self, picture: Picture) -> ScoredBoxes:
        with self.runtime.applied(), self.runtime.autocast():
            scaled = self.member.scaled_input(picture, 1)
            boxes, *other_outputs = self.member.network(scaled.inputs)
            return as_scored_boxes(boxes / scaled.box_scale, *other_outputs)


class RcnnPredictor(DetectorPredictor):
    """One Faster R-CNN, or an ensemble.

    All the members' proposals go to all their classifiers, whose scores and boxes are averaged.
    """

    def __init__(
        self, members: Sequence[TorchModel], tiles: int | str, protocol: str, refined: bool
    ) -> None:
        super().__init__(members, tiles, protocol, refined)
        self.runtime = members[0].runtime
        self.members = [InferenceNetwork[Detector](member, self.card) for member in members]

    @torch.no_grad()
    def single_pass(self, picture: Picture) -> ScoredBoxes:
        first_network = self.members[0].network
        with self.runtime.applied(), self.runtime.autocast():
            views = [DetectorView(member, picture, self.scales) for member in self.members]
            proposals, factors = zip(*(view.propose() for view in views), strict=True)
            score_factors = torch.cat(factors)
            scores, boxes = _classify(views, torch.cat(proposals), score_factors)

            if self.refined:  # each region's best box is classified again, and both rounds vote
                best_boxes = boxes[torch.arange(len(boxes)), scores.argmax(1)]
                refined_scores, refined_boxes = _classify(views, best_boxes, score_factors)
                scores = torch.cat([scores, refined_scores])
                boxes = torch.cat([boxes, refined_boxes])

            boxes, scores, labels = first_network.select(scores, boxes, self.refined)
            if first_network.mask_head is None:
                return as_scored_boxes(boxes, scores, labels)
            masks = mean_of([view.masks(boxes, labels) for view in views])
            return as_scored_boxes(boxes, scores, labels, masks)


class DetectorView:
    """One detector's maps of one picture, at each scale.

    Its methods take and return boxes in the original's pixels, and the ensemble's labels. Only the
    regions' features use more than the training scale.
    """

    def __init__(
        self, member: InferenceNetwork[Detector], picture: Picture, scales: Sequence[float]
    ) -> None:
        self.network = member.network
        self.columns = member.columns
        self.best_region_side = BEST_REGION_SIDE * member.card.preprocessing.size
        self.inputs_by_scale = [member.scaled_input(picture, scale) for scale in scales]
        self.maps_by_scale = [
            self.network.feature_maps(scaled.inputs) for scaled in self.inputs_by_scale
        ]
        training_scale = scales.index(1)
        self.input = self.inputs_by_scale[training_scale]
        self.maps = self.maps_by_scale[training_scale]

    def propose(self) -> tuple[Tensor, Tensor]:
        """Return the proposals (R, 4), and the factor (R, 1) for the scores of each."""
        proposals, score_factors = self.network.propose(self.maps, self.input.size)
        return proposals / self.input.box_scale, score_factors

    def predict_boxes(self, regions: Tensor) -> tuple[Tensor, Tensor]:
        """Return the scores (R, K) and boxes (R, K, 4) for the regions."""
        features = torch.cat([self.features(chunk) for chunk in regions.split(REGIONS_AT_ONCE)])
        scaled_regions = regions * self.input.box_scale
        scores, boxes = self.network.predict_boxes(features, scaled_regions, self.input.size)
        return scores[:, self.columns], boxes[:, self.columns] / self.input.box_scale

    def masks(self, boxes: Tensor, labels: Tensor) -> Tensor:
        """Return the probabilities (R, 28, 28) of each box's mask."""
        columns = torch.as_tensor(self.columns, device=labels.device)[labels]
        regions = Regions.in_one_image(boxes * self.input.box_scale)
        return self.network.mask_logits(self.maps, regions, columns).sigmoid()

    def features(self, regions: Tensor) -> Tensor:
        """Return each region's features, by maxout over the two scales around its best one."""
        if len(self.inputs_by_scale) == 1:
            return self.features_at(0, regions)
        best_scale = self.best_region_side / box_area(regions).sqrt()
        inner_scales = torch.stack([scaled.box_scale[0] for scaled in self.inputs_by_scale[1:-1]])
        lower = (inner_scales <= best_scale[:, None]).sum(1)  # the index of the lower of the two

        rows_by_scale = []
        features = []
        for index in range(len(self.inputs_by_scale)):
            rows = ((lower == index) | (lower + 1 == index)).nonzero()[:, 0]
            if len(rows):
                rows_by_scale.append(rows)
                features.append(self.features_at(index, regions[rows]))
        by_region = torch.cat(features)[torch.cat(rows_by_scale).argsort()]
        return by_region.unflatten(0, (-1, 2)).amax(1)

    def features_at(self, scale_index: int, regions: Tensor) -> Tensor:
        scaled = self.inputs_by_scale[scale_index]
        return self.network.region_features(
            self.maps_by_scale[scale_index],
            Regions.in_one_image(regions * scaled.box_scale),
            scaled.size[None],
        )


def _classify(
    views: Sequence[DetectorView], regions: Tensor, score_factors: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the ensemble's scores (R, K) and boxes (R, K, 4) for the regions."""
    scores, boxes = zip(*(view.predict_boxes(regions) for view in views), strict=True)
    return mean_of(scores) * score_factors, mean_of(boxes)
