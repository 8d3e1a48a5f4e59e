"""Images as a network for boxes gets them by default, for `check --report`. No torch is needed."""

import math

import numpy as np
from PIL import Image

from resnetkit.config import architectures
from resnetkit.config.recipes import RecipeContext
from resnetkit.data import masks, pictures
from resnetkit.data.dataset import Dataset, LabelKind, Split
from resnetkit.data.objects import Objects
from resnetkit.results import Object
from resnetkit.tasks.detection import drawing, recipes
from resnetkit.tasks.detection.recipes import BoxRecipe
from resnetkit.tasks.detection.resizing import seen_side

LARGEST_PICTURE = 500  # in pixels, which keeps the page small


def box_preview(dataset: Dataset, localizes: bool) -> pictures.InputPreview:
    """Return the preview for the recipe that `train` would fit to this data on a CPU."""
    with_objects = {name: split for name, split in dataset.splits.items() if split.labels.any()}
    if not with_objects:
        return pictures.InputPreview()
    split = with_objects.get("train") or next(iter(with_objects.values()))
    context = RecipeContext(
        architecture=architectures.parse("resnet18"),
        images=len(split),
        side=None,
        fixed_size=None,
        mirrorable=dataset.mirrorable,
        accelerated=False,
        device_memory=0,
    )
    settings = {"name": "finetune", "model": "resnet18"}
    recipe = recipes.resolve(settings, context, recipes.BoxData.of(split, localizes))
    return BoxPreview(recipe, dataset.classes)


class BoxPreview(pictures.InputPreview):
    """The scaled image, or one tile of it, with the objects that training would teach."""

    def __init__(self, recipe: BoxRecipe, classes: tuple[str, ...]) -> None:
        self.classes = classes
        self.short_side = recipe.data.size
        self.long_side = recipe.detector.long_side
        self.tile = recipe.detector.tile
        self.side = min(LARGEST_PICTURE, self.long_side)
        if self.tile:
            view = f"tiles of {self.tile} px, scaled to {self.short_side} px"
        else:
            view = f"each image scaled to a short side of {self.short_side} px"
        self.description = (
            f"By default, on a CPU, the network gets {view}. Objects that are marked difficult or "
            "as crowds are not trained on, and are not drawn."
        )
        if self.side < self.long_side:
            self.description += f" Here, larger pictures are shrunk to {self.side} px."

    def picture(self, split: Split, index: int, label: int | None) -> Image.Image:
        objects = split.objects[split.names[index]]
        region = self._region(objects, label)
        region_size = region[2:] - region[:2]
        original_side = self.tile or seen_side(objects.size, self.short_side, self.long_side)
        scale = min(self.short_side / original_side, self.side / region_size.max())
        width, height = (region_size * scale).round().clip(1).astype(int).tolist()

        image = split.image(index, math.ceil(min(objects.size) * scale))  # perhaps shrunken
        decoded_region = region * np.tile(image.size, 2) / np.tile(objects.size, 2)
        picture = image.resize((width, height), Image.Resampling.BILINEAR, decoded_region.tolist())

        with_masks = split.label_kind is LabelKind.MASKS
        visible = self._visible_objects(objects, region, picture.size, with_masks)
        return drawing.drawn(picture, visible, self.classes, scores=False)

    def _region(self, objects: Objects, label: int | None) -> np.ndarray:
        """Return the box to show: the whole image, or a tile around an object of class `label`."""
        image_size = np.array(objects.size)
        if not self.tile:
            return np.array([0, 0, *image_size])
        examples = objects.boxes[objects.counted & (objects.labels == label)]
        centre = examples[0].reshape(2, 2).mean(0) if len(examples) else image_size / 2
        tile_size = np.minimum(self.tile, image_size)
        corner = (centre - tile_size / 2).clip(0, image_size - tile_size).astype(int)
        return np.concatenate([corner, corner + tile_size])

    def _visible_objects(
        self, objects: Objects, region: np.ndarray, size: tuple[int, int], with_masks: bool
    ) -> list[Object]:
        """Return the objects' parts inside `region`, in the pixels of its picture of `size`."""
        origin, end = np.tile(region[:2], 2), np.tile(region[2:], 2)
        scales = np.tile(size, 2) / (end - origin)
        visible = []
        for index in np.flatnonzero(objects.counted).tolist():
            part = objects.boxes[index].clip(origin, end)
            box = tuple(((part - origin) * scales).tolist())
            width, height = box[2] - box[0], box[3] - box[1]
            if width <= 0 or height <= 0:
                continue
            mask = None
            if with_masks:
                patch = masks.patch(objects, index, part, math.ceil(max(width, height)))
                mask = masks.pasted(np.asarray(patch, np.float32) / 255, box, size)
            visible.append(Object(self.classes[objects.labels[index]], score=1, box=box, mask=mask))
        return visible
