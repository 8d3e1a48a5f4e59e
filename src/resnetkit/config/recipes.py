"""A recipe: every setting of a run, in validated sections. Each task adds sections of its own.

Users see one flat set of keys, in `--set` and in recipe.json. docs/recipes.md explains each.
"""

import math
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field, ValidationError
from pydantic.fields import FieldInfo

from resnetkit.config.architectures import Architecture
from resnetkit.config.card import Frozen, OpenFraction, Positive, Window
from resnetkit.core.errors import ResnetkitError
from resnetkit.core.files import explain

FractionBelowOne = Annotated[float, Field(ge=0, lt=1)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=1, le=10**9)]
Size = Annotated[int, Field(ge=16, le=1024)]
Settings = dict[str, Any]  # flat keys to their values

RELATIVE_LR = 0.007  # Adam's learning rate in fine-tuning, divided by the typical size of a weight


def _recalls_by_class(given: object) -> object:
    """Read one "CLASS=RECALL" or a list of those. A mapping is left as it is."""
    assignments = [given] if isinstance(given, str) else given
    if not isinstance(assignments, list | tuple):
        return given
    recalls = {}
    for assignment in assignments:
        name, _, recall = str(assignment).rpartition("=")  # a name may itself have an equals sign
        if not name or name in recalls:
            raise ValueError("give each class once, as CLASS=0.95")
        recalls[name] = recall
    return recalls


Recalls = Annotated[dict[str, OpenFraction], BeforeValidator(_recalls_by_class)]


class OptimizerSettings(Frozen):
    kind: Literal["sgd", "adamw", "muon", "own"] = Field("sgd", alias="optimizer")
    lr: Annotated[Positive, Field(le=1e30)]
    momentum: FractionBelowOne = 0.9
    weight_decay: Annotated[float, Field(ge=0, le=10)] = 1e-4
    decay_norms: bool = True


class ScheduleSettings(Frozen):
    epochs: Annotated[float, Field(gt=0, le=10**6)] | None = None
    steps: Count
    # The time that `steps` was chosen to take.
    minutes: Annotated[float, Field(gt=0, le=10**5)] | None = None
    kind: Literal["cuts", "plateau", "cosine", "linear"] = Field(alias="schedule")
    cuts: tuple[FractionBelowOne, ...] = (0.5, 0.75)
    warmup: FractionBelowOne = 0
    warmup_until_error: FractionBelowOne | None = None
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
    deep_window: Window | None = None  # in place of the one that would be fitted
    check_limit: Annotated[int, Field(ge=0)] = 50_000


class FreezingSettings(Frozen):
    norms: bool = Field(False, alias="frozen_norms")
    stages: int = Field(0, ge=0, le=4, alias="frozen_stages")


class ExecutionSettings(Frozen):
    """How a run is carried out, not what it computes. A resumed run may change these."""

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
    # The side of small square images, or the input size of the starting weights.
    fixed_size: int | None
    mirrorable: bool
    accelerated: bool
    device_memory: int  # bytes; 0 on a CPU
    # The typical size of a weight in the pretrained filters; 0 from scratch.
    filter_scale: float = 0
    classes: int = 1

    def backbone_rate(self, lr: float) -> float:
        """Return a backbone's learning rate under Adam, as a fraction of `lr`, to two digits.

        Adam's step ignores the size of the weights, which differs tenfold between published models.
        """
        if not self.filter_scale:  # it starts from random weights
            return 1
        return float(f"{min(1, RELATIVE_LR * self.filter_scale / lr):.2g}")

    def refuse_unfit_for_backbone(self, user_settings: Settings) -> None:
        """Stop at what only a classifier can have."""
        if user_settings.get("optimizer") == "muon":
            raise ResnetkitError("optimizer=muon is for classifiers. Give sgd or adamw.")
        if self.architecture.stem == "whitening":
            raise ResnetkitError(
                f"{self.architecture.name} cannot be a backbone. Give a ResNet or a VGG."
            )


class _FlatKey(NamedTuple):
    """Where one of the keys that users see is kept."""

    key: str
    section: str | None  # None for a field of the recipe itself
    field: FieldInfo


class Recipe(Frozen):
    """The sections that every task has. A task's own recipe is a subclass with more."""

    name: str
    model: str
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    optimizer: OptimizerSettings
    schedule: ScheduleSettings
    data: DataSettings
    freezing: FreezingSettings
    execution: ExecutionSettings

    @classmethod
    def _flat_keys(cls) -> list[_FlatKey]:
        keys = []
        for name, field in cls.model_fields.items():
            kind = field.annotation
            if isinstance(kind, type) and issubclass(kind, Frozen):  # a section
                for inner_name, inner in kind.model_fields.items():
                    keys.append(_FlatKey(inner.alias or inner_name, name, inner))
            else:
                keys.append(_FlatKey(name, None, field))
        return keys

    @classmethod
    def flat_fields(cls) -> dict[str, FieldInfo]:
        """Return the field of each key that users see."""
        return {key: field for key, _, field in cls._flat_keys()}

    @classmethod
    def keys_of(cls, *sections: str) -> set[str]:
        """Return the keys of those sections."""
        return {key for key, section, _ in cls._flat_keys() if section in sections}

    @classmethod
    def from_flat(cls, settings: Settings) -> Self:
        """Return the recipe of flat settings, ignoring other tasks' keys, as old runs hold."""
        nested: dict[str, Any] = {}
        for key, section, _ in cls._flat_keys():
            values = nested.setdefault(section, {}) if section else nested
            if key in settings:
                values[key] = settings[key]
        try:
            return cls(**nested)
        except ValidationError as error:
            raise ResnetkitError(f"The settings do not make a recipe. {explain(error)}.") from error

    def flat(self) -> Settings:
        """Return the settings under the keys that users see."""
        nested = self.model_dump(by_alias=True)
        settings = {}
        for key, section, _ in self._flat_keys():
            values = nested[section] if section else nested
            settings[key] = values[key]
        return settings

    @classmethod
    def resolved(cls, defaults: Settings, given: Settings, context: RecipeContext) -> Self:
        """Return a named recipe's `defaults`, overridden by the settings that the user has `given`.

        A length in epochs is turned into steps.
        """
        settings = dict(defaults)
        if not context.mirrorable:
            settings["mirror"] = "none"
        if "steps" in given:
            settings["epochs"] = None
        settings |= given
        if settings.get("epochs"):
            batch_size = min(settings["batch_size"], context.images)
            settings["steps"] = math.ceil(settings["epochs"] * context.images / batch_size)
        return cls.from_flat(settings)

    def epochs(self, images: int) -> float:
        """Return how many epochs its steps make, on a training split of so many images."""
        return self.schedule.steps * min(1, self.data.batch_size / images)

    def resumed(self, given: Settings) -> Self:
        """Return this stored recipe for `--resume`, unless the `given` settings contradict it."""
        stored = self.flat()
        changeable = self.keys_of("execution")
        for key, value in given.items():
            if key not in changeable and stored[key] != value:
                raise ResnetkitError(
                    f"This run was started with {key}={stored[key]}, not {value}. "
                    "Resume with the same settings, or start a new run with another --out."
                )
        return self.from_flat(stored | given)
