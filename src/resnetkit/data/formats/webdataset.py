"""WebDataset: tar shards in which each image lies beside a `.cls`, `.json` or `.txt` member.

Members whose names agree up to the first dot are one *sample*.
"""

import contextlib
import functools
import itertools
import json
import re
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from resnetkit.config.card import MAX_CLASSES
from resnetkit.core.errors import ResnetkitError
from resnetkit.data.classes import tidy
from resnetkit.data.formats import shards
from resnetkit.data.formats.protocol import Confidence, Format, FormatMatch
from resnetkit.data.parsing import documents, headings, members
from resnetkit.data.parsing.members import Member, MemberKind
from resnetkit.data.pipeline import cells, naming, records
from resnetkit.data.pipeline.records import Inventory, Item, Label, Labels, Order, Request
from resnetkit.data.sources.packed import Container, InPlace, Packed, Spooled
from resnetkit.data.sources.scratch import Scratch
from resnetkit.data.tree import Tree, file_name, folder_of, is_image

LAYOUT = "WebDataset shards"
CLASS_FILES = ("classnames.txt", "classes.txt", "labels.txt")  # a class's name on each line
# The suffixes of members with labels, and the kind of each.
TEXT_KINDS = {
    **dict.fromkeys(("cls", "cls2", "class", "label"), "cls"),
    "json": "json",
    "txt": "txt",
}
MAX_LABEL_BYTES = 1 << 20
MEMBERS_PROBED = 1000
YOLO_ROW = re.compile(r"\s*\d+( +-?[\d.e-]+){4,}")

NamePairs = set[tuple[Labels, str | None]]  # each label, with each text that may be its name


@dataclass
class _ShardSample:
    image: str  # the member's name
    position: int  # among the shard's members
    offset: int | None
    size: int
    texts: dict[str, str] = field(default_factory=dict)  # by kind
    other_images: list[str] = field(default_factory=list)

    def fields(self, shard: Path) -> dict[str, Any]:
        """Return the JSON member's object. A bare value or list is its label."""
        try:
            content = json.loads(self.texts.get("json", "{}"))
        except (ValueError, RecursionError) as error:
            message = f"In {shard}, the JSON beside {self.image} is damaged ({error})."
            raise ResnetkitError(message) from error
        return content if isinstance(content, dict) else {"label": content}

    def label_and_name(self, fields: dict[str, Any]) -> tuple[Any, str | None]:
        """Return the label in the most definite member, and any text that may name its class."""
        text = self.texts.get("txt", "").strip() or None
        label = _field(fields, headings.LABEL, headings.CLASS_NUMBER, headings.CLASS_NAME)
        names = [_field(fields, headings.CLASS_NAME), text]
        if "cls" in self.texts:
            names.insert(1, label)
            label = _parsed(self.texts["cls"])
        elif label is None:
            return _parsed(text or ""), None
        return label, next((name for name in names if isinstance(name, str)), None)

    def has_boxes(self, fields: dict[str, Any]) -> bool:
        row, label = YOLO_ROW.match(self.texts.get("txt", "")), fields.get("label")
        has_records = isinstance(label, list) and any(isinstance(entry, dict) for entry in label)
        has_key = _key_among(tuple(fields), headings.BOX, headings.OBJECTS)
        return bool(has_key or has_records or (row and "." in row[0]))


Bundle = tuple[list[_ShardSample], dict[str, str]]  # the images of one key, and its texts by name


def detect(tree: Tree, request: Request) -> FormatMatch | None:
    names, has_loose_images = shards.find(tree, members.TAR_SUFFIXES)
    if not names:
        return None
    first = shards.most_telling(names)
    if not is_shard(tree.root / first, strict=has_loose_images or tree.file is not None):
        return None
    confidence = Confidence.LABEL_FILES if has_loose_images else Confidence.SIGNATURE
    return FormatMatch(
        tree, names, False, confidence, f"{first} has a label file beside each image"
    )


def read(match: FormatMatch, request: Request) -> Inventory:
    tree = match.tree
    inventory = Inventory(tree, LAYOUT, order=Order.BY_CLASS, path=tree.path)
    inventory.are_images_found, inventory.label_heading = True, "label"
    files = shards.splits_of_files(inventory, match.files)
    scratch = functools.cache(lambda: Scratch([tree.root / name for name in files]))
    containers: list[Container] = []
    pairs: NamePairs = set()
    stated_splits = []
    for slot, (name, split) in enumerate(files.items()):
        shard = tree.root / name
        samples = _samples(shard, members.of_tar(shard))
        stated_splits += _add_samples(inventory, name, split, samples, pairs, request)
        if all(sample.offset is not None for sample in samples):
            offsets = array("q", (sample.offset or 0 for sample in samples))
            sizes = array("q", (sample.size for sample in samples))
            containers.append(InPlace(shard, offsets, sizes))
        else:
            positions = array("q", (sample.position for sample in samples))
            contents = functools.partial(_contents, shard, positions)
            containers.append(Spooled(shard, len(samples), contents, scratch(), slot))
        request.reporter.advance("listing shards", slot + 1, len(files))

    if any(stated_splits):
        shards.use_stated_splits(inventory, stated_splits)
    inventory.declare_classes(_listed_classes(inventory))
    inventory.class_names = inventory.class_names or _texts_as_names(pairs)
    shards.make_names_unique(inventory.items)
    inventory.source = Packed(tree.path, containers, [item.image for item in inventory.items])
    return inventory


NEEDS = "tar files with a label beside each image"
FORMAT = Format("webdataset", LAYOUT, NEEDS, detect, read, has_columns=True)


def is_shard(path: Path, strict: bool = True) -> bool:
    """Return whether a tar is a shard. `strict` is for one that may be an archive of YOLO data."""
    if members.is_zip(path):
        return False
    with contextlib.closing(members.of_tar(path)) as contents:
        samples = _samples(path, itertools.islice(contents, MEMBERS_PROBED))
    with_texts = [sample for sample in samples if sample.texts]
    if not with_texts or not strict or any("cls" in sample.texts for sample in with_texts):
        return bool(with_texts)
    if 2 * len(with_texts) < len(samples):
        return False
    labels = []
    for sample in with_texts:
        fields = sample.fields(path)
        if sample.has_boxes(fields):
            return False
        label, _ = sample.label_and_name(fields)
        labels += label if isinstance(label, list) else [label]
    word_counts = [len(str(label).split()) for label in labels]
    return bool(labels) and max(word_counts) <= cells.MOST_WORDS_IN_A_NAME


def _samples(shard: Path, contents: Iterable[Member]) -> list[_ShardSample]:
    """Return the samples in their images' order. A sample's members need not be adjacent."""
    bundles: list[Bundle] = []
    by_key: dict[str, Bundle] = {}
    for position, member in enumerate(contents):
        name = member.name.removeprefix("./")
        file = file_name(name)
        is_text = file.rpartition(".")[2].lower() in TEXT_KINDS and member.size <= MAX_LABEL_BYTES
        if member.kind is not MemberKind.FILE or file.startswith("."):
            continue
        if not (is_text or is_image(file)):
            continue
        key = folder_of(name) + file.partition(".")[0]
        if key not in by_key or name in by_key[key][1]:  # a repeated name starts another sample
            bundles.append(([], {}))
            by_key[key] = bundles[-1]
        images, texts = by_key[key]
        texts[name] = documents.to_text(member.read(), f"{shard}/{name}") if is_text else ""
        if not is_text:
            images.append(_ShardSample(name, position, member.offset, member.size))
    samples = itertools.chain.from_iterable(_with_texts(*bundle) for bundle in bundles)
    return sorted(samples, key=lambda sample: sample.position)


def _with_texts(images: list[_ShardSample], texts: dict[str, str]) -> list[_ShardSample]:
    """Give the images of one key their texts. They are one photo with its masks, or several."""
    by_stem: dict[str, dict[str, str]] = defaultdict(dict)
    for name, text in texts.items():
        if not is_image(name):
            stem, _, suffix = name.rpartition(".")
            by_stem[stem][TEXT_KINDS[suffix.lower()]] = text
    stems = {image.image.rpartition(".")[0] for image in images}
    if len(stems & by_stem.keys()) > 1:  # different photos, with dots in their names: cat.1, cat.2
        for image in images:
            image.texts = by_stem[image.image.rpartition(".")[0]]
        return images
    if not images:
        return []
    main, *others = sorted(images, key=lambda image: image.image.count("."))  # 7.jpg, 7.mask.png
    main.other_images = [image.image for image in others]
    for texts_by_kind in by_stem.values():
        main.texts |= texts_by_kind
    return [main]


def _add_samples(
    inventory: Inventory,
    name: str,
    split: str | None,
    samples: list[_ShardSample],
    pairs: NamePairs,
    request: Request,
) -> list[object]:
    """Add an item for each sample, and return the split that each one's JSON states."""
    shard, stated_splits = inventory.root / name, []
    shared: dict[Labels, Labels] = {}  # so that a million images hold few tuples
    for sample in samples:
        fields = sample.fields(shard)
        stated_splits.append(_field(fields, ("split",)))
        label, text = sample.label_and_name(fields)
        stated_keys = [key for key in request.options.label_columns if key in fields]
        if stated_keys:
            label, text = [fields[key] for key in stated_keys], None
            label = label[0] if len(label) == 1 else label
            request.used_flags.add("--label-column")
        elif sample.has_boxes(fields) and "cls" not in sample.texts:
            raise ResnetkitError(
                f"{shard} is a WebDataset shard with boxes, beside {sample.image} for one. Only "
                "labels of whole images are read from shards. Export the boxes as COCO or YOLO."
            )
        labels = records.as_labels(label, f"In {shard}, {sample.image}")
        inventory.add(Item(sample.image, name, shared.setdefault(labels, labels), split=split))
        if labels not in ((), (naming.NO_LABEL,)) and len(pairs) <= MAX_CLASSES:
            pairs.add((labels, text))

    several = next((sample for sample in samples if sample.other_images), None)
    if several:
        detail = (
            f"its samples have several images; {several.image} is used, and not "
            f"{several.other_images[0]}"
        )
        inventory.report("ignored", name, detail)
    if not samples:
        inventory.report("ignored", name, "a shard with no images")
    return stated_splits


@functools.lru_cache(maxsize=64)
def _key_among(keys: tuple[str, ...], *tiers: Sequence[str]) -> str | None:
    return headings.first(keys, *tiers)


def _field(fields: dict[str, Any], *tiers: Sequence[str]) -> Any:
    return fields.get(_key_among(tuple(fields), *tiers) or "")


def _parsed(text: str) -> list[int] | list[float] | list[str]:
    text = text.strip()
    if re.fullmatch(r"-?\d{1,18}([\s,]+\d{1,18})*", text):
        return [int(number) for number in re.split(r"[\s,]+", text)]
    return [float(text)] if re.fullmatch(r"-?\d+\.\d+", text) else text.splitlines()


def _contents(shard: Path, positions: Iterable[int]) -> Iterator[bytes]:
    wanted = set(positions)
    for position, member in enumerate(members.of_tar(shard)):
        if position in wanted:
            yield member.read()


def _listed_classes(inventory: Inventory) -> list[str]:
    """Read the list beside the shards, or above them if they are in a split's folder."""
    is_split_folder = shards.split_of(inventory.root.resolve().name)
    for prefix, name in itertools.product(["", "../"] if is_split_folder else [""], CLASS_FILES):
        if inventory.tree.has_file(prefix + name):
            return inventory.lines(prefix + name)
    return []


def _texts_as_names(pairs: NamePairs) -> dict[Label, str] | None:
    """Return the texts beside class numbers, if they match one to one as captions do not."""
    names: dict[Label, str] = {}
    for labels, text in pairs:
        if len(labels) != 1 or not isinstance(labels[0], int) or not text:
            return None
        names[labels[0]] = tidy(text)
    return names if names and len(pairs) == len(names) == len(set(names.values())) else None
