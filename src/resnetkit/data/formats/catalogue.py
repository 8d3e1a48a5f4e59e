"""Every format. A new one is a file in this package, and a line here."""

from resnetkit.core.errors import choose
from resnetkit.data.formats import (
    azure,
    box_rows,
    box_tables,
    cifar,
    class_masks,
    class_tables,
    coco,
    createml,
    cvat,
    edge_impulse,
    file_names,
    folders,
    hugging_face,
    idx,
    ilsvrc,
    instance_masks,
    keras,
    label_studio,
    labelme,
    parquet,
    published,
    unread,
    voc,
    webdataset,
    yolo,
)
from resnetkit.data.formats.protocol import Format

# Among matches of equal confidence below that of label files, the first wins.
FORMATS: list[Format] = [
    cifar.FORMAT,
    idx.FORMAT,
    ilsvrc.FORMAT,
    webdataset.FORMAT,
    parquet.FORMAT,
    *published.FORMATS,
    class_tables.FORMAT,
    voc.FORMAT,
    coco.FORMAT,
    yolo.FORMAT,
    labelme.FORMAT,
    cvat.FORMAT,
    label_studio.FORMAT,
    createml.FORMAT,
    box_tables.FORMAT,
    box_rows.FORMAT,
    keras.FORMAT,
    hugging_face.FORMAT,
    azure.FORMAT,
    edge_impulse.FORMAT,
    class_masks.FORMAT,
    instance_masks.FORMAT,
    folders.LISTS_FORMAT,
    file_names.FORMAT,
    folders.FORMAT,
    unread.FORMAT,
]


def layout_names() -> list[str]:
    """Return what --layout accepts."""
    return sorted(name for entry in FORMATS for name in (entry.name, *entry.other_names) if name)


def named(layout: str) -> Format:
    choose("layout", layout, layout_names())
    return next(entry for entry in FORMATS if layout in (entry.name, *entry.other_names))
