"""The optimizers that a recipe can name: SGD, AdamW and Muon."""

from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from resnetkit.backends import choosing
from resnetkit.config.recipes import OptimizerSettings
from resnetkit.runtime import Runtime
from resnetkit.training.muon import BlockMuon, Muon

ParameterGroup = dict[str, Any]  # as torch's optimizers take it

ADAM_BETA_2 = 0.99

# Muon trains the filters, and Nesterov SGD the other parameters. SGD's rates below are for a loss
# summed over the batch, at a Muon rate of MUON_LR, and scale with it (arXiv 2404.00498).
MUON_LR = 0.12
VECTOR_LR = 0.053
HEAD_LR = 0.67
SGD_MOMENTUM = 0.85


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

    Muon is paired with SGD in a classifier, and with AdamW in a network that has a `backbone`.
    """
    parameters = trainable(module)
    if settings.kind == "muon" and backbone:
        return _muon_and_adamw(parameters, settings, runtime, backbone)
    if settings.kind == "muon":
        return _muon_and_sgd(parameters, settings, batch_size, runtime)
    return [_sgd_or_adamw(parameters, settings, runtime, backbone)]


def _sgd_or_adamw(
    parameters: list[nn.Parameter],
    settings: OptimizerSettings,
    runtime: Runtime,
    backbone: SlowBackbone | None,
) -> Optimizer:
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
        return _sgd(groups, runtime, settings.momentum, **shared)
    return torch.optim.AdamW(groups, betas=(settings.momentum, ADAM_BETA_2), fused=True, **shared)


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
    return [Muon(filters, settings.lr, settings.momentum, _muon_dtype(runtime), by_gram), sgd]


def _muon_and_adamw(
    parameters: list[nn.Parameter],
    settings: OptimizerSettings,
    runtime: Runtime,
    backbone: SlowBackbone,
) -> list[Optimizer]:
    hidden = [parameter for parameter in parameters if BlockMuon.suits(parameter)]
    others = [parameter for parameter in parameters if not BlockMuon.suits(parameter)]
    adamw = _sgd_or_adamw(others, settings, runtime, backbone)
    if not hidden:
        return [adamw]
    groups = _split_off_backbone([{"params": hidden}], backbone, settings.lr)
    muon = BlockMuon(groups, settings.momentum, settings.weight_decay, _muon_dtype(runtime))
    return [muon, adamw]


def _muon_dtype(runtime: Runtime) -> torch.dtype:
    """Return what Muon multiplies in. Small gradients would vanish in fp16."""
    return torch.float32 if runtime.precision == "fp16" else runtime.dtype
