"""From a checkpoint to the tensors of one of our networks, and from those and a card to a model."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from resnetkit.config.architectures import Architecture
from resnetkit.config.card import MAX_CLASSES, Card, Preprocessing
from resnetkit.core.errors import ResnetkitError, counted, listing
from resnetkit.core.progress import Reporter
from resnetkit.models.network import meta_network
from resnetkit.weights import file, identification, key_names, last_layer, selection
from resnetkit.weights.backbones import Backbone
from resnetkit.weights.checkpoint import Checkpoint

LUMA = (
    0.299,
    0.587,
    0.114,
)  # the shares of red, green and blue in grey, as Pillow and torchvision have them
SIGMOID_TASK = "multilabel"  # the task of a card whose classes are scored one by one
FIRST_CONVOLUTIONS = ("conv1.weight", "conv1.0.weight")


@dataclass(frozen=True)
class Weights:
    source: str
    spec: Architecture
    tensors: dict[str, Tensor]  # under torchvision's names; without a last layer, `fc` has no rows
    grey: bool  # whether the network was trained on one channel
    our_names: bool  # whether the file has the key names of `resnetkit.network`
    prefix: str  # of the backbone's names in the file
    no_last_layer: str | None = (
        None  # why, as the rest of a sentence that starts with the file's name
    )
    projection: Tensor | None = None  # as in `file.Model`

    @property
    def outputs(self) -> int:
        return len(self.tensors["fc.weight"])

    def without_last_layer(self) -> "Weights":
        return replace(
            self,
            tensors=self.tensors | {key: self.tensors[key][:0] for key in ("fc.weight", "fc.bias")},
        )

    def with_zero_logit_first(self) -> "Weights":
        """The softmax of (0, z) is (1 - sigmoid(z), sigmoid(z)), so one logit can stand for two classes."""
        head = {key: self.tensors[key] for key in ("fc.weight", "fc.bias")}
        head = {key: torch.cat([torch.zeros_like(tensor), tensor]) for key, tensor in head.items()}
        return replace(self, tensors=self.tensors | head)


def extract(
    checkpoint: Checkpoint,
    reporter: Reporter,
    spec: Architecture | None = None,
    prefix: str | None = None,
    classes: int | None = None,
) -> Weights:
    """`spec`, `prefix` and the number of `classes` are what the user said, if anything."""
    selected = selection.select(
        checkpoint, prefix, lambda one: not spec or identification.fits(one, spec), reporter
    )
    if spec and spec.head != "attention":
        selected = replace(selected, backbone=selected.backbone.without_attention())
    backbone, grey = _for_rgb(selected.backbone, checkpoint.source)
    if "bn1.weight" in backbone.tensors and "bn1.running_mean" not in backbone.tensors:
        raise ResnetkitError(
            f"{checkpoint.source} has no BatchNorm statistics. Either its layers are GroupNorm, which resnetkit does "
            "not have, or only the parameters were saved: save `model.state_dict()`."
        )
    if grey:
        reporter.note(
            f"{checkpoint.source} is for grey images. Its first layer now takes RGB, and makes that grey."
        )
    spec = spec or identification.identify(backbone, checkpoint, reporter)
    features = meta_network(replace(spec, blocks=(1,) * len(spec.blocks)), 1).head.fc.in_features
    no_rows = {"fc.weight": torch.zeros(0, features), "fc.bias": torch.zeros(0)}
    weights = Weights(
        checkpoint.source, spec, backbone.tensors | no_rows, grey, backbone.ours, backbone.prefix
    )
    if not identification.fits(backbone, spec):
        _explain_misfit(weights, backbone)
    try:
        head = last_layer.find(selected, features, classes)
    except last_layer.NoLastLayer as reason:
        return replace(
            weights,
            no_last_layer=str(reason),
            projection=last_layer.clip_projection(selected, classes),
        )
    if len(head.weight) > MAX_CLASSES:
        raise ResnetkitError(
            f"{checkpoint.source} has {len(head.weight):,} classes, and the limit is {MAX_CLASSES:,}."
        )
    if unused := [
        key for key in selected.others if key not in (f"{head.name}.weight", f"{head.name}.bias")
    ]:
        reporter.note(
            f"The last layer is '{head.name}'. Left out {counted(len(unused), 'tensor')}: {listing(unused, 3)}."
        )
    return replace(
        weights, tensors=backbone.tensors | {"fc.weight": head.weight, "fc.bias": head.bias}
    )


def _explain_misfit(weights: Weights, backbone: Backbone) -> None:
    """Loading the tensors raises an error that says which of them differ."""
    try:
        as_model(weights, (), Preprocessing(size=weights.spec.input_size), "")
    except ResnetkitError as error:
        names = identification.fitting_names(backbone)
        remedy = (
            f"It fits {listing(names)}."
            if names
            else "`resnet info` lists the networks that resnetkit has."
        )
        raise ResnetkitError(f"{error} {remedy}") from None


def _for_rgb(backbone: Backbone, source: str) -> tuple[Backbone, bool]:
    """A first convolution on grey images becomes one that also turns RGB into grey."""
    key = next((key for key in FIRST_CONVOLUTIONS if key in backbone.tensors), None)
    if key is None or (weight := backbone.tensors[key]).ndim != 4 or weight.shape[1] == 3:
        return backbone, False
    if weight.shape[1] != 1:
        raise ResnetkitError(
            f"The first convolution of {source} takes {weight.shape[1]} channels, and resnetkit reads images as RGB. "
            "Only networks for 3 channels or for 1 convert."
        )
    return backbone.with_tensors(
        backbone.tensors | {key: weight.float() * torch.tensor(LUMA).view(3, 1, 1)}
    ), True


def treats_colours_alike(preprocessing: Preprocessing) -> bool:
    """Whether red, green and blue are normalised the same way, as a network for grey images needs."""
    return len(set(preprocessing.mean)) == len(set(preprocessing.std)) == 1


def as_model(
    weights: Weights,
    classes: tuple[str, ...],
    preprocessing: Preprocessing,
    origin: str,
    multilabel: bool = False,
) -> file.Model:
    """A single logit always goes through a sigmoid, since a softmax over one class would score every image 1."""
    card = Card(
        architecture=weights.spec.name, classes=classes, preprocessing=preprocessing, origin=origin
    )
    if multilabel or weights.outputs == 1:
        card = card.changed(task=SIGMOID_TASK, thresholds=(0.5,) * len(classes))
    names = {
        key: key_names.translate(key, key_names.OURS)
        for key in meta_network(card.spec, 1).state_dict()
    }
    return file.Model(
        card,
        file.assemble(card, weights.tensors, weights.source, names),
        projection=weights.projection,
    )
