"""What each of the paper's test protocols shows a network of an image (section 3.4)."""

import numpy as np
from PIL import Image

from resnetkit.config.card import Preprocessing
from resnetkit.data.transforms.preprocess import centre, fit, scaled
from resnetkit.tasks.predictor import CENTER

TEN_CROP, DENSE = "ten-crop", "dense"
PROTOCOLS = (CENTER, TEN_CROP, DENSE)
# Short sides for a model of 224 px. They scale with the model's size.
TEN_CROP_SIDE, DENSE_SIDES = 256, (224, 256, 384, 480, 640)


def short_sides(preprocessing: Preprocessing, protocol: str) -> list[int]:
    if protocol == CENTER:
        return [preprocessing.short_side]
    return [
        round(side * preprocessing.size / 224)
        for side in (DENSE_SIDES if protocol == DENSE else [TEN_CROP_SIDE])
    ]


def of(image: Image.Image, preprocessing: Preprocessing, protocol: str) -> list[np.ndarray]:
    """Stacks of uint8 (n, H, W, 3)."""
    if protocol == CENTER:
        return [np.array([fit(image, preprocessing)])]
    wholes = [scaled(image, preprocessing, side) for side in short_sides(preprocessing, protocol)]
    if not preprocessing.mirror:  # a model with mirrored testing mirrors each view itself
        wholes += [whole.transpose(Image.Transpose.FLIP_LEFT_RIGHT) for whole in wholes]
    if protocol == DENSE:
        return [np.array([whole]) for whole in wholes]
    return [np.array(_five_crops(whole, preprocessing.size)) for whole in wholes]


def _five_crops(image: Image.Image, size: int) -> list[Image.Image]:
    corners = [(left, top) for left in (0, image.width - size) for top in (0, image.height - size)]
    return [
        centre(image, size, size),
        *(image.crop((left, top, left + size, top + size)) for left, top in corners),
    ]
