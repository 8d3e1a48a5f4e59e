"""Each study: its networks, and the claims that it puts to them."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from resnetkit.results.studies import Claim, NetworkResult
from resnetkit.studies import claims


@dataclass(frozen=True)
class Experiment:
    question: str
    source: str
    small_depths: tuple[int, ...]
    imagenet_depths: tuple[int, ...]
    names: Callable[[int, bool], list[str]]  # from a depth, and whether the family is cifar-
    claims: Callable[[Sequence[NetworkResult]], Iterator[Claim]]


def _plain_and_residual(depth: int, small: bool) -> list[str]:
    if small:
        return [f"cifar-plain{depth}", f"cifar-resnet{depth}"]
    return [f"plain{depth}", f"resnet{depth}" + "-a" * (depth < 50)]  # Table 2 has option A


def _options(depth: int, small: bool) -> list[str]:
    if small:
        return [
            *_plain_and_residual(depth, small),
            f"cifar-resnet{depth}-b",
            f"cifar-resnet{depth}-c",
        ]
    return [f"plain{depth}", *(f"resnet{depth}-{option}" for option in "abc")]


def _units(depth: int, small: bool) -> list[str]:
    if small:
        return [
            f"cifar-resnet{depth}" + "-bottleneck" * (depth in (164, 1001)),
            f"cifar-preact{depth}",
        ]
    return [f"resnet{depth}", f"preact{depth}"]


def _of(kind: str, entries: Sequence[NetworkResult]) -> list[NetworkResult]:
    return sorted((entry for entry in entries if entry.kind == kind), key=lambda entry: entry.depth)


def extremes(
    kind: str, entries: Sequence[NetworkResult]
) -> Iterator[tuple[NetworkResult, NetworkResult]]:
    """The shallowest and the deepest, if they differ."""
    found = _of(kind, entries)
    if found and found[0].depth < found[-1].depth:
        yield found[0], found[-1]


def _pairs(
    first: str, second: str, entries: Sequence[NetworkResult]
) -> list[tuple[NetworkResult, NetworkResult]]:
    """Those of two kinds that have the same depth, the deepest last."""
    return [
        (a, b)
        for a, b in itertools.product(_of(first, entries), _of(second, entries))
        if a.depth == b.depth
    ]


def _degradation(entries: Sequence[NetworkResult]) -> Iterator[Claim]:
    for measure in ("train_error", "error"):
        yield from (
            claims.lower(measure, shallow, deep) for shallow, deep in extremes("plain", entries)
        )
        yield from (
            claims.lower(measure, *pair) for pair in _pairs("resnet", "plain", entries)[-1:]
        )
        for shallow, deep in extremes("resnet", entries):
            overfits = measure == "error" and (deep.paper_error or 0) > (
                shallow.paper_error or 1
            )  # 1202 layers do
            yield claims.lower(measure, *((shallow, deep) if overfits else (deep, shallow)))
    yield from (claims.lower("error", *pair) for pair in _pairs("resnet", "highway", entries)[-1:])


def _shortcuts(entries: Sequence[NetworkResult]) -> Iterator[Claim]:
    """Table 3: each option beats the one before it, and A beats the plain network."""
    for _, of_depth in itertools.groupby(entries, lambda entry: entry.depth):
        yield from (
            claims.lower("error", later, earlier) for earlier, later in itertools.pairwise(of_depth)
        )


def _responses(entries: Sequence[NetworkResult]) -> Iterator[Claim]:
    yield from (claims.lower("response", *pair) for pair in _pairs("resnet", "plain", entries))
    yield from (
        claims.lower("response", deep, shallow) for shallow, deep in extremes("resnet", entries)
    )


def _figures(entries: Sequence[NetworkResult]) -> Iterator[Claim]:
    return itertools.chain(_degradation(entries), _responses(entries))


def _gradients(entries: Sequence[NetworkResult]) -> Iterator[Claim]:
    yield from (
        claims.lower("train_error", shallow, deep) for shallow, deep in extremes("plain", entries)
    )
    any_learnt = any(entry.learnt for entry in entries)
    for entry in _of("plain", entries):
        yield claims.gradients_last(
            entry, "at the start", entry.initial_gradients or (), any_learnt
        )
        yield claims.gradients_last(entry, "after training", entry.gradients or (), any_learnt)


def _activation(entries: Sequence[NetworkResult]) -> Iterator[Claim]:
    yield from (claims.lower("error", *pair) for pair in _pairs("preact", "resnet", entries))


EXPERIMENTS = {
    "figures": Experiment(
        "What does depth do to plain networks, and to residual ones?",
        "Figures 1, 6 and 7, and Table 6",
        (20, 56),
        (18, 34),
        _plain_and_residual,
        _figures,
    ),
    "degradation": Experiment(
        "Does depth hurt plain networks, and help residual ones?",
        "Figures 1, 4 and 6, and Tables 2 and 6",
        (20, 32, 44, 56, 110),
        (18, 34),
        _plain_and_residual,
        _degradation,
    ),
    "shortcuts": Experiment(
        "Do projection shortcuts do better than identities?",
        "Table 3",
        (32,),
        (34,),
        _options,
        _shortcuts,
    ),
    "responses": Experiment(
        "Do residual layers respond less than plain ones?",
        "Figure 7",
        (20, 56, 110),
        (18, 34),
        _plain_and_residual,
        _responses,
    ),
    "gradients": Experiment(
        "Do deep plain networks degrade because their gradients vanish?",
        "section 4.1",
        (20, 56),
        (18, 34),
        _plain_and_residual,
        _gradients,
    ),
    "activation": Experiment(
        "Do pre-activation units do better than the original ones?",
        "Identity Mappings in Deep Residual Networks (arXiv 1603.05027)",
        (110, 164),
        (152, 200),
        _units,
        _activation,
    ),
}
