"""The formats of boxes, as readers for the table in `layouts`."""

import functools
from collections.abc import Callable
from pathlib import Path

from resnetkit.core.errors import counted
from resnetkit.core.progress import Reporter
from resnetkit.data.dataset import Dataset
from resnetkit.data.readers.boxes import (
    assembly,
    azure,
    coco,
    createml,
    cvat,
    edge_impulse,
    hugging_face,
    image_lists,
    keras,
    label_studio,
    labelme,
    paths,
    pngs,
    siblings,
    tables,
    voc,
    whole_images,
    yolo,
)
from resnetkit.data.readers.boxes.listing import Listing
from resnetkit.data.readers.claims import Claim, Reader, Request

FORMATS = (
    voc,
    coco,
    yolo,
    labelme,
    cvat,
    label_studio,
    createml,
    tables,
    keras,
    hugging_face,
    azure,
    edge_impulse,
)


def _reader(read: Callable[[Path, Request], Listing | None]) -> Reader:
    """`read` lists what the label files say, or answers None if the path is not in its format."""

    def claim(path: Path, request: Request) -> Claim | None:
        if (found := read(path, request)) is None:
            return None
        first, *others = found.label_files
        evidence = first + f" and {counted(len(others), 'more file')}" * bool(others)
        if whole_images.are_labelled(found):
            return whole_images.claim(path, found, evidence, request)
        return Claim(
            found.layout,
            evidence,
            lambda: _to_dataset(path, found, request),
            found.choose_by or (None if others else first),
            has_objects=True,
            rules_out_folders=found.rules_out_folders
            or any(paths.is_laid_out(entry.image) for entry in found.entries),
        )

    return claim


def _to_dataset(path: Path, found: Listing, request: Request) -> Dataset:
    if path.is_dir():
        image_lists.apply(found)
        quiet = Request(request.wanted, None, Reporter())
        detail = "it has boxes of its own, which are not used. To use them, give its path as DATA"
        siblings.report_unread(found, detail, lambda folder: _in_each_format(folder, quiet))
    return assembly.to_dataset(found, request)


def _in_each_format(folder: Path, request: Request) -> list[Listing]:
    listings = (module.read(folder, request) for module in FORMATS)
    with_boxes = [found for found in listings if found and found.root == folder]
    with_boxes = [found for found in with_boxes if not whole_images.are_labelled(found)]
    for found in with_boxes:
        image_lists.apply(found)
    return with_boxes


def _claim_siblings(path: Path, request: Request) -> Claim | None:
    return siblings.claim(
        path, request, functools.cache(lambda folder: _in_each_format(folder, request))
    )


READERS: tuple[Reader, ...] = (
    *(_reader(module.read) for module in FORMATS),
    pngs.claim,
    _claim_siblings,
)
