"""Whether more time or more data is likelier to help, from a run's own curves."""

import statistics
from collections.abc import Mapping, Sequence

from resnetkit.results import Metric
from resnetkit.tasks.classification.context import HEAD_PHASE, NETWORK_PHASE

LAST_SHARE = 0.2  # of the steps, over which the training error is averaged
FEW_EPOCHS = 10
LARGE_GAIN = 0.25  # the share of the frozen network's errors that tuning removed
MORE_TIME = "More time is likelier to help than more data: {}. Train again with a larger --minutes or --epochs."
MORE_DATA = "More data is likelier to help than more time: {}."


def time_or_data(
    history: Sequence[Metric], stages: Mapping[str, float], error: float, comparable: bool
) -> str:
    """`error` is on held-out images. It is `comparable` with the training error if both count wrong images."""
    curve = [metric for metric in history if metric.phase == NETWORK_PHASE]
    late = statistics.fmean(
        one.train_error for one in curve if one.step > (1 - LAST_SHARE) * curve[-1].step
    )
    if not error:
        return "There are no mistakes left to measure, so only more images to score on can show what would help."
    if late > (error / 2 if comparable else max(error, 0.1)):
        return MORE_TIME.format(
            f"at the end, the network still got {late:.1%} of its training images wrong"
        )
    if stages and curve[-1].epoch < FEW_EPOCHS:
        before, after = 1 - stages[HEAD_PHASE], 1 - stages[NETWORK_PHASE]
        if after < (1 - LARGE_GAIN) * before:
            return MORE_TIME.format(
                f"a short tuning already cut the validation error from {before:.1%} to {after:.1%}"
            )
    return MORE_DATA.format(
        f"the network has learnt its training images, and at the end got {late:.1%} of them wrong"
    )
