"""The file of `check --items`: what was read, as a line of JSON for each image."""

import json
from collections.abc import Sequence
from typing import Any

from resnetkit.data.dataset import Dataset
from resnetkit.data.objects import Objects

BOX_DECIMALS = 2  # as in `predict`'s answers


def json_lines(dataset: Dataset) -> bytes:
    """Return a line for each image, split by split. A key that does not apply is null."""
    lines = []
    for split_name, split in dataset.splits.items():
        for index, name in enumerate(split.names):
            objects = split.objects[name] if split.label_kind.has_boxes else None
            item = {
                "path": name,
                "split": split_name,
                "group": split.groups.get(name),
                "labels": [dataset.classes[label] for label in split.labels_of(index)],
                "objects": None if objects is None else _listed(objects, dataset.classes),
            }
            lines.append(json.dumps(item) + "\n")
    return "".join(lines).encode()


def _listed(objects: Objects, classes: Sequence[str]) -> list[dict[str, Any]]:
    """Return each object's label and box. One that is not trained on says why."""
    entries = []
    for index, box in enumerate(objects.boxes.astype(float).round(BOX_DECIMALS).tolist()):
        entry = {"label": classes[objects.labels[index]], "box": box}
        if objects.difficult[index]:
            entry["difficult"] = True
        if objects.crowd[index]:
            entry["crowd"] = True
        entries.append(entry)
    return entries
