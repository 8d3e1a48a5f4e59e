"""A study's result in sentences, for a reader who has not read the paper.

The command line prints these too, so this module imports no torch.
"""

from collections import Counter
from collections.abc import Sequence

from resnetkit.core.errors import counted
from resnetkit.results.studies import Claim, NetworkResult, StudyResult
from resnetkit.studies.claims import Measure, statement
from resnetkit.studies.experiments import EXPERIMENTS, shallowest_and_deepest

KIND_NAMES = {"plain": "plain", "resnet": "residual"}
OWN_VERDICTS = {
    "agrees": "These runs show that",
    "disagrees": "These runs contradict the claim that",
    "unclear": "These runs cannot tell whether",
}
DEFINITIONS = {
    "plain": (
        "A plain network is a stack of layers, each of which sees only the output of the one "
        "before."
    ),
    "resnet": (
        "A residual network (ResNet) is a stack of layers with shortcuts: each small block of "
        "layers adds its output to its input, so it has only to learn a correction."
    ),
    "highway": "A highway network has shortcuts with gates, which learn how much to let through.",
    "preact": (
        "A pre-activation network is a residual one that has BatchNorm and ReLU before each "
        "layer, not after it."
    ),
}


def opening(result: StudyResult) -> list[str]:
    """Return the first paragraphs: what depth did, if that is the question, and the terms."""
    effects = []
    if EXPERIMENTS[result.study].is_about_depth:
        for kind in KIND_NAMES:
            extremes = shallowest_and_deepest(kind, result.results)
            if extremes:
                effects.append(_effect_of_depth(result.claims, *extremes))
    kinds = {network.kind for network in result.results}
    definitions = [definition for kind, definition in DEFINITIONS.items() if kind in kinds]
    return [" ".join(sentences) for sentences in (effects, definitions) if sentences]


def conclusion(
    claims: Sequence[Claim], caveats: Sequence[str], own_claims: Sequence[Claim] = ()
) -> str:
    """Return a paragraph that sums up the verdicts, and ends with the sentences in `caveats`."""
    verdicts = Counter(claim.verdict for claim in claims)
    if not claims:
        sentences = ["These networks test none of the paper's claims."]
    elif verdicts["unclear"] == len(claims):
        sentences = ["These runs neither support nor contradict the paper."]
    else:
        total = counted(len(claims), "claim")
        sentences = [f"The results agree with the paper on {verdicts['agrees']} of {total}."]
    if verdicts["disagrees"]:
        contradicted = "; and that ".join(
            f"{claim.claim} ({claim.evidence})" for claim in claims if claim.verdict == "disagrees"
        )
        sentences.append(f"They contradict {verdicts['disagrees']}: that {contradicted}.")
    if verdicts["unclear"]:
        unclear = counted(verdicts["unclear"], "claim")
        sentences.append(f"The measurements cannot tell whether the paper is right on {unclear}.")
    own = [
        f"{OWN_VERDICTS[claim.verdict]} {claim.claim} ({claim.evidence})." for claim in own_claims
    ]
    return " ".join([*own, *sentences, *caveats])


def _effect_of_depth(claims: Sequence[Claim], shallow: NetworkResult, deep: NetworkResult) -> str:
    network = f"the {KIND_NAMES[deep.kind]} network"
    made = f"More layers made {network}"
    on_training = _better_or_worse(claims, "train_error", shallow, deep)
    on_unseen = _better_or_worse(claims, "error", shallow, deep)
    if on_training is None and on_unseen is None:
        effect = f"These runs cannot tell what more layers do to {network}"
    elif on_training == on_unseen:
        effect = f"{made} {on_unseen}, both on its training images and on new ones"
    elif on_unseen is None:
        effect = f"{made} {on_training} on its training images, but not clearly so on new ones"
    else:
        effect = f"{made} {on_unseen} on new images, but not clearly so on its training images"
    return (
        f"{effect}: with {deep.depth} layers it got {deep.error:.1%} of the new images wrong, "
        f"and with {shallow.depth} layers {shallow.error:.1%}."
    )


def _better_or_worse(
    claims: Sequence[Claim], measure: Measure, shallow: NetworkResult, deep: NetworkResult
) -> str | None:
    """Return what the deeper network is, or None unless a claim has a clear verdict on that."""
    either_way = {statement(measure, shallow, deep), statement(measure, deep, shallow)}
    if not any(claim.claim in either_way and claim.verdict != "unclear" for claim in claims):
        return None
    return "better" if getattr(deep, measure) < getattr(shallow, measure) else "worse"
