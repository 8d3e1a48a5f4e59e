"""Step 4, where a class is wanted for each pixel: from class masks or shapes to `Regions`."""

import functools

import numpy as np
from PIL import Image

from resnetkit.core.errors import ResnetkitError
from resnetkit.data import decode, masks
from resnetkit.data.objects import UnusableLabels
from resnetkit.data.pipeline import placing
from resnetkit.data.pipeline.placing import PlacedImage
from resnetkit.data.pipeline.records import Inventory, Item, Request
from resnetkit.data.regions import BACKGROUND, MAX_CLASSES, Regions

TURN_IN_DOUBT = (
    "its photo has an EXIF turn, and nothing shows whether the mask was drawn before or after it. "
    "Save the photo with no turn, the same way up as its mask"
)


def paint_all(inventory: Inventory, request: Request) -> tuple[tuple[str, ...], list[PlacedImage]]:
    """Return the classes, and the usable images with their regions. Report on the rest."""
    if inventory.has_class_masks:
        classes = tuple(inventory.classes)
        place = functools.partial(_from_class_mask, inventory)
        images = placing.on_threads(place, inventory.items, request.reporter)
        images = placing.usable(inventory, _settle_turned_photos(inventory, images))
    else:
        images = placing.place_all(inventory, request)
        named = set[str]().union(*(image.classes for image in images))
        classes = (BACKGROUND, *sorted(named - {BACKGROUND}))
        refuse_too_many_classes(inventory, len(classes))
        images = placing.on_threads(
            functools.partial(_from_shapes, classes), images, request.reporter
        )
    present = set[str]().union(*(image.classes for image in images))
    return tuple(name for name in classes if name in present), images


def refuse_too_many_classes(inventory: Inventory, count: int) -> None:
    if count > MAX_CLASSES:
        raise ResnetkitError(
            f"{inventory.location} has {count:,} classes of pixels; the limit is {MAX_CLASSES}."
        )


def _from_class_mask(inventory: Inventory, item: Item, as_stored: bool = False) -> PlacedImage:
    """Place a mask that has the size of its image, either upright or as that is stored.

    If it has both, it is taken for upright unless `as_stored` is set.
    """
    assert item.class_mask
    image = PlacedImage(item)
    with image.placing():
        stored_size, orientation = placing.measure(inventory.images, item.image)
        width, height = decode.upright_size(stored_size, orientation)
        mask = Image.fromarray(item.class_mask())
        if mask.size not in ((width, height), stored_size):
            raise UnusableLabels(
                f"the mask has the wrong size: {mask.width}x{mask.height}, "
                f"where its image is {width}x{height}"
            )
        if orientation != 1 and item.origin not in inventory.predicted_files:  # which are upright
            image.fits_upright = mask.size == (width, height)
            image.fits_stored = mask.size == stored_size
        if as_stored or mask.size != (width, height):
            mask = decode.apply_orientation(mask, orientation)
        image.objects = Regions.of(np.asarray(mask))
        image.classes = [inventory.classes[label] for label in image.objects.labels]
    return image


def _settle_turned_photos(inventory: Inventory, images: list[PlacedImage]) -> list[PlacedImage]:
    """Decide for masks that fit a photo both before and after its EXIF turn, as the others lie."""
    others_are_stored = {
        image.fits_stored for image in images if image.fits_stored != image.fits_upright
    }
    settled = []
    for image in images:
        is_in_doubt = image.fits_stored and image.fits_upright and len(image.classes) > 1
        if not is_in_doubt or others_are_stored == {False}:
            settled.append(image)
        elif others_are_stored == {True}:
            settled.append(_from_class_mask(inventory, image.item, as_stored=True))
        else:
            inventory.report("bad-labels", image.item.origin, TURN_IN_DOUBT)
    return settled


def _from_shapes(classes: tuple[str, ...], image: PlacedImage) -> PlacedImage:
    """Paint the objects on the background, the smaller over the larger so that none is hidden."""
    objects = image.objects
    assert objects is not None
    outlines = [masks.of_object(objects, index) for index in range(len(image.classes))]
    class_map = np.zeros(objects.size[::-1], np.uint8)
    for index in np.argsort([-masks.area(outline) for outline in outlines], kind="stable"):
        left, top, right, bottom = map(int, masks.bounds(outlines[index]))
        columns, rows = np.arange(left, right), np.arange(top, bottom)[:, None]
        inside = masks.sampled(outlines[index], columns, rows)
        class_map[top:bottom, left:right][inside] = classes.index(image.classes[index])
    regions = Regions.of(class_map)
    return PlacedImage(image.item, regions, [classes[label] for label in regions.labels])
