"""Apple's Create ML, as Roboflow and labelImg also write it: a JSON list of images. Each box is given by its centre."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from resnetkit.core.errors import ResnetkitError
from resnetkit.data.readers.boxes import conventions, documents, paths
from resnetkit.data.readers.boxes.conventions import Convention, Numbers
from resnetkit.data.readers.boxes.image_finder import ImageFinder
from resnetkit.data.readers.boxes.listing import Box, LabelledImage, Listing
from resnetkit.data.readers.claims import Request

LAYOUT = "CreateML"
IMAGE_KEYS = ("image", "imagefilename", "imageFilename", "path")


@dataclass(frozen=True)
class _Coordinates:
    x: float
    y: float
    width: float
    height: float


@dataclass(frozen=True)
class _Object:
    label: str | int
    coordinates: _Coordinates


def read(path: Path, request: Request) -> Listing | None:
    root, names = paths.label_files(path, ".json")
    starts = {
        name: start for name in names if (start := documents.head(root / name)).startswith(b"[")
    }
    if not any(b'"coordinates"' in start and b'"label"' in start for start in starts.values()):
        return None
    contents = {
        name: documents.read_json(root / name, LAYOUT, request.reporter)
        for name, start in starts.items()
        if b'"annotation' in start and b'"result"' not in start
    }
    if not contents:
        return None
    found = Listing(root, LAYOUT, list(contents))
    finder, listed = ImageFinder(found), list[tuple[LabelledImage, list[tuple[str, Numbers]]]]()
    if len(contents) > 1 and all(map(_is_for_one_image, contents.items())):
        splits = {name: paths.split_of_folders(name) for name in contents}
    else:
        splits = paths.splits_of_files(found, list(contents))
    for name, split in splits.items():
        for record in contents[name]:
            written = _image_name(record)
            if written is None:
                raise ResnetkitError(
                    f"{root / name} is not a whole {LAYOUT} file: an entry has no 'image'. Add it."
                )
            if image := finder.require(written, name, split):
                with found.reading(name, image):
                    objects = documents.validated(
                        record.get("annotations", record.get("annotation")), list[_Object]
                    )
                    boxes = [
                        (str(one.label), Numbers(image, list(vars(one.coordinates).values())))
                        for one in objects
                    ]
                    listed.append((LabelledImage(image, name, split, []), boxes))
    numbers = [box for _, boxes in listed for _, box in boxes]
    # Create ML can be told that x and y are a corner, and the file does not record that.
    fitting = conventions.plausible(found, numbers, [Convention.CXCYWH, Convention.XYWH])
    convention = fitting[0] if fitting else Convention.CXCYWH
    if convention is not Convention.CXCYWH:
        request.reporter.note(
            "The boxes fit their images only if x and y are the top left corner, so they are read so."
        )
    normalised = conventions.are_shares(numbers)
    for entry, boxes in listed:
        own = [Box(label, convention.corners(box.values)) for label, box in boxes]
        found.entries.append(
            LabelledImage(entry.image, entry.label_file, entry.split, own, normalised=normalised)
        )
    if path.is_dir():
        finder.report_unlisted()
    return found


def _image_name(record: Any) -> str | None:
    names = (record.get(key) for key in IMAGE_KEYS) if isinstance(record, dict) else ()
    return next((name for name in names if isinstance(name, str)), None)


def _is_for_one_image(file: tuple[str, list[Any]]) -> bool:
    """labelImg writes a file for each image, named after it."""
    name, records = file
    return (
        len(records) == 1
        and paths.posix(_image_name(records[0]) or "").stem == paths.posix(name).stem
    )
