"""Muon: momentum whose update of each layer is made nearly orthogonal."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

# A Newton-Schulz step takes each singular value s to LINEAR s + CUBIC s^3 + QUINTIC s^5.
NEWTON_SCHULZ_STEPS = 3
LINEAR = 3.4445
CUBIC = -4.7750
QUINTIC = 2.0315

BLOCK_ROWS = 64
ADAM_UPDATE_SIZE = 0.2  # the usual root mean square of its update, at a learning rate of 1


class Muon(Optimizer):
    """Nesterov momentum whose update is made nearly orthogonal, for convolutions' filters.

    Before each update, a layer's filters are rescaled to a root-mean-square length of 1.
    """

    def __init__(
        self,
        filters: list[nn.Parameter],
        lr: float,
        momentum: float,
        dtype: torch.dtype,
        by_gram: bool = False,
    ) -> None:
        """`dtype` is what updates are orthogonalised in."""
        super().__init__(filters, {"lr": lr, "momentum": momentum})
        self.dtype = dtype
        self.orthogonalise = orthogonalise_by_gram if by_gram else orthogonalise

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        momentum = group["momentum"]
        for weight in group["params"]:
            if weight.grad is None:  # the user's own network may have skipped this layer
                continue
            state = self.state[weight]
            if not state:
                state["velocity"] = torch.zeros_like(weight)
            velocity = state["velocity"].mul_(momentum).add_(weight.grad)
            # As (outputs, height, width, inputs), channels-last filters flatten without a copy.
            direction = weight.grad.add(velocity, alpha=momentum).permute(0, 2, 3, 1)
            orthogonal = self.orthogonalise(direction.flatten(1).to(self.dtype))
            update = orthogonal.view(direction.shape).permute(0, 3, 1, 2)
            weight.mul_(len(weight) ** 0.5 / weight.norm())
            weight.sub_(update, alpha=group["lr"])


class BlockMuon(Optimizer):
    """Muon for fine-tuning, with AdamW's weight decay and size of update (arXiv 2502.16982).

    It orthogonalises each block of a layer's outputs alone, which takes a fraction of the time.
    """

    def __init__(
        self, groups: list[dict[str, Any]], momentum: float, weight_decay: float, dtype: torch.dtype
    ) -> None:
        """`dtype` is what updates are multiplied in."""
        super().__init__(groups, {"momentum": momentum, "weight_decay": weight_decay})
        self.dtype = dtype

    @staticmethod
    def suits(weight: Tensor) -> bool:
        """Return whether a weight divides into blocks, as those of hidden layers do."""
        return len(weight) % BLOCK_ROWS == 0 and weight.numel() >= BLOCK_ROWS * len(weight)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    self._update(weight, weight.grad, group)

    def _update(self, weight: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        state = self.state[weight]
        if not state:
            state["velocity"] = torch.zeros_like(weight)
        velocity = state["velocity"].lerp_(gradient, 1 - group["momentum"])
        direction = gradient.lerp_(velocity, group["momentum"]).to(self.dtype)
        # With their inputs last, channels-last filters flatten without a copy.
        direction = direction.movedim(1, -1)
        blocks = direction.flatten(1).unflatten(0, (-1, BLOCK_ROWS))
        update = orthogonalise_blocks(blocks).view(direction.shape).movedim(-1, 1)
        # The rows of an update have about unit length, and so a mean square of 1 / columns.
        scale = ADAM_UPDATE_SIZE * blocks.shape[2] ** 0.5
        weight.mul_(1 - group["lr"] * group["weight_decay"])
        weight.sub_(update, alpha=group["lr"] * scale)


def orthogonalise(matrix: Tensor) -> Tensor:
    """Return `matrix` with its singular values pushed towards 1, by Newton-Schulz steps."""
    rows, columns = matrix.shape
    if rows > columns:
        return orthogonalise(matrix.T).T.contiguous()
    x = matrix / (matrix.norm() + 1e-7)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.T
        higher_terms = torch.addmm(gram, gram, gram, beta=CUBIC, alpha=QUINTIC)
        x = torch.addmm(x, higher_terms, x, beta=LINEAR)
    return x


def orthogonalise_by_gram(matrix: Tensor) -> Tensor:
    """Return what `orthogonalise` does, with about half the arithmetic. Too inexact for bf16.

    A step multiplies x by a polynomial P of the small matrix G = x x^T, which takes G to P G P. So
    the steps can be taken on G alone, and the wide x is multiplied once, by the product of the Ps.
    """
    rows, columns = matrix.shape
    if rows > columns:
        return orthogonalise_by_gram(matrix.T).T.contiguous()
    x = matrix / (matrix.norm() + 1e-7)
    return _product_of_steps(x @ x.T) @ x


def orthogonalise_blocks(blocks: Tensor) -> Tensor:
    """Return `orthogonalise_by_gram` of each wide matrix in (N, rows, columns).

    The steps on the small Gram matrices are taken in fp32, whatever the type of `blocks`.
    """
    grams = (blocks @ blocks.mT).float()
    squared_norms = grams.diagonal(dim1=1, dim2=2).sum(1)[:, None, None] + 1e-24
    products = torch.vmap(_product_of_steps)(grams / squared_norms) / squared_norms.sqrt()
    return products.to(blocks.dtype) @ blocks


def _product_of_steps(gram: Tensor) -> Tensor:
    """Return the matrix by which all the Newton-Schulz steps multiply an x with this x x^T."""
    polynomials = []
    for step in range(1, NEWTON_SCHULZ_STEPS + 1):
        polynomial = torch.addmm(gram, gram, gram, beta=CUBIC, alpha=QUINTIC)
        polynomial.diagonal().add_(LINEAR)
        polynomials.append(polynomial)
        if step < NEWTON_SCHULZ_STEPS:
            gram = polynomial @ gram @ polynomial
    return functools.reduce(torch.mm, reversed(polynomials))
