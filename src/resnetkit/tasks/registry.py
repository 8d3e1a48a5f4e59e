"""The known tasks, and finding the one that a name, a card or a data set calls for.

This is the one module that imports every family of tasks, so no family may import it.
"""

from pydantic.fields import FieldInfo

from resnetkit.config.card import Card
from resnetkit.config.recipes import Recipe, Settings
from resnetkit.core.errors import ResnetkitError, choose
from resnetkit.data.dataset import LabelKind
from resnetkit.results.runs import StoredPlan
from resnetkit.tasks.classification.task import Classify, Multilabel
from resnetkit.tasks.detection.task import Detect, Localize, Segment
from resnetkit.tasks.protocol import Task
from resnetkit.tasks.semantic.task import Semantic
from resnetkit.weights.header import damaged_card

# Of the tasks that take one kind of labels, the first is the default.
TASKS: dict[str, Task] = {
    task.name: task
    for task in (Classify(), Multilabel(), Detect(), Localize(), Segment(), Semantic())
}


def named(name: str) -> Task:
    """Return the task of that name, or refuse with the names that there are."""
    return TASKS[choose("task", name, list(TASKS))]


def of_card(card: Card, source: object) -> Task:
    """Return the card's task, once it has accepted the card. `source` names the file in errors."""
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
    """Return every name that `--recipe` takes, for any task."""
    names: list[str] = []
    for task in TASKS.values():
        names += [name for name in task.recipes if name not in names]
    return names


def setting_fields() -> dict[str, FieldInfo]:
    """Return every key that `--set` takes, for any task. A shared key has its first field."""
    fields: dict[str, FieldInfo] = {}
    for task in TASKS.values():
        for key, field in task.recipe_type.flat_fields().items():
            fields.setdefault(key, field)
    return fields


def refuse_foreign_settings(task: Task, overrides: Settings) -> None:
    """Stop if the user gave a setting that only another task has."""
    for key in overrides:
        owners = [other for other in TASKS.values() if key in other.recipe_type.flat_fields()]
        if task not in owners:
            raise ResnetkitError(
                f"'{key}' is a setting for {owners[0].family}, and the task is {task.name}. "
                "Leave it out."
            )


def recipe_of(plan: StoredPlan) -> Recipe:
    """Return a stored run's recipe, as the type that its task has for it."""
    return named(plan.manifest.task).recipe_type.from_flat(plan.settings)
