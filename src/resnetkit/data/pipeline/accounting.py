"""The last step: every image under the data's folder is used, or is counted with its reason."""

import functools
import posixpath
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from resnetkit.core.errors import ResnetkitError, counted, listing
from resnetkit.data import vocabulary
from resnetkit.data.pipeline import side_files
from resnetkit.data.pipeline.finding import NameIndex
from resnetkit.data.pipeline.records import Inventory, Request
from resnetkit.data.pipeline.side_files import SideFile
from resnetkit.data.tree import Tree, file_name, folder_of, without_suffix

# Leaving out more images than are used stops the command, once they are at least this many.
MANY_IMAGES = 20


@dataclass
class LabelCoverage:
    """The images under the data's folder, by what its labels say of them."""

    listed: set[str]
    unlisted: list[str]  # which nothing accounts for
    withheld: list[str]  # test images or unlabelled ones, by their folder or by a list
    companions: list[str]  # masks and previews: named after a listed image, or among annotations

    @classmethod
    def of(cls, inventory: Inventory) -> Self:
        names = inventory.listed_images or listed_images(inventory)
        listed = set(map(inventory.tree.relative, names))  # a table's paths may be absolute
        coverage = cls(listed, [], [], [])
        if inventory.tree.file or not inventory.reviews_side_files or not listed:
            return coverage
        used = listed | inventory.used_files  # those have any masks
        others = [image for image in inventory.tree.searchable_images if image not in used]
        if not others:
            return coverage
        listed_stems = {without_suffix(file_name(image)) for image in listed}
        listed_folders = set(map(folder_of, listed))
        for image in others:
            is_beside_listed = folder_of(image) in listed_folders
            if not is_beside_listed and _is_withheld(folder_of(image)):
                coverage.withheld.append(image)
            elif _is_companion(image, listed_stems, is_beside_listed):
                coverage.companions.append(image)
            else:
                coverage.unlisted.append(image)
        if coverage.is_sparse:
            to_predict = _listed_for_testing(inventory.tree, coverage.unlisted)
            coverage.withheld += [image for image in coverage.unlisted if image in to_predict]
            coverage.unlisted = [image for image in coverage.unlisted if image not in to_predict]
        return coverage

    @property
    def is_sparse(self) -> bool:
        """Whether the labels leave out more images than they list."""
        return len(self.unlisted) > len(self.listed)

    def __str__(self) -> str:
        total = len(self.listed) + len(self.unlisted)
        return f"labels only {len(self.listed):,} of {counted(total, 'image')}"


def listed_images(inventory: Inventory) -> set[str]:
    """Return the images that the labels speak of, whether or not they can be used."""
    items = (item for item in inventory.items if not item.is_missing)
    return {item.image for item in items if item.has_label_file or not item.lack_of_labels}


def refuse_mostly_unlisted(inventory: Inventory, coverage: LabelCoverage, request: Request) -> None:
    """Stop if the labels leave out most images, unless the user has said which labels to read."""
    if request.options.layout or not request.is_only_source:
        return
    if not (coverage.is_sparse and len(coverage.unlisted) >= MANY_IMAGES):
        return
    places = Counter(folder_of(image) or "./" for image in coverage.unlisted)
    common = posixpath.commonpath(list(places))
    where = listing([common] if common else [place for place, _ in places.most_common()], 3)
    message = (
        f"{inventory.root}, read as {inventory.layout}, {coverage}. The others are in {where}. "
        f"To use only the labelled ones, pass --layout {inventory.format_name}. If the others are "
        "labelled in another way, give each part as a DATA of its own."
    )
    if inventory.has_objects:
        message += " If they are backgrounds, give each an empty label file, or a row with no box."
    raise ResnetkitError(message)


def report_unlisted(inventory: Inventory, coverage: LabelCoverage) -> None:
    """Report the images that no step has spoken of."""
    mentioned = {problem.path for problem in inventory.problems}
    listed_folders = set(map(folder_of, coverage.listed))
    used_prefixes = _with_parents(listed_folders)
    counts: Counter[str] = Counter()
    for image in _unmentioned([*coverage.unlisted, *coverage.withheld], mentioned):
        if folder_of(image) in listed_folders or "/" not in image:
            inventory.report("unlabelled", image, "no label file lists it")
        else:
            counts[_outermost_unused(image, used_prefixes)] += 1
    for folder, count in counts.items():
        inventory.report_unlabelled_split(folder, count)

    used_as_masks = {item.instances for item in inventory.items if item.instances}
    companions = _unmentioned(coverage.companions, mentioned | inventory.used_files)
    companions = [image for image in companions if inventory.root / image not in used_as_masks]
    if companions:
        places = dict.fromkeys(folder_of(image) or image for image in companions)
        inventory.notes.note(
            f"Not used as images: {len(companions):,} that seem to be masks or copies of the "
            f"others, in {listing(places, 3)}."
        )


def note_images_beside_file(inventory: Inventory, coverage: LabelCoverage) -> None:
    """Count the images that a label file, given as DATA, leaves out on purpose or by mistake."""
    tree, listed = inventory.tree, coverage.listed
    if not tree.file or inventory.source:
        return
    depths = [image.count("/") for image in listed if not image.startswith("..")]
    # The file may lie in a home folder, so the search ends just below its own images.
    others = []
    for prefix in tree.levels(max(depths, default=0) + 1):
        others += [prefix + name for name in tree.images_in(prefix) if prefix + name not in listed]
    mentioned = {problem.path for problem in inventory.problems}
    others = _unmentioned(others, inventory.used_files | mentioned)
    if others:
        places = dict.fromkeys(folder_of(image) or "./" for image in others)
        inventory.notes.note(
            f"Not used: {counted(len(others), 'other image')} in {listing(places, 3)}, which "
            f"{tree.file} does not list."
        )


def refuse_mostly_damaged(inventory: Inventory, usable_count: int) -> None:
    damaged = [problem for problem in inventory.problems if problem.kind == "bad-labels"]
    if len(damaged) > usable_count > 0 and len(damaged) >= MANY_IMAGES:
        raise ResnetkitError(
            f"The labels of {len(damaged):,} images in {inventory.location} cannot be used, and "
            f"only those of {usable_count:,} can. For one, {damaged[0].path}: "
            f"{damaged[0].detail}. Correct them, or take them out."
        )


@functools.lru_cache(maxsize=1024)
def _is_withheld(prefix: str) -> bool:
    is_unlabelled = vocabulary.UNLABELLED.intersection(
        [*vocabulary.words(prefix), *prefix.split("/")]
    )
    return bool(is_unlabelled) or vocabulary.split_of_folders(prefix) == "test"


def _listed_for_testing(tree: Tree, images: list[str]) -> set[str]:
    """Return those of `images` that a competition's `test.csv` or example submission names."""
    index, listed = NameIndex(images), set[str]()
    for name in tree.files("", *vocabulary.LABEL_FILE_SUFFIXES):
        if vocabulary.SUBMISSION.search(name) or vocabulary.split_mentioned(name) == "test":
            mentions = side_files.mentions(SideFile(tree, name), index)
            listed.update(mentions.targets if mentions else ())
    return listed


def _is_companion(image: str, listed_stems: set[str], is_beside_listed: bool) -> bool:
    """Return whether an image that no label lists is the mask or the preview of one."""
    stem = without_suffix(file_name(image))
    masked_stem = vocabulary.without_mask_ending(stem)
    if masked_stem != stem and masked_stem in listed_stems:
        return True
    if is_beside_listed:
        return False
    if vocabulary.is_among_annotations(image):
        return True
    folder_name = file_name(folder_of(image))
    if folder_name.endswith("_json"):  # labelme draws the labels of `a.jpg` into `a_json/`
        return folder_name.removesuffix("_json") in listed_stems
    return stem in listed_stems and not stem.isdecimal()  # any folder may number its images


def _unmentioned(images: Iterable[str], mentioned: set[str]) -> list[str]:
    """Return the images that no problem names, by themselves or by a folder around them."""

    @functools.cache
    def is_folder_mentioned(prefix: str) -> bool:
        folder = prefix.rstrip("/")
        return bool(prefix) and (folder in mentioned or is_folder_mentioned(folder_of(folder)))

    return [i for i in images if i not in mentioned and not is_folder_mentioned(folder_of(i))]


def _with_parents(prefixes: Iterable[str]) -> set[str]:
    every = {""}
    for prefix in prefixes:
        while prefix not in every:
            every.add(prefix)
            prefix = folder_of(prefix.rstrip("/"))
    return every


def _outermost_unused(image: str, used_prefixes: set[str]) -> str:
    """Return the outermost folder around an image that is not one of `used_prefixes`."""
    folder = folder_of(image).rstrip("/")
    while folder_of(folder) not in used_prefixes:
        folder = folder_of(folder).rstrip("/")
    return folder
