"""Going on from a model that the user trained: what it has learnt, and what it must not forget."""

from collections.abc import Sequence

from resnetkit.config import training_record
from resnetkit.config.card import Card
from resnetkit.core.errors import ResnetkitError, listing
from resnetkit.core.files import PathLike
from resnetkit.data import classes as class_names
from resnetkit.data.regions import BACKGROUND_NAME
from resnetkit.results.runs import plan_of_model

# How `train` begins the origin in a card.
TRAINED_HERE = ("fine-tuned from", "trained by the recipe", "trained from scratch")


def learnt_by(model: PathLike, card: Card) -> set[str]:
    """Return the digests of the images that a model has learnt, by its card and its run folder."""
    plan = plan_of_model(model)
    return training_record.unpacked(card.trained_on).union(plan.trained_on if plan else ())


def is_users_own(card: Card) -> bool:
    """Return whether `train` made the model, unlike weights that were published or converted."""
    return card.origin.startswith(TRAINED_HERE)


def keeps_its_windowing(card: Card) -> bool:
    """Return whether a model that only gives features must still get images by its own rule.

    Others, such as published weights, can be given a window that is fitted to the images at hand.
    """
    return card.windowing.window is not None or (is_users_own(card) and not card.windowing.depths)


def shares_classes(card: Card, classes: Sequence[str]) -> bool:
    """Return whether any of the model's classes is among `classes`, other than a background."""
    known = card.classes
    if card.segmentation:
        known = tuple(name for name in known if not BACKGROUND_NAME.fullmatch(name))
    return len(class_names.missing(classes, known)) < len(classes)


def refuse_forgetting(model: str, card: Card, classes: Sequence[str]) -> None:
    """Stop if training on `classes` would keep some of the classes of `card`, and lose others."""
    lost = class_names.missing(card.classes, classes)
    if lost and shares_classes(card, classes):
        raise ResnetkitError(
            f"{model} knows {listing(lost)}, of which this data has no training images, so the new "
            "model would forget them. To keep them, give the earlier data as well: "
            "`resnet train EARLIER_DATA NEW_DATA --model ...`. "
            "To drop them, add --set forget_classes=true."
        )
