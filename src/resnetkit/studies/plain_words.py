"""A study's result and its terms, for a reader who has not read the paper."""

from resnetkit.results.studies import NetworkResult, StudyResult
from resnetkit.studies import claims
from resnetkit.studies.experiments import extremes

STUDIES_OF_DEPTH = ("figures", "degradation")
KINDS = {"plain": "plain", "resnet": "residual"}
TERMS = {
    "plain": "A plain network is a stack of layers, each of which sees only the output of the one before.",
    "resnet": "A residual network (ResNet) is a stack of layers with shortcuts: each small block of layers adds its "
    "output to its input, so it has only to learn a correction.",
    "highway": "A highway network has shortcuts with gates, which learn how much to let through.",
    "preact": "A pre-activation network is a residual one that has BatchNorm and ReLU before each layer, not after it.",
}


def opening(result: StudyResult) -> list[str]:
    """The paragraphs that come first: what depth did, if the study is about that, and what its networks are."""
    kinds = {entry.kind for entry in result.results}
    terms = [definition for kind, definition in TERMS.items() if kind in kinds]
    effects = []
    if result.study in STUDIES_OF_DEPTH:
        for kind in KINDS:
            for shallow, deep in extremes(kind, result.results):
                effects.append(_effect_of_depth(result, shallow, deep))
    return [" ".join(sentences) for sentences in (effects, terms) if sentences]


def _effect_of_depth(result: StudyResult, shallow: NetworkResult, deep: NetworkResult) -> str:
    network = f"the {KINDS[deep.kind]} network"
    on_training = _change(result, "train_error", shallow, deep)
    on_unseen = _change(result, "error", shallow, deep)
    if on_training is None and on_unseen is None:
        verdict = f"These runs cannot tell what more layers do to {network}"
    elif on_training == on_unseen:
        verdict = (
            f"More layers made {network} {on_unseen}, both on its training images and on new ones"
        )
    elif on_unseen is None:
        verdict = f"More layers made {network} {on_training} on its training images, but not clearly so on new ones"
    else:
        verdict = f"More layers made {network} {on_unseen} on new images, but not clearly so on its training images"
    return (
        f"{verdict}: with {deep.depth} layers it got {deep.error:.1%} of the new images wrong, "
        f"and with {shallow.depth} layers {shallow.error:.1%}."
    )


def _change(
    result: StudyResult, measure: str, shallow: NetworkResult, deep: NetworkResult
) -> str | None:
    """Whether the deeper network is "better" or "worse". None unless the study has judged that."""
    statements = {
        claims.statement(measure, shallow, deep),
        claims.statement(measure, deep, shallow),
    }
    if not any(claim.claim in statements and claim.verdict != "unclear" for claim in result.claims):
        return None
    return "better" if getattr(deep, measure) < getattr(shallow, measure) else "worse"
