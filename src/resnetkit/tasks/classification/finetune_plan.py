"""What `finetune` does with `--minutes`: the network, the image size, how much of it is tuned, and for how long."""

from collections.abc import Callable
from dataclasses import dataclass

from resnetkit.config.architectures import CLIP_NAMES, Architecture
from resnetkit.config.recipes import Settings
from resnetkit.tasks.classification.settings import ClassifierRecipe
from resnetkit.tasks.timing import TimeBudget, TimeEstimate
from resnetkit.weights import catalogue


@dataclass(frozen=True)
class Level:
    size: int
    test_size: int
    frozen_stages: int
    epochs: float  # with time for fewer, the level before it does better


LEVELS = (Level(192, 224, 2, 3), Level(224, 256, 1, 8), Level(256, 288, 0, 16))
CLIP_LEVELS = (Level(224, 224, 2, 2), Level(224, 224, 1, 8), Level(256, 256, 0, 16))
QUICKEST = Level(128, 160, 3, 0)
SIDE_STEP = 32
SIZE_KEYS = {"size", "test_size", "head_size"}
# A layer's time in training, divided by its time when frozen. It only ranks the levels: the chosen one is measured.
TRAINING_COST = 4
FEWEST_HEAD_IMAGES = 1000
WORTH_SAMPLING = 0.75  # a larger sample would not repay measuring again


def choose(
    budget: TimeBudget[ClassifierRecipe],
    architecture: Architecture,
    measure: Callable[[Settings], TimeEstimate],
) -> Settings:
    """`architecture` is that of the default weights, or of those that were given."""
    usual, images = budget.recipe({}), len(budget.splits.train)
    pace = measure({})

    def epochs(recipe: ClassifierRecipe, own: TimeEstimate) -> float:
        return (
            own.steps_within(budget.seconds_left()) * min(recipe.data.batch_size, images) / images
        )

    def settings(level: Level) -> Settings:
        sizes = {"size": level.size, "test_size": level.test_size, "head_size": level.test_size}
        frozen = {"frozen_stages": min(level.frozen_stages, usual.freezing.stages)}
        return frozen if SIZE_KEYS & budget.overrides.keys() else frozen | sizes

    chosen: Settings = {}
    clip = architecture.name in CLIP_NAMES
    if (
        usual.input.test_size or SIZE_KEYS & budget.overrides.keys()
    ):  # tiny images have one size, and nothing frozen
        for level in CLIP_LEVELS if clip else LEVELS:
            recipe = budget.recipe(settings(level))
            if epochs(recipe, _scaled(pace, usual, recipe, architecture)) >= max(
                level.epochs, usual.epochs(images)
            ):
                chosen = settings(level)
        # Even untuned and at 160 px, CLIP's features are far ahead of ResNet-18's.
        if (
            clip
            and (side := _side_for_heads(usual.data.size, pace, budget.seconds_left()))
            < usual.data.size
        ):
            chosen = settings(Level(side, side, QUICKEST.frozen_stages, 0))
        elif not clip and epochs(usual, pace) < 1:
            chosen = settings(QUICKEST)
    if not clip and epochs(usual, pace) < 1 and "model" not in budget.overrides:
        chosen |= {"model": catalogue.WEIGHTS["resnet18"]}
    recipe = budget.recipe(chosen)
    if recipe != usual:
        pace = measure(chosen)
    # CLIP gains more from its heads than from a short tuning, so they may take more of the time.
    for_heads = budget.seconds_left() * (0.8 if clip else 0.5)
    affordable = max(
        FEWEST_HEAD_IMAGES, round(min(images, recipe.head.images) * for_heads / pace.fixed)
    )
    if affordable < WORTH_SAMPLING * min(images, recipe.head.images):
        chosen |= {"head_images": affordable}
        pace = measure(chosen)
    return chosen | {"steps": budget.steps_for(pace)}


def _side_for_heads(side: int, pace: TimeEstimate, seconds: float) -> int:
    """The largest side, up to `side`, at which everything but the tuning fits the time."""
    while side > QUICKEST.size and pace.seconds(0) > seconds:
        pace, side = (
            TimeEstimate(pace.per_step, pace.fixed * (1 - SIDE_STEP / side) ** 2),
            side - SIDE_STEP,
        )
    return side


def _scaled(
    pace: TimeEstimate,
    measured: ClassifierRecipe,
    other: ClassifierRecipe,
    architecture: Architecture,
) -> TimeEstimate:
    """A guess at `other`'s pace, from that of a recipe for the same network."""
    blocks = architecture.blocks

    def step(recipe: ClassifierRecipe) -> float:
        return recipe.data.size**2 * (
            1 + (TRAINING_COST - 1) * sum(blocks[recipe.freezing.stages :]) / sum(blocks)
        )

    def rest(recipe: ClassifierRecipe) -> float:
        return (recipe.input.test_size or recipe.data.size) ** 2 * (
            1 + recipe.refits_intermediate_head(len(blocks))
        )

    return TimeEstimate(
        pace.per_step * step(other) / step(measured), pace.fixed * rest(other) / rest(measured)
    )
