"""Muon, against PyTorch's own and against what it is meant to do."""

import pytest
import torch
from torch import nn

from resnetkit.training.optimizers import Muon, orthogonalise, orthogonalise_by_gram


def test_orthogonalising_keeps_the_singular_vectors_and_evens_out_the_values():
    torch.manual_seed(0)
    for shape in ((8, 40), (40, 8)):
        left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
        values = left.T @ orthogonalise(left @ torch.linspace(0.1, 1, 8).diag() @ right) @ right.T
        torch.testing.assert_close(values, values.diagonal().diag(), atol=1e-4, rtol=0)
        # They started tenfold apart.
        assert 0.65 < values.diagonal().min() < values.diagonal().max() < 1.25


def test_each_update_is_pytorchs_muon_on_filters_of_unit_length():
    torch.manual_seed(0)
    filters = nn.Parameter(torch.randn(6, 4, 3, 3))
    matrix = nn.Parameter(torch.zeros(6, 36))
    ours = Muon([filters], 0.1, 0.6, torch.float32)
    reference = torch.optim.Muon([matrix], 0.1, weight_decay=0, momentum=0.6, ns_steps=3)
    for _ in range(3):
        filters.grad = torch.randn_like(filters)
        matrix.grad = filters.grad.flatten(1).clone()
        matrix.data = filters.detach().flatten(1) * 6**0.5 / filters.detach().norm()
        ours.step()
        reference.step()
        # The reference works in bf16.
        torch.testing.assert_close(filters.flatten(1), matrix, atol=3e-3, rtol=0)


@pytest.mark.parametrize("shape", [(64, 576), (40, 27), (1, 9)])
def test_the_steps_on_the_gram_matrix_are_the_same_steps(shape):
    matrix = (
        torch.randn(shape, generator=torch.Generator().manual_seed(0))
        * torch.logspace(0, -4, shape[0])[:, None]
    )
    torch.testing.assert_close(
        orthogonalise_by_gram(matrix), orthogonalise(matrix.double()).float(), atol=1e-4, rtol=0
    )
