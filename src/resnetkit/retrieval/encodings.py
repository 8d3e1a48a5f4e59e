"""From the last stage's maps to one unit vector an image: pooled, VLAD or Fisher, with optional PCA and whitening.

Descriptors are (images, cells, channels): each cell of the maps is one local descriptor. K is the number of centres,
and D the length of a descriptor after its PCA.
"""

import warnings
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from resnetkit.core.errors import ResnetkitError

ENCODINGS = ("pooled", "vlad", "fisher")
LOCAL_DIMENSIONS = 128
CENTRES = {"vlad": 16, "fisher": 8}  # both come to 2,048 values
DIMENSIONS, IMAGES_A_DIMENSION = 512, 2  # of the PCA on whole vectors


def vlad(local: Tensor, centres: Tensor) -> Tensor:
    """(images, K, D): the sum of the residuals from each centre, over the descriptors nearest to it."""
    nearest = F.one_hot(torch.cdist(local, centres[None]).argmin(2), len(centres)).float()
    return nearest.mT @ local - nearest.sum(1)[..., None] * centres


def fisher(local: Tensor, weights: Tensor, means: Tensor, variances: Tensor) -> Tensor:
    """(images, 2K, D): the normalised gradients of the mean log-likelihood, for the means and then the deviations."""
    residuals = (local[:, :, None] - means) / variances.sqrt()  # (images, cells, K, D)
    posteriors = (weights.log() - (residuals**2 + variances.log()).sum(3) / 2).softmax(2)[..., None]
    gradients = [
        (posteriors * residuals).mean(1),
        (posteriors * (residuals**2 - 1)).mean(1) / 2**0.5,
    ]
    return torch.cat([gradient / weights.sqrt()[:, None] for gradient in gradients], 1)


@dataclass(frozen=True)
class Encoder:
    encoding: str
    fitted: dict[str, Tensor]

    def __call__(self, descriptors: Tensor) -> Tensor:
        fitted, descriptors = self.fitted, descriptors.float()
        if self.encoding == "pooled":
            vectors = descriptors.mean(1)
        else:
            local = self._local(descriptors)
            if self.encoding == "vlad":
                blocks = F.normalize(_signed_root(vlad(local, fitted["centres"])), dim=2)
            else:
                blocks = _signed_root(
                    fisher(local, fitted["weights"], fitted["means"], fitted["variances"])
                )
            vectors = blocks.flatten(1)
        vectors = F.normalize(vectors, dim=1)
        return (
            F.normalize((vectors - fitted["centre"]) @ fitted["axes"], dim=1)
            if "centre" in fitted
            else vectors
        )

    def _local(self, descriptors: Tensor) -> Tensor:
        return (
            F.normalize(descriptors.float(), dim=-1) - self.fitted["local_centre"]
        ) @ self.fitted["local_axes"]


def _signed_root(values: Tensor) -> Tensor:
    return values.sign() * values.abs().sqrt()


def fit(
    encoding: str, descriptors: Tensor, dimensions: int | None = None, whiten: bool = False
) -> Encoder:
    """Learn the centres from a sample, and then the PCA."""
    from sklearn.cluster import KMeans
    from sklearn.mixture import GaussianMixture

    encoder, dimensions = (
        Encoder(encoding, fitted := {}),
        _dimensions(dimensions, whiten, len(descriptors)),
    )
    with warnings.catch_warnings(action="ignore"):  # of convergence, on copies of one picture
        if encoding != "pooled":
            cells, count = descriptors.flatten(0, 1), CENTRES[encoding]
            if len(cells) < 2 * count:
                raise ResnetkitError(
                    f"There are too few images to learn {encoding} from. Give --encoding pooled."
                )
            cells = cells[np.random.default_rng(0).permutation(len(cells))[:20_000]]
            fitted["local_centre"], fitted["local_axes"], _ = _pca(
                F.normalize(cells.float(), dim=1), LOCAL_DIMENSIONS
            )
            local = encoder._local(cells).double().numpy()
            if encoding == "vlad":
                found = {"centres": KMeans(count, random_state=0).fit(local).cluster_centers_}
            else:
                mixture = GaussianMixture(
                    count, covariance_type="diag", reg_covar=1e-5, random_state=0
                ).fit(local)
                found = {
                    "weights": mixture.weights_,
                    "means": mixture.means_,
                    "variances": mixture.covariances_,
                }
            fitted |= {name: torch.from_numpy(values).float() for name, values in found.items()}
        if dimensions:
            centre, axes, variances = _pca(
                torch.cat([encoder(part) for part in descriptors.split(64)]), dimensions
            )
            scales = (variances + 1e-3 * variances.mean() + 1e-12).sqrt() if whiten else 1
            fitted |= {"centre": centre, "axes": axes / scales}
    return encoder


def _dimensions(given: int | None, whiten: bool, images: int) -> int:
    """How many the PCA keeps; 0 for no PCA. A small collection needs none, unless it is to be whitened."""
    most = images // IMAGES_A_DIMENSION
    dimensions = (
        given if given is not None else DIMENSIONS if most >= DIMENSIONS else max(2, most) * whiten
    )
    if dimensions > most:
        raise ResnetkitError(
            f"{images:,} images are too few to learn {dimensions:,} dimensions from: each takes {IMAGES_A_DIMENSION}. "
            "Give fewer, or leave out --dimensions and --whiten."
        )
    return dimensions


def _pca(rows: Tensor, dimensions: int) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, the main axes as columns, and the variance along each."""
    from sklearn.decomposition import PCA

    found = PCA(min(dimensions, *rows.shape), random_state=0).fit(rows.numpy())
    parts = (found.mean_, found.components_.T, found.explained_variance_)
    centre, axes, variances = (
        torch.tensor(np.ascontiguousarray(part), dtype=torch.float32) for part in parts
    )
    return centre, axes, variances
