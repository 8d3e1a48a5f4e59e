"""WebDataset: tar shards in which each image lies beside a `.cls`, `.json` or `.txt` member with its label."""

import contextlib
import functools
import itertools
from array import array
from collections.abc import Iterator
from pathlib import Path

from resnetkit.core.errors import ResnetkitError
from resnetkit.core.problems import Problem
from resnetkit.data.dataset import SPLIT_NAMES, UNSPLIT, Dataset
from resnetkit.data.readers import image_list
from resnetkit.data.readers.claims import Claim, Request, Strength
from resnetkit.data.readers.containers import finding, samples, tar_files, zip_files
from resnetkit.data.readers.text import read_text
from resnetkit.data.sources.packed import Container, InPlace, Packed, Spooled
from resnetkit.data.sources.scratch import Scratch

CLASS_FILES = (
    "classnames.txt",
    "classes.txt",
    "labels.txt",
)  # with a class's name on each line, in order
MEMBERS_TO_RECOGNISE = 1000
MOST_NAMED_CLASSES = 50_000


def claim(path: Path, request: Request) -> Claim | None:
    root, names, loose_images = finding.find_shards(path, tar_files.TAR_SUFFIXES)
    # A test split may have no labels, so a training shard is the one to look into.
    first = min(names, key=lambda name: finding.split_of(name) != "train", default=None)
    if first is None or not is_shard(root / first, strict=loose_images or not path.is_dir()):
        return None
    request.used_files.update(root / name for name in names)
    read = functools.cache(functools.partial(_read, path, root, names, request))
    evidence = f"{first} has a label file beside each image"
    return Claim(
        "WebDataset shards",
        evidence,
        read,
        first,
        Strength.LABEL_FILES if loose_images else Strength.SIGNATURE,
    )


def is_shard(path: Path, strict: bool = True) -> bool:
    """`strict` is for a tar that may be an archive of another layout with a file for each image, such as YOLO."""
    if zip_files.is_zip(path):
        return False
    with contextlib.closing(tar_files.members(path)) as found:
        listed = samples.samples(path, itertools.islice(found, MEMBERS_TO_RECOGNISE))
    beside = [sample for sample in listed if sample.texts]
    if not beside or not strict or any("cls" in sample.texts for sample in beside):
        return bool(beside)
    stated = [samples.fields(path, sample) for sample in beside]
    if 2 * len(beside) < len(listed) or any(map(samples.has_boxes, beside, stated)):
        return False
    labels = [samples.label_and_name(*one)[0] for one in zip(beside, stated, strict=True)]
    return any(label != [] for label in labels) and all(_is_short(label) for label in labels)


def _is_short(label: object) -> bool:
    texts = [
        item for item in (label if isinstance(label, list) else [label]) if isinstance(item, str)
    ]
    return all(len(text.split()) <= image_list.MOST_WORDS_IN_A_NAME for text in texts)


def _read(path: Path, root: Path, names: list[str], request: Request) -> Dataset:
    found = image_list.ImageList(problems=finding.missing_shards(names) if path.is_dir() else [])
    splits = finding.assign_splits(root, names, found.problems)
    scratch = functools.cache(lambda: Scratch([root / name for name in splits]))
    containers: list[Container] = []
    pairs: set[tuple[image_list.Labels, str | None]] = (
        set()
    )  # each label, with each text that may be its name
    stated_splits: list[object] = []
    for slot, (name, split) in enumerate(splits.items()):
        shard = root / name
        listed = samples.samples(shard, tar_files.members(shard))
        stated_splits += _record(shard, name, split, listed, found, pairs)
        if all(sample.offset is not None for sample in listed):
            offsets = array("q", (sample.offset or 0 for sample in listed))
            containers.append(
                InPlace(shard, offsets, array("q", (sample.size for sample in listed)))
            )
        else:
            images = functools.partial(
                _images, shard, array("q", (sample.position for sample in listed))
            )
            containers.append(Spooled(shard, len(listed), images, scratch(), slot))
        request.reporter.advance("listing shards", slot + 1, len(splits))
    if UNSPLIT in found.splits:  # the members' own folders may name the splits
        by_folder = [SPLIT_NAMES.get(name.partition("/")[0].lower()) for name in found.names]
        found.splits = [split or UNSPLIT for split in by_folder] if all(by_folder) else found.splits
    if any(stated_splits):
        stated = [finding.SPLIT_WORDS.get(str(split).lower()) for split in stated_splits]
        found.splits = finding.with_stated_splits(found.splits, stated, path.name, found.problems)
    found.labels = image_list.positions_of_ones(found.labels)
    found.class_names = _listed_classes(root, request)
    if not found.class_names:
        _use_texts_as_names(found, pairs)
    found.make_names_unique()
    return image_list.assemble(
        path, found, Packed(path, containers, found.names), request, by_class=True
    )


def _record(
    shard: Path,
    name: str,
    split: str,
    listed: list[samples.Sample],
    found: image_list.ImageList,
    pairs: set[tuple[image_list.Labels, str | None]],
) -> list[object]:
    """Adds the samples to `found`, and returns the split that each one's JSON states."""
    stated_splits: list[object] = []
    for sample in listed:
        stated = samples.fields(shard, sample)
        stated_splits.append(stated.get("split"))
        if samples.has_boxes(sample, stated) and "cls" not in sample.texts:
            raise ResnetkitError(
                f"{shard} is a WebDataset shard with boxes, beside {sample.image} for one. Only labels of whole "
                "images are read from shards. Export the boxes as COCO, YOLO or VOC."
            )
        label, text = samples.label_and_name(sample, stated)
        labels = image_list.as_labels(label, f"In {shard}, {sample.image}")
        found.add(sample.image, split, labels)
        if labels and len(pairs) <= MOST_NAMED_CLASSES:
            pairs.add((labels, text))
    if extra := next((sample for sample in listed if sample.other_images), None):
        detail = f"its samples have several images; {extra.image} is used, and not {extra.other_images[0]}"
        found.problems.append(Problem("ignored", name, detail))
    if not listed:
        found.problems.append(Problem("ignored", name, "a shard with no images"))
    return stated_splits


def _images(shard: Path, positions: "array[int]") -> Iterator[bytes]:
    wanted = set(positions)
    return (
        member.read()
        for position, member in enumerate(tar_files.members(shard))
        if position in wanted
    )


def _listed_classes(root: Path, request: Request) -> list[str]:
    """From a file beside the shards, or above them if they are in a split's folder."""
    folders = [root, root.resolve().parent] if finding.split_of(root.resolve().name) else [root]
    file = next(
        (folder / name for folder in folders for name in CLASS_FILES if (folder / name).is_file()),
        None,
    )
    request.used_files.update(filter(None, [file]))
    return (
        [line for line in read_text(file, request.reporter).splitlines() if line.strip()]
        if file
        else []
    )


def _use_texts_as_names(
    found: image_list.ImageList, pairs: set[tuple[image_list.Labels, str | None]]
) -> None:
    """Texts beside numbered labels are the classes' names if the two match one to one. Otherwise they are captions."""
    names = {
        labels: image_list.as_labels(text, "")
        for labels, text in pairs
        if text and labels != (image_list.NO_LABEL,)
    }
    labelled = {labels for labels in found.labels if labels not in ((), (image_list.NO_LABEL,))}
    one_to_one = (
        len(names) == len(set(names.values())) == sum(labels in labelled for labels, _ in pairs)
    )
    if (
        one_to_one
        and set(names) == labelled
        and all(len(own) == 1 and isinstance(own[0], int) for own in names)
    ):
        found.labels = [names.get(labels, labels) for labels in found.labels]
