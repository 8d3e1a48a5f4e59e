"""Out-of-fold logits in the place of validation images, where a fine-tune has few of those or none.

Each training image has logits from heads that were fitted without its fold. They calibrate the frozen network as they
are, and the tuned one once they are brought to its scale. They also show whether tuning has wrecked the network.
"""

from dataclasses import replace

import numpy as np

from resnetkit.data import splitting
from resnetkit.tasks.classification import blending, probing
from resnetkit.tasks.classification.context import Candidate, Context, HeadLogits
from resnetkit.tasks.splits import fixed_sample

SPLIT = "folds"  # the name of the scored split under `--folds`
ENOUGH_VALIDATION = 100  # images
MOST_SAMPLED = 300  # more would drown out the validation images


def calibration_sample(out_of_fold: HeadLogits, context: Context) -> HeadLogits | None:
    """Return a sample of the images, or None. Those of a class that their heads never saw tell nothing."""
    split = out_of_fold.split
    is_lone = splitting.groups_with_each_class(split, len(context.splits.classes)) < 2
    chosen = fixed_sample(split, MOST_SAMPLED) & ~splitting.has_any_class(split, is_lone)
    return out_of_fold.where(chosen) if chosen.any() else None


def with_out_of_fold(tuned: Candidate, frozen: Candidate, context: Context) -> Candidate:
    """Return the tuned candidate, with the frozen one's out-of-fold logits on its own scale, and checked by them."""
    out_of_fold = frozen.out_of_fold
    assert out_of_fold
    on_training = probing.head_logits(tuned.model, out_of_fold.split, context).of(out_of_fold.split)
    own, reference = (
        _score(logits, out_of_fold, tuned, context) for logits in (on_training, out_of_fold.logits)
    )
    if own < reference:
        context.job.reporter.note(
            f"The tuned network scores only {own:.1%} on its own training images, so the frozen one is kept."
        )
        return replace(tuned, is_wrecked=True)
    before, after = frozen.logits, tuned.logits
    if len(before) < 2:
        before, after = (
            probing.head_logits(frozen.model, out_of_fold.split, context).of(out_of_fold.split),
            on_training,
        )
    return replace(
        tuned, out_of_fold=replace(out_of_fold, logits=rescaled(out_of_fold.logits, before, after))
    )


def rescaled(logits: np.ndarray, before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Return `logits` with the shift and stretch by which other images' logits went from `before` to `after`.

    All are (N, heads, classes). Each class has a shift of its own, and each head a stretch. No label takes part.
    """
    mean_before, mean_after = before.mean(0), after.mean(0)
    spread_before = (before - mean_before).std((0, 2), keepdims=True)
    spread_after = (after - mean_after).std((0, 2), keepdims=True)
    return (logits - mean_before) * (spread_after + 1e-6) / (spread_before + 1e-6) + mean_after


def _score(logits: np.ndarray, images: HeadLogits, candidate: Candidate, context: Context) -> float:
    scheme, blend = context.scheme, blending.blended(logits, blending.EVEN)
    return scheme.score(scheme.evaluate_logits(candidate.model.card, "train", images.split, blend))
