"""The photos' features, shortened by PCA as they arrive, so that 50,000 of them take 100 MB."""

from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

DIMENSIONS = 512
MOST_FITTED = 2048  # photos
BIAS = 0.3  # the last value of every vector, whose weight in a head is that head's bias


@dataclass(frozen=True)
class Vectors:
    """A row for each photo. The rows that are `ready` never change, so any thread may read them."""

    ready: np.ndarray  # bool (photos,)
    values: Tensor  # (photos, DIMENSIONS + 1)
    model_scores: Tensor  # (photos, the model's own classes)
    trained_on: np.ndarray  # bool (photos,), true where the model has seen the photo with its label


class Embedding:
    """One thread adds features, and others take `vectors`. The PCA is fitted again whenever its sample has doubled."""

    def __init__(self, photos: int, model_classes: int) -> None:
        nothing = np.zeros(photos, bool)
        scores = torch.zeros(photos, model_classes, dtype=torch.half)
        self.vectors = Vectors(nothing, torch.zeros(photos, DIMENSIONS + 1), scores, nothing.copy())
        self._positions, self._features = list[int](), list[Tensor]()  # kept until the PCA is final
        self._fitted_on, self._mean, self._axes = 0, torch.empty(0), torch.empty(0)

    def add(
        self, positions: list[int], features: np.ndarray, scores: np.ndarray, trained_on: np.ndarray
    ) -> None:
        if not positions:
            return
        self.vectors.model_scores[positions] = torch.from_numpy(scores.astype(np.float16))
        self.vectors.trained_on[positions] = trained_on
        rows = torch.from_numpy(features.astype(np.float32))
        if self._fitted_on < MOST_FITTED:
            self._positions += positions
            self._features.append(rows)
        if len(self._positions) >= min(2 * self._fitted_on, MOST_FITTED):
            self.fit()
        else:
            self._store(positions, rows, self.vectors.values)

    def fit(self) -> None:
        """Fit the PCA to the photos so far, unless it is final or has them all."""
        if len(self._positions) <= self._fitted_on:
            return
        features = torch.cat(self._features)
        sample = features[:MOST_FITTED]
        self._mean, self._fitted_on = sample.mean(0), len(sample)
        centred = sample - self._mean
        # The sample has fewer rows than columns, so the products of its rows are the smaller problem.
        variances, mixtures = torch.linalg.eigh(centred @ centred.T)
        kept = variances[-DIMENSIONS:] > 1e-5 * max(float(variances[-1]), 1e-3)
        axes = F.normalize(centred.T @ mixtures[:, -DIMENSIONS:][:, kept], dim=0)
        self._axes = F.pad(axes, (0, DIMENSIONS - axes.shape[1]))
        self._store(self._positions, features, torch.zeros_like(self.vectors.values))
        if self._fitted_on == MOST_FITTED:
            self._positions, self._features = [], []

    def project(self, features: Tensor) -> Tensor:
        return F.pad(F.normalize((features - self._mean) @ self._axes), (0, 1), value=BIAS)

    def _store(self, positions: list[int], features: Tensor, values: Tensor) -> None:
        values[positions] = self.project(features)
        ready = self.vectors.ready.copy()
        ready[positions] = True
        self.vectors = replace(self.vectors, ready=ready, values=values)
