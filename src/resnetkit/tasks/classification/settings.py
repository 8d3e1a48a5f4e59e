"""The sections that a classifier's recipe adds. docs/recipes.md explains each field."""

from typing import Annotated, Literal

from pydantic import Field

from resnetkit.config.card import Frozen, Positive, Resize
from resnetkit.config.recipes import Count, ExecutionSettings, Fraction, Recipe, Share, Size

Alpha = Annotated[float, Field(ge=0, le=100)]


class InputSettings(Frozen):
    test_size: Size | None = None
    resize: Resize = "squash"
    start_size: Size | None = None
    start_share: Share = 0.5
    mirror_test: bool = False


class AugmentationSettings(Frozen):
    kind: Literal["shift", "scale-jitter", "crop"] = Field("crop", alias="augment")
    shift: Annotated[int, Field(ge=0, le=15)] = 4
    padding: Literal["zeros", "reflect"] = "zeros"
    min_area: Annotated[float, Field(gt=0, le=1)] = 0.6
    colour_noise: Share = 0
    trivial_augment: bool = False
    erasing: Fraction = 0
    mixup: Alpha = 0
    cutmix: Alpha = 0


class LossSettings(Frozen):
    label_smoothing: Share = 0
    balance: Fraction = 0
    teacher: str | None = None
    teacher_share: Fraction = 1
    teacher_temperature: Annotated[float, Field(ge=0.1, le=100)] = 2


class NetworkSettings(Frozen):
    norm_batches: Annotated[int, Field(ge=0)] = 0
    zero_last_norm: bool = False
    stochastic_depth: Share = 0
    averaging: Share = 0


class HeadSettings(Frozen):
    """For the first phase of `finetune`."""

    size: Size | None = Field(None, alias="head_size")
    decay: Positive = Field(0.2, alias="head_decay")
    whitening: Annotated[float, Field(ge=0.1, le=1e6)] | None = Field(None, alias="head_whitening")
    images: Count = Field(50_000, alias="head_images")
    intermediate: bool = Field(False, alias="intermediate_head")
    only: bool = Field(False, alias="heads_only")


class ClassifierExecution(ExecutionSettings):
    compile: bool | None = None
    recompute: bool | None = None


class ClassifierRecipe(Recipe):
    input: InputSettings
    augmentation: AugmentationSettings
    loss: LossSettings
    network: NetworkSettings
    head: HeadSettings
    execution: ClassifierExecution

    def refits_intermediate_head(self, stages: int) -> bool:
        """Whether tuning a network of so many stages changes the features that this head was fitted to."""
        same_size = (self.head.size or self.data.size) == (self.input.test_size or self.data.size)
        unchanged = self.freezing.stages >= stages - 1 and not self.network.norm_batches
        return self.head.intermediate and not (same_size and unchanged)
