"""Suggesting labels: a PCA of the photos' features, and a linear head on that.

The head is ridge regression on one-hot labels. Unlike a softmax, that is fitted by one solve, and
gives in closed form both what it would say without any one photo and how much a new label would
tell it.

A photo is its position in `Photos.names`, and `photos` is an array of such positions.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from resnetkit.tasks.probe import Ridge, principal_components

DIMENSIONS = 512  # so that the vectors of 50,000 photos take 100 MB
PCA_SAMPLE = 2048  # photos
NEGLIGIBLE_VARIANCE = 1e-5  # as a fraction of the first axis's
LEAST_SCATTER = 1e-3  # summed over the photos. If all are alike, even the first axis is noise.
BIAS = 0.3  # the last value of every vector, whose weight in a head is that head's bias
PENALTY = 0.6
NO_LABEL = -1


@dataclass(frozen=True)
class PhotoVectors:
    """A row for each photo. The rows that are `ready` never change, so any thread may read them."""

    ready: np.ndarray  # bool (photos,)
    values: Tensor  # (photos, DIMENSIONS + 1)
    model_scores: Tensor  # (photos, the model's own classes)
    trained_on: np.ndarray  # bool (photos,), true where the model has seen the photo with its label


class Embedding:
    """Turns features into `vectors` as they arrive. One thread adds, and any other may read.

    The PCA is fitted to the first `PCA_SAMPLE` photos. Until it has that many, it is fitted again
    whenever their number has doubled.
    """

    def __init__(self, photo_count: int, model_class_count: int) -> None:
        self.vectors = PhotoVectors(
            ready=np.zeros(photo_count, bool),
            values=torch.zeros(photo_count, DIMENSIONS + 1),
            model_scores=torch.zeros(photo_count, model_class_count, dtype=torch.half),
            trained_on=np.zeros(photo_count, bool),
        )
        self._sample_size = 0  # of the present PCA
        self._mean = torch.empty(0)
        self._axes = torch.empty(0)  # (features, DIMENSIONS)
        # Until the PCA is final, the photos so far are kept to be projected again.
        self._early_photos: list[int] = []
        self._early_features: list[Tensor] = []

    def add(
        self, photos: list[int], features: np.ndarray, scores: np.ndarray, trained_on: np.ndarray
    ) -> None:
        """Make these photos ready."""
        if not photos:
            return
        self.vectors.model_scores[photos] = torch.from_numpy(scores.astype(np.float16))
        self.vectors.trained_on[photos] = trained_on
        rows = torch.from_numpy(features.astype(np.float32))
        if self._sample_size < PCA_SAMPLE:
            self._early_photos += photos
            self._early_features.append(rows)
        if len(self._early_photos) >= min(2 * self._sample_size, PCA_SAMPLE):
            self.fit()
        else:
            self._publish(photos, rows, self.vectors.values)

    def fit(self) -> None:
        """Fit the PCA to the photos so far, unless it is final or has them all."""
        if len(self._early_photos) <= self._sample_size:
            return
        features = torch.cat(self._early_features)
        sample = features[:PCA_SAMPLE]
        pca = principal_components(sample, DIMENSIONS)
        axes = pca.projection(NEGLIGIBLE_VARIANCE, variance_floor=LEAST_SCATTER / len(sample))
        self._axes = F.pad(axes, (0, DIMENSIONS - axes.shape[1]))
        self._mean = pca.mean
        self._sample_size = len(sample)
        # Every row changes, so they go into a new tensor, which no other thread is reading.
        self._publish(self._early_photos, features, torch.zeros_like(self.vectors.values))
        if self._sample_size == PCA_SAMPLE:
            self._early_photos = []
            self._early_features = []

    def project(self, features: Tensor) -> Tensor:
        """Return the vectors of `features`: their components at unit length, and `BIAS`."""
        return F.pad(F.normalize((features - self._mean) @ self._axes), (0, 1), value=BIAS)

    def _publish(self, photos: list[int], features: Tensor, values: Tensor) -> None:
        """Write the photos' vectors into `values`, and only then mark them as ready."""
        values[photos] = self.project(features)
        ready = self.vectors.ready.copy()
        ready[photos] = True
        self.vectors = replace(self.vectors, ready=ready, values=values)


class SuggestionHead:
    """Ridge regression on the labelled photos that are ready.

    If the model has classes of its own, its scores are the prior, and the regression fits what the
    labels add to them.
    """

    def __init__(
        self,
        vectors: PhotoVectors,
        labels: np.ndarray,
        class_count: int,
        model_columns: Sequence[int],
    ) -> None:
        """Fit to `labels`, which has a class or `NO_LABEL` for each photo.

        `model_columns` has the same for each of the model's own classes.
        """
        self.vectors = vectors
        self.fitted_on = np.flatnonzero(vectors.ready & (labels != NO_LABEL))
        self._labels = labels
        self._class_count = max(2, class_count)  # a margin needs two columns

        # A class that has no photos, and that the model does not know, is never suggested.
        self._is_known = torch.zeros(self._class_count, dtype=torch.bool)
        self._is_known[labels[self.fitted_on]] = True
        self._model_to_classes = torch.zeros(len(model_columns), self._class_count)
        for model_class, column in enumerate(model_columns):
            if column != NO_LABEL:
                self._model_to_classes[model_class, column] = 1
                self._is_known[column] = True

        residuals = self._targets(self.fitted_on) - self._prior(self.fitted_on)
        self._ridge = Ridge(vectors.values[self.fitted_on], residuals, PENALTY)

    @property
    def suggests(self) -> bool:
        """Whether there are two classes to choose between."""
        return int(self._is_known.sum()) > 1

    def scores(self, photos: np.ndarray) -> Tensor:
        """Return (photos, classes): near 1 for a sure class, and -inf for an unknown one."""
        return self._predict(photos).masked_fill(~self._is_known, -torch.inf)

    def best_classes(self, photos: np.ndarray) -> np.ndarray:
        """Return the class that is suggested for each photo."""
        return self.scores(photos).argmax(1).numpy()

    def leave_one_out_scores(self, photos: np.ndarray) -> Tensor:
        """Return each of these labelled photos' scores by a head fitted to all the others."""
        targets = self._targets(photos)
        leverages = self._ridge.leverages(self.vectors.values[photos])
        return targets - (targets - self._predict(photos)) / (1 - leverages)

    def covariance(self, photos: np.ndarray) -> Tensor:
        """Return (photos, photos): how the errors of their scores go together."""
        return self._ridge.covariance(self.vectors.values[photos])

    def _predict(self, photos: np.ndarray) -> Tensor:
        values = self.vectors.values
        if 4 * len(photos) > len(values):  # copying so many rows takes longer than multiplying all
            residuals = self._ridge(values)[photos]
        else:
            residuals = self._ridge(values[photos])
        return residuals + self._prior(photos)

    def _prior(self, photos: np.ndarray) -> Tensor:
        return self.vectors.model_scores[photos].float() @ self._model_to_classes

    def _targets(self, photos: np.ndarray) -> Tensor:
        return F.one_hot(torch.from_numpy(self._labels[photos]), self._class_count).float()
