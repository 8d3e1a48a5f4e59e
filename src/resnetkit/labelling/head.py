"""The linear head that suggests labels.

It is ridge regression on one-hot labels. Unlike a softmax, that is fitted by one solve, and gives in closed form both
what it would say without any one photo and how much a new label would tell it. With a model that has classes of its
own, it fits the difference between the labels and that model's scores.
"""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from resnetkit.labelling.embedding import Vectors

PENALTY = 0.6
NO_LABEL = -1


class Head:
    """`labels` has a class or `NO_LABEL` for each photo. `model_columns` has the same for each class of the model."""

    def __init__(
        self, vectors: Vectors, labels: np.ndarray, classes: int, model_columns: Sequence[int]
    ) -> None:
        self.vectors, self.labels, self.classes = vectors, labels, max(2, classes)
        self._to_classes = F.one_hot(
            torch.tensor(model_columns, dtype=torch.long) + 1, self.classes + 1
        )[:, 1:].float()
        self.fitted_on = np.flatnonzero(vectors.ready & (labels != NO_LABEL))
        # A class that has no photos, and that the model does not know, is never suggested.
        self._known = torch.from_numpy(
            np.isin(np.arange(self.classes), [*set(labels[self.fitted_on]), *model_columns])
        )
        inputs = vectors.values[self.fitted_on]
        gram = (inputs.T @ inputs).double() + PENALTY * torch.eye(inputs.shape[1])
        self._inverse = torch.cholesky_inverse(torch.linalg.cholesky(gram)).float()
        self._weights = self._inverse @ (
            inputs.T @ (self._targets(self.fitted_on) - self._prior(self.fitted_on))
        )

    @property
    def suggests(self) -> bool:
        return int(self._known.sum()) > 1

    def scores(self, photos: np.ndarray) -> Tensor:
        """(photos, classes), near 1 for a sure class."""
        return self._unmasked(photos).masked_fill(~self._known, -torch.inf)

    def scores_left_out(self, photos: np.ndarray) -> Tensor:
        """For each of these labelled photos, the scores of a head that is fitted to all the others."""
        inputs, targets = self.vectors.values[photos], self._targets(photos)
        leverage = ((inputs @ self._inverse) * inputs).sum(1, keepdim=True)
        return targets - (targets - self._unmasked(photos)) / (1 - leverage)

    def covariance(self, photos: np.ndarray) -> Tensor:
        """(photos, photos): how the errors of their scores go together, if the head is read as a Gaussian process."""
        inputs = self.vectors.values[photos]
        return PENALTY * inputs @ self._inverse @ inputs.T

    def _unmasked(self, photos: np.ndarray) -> Tensor:
        values = self.vectors.values
        # Copying most of the rows would take longer than multiplying all of them.
        own = (
            (values @ self._weights)[photos]
            if 4 * len(photos) > len(values)
            else values[photos] @ self._weights
        )
        return own + self._prior(photos)

    def _prior(self, photos: np.ndarray) -> Tensor:
        return self.vectors.model_scores[photos].float() @ self._to_classes

    def _targets(self, photos: np.ndarray) -> Tensor:
        return F.one_hot(torch.from_numpy(self.labels[photos]), self.classes).float()
