"""The options of `convert` that describe a checkpoint, and the preprocessing that they and their defaults give."""

from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import ValidationError

from resnetkit.config import architectures
from resnetkit.config.card import IMAGENET_MEAN, IMAGENET_STD, Preprocessing
from resnetkit.core.errors import ResnetkitError, choose
from resnetkit.core.files import explain
from resnetkit.core.progress import Reporter
from resnetkit.weights.adoption import Weights, treats_colours_alike

CENTRE_CROP = 224 / 256  # the share of the short side that torchvision's weights expect
GREY_MEAN, GREY_STD = 0.449, 0.226  # the means of ImageNet's three values
MAX_SIZE = 1024


@dataclass(frozen=True)
class Options:
    arch: str | None = None
    prefix: str | None = None
    classes: str | Sequence[str] | None = None
    multilabel: bool = False
    mean: str | float | Sequence[float] | None = None
    std: str | float | Sequence[float] | None = None
    size: int | None = None
    resize: str | None = None
    scale_to: int | None = None
    interpolation: str | None = None
    long_side: int | None = None

    def refuse_any(self) -> None:
        if given := [
            name for name, value in vars(self).items() if value is not None and value is not False
        ]:
            raise ResnetkitError(
                f"--{given[0].replace('_', '-')} describes a checkpoint. Leave it out with --to."
            )


def split_list(values: object) -> list[str]:
    if isinstance(values, str | int | float):
        return [part.strip() for part in str(values).split(",")]
    return [str(value).strip() for value in values]  # type: ignore[attr-defined]


def preprocessing_of(
    options: Options,
    weights: Weights,
    reporter: Reporter,
    geometry: dict[str, object] | None = None,
) -> Preprocessing:
    """`geometry` holds the fields on resizing. Without it they are a classifier's."""
    defaults = (GREY_MEAN, GREY_STD) if weights.grey else (IMAGENET_MEAN, IMAGENET_STD)
    mean, std = (
        split_list(default if given is None else given)
        for given, default in zip((options.mean, options.std), defaults, strict=True)
    )
    if options.mean is None or options.std is None:
        reporter.note(
            "Assuming ImageNet's mean and std where none is given. --mean and --std set them."
        )
    colours = {
        "mean": mean * 3 if len(mean) == 1 else mean,
        "std": std * 3 if len(std) == 1 else std,
    }
    try:
        preprocessing = Preprocessing.model_validate(
            colours | (geometry or _geometry(options, weights.spec, reporter))
        )
    except ValidationError as error:
        raise ResnetkitError(
            f"--mean and --std each take three numbers, R,G,B, or one ({explain(error)})."
        ) from error
    if max(*preprocessing.mean, *preprocessing.std) > 2:
        raise ResnetkitError(
            "--mean and --std are on the scale 0 to 1. Divide values up to 255 by 255."
        )
    if weights.grey and not treats_colours_alike(preprocessing):
        raise ResnetkitError(
            f"{weights.source} is for grey images, so --mean and --std each take one number."
        )
    return preprocessing


def _geometry(
    options: Options, spec: architectures.Architecture, reporter: Reporter
) -> dict[str, object]:
    if options.long_side is not None:
        raise ResnetkitError(
            "--long-side is for a detector, and this file does not convert as one. Leave it out."
        )
    size = spec.input_size if options.size is None else options.size
    usual = "squash" if spec.small_images and options.scale_to is None else "crop"
    resize = choose("resize rule", options.resize or usual, ["crop", "squash"])
    interpolation = choose(
        "interpolation", options.interpolation or "bilinear", ["bilinear", "bicubic"]
    )
    if not 16 <= size <= MAX_SIZE:
        raise ResnetkitError(f"--size takes 16 to {MAX_SIZE:,} px, not {size}.")
    if resize == "squash" and options.scale_to is not None:
        raise ResnetkitError(
            "--scale-to is the short side before a crop, so leave it out with --resize squash."
        )
    scale_to = round(size / CENTRE_CROP) if options.scale_to is None else options.scale_to
    if not size <= scale_to <= 4 * MAX_SIZE:
        raise ResnetkitError(
            f"--scale-to takes from the size, {size}, to {4 * MAX_SIZE:,} px, not {scale_to}."
        )
    if options.size is None or (options.scale_to is None and options.resize != "squash"):
        rule = (
            f"a short side of {scale_to} and cropped to {size}"
            if resize == "crop"
            else f"{size}x{size}"
        )
        reporter.note(
            f"Assuming that images are scaled to {rule}. --resize, --size and --scale-to set another rule."
        )
    return {
        "size": size,
        "resize": resize,
        "scale_to": scale_to if resize == "crop" else None,
        "interpolation": interpolation,
    }
