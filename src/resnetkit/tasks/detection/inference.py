"""Running detectors, with appendix B's box refinement, multi-scale testing and ensembles."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torchvision.ops import box_area

from resnetkit.models.detection.detector import Detector, corner_of, in_first
from resnetkit.tasks.detection.found import Found
from resnetkit.tasks.detection.networks import InferenceNetwork, as_arrays
from resnetkit.tasks.detection.predictor import DetectorPredictor
from resnetkit.tasks.detection.resizing import Picture
from resnetkit.tasks.predictor import TorchModel

VOTING = 0.5  # the IoU at which boxes vote, with box refinement
CANONICAL = 224 / 600  # the side at which a region is best seen, as a share of the training size
REGIONS_AT_ONCE = 300


class _View:
    """One model's maps of one image. Its methods take and give boxes in the original's pixels."""

    def __init__(
        self, member: InferenceNetwork[Detector], picture: Picture, scales: Sequence[float]
    ) -> None:
        self.network, self.columns = member.network, member.columns
        inputs, factors = zip(*(member.scaled(picture, scale) for scale in scales), strict=True)
        self.maps, self.corners = (
            [self.network.maps(own) for own in inputs],
            [corner_of(own) for own in inputs],
        )
        self.factors, self.usual = (
            torch.stack(factors),
            scales.index(1),
        )  # `usual` is the training scale
        self.canonical = CANONICAL * member.card.preprocessing.size

    def propose(self) -> tuple[Tensor, Tensor]:
        regions, weights = self.network.propose(self.maps[self.usual], self.corners[self.usual])
        return regions / self.factors[self.usual], weights

    def predict_boxes(self, regions: Tensor) -> tuple[Tensor, Tensor]:
        factor = self.factors[self.usual]
        features = torch.cat([self._features(some) for some in regions.split(REGIONS_AT_ONCE)])
        scores, boxes = self.network.predict_boxes(
            features, regions * factor, self.corners[self.usual]
        )
        return scores[:, self.columns], boxes[:, self.columns] / factor

    def masks(self, boxes: Tensor, labels: Tensor) -> Tensor:
        own = torch.as_tensor(self.columns, device=labels.device)[labels]
        scaled = boxes * self.factors[self.usual]
        return self.network.masks(self.maps[self.usual], scaled, in_first(boxes), own).sigmoid()

    def _features(self, regions: Tensor) -> Tensor:
        """Maxout over the two neighbouring scales between which each region has its canonical side."""
        if len(self.maps) == 1:
            return self._at(0, regions)
        wanted = self.canonical / box_area(regions).sqrt()
        lower = (self.factors[1:-1, 0] <= wanted[:, None]).sum(1)
        pairs = [
            ((lower == level) | (lower == level - 1)).nonzero()[:, 0]
            for level in range(len(self.maps))
        ]
        seen = torch.cat(
            [self._at(level, regions[rows]) for level, rows in enumerate(pairs) if len(rows)]
        )
        return seen[torch.cat(pairs).argsort()].unflatten(0, (-1, 2)).amax(1)

    def _at(self, level: int, regions: Tensor) -> Tensor:
        scaled = regions * self.factors[level]
        return self.network.region_features(
            self.maps[level], scaled, in_first(regions), self.corners[level][None]
        )


class Detectors(DetectorPredictor):
    """The union of all members' proposals goes to all their classifiers, whose scores and boxes are averaged."""

    def __init__(
        self, members: Sequence[TorchModel], tiles: int | str, protocol: str, refined: bool
    ) -> None:
        super().__init__(members, tiles, protocol, refined)
        self.runtime = members[0].runtime
        self.members = [InferenceNetwork[Detector](member, self.card) for member in members]

    @torch.no_grad()
    def find(self, picture: Picture) -> Found:
        with self.runtime.applied(), self.runtime.autocast():
            views = [_View(member, picture, self.scales) for member in self.members]
            regions, weights = map(torch.cat, zip(*(view.propose() for view in views), strict=True))
            scores, boxes = _mean_boxes(views, regions, weights)
            if self.refined:
                again = _mean_boxes(
                    views, boxes[torch.arange(len(boxes)), scores.argmax(1)], weights
                )
                scores, boxes = torch.cat([scores, again[0]]), torch.cat([boxes, again[1]])
            found = list(views[0].network.select(scores, boxes, VOTING if self.refined else None))
            if views[0].network.mask_head:
                found.append(
                    torch.stack([view.masks(found[0], found[2]) for view in views]).mean(0)
                )
        return Found(*as_arrays(*found))


def _mean_boxes(views: Sequence[_View], regions: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    scores, boxes = zip(*(view.predict_boxes(regions) for view in views), strict=True)
    return torch.stack(scores).mean(0) * weights, torch.stack(boxes).mean(0)
