"""Each study: the networks that it trains, and the claims of the paper that it puts to them."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from resnetkit.results.studies import Claim, NetworkResult
from resnetkit.studies import published
from resnetkit.studies.claims import gradients_do_not_vanish, is_lower

Networks = Sequence[NetworkResult]
Pair = tuple[NetworkResult, NetworkResult]


@dataclass(frozen=True, kw_only=True)
class Experiment:
    question: str
    source: str  # where the paper has it
    cifar_depths: tuple[int, ...]  # the default depths of each family of networks
    imagenet_depths: tuple[int, ...]
    names: Callable[[int, bool], list[str]]  # from a depth, and whether the family is CIFAR's
    claims: Callable[[Networks], Iterator[Claim]]
    quotes: Mapping[str, Mapping[str, float]]  # for the page: captions, each over published errors
    ten_crop: bool = True  # whether ImageNet networks are scored again, as in Tables 2 and 3
    measures_responses: bool = False
    measures_gradients: bool = False
    is_about_depth: bool = False  # whether the result opens with what more layers did
    takes_highway: bool = False  # whether --highway applies
    takes_runs: bool = False  # whether --run applies
    takes_own: bool = True  # whether the user's own functions can take part


# The networks of one depth


def _plain_and_residual(depth: int, cifar: bool) -> list[str]:
    if cifar:
        return [f"cifar-plain{depth}", f"cifar-resnet{depth}"]
    if depth < 50:
        return [f"plain{depth}", f"resnet{depth}-a"]  # Table 2 has option A
    return [f"plain{depth}", f"resnet{depth}"]


def _shortcut_options(depth: int, cifar: bool) -> list[str]:
    if cifar:
        option_a = f"cifar-resnet{depth}"
        return [f"cifar-plain{depth}", option_a, f"{option_a}-b", f"{option_a}-c"]
    return [f"plain{depth}", f"resnet{depth}-a", f"resnet{depth}-b", f"resnet{depth}-c"]


def _original_and_preactivation(depth: int, cifar: bool) -> list[str]:
    if not cifar:
        return [f"resnet{depth}", f"preact{depth}"]
    suffix = "-bottleneck" if depth in (164, 1001) else ""
    return [f"cifar-resnet{depth}{suffix}", f"cifar-preact{depth}"]


# Which networks to compare


def _of_kind(kind: str, networks: Networks) -> list[NetworkResult]:
    """Return the networks of one kind, the shallowest first."""
    matching = [network for network in networks if network.kind == kind]
    return sorted(matching, key=lambda network: network.depth)


def shallowest_and_deepest(kind: str, networks: Networks) -> Pair | None:
    """Return those two networks of a kind, or None if the kind has fewer than two depths."""
    by_depth = _of_kind(kind, networks)
    if not by_depth or by_depth[0].depth == by_depth[-1].depth:
        return None
    return by_depth[0], by_depth[-1]


def _equally_deep(first_kind: str, second_kind: str, networks: Networks) -> list[Pair]:
    """Return the pairs of two kinds that have the same depth, the deepest last."""
    pairs = itertools.product(_of_kind(first_kind, networks), _of_kind(second_kind, networks))
    return [(first, second) for first, second in pairs if first.depth == second.depth]


# The claims


def _degradation_claims(networks: Networks) -> Iterator[Claim]:
    """Depth hurts plain networks and helps residual ones, which beat plain and highway ones."""
    plain = shallowest_and_deepest("plain", networks)
    residual = shallowest_and_deepest("resnet", networks)
    residual_and_plain = _equally_deep("resnet", "plain", networks)
    for measure in ("train_error", "error"):
        if plain:
            yield is_lower(measure, *plain)
        if residual_and_plain:
            yield is_lower(measure, *residual_and_plain[-1])
        if residual:
            shallow, deep = residual
            if measure == "error" and _overfits_in_the_paper(deep, shallow):
                yield is_lower(measure, shallow, deep)
            else:
                yield is_lower(measure, deep, shallow)
    residual_and_highway = _equally_deep("resnet", "highway", networks)
    if residual_and_highway:
        yield is_lower("error", *residual_and_highway[-1])


def _overfits_in_the_paper(deep: NetworkResult, shallow: NetworkResult) -> bool:
    """Whether the paper's deeper network has the higher error, as that of 1202 layers does."""
    if deep.paper_error is None or shallow.paper_error is None:
        return False
    return deep.paper_error > shallow.paper_error


def _shortcut_claims(networks: Networks) -> Iterator[Claim]:
    """Each option beats the one before it, and A beats the plain network."""
    for earlier, later in itertools.pairwise(networks):
        if earlier.depth == later.depth:
            yield is_lower("error", later, earlier)


def _response_claims(networks: Networks) -> Iterator[Claim]:
    """Residual layers respond less than plain ones, and less in a deeper network."""
    for residual, plain in _equally_deep("resnet", "plain", networks):
        yield is_lower("response", residual, plain)
    extremes = shallowest_and_deepest("resnet", networks)
    if extremes:
        shallow, deep = extremes
        yield is_lower("response", deep, shallow)


def _figure_claims(networks: Networks) -> Iterator[Claim]:
    yield from _degradation_claims(networks)
    yield from _response_claims(networks)


def _gradient_claims(networks: Networks) -> Iterator[Claim]:
    """Plain networks degrade with depth, although their gradients do not vanish."""
    extremes = shallowest_and_deepest("plain", networks)
    if extremes:
        yield is_lower("train_error", *extremes)
    any_learnt = any(network.learnt for network in networks)
    for network in _of_kind("plain", networks):
        norms = {"at the start": network.initial_gradients, "after training": network.gradients}
        for when, layer_norms in norms.items():
            yield gradients_do_not_vanish(network, when, layer_norms or (), any_learnt)


def _activation_claims(networks: Networks) -> Iterator[Claim]:
    """Pre-activation units beat the original ones."""
    for preactivation, original in _equally_deep("preact", "resnet", networks):
        yield is_lower("error", preactivation, original)


DEGRADATION_QUOTES = {
    (
        "Table 6, test error on CIFAR-10. At 110 layers it is the mean of five runs, and the "
        "highway network is Srivastava's, of 1.25 million parameters. Plain networks appear only "
        "as curves, and plain-110 stays over 60%."
    ): published.TABLE_6,
    "Table 2, ten-crop top-1 error on ImageNet.": published.TABLE_2,
}
RESPONSE_QUOTES: dict[str, dict[str, float]] = {
    "Figure 7 has only curves. ResNets respond less than plain networks, and less with depth.": {}
}

EXPERIMENTS = {
    "figures": Experiment(
        question="What does depth do to plain networks, and to residual ones?",
        source="Figures 1, 6 and 7, and Table 6",
        cifar_depths=(20, 56),
        imagenet_depths=(18, 34),
        names=_plain_and_residual,
        claims=_figure_claims,
        quotes=DEGRADATION_QUOTES | RESPONSE_QUOTES,
        measures_responses=True,
        is_about_depth=True,
    ),
    "degradation": Experiment(
        question="Does depth hurt plain networks, and help residual ones?",
        source="Figures 1, 4 and 6, and Tables 2 and 6",
        cifar_depths=(20, 32, 44, 56, 110),
        imagenet_depths=(18, 34),
        names=_plain_and_residual,
        claims=_degradation_claims,
        quotes=DEGRADATION_QUOTES,
        is_about_depth=True,
        takes_highway=True,
    ),
    "shortcuts": Experiment(
        question="Do projection shortcuts do better than identities?",
        source="Table 3",
        cifar_depths=(32,),
        imagenet_depths=(34,),
        names=_shortcut_options,
        claims=_shortcut_claims,
        quotes={
            (
                "Table 3, ten-crop top-1 error on ImageNet. "
                "The paper does not try B or C on CIFAR-10."
            ): published.TABLE_3
        },
    ),
    "responses": Experiment(
        question="Do residual layers respond less than plain ones?",
        source="Figure 7",
        cifar_depths=(20, 56, 110),
        imagenet_depths=(18, 34),
        names=_plain_and_residual,
        claims=_response_claims,
        quotes=RESPONSE_QUOTES,
        ten_crop=False,
        measures_responses=True,
        takes_runs=True,
        takes_own=False,
    ),
    "gradients": Experiment(
        question="Do deep plain networks degrade because their gradients vanish?",
        source="section 4.1",
        cifar_depths=(20, 56),
        imagenet_depths=(18, 34),
        names=_plain_and_residual,
        claims=_gradient_claims,
        quotes={
            (
                "Section 4.1 gives no figure. "
                "It reports that plain networks with BatchNorm keep healthy norms."
            ): {}
        },
        ten_crop=False,
        measures_gradients=True,
        takes_own=False,
    ),
    "activation": Experiment(
        question="Do pre-activation units do better than the original ones?",
        source="Identity Mappings in Deep Residual Networks (arXiv 1603.05027)",
        cifar_depths=(110, 164),
        imagenet_depths=(152, 200),
        names=_original_and_preactivation,
        claims=_activation_claims,
        quotes={
            "Test error on CIFAR-10, the median of five runs.": published.UNITS_CIFAR,
            "Top-1 error on ImageNet, from one 320 px crop.": published.UNITS_IMAGENET,
        },
    ),
}
