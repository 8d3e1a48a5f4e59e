"""The linear models on frozen features, against scikit-learn."""

import numpy as np
import pytest
import torch
from sklearn import linear_model
from sklearn.decomposition import PCA
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import LeaveOneOut, cross_val_predict

from resnetkit.tasks import probe
from resnetkit.tasks.probe import LinearLayer, Whitening


def correlated(images, width):
    generator = torch.Generator().manual_seed(images)
    mixing = torch.randn(width, width, generator=generator) * torch.logspace(1, -1, width)[:, None]
    return torch.randn(images, width, generator=generator) @ mixing + 5


def three_classes(images):
    return torch.eye(3)[torch.arange(images) % 3]


def test_many_images_come_out_uncorrelated_whatever_the_rows_at_a_time(monkeypatch):
    monkeypatch.setattr(probe, "CHUNK_ROWS", 300)
    features = correlated(1000, 8)
    whitened = Whitening(features, 1e-5)(features)
    assert np.abs(np.corrcoef(features.T) - np.eye(8)).max() > 0.5
    assert np.corrcoef(whitened.T) == pytest.approx(np.eye(8), abs=0.01)


@pytest.mark.parametrize("images", [1, 5, 200])
def test_a_folded_layer_gives_the_same_logits_on_new_images(images):
    features, new = correlated(images + 7, 20).index_fill(1, torch.tensor(3), 0).split([images, 7])
    whitening = Whitening(features, 3)
    layer = LinearLayer(torch.randn(4, 20), torch.randn(4))
    expected = layer(whitening(new))
    assert expected.isfinite().all()
    tolerance = 1e-3 * float(expected.abs().max())
    torch.testing.assert_close(whitening.fold_into(layer)(new), expected, atol=tolerance, rtol=0)


def test_a_training_image_is_brought_to_the_scale_of_a_new_one():
    """A head is a mix of its images' whitened features, so its logits follow their products."""
    features = torch.randn(30, 200, generator=torch.Generator().manual_seed(0))
    whitening = Whitening(features, 3)
    whitened, standardised = whitening(features), whitening.scaler(features)
    others = standardised[1:]
    expected = others @ torch.linalg.solve(others.T @ others + 3 * torch.eye(200), standardised[0])
    assert torch.allclose(whitened[1:] @ whitening.as_if_new(whitened)[0], expected, atol=1e-5)
    assert not torch.allclose(whitened[1:] @ whitened[0], expected, atol=1e-3)


@pytest.mark.parametrize("images", [12, 200])  # fewer than the features, and more
def test_the_principal_components_are_scikit_learns(images):
    features = correlated(images, 20).double()
    components = probe.principal_components(features, 5)
    reference = PCA(5, svd_solver="full").fit(features)
    cosines = (components.axes.numpy() * reference.components_).sum(1)
    assert np.abs(cosines) == pytest.approx(1)
    total = components.variances.sum() + components.remaining_variance
    assert total == pytest.approx(features.var(0, correction=0).sum())
    assert (components.variances / total).numpy() == pytest.approx(
        reference.explained_variance_ratio_
    )


def test_ridge_and_its_leverages_equal_refitting():
    features = torch.randn(30, 6, generator=torch.Generator().manual_seed(0))
    targets = three_classes(30)
    ridge = probe.Ridge(features, targets, 0.6)
    left_out = targets - (targets - ridge(features)) / (1 - ridge.leverages(features))
    reference = linear_model.Ridge(0.6, fit_intercept=False)
    expected = cross_val_predict(reference, features.numpy(), targets.numpy(), cv=LeaveOneOut())
    assert left_out.numpy() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("penalty", [0.03, 0.3, 3])
def test_leave_one_out_errors_equal_those_of_refitting(penalty):
    features = torch.randn(12, 30, generator=torch.Generator().manual_seed(0)).double()
    targets = three_classes(12).double()
    scaled = ((features - features.mean(0)) * probe.standardising_scale(features.var(0))).numpy()
    kernel = scaled @ scaled.T / np.square(scaled).sum(1).mean() + 1
    reference = KernelRidge(penalty, kernel="precomputed")
    predicted = cross_val_predict(reference, kernel, targets, cv=LeaveOneOut())
    errors = probe.leave_one_out_errors(probe.standardised_kernel(features) + 1, targets, penalty)
    assert errors.numpy() == pytest.approx(np.square(predicted - targets.numpy()).sum(1), rel=1e-5)
