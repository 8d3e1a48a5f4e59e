"""Heads on whitened features."""

import numpy as np
import pytest
import torch

from resnetkit.tasks.classification import whitening
from resnetkit.tasks.classification.whitening import Whitening


def correlated(images, width):
    generator = torch.Generator().manual_seed(images)
    mixing = torch.randn(width, width, generator=generator) * torch.logspace(1, -1, width)[:, None]
    return torch.randn(images, width, generator=generator) @ mixing + 5


def test_many_images_come_out_uncorrelated_whatever_the_rows_at_a_time(monkeypatch):
    monkeypatch.setattr(whitening, "ROWS", 300)
    features = correlated(1000, 8)
    whitened = Whitening(features, 1e-5)(features)
    assert np.abs(np.corrcoef(features.T) - np.eye(8)).max() > 0.5
    assert np.corrcoef(whitened.T) == pytest.approx(np.eye(8), abs=0.01)


@pytest.mark.parametrize("images", [1, 5, 200])
def test_a_folded_layer_gives_the_same_logits_on_new_images(images):
    features, new = correlated(images + 7, 20).index_fill(1, torch.tensor(3), 0).split([images, 7])
    fitted, weight, bias = Whitening(features, 3), torch.randn(4, 20), torch.randn(4)
    expected = fitted(new) @ weight.T + bias
    folded, shift = fitted.folded_into(weight, bias)
    assert expected.isfinite().all()
    torch.testing.assert_close(
        new @ folded.T + shift, expected, atol=1e-3 * float(expected.abs().max()), rtol=0
    )


def test_a_training_image_is_brought_to_the_scale_of_a_new_one():
    """A head is a mix of its images' whitened features, so its logits follow the products with those."""
    features = torch.randn(30, 200, generator=torch.Generator().manual_seed(0))
    whitening = Whitening(features, 3)
    whitened, standardised = whitening(features), whitening._standardised(features)
    others = standardised[1:]
    expected = others @ torch.linalg.solve(others.T @ others + 3 * torch.eye(200), standardised[0])
    assert torch.allclose(whitened[1:] @ whitening.as_if_new(whitened)[0], expected, atol=1e-5)
    assert not torch.allclose(whitened[1:] @ whitened[0], expected, atol=1e-3)
