"""Well-known data sets whose labels are in text files of their own design."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from resnetkit.core.errors import ResnetkitError
from resnetkit.data.formats.protocol import Confidence, Format, FormatMatch
from resnetkit.data.parsing import documents
from resnetkit.data.pipeline.records import Inventory, Item, Request
from resnetkit.data.tree import Tree
from resnetkit.data.vocabulary import SPLITS


def _pairs(root: Path, name: str) -> dict[str, str]:
    """Return the rest of each line of a file by its first word."""
    pairs = {}
    for number, line in enumerate(documents.read_text(root / name).splitlines(), 1):
        words = line.split(maxsplit=1)
        if not words or line.startswith("#"):
            continue
        if len(words) < 2 or words[0] in pairs:
            raise ResnetkitError(
                f"{root / name}, line {number}: a repeated or empty entry. Copy the file again."
            )
        pairs[words[0]] = words[1].strip()
    return pairs


def _cub(tree: Tree) -> Iterator[Item]:
    labels = _pairs(tree.root, "image_class_labels.txt")
    classes = _pairs(tree.root, "classes.txt")
    is_training = _pairs(tree.root, "train_test_split.txt")
    for number, image in _pairs(tree.root, "images.txt").items():
        if labels.get(number) not in classes or is_training.get(number) not in ("0", "1"):
            raise ResnetkitError(
                f"The lists in {tree.root} give no class or no split for image {number}. "
                "Copy them again."
            )
        split = "train" if is_training[number] == "1" else "test"
        yield Item(f"images/{image}", "images.txt", (classes[labels[number]],), split=split)


def _pets(tree: Tree) -> Iterator[Item]:
    for file, split in (("annotations/trainval.txt", "train"), ("annotations/test.txt", "test")):
        for name in _pairs(tree.root, file):
            breed = name.rpartition("_")[0] or name
            yield Item(f"images/{name}.jpg", file, (breed,), split=split)


def _tiny_imagenet(tree: Tree) -> Iterator[Item]:
    for folder in tree.folders("train/"):
        for image in tree.images_under(f"train/{folder}/"):
            yield Item(image, "", (folder,), split="train")
    file = "val/val_annotations.txt"
    for name, label_and_box in _pairs(tree.root, file).items():
        yield Item(f"val/images/{name}", file, (label_and_box.split()[0],), split="val")


def _aircraft(tree: Tree) -> Iterator[Item]:
    for split in SPLITS:
        file = f"images_variant_{split}.txt"
        for name, variant in _pairs(tree.root, file).items():
            yield Item(f"images/{name}.jpg", file, (variant,), split=split)


@dataclass(frozen=True)
class PublishedSet:
    name: str  # for --layout
    title: str
    items: Callable[[Tree], Iterator[Item]]
    signs: tuple[str, ...]  # files, and folders that are not empty, which it always has
    unread: dict[str, str]  # other paths of it, each with the reason

    def detect(self, tree: Tree, request: Request) -> FormatMatch | None:
        if tree.file or not all(_is_present(tree, sign) for sign in self.signs):
            return None
        return FormatMatch(tree, self.signs[:1], False, Confidence.SIGNATURE)

    def read(self, match: FormatMatch, request: Request) -> Inventory:
        inventory = Inventory(match.tree, self.title, reviews_side_files=False)
        inventory.items = list(self.items(match.tree))
        for name, reason in self.unread.items():
            if (inventory.root / name).exists():
                inventory.report("ignored", name, reason)
        return inventory

    def as_format(self) -> Format:
        return Format(self.name, self.title, ", ".join(self.signs), self.detect, self.read)


def _is_present(tree: Tree, sign: str) -> bool:
    # Users often sort Tiny ImageNet's validation images into classes, and leave val/images/ empty.
    if tree.has_folder(sign):
        return bool(tree.files(f"{sign}/") or tree.folders(f"{sign}/"))
    return tree.has_file(sign)


SETS = (
    PublishedSet(
        "cub",
        "CUB-200",
        _cub,
        ("image_class_labels.txt", "images.txt", "train_test_split.txt", "classes.txt"),
        {"bounding_boxes.txt": "only the classes of whole images are read"},
    ),
    PublishedSet(
        "oxford-pet",
        "Oxford-IIIT Pet",
        _pets,
        ("annotations/list.txt", "annotations/trainval.txt", "annotations/test.txt", "images"),
        {
            "annotations/xmls": "boxes, which --task detect reads",
            "annotations/trimaps": "masks, which --task semantic reads",
        },
    ),
    PublishedSet(
        "tiny-imagenet",
        "Tiny ImageNet",
        _tiny_imagenet,
        ("val/val_annotations.txt", "val/images", "train"),
        {"test": "it has no labels, so it is left out"},
    ),
    PublishedSet(
        "fgvc-aircraft",
        "FGVC-Aircraft",
        _aircraft,
        tuple(f"images_variant_{split}.txt" for split in SPLITS),
        {"images_box.txt": "only the variants of whole images are read"},
    ),
)
FORMATS = [published.as_format() for published in SETS]
