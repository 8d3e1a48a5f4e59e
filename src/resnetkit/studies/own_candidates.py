"""The user's own idea in a study: the networks that it adds, and which ResNets they face."""

import functools
import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from resnetkit.config.architectures import OWN_PREFIX
from resnetkit.config.own_functions import REPLACED_SETTINGS, Function, OwnFunctions, name_of
from resnetkit.config.recipes import Settings
from resnetkit.results.studies import Claim, NetworkResult
from resnetkit.studies.claims import is_lower

OWN_KIND = "own"


@dataclass(frozen=True)
class OwnCandidate:
    """A network that is trained with the user's functions, by the recipe of its first rival."""

    name: str
    functions: OwnFunctions
    depth: int | None  # None if the user's function decides it
    rivals: list[str]  # the paper's ResNets that it is judged against

    def settings(self, of_study: Settings) -> Settings:
        """Return a run's settings, less those of the study that the functions replace."""
        replaced: set[str] = set()
        if self.functions.loss is not None:
            replaced |= REPLACED_SETTINGS["loss"].keys()
        if self.functions.optimizer is not None:
            replaced |= {"lr", *REPLACED_SETTINGS["optimizer"]}
        settings = {key: value for key, value in of_study.items() if key not in replaced}
        if self.functions.model is None:
            settings["model"] = self.rivals[0]
        return settings


def checked_functions(model: object, loss: object, optimizer: object) -> OwnFunctions:
    """Return the functions that `study` was given. Its network may also take a `depth`."""
    if callable(model) and _takes_depth(model):
        checked = OwnFunctions.checked(functools.partial(model, depth=None), loss, optimizer)
        return replace(checked, model=model)
    return OwnFunctions.checked(model, loss, optimizer)


def candidates(own: OwnFunctions, resnets: Mapping[int, str]) -> list[OwnCandidate]:
    """Return the networks to train. `resnets` has the study's own at each depth."""
    if not own.by_keyword:
        return []
    suffix = "".join(
        f"+{name_of(function)}" for function in (own.loss, own.optimizer) if function is not None
    )
    if own.model is not None and not _takes_depth(own.model):
        rivals = list(resnets.values())
        functions = replace(own, stand_in=rivals[0])
        return [OwnCandidate(own.architecture + suffix, functions, None, rivals)]

    by_depth = []
    for depth, resnet in resnets.items():
        name, functions = resnet, own
        if own.model is not None:
            name = f"{own.architecture}-{depth}"
            model = functools.partial(own.model, depth=depth)
            functions = replace(own, model=model, stand_in=resnet)
        by_depth.append(OwnCandidate(name + suffix, functions, depth, [resnet]))
    return by_depth


def is_own(name: str) -> bool:
    """Return whether `candidates` could have given this name."""
    return name.startswith(OWN_PREFIX) or "+" in name


def claims(own: Sequence[OwnCandidate], networks: Sequence[NetworkResult]) -> Iterator[Claim]:
    """Yield the claims that each candidate has a lower held-out error than each of its rivals."""
    by_name = {network.model: network for network in networks}
    for candidate in own:
        for rival in candidate.rivals:
            yield is_lower("error", by_name[candidate.name], by_name[rival])


def _takes_depth(model: Function) -> bool:
    try:
        return "depth" in inspect.signature(model).parameters
    except ValueError:  # a built-in function may have no signature
        return False
