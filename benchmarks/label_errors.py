"""How many swapped labels the list of likely label errors holds, and how long the list is with none swapped.

It runs the first phase of `resnet train` with its defaults. A set's frozen features are computed once, for all trials.
"""

import argparse
import shutil
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from resnetkit import runtime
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


def first_phase(photos, model, run, on):
    """The training labels, and a function from other labels to the positions that are listed as errors."""
    task, dataset = reading.open_data(photos, None, ReadOptions(), Reporter())
    overrides, loader = {"model": model} if model else {}, RunModelLoader(on, Reporter())
    setup = TrainingSetup(dataset, overrides, None, loader, on, Reporter(), time.perf_counter())
    plan = task.torch_side().trainer(setup).plan()
    recipe, start, splits = plan.recipe, plan.start, plan.splits

    def listed(labels):
        for checkpoint in run.state.glob("*"):
            if checkpoint.stem != heads.TRAINING_FEATURES:
                checkpoint.unlink()
        job = Job(run, recipe, on, Reporter(), compiled=False)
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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "photos", nargs="+", type=Path, help="sets with train and val folders of class folders"
    )
    parser.add_argument("--model", help="the starting weights, if not the default ones")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--share", type=float, default=0.05, help="of the labels, to swap")
    parser.add_argument(
        "--features",
        type=Path,
        help="keep the features in this folder, or use those that are there",
    )
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    on = runtime.start(Hardware.checked(None, None, options.threads, None))
    folder = options.features or Path(tempfile.mkdtemp())
    print("| set | images | listed with none swapped | swapped | listed | recall | precision |")
    print("|---" * 7 + "|")
    for photos in options.photos:
        with on.applied():
            labels, listed = first_phase(photos, options.model, Run(folder / photos.name), on)
            count, classes, trials = round(options.share * len(labels)), labels.max() + 1, []
            for seed in range(100, 100 + options.seeds):
                generator = np.random.default_rng(seed)
                swapped = generator.permutation(len(labels)) < count
                found = listed(
                    (labels + swapped * generator.integers(1, classes, len(labels))) % classes
                )
                trials.append(
                    (
                        len(found),
                        swapped[found].sum() / count,
                        swapped[found].sum() / max(1, len(found)),
                    )
                )
            clean = len(listed(labels))
        cells = [
            f"{np.mean(own):{form}} ({min(own):{form}} to {max(own):{form}})"
            for own, form in zip(zip(*trials, strict=True), (".0f", ".0%", ".0%"), strict=True)
        ]
        print(
            f"| {photos.name} | {len(labels):,} | {clean} | {count} | {' | '.join(cells)} |",
            flush=True,
        )
    if not options.features:
        shutil.rmtree(folder)


if __name__ == "__main__":
    main()
