"""Taking a ResNet's weights out of a checkpoint, and loading them into our network."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from resnetkit.config.architectures import Architecture
from resnetkit.config.card import MAX_CLASSES, Card, Preprocessing
from resnetkit.core.errors import ResnetkitError, counted, listing
from resnetkit.core.progress import Reporter
from resnetkit.models.network import Network, meta_network
from resnetkit.weights import file, identification, key_names
from resnetkit.weights.backbones import BackboneSelection, StoredBackbone, select_backbone
from resnetkit.weights.checkpoint import Checkpoint
from resnetkit.weights.last_layer import BackboneOnly, LastLayer, clip_projection, find_last_layer

LUMA = (0.299, 0.587, 0.114)  # of red, green and blue in grey, as Pillow and torchvision have it
FIRST_CONVOLUTION_KEYS = ("conv1.weight", "conv1.0.weight")
DEFAULT_THRESHOLD = 0.5


@dataclass(frozen=True)
class ExtractedWeights:
    """A checkpoint's network, before its classes and its preprocessing are known."""

    source: str  # names the checkpoint in messages
    spec: Architecture
    backbone: StoredBackbone
    is_for_grey: bool  # whether it was trained on one channel; the backbone takes RGB either way
    last_layer: LastLayer | None = None
    why_backbone_only: str = ""  # the message of a BackboneOnly
    projection: Tensor | None = None  # as in `file.Model`

    @property
    def outputs(self) -> int:
        return len(self.last_layer.weight) if self.last_layer else 0

    def without_last_layer(self, reason: str = "") -> "ExtractedWeights":
        return replace(self, last_layer=None, why_backbone_only=reason)

    def with_zero_logit_first(self) -> "ExtractedWeights":
        """Return these weights with their one logit z made into the two logits (0, z).

        The softmax of those is (1 - sigmoid(z), sigmoid(z)).
        """
        layer = self.last_layer
        assert layer
        weight = torch.cat([torch.zeros_like(layer.weight), layer.weight])
        bias = torch.cat([torch.zeros_like(layer.bias), layer.bias])
        return replace(self, last_layer=LastLayer(layer.name, weight, bias))

    def accepts(self, preprocessing: Preprocessing) -> bool:
        """Return whether this preprocessing suits: grey needs one mean and std for all colours."""
        treats_colours_alike = len(set(preprocessing.mean)) == len(set(preprocessing.std)) == 1
        return treats_colours_alike or not self.is_for_grey


def extract_weights(
    checkpoint: Checkpoint,
    reporter: Reporter,
    spec: Architecture | None = None,
    prefix: str | None = None,
    class_count: int | None = None,
) -> ExtractedWeights:
    """Return a checkpoint's ResNet with its architecture, and its last layer if it has one.

    `spec`, `prefix` and `class_count` are what the user or a repository's settings state.
    """

    def fits_spec(backbone: StoredBackbone) -> bool:
        return spec is None or identification.fits(backbone, spec)

    selection = select_backbone(checkpoint, prefix, fits_spec, reporter)
    if spec and spec.head != "attention":
        selection = replace(selection, backbone=selection.backbone.without_attention())
    weights = _with_architecture(selection.backbone, spec, checkpoint, reporter)
    try:
        last_layer = find_last_layer(selection, _feature_count(weights.spec), class_count)
    except BackboneOnly as reason:
        projection = clip_projection(selection, class_count)
        return replace(weights, why_backbone_only=str(reason), projection=projection)
    if len(last_layer.weight) > MAX_CLASSES:
        raise ResnetkitError(
            f"{checkpoint.source} has {len(last_layer.weight):,} classes, and the limit is "
            f"{MAX_CLASSES:,}."
        )
    _note_unused_tensors(selection, last_layer, reporter)
    return replace(weights, last_layer=last_layer)


def build_network(weights: ExtractedWeights, class_count: int = 0) -> Network:
    """Return our network holding `weights`, or raise an error that names those that do not fit."""
    network = meta_network(weights.spec, class_count)
    if weights.last_layer:
        head = {"fc.weight": weights.last_layer.weight, "fc.bias": weights.last_layer.bias}
    else:  # a backbone's last layer has no rows
        head = {"fc.weight": torch.zeros(0, network.head.fc.in_features), "fc.bias": torch.zeros(0)}
    tensors = weights.backbone.tensors | head
    file.fill(network, tensors, weights.spec.name, weights.source, key_names.torchvision_name)
    return network


def build_model(
    weights: ExtractedWeights,
    classes: tuple[str, ...],
    preprocessing: Preprocessing,
    origin: str,
    multilabel: bool = False,
) -> file.Model:
    """Return a classifier with these weights, or without a last layer a backbone.

    A single logit always goes through a sigmoid, since a softmax would score every image 1.
    """
    card = Card(
        architecture=weights.spec.name, classes=classes, preprocessing=preprocessing, origin=origin
    )
    if multilabel or weights.outputs == 1:
        card = card.changed(task="multilabel", thresholds=(DEFAULT_THRESHOLD,) * len(classes))
    return file.Model(card, build_network(weights, len(classes)), projection=weights.projection)


def _with_architecture(
    backbone: StoredBackbone, spec: Architecture | None, checkpoint: Checkpoint, reporter: Reporter
) -> ExtractedWeights:
    """Return the backbone with its architecture, or refuse it if no network of ours can hold it."""
    source = checkpoint.source
    for_rgb = _grey_to_rgb(backbone, source)
    if "bn1.weight" in backbone.tensors and not backbone.has_statistics:
        raise ResnetkitError(
            f"{source} has no BatchNorm statistics. Either its layers are GroupNorm, which "
            "resnetkit does not have, or only the parameters were saved: save `model.state_dict()`."
        )
    if for_rgb:
        backbone = for_rgb
        reporter.note(
            f"{source} is for grey images. Its first layer now takes RGB, and makes that grey."
        )
    spec = spec or identification.identify(backbone, checkpoint, reporter)
    weights = ExtractedWeights(source, spec, backbone, is_for_grey=for_rgb is not None)
    if not identification.fits(backbone, spec):
        try:
            build_network(weights)  # its error says which tensors differ
        except ResnetkitError as error:
            raise ResnetkitError(f"{error} {_remedy_for_misfit(backbone)}") from None
    return weights


def _grey_to_rgb(backbone: StoredBackbone, source: str) -> StoredBackbone | None:
    """Return a backbone for grey images as one that makes grey from RGB in its first convolution.

    Return None if it takes RGB already.
    """
    keys = [key for key in FIRST_CONVOLUTION_KEYS if key in backbone.tensors]
    if not keys:
        return None
    weight = backbone.tensors[keys[0]]
    if weight.ndim != 4 or weight.shape[1] == 3:
        return None
    if weight.shape[1] != 1:
        raise ResnetkitError(
            f"The first convolution of {source} takes {weight.shape[1]} channels, and resnetkit "
            "reads images as RGB. Only networks for 3 channels or for 1 convert."
        )
    rgb_weight = weight.float() * torch.tensor(LUMA).view(3, 1, 1)
    return replace(backbone, tensors=backbone.tensors | {keys[0]: rgb_weight})


def _remedy_for_misfit(backbone: StoredBackbone) -> str:
    names = identification.fitting_names(backbone)
    if names:
        return f"It fits {listing(names)}."
    return "`resnet info` lists the networks that resnetkit has."


def _feature_count(spec: Architecture) -> int:
    """Return how many features the last layer takes."""
    one_block_a_stage = replace(spec, blocks=(1,) * len(spec.blocks))  # it is quicker to build
    return meta_network(one_block_a_stage, 1).head.fc.in_features


def _note_unused_tensors(
    selection: BackboneSelection, last_layer: LastLayer, reporter: Reporter
) -> None:
    used = (f"{last_layer.name}.weight", f"{last_layer.name}.bias")
    unused = [key for key in selection.other_tensors if key not in used]
    if unused:
        reporter.note(
            f"The last layer is '{last_layer.name}'. "
            f"Left out {counted(len(unused), 'tensor')}: {listing(unused, 3)}."
        )
