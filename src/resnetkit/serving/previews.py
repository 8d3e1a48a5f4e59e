"""An upload as a browser can show it: upright, as the model saw it, whatever the file's format."""

from dataclasses import dataclass

from resnetkit.data.inputs import ImageInputs
from resnetkit.data.pictures import base64_jpeg

LONG_SIDE = 960


@dataclass(frozen=True)
class Preview:
    jpeg: str  # in base64
    width: int  # of the upright original, whose pixels the boxes are in
    height: int


def preview(images: ImageInputs, index: int) -> Preview:
    picture = images.image(
        index, LONG_SIDE // 4
    )  # a large JPEG is decoded at a fraction of its size
    picture.thumbnail((LONG_SIDE, LONG_SIDE))
    picture.info.clear()
    return Preview(base64_jpeg(picture), *images.original_size(index))
