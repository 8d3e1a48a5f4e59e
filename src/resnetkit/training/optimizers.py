"""The optimizers that a recipe can name."""

import copy
import functools
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from resnetkit.backends import choosing
from resnetkit.config.recipes import OptimizerSettings
from resnetkit.runtime import Runtime

M = TypeVar("M", bound=nn.Module)

# Beside Muon, the other parameters take Nesterov SGD. The rates are for a loss summed over the batch, at Muon's rate
# of MUON_LR, and scale with it (Jordan 2024, arXiv 2404.00498).
MUON_LR, VECTOR_LR, HEAD_LR, SGD_MOMENTUM = 0.12, 0.053, 0.67, 0.85
# A Newton-Schulz step takes each singular value s to LINEAR s + CUBIC s^3 + QUINTIC s^5.
NEWTON_SCHULZ_STEPS, LINEAR, CUBIC, QUINTIC = 3, 3.4445, -4.7750, 2.0315


class Muon(torch.optim.Optimizer):
    """Nesterov momentum whose update is made nearly orthogonal, on filters that are held at unit length."""

    def __init__(
        self,
        filters: list[nn.Parameter],
        lr: float,
        momentum: float,
        dtype: torch.dtype,
        by_gram: bool = False,
    ) -> None:
        super().__init__(filters, {"lr": lr, "momentum": momentum})
        self.dtype = dtype
        self.orthogonalise = orthogonalise_by_gram if by_gram else orthogonalise

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        for weight in group["params"]:
            if not self.state[weight]:
                self.state[weight]["velocity"] = torch.zeros_like(weight)
            velocity = self.state[weight]["velocity"].mul_(group["momentum"]).add_(weight.grad)
            direction = weight.grad.add(velocity, alpha=group["momentum"]).permute(0, 2, 3, 1)
            update = (
                self.orthogonalise(direction.flatten(1).to(self.dtype))
                .view(direction.shape)
                .permute(0, 3, 1, 2)
            )
            weight.mul_(len(weight) ** 0.5 / weight.norm()).sub_(update, alpha=group["lr"])


def orthogonalise(matrix: Tensor) -> Tensor:
    """Three quintic Newton-Schulz steps, which push the singular values towards 1."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalise(matrix.T).T.contiguous()
    x = matrix / (matrix.norm() + 1e-7)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=CUBIC, alpha=QUINTIC), x, beta=LINEAR)
    return x


def orthogonalise_by_gram(matrix: Tensor) -> Tensor:
    """The same steps with about half of the arithmetic. The rounding errors would be too large in bf16.

    A step multiplies x by a polynomial P of the small matrix G = x x^T, which takes G to P G P. So the steps can be
    taken on G alone, and the wide x is multiplied once, by the product of the three P.
    """
    if len(matrix) > matrix.shape[1]:
        return orthogonalise_by_gram(matrix.T).T.contiguous()
    x = matrix / (matrix.norm() + 1e-7)
    gram, factors = x @ x.T, []
    for step in range(1, NEWTON_SCHULZ_STEPS + 1):
        factors.append(factor := torch.addmm(gram, gram, gram, beta=CUBIC, alpha=QUINTIC))
        factor.diagonal().add_(LINEAR)
        if step < NEWTON_SCHULZ_STEPS:
            gram = factor @ gram @ factor
    return functools.reduce(torch.mm, reversed(factors)) @ x


def build(
    module: nn.Module,
    settings: OptimizerSettings,
    batch_size: int,
    runtime: Runtime,
    backbone: tuple[nn.Module, float] | None = None,
) -> list[torch.optim.Optimizer]:
    """`backbone` is a part of `module`, with its learning rate as a share of the rest's."""
    parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
    filters, matrices, vectors = (
        [p for p in parameters if p.ndim in ranks] for ranks in ((4,), (2, 3), (1,))
    )
    groups: list[dict[str, Any]] = [
        {"params": filters + matrices},
        {"params": vectors, "weight_decay": 0},
    ]
    if settings.kind == "sgd" and settings.decay_norms:
        groups = [{"params": parameters}]
    if backbone:
        slow = set(backbone[0].parameters())
        groups = [
            group
            | {
                "params": [p for p in group["params"] if (p in slow) == inside],
                "lr": settings.lr * rate,
            }
            for group in groups
            for inside, rate in ((False, 1), (True, backbone[1]))
        ]
    if settings.kind == "sgd":
        return [
            _sgd(
                groups,
                runtime,
                lr=settings.lr,
                momentum=settings.momentum,
                weight_decay=settings.weight_decay,
            )
        ]
    if settings.kind == "adamw":
        betas = (settings.momentum, 0.99)
        return [
            torch.optim.AdamW(
                groups, settings.lr, betas, weight_decay=settings.weight_decay, fused=True
            )
        ]
    scale = batch_size * settings.lr / MUON_LR
    groups = [
        {"params": members, "lr": rate * scale, "weight_decay": settings.weight_decay / rate}
        for members, rate in ((vectors, VECTOR_LR), (matrices, HEAD_LR))
    ]
    rest = _sgd(groups, runtime, momentum=SGD_MOMENTUM, nesterov=True)
    by_gram = (
        runtime.precision == "fp32" and choosing.choose(runtime).name == "native"
    )  # other runs keep their rounding
    dtype = (
        torch.float32 if runtime.precision == "fp16" else runtime.dtype
    )  # small gradients vanish in fp16
    return [Muon(filters, settings.lr, settings.momentum, dtype, by_gram), rest]


def _sgd(groups: list[dict[str, Any]], runtime: Runtime, **settings: Any) -> torch.optim.SGD:
    optimizer = torch.optim.SGD(groups, fused=True, **settings)
    if runtime.precision == "fp16" and settings["momentum"]:
        # Fused SGD fills its buffers in the first step. If loss scaling skips that step, they stay uninitialised.
        for parameter in (parameter for group in groups for parameter in group["params"]):
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


class WeightAverage(nn.Module, Generic[M]):
    """Keeps in `mean` an exponential moving average of `source`, with BatchNorm's statistics.

    Made a child of an objective, it is saved in that objective's checkpoints.
    """

    def __init__(self, source: M, steps: float) -> None:
        """`steps` is the mean age of the weights in the average."""
        super().__init__()
        self.mean = copy.deepcopy(source).requires_grad_(False)
        self.steps = max(1, steps)
        self._averages = _float_tensors(self.mean)
        self._sources = _float_tensors(source)

    def update(self, done: int) -> None:
        """Take in the weights after step number `done`. At first all steps count equally."""
        torch._foreach_lerp_(self._averages, self._sources, 1 / min(done, self.steps))


def _float_tensors(module: nn.Module) -> list[Tensor]:
    return [tensor for tensor in module.state_dict().values() if tensor.is_floating_point()]
