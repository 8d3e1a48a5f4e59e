"""The known tasks, and finding the one that a name, a card or a data set calls for."""

from typing import TYPE_CHECKING

from pydantic.fields import FieldInfo

from resnetkit.config.card import Card
from resnetkit.config.recipes import Recipe, Settings
from resnetkit.core.errors import ResnetkitError, choose
from resnetkit.data.dataset import LabelKind
from resnetkit.tasks.classification.task import Classify, Multilabel
from resnetkit.tasks.detection.task import Detect, Localize, Segment
from resnetkit.tasks.protocol import Task
from resnetkit.weights.header import damaged_card

if TYPE_CHECKING:
    from resnetkit.results.runs import StoredPlan

# Data that is opened with no task gets the first one here that takes its kind of labels.
TASKS: dict[str, Task] = {
    task.name: task for task in (Classify(), Multilabel(), Detect(), Localize(), Segment())
}


def named(name: str) -> Task:
    return TASKS[choose("task", name, list(TASKS))]


def of_card(card: Card, source: object) -> Task:
    """The card's task, once it has accepted the card. `source` names the file in messages."""
    if card.task not in TASKS:
        raise damaged_card(source, f"this release knows no task '{card.task}'")
    try:
        TASKS[card.task].check_card(card)
    except ValueError as error:
        raise damaged_card(source, str(error)) from error
    return TASKS[card.task]


def for_labels(label_kind: LabelKind) -> Task:
    """Return the task for data that has this kind of labels, if the user names none."""
    return next(task for task in TASKS.values() if task.label_kind is label_kind)


def recipe_names() -> list[str]:
    return list(dict.fromkeys(name for task in TASKS.values() for name in task.recipes))


def setting_fields() -> dict[str, FieldInfo]:
    """Every key that `--set` takes, for any task."""
    return {
        key: field
        for task in TASKS.values()
        for key, field in task.recipe_type.flat_fields().items()
    }


def refuse_foreign_settings(task: Task, given: Settings) -> None:
    for key in given:
        if key not in task.recipe_type.flat_fields():
            owner = next(
                other for other in TASKS.values() if key in other.recipe_type.flat_fields()
            )
            raise ResnetkitError(
                f"'{key}' is a setting for {owner.family}, and the task is {task.name}. Leave it out."
            )


def stored_settings(recipe: Recipe) -> Settings:
    """What recipe.json holds: every key, with other tasks' at their defaults, so that each run has the same keys."""
    defaults = {
        key: None if field.is_required() else field.default
        for key, field in setting_fields().items()
    }
    return defaults | recipe.flat()


def recipe_of(plan: "StoredPlan") -> Recipe:
    return named(plan.manifest.task).recipe_type.from_flat(plan.settings)
