"""Resume state: one safetensors file for each phase, replaced atomically. Nothing is pickled.

A phase's file holds `module/<key>` for each weight and buffer, `optimizer/<parameter>/<slot>` for
the optimizers' state, and the `PhaseState` as JSON under `state`. The state of the user's own
optimizer may have any form, and is stored as `own_optimizer` packs it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from resnetkit.core.errors import ResnetkitError
from resnetkit.core.files import write_atomically
from resnetkit.results import Metric
from resnetkit.results.runs import Run
from resnetkit.runtime import Runtime
from resnetkit.training import own_optimizer
from resnetkit.weights.file import pack_json, to_bytes, unpack_json

Tensors = dict[str, Tensor]


@dataclass
class PhaseState:
    """How far a phase has come. The field names are part of the checkpoint format."""

    step: int = 0
    # The loss and the error of each step that is not logged yet.
    window: list[tuple[float, float]] = field(default_factory=list)
    history: list[Metric] = field(default_factory=list)
    seconds: float = 0  # spent on all the steps
    # The steady steps leave out the first few after each start, which include warming up.
    steady_seconds: float = 0
    steady_steps: int = 0
    unreadable: dict[str, str] = field(default_factory=dict)  # image names, with the reasons
    loss_scaling: dict[str, int | float] = field(default_factory=dict)  # GradScaler's, in fp16

    @property
    def steps_per_second(self) -> float:
        return 1 / self.step_seconds_since(PhaseState())

    def step_seconds_since(self, earlier: "PhaseState") -> float:
        """Return the mean time of a step since `earlier`, from the steady ones if there are any."""
        steady_steps = self.steady_steps - earlier.steady_steps
        if steady_steps:
            return (self.steady_seconds - earlier.steady_seconds) / steady_steps
        return (self.seconds - earlier.seconds) / (self.step - earlier.step)


class Checkpoints:
    """Named files of tensors in a run's resume folder.

    Only the leading process touches the disk, so every process must make the same calls.
    """

    def __init__(self, run: Run, runtime: Runtime) -> None:
        self.run = run
        self.group = runtime.group

    def write(self, name: str, tensors: Tensors) -> None:
        self.group.lead(lambda: write_atomically(self._path(name), to_bytes(tensors)))

    def has(self, name: str) -> bool:
        return self.group.decide(self._path(name).exists, bool)

    def read(self, name: str) -> Tensors | None:
        """Return the tensors stored under `name`, or None if there are none."""
        if not self.has(name):
            return None
        path = self._path(name)
        try:
            return safetensors.torch.load(self.group.lead(path.read_bytes))
        except safetensors.SafetensorError as error:
            raise ResnetkitError(
                f"{path} is damaged ({error}). Restore it, or delete it to redo that part."
            ) from error

    def remember(self, name: str, compute: Callable[[], Tensors]) -> Tensors:
        """Return the result of `compute`, and store it so that a resumed run does not repeat it."""
        tensors = self.read(name)
        if tensors is None:
            tensors = compute()
            self.write(name, tensors)
        return tensors

    def save(
        self,
        name: str,
        module: nn.Module,
        optimizers: Sequence[Optimizer],
        state: PhaseState,
        has_own_optimizer: bool = False,
    ) -> None:
        """Write the checkpoint of the phase `name`."""
        tensors = {f"module/{key}": value for key, value in module.state_dict().items()}
        if has_own_optimizer:
            tensors |= own_optimizer.pack(optimizers[0])
        else:
            tensors |= _optimizer_slots(module, optimizers)
        tensors["state"] = pack_json(state)
        self.write(name, tensors)

    def restore(self, name: str, module: nn.Module, optimizers: Sequence[Optimizer]) -> PhaseState:
        """Load a phase's checkpoint, if it has one, and return how far the phase has come."""
        tensors = self.read(name)
        if tensors is None:
            return PhaseState()
        module.load_state_dict({key: tensors[f"module/{key}"] for key in module.state_dict()})
        if own_optimizer.STRUCTURE_KEY in tensors:
            own_optimizer.restore(optimizers[0], tensors)
        else:
            _restore_optimizers(tensors, module, optimizers)
        return unpack_json(tensors["state"], PhaseState)

    def _path(self, name: str) -> Path:
        return self.run.state / f"{name}.safetensors"


def _optimizer_slots(module: nn.Module, optimizers: Sequence[Optimizer]) -> Tensors:
    tensors = {}
    for parameter_name, parameter in module.named_parameters():
        for optimizer in optimizers:
            for slot, value in optimizer.state.get(parameter, {}).items():
                tensors[f"optimizer/{parameter_name}/{slot}"] = value
    return tensors


def _restore_optimizers(
    tensors: Tensors, module: nn.Module, optimizers: Sequence[Optimizer]
) -> None:
    optimizer_of: dict[Tensor, Optimizer] = {}
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            optimizer_of.update(dict.fromkeys(group["params"], optimizer))

    parameters = dict(module.named_parameters())
    for key, value in tensors.items():
        if not key.startswith("optimizer/"):
            continue
        _, parameter_name, slot = key.split("/")
        parameter = parameters[parameter_name]
        if value.ndim:
            # Fused optimizers read raw memory, so a slot needs its parameter's memory layout.
            restored = torch.empty_like(parameter)
        else:  # a count of steps
            restored = torch.empty_like(value, device=parameter.device)
        optimizer_of[parameter].state[parameter][slot] = restored.copy_(value)
