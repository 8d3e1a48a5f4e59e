"""Stops a conversion whose assumptions contradict the preprocessing that the checkpoint records.

The recorded values are not simply taken, because their meaning differs between libraries: an `img_size` may be the
side before the crop or after it, and a `mean` may be for BGR.
"""

import math

from resnetkit.config.card import Preprocessing
from resnetkit.core.errors import ResnetkitError
from resnetkit.weights.checkpoint import SETTING_OPTIONS, Checkpoint, Setting
from resnetkit.weights.options import Options

COLOUR_OPTIONS = ("mean", "std")
COLOUR_TOLERANCE = (
    0.005  # covers values that are rounded to two digits, or to whole numbers up to 255
)


def check(
    checkpoint: Checkpoint, options: Options, used: Preprocessing, colours_only: bool = False
) -> None:
    """Refuses the checkpoint if it records another value than the one `used`, for an option that was not given."""
    keys = {name: name.rpartition(".")[2].lower() for name in checkpoint.settings}
    # Without its partner, a key such as `mean` is more likely a score than a normalisation.
    normalises = set(COLOUR_OPTIONS) <= set(keys.values())
    contradictions, flags = [], []
    for name, value in checkpoint.settings.items():
        option = SETTING_OPTIONS[keys[name]]
        matters = normalises if option in COLOUR_OPTIONS else not colours_only
        given = getattr(options, option) is not None or (
            option == "scale_to" and options.resize == "squash"
        )
        if matters and not given and not _agrees(keys[name], value, used):
            contradictions.append(f"{name}={_as_text(value)}")
            flags.append("--" + option.replace("_", "-"))
    if contradictions:
        raise ResnetkitError(
            f"{checkpoint.source} records {', '.join(contradictions[:8])}, which is not what would be assumed. Say "
            f"how its inputs were prepared: give `resnet convert` {', '.join(dict.fromkeys(flags))}."
        )


def _agrees(key: str, value: Setting, used: Preprocessing) -> bool:
    option = SETTING_OPTIONS[key]
    if isinstance(value, str):
        return option == "interpolation" and value.lower() == used.interpolation
    if option in COLOUR_OPTIONS:
        scale = 255 if max(value) > 2 else 1
        colours = zip(value * 3 if len(value) == 1 else value, getattr(used, option), strict=False)
        return all(
            math.isclose(recorded / scale, assumed, abs_tol=COLOUR_TOLERANCE)
            for recorded, assumed in colours
        )
    if option == "size":
        return set(value[-2:]) == {used.size}
    if key == "crop_pct":
        return abs(value[0] * used.short_side - used.size) < 1
    return option == "scale_to" and set(value) == {used.short_side}


def _as_text(value: Setting) -> str:
    return value if isinstance(value, str) else ",".join(f"{number:.4g}" for number in value)
