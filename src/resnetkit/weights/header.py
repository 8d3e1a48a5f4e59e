"""The header of a model file or an export: JSON with the version of the format, and the card.

This imports no torch, so that an export can be opened without it.
"""

import json
import os
from pathlib import Path
from typing import Any

from resnetkit.config.card import UNKNOWN_DEPTH, Card
from resnetkit.core.errors import ResnetkitError, suggestion
from resnetkit.core.files import PathLike, Versioned, explain, from_json

HEADER_KEY = "resnetkit"  # in the metadata of a safetensors or an ONNX file
FORMAT = 7
FIRST_WITH_WINDOWING = 6


def write_header(card: Card) -> str:
    """Return the header that stores `card` in the current format."""
    content = card.model_dump()
    if card.detection and card.detection.min_score is None:
        del content["detection"]["min_score"]  # users' scripts get it with a default
    return json.dumps({"format": FORMAT, "card": content})


def upgrade(header: dict[str, Any]) -> dict[str, Any]:
    """Return a header of an earlier format in the current one.

    Model files and exports have the same formats, and only this function knows the earlier ones:

    1. The first.
    2. Allows a card without classes, for a backbone.
    3. Adds `intermediate_head`; and in `detection`, a pyramid's options, `min_score`, `tile`,
       `image_sides`, `unused_scores` and `torchvision_transform`.
    4. Adds `unfamiliar_above` and `detection.rpn_scores`.
    5. Adds `trained_on`.
    6. Adds `preprocessing.windowing`.
    7. Adds the design `detr`, with `detection.transformer` and `detection.crop_architecture`; the
       task `semantic`, with `segmentation`; `recall_targets`; and the user's own networks.

    Each added field but `windowing` has a default that means what its absence meant.
    """
    card = header["card"]
    if header["format"] < FIRST_WITH_WINDOWING:
        preprocessing = card["preprocessing"] | {"windowing": UNKNOWN_DEPTH.model_dump()}
        card = card | {"preprocessing": preprocessing}
    return header | {"format": FORMAT, "card": card}


def read_card(text: str, source: object, kind: str = "model") -> Card:
    """Return the card in a header of any format. `source` and `kind` name the file in messages."""
    try:
        header = json.loads(text)
        if from_json(text, Versioned).format in range(1, FORMAT):
            header = upgrade(header)
        Versioned(header["format"]).require(FORMAT, kind, source)
        return Card.model_validate(header["card"])
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise damaged_card(source, explain(error)) from error


def read_export_card(text: str, source: object) -> Card:
    """Return the card in an export's header. Unlike a model file, an export is never a backbone."""
    card = read_card(text, source, "export")
    if not card.classes:
        raise damaged_card(source, "it has no classes")
    return card


def is_export(model: PathLike) -> bool:
    """Return whether `model` names an export, which commands know by its suffix."""
    path = Path(model)
    return path.suffix.lower() == ".onnx" and not path.is_dir()


def damaged_card(source: object, reason: str) -> ResnetkitError:
    return ResnetkitError(f"{source} has a damaged card ({reason}). Copy it again.")


def no_such_model(model: PathLike) -> ResnetkitError:
    """Return the error for a path that does not exist, which offers the nearest name beside it."""
    text = os.fspath(model)
    folder = Path(model).parent
    siblings = map(str, folder.iterdir()) if folder.is_dir() else ()
    return ResnetkitError(
        f"There is no model file or run folder named '{text}'.{suggestion(text, siblings)}"
    )
