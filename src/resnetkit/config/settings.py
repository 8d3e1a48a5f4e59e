"""From flags and `--set KEY=VALUE` to typed settings."""

import typing
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from resnetkit.config.recipes import Settings
from resnetkit.core.errors import ResnetkitError, choose
from resnetkit.core.files import explain

Assignments = Mapping[str, object] | Sequence[str] | None


def parse(
    flags: Mapping[str, object], assignments: Assignments, fields: Mapping[str, FieldInfo]
) -> Settings:
    """Return the settings that the user gave, each validated by its entry in `fields`.

    `flags` are those with a flag of their own, where None means "not given". `assignments` are
    those from `--set`.
    """
    pairs = [(key, value) for key, value in flags.items() if value is not None]
    pairs += _assigned_pairs(assignments)
    settings: Settings = {}
    for key, value in pairs:
        choose("setting", key, list(fields))
        if key in settings:
            raise ResnetkitError(f"'{key}' is given twice. Give it once.")
        settings[key] = _typed(key, value, fields[key])
    _refuse_conflicts(settings)
    return settings


def _assigned_pairs(assignments: Assignments) -> list[tuple[str, object]]:
    """Return the keys and values of a mapping, of one "KEY=VALUE", or of several."""
    if isinstance(assignments, Mapping):
        return list(assignments.items())
    if isinstance(assignments, str):
        assignments = [assignments]
    pairs: list[tuple[str, object]] = []
    for assignment in assignments or ():
        key, equals, text = assignment.partition("=")
        if not equals:
            raise ResnetkitError(
                f"--set takes KEY=VALUE, such as weight_decay=0.0005, not '{assignment}'."
            )
        pairs.append((key.strip().replace("-", "_"), text))
    return pairs


def _refuse_conflicts(settings: Settings) -> None:
    if settings.get("epochs") and "steps" in settings:
        raise ResnetkitError("Give --epochs or --steps, not both.")
    if settings.get("minutes") and (settings.get("epochs") or "steps" in settings):
        raise ResnetkitError(
            "--minutes chooses the length of the run, so leave out --epochs and --steps."
        )
    if settings.get("folds") and settings.get("validation"):
        raise ResnetkitError(
            "--folds takes the place of a validation split, so leave out --set validation."
        )


def _typed(key: str, value: object, field: FieldInfo) -> Any:
    """Return `value` converted to the field's type, or refuse it."""
    if isinstance(value, str):
        value = _from_text(value, field)
    adapter: TypeAdapter[Any] = TypeAdapter(
        field.rebuild_annotation(), config={"allow_inf_nan": False}
    )
    try:
        return adapter.validate_python(value)
    except ValidationError as error:
        raise ResnetkitError(f"'{key}' cannot be {value!r}. {explain(error)}.") from error


def _from_text(text: str, field: FieldInfo) -> str | list[str] | None:
    """Read the two spellings that pydantic does not: "none", and a list with commas."""
    if text.lower() == "none" and field.default is None:
        return None
    item_type = _item_type(field.annotation)
    if item_type is None:
        return text
    if item_type is not str:  # a class name may itself end in a bracket
        text = text.strip("[]()")
    return [item.strip() for item in text.split(",") if item.strip()]


def _item_type(annotation: Any) -> Any:
    """Return the item type of a tuple or an optional tuple, or None for any other type."""
    for member in (annotation, *typing.get_args(annotation)):
        if typing.get_origin(member) is typing.Annotated:
            member = typing.get_args(member)[0]
        if typing.get_origin(member) is tuple:
            return typing.get_args(member)[0]
    return None
