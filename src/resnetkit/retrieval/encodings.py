"""One unit vector for each image: pooled, VLAD or Fisher, with optional PCA and whitening.

Shapes:
    descriptors  (N, cells, channels): each cell of the last stage's maps is a local descriptor
    local        (N, cells, D): the descriptors after their own PCA, for VLAD and Fisher
    K            the number of centres, or of Gaussians
"""

import warnings
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from resnetkit.core.errors import ResnetkitError
from resnetkit.tasks.features import FeatureExtractor
from resnetkit.tasks.probe import principal_components, signed_square_root

ENCODINGS = ("pooled", "vlad", "fisher")
CENTRES = {"vlad": 16, "fisher": 8}  # with LOCAL_DIMENSIONS, both come to 2,048 values
LOCAL_DIMENSIONS = 128
MAX_FITTED_CELLS = 20_000
DEFAULT_DIMENSIONS = 512  # of the PCA on whole vectors
IMAGES_PER_DIMENSION = 2  # the fewest that this PCA is fitted to
# Whitening adds this fraction of the mean variance to each axis's, so that noise is not blown up.
ADDED_VARIANCE = 1e-3
NEGLIGIBLE_VARIANCE = 1e-6  # as a fraction of the first axis's
IMAGES_AT_ONCE = 64


def descriptors_of(extractor: FeatureExtractor, pixels: np.ndarray) -> Tensor:
    """Return the descriptors, always in half precision, so that a query is rounded as its index."""
    return extractor.maps(pixels).flatten(2).mT.half().cpu()


def vlad(local: Tensor, centres: Tensor) -> Tensor:
    """Return (N, K, D): for each centre, the summed residuals of the descriptors nearest to it."""
    nearest = torch.cdist(local, centres[None]).argmin(2)
    assignments = F.one_hot(nearest, len(centres)).float()  # (N, cells, K)
    return assignments.mT @ local - assignments.sum(1)[..., None] * centres


def fisher(local: Tensor, weights: Tensor, means: Tensor, variances: Tensor) -> Tensor:
    """Return (N, 2K, D): the normalised gradients of a Gaussian mixture's mean log-likelihood.

    Those for the means come first, and then those for the standard deviations.
    """
    residuals = (local[:, :, None] - means) / variances.sqrt()  # (N, cells, K, D)
    log_densities = weights.log() - (residuals**2 + variances.log()).sum(3) / 2
    posteriors = log_densities.softmax(2)[..., None]  # (N, cells, K, 1)
    for_means = (posteriors * residuals).mean(1)
    for_deviations = (posteriors * (residuals**2 - 1)).mean(1) / 2**0.5
    scale = weights.sqrt()[:, None]
    return torch.cat([for_means / scale, for_deviations / scale], 1)


@dataclass(frozen=True)
class Encoder:
    """Turns descriptors into unit vectors. An index stores `fitted` under the same keys.

    local_centre, local_axes   the PCA of the descriptors, for VLAD and Fisher
    centres                    VLAD's
    weights, means, variances  Fisher's mixture
    centre, axes               the PCA of whole vectors, if there is one, with any whitening
    """

    encoding: str
    fitted: dict[str, Tensor]

    def __call__(self, descriptors: Tensor) -> Tensor:
        vectors = F.normalize(self._aggregate(descriptors.float()), dim=1)
        if "centre" not in self.fitted:
            return vectors
        return F.normalize((vectors - self.fitted["centre"]) @ self.fitted["axes"], dim=1)

    def _aggregate(self, descriptors: Tensor) -> Tensor:
        if self.encoding == "pooled":
            return descriptors.mean(1)
        fitted = self.fitted
        local = (F.normalize(descriptors, dim=-1) - fitted["local_centre"]) @ fitted["local_axes"]
        if self.encoding == "vlad":
            blocks = F.normalize(signed_square_root(vlad(local, fitted["centres"])), dim=2)
        else:
            gradients = fisher(local, fitted["weights"], fitted["means"], fitted["variances"])
            blocks = signed_square_root(gradients)
        return blocks.flatten(1)


def fit(
    encoding: str, descriptors: Tensor, dimensions: int | None = None, whiten: bool = False
) -> Encoder:
    """Return an encoder that is fitted to a sample of images. `dimensions` of 0 means no PCA."""
    dimensions = _choose_dimensions(dimensions, whiten, len(descriptors))
    codebook = {} if encoding == "pooled" else _fit_codebook(encoding, descriptors)
    encoder = Encoder(encoding, codebook)
    if not dimensions:
        return encoder
    vectors = torch.cat([encoder(part) for part in descriptors.split(IMAGES_AT_ONCE)])
    centre, axes = _fit_projection(vectors, dimensions, whiten)
    return Encoder(encoding, codebook | {"centre": centre, "axes": axes})


def _choose_dimensions(requested: int | None, whiten: bool, images: int) -> int:
    """Return how many dimensions the PCA keeps. A small collection needs none, except to whiten."""
    most = images // IMAGES_PER_DIMENSION
    if requested is not None:
        dimensions = requested
    elif most >= DEFAULT_DIMENSIONS:
        dimensions = DEFAULT_DIMENSIONS
    elif whiten:
        dimensions = max(2, most)
    else:
        dimensions = 0
    if dimensions > most:
        raise ResnetkitError(
            f"{images:,} images are too few to learn {dimensions:,} dimensions from: each takes "
            f"{IMAGES_PER_DIMENSION}. Give fewer, or leave out --dimensions and --whiten."
        )
    return dimensions


def _fit_codebook(encoding: str, descriptors: Tensor) -> dict[str, Tensor]:
    """Return the PCA of the descriptors, with VLAD's centres or Fisher's mixture."""
    from sklearn.cluster import KMeans
    from sklearn.mixture import GaussianMixture

    cells = descriptors.flatten(0, 1)
    count = CENTRES[encoding]
    if len(cells) < 2 * count:
        raise ResnetkitError(
            f"There are too few images to learn {encoding} from. Give --encoding pooled."
        )
    sample = np.random.default_rng(0).permutation(len(cells))[:MAX_FITTED_CELLS]
    cells = F.normalize(cells[sample].float(), dim=1)
    centre, axes = _fit_projection(cells, LOCAL_DIMENSIONS)
    local = ((cells - centre) @ axes).double().numpy()

    with warnings.catch_warnings(action="ignore"):  # of convergence, on copies of one picture
        if encoding == "vlad":
            arrays = {"centres": KMeans(count, random_state=0).fit(local).cluster_centers_}
        else:
            mixture = GaussianMixture(count, covariance_type="diag", reg_covar=1e-5, random_state=0)
            mixture.fit(local)
            arrays = {
                "weights": mixture.weights_,
                "means": mixture.means_,
                "variances": mixture.covariances_,
            }
    tensors = {name: torch.from_numpy(array).float() for name, array in arrays.items()}
    return {"local_centre": centre, "local_axes": axes, **tensors}


def _fit_projection(rows: Tensor, dimensions: int, whiten: bool = False) -> tuple[Tensor, Tensor]:
    """Return the mean of `rows`, and their main axes as columns."""
    pca = principal_components(rows, dimensions)
    axes = pca.projection(NEGLIGIBLE_VARIANCE)
    if whiten:
        axes = axes / (pca.variances + ADDED_VARIANCE * pca.variances.mean() + 1e-12).sqrt()
    return pca.mean, axes.contiguous()
