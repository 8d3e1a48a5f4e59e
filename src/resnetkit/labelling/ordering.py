"""Which photos the page shows next, and how often its suggestions are right.

A photo is its position in `Photos.names`, which are in a random order.

The photos that teach the most are the hardest ones, so they say little about the accuracy on the
rest. That is measured on the first photos of the random order, which are set aside as spot checks.
They are never shown with a suggestion, and the head never learns from them. Cross-validating on
them would not do: a check's label would shape suggestions, and come back through those that the
user accepts.

Which photos are set aside changes with the folder and the model. So a label counts as a check only
if it is known to have been given unaided: any other may be a suggestion that was accepted.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from resnetkit.core.errors import counted
from resnetkit.labelling.suggestions import NO_LABEL, PENALTY, PhotoVectors, SuggestionHead
from resnetkit.tasks.rates import wilson

GRID_SIZE = 12
LARGE_GRID_SIZE = 24

CHECK_FRACTION = 0.2  # of the photos that are set aside, and of the labels that Next up asks for
MAX_CHECKS = 400  # that are set aside
MAX_CHECKS_IN_NEXT_UP = 120
MIN_CHECKS = 10  # for an estimate
MIN_PHOTOS = round(MIN_CHECKS / CHECK_FRACTION)

CANDIDATES = 300  # the most doubtful photos, among which a grid is chosen
MIN_LABELS_FOR_DOUBT = 24  # with fewer, the head's doubts are not worth following
MARGIN_SCALE = 0.05  # a candidate's weight falls by a factor of e for this much more margin

# page/about.js describes each.
GridKind = Literal["explore", "teach", "check", "bulk", "review", "labelled", "skipped"]


@dataclass(frozen=True)
class AccuracyEstimate:
    right: int
    photos: int
    interval: tuple[float, float]  # 95%


@dataclass(frozen=True)
class PhotoFlags:
    """Each has a bool for every photo."""

    skipped: np.ndarray
    checked: np.ndarray  # labelled with no suggestion in view
    unreadable: np.ndarray


def spot_check_count(photo_count: int) -> int:
    """Return how many photos are set aside. None are if they would be too few for an estimate."""
    if photo_count < MIN_PHOTOS:
        return 0
    return min(MAX_CHECKS, int(CHECK_FRACTION * photo_count))


class Ordering:
    """Fits the head to one state of the labels, and chooses the photos of each view by it."""

    def __init__(
        self,
        vectors: PhotoVectors,
        labels: np.ndarray,
        class_count: int,
        model_columns: Sequence[int],
        flags: PhotoFlags,
    ) -> None:
        """Fit the head, whose arguments these are but for `flags`, without the spot checks."""
        self.vectors = vectors
        self.labels = labels
        # Each of these has a bool for every photo.
        self.labelled = labels != NO_LABEL
        self.decided = self.labelled | flags.skipped
        self.answered_unaided = (self.labelled & flags.checked) | flags.skipped
        self.new_to_model = ~(vectors.trained_on | flags.unreadable)

        # The spot checks, as positions and as a bool for every photo.
        new_photos = np.flatnonzero(self.new_to_model)
        self.checks = new_photos[: spot_check_count(len(new_photos))]
        self.set_aside = np.zeros(len(labels), bool)
        self.set_aside[self.checks] = True

        self.may_suggest = ~(self.decided | flags.unreadable | self.set_aside)
        labels_to_fit = np.where(self.set_aside, NO_LABEL, labels)
        self.head = SuggestionHead(vectors, labels_to_fit, class_count, model_columns)

    # The views

    def next_grid(self) -> tuple[GridKind, np.ndarray]:
        """Return the photos of Next up: spot checks if those are due, or those that teach most."""
        open_checks = self.checks[~self.decided[self.checks]]
        ready = np.flatnonzero(self.may_suggest & self.vectors.ready)
        waits_for_features = len(ready) < min(GRID_SIZE, self.may_suggest.sum())
        if len(open_checks) and (self._checks_are_due() or waits_for_features or not len(ready)):
            return "check", open_checks[:GRID_SIZE]
        if waits_for_features:
            return "explore", np.flatnonzero(self.may_suggest)[:GRID_SIZE]
        photos = self._similar_side_by_side(self._most_informative(ready))
        if not self.head.suggests:
            return "explore", photos
        by_suggestion = np.argsort(self.head.best_classes(photos), kind="stable")
        return "teach", photos[by_suggestion]

    def spot_checks(self) -> np.ndarray:
        """Return the next checks to answer, among them those whose label was not given unaided."""
        return self.checks[~self.answered_unaided[self.checks]][:GRID_SIZE]

    def bulk(self, only_class: int | None) -> np.ndarray:
        """Return the surest photo, and those most like it among the surest of its suggestion."""
        photos = np.flatnonzero(self.may_suggest & self.vectors.ready)
        if not len(photos) or not self.head.suggests:
            return photos[:0]
        scores = self.head.scores(photos)
        surest_first = _margins(scores).argsort(descending=True, stable=True).numpy()
        suggestions = scores.argmax(1).numpy()[surest_first]
        shown_class = suggestions[0] if only_class is None else only_class
        candidates = photos[surest_first[suggestions == shown_class]][: 2 * LARGE_GRID_SIZE]
        return self._similar_side_by_side(candidates)[:LARGE_GRID_SIZE]

    def worst_fitting(self, photos: np.ndarray) -> np.ndarray:
        """Sort labelled photos: first those whose label the other photos speak against the most."""
        is_ready = self.vectors.ready[photos]
        ready = photos[is_ready]
        scores = self.head.scores(ready)
        is_fitted = ~self.set_aside[ready]
        scores[is_fitted] = self.head.leave_one_out_scores(ready[is_fitted])
        scores = scores.nan_to_num(neginf=0)
        labels = torch.from_numpy(self.labels[ready])[:, None]
        label_scores = scores.gather(1, labels)[:, 0]
        rival_scores = scores.scatter(1, labels, -1).amax(1)
        worst_first = (label_scores - rival_scores).argsort(stable=True).numpy()
        return np.concatenate([ready[worst_first], photos[~is_ready]])

    # The estimate of accuracy

    def estimate(self) -> AccuracyEstimate | None:
        """Return how often the suggestion matches the checks. A skipped check counts as a miss.

        Checks after the first unanswered one do not count, since the user may have picked them.
        """
        is_usable = (self.answered_unaided & self.vectors.ready)[self.checks]
        checks = self.checks[np.logical_and.accumulate(is_usable)]
        if len(checks) < MIN_CHECKS or not self.head.suggests:
            return None
        right = int((self.head.best_classes(checks) == self.labels[checks]).sum())
        return AccuracyEstimate(right, len(checks), wilson(right, len(checks)))

    def needed_for_estimate(self) -> str:
        """Return a sentence for the user on what is missing, while there is no estimate."""
        if not len(self.checks):
            photos = "photos"
            if self.vectors.trained_on.any():
                photos = "photos that the model was not trained on"
            return (
                f"An estimate needs {MIN_PHOTOS} {photos}, and this folder has "
                f"{self.new_to_model.sum()}. Add photos and start again, or label these and score "
                "them with `resnet train --folds 5`."
            )
        first_checks = self.checks[:MIN_CHECKS]
        unanswered = int((~self.answered_unaided[first_checks]).sum())
        if unanswered:
            photos = counted(unanswered, "more photo")
            return f"An estimate needs your answer for {photos} in Spot check."
        if not self.vectors.ready[first_checks].all():
            return "An estimate needs the features of your spot checks."
        return (
            "An estimate needs photos of two classes, besides the spot checks. "
            "Label some in Next up."
        )

    def _checks_are_due(self) -> bool:
        """Whether the checks are under their fraction of the labels after the first grid."""
        label_count = (self.labelled & self.new_to_model).sum()
        wanted = min(MAX_CHECKS_IN_NEXT_UP, CHECK_FRACTION * (label_count - GRID_SIZE))
        return bool(self.decided[self.checks].sum() < wanted)

    # Choosing among photos

    def _most_informative(self, photos: np.ndarray) -> np.ndarray:
        """Choose a grid of doubtful photos, whose labels would most narrow the others' scores.

        The choice is greedy, with the head read as a Gaussian process.
        """
        has_prior = self.vectors.model_scores.shape[1] > 0
        has_enough_labels = len(self.head.fitted_on) >= MIN_LABELS_FOR_DOUBT
        if self.head.suggests and (has_prior or has_enough_labels):
            margins = _margins(self.head.scores(photos))
        else:
            margins = torch.zeros(len(photos))
        most_doubtful = margins.argsort(stable=True)[:CANDIDATES]
        candidates = photos[most_doubtful.numpy()]
        weights = torch.softmax(-margins[most_doubtful].double() / MARGIN_SCALE, 0)
        covariance = self.head.covariance(candidates).double()

        chosen: list[int] = []
        for _ in range(min(GRID_SIZE, len(candidates))):
            # How far each one's label would lower the weighted variance of all the candidates.
            gains = weights * (weights @ covariance**2) / (covariance.diagonal() + PENALTY)
            gains[chosen] = -1
            best = int(gains.argmax())
            chosen.append(best)
            # It now counts as known exactly, so that its copies have nothing left to teach.
            row = covariance[best]
            covariance = covariance - torch.outer(row, row) / (row[best] + 1e-6)
        return candidates[chosen]

    def _similar_side_by_side(self, photos: np.ndarray) -> np.ndarray:
        """Reorder `photos` so that, from the first on, each is followed by its nearest other."""
        if not len(photos):
            return photos
        values = self.vectors.values[photos]
        similarity = values @ values.T
        chain = [0]
        while len(chain) < len(photos):
            similarity[:, chain[-1]] = -torch.inf
            chain.append(int(similarity[chain[-1]].argmax()))
        return photos[chain]


def _margins(scores: Tensor) -> Tensor:
    """Return how far each photo's best class leads its second best."""
    best, second = scores.topk(2).values.T
    return best - second
