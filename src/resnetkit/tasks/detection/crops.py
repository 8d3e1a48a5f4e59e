"""Batches for a localizer's second phase: crops at the RPN's best boxes for each image's true classes."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import box_iou

from resnetkit.core.errors import UnreadableImage
from resnetkit.data.dataset import Split
from resnetkit.data.transforms.normalize import Normalize
from resnetkit.data.transforms.preprocess import GREY
from resnetkit.models.detection.localizer import Localizer
from resnetkit.tasks.detection.batches import loaded, sampler_for
from resnetkit.tasks.detection.localization import View, warped
from resnetkit.tasks.detection.losses import FOREGROUND
from resnetkit.tasks.detection.networks import InferenceNetwork
from resnetkit.tasks.detection.resizing import Picture, whole
from resnetkit.tasks.detection.settings import BoxRecipe
from resnetkit.tasks.predictor import TorchModel
from resnetkit.training.job import Job
from resnetkit.training.micro_batches import MicroBatch
from resnetkit.weights.file import Model


class Crops:
    """Each crop of a batch is from another image, since one image's boxes overlap too much to make a batch."""

    def __init__(self, model: Model[Localizer], split: Split, job: Job[BoxRecipe]) -> None:
        assert model.card.detection
        self.model, self.split, self.job, self.settings = model, split, job, model.card.detection
        self.pairs = np.argwhere(split.labels).tolist()  # of an image and one of its classes
        self.batch_size = job.recipe.training.regions
        self.sampler = sampler_for(len(self), self.batch_size, job)
        self.normalize = Normalize(model.card.preprocessing).to(job.runtime.device)
        self.proposals = job.checkpoints.remember("proposals", self._propose)["boxes"]

    def __len__(self) -> int:
        return len(self.pairs)

    def __call__(self, start: int) -> Iterator[list[MicroBatch]]:
        runtime = self.job.runtime
        for micro_batches in loaded(self.sampler, start, self._load, self.job):
            stacked = (
                [runtime.send(np.stack(part)) for part in zip(*micro_batch, strict=True)]
                for micro_batch in micro_batches
            )
            yield [(self.normalize(pixels), *rest) for pixels, *rest in stacked]

    @torch.no_grad()
    def _propose(self) -> dict[str, Tensor]:
        card, runtime = self.model.card, self.job.runtime
        member = InferenceNetwork[Localizer](TorchModel(self.model, runtime), card)
        boxes = torch.zeros(
            len(self), self.settings.proposals, 4
        )  # a row that stays zero is no proposal
        for at in range(runtime.group.rank, len(self), runtime.group.size):
            index, label = self.pairs[at]
            try:
                image = self.split.image(index, card.preprocessing.size)
            except UnreadableImage:
                continue
            with runtime.autocast():
                found, _ = View(
                    member, Picture(image, self.split.original_size(index)), [1]
                ).propose(label)
            boxes[at, : len(found)] = found.cpu()
            self.job.reporter.advance("proposing", at + 1, len(self))
        return {"boxes": runtime.group.sum(boxes)}

    def _load(self, at: int, chances: list[float], mirrored: bool) -> tuple[np.ndarray, ...]:
        """A crop, its label, its box, the nearest true box and its weight. Half of the crops are positive."""
        (index, label), side = self.pairs[at], self.settings.region_size
        objects = self.split.objects[self.split.names[index]]
        true = torch.from_numpy(objects.boxes[objects.counted & (objects.labels == label)])
        regions = torch.cat([self.proposals[at][self.proposals[at].any(1)], true])
        overlaps, nearest = box_iou(regions, true).max(1)
        rows = (
            (overlaps >= FOREGROUND) == (chances[0] < 0.5 or bool(overlaps.min() >= FOREGROUND))
        ).nonzero()[:, 0]
        row = rows[int(chances[1] * len(rows))]
        boxes, weight = np.stack([regions[row], true[nearest[row]]]), 1 / self.batch_size
        try:
            picture = whole(
                self.split.image(index, self.job.recipe.data.size), objects.size, self.model.card
            )
            crop = warped(picture, objects.size, boxes[0], side)
        except UnreadableImage:
            crop, weight = np.full((side, side, 3), GREY, np.uint8), 0
        if mirrored:
            crop, boxes[:, ::2] = crop[:, ::-1], -boxes[:, 2::-2]
        return crop, np.array(label), *boxes, np.array(weight, np.float32)
