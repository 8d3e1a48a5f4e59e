"""The options of `convert` that describe a checkpoint, and what is assumed in their absence.

A checkpoint seldom says how its inputs were prepared. So each value is given by an option, or else
assumed with a note. What a checkpoint does record is only checked against the assumption, because
its meaning differs between libraries: an `img_size` may be the side before the crop or after it,
and a `mean` may be for BGR.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from pydantic import ValidationError

from resnetkit.config.architectures import Architecture
from resnetkit.config.card import IMAGENET_MEAN, IMAGENET_STD, MAX_SIDE, Preprocessing
from resnetkit.core.errors import ResnetkitError, choose
from resnetkit.core.files import explain
from resnetkit.core.progress import Reporter
from resnetkit.weights.checkpoint import SETTING_OPTIONS, Checkpoint, Setting, last_part
from resnetkit.weights.extraction import ExtractedWeights

MIN_SIZE = 16
MAX_SIZE = 1024
CENTRE_CROP_FRACTION = 224 / 256  # of the short side, as torchvision's weights expect
GREY_MEAN = 0.449  # this and the next are the means of ImageNet's three values
GREY_STD = 0.226
COLOUR_OPTIONS = ("mean", "std")
MAX_COLOUR_VALUE = 2  # a mean or std above this is on the scale 0 to 255
COLOUR_TOLERANCE = 0.005  # covers rounding to two digits, or to whole numbers up to 255

Colours = str | float | Sequence[float]  # one number or three, perhaps as text with commas


@dataclass(frozen=True)
class ConvertOptions:
    """The user's description of a checkpoint. docs/weights.md explains each option."""

    arch: str | None = None
    prefix: str | None = None
    classes: str | Sequence[str] | None = None
    multilabel: bool = False
    mean: Colours | None = None
    std: Colours | None = None
    size: int | None = None
    resize: str | None = None
    scale_to: int | None = None
    interpolation: str | None = None
    long_side: int | None = None

    def refuse(self, names: Iterable[str], reason: str) -> None:
        """Refuse the first of these options that was given. `reason` follows its flag."""
        for name in names:
            value = getattr(self, name)
            if value is not None and value is not False:
                raise ResnetkitError(f"{_flag(name)} {reason}")


def split_list(values: str | float | Iterable[object]) -> list[str]:
    """Return the items of an option that takes a list, a single value, or text with commas."""
    if isinstance(values, str | int | float):
        values = str(values).split(",")
    return [str(value).strip() for value in values]


def _flag(option: str) -> str:
    return "--" + option.replace("_", "-")


# The preprocessing


def choose_preprocessing(
    options: ConvertOptions,
    weights: ExtractedWeights,
    reporter: Reporter,
    resizing: Preprocessing | None = None,
) -> Preprocessing:
    """Return the preprocessing that the options give, and note what is assumed.

    A detector passes its own `resizing`, to which this adds the mean and std.
    """
    if options.mean is None or options.std is None:
        reporter.note(
            "Assuming ImageNet's mean and std where none is given. --mean and --std set them."
        )
    resizing = resizing or _classifier_resizing(options, weights.spec, reporter)
    mean = _three_colours(options.mean, GREY_MEAN if weights.is_for_grey else IMAGENET_MEAN)
    std = _three_colours(options.std, GREY_STD if weights.is_for_grey else IMAGENET_STD)
    try:
        preprocessing = resizing.changed(mean=mean, std=std)
    except ValidationError as error:
        raise ResnetkitError(
            f"--mean and --std each take three numbers, R,G,B, or one ({explain(error)})."
        ) from error
    if max(*preprocessing.mean, *preprocessing.std) > MAX_COLOUR_VALUE:
        raise ResnetkitError(
            "--mean and --std are on the scale 0 to 1. Divide values up to 255 by 255."
        )
    if not weights.accepts(preprocessing):
        raise ResnetkitError(
            f"{weights.source} is for grey images, so --mean and --std each take one number."
        )
    return preprocessing


def _three_colours(option: Colours | None, default: Colours) -> list[str]:
    values = split_list(default if option is None else option)
    return values * 3 if len(values) == 1 else values


def _classifier_resizing(
    options: ConvertOptions, spec: Architecture, reporter: Reporter
) -> Preprocessing:
    """Return a preprocessing with the options' size, resize rule and filter."""
    options.refuse(
        ["long_side"], "is for a detector, and this file does not convert as one. Leave it out."
    )
    usual_rule = "squash" if spec.small_images and options.scale_to is None else "crop"
    rule = choose("resize rule", options.resize or usual_rule, ["crop", "squash"])
    interpolation = choose(
        "interpolation", options.interpolation or "bilinear", ["bilinear", "bicubic"]
    )
    size = spec.input_size if options.size is None else options.size
    if not MIN_SIZE <= size <= MAX_SIZE:
        raise ResnetkitError(f"--size takes {MIN_SIZE} to {MAX_SIZE:,} px, not {size}.")

    if rule == "squash":
        options.refuse(
            ["scale_to"], "is the short side before a crop, so leave it out with --resize squash."
        )
        scale_to = None
        description = f"{size}x{size}"
    else:
        scale_to = options.scale_to
        if scale_to is None:
            scale_to = round(size / CENTRE_CROP_FRACTION)
        if not size <= scale_to <= MAX_SIDE:
            raise ResnetkitError(
                f"--scale-to takes from the size, {size}, to {MAX_SIDE:,} px, not {scale_to}."
            )
        description = f"a short side of {scale_to} and cropped to {size}"

    if options.size is None or not _states_short_side(options):
        reporter.note(
            f"Assuming that images are scaled to {description}. "
            "--resize, --size and --scale-to set another rule."
        )
    return Preprocessing(size=size, resize=rule, scale_to=scale_to, interpolation=interpolation)


def _states_short_side(options: ConvertOptions) -> bool:
    """Return whether the options give the short side before a crop, or rule out a crop."""
    return options.scale_to is not None or options.resize == "squash"


# What the checkpoint records


def check_recorded_settings(
    checkpoint: Checkpoint,
    options: ConvertOptions,
    assumed: Preprocessing,
    colours_only: bool = False,
) -> None:
    """Refuse a checkpoint that records another value than `assumed` for an option not given.

    With `colours_only`, only the mean and the std are checked.
    """
    keys = {name: last_part(name).lower() for name in checkpoint.settings}
    # Without a `std` beside it, a `mean` is more likely a score than a normalisation.
    records_colours = set(COLOUR_OPTIONS) <= set(keys.values())
    contradictions, flags = [], []
    for name, value in checkpoint.settings.items():
        option = SETTING_OPTIONS[keys[name]]
        is_checked = records_colours if option in COLOUR_OPTIONS else not colours_only
        if option == "scale_to":
            is_given = _states_short_side(options)
        else:
            is_given = getattr(options, option) is not None
        if is_checked and not is_given and not _agrees(keys[name], value, assumed):
            contradictions.append(f"{name}={_as_text(value)}")
            flags.append(_flag(option))
    if contradictions:
        raise ResnetkitError(
            f"{checkpoint.source} records {', '.join(contradictions[:8])}, which is not what would "
            "be assumed. Say how its inputs were prepared: give `resnet convert` "
            f"{', '.join(dict.fromkeys(flags))}."
        )


def _agrees(key: str, value: Setting, assumed: Preprocessing) -> bool:
    """Return whether the `value` that is recorded under `key` says the same as `assumed`."""
    option = SETTING_OPTIONS[key]
    if isinstance(value, str):
        return option == "interpolation" and value.lower() == assumed.interpolation
    if option in COLOUR_OPTIONS:
        return _same_colours(value, getattr(assumed, option))
    if option == "size":
        return set(value[-2:]) == {assumed.size}  # any channels come before the height and width
    if key == "crop_pct":
        return abs(value[0] * assumed.short_side - assumed.size) < 1
    return option == "scale_to" and set(value) == {assumed.short_side}


def _same_colours(recorded: tuple[float, ...], assumed: tuple[float, ...]) -> bool:
    white = 255 if max(recorded) > MAX_COLOUR_VALUE else 1
    if len(recorded) == 1:
        recorded *= 3
    return all(
        math.isclose(recorded_value / white, assumed_value, abs_tol=COLOUR_TOLERANCE)
        for recorded_value, assumed_value in zip(recorded, assumed, strict=False)
    )


def _as_text(value: Setting) -> str:
    return value if isinstance(value, str) else ",".join(f"{number:.4g}" for number in value)
