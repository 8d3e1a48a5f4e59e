"""Fine-tuning a DETR with its networks frozen.

The training images and some mosaics of them are read twice. The first pass gives each query's
features, for the fit probe. The second crops the objects and the boxes that this probe proposes,
for the class probe and any mask head. `models.detection.detr.ProbedDetr` has the parts.
"""

import functools
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import box_area, box_iou

from resnetkit.config.recipes import OptimizerSettings
from resnetkit.core.progress import Reporter
from resnetkit.data import masks, splitting
from resnetkit.data.dataset import Split
from resnetkit.data.objects import Objects
from resnetkit.models.detection import geometry
from resnetkit.models.detection.detr import ProbedDetr, Queries
from resnetkit.models.detection.heads import MASK_SIDE, MaskHead
from resnetkit.runtime import Runtime
from resnetkit.tasks.criteria import BinaryCrossEntropy, Criterion, CrossEntropy
from resnetkit.tasks.detection import mosaics
from resnetkit.tasks.detection.inference import DetrPredictor, ScaledInput
from resnetkit.tasks.detection.recipes import BoxRecipe
from resnetkit.tasks.detection.resizing import Picture
from resnetkit.tasks.evaluation import Codec, PerImage, run_over
from resnetkit.tasks.predictor import OFF, Batch, TorchModel
from resnetkit.tasks.probe import LinearLayer, LogisticRegressions, Scaler
from resnetkit.tasks.splits import fixed_sample
from resnetkit.training import loop
from resnetkit.training.checkpoints import Tensors
from resnetkit.training.job import Job
from resnetkit.weights.file import Model, pack_json, unpack_json

POSITIVE_IOU = 0.5  # from which a box shows an object. It is also the lowest that mAP counts.
BACKGROUND_IOU = 0.3  # under which it shows none
BACKGROUND_CROPS = 2  # in an image, for each of its objects
MOST_IMAGES = 5000  # whose queries are kept in memory
MOST_MASKED_OBJECTS = 750  # whose crops' maps are

PROBE_OPTIMIZER = OptimizerSettings(kind="adamw", lr=0.1, weight_decay=0)


def fit_of(ious: Tensor) -> Tensor:
    """Return about the fraction of mAP's thresholds that boxes with these IoUs pass."""
    return ((ious - POSITIVE_IOU) / (1 - POSITIVE_IOU)).clamp(min=0)


# Passes over the images


def _encode(results: list[Tensors]) -> bytes:
    tensors: Tensors = {}
    for position, result in enumerate(results):
        tensors |= {f"{position}/{name}": tensor.clone() for name, tensor in result.items()}
    return safetensors.torch.save(tensors)


def _decode(content: bytes) -> list[Tensors]:
    results: dict[int, Tensors] = defaultdict(dict)
    for key, tensor in safetensors.torch.load(content).items():
        position, name = key.split("/")
        results[int(position)][name] = tensor
    return [results[position] for position in sorted(results)]


class Reader:
    """Shows images to a forward-only copy of a DETR, as prediction does."""

    def __init__(self, model: Model[Any], runtime: Runtime, reporter: Reporter) -> None:
        self.predictor = DetrPredictor(TorchModel(model, runtime), OFF)
        self.network: Any = self.predictor.member.network
        self.runtime = runtime
        self.reporter = reporter

    def read(
        self, split: Split, stage: str, describe: Callable[[str, ScaledInput], Tensors]
    ) -> PerImage[Tensors]:
        """Return what `describe` makes of each image's name and input, on the CPU."""

        @torch.no_grad()
        def process(batch: Batch[Picture]) -> list[Tensors]:
            results = []
            for index, picture in zip(batch.indices, batch.prepared, strict=True):
                with self.runtime.applied(), self.runtime.autocast():
                    scaled = self.predictor.member.scaled_input(picture, 1)
                    result = describe(split.names[index], scaled)
                results.append({name: value.cpu().contiguous() for name, value in result.items()})
            return results

        codec, group = Codec(_encode, _decode), self.runtime.group
        return run_over(split, self.predictor, process, codec, group, self.reporter, stage)


def joined(results: Sequence[Tensors]) -> Tensors:
    """Return the rows of all the images, one after another."""
    return {name: torch.cat([result[name] for result in results]) for name in results[0]}


def counted_boxes(truth: Objects) -> Tensor:
    return torch.from_numpy(truth.boxes[truth.counted]).float()


def _best_matches(boxes: Tensor, truth: Objects) -> tuple[Tensor, Tensor]:
    """Return each box's highest IoU with an object that counts, and that object's index.

    A box that shows none of those, and lies mostly in a crowd or a difficult object, gets NaN. It
    is then neither an object nor background.
    """
    true_boxes = torch.from_numpy(truth.boxes).float()
    counted = torch.from_numpy(truth.counted)
    ious = F.pad(box_iou(boxes, true_boxes) * counted, (0, 1))  # the image may have no objects
    best_ious, objects = ious.max(1)
    ignored_areas = geometry.intersection_areas(boxes[:, None], true_boxes[~counted])
    is_in_ignored = (ignored_areas > box_area(boxes)[:, None] / 2).any(1)
    return best_ious.masked_fill(is_in_ignored & (best_ious < POSITIVE_IOU), torch.nan), objects


# Fitting


def train(model: Model[ProbedDetr], split: Split, job: Job[BoxRecipe]) -> float:
    """Fit the model's probes and any mask head in place. Return the images read in a second."""
    job.forecast.omit()  # the phases' steps are the least of the work
    split = split.uncached()
    if len(split) > MOST_IMAGES:
        split = split.where(splitting.sample(split, MOST_IMAGES / len(split), job.recipe.seed))
        job.reporter.note(f"A DETR is fitted to a sample of {len(split):,} of the images.")
    network = model.network
    assert network.settings.transformer
    reader = Reader(model, job.runtime, job.reporter)
    query_count = network.settings.transformer.queries
    shown = mosaics.added_to(split, job.recipe.data.size, query_count, job.recipe.seed)

    queries, unreadable = _remembered("queries", job, lambda: _read_queries(reader, shown))
    shown = shown.where(~shown.among(unreadable))
    is_known = ~queries["fits"].isnan()
    features, fits = queries["features"][is_known], queries["fits"][is_known]
    _fit_probe(network.fit_probe, FIT_PROBE, features, fits[:, None], job)

    readable = split.where(~split.among(unreadable))
    masked_names = _images_for_masks(readable) if network.mask_head is not None else set()
    read_crops = functools.partial(_read_crops, reader, network, shown, queries, masked_names)
    crops, later_unreadable = _remembered("crops", job, read_crops)
    unreadable |= later_unreadable
    job.unreadable |= {name: unreadable[name] for name in split.names if name in unreadable}
    if network.mask_head is not None:
        _train_mask_head(network.mask_head, crops["maps"], crops["masks"], job)
    _fit_probe(network.class_probe, CLASS_PROBE, crops["pooled"], crops["labels"], job)
    return len(readable) / float(queries["seconds"] + crops["seconds"])


def _remembered(
    name: str, job: Job[BoxRecipe], read: Callable[[], PerImage[Tensors]]
) -> tuple[Tensors, dict[str, str]]:
    """Return the rows of a pass, which a resumed run does not repeat, and its unreadable images."""

    def compute() -> Tensors:
        started = time.perf_counter()
        per_image = read()
        return joined(per_image.results) | {
            "unreadable": pack_json(per_image.unreadable),
            "seconds": torch.tensor(time.perf_counter() - started),
        }

    tensors = job.checkpoints.remember(name, compute)
    return tensors, unpack_json(tensors["unreadable"], dict[str, str])


def _read_queries(reader: Reader, split: Split) -> PerImage[Tensors]:
    """Return each image's row of `features` (Q, F), `boxes` (Q, 4) in the input, and `fits`."""

    def describe(name: str, scaled: ScaledInput) -> Tensors:
        queries = reader.network.queries_with_contents(scaled.inputs)
        ious, _ = _best_matches((queries.boxes / scaled.box_scale).cpu(), split.objects[name])
        return {
            "features": queries.features.half()[None],
            "boxes": queries.boxes[None],
            "fits": fit_of(ious)[None],
        }

    return reader.read(split, "boxes of train", describe)


def _read_crops(
    reader: Reader, network: ProbedDetr, split: Split, queries: Tensors, masked_names: set[str]
) -> PerImage[Tensors]:
    """Return the `pooled` features and `labels` of crops, and some objects' `maps` and `masks`."""
    row_of = {name: row for row, name in enumerate(split.names)}
    background = network.class_probe.out_features - 1

    def describe(name: str, scaled: ScaledInput) -> Tensors:
        truth, device = split.objects[name], scaled.inputs.device
        features, boxes = (queries[key][row_of[name]].to(device) for key in ("features", "boxes"))
        proposals, _ = network.propose(Queries(features.float(), boxes))
        boxes, objects = boxes_to_crop((proposals / scaled.box_scale).cpu(), truth)
        # The network takes no empty batch, as an image that is all crowds would give it.
        cropped = boxes.to(device) * scaled.box_scale if len(boxes) else proposals[:1]
        crops = reader.network.crops(scaled.inputs, cropped)

        labels = torch.from_numpy(np.append(truth.labels, background))[objects]
        masked_rows = (objects >= 0).nonzero()[:, 0].tolist() if name in masked_names else []
        true_masks = np.zeros((len(masked_rows), MASK_SIDE, MASK_SIDE), np.uint8)
        for position, row in enumerate(masked_rows):
            patch = masks.patch(truth, int(objects[row]), boxes[row].numpy(), 2 * MASK_SIDE)
            true_masks[position] = np.asarray(patch.reduce(2))
        return {
            "pooled": crops.pooled[: len(labels)].half(),
            "labels": labels,
            "maps": crops.maps.cpu()[masked_rows].half(),
            "masks": torch.from_numpy(true_masks),
        }

    return reader.read(split, "crops of train", describe)


def _images_for_masks(split: Split) -> set[str]:
    """Return the names of the images that train the mask head."""
    with_objects = split.where(~split.has_no_class())
    objects = sum(int(split.objects[name].counted.sum()) for name in with_objects.names)
    count = max(1, len(with_objects) * MOST_MASKED_OBJECTS // objects)
    return set(with_objects.where(fixed_sample(with_objects, count)).names)


def boxes_to_crop(proposals: Tensor, truth: Objects) -> tuple[Tensor, Tensor]:
    """Return the boxes that teach the classes, and each one's object, or -1 for the background.

    They are the true boxes, the proposals that show an object, and the best of those that do not.
    """
    boxes = torch.cat([counted_boxes(truth), proposals])
    ious, objects = _best_matches(boxes, truth)
    is_object = ious >= POSITIVE_IOU
    is_background = ious < BACKGROUND_IOU
    is_background &= is_background.cumsum(0) <= BACKGROUND_CROPS * max(1, truth.counted.sum())
    is_used = is_object | is_background
    return boxes[is_used], objects.masked_fill(is_background, -1)[is_used]


class _FitCriterion(BinaryCrossEntropy):
    """A box's fit is answered wrongly if it is put on the other side of a half."""

    def wrong(self, logits: Tensor, labels: Tensor) -> Tensor:
        return super().wrong(logits, labels > 0.5)


@dataclass(frozen=True)
class _ProbeSettings:
    phase: str
    criterion: Criterion
    batch_size: int
    decay: float  # the weights' penalty, beside the summed loss and for features of unit length


FIT_PROBE = _ProbeSettings("fit", _FitCriterion(), batch_size=2048, decay=0.2)
# Reports draw the curves of the phase that is named "network".
CLASS_PROBE = _ProbeSettings("network", CrossEntropy(), batch_size=512, decay=0.01)


class _Correction(LogisticRegressions):
    """A regression whose logits are added to those of a probe as it was.

    Its penalty then draws the sum towards that probe, so a run that goes on keeps what it knew.
    """

    def __init__(
        self, probe: nn.Linear, settings: _ProbeSettings, features: Tensor, batch_size: int
    ) -> None:
        scaler = Scaler.fit(features, standardise=True, correction=0)
        penalty = settings.decay / len(features)
        super().__init__(scaler, settings.criterion, probe.out_features, 0, penalty, batch_size)
        self.probe = probe.requires_grad_(False)

    def logits(self, features: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            return super().logits(features) + self.probe(features.float())[:, None]

    def layer(self) -> LinearLayer:
        change = super().layer()
        return LinearLayer(self.probe.weight + change.weight, self.probe.bias + change.bias)


def _fit_probe(
    probe: nn.Linear,
    settings: _ProbeSettings,
    features: Tensor,
    targets: Tensor,
    job: Job[BoxRecipe],
) -> None:
    """Fit `probe` in place, to a target for each row of `features`."""
    rows = len(features)
    batch_size = max(min(settings.batch_size, rows), 2 * job.runtime.group.size)
    correction = _Correction(probe, settings, features, batch_size).to(job.runtime.device)
    columns = [features, targets, torch.ones(rows), torch.full((rows,), -1)]  # no weights or folds
    schedule = job.recipe.schedule
    loop.train_on_rows(
        settings.phase, correction, columns, batch_size, PROBE_OPTIMIZER, schedule, job
    )
    correction.requires_grad_(False).layer().copy_to(probe)


class _MaskLoss(nn.Module):
    """Trains a mask head on crops' maps. The error is the fraction of pixels that are wrong."""

    def __init__(self, head: MaskHead, batch_size: int) -> None:
        super().__init__()
        self.head = head
        self.pixels = batch_size * MASK_SIDE**2

    def forward(self, maps: Tensor, true_masks: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.head(maps.float().contiguous(memory_format=torch.channels_last))[:, 0].float()
        targets = true_masks / 255
        loss = F.binary_cross_entropy_with_logits(logits, targets, reduction="sum")
        wrong = (logits > 0) != (targets > 0.5)
        return loss / self.pixels, wrong.sum() / self.pixels


def _train_mask_head(head: MaskHead, maps: Tensor, true_masks: Tensor, job: Job[BoxRecipe]) -> None:
    recipe = job.recipe
    batch_size = recipe.data.batch_size
    objective = _MaskLoss(head, batch_size)
    columns = [maps, true_masks]
    loop.train_on_rows(
        "masks", objective, columns, batch_size, recipe.optimizer, recipe.schedule, job
    )
