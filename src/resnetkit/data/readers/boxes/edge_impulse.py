"""Edge Impulse's `bounding_boxes.labels`: a JSON file beside the images, with each box's top left corner and size."""

from dataclasses import dataclass
from pathlib import Path

from resnetkit.core.errors import ResnetkitError
from resnetkit.data.objects import UnusableLabels
from resnetkit.data.readers.boxes import documents, paths
from resnetkit.data.readers.boxes.conventions import Convention
from resnetkit.data.readers.boxes.image_finder import ImageFinder
from resnetkit.data.readers.boxes.listing import Box, LabelledImage, Listing
from resnetkit.data.readers.claims import Request

LAYOUT = "Edge Impulse"


@dataclass(frozen=True)
class _Box:
    label: str | int
    x: float
    y: float
    width: float
    height: float


@dataclass(frozen=True)
class _Sample:
    path: str
    category: str = ""  # training or testing
    boundingBoxes: list[_Box] | None = None


@dataclass(frozen=True)
class _File:
    boundingBoxes: dict[str, list[_Box]] | None = None
    files: list[_Sample] | None = None  # the newer form, in info.labels


def read(path: Path, request: Request) -> Listing | None:
    root, names = paths.label_files(path, ".labels")
    if not (names := [name for name in names if b'"boundingBoxes"' in documents.head(root / name)]):
        return None
    found, listed = Listing(root, LAYOUT, names), dict[str, LabelledImage]()
    finder = ImageFinder(found)
    for name in names:
        try:
            content = documents.validated(
                documents.read_json(root / name, LAYOUT, request.reporter), _File
            )
        except UnusableLabels as fault:
            raise ResnetkitError(
                f"{root / name} is not a whole {LAYOUT} file ({fault}). Export it again."
            ) from None
        by_name = [
            _Sample(image, "", boxes) for image, boxes in (content.boundingBoxes or {}).items()
        ]
        for sample in by_name + (content.files or []):
            split = paths.split_in(sample.category) or paths.split_of_folders(name)
            if image := finder.require(sample.path, name, split):
                boxes = [
                    Box(
                        str(box.label),
                        Convention.XYWH.corners((box.x, box.y, box.width, box.height)),
                    )
                    for box in sample.boundingBoxes or []
                ]
                # An export lists each image in its split's folder, and again at the top.
                if (
                    listed.setdefault(image, LabelledImage(image, name, split, boxes)).boxes
                    != boxes
                ):
                    found.report(
                        "ignored",
                        name,
                        f"its boxes for {image} differ from those in {listed[image].label_file}",
                    )
    found.entries = list(listed.values())
    if path.is_dir():
        finder.report_unlisted()
    return found
