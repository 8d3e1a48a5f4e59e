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
    """The settings that the user gave, each checked against its entry in `fields`. A flag of None was not given."""
    pairs = [(key, value) for key, value in flags.items() if value is not None]
    if isinstance(assignments, Mapping):
        pairs += assignments.items()
    else:
        for assignment in [assignments] if isinstance(assignments, str) else assignments or ():
            key, equals, text = assignment.partition("=")
            if not equals:
                raise ResnetkitError(
                    f"--set takes KEY=VALUE, such as weight_decay=0.0005, not '{assignment}'."
                )
            pairs.append((key.strip().replace("-", "_"), text))
    given: Settings = {}
    for key, value in pairs:
        choose("setting", key, list(fields))
        if key in given:
            raise ResnetkitError(f"'{key}' is given twice. Give it once.")
        given[key] = _typed(key, value, fields[key])
    if given.get("epochs") and "steps" in given:
        raise ResnetkitError("Give --epochs or --steps, not both.")
    if given.get("minutes") and (given.get("epochs") or "steps" in given):
        raise ResnetkitError(
            "--minutes chooses the length of the run, so leave out --epochs and --steps."
        )
    if given.get("folds") and given.get("validation"):
        raise ResnetkitError(
            "--folds takes the place of a validation split, so leave out --set validation."
        )
    return given


def _typed(key: str, value: object, field: FieldInfo) -> Any:
    if isinstance(value, str) and value.lower() == "none" and field.default is None:
        value = None
    elif isinstance(value, str) and (item := _item_type(field.annotation)):
        listed = (
            value if item is str else value.strip("[]()")
        )  # a class name may itself end in a bracket
        value = [part.strip() for part in listed.split(",") if part.strip()]
    try:
        return TypeAdapter(
            field.rebuild_annotation(), config={"allow_inf_nan": False}
        ).validate_python(value)
    except ValidationError as error:
        raise ResnetkitError(f"'{key}' cannot be {value!r}. {explain(error)}.") from error


def _item_type(annotation: Any) -> Any:
    """The type of the items of a tuple, or of an optional tuple. None for any other type."""
    tuples = (
        kind
        for kind in (annotation, *typing.get_args(annotation))
        if typing.get_origin(kind) is tuple
    )
    return next((typing.get_args(kind)[0] for kind in tuples), None)
