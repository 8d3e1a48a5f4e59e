"""How many swapped labels the list of likely errors holds, and its length with none swapped.

It runs the first phase of `resnet train` with its defaults. A set's frozen features are computed
once, for all trials.
"""

import shutil
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from common import parser_for, print_headings, print_row

from resnetkit.backends import choosing
from resnetkit.config.hardware import Hardware
from resnetkit.config.reading import ReadOptions
from resnetkit.core.progress import Reporter
from resnetkit.results.runs import Run
from resnetkit.tasks.classification import diagnostics, finetune, heads, selection
from resnetkit.tasks.classification.context import ClassifierContext
from resnetkit.tasks.trainer import TrainingSetup
from resnetkit.training.job import Job
from resnetkit.workflows import reading
from resnetkit.workflows.training import RunModelLoader


def first_phase(photos, model, run, machine):
    """Return the training labels, and a function from any labels to those listed as errors."""
    task, dataset = reading.open_data(photos, None, ReadOptions(), Reporter())
    overrides = {"model": model} if model else {}
    loader = RunModelLoader(machine, Reporter())
    setup = TrainingSetup(
        dataset, overrides, None, loader, machine, Reporter(), time.perf_counter()
    )
    plan = task.torch_side().trainer(setup).plan()
    recipe, start, splits = plan.recipe, plan.start, plan.splits

    def listed(labels):
        for checkpoint in run.state.glob("*"):
            if checkpoint.stem != heads.TRAINING_FEATURES:
                checkpoint.unlink()
        job = Job(run, recipe, machine, Reporter(), compiled=False)
        relabelled = replace(splits, train=replace(splits.train, labels=labels))
        context = ClassifierContext(task.scheme, relabelled, job)
        frozen = finetune.with_new_heads(start, context)
        train = heads.read_training_features(frozen, context)
        out_of_fold = heads.fit_heads(frozen, train, context)
        logits = (selection.blend_heads(batch, selection.EVEN_BLEND) for batch in out_of_fold)
        folds = heads.assign_folds(train.split, recipe)
        errors = diagnostics.find_label_errors(task.scheme, frozen.card, train.split, folds, logits)
        return [mistake.image for mistake in errors.mistakes]

    return splits.train.labels, listed


def trial(labels, listed, count, seed):
    """Swap `count` labels, and return the list's length, its recall and its precision."""
    generator = np.random.default_rng(seed)
    classes = labels.max() + 1
    swapped = generator.permutation(len(labels)) < count
    shifts = swapped * generator.integers(1, classes, len(labels))
    suspects = listed((labels + shifts) % classes)
    hits = swapped[suspects].sum()
    return len(suspects), hits / count, hits / max(1, len(suspects))


def mean_and_range(values, form):
    return f"{np.mean(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def main():
    parser = parser_for(__doc__)
    parser.add_argument(
        "photos", nargs="+", type=Path, help="sets with train and val folders of class folders"
    )
    parser.add_argument("--model", help="the starting weights, if not the default ones")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--fraction", type=float, default=0.05, help="of the labels, to swap")
    parser.add_argument(
        "--features",
        type=Path,
        help="keep the features in this folder, or use those that are there",
    )
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    machine = choosing.start_runtime(Hardware.checked(None, None, options.threads, None))
    folder = options.features or Path(tempfile.mkdtemp())
    print_headings(
        "set", "images", "listed with none swapped", "swapped", "listed", "recall", "precision"
    )
    for photos in options.photos:
        with machine.applied():
            labels, listed = first_phase(photos, options.model, Run(folder / photos.name), machine)
            count = round(options.fraction * len(labels))
            trials = [trial(labels, listed, count, 100 + seed) for seed in range(options.seeds)]
            listed_when_clean = len(listed(labels))
        lengths, recalls, precisions = zip(*trials, strict=True)
        print_row(
            photos.name,
            f"{len(labels):,}",
            listed_when_clean,
            count,
            mean_and_range(lengths, ".0f"),
            mean_and_range(recalls, ".0%"),
            mean_and_range(precisions, ".0%"),
        )
    if not options.features:
        shutil.rmtree(folder)


if __name__ == "__main__":
    main()
