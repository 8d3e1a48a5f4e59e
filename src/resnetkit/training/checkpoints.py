"""Resume state: one safetensors file for each phase, replaced atomically. Nothing in it is pickled."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import safetensors.torch
import torch
from torch import Tensor, nn

from resnetkit.core.errors import ResnetkitError
from resnetkit.core.files import write_atomically
from resnetkit.results import Metric
from resnetkit.results.runs import Run
from resnetkit.runtime import Runtime
from resnetkit.weights.file import pack_json, to_bytes, unpack_json

Tensors = dict[str, Tensor]


@dataclass
class State:
    """How far a phase has come."""

    step: int = 0
    window: list[tuple[float, float]] = field(
        default_factory=list
    )  # loss and error of each step not yet logged
    history: list[Metric] = field(default_factory=list)
    seconds: float = 0  # in all the steps
    steady_seconds: float = 0  # in `steady_steps`, which leave out the first few after each start
    steady_steps: int = 0
    unreadable: dict[str, str] = field(default_factory=dict)
    loss_scaling: dict[str, int | float] = field(
        default_factory=dict
    )  # in fp16, the state of torch's GradScaler

    @property
    def steps_per_second(self) -> float:
        return 1 / self.step_seconds_since(State())

    def step_seconds_since(self, earlier: "State") -> float:
        """The mean time of the steady steps since then, or of all the steps if none was steady."""
        if steady := self.steady_steps - earlier.steady_steps:
            return (self.steady_seconds - earlier.steady_seconds) / steady
        return (self.seconds - earlier.seconds) / (self.step - earlier.step)


class Checkpoints:
    def __init__(self, run: Run, runtime: Runtime) -> None:
        self.run, self.runtime = run, runtime

    def write(self, name: str, tensors: Tensors) -> None:
        self.runtime.group.lead(
            lambda: write_atomically(self.run.state / f"{name}.safetensors", to_bytes(tensors))
        )

    def has(self, name: str) -> bool:
        return self.runtime.group.decide((self.run.state / f"{name}.safetensors").exists, bool)

    def read(self, name: str) -> Tensors | None:
        path = self.run.state / f"{name}.safetensors"
        content = self.runtime.group.lead(
            lambda: b"." + path.read_bytes() if path.exists() else None
        )
        try:
            return safetensors.torch.load(content[1:]) if content else None
        except safetensors.SafetensorError as error:
            raise ResnetkitError(
                f"{path} is damaged ({error}). Restore it, or delete it to redo that part."
            ) from error

    def remember(self, name: str, compute: Callable[[], Tensors]) -> Tensors:
        """The result of `compute`, which a resumed run does not repeat."""
        if (tensors := self.read(name)) is None:
            self.write(name, tensors := compute())
        return tensors

    def save(
        self,
        name: str,
        module: nn.Module,
        optimizers: Sequence[torch.optim.Optimizer],
        state: State,
    ) -> None:
        tensors = {f"module/{key}": value for key, value in module.state_dict().items()}
        for key, parameter in module.named_parameters():
            for optimizer in optimizers:
                tensors |= {
                    f"optimizer/{key}/{slot}": v
                    for slot, v in optimizer.state.get(parameter, {}).items()
                }
        self.write(name, tensors | {"state": pack_json(state)})

    def restore(
        self, name: str, module: nn.Module, optimizers: Sequence[torch.optim.Optimizer]
    ) -> State:
        if (tensors := self.read(name)) is None:
            return State()
        module.load_state_dict({key: tensors[f"module/{key}"] for key in module.state_dict()})
        parameters = dict(module.named_parameters())
        owners = {
            p: optimizer
            for optimizer in optimizers
            for group in optimizer.param_groups
            for p in group["params"]
        }
        for key, value in tensors.items():
            if key.startswith("optimizer/"):
                _, owner, slot = key.split("/")
                parameter = parameters[owner]
                # Fused optimizers read raw memory, so each slot needs its parameter's layout. Files do not keep that.
                like = (
                    torch.empty_like(parameter)
                    if value.ndim
                    else torch.empty_like(value, device=parameter.device)
                )
                owners[parameter].state[parameter][slot] = like.copy_(value)
        return unpack_json(tensors["state"], State)
