"""A recipe: every setting of a run, in validated sections. Each task adds sections of its own.

Users see one flat set of keys, in `--set` and in recipe.json. docs/recipes.md explains each.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError
from pydantic.fields import FieldInfo

from resnetkit.config.architectures import Architecture
from resnetkit.config.card import Frozen, Positive
from resnetkit.core.errors import ResnetkitError
from resnetkit.core.files import explain

Share = Annotated[float, Field(ge=0, lt=1)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=1, le=10**9)]
Size = Annotated[int, Field(ge=16, le=1024)]
Settings = dict[str, Any]  # flat keys to their values

RELATIVE_LR = 0.007  # Adam's learning rate in fine-tuning, divided by the typical size of a weight


class OptimizerSettings(Frozen):
    kind: Literal["sgd", "adamw", "muon"] = Field("sgd", alias="optimizer")
    lr: Annotated[Positive, Field(le=1e30)]
    momentum: Share = 0.9
    weight_decay: Annotated[float, Field(ge=0, le=10)] = 1e-4
    decay_norms: bool = True


class ScheduleSettings(Frozen):
    epochs: Annotated[float, Field(gt=0, le=10**6)] | None = None
    steps: Count
    minutes: Annotated[float, Field(gt=0, le=10**5)] | None = (
        None  # what the steps were chosen to take
    )
    kind: Literal["cuts", "plateau", "cosine", "linear"] = Field(alias="schedule")
    cuts: tuple[Share, ...] = (0.5, 0.75)
    warmup: Share = 0
    warmup_until_error: Share | None = None
    evaluations: Annotated[int, Field(ge=0)] = 10


class DataSettings(Frozen):
    batch_size: Annotated[int, Field(ge=2, le=65_536)]
    micro_batch: Annotated[int, Field(ge=4)] | None = None
    size: Size
    mirror: Literal["none", "random", "alternate"] = "random"
    validation: Annotated[float, Field(ge=0, le=0.5)] = 0
    folds: Annotated[int, Field(ge=2, le=20)] | None = None
    group: str | None = None  # a regular expression for file names
    twins: bool = True
    forget_classes: bool = False
    check_limit: Annotated[int, Field(ge=0)] = 50_000


class FreezingSettings(Frozen):
    norms: bool = Field(False, alias="frozen_norms")
    stages: int = Field(0, ge=0, le=4, alias="frozen_stages")


class ExecutionSettings(Frozen):
    """These say how a run is carried out, not what it computes, so a resumed run may change them."""

    checkpoint_steps: Count | None = None
    checkpoint_minutes: Positive = 3
    workers: Annotated[int, Field(ge=0, le=256)] | None = None
    cuda_graphs: bool = True


@dataclass(frozen=True)
class RecipeContext:
    """What a recipe's defaults may depend on."""

    architecture: Architecture
    images: int  # to train on
    side: int | None  # the typical image's short side, if known
    fixed_size: (
        int | None
    )  # the side of small square images, or the input size of the starting weights
    mirrorable: bool
    accelerated: bool
    device_memory: int  # bytes; 0 on a CPU
    filter_scale: float = (
        0  # the typical size of a weight in the pretrained filters; 0 from scratch
    )


class Recipe(Frozen):
    name: str
    model: str
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    optimizer: OptimizerSettings
    schedule: ScheduleSettings
    data: DataSettings
    freezing: FreezingSettings
    execution: ExecutionSettings

    @classmethod
    def _layout(cls) -> Iterator[tuple[str, str | None, FieldInfo]]:
        """Each flat key, with the section that holds it, if any, and its field."""
        for name, field in cls.model_fields.items():
            if isinstance(section := field.annotation, type) and issubclass(section, Frozen):
                yield from (
                    (inner.alias or key, name, inner) for key, inner in section.model_fields.items()
                )
            else:
                yield name, None, field

    @classmethod
    def flat_fields(cls) -> dict[str, FieldInfo]:
        return {key: field for key, _, field in cls._layout()}

    @classmethod
    def execution_keys(cls) -> set[str]:
        return {key for key, section, _ in cls._layout() if section == "execution"}

    @classmethod
    def from_flat(cls, settings: Settings) -> Self:
        """Keys that belong to other tasks are passed over, since recipe.json holds those too."""
        nested: dict[str, Any] = {}
        for key, section, _ in cls._layout():
            home = nested.setdefault(section, {}) if section else nested
            if key in settings:
                home[key] = settings[key]
        try:
            return cls(**nested)
        except ValidationError as error:
            raise ResnetkitError(f"The settings do not make a recipe. {explain(error)}.") from error

    def flat(self) -> Settings:
        nested = self.model_dump(by_alias=True)
        return {
            key: nested[section][key] if section else nested[key]
            for key, section, _ in self._layout()
        }

    @classmethod
    def resolved(cls, defaults: Settings, given: Settings, context: RecipeContext) -> Self:
        """A named recipe's `defaults`, overridden by what the user has `given`, with the length in steps."""
        settings: Settings = defaults | ({} if context.mirrorable else {"mirror": "none"})
        settings |= ({"epochs": None} if "steps" in given else {}) | given
        if settings.get("epochs"):
            batch_size = min(settings["batch_size"], context.images)
            settings["steps"] = math.ceil(settings["epochs"] * context.images / batch_size)
        return cls.from_flat(settings)

    def epochs(self, images: int) -> float:
        """How many its steps make, of a training split with so many images."""
        return self.schedule.steps * min(1, self.data.batch_size / images)

    def resumed(self, given: Settings) -> Self:
        """This stored recipe, provided that nothing `given` contradicts it."""
        stored, free = self.flat(), self.execution_keys()
        for key, value in given.items():
            if key not in free and stored[key] != value:
                raise ResnetkitError(
                    f"This run was started with {key}={stored[key]}, not {value}. "
                    "Resume with the same settings, or start a new run with another --out."
                )
        return self.from_flat(stored | given)
