"""The card as a model file or an export stores it. This imports no torch, so that an export can do without."""

import json
import os
from pathlib import Path
from typing import Any

from resnetkit.config.card import PYRAMID_OPTIONS, Card
from resnetkit.core.errors import ResnetkitError, suggestion
from resnetkit.core.files import PathLike, Versioned, explain, from_json

HEADER_KEY = "resnetkit"
OMITTED_IF_EMPTY = ("detection",)
# The fields that each later format adds, by the part of the card that holds them ("" for the card itself). A field that
# has its default is not written, and a card that needs none of them keeps an earlier format, which older releases read.
EXTENSIONS: dict[int, dict[str, tuple[str, ...]]] = {
    3: {
        "": ("intermediate_head",),
        "detection": (
            "min_score",
            "tile",
            "image_sides",
            "unused_scores",
            "torchvision_transform",
            *PYRAMID_OPTIONS,
        ),
    },
    4: {"": ("unfamiliar_above",), "detection": ("rpn_scores",)},
    5: {"": ("trained_on",)},
}


def is_export(model: PathLike) -> bool:
    return Path(model).suffix.lower() == ".onnx" and not Path(model).is_dir()


def no_such_model(model: PathLike) -> ResnetkitError:
    text, folder = os.fspath(model), Path(model).parent
    siblings = map(str, folder.iterdir()) if folder.is_dir() else ()
    return ResnetkitError(
        f"There is no model file or run folder named '{text}'.{suggestion(text, siblings)}"
    )


def header(card: Card, version: int) -> str:
    """`version` is the format of a card that needs none of `EXTENSIONS`."""
    stored = card.model_dump(
        exclude={name for name in OMITTED_IF_EMPTY if getattr(card, name) is None}
    )
    for later, parts in EXTENSIONS.items():
        for name, fields in parts.items():
            part: Any = getattr(card, name) if name else card
            for field in fields if part else ():
                if getattr(part, field) == type(part).model_fields[field].default:
                    del (stored[name] if name else stored)[field]
                else:
                    version = later
    return json.dumps({"format": version, "card": stored})


def read_card(
    text: str, source: object, kind: str, version: int, backbone_version: int | None = None
) -> Card:
    """`backbone_version` is the format of a card without classes, if this kind of file can have one."""
    try:
        stored = from_json(text, Versioned)
        if stored.format not in (version, backbone_version, *EXTENSIONS):
            stored.require(max(EXTENSIONS), kind, source)
        card = Card.model_validate(json.loads(text)["card"])
        if stored.format != backbone_version and not card.classes:
            raise ValueError("it has no classes")
        return card
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise damaged_card(source, explain(error)) from error


def damaged_card(source: object, reason: str) -> ResnetkitError:
    return ResnetkitError(f"{source} has a damaged card ({reason}). Copy it again.")
