"""The samples of one WebDataset shard: members whose names agree up to the first dot belong to one sample."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from resnetkit.core.errors import ResnetkitError
from resnetkit.data.readers.containers.members import Kind, Member
from resnetkit.data.readers.directories import is_image
from resnetkit.data.readers.text import to_text

LABEL_SUFFIXES = {
    "cls": "cls",
    "cls2": "cls",
    "class": "cls",
    "label": "cls",
    "json": "json",
    "txt": "txt",
}
LABEL_KEYS = (
    "label",
    "labels",
    "cls",
    "class",
    "classes",
    "class_id",
    "category",
    "category_id",
    "target",
    "tags",
)
NAME_KEYS = ("class_name", "classname", "label_name", "label_text", "category_name")
BOX_KEYS = ("objects", "bbox", "bboxes", "boxes", "annotations", "shapes")
MAX_LABEL_BYTES = 1 << 20


@dataclass
class Sample:
    image: str  # the member's name
    position: int  # among the shard's members
    offset: int | None
    size: int
    texts: dict[str, str] = field(default_factory=dict)  # by "cls", "json" and "txt"
    other_images: list[str] = field(default_factory=list)


def samples(shard: Path, members: Iterable[Member]) -> list[Sample]:
    """In the order of their images. A sample's members need not be adjacent, since `tar` writes in any order."""
    groups: list[tuple[list[Sample], dict[str, str]]] = []
    by_key: dict[str, tuple[list[Sample], dict[str, str]]] = {}
    for position, member in enumerate(members):
        name = member.name.removeprefix("./")
        folder, _, file = name.rpartition("/")
        is_label = (
            file.rpartition(".")[2].lower() in LABEL_SUFFIXES and member.size <= MAX_LABEL_BYTES
        )
        if member.kind is not Kind.FILE or file.startswith(".") or not (is_label or is_image(file)):
            continue
        key = f"{folder}/{file.partition('.')[0]}"
        if (
            key not in by_key or name in by_key[key][1]
        ):  # a name that comes again starts another sample
            groups.append(([], {}))
            by_key[key] = groups[-1]
        images, texts = by_key[key]
        texts[name] = to_text(member.read(), f"{shard}/{name}") if is_label else ""
        if not is_label:
            images.append(Sample(name, position, member.offset, member.size))
    found = [sample for group in groups for sample in _labelled(*group)]
    return sorted(found, key=lambda sample: sample.position)


def _labelled(images: list[Sample], texts: dict[str, str]) -> list[Sample]:
    labels = [(*name.rsplit(".", 1), text) for name, text in texts.items() if not is_image(name)]
    if len(images) < 2:
        for image in images:
            image.texts = {LABEL_SUFFIXES[suffix.lower()]: text for _, suffix, text in labels}
        return images
    by_stem: dict[str, dict[str, str]] = {}
    for stem, suffix, text in labels:
        by_stem.setdefault(stem, {})[LABEL_SUFFIXES[suffix.lower()]] = text
    stems = [image.image.rpartition(".")[0] for image in images]
    if (
        sum(stem in by_stem for stem in set(stems)) > 1
    ):  # different photos, with dots in their names: cat.1, cat.2
        for image, stem in zip(images, stems, strict=True):
            image.texts = by_stem.get(stem, {})
        return images
    main, *others = sorted(
        images, key=lambda image: image.image.count(".")
    )  # 7.jpg comes before 7.mask.png
    main.other_images = [image.image for image in others]
    return _labelled([main], texts)


def fields(shard: Path, sample: Sample) -> dict[str, Any]:
    """The sample's JSON object, under lower-case keys. A bare value or list is its label."""
    try:
        content = json.loads(sample.texts["json"]) if "json" in sample.texts else {}
    except (ValueError, RecursionError) as error:
        raise ResnetkitError(
            f"In {shard}, the JSON beside {sample.image} is damaged ({error})."
        ) from error
    return (
        {key.lower(): value for key, value in content.items()}
        if isinstance(content, dict)
        else {"label": content}
    )


def label_and_name(sample: Sample, stated: dict[str, Any]) -> tuple[Any, str | None]:
    """The sample's label, by the most definite of its members; and any text beside it that may be the class's name."""
    text = sample.texts.get("txt", "").strip() or None
    name = next((stated[key] for key in NAME_KEYS if isinstance(stated.get(key), str)), None)
    label = next((stated[key] for key in LABEL_KEYS if key in stated), name)
    if "cls" in sample.texts:
        return _parsed(sample.texts["cls"]), name or (label if isinstance(label, str) else text)
    return (_parsed(text or ""), None) if label is None else (label, name or text)


def _parsed(text: str) -> list[int] | list[float] | list[str]:
    if re.fullmatch(r"-?\d{1,18}([\s,]+\d{1,18})*", text := text.strip()):
        return [int(number) for number in re.split(r"[\s,]+", text)]
    return [float(text)] if re.fullmatch(r"-?\d+\.\d+", text) else text.splitlines()


def has_boxes(sample: Sample, stated: dict[str, Any]) -> bool:
    """A row of five or more numbers, some with decimals, is YOLO's."""
    row = re.match(r"\s*\d+( +-?[\d.e-]+){4,}", sample.texts.get("txt", ""))
    listed = stated.get("label")
    return (
        any(key in stated for key in BOX_KEYS)
        or bool(row and "." in row[0])
        or (isinstance(listed, list) and any(isinstance(item, dict) for item in listed))
    )
