"""Masks with a class for each pixel: `images/` beside `masks/`, or `1_mask.png` beside `1.png`.

A mask is known by its folder's name or its own. It belongs to the image whose path is the same
once such words are taken out of both, so `train_masks/a/1_gt.png` pairs with `train/a/1.jpg`.
`mask_legends` says what its pixels stand for.
"""

import contextlib
import functools
import re
from collections import defaultdict
from dataclasses import dataclass, field

from resnetkit.core.errors import ResnetkitError, listing
from resnetkit.data import vocabulary
from resnetkit.data.dataset import LabelKind
from resnetkit.data.decode import JPEG_SUFFIXES
from resnetkit.data.formats import (
    instance_masks,
    label_files,
    mask_legends,
    mask_names,
    mask_pngs,
    voc,
)
from resnetkit.data.formats.mask_values import (
    MaskSurvey,
    MaskValues,
)
from resnetkit.data.formats.protocol import Confidence, Format, FormatMatch
from resnetkit.data.objects import UnusableLabels
from resnetkit.data.parsing import documents
from resnetkit.data.pipeline import placing
from resnetkit.data.pipeline.records import FolderSplits, Inventory, Item, Request, spread
from resnetkit.data.tree import Tree, file_name, folder_of, is_image, without_suffix

LAYOUT = "class masks"
SAMPLED = 40  # masks that are opened to detect the layout
MOST_SAMPLED = 1000  # where those few could number objects
MANY_VALUES = 64  # so many, with no names, could be arbitrary numbers of objects
MANY_COUNTS = 5  # masks that number from 1 to so many different ends are numbering objects

MASK_WORDS = {
    *("mask", "masks", "label", "labels", "lab", "annotation", "annotations", "annot", "annots"),
    *("ann", "gt", "groundtruth", "truth", "seg", "segmentation", "segmentations", "trimaps"),
    "manual",
}
# Folders of pictures that are neither the images nor their class masks.
OTHER_WORDS = {"object", "instance", "instances", "visualization", "depth", "ped"}
IMAGE_WORDS = vocabulary.IMAGE_WORDS | vocabulary.INPUT_WORDS
ROLE_WORDS = "|".join([*MASK_WORDS, *IMAGE_WORDS, *vocabulary.USUAL_SPLIT_WORDS, "sat"])
# An annotator's number may follow `manual`, and nnU-Net's images end in that of their channel.
ROLE_IN_STEM = re.compile(rf"(?<![a-z])(manual\d$|{ROLE_WORDS})(?![a-z])[-_. ]*|(?<=\d)_0000$")
JOINED_ANNOT = re.compile(r"(?<=[a-z])annot$")  # SegNet's `trainannot`


@dataclass
class _Pairing:
    masks_by_image: dict[str, list[str]] = field(default_factory=dict)  # of every image
    spare_masks: list[str] = field(default_factory=list)  # that no one image fits

    @property
    def masks(self) -> list[str]:
        return [masks[0] for masks in self.masks_by_image.values() if masks]


def detect(tree: Tree, request: Request) -> FormatMatch | None:
    is_stated = request.options.layout == FORMAT.name
    is_wanted = request.wanted is LabelKind.PIXELS
    if tree.file or vocabulary.is_wrapper(tree) or (request.wanted and not is_wanted):
        return None
    if not (is_stated or is_wanted or _has_masks_in_usual_places(tree)):
        return None
    masks = tree.derived(_pair).masks
    if not masks:
        return None
    if not is_stated:
        surveys = _sample_surveys(tree, masks, SAMPLED)
        if not _are_flat(surveys):
            return None
        if _leaves_to_instances(tree, masks, surveys, is_wanted):
            return None
    has_rival = not is_wanted and _has_other_labels(tree, masks[0])
    confidence = Confidence.STRUCTURE if has_rival else Confidence.SIGNATURE
    folders = list(dict.fromkeys(folder_of(mask) or "./" for mask in masks))
    return FormatMatch(tree, folders, True, confidence, rules_out_folders=True)


def read(match: FormatMatch, request: Request) -> Inventory:
    tree = match.tree
    inventory = Inventory(tree, LAYOUT, has_objects=True, are_images_found=True)
    inventory.has_class_masks = True
    inventory.folder_splits = FolderSplits.ALWAYS
    _add_items(inventory, tree.derived(_pair))
    for place in vocabulary.split_prefixes(tree):
        voc.use_image_sets(inventory, place, "segmentation")

    items = [item for item in inventory.items if not (item.damage or item.lack_of_labels)]
    surveyed = placing.on_threads(
        functools.partial(_survey, tree), items, request.reporter, "reading masks"
    )
    surveys = {item.origin: survey for item, survey in zip(items, surveyed, strict=True) if survey}
    is_settled = request.wanted or request.options.layout
    check_unnamed = None if is_settled else functools.partial(_refuse_possible_instances, match)
    legends = mask_legends.of_each(inventory, surveys, check_unnamed)
    for item in items:
        if item.origin in legends:
            item.class_mask = functools.partial(
                legends[item.origin].class_map, tree.root / item.origin
            )
    return inventory


NEEDS = "images/ beside masks/, or 1_mask.png beside 1.png, with a value for each class"
FORMAT = Format("class-masks", LAYOUT, NEEDS, detect, read, may_lie_side_by_side=False)


# Pairing masks with images


def _folder_words(name: str) -> set[str]:
    return set(vocabulary.words(JOINED_ANNOT.sub("_annot", name)))


def _is_mask_folder(name: str) -> bool:
    return bool(_folder_words(name) & MASK_WORDS) or name.lower() in mask_pngs.CLASS_FOLDERS


def _has_masks_in_usual_places(tree: Tree) -> bool:
    """Look only at the top and in the splits. Masks inside class folders need --task semantic."""
    for place in vocabulary.split_prefixes(tree):
        if any(map(_is_mask_folder, tree.folders(place))):
            return True
        for prefix in {place, tree.child(place, vocabulary.IMAGE_FOLDERS) or place}:
            stems = map(without_suffix, tree.images_in(prefix)[: 2 * SAMPLED])
            if any(map(vocabulary.MASK_ENDING.search, stems)):
                return True
    return False


def _folder_key(prefix: str) -> tuple[str, ...]:
    """Return a folder's path without what says whether it holds images or masks."""
    parts = []
    for name in prefix.split("/")[:-1]:
        says_role = _is_mask_folder(name) or _folder_words(name) & IMAGE_WORDS
        split = vocabulary.split_mentioned(JOINED_ANNOT.sub("", name))
        if says_role or vocabulary.is_split_folder(name):
            parts.append(split or "")
        else:
            parts.append(name.casefold())
    return tuple(filter(None, parts))


def _stem(name: str) -> str:
    stem = without_suffix(file_name(name)).casefold()
    return without_suffix(stem) if is_image(stem) else stem  # of `1.jpg.png` too


def _without_role(stem: str) -> str:
    """Return `7` for `image_7`, `mask7` and `7_sat`."""
    return ROLE_IN_STEM.sub("", vocabulary.without_mask_ending(stem)).strip("-_. ")


def _images_and_masks(tree: Tree) -> tuple[list[str], list[str]]:
    by_folder = defaultdict(list)
    for name in tree.searchable_images:
        by_folder[folder_of(name)].append(name)
    images, masks = [], []
    for prefix, names in by_folder.items():
        folders = prefix.split("/")
        if any(_folder_words(folder) & OTHER_WORDS for folder in folders):
            continue
        if any(map(_is_mask_folder, folders)):
            masks += names
            continue
        beside = _masks_among(names)
        masks += [name for name in names if name in beside]
        images += [name for name in names if name not in beside]

    class_masks = [mask for mask in masks if _is_in_voc_folder(mask)]
    return images, class_masks or masks


def _masks_among(names: list[str]) -> set[str]:
    """Return those of a folder's pictures that are named as the masks of the others."""
    stems = set(map(_stem, names))
    jpeg_stems = {_stem(name) for name in names if name.lower().endswith(JPEG_SUFFIXES)}
    masks = set()
    for name in names:
        stem = _stem(name)
        bare_stem = vocabulary.without_mask_ending(stem)
        is_named_so = bare_stem != stem and (bare_stem in stems or stem.endswith("mask"))
        is_png_beside_jpeg = stem in jpeg_stems and name.lower().endswith(".png")
        if is_named_so or is_png_beside_jpeg:
            masks.add(name)
    return masks


def mask_beside_each(tree: Tree, names: list[str]) -> str | None:
    """Return one of these pictures, if about half of them are masks of the others."""
    masks = sorted(_masks_among(names))
    if 3 * len(masks) > len(names) and _are_flat(_sample_surveys(tree, masks, SAMPLED)):
        return masks[0]
    return None


def _is_in_voc_folder(mask: str) -> bool:
    return not set(mask.lower().split("/")).isdisjoint(mask_pngs.CLASS_FOLDERS)


def _pair(tree: Tree) -> _Pairing:
    images, masks = _images_and_masks(tree)
    folder_key = functools.cache(_folder_key)
    by_stem, by_bare_stem = defaultdict(list), defaultdict(list)
    for image in images:
        folder = folder_key(folder_of(image))
        by_stem[folder, _stem(image)].append(image)
        by_bare_stem[folder, _without_role(_stem(image))].append(image)

    pairing = _Pairing({image: [] for image in images})
    for mask in masks:
        folder, stem = folder_key(folder_of(mask)), _stem(mask)
        candidates = (
            by_stem.get((folder, stem))
            or by_stem.get((folder, vocabulary.without_mask_ending(stem)))
            or by_bare_stem.get((folder, _without_role(stem)), [])
        )
        if len(candidates) == 1:
            pairing.masks_by_image[candidates[0]].append(mask)
        else:
            pairing.spare_masks.append(mask)
    return pairing


def _add_items(inventory: Inventory, pairing: _Pairing) -> None:
    masked_folders = {folder_of(image) for image, masks in pairing.masks_by_image.items() if masks}
    first_mask = pairing.masks[0]
    for image, masks in pairing.masks_by_image.items():
        inventory.used_files.update(masks)
        if len(masks) == 1:
            inventory.add(Item(image, masks[0]))
        elif masks:
            damage = f"its image has several masks, {listing(masks, 3)}, to choose from or join"
            inventory.add(Item(image, masks[0], damage=damage))
        elif folder_of(image) in masked_folders and _is_in_voc_folder(first_mask):
            # Most of VOC's images have no mask, which is no reason to stop.
            inventory.add(Item(image, folder_of(first_mask), lack_of_labels="it has no mask"))
        elif folder_of(image) in masked_folders:
            inventory.report("unlabelled", image, "it has no mask")
    for mask in pairing.spare_masks:
        inventory.report("missing", mask, "no one image has its name")


# Rivals


def _has_other_labels(tree: Tree, mask: str) -> bool:
    """Return whether there are label files, other than lists of the classes or of the masks."""
    for place in vocabulary.split_prefixes(tree):
        prefix = tree.child(place, voc.LABEL_FOLDERS)
        if prefix and not tree.has_images(prefix):
            return True
    names_mask = re.escape(mask.encode(errors="replace"))
    for name in label_files.for_many_images(tree, *instance_masks.OTHER_LABELS):
        names = mask_names.read_list(tree, name)
        is_class_list = names.by_value or names.is_unclear
        if not (is_class_list or documents.mentions(tree.root / name, names_mask)):
            return True
    return False


def _leaves_to_instances(
    tree: Tree, masks: list[str], surveys: list[MaskSurvey], is_wanted: bool
) -> bool:
    """Return whether `instance_masks` reads this folder, and should."""
    if not instance_masks.has_pngs(tree):
        return False
    if _is_in_voc_folder(masks[0]):
        return not is_wanted  # these are then the classes of the objects in SegmentationObject/
    if mask_names.list_near(tree, masks).file or not _number_objects(surveys):
        return False
    # Among many classes, a few masks may happen to have a value each.
    return len(masks) <= SAMPLED or _number_objects(_sample_surveys(tree, masks, MOST_SAMPLED))


def _number_objects(surveys: list[MaskSurvey]) -> bool:
    """Return whether the masks plainly have a value for each object."""
    value_sets = MaskValues(surveys).value_sets()
    has_background = all(0 in present for present in value_sets)
    value_sets = [present - {0} for present in value_sets]
    if instance_masks.sign_of_classes(value_sets, has_background, has_class_list=False):
        return False
    values_recur = sum(map(len, value_sets)) >= 2 * len(set[int]().union(*value_sets))
    is_large_sample = len(value_sets) >= MANY_COUNTS
    return len(set(map(len, value_sets))) >= MANY_COUNTS or (is_large_sample and not values_recur)


def _refuse_possible_instances(match: FormatMatch, values: MaskValues) -> None:
    """Ask about masks that count 1, 2, 3 and so on to different ends, or have very many values."""
    if _is_in_voc_folder(match.files[0]):
        return
    value_sets = values.value_sets()
    ends = {len(present) - 1 for present in value_sets}
    all_count_up = all(present == set(range(len(present))) for present in value_sets)
    if all_count_up and len(ends - {0}) > 1:
        doubt = "values that count up from 1"
    elif len(values.distinct) >= MANY_VALUES:
        doubt = f"{len(values.distinct):,} different values"
    else:
        return
    raise ResnetkitError(
        f"The masks in {match.tree.root / match.files[0]} have {doubt}, which could number the "
        "objects of each image, or be classes. If they are classes, pass --task semantic, or name "
        "them in a classes.txt. If each value is one object, pass "
        f"--layout {instance_masks.FORMAT.name}."
    )


# Surveying the masks


def _survey(tree: Tree, item: Item) -> MaskSurvey | None:
    with item.parsing():
        return MaskSurvey.of_file(tree.root / item.origin)
    return None


def _are_flat(surveys: list[MaskSurvey]) -> bool:
    return 2 * sum(survey.is_flat for survey in surveys) > len(surveys)


def _sample_surveys(tree: Tree, masks: list[str], count: int) -> list[MaskSurvey]:
    surveys = []
    for mask in spread(masks, count):
        with contextlib.suppress(UnusableLabels):  # reading reports it
            surveys.append(MaskSurvey.of_file(tree.root / mask))
    return surveys
