"""How the runs of a study differ from the paper's experiment."""

from collections.abc import Sequence

from resnetkit.config import architectures
from resnetkit.config.recipes import RecipeContext
from resnetkit.data import classes as class_names
from resnetkit.data.dataset import Dataset
from resnetkit.results.runs import Run
from resnetkit.tasks.classification import recipes
from resnetkit.tasks.classification.settings import ClassifierRecipe

# Settings that do not make a run depart from the paper's recipe, or that the length covers.
NEUTRAL = {
    "name",
    "model",
    "seed",
    "steps",
    "epochs",
    "size",
    "evaluations",
    "validation",
    "check_limit",
}
ONE_SEED = (
    "Each network was trained once, so the verdicts do not allow for the spread between seeds."
)


def from_the_paper(runs: Sequence[Run], dataset: Dataset, repeats: int) -> tuple[bool, list[str]]:
    """Whether the schedule was shortened, and a sentence for each way in which this is not the paper's experiment."""
    images = len(dataset.splits.get("train") or ()) or dataset.size
    lengths, changed, families = set(), set(), set()
    for run in runs:
        plan, spec = run.plan(), architectures.parse(run.results().result.architecture)
        situation = RecipeContext(
            spec, images - len(plan.held_out), None, None, dataset.mirrorable, False, 0
        )
        recipe, paper = (
            ClassifierRecipe.from_flat(plan.settings),
            recipes.resolve({"name": "paper", "model": spec.name}, situation),
        )
        neutral, papers = (
            {*NEUTRAL, *ClassifierRecipe.execution_keys(), "micro_batch"},
            paper.flat(),
        )
        changed |= {
            key
            for key, value in recipe.flat().items()
            if key not in neutral and value != papers[key]
        }
        changed |= (
            {"size"} if not spec.small_images and recipe.data.size != paper.data.size else set()
        )
        own, full_length = recipe.schedule, paper.schedule
        if (
            own.epochs < full_length.epochs
            if own.epochs and full_length.epochs
            else own.steps < full_length.steps
        ):
            lengths.add((own.steps, full_length.steps))
        families.add(spec.small_images)
    sentences = []
    if lengths:
        steps, full = min(lengths)
        sentences.append(
            f"The schedule was shortened to {steps:,} of {full:,} steps. Deeper networks start more slowly, so a short "
            "run can reverse the order of a full one."
        )
    if changed:
        sentences.append(f"These settings are not the paper's: {', '.join(sorted(changed))}.")
    cifar = dataset.classes == class_names.CIFAR_10 and images == 50_000
    imagenet = len(dataset.classes) == 1000 and images > 1_200_000
    if not all(cifar if small else imagenet for small in families):
        sentences.append(
            "The paper's errors are on CIFAR-10 and ImageNet, and do not compare with those on this data."
        )
    if repeats == 1:
        sentences.append(ONE_SEED)
    return bool(lengths), sentences
