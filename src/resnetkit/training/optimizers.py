"""The optimizers that a recipe can name: SGD, AdamW and Muon."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from resnetkit.backends import choosing
from resnetkit.config.recipes import OptimizerSettings
from resnetkit.runtime import Runtime

ParameterGroup = dict[str, Any]  # as torch's optimizers take it

ADAM_BETA_2 = 0.99

# Muon trains the filters, and Nesterov SGD the other parameters. SGD's rates below are for a loss
# summed over the batch, at a Muon rate of MUON_LR, and scale with it (arXiv 2404.00498).
MUON_LR = 0.12
VECTOR_LR = 0.053
HEAD_LR = 0.67
SGD_MOMENTUM = 0.85

# A Newton-Schulz step takes each singular value s to LINEAR s + CUBIC s^3 + QUINTIC s^5.
NEWTON_SCHULZ_STEPS = 3
LINEAR = 3.4445
CUBIC = -4.7750
QUINTIC = 2.0315


class SlowBackbone(NamedTuple):
    """A part of the module that trains at a fraction of the learning rate."""

    module: nn.Module
    lr_factor: float


def build(
    module: nn.Module,
    settings: OptimizerSettings,
    batch_size: int,
    runtime: Runtime,
    backbone: SlowBackbone | None = None,
) -> list[Optimizer]:
    """Return the optimizers that together cover the trainable parameters of `module`.

    Muon takes no account of `backbone`.
    """
    parameters = trainable(module)
    if settings.kind == "muon":
        return _muon_and_sgd(parameters, settings, batch_size, runtime)

    groups: list[ParameterGroup]
    if settings.kind == "sgd" and settings.decay_norms:
        groups = [{"params": parameters}]
    else:
        filters, matrices, vectors = _by_rank(parameters)
        groups = [{"params": filters + matrices}, {"params": vectors, "weight_decay": 0}]
    if backbone:
        groups = _split_off_backbone(groups, backbone, settings.lr)

    shared: dict[str, Any] = {"lr": settings.lr, "weight_decay": settings.weight_decay}
    if settings.kind == "sgd":
        return [_sgd(groups, runtime, settings.momentum, **shared)]
    return [torch.optim.AdamW(groups, betas=(settings.momentum, ADAM_BETA_2), fused=True, **shared)]


def trainable(module: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


def _by_rank(
    parameters: list[nn.Parameter],
) -> tuple[list[nn.Parameter], list[nn.Parameter], list[nn.Parameter]]:
    """Return the convolutions' filters, the matrices, and the vectors (biases and scales)."""
    filters = [parameter for parameter in parameters if parameter.ndim == 4]
    matrices = [parameter for parameter in parameters if parameter.ndim not in (0, 1, 4)]
    vectors = [parameter for parameter in parameters if parameter.ndim < 2]
    return filters, matrices, vectors


def _split_off_backbone(
    groups: list[ParameterGroup], backbone: SlowBackbone, lr: float
) -> list[ParameterGroup]:
    """Return each group as two: the parameters outside the backbone, and those inside."""
    backbone_module, lr_factor = backbone
    backbone_parameters = set(backbone_module.parameters())
    split_groups = []
    for group in groups:
        inside = [parameter for parameter in group["params"] if parameter in backbone_parameters]
        outside = [
            parameter for parameter in group["params"] if parameter not in backbone_parameters
        ]
        split_groups.append(group | {"params": outside, "lr": lr})
        split_groups.append(group | {"params": inside, "lr": lr * lr_factor})
    return split_groups


def _sgd(
    groups: list[ParameterGroup], runtime: Runtime, momentum: float, **options: Any
) -> Optimizer:
    optimizer = torch.optim.SGD(groups, momentum=momentum, fused=True, **options)
    if runtime.precision == "fp16" and momentum:
        # Fused SGD fills its buffers in the first step, which loss scaling may skip.
        for group in groups:
            for parameter in group["params"]:
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


def _muon_and_sgd(
    parameters: list[nn.Parameter], settings: OptimizerSettings, batch_size: int, runtime: Runtime
) -> list[Optimizer]:
    filters, matrices, vectors = _by_rank(parameters)
    scale = batch_size * settings.lr / MUON_LR
    groups = [
        {"params": members, "lr": rate * scale, "weight_decay": settings.weight_decay / rate}
        for members, rate in ((vectors, VECTOR_LR), (matrices, HEAD_LR))
    ]
    sgd = _sgd(groups, runtime, SGD_MOMENTUM, nesterov=True)

    # The Gram form rounds differently, so runs on PyTorch's operators keep to the plain one.
    by_gram = runtime.dtype == torch.float32 and choosing.choose(runtime).name == "native"
    # Small gradients would vanish in fp16.
    dtype = torch.float32 if runtime.precision == "fp16" else runtime.dtype
    return [Muon(filters, settings.lr, settings.momentum, dtype, by_gram), sgd]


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
    gram = x @ x.T
    polynomials = []
    for step in range(1, NEWTON_SCHULZ_STEPS + 1):
        polynomial = torch.addmm(gram, gram, gram, beta=CUBIC, alpha=QUINTIC)
        polynomial.diagonal().add_(LINEAR)
        polynomials.append(polynomial)
        if step < NEWTON_SCHULZ_STEPS:
            gram = polynomial @ gram @ polynomial
    return functools.reduce(torch.mm, reversed(polynomials)) @ x
