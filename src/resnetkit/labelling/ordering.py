"""Which photos the page shows next, and how often its suggestions are right. Photos are positions in a random order.

The photos that teach the most are the hardest ones, so they say little about the accuracy on the rest. That is measured
on the first photos of the random order, which are set aside as spot checks. They are never shown with a suggestion,
and the head never learns from them. Cross-validating on them would not do: a check's label would shape suggestions,
and come back through those that the user accepts.

Which photos are set aside changes with the folder and the model. So a label counts as a check only if it is known to
have been given unaided: any other may be a suggestion that was accepted.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from resnetkit.core.errors import counted
from resnetkit.labelling.embedding import Vectors
from resnetkit.labelling.head import NO_LABEL, PENALTY, Head
from resnetkit.tasks.classification.metrics import wilson

GRID, LARGE_GRID = 12, 24
CHECK_SHARE = 0.2  # of the photos, and of the labels that are asked for
MOST_CHECKS, MOST_UNASKED_CHECKS, FEWEST_CHECKS = 400, 120, 10
FEWEST_PHOTOS = round(FEWEST_CHECKS / CHECK_SHARE)  # for an estimate
CANDIDATES = 300
EXPLORED = 24  # labels, before the head's doubts are worth following
MARGIN_SCALE = (
    0.05  # a photo counts for 1/e as much if its best class leads the next by this much more
)

Kind = Literal["explore", "teach", "check", "bulk", "review", "labelled", "skipped"]


@dataclass(frozen=True)
class Estimate:
    right: int
    photos: int
    interval: tuple[float, float]  # 95%


@dataclass(frozen=True)
class Masks:
    """Each has a bool for every photo."""

    skipped: np.ndarray
    checked: np.ndarray  # labelled with no suggestion in view
    unreadable: np.ndarray


def checks_among(photos: int) -> int:
    """How many of these photos are set aside. None are if they would be too few for an estimate."""
    return min(MOST_CHECKS, int(CHECK_SHARE * photos)) if photos >= FEWEST_PHOTOS else 0


class Ordering:
    """Chooses the photos of each view. All arguments but the last are those of `Head`."""

    def __init__(
        self,
        vectors: Vectors,
        labels: np.ndarray,
        classes: int,
        model_columns: Sequence[int],
        masks: Masks,
    ) -> None:
        self.labels, self.labelled = labels, labels != NO_LABEL
        self.ready, self.unseen = vectors.ready, ~(vectors.trained_on | masks.unreadable)
        self.set_aside = self.unseen & (self.unseen.cumsum() <= checks_among(self.unseen.sum()))
        self.checks = np.flatnonzero(self.set_aside)
        self.decided = self.labelled | masks.skipped
        self.answered = (self.labelled & masks.checked) | masks.skipped  # as a spot check
        self.open = ~(
            self.decided | masks.unreadable | self.set_aside
        )  # free to be shown with a suggestion
        self.head = Head(
            vectors, np.where(self.set_aside, NO_LABEL, labels), classes, model_columns
        )

    def next_grid(self) -> tuple[Kind, np.ndarray]:
        checks, labels = (
            self.checks[~self.decided[self.checks]][:GRID],
            (self.labelled & self.unseen).sum(),
        )
        due = self.decided[self.checks].sum() < min(
            MOST_UNASKED_CHECKS, CHECK_SHARE * (labels - GRID)
        )
        ready = np.flatnonzero(self.open & self.ready)
        waits_for_features = len(ready) < min(GRID, self.open.sum())
        if len(checks) and (due or waits_for_features or not len(ready)):
            return "check", checks
        if waits_for_features:
            return "explore", np.flatnonzero(self.open)[:GRID]
        photos = self._side_by_side(self._most_informative(ready))
        if not self.head.suggests:
            return "explore", photos
        return "teach", photos[
            np.argsort(self.head.scores(photos).argmax(1).numpy(), kind="stable")
        ]

    def spot_checks(self) -> np.ndarray:
        """The next checks to answer, with those whose label was not given as a check."""
        return self.checks[~self.answered[self.checks]][:GRID]

    def bulk(self, only: int | None) -> np.ndarray:
        """The surest photo, and those most like it among the surest others with the same suggestion."""
        photos = np.flatnonzero(self.open & self.ready)
        if not (len(photos) and self.head.suggests):
            return photos[:0]
        scores = self.head.scores(photos)
        surest = _margins(scores).argsort(descending=True, stable=True)
        suggested = scores.argmax(1)[surest]
        photos = photos[
            surest[suggested == (suggested[0] if only is None else only)][: 2 * LARGE_GRID].numpy()
        ]
        return self._side_by_side(photos)[:LARGE_GRID]

    def worst_fitting(self, photos: np.ndarray) -> np.ndarray:
        """These labelled photos, starting with those whose label the other photos speak against the most."""
        ready = photos[self.ready[photos]]
        scores, fitted = self.head.scores(ready), ~self.set_aside[ready]
        scores[fitted] = self.head.scores_left_out(ready[fitted])
        scores, own = scores.nan_to_num(neginf=0), torch.from_numpy(self.labels[ready])
        lead = scores.gather(1, own[:, None])[:, 0] - scores.scatter(1, own[:, None], -1).amax(1)
        return np.concatenate(
            [ready[lead.argsort(stable=True).numpy()], photos[~self.ready[photos]]]
        )

    def estimate(self) -> Estimate | None:
        """How often the suggestion matches the checks. No suggestion is right for a photo that the user skips.

        A check after the first unanswered one does not count, since it may have been picked for some reason.
        """
        answered = self.checks[np.logical_and.accumulate((self.answered & self.ready)[self.checks])]
        if len(answered) < FEWEST_CHECKS or not self.head.suggests:
            return None
        right = int((self.head.scores(answered).argmax(1).numpy() == self.labels[answered]).sum())
        return Estimate(right, len(answered), wilson(right, len(answered)))

    def needed_for_estimate(self) -> str:
        """Tell the user what is missing while there is no estimate."""
        if not len(self.checks):
            trained_on = self.head.vectors.trained_on.any()
            photos = "photos that the model was not trained on" if trained_on else "photos"
            return (
                f"An estimate needs {FEWEST_PHOTOS} {photos}, and this folder has {self.unseen.sum()}. "
                "Add photos and start again, or label these and score them with `resnet train --folds 5`."
            )
        unanswered = int((~self.answered[self.checks[:FEWEST_CHECKS]]).sum())
        if unanswered:
            return f"An estimate needs your answer for {counted(unanswered, 'more photo')} in Spot check."
        if not self.ready[self.checks[:FEWEST_CHECKS]].all():
            return "An estimate needs the features of your spot checks."
        return "An estimate needs photos of two classes, besides the spot checks. Label some in Next up."

    def _most_informative(self, photos: np.ndarray) -> np.ndarray:
        """Each in turn is the doubtful photo whose label would most narrow the scores of all the doubtful ones."""
        margins = torch.zeros(len(photos))
        if self.head.suggests and (
            len(self.head.fitted_on) >= EXPLORED or self.head.vectors.model_scores.shape[1]
        ):
            margins = _margins(self.head.scores(photos))
        closest = margins.argsort(stable=True)[:CANDIDATES]
        photos, margins = photos[closest.numpy()], margins[closest]
        weights = torch.softmax(-margins.double() / MARGIN_SCALE, 0)
        covariance, chosen = self.head.covariance(photos).double(), list[int]()
        for _ in range(min(GRID, len(photos))):
            gains = weights * (weights @ covariance**2) / (covariance.diagonal() + PENALTY)
            gains[chosen] = -1
            chosen.append(best := int(gains.argmax()))
            # The chosen photo now counts as known exactly, so that its copies have nothing left to teach.
            covariance = covariance - torch.outer(covariance[best], covariance[best]) / (
                covariance[best, best] + 1e-6
            )
        return photos[chosen]

    def _side_by_side(self, photos: np.ndarray) -> np.ndarray:
        """From the first photo on, each is followed by the remaining one that is most like it."""
        values = self.head.vectors.values[photos]
        similarity, chain = values @ values.T, [0][: len(photos)]
        while len(chain) < len(photos):
            similarity[:, chain[-1]] = -torch.inf
            chain.append(int(similarity[chain[-1]].argmax()))
        return photos[chain]


def _margins(scores: Tensor) -> Tensor:
    best, second = scores.topk(2).values.T
    return best - second
