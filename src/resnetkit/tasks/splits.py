"""From a checked data set to the splits that a run trains and is scored on."""

from collections.abc import Sequence
from dataclasses import dataclass

from resnetkit.core.errors import ResnetkitError, listing
from resnetkit.data import classes as class_names
from resnetkit.data.checks.inspection import training_split
from resnetkit.data.dataset import Dataset, Split
from resnetkit.data.splitting import relabel


@dataclass(frozen=True)
class Splits:
    """Every split's labels index `classes`, which are those that have training images."""

    classes: tuple[str, ...]
    train: Split
    held_out: dict[str, Split]  # val and test, where they have images
    unknown: dict[
        str, dict[str, int]
    ]  # by split, the image count of each class that nothing trains

    @property
    def monitored(self) -> tuple[str, Split] | None:
        """The split that the curves show."""
        return next(iter(self.held_out.items()), None)

    @property
    def final(self) -> tuple[str, Split]:
        """The split of the run's final score: test, else val, else the training images that may be scored, if any."""
        return next(reversed(self.held_out.items()), ("train", self.train.scorable))


def divide(
    dataset: Dataset, validation: Sequence[str], only: Sequence[str] | None = None
) -> Splits:
    """`validation` names the training images to hold out. Given `only`, the labels of other classes are dropped."""
    train = training_split(dataset)
    others = {name: dataset.splits[name] for name in ("val", "test") if name in dataset.splits}
    if validation:
        held = train.among(validation)
        train, others = train.where(~held), {"val": train.where(held), **others}
    counts = train.counts(len(dataset.classes))
    classes = tuple(name for name, count in zip(dataset.classes, counts, strict=True) if count)
    if only:
        classes = _narrowed(classes, only)
    relabelled = {name: relabel(split, dataset.classes, classes) for name, split in others.items()}
    return Splits(
        classes,
        relabel(train, dataset.classes, classes)[0],
        {name: split for name, (split, _) in relabelled.items() if len(split)},
        {} if only else {name: unknown for name, (_, unknown) in relabelled.items()},
    )


def _narrowed(classes: Sequence[str], only: Sequence[str]) -> tuple[str, ...]:
    positions = class_names.match(only, classes)
    if missing := class_names.missing(only, classes):
        raise ResnetkitError(
            f"No training image has {listing(missing)}. The classes are {listing(classes, 20)}."
        )
    return tuple(classes[at] for at in sorted(set(positions)))
