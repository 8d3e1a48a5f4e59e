"""Pictures of what the network saw, and of where it looked (class activation maps, Zhou et al. 2016)."""

import numpy as np
from PIL import Image

from resnetkit.data.dataset import LabelKind, Split
from resnetkit.data.pictures import SIDE, base64_jpeg
from resnetkit.results import PicturedMistake
from resnetkit.tasks.classification.predictor import Classifier
from resnetkit.tasks.classification.scheme import RankedMistake

HEAT = (255, 70, 0)


def resized(pixels: np.ndarray, side: int) -> Image.Image:
    return Image.fromarray(pixels).resize((side, side), Image.Resampling.BICUBIC)


def overlay(picture: Image.Image, activation: np.ndarray) -> Image.Image:
    """The picture in grey, turning orange where the evidence is."""
    positive = activation.clip(0)
    strength = Image.fromarray((positive * (170 / max(positive.max(), 1e-9))).astype(np.uint8))
    mask = strength.resize(picture.size, Image.Resampling.BICUBIC)
    return Image.composite(
        Image.new("RGB", picture.size, HEAT), picture.convert("L").convert("RGB"), mask
    )


def illustrate(
    classifier: Classifier, split: Split, mistakes: list[RankedMistake], maps: bool
) -> list[PicturedMistake]:
    pictured, engine = [], classifier.engine if maps else None
    batches = classifier.load(split, [[index] for index, _, _ in mistakes])
    for (_, at_issue, mistake), batch in zip(mistakes, batches, strict=True):
        disputed = (
            None if split.label_kind is LabelKind.ONE_CLASS else classifier.card.classes[at_issue]
        )
        for prepared in batch.prepared:  # none if the image has become unreadable
            picture = resized(prepared.centre, SIDE)
            heated = (
                base64_jpeg(overlay(picture, engine.activation_map(prepared.centre, at_issue)))
                if engine
                else None
            )
            pictured.append(PicturedMistake(mistake, base64_jpeg(picture), heated, disputed))
    return pictured
