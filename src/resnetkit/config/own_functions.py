"""The user's own network, loss and optimizer, as `train` and `study` are given them.

No file holds their code. A run keeps a `Fingerprint` of each, by which it knows them again.
"""

import functools
import inspect
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from resnetkit.config.architectures import OWN_PREFIX
from resnetkit.config.recipes import Settings
from resnetkit.core.errors import ResnetkitError, counted

Function = Callable[..., Any]

# By the keyword that takes it: how many arguments a function gets, and an example of one.
ARGUMENT_COUNTS = {"model": 1, "loss": 2, "optimizer": 1}
EXAMPLES = {
    "model": "lambda classes: torchvision.models.resnet18(num_classes=classes)",
    "loss": "lambda logits, targets: F.cross_entropy(logits, targets)",
    "optimizer": "lambda parameters: torch.optim.Adam(parameters, lr=0.001)",
}
# The settings that a function takes the place of, with the values that switch them off.
REPLACED_SETTINGS: dict[str, Settings] = {
    "model": {
        "zero_last_norm": False,
        "stochastic_depth": 0,
        "frozen_stages": 0,
        "recompute": False,
    },
    "loss": {"label_smoothing": 0, "balance": 0},
    "optimizer": {"optimizer": "own", "momentum": 0, "weight_decay": 0, "decay_norms": False},
}
# The settings that must not be given beside a function, because it would go unused or unheeded.
CONFLICTING_SETTINGS = {
    "model": ("model",),
    "loss": ("teacher", "heads_only", "error_to_tune"),
    "optimizer": ("lr", "heads_only", "error_to_tune"),
}
MAX_NAME_LENGTH = 40
ROUNDING = 1e-3  # by which other hardware may change a fingerprint's numbers, as a fraction


@dataclass(frozen=True)
class Fingerprint:
    """A function's name, and some numbers that it gives for fixed inputs."""

    name: str
    numbers: list[float]

    def matches(self, other: "Fingerprint") -> bool:
        """Return whether the two functions behave alike, whatever they are called."""
        if len(self.numbers) != len(other.numbers):
            return False
        pairs = zip(self.numbers, other.numbers, strict=True)
        return all(math.isclose(*pair, rel_tol=ROUNDING) for pair in pairs)


@dataclass(frozen=True)
class OwnFunctions:
    """Those that were given. docs/research.md says what each takes and returns."""

    model: Function | None = None
    loss: Function | None = None
    optimizer: Function | None = None
    # The architecture whose recipe an own network follows. By default the images' size decides.
    stand_in: str | None = None

    @classmethod
    def checked(cls, model: object, loss: object, optimizer: object) -> Self:
        """Return the functions of a public call, refusing any that could not be called."""
        if inspect.isclass(loss):
            loss = loss()
        return cls(
            checked_function("model", model),
            checked_function("loss", loss),
            checked_function("optimizer", optimizer),
        )

    @property
    def by_keyword(self) -> dict[str, Function]:
        functions = {"model": self.model, "loss": self.loss, "optimizer": self.optimizer}
        return {key: function for key, function in functions.items() if function is not None}

    @property
    def architecture(self) -> str:
        """What recipes and cards call the own network."""
        assert self.model is not None
        return OWN_PREFIX + name_of(self.model)

    def refuse_conflicts(self, settings: Settings) -> None:
        """Stop if one of the user's settings would have no effect beside these functions."""
        if settings.get("optimizer") == "own" and self.optimizer is None:
            raise ResnetkitError(f"For your own optimizer, give optimizer={EXAMPLES['optimizer']}.")
        for keyword in self.by_keyword:
            for key in (*REPLACED_SETTINGS[keyword], *CONFLICTING_SETTINGS[keyword]):
                if key in settings:
                    raise ResnetkitError(
                        f"The setting {key} does not go with a function as {keyword}=. "
                        "Leave out one of the two."
                    )


def checked_function(keyword: str, function: object, shown_as: str = "") -> Function | None:
    """Return `function`, provided that it is None or can be called as that keyword's is."""
    if function is None:
        return None
    shown_as = shown_as or keyword
    example = f"{shown_as}={EXAMPLES[keyword]}"
    is_built_already = keyword == "model" and not inspect.isclass(function)
    if is_built_already and hasattr(function, "state_dict"):
        raise ResnetkitError(
            f"{shown_as}= takes a function that builds your network, and not the network itself, "
            f"so that the seed and the number of classes can decide its weights: {example}"
        )
    if not (callable(function) and takes(function, ARGUMENT_COUNTS[keyword])):
        name = getattr(function, "__name__", f"a {type(function).__name__}")
        arguments = counted(ARGUMENT_COUNTS[keyword], "positional argument")
        raise ResnetkitError(
            f"{shown_as}= cannot be {name}, since it must be a function of {arguments}. "
            f"Give one like {example}"
        )
    return function


def takes(function: Function, arguments: int) -> bool:
    """Return whether `function` can be called with so many positional arguments."""
    try:
        inspect.signature(function).bind(*[None] * arguments)
    except TypeError:
        return False
    except ValueError:  # a built-in function may have no signature
        pass
    return True


def name_of(function: Function) -> str:
    """Return a function's name, in a form that suits a folder's."""
    while isinstance(function, functools.partial):
        function = function.func
    name = getattr(function, "__name__", type(function).__name__)
    return re.sub(r"\W", "", name)[:MAX_NAME_LENGTH]


def refuse_other_keywords(before: Mapping[str, Fingerprint], now: OwnFunctions) -> None:
    """Stop a resumed run that lacks one of its functions, or is given a new one."""
    for keyword in before.keys() - now.by_keyword.keys():
        raise ResnetkitError(
            f"This run was started with your own {keyword}, {before[keyword].name}, whose code no "
            f"file holds. Resume it from Python, with the same function as {keyword}=."
        )
    for keyword in now.by_keyword.keys() - before.keys():
        raise ResnetkitError(
            f"This run was started without a function as {keyword}=. "
            "Leave it out, or start a new run with another out=."
        )


def refuse_changed(
    before: Mapping[str, Fingerprint], now: Mapping[str, Fingerprint], run: object
) -> None:
    """Stop a resumed run whose functions no longer do what they did."""
    for keyword, fingerprint in before.items():
        if not fingerprint.matches(now[keyword]):
            raise ResnetkitError(
                f"The {keyword} {now[keyword].name} does not behave like the one that {run} was "
                "started with. Put it back as it was, or start anew with another out=."
            )
