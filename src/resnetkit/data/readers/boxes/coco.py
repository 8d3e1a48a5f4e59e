"""COCO: a JSON file for each split, in `annotations/` or beside its images."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import TypeVar

from resnetkit.core.errors import ResnetkitError, listing
from resnetkit.core.progress import Reporter
from resnetkit.data.objects import UnusableLabels
from resnetkit.data.readers.boxes import coco_objects, documents, paths
from resnetkit.data.readers.boxes.coco_objects import Annotation, Category, Image
from resnetkit.data.readers.boxes.image_finder import ImageFinder
from resnetkit.data.readers.boxes.listing import Listing
from resnetkit.data.readers.claims import Request
from resnetkit.data.readers.directories import entries
from resnetkit.data.readers.text import read_text

T = TypeVar("T")


@dataclass(frozen=True)
class _Images:
    images: list[Image]
    categories: list[Category]


@dataclass(frozen=True)
class _File(_Images):
    annotations: list[Annotation]


def read(path: Path, request: Request) -> Listing | None:
    root, names = paths.label_files(path, ".json")
    # COCO's own download has captions and keypoints beside the instances.
    instances = [name for name in names if Path(name).name.lower().startswith("instances")]
    found, by_split = Listing(root, "COCO"), dict[str | None, str]()
    for name in instances or names:
        if (content := _parse(root / name, request.reporter)) is None:
            continue
        split = paths.split_of_file(name) if path.is_dir() else None
        if by_split and (split in by_split or None in (split, *by_split)):
            raise ResnetkitError(
                f"{root} has several COCO files, {listing([*by_split.values(), name])}, and their names do not make "
                "them different splits. Put train, val or test in each name, or give the path of one as DATA."
            )
        by_split[split] = name
        _add(found, name, split, content, request.reporter)
    for name in names if instances else ():
        if name not in instances and paths.folder_of(name) == paths.folder_of(instances[0]):
            found.report(
                "ignored",
                name,
                "only the files named instances are read. To use it, give its path as DATA",
            )
    found.label_files = list(by_split.values())
    return found if by_split else None


def listed_images(path: Path) -> tuple[list[tuple[Path, int | str]], list[str]]:
    """The file's images with their ids, and the names of those that are not found. It needs no annotations."""
    root, label_file = paths.placed(path)
    images = _validated(path, documents.read_json(path, "COCO"), _Images).images
    names = _locate(root, label_file, images)
    if not any(names):
        raise ResnetkitError(
            f"None of the images that {path} lists is beside it, or in a folder near it."
        )
    pairs = list(zip(images, names, strict=True))
    return [(root / name, one.id) for one, name in pairs if name], [
        one.file_name for one, name in pairs if not name
    ]


def listed_categories(path: Path) -> dict[str, int]:
    categories = _validated(path, documents.read_json(path, "COCO"), _Images).categories
    return {str(category.name): category.id for category in categories}


def _parse(path: Path, reporter: Reporter) -> _File | None:
    """None for a JSON file of another kind."""
    if (start := documents.head(path)).startswith(b"["):
        documents.refuse_deep_start(start, path)
        return None
    text = read_text(path, reporter)
    has_keys = '"images"' in text or '"annotations"' in text
    # An emptied file with a split's name must not drop that split unnoticed.
    if not (has_keys or (len(text) < 100 and paths.split_in(path.name))):
        return None
    try:
        content = documents.parse_json(text, path)
    except UnusableLabels as fault:
        raise ResnetkitError(
            f"{path} is not a whole COCO file: {fault}. Export it again."
        ) from None
    if not (isinstance(content, dict) and {"images", "annotations"} <= content.keys()):
        return None
    first = content["annotations"][:1] if isinstance(content["annotations"], list) else []
    if any(isinstance(one, dict) and "caption" in one and "bbox" not in one for one in first):
        return None
    return _validated(path, content, _File)


def _validated(path: Path, content: object, kind: type[T]) -> T:
    try:
        return documents.validated(content, kind)
    except UnusableLabels as fault:
        raise ResnetkitError(
            f"{path} is not a whole COCO file ({fault}). Export it again."
        ) from None


def _add(
    found: Listing, label_file: str, split: str | None, content: _File, reporter: Reporter
) -> None:
    path = found.root / label_file
    for kind, ids in (
        ("image", [i.id for i in content.images]),
        ("category", [c.id for c in content.categories]),
    ):
        if twice := [key for key, count in Counter(ids).items() if count > 1]:
            raise ResnetkitError(
                f"{path} uses the {kind} ids {listing(twice)} more than once. Give each its own."
            )
    located = list(
        zip(content.images, _locate(found.root, label_file, content.images), strict=True)
    )
    coco_objects.add(
        found, label_file, split, located, content.categories, content.annotations, reporter
    )


def _locate(root: Path, label_file: str, images: list[Image]) -> list[str | None]:
    """The file does not say where its images are. They are in the likely folder that has the most of them."""
    # A URL, as LVIS has, ends in the folder and the name that the image has in the download.
    written = [
        paths.posix(image.file_name).parts[-2 if "://" in image.file_name else 0 :]
        for image in images
    ]
    names = [PurePosixPath(*parts).as_posix() for parts in written]
    home, split = paths.folder_of(label_file), paths.split_of_file(label_file)
    candidates = []
    for place in dict.fromkeys((home, paths.folder_of(home.rstrip("/")), "")):
        inner = [f"{place}{name}/" for name in entries(root / place)[0]]
        nested = [
            f"{prefix}{name}/"
            for prefix in inner
            if prefix[len(place) : -1].lower() in (*paths.IMAGE_FOLDERS, "data")
            for name in entries(root / prefix)[0]
        ]
        candidates += [place, *inner, *nested]
    # Splits often number their images alike, so another split's folder must not stand in.
    named = {prefix: paths.split_in(*prefix.split("/")) for prefix in candidates}
    likely = sorted(
        (p for p in named if not split or named[p] in (split, None)),
        key=lambda p: named[p] != split,
    )
    sample = names[:: len(names) // 200 + 1]
    for spelling in (str, lambda name: name.rpartition("/")[2]):
        hits = {
            prefix: sum(paths.is_file(root / (prefix + spelling(name))) for name in sample)
            for prefix in likely
        }
        if hits and hits[best := max(hits, key=hits.__getitem__)]:
            return [
                path if paths.is_file(root / (path := best + spelling(name))) else None
                for name in names
            ]
    finder = ImageFinder(Listing(root, "COCO"))
    return [finder.find(name, label_file, split) for name in names]
