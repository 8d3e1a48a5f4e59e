"""PASCAL VOC: an XML file for each image, in `Annotations/` or beside the images."""

from pathlib import Path
from xml.etree.ElementTree import Element

from resnetkit.core.errors import ResnetkitError, listing
from resnetkit.data.dataset import SPLIT_NAMES
from resnetkit.data.objects import UnusableLabels
from resnetkit.data.readers.boxes import documents, paths, voc_objects
from resnetkit.data.readers.boxes.listing import LabelledImage, Listing
from resnetkit.data.readers.claims import Request
from resnetkit.data.readers.directories import entries, is_image, walk

LABEL_FOLDERS = ("annotations", "annotation", "annots", "xml", "xmls", "labels")
MASK_FOLDERS = ("segmentationobject", "masks", "instances")


def read(path: Path, request: Request) -> Listing | None:
    if not path.is_dir():
        if path.suffix.lower() == ".xml" and b"<annotation>" in documents.head(path):
            raise ResnetkitError(
                f"{path} is PASCAL VOC's file for one image. Give the folder of all of them."
            )
        return None
    found = _read(path, paths.places(path))
    if path.absolute().name.lower() in LABEL_FOLDERS and not (found and found.entries):
        return _read(path.absolute().parent, paths.places(path.absolute().parent))
    # CVAT writes polygons only as PNGs, beside XML files with no objects. The reader of instance PNGs takes those.
    if (
        found
        and any(one.instances for one in found.entries)
        and not any(one.boxes for one in found.entries)
    ):
        return None
    return found


def _read(root: Path, places: list[str]) -> Listing | None:
    found = Listing(root, "VOC")
    for place in places:
        labels, images, masks = (
            paths.child(root / place, names)
            for names in (LABEL_FOLDERS, paths.IMAGE_FOLDERS, MASK_FOLDERS)
        )
        files = _named(root, place, labels, ".xml") or _named(root, place, images, ".xml")
        if (
            files := files
            or _named(root, place, None, ".xml")
            or _without_suffix(root, place, labels)
        ):
            pictures, instances = (
                _named(root, place, images, ""),
                _named(root, place, masks, ".png") if masks else {},
            )
            _read_place(found, place, files, pictures, instances)
            found.choose_by = labels if not place else found.choose_by
    return found if found.label_files else None


def _named(root: Path, place: str, folder: str | None, suffix: str) -> dict[str, str]:
    """The files with `suffix`, or without one the images, in `folder` or else in `place`: short name to path."""
    prefix = f"{place}{folder}/" if folder else place
    names = walk(root / prefix) if folder else entries(root / prefix)[1]
    return {n: prefix + n for n in names if (n.lower().endswith(suffix) if suffix else is_image(n))}


def _without_suffix(root: Path, place: str, folder: str | None) -> dict[str, str]:
    """As `_named`, for XML files that have no suffix, as in Stanford Dogs."""
    prefix = f"{place}{folder}/"
    files = {
        f"{n}.xml": prefix + n
        for n in (walk(root / prefix) if folder else ())
        if not Path(n).suffix
    }
    return files if files and b"<annotation" in documents.head(root / min(files.values())) else {}


def _read_place(
    found: Listing,
    place: str,
    files: dict[str, str],
    pictures: dict[str, str],
    instances: dict[str, str],
) -> None:
    images, lists = paths.by_stem(pictures), image_sets(found.root / place, "main")
    masks = {paths.stem(name).lower(): found.root / path for name, path in instances.items()}
    unlabelled, files_before = set(pictures), len(found.label_files)
    for short, file in files.items():
        key = paths.stem(short).lower()
        twins = images.get(key) or images.get(paths.UPLOAD_PREFIX.sub("", key), [])
        unlabelled -= set(twins)
        with found.reading(file):
            if (top := _annotation(found, file, has_image=bool(twins))) is None:
                continue
            # Renaming files leaves <filename> behind, so it counts only where the XML's own name finds no one image.
            named = paths.posix(voc_objects.text(top, "filename")).name
            if len(twins) != 1:
                twins = (
                    [named] if named in pictures and (named in twins or named in unlabelled) else []
                )
                if twins and not images.get(key) and f"{paths.stem(named)}.xml" in files:
                    twins = []
                unlabelled -= set(twins)
            if not twins:
                found.report("missing", file, "no one image has its name")
            elif lists and key not in lists:
                found.report("ignored", pictures[twins[0]], "in no list of ImageSets")
            else:
                split = (
                    lists[key]
                    if lists
                    else paths.split_in(*place.split("/"), *short.split("/")[:-1])
                )
                boxes, size = voc_objects.boxes(top, found, file), voc_objects.size(top)
                image = pictures[twins[0]]
                found.entries.append(
                    LabelledImage(image, file, split, boxes, size, instances=masks.get(key))
                )
    if len(found.label_files) > files_before:
        for name in sorted(unlabelled):
            found.report("unlabelled", pictures[name], "it has no XML file")
        for name in sorted(set(lists) - set(paths.by_stem(files))):
            found.report("missing", name, "listed in ImageSets, but it has no XML file")


def _annotation(found: Listing, file: str, has_image: bool) -> Element | None:
    """The file's top element, or None if it is XML of another kind."""
    try:
        top = (
            None
            if b"<annotations" in documents.head(found.root / file)
            else documents.read_xml(found.root / file)
        )
    except UnusableLabels:
        found.label_files += [
            file
        ] * has_image  # a damaged file is evidence only if it is named after an image
        raise
    if top is None or top.tag != "annotation":
        found.report("ignored", file, "not a VOC annotation")
        return None
    found.label_files.append(file)
    return top


def image_sets(folder: Path, kind: str) -> dict[str, str]:
    """The split of each name in the lists of `ImageSets/kind`. `trainval` stands in for a missing training list."""
    if not (sets := paths.child(folder, ["imagesets"])):
        return {}
    home = folder / sets / (paths.child(folder / sets, [kind]) or "")
    listed: dict[str, set[str]] = {}
    for name in paths.files(home, ".txt"):
        if (word := paths.stem(name).lower()) in (*SPLIT_NAMES, "trainval"):
            lines = [line.strip('"').lower() for line in documents.lines(home / name)]
            names = {paths.stem(line) if is_image(line) else line for line in lines if line}
            listed.setdefault(SPLIT_NAMES.get(word, word), set()).update(names)
    if (both := listed.pop("trainval", set())) and not listed.get("train"):
        listed["train"] = both - listed.get("val", set())
    splits: dict[str, str] = {}
    for split, names in listed.items():
        if twice := sorted(names & splits.keys()):
            raise ResnetkitError(
                f"{home} lists {listing(twice)} in both {splits[twice[0]]} and {split}. Keep each in one split."
            )
        splits |= dict.fromkeys(names, split)
    return splits
