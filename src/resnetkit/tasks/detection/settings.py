"""The sections that a recipe for boxes adds. docs/recipes.md explains each field."""

from typing import Annotated, Literal

from pydantic import Field

from resnetkit.config.card import DetectorSettings, Frozen
from resnetkit.config.recipes import Fraction, Recipe


class BoxTrainingSettings(Frozen):
    classes: tuple[str, ...] | None = None
    pretrained: bool = True
    jitter: Fraction = 0
    window: Annotated[int, Field(ge=32, le=4096)] | None = None
    lighting: Fraction = 0
    crops: Annotated[int, Field(ge=1, le=10_000)] = 1
    regions: Annotated[int, Field(ge=4, le=4096)] = 64
    box_loss: Literal["sampled", "quality"] = "sampled"
    backbone_rate: Fraction = 1


class BoxRecipe(Recipe):
    detector: DetectorSettings  # which the model's card keeps
    training: BoxTrainingSettings

    def epochs(self, images: int) -> float:
        return super().epochs(images * self.training.crops)
