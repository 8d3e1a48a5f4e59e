"""Whether a recall that was asked for holds on new photos, after training on only a few.

    python benchmarks/recall.py coffee_leaf trashnet

Each seed draws photos from a set's train folder, asks for one class's recall, and scores the val
folder. The classes take turns. A trial is `train --set heads_only=true` up to the choice of the
threshold, but for the frozen network's features, which are computed once for all seeds.
"""

import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from common import parser_for, print_headings, print_row

from resnetkit import ResnetkitError
from resnetkit.backends import choosing
from resnetkit.config.hardware import Hardware
from resnetkit.core.progress import Reporter
from resnetkit.data.opening import open_dataset
from resnetkit.results.runs import Run
from resnetkit.tasks import registry
from resnetkit.tasks.classification import finetune, heads, selection
from resnetkit.tasks.classification.context import Candidate, ClassifierContext, HeadLogits
from resnetkit.tasks.classification.recipes import HEAD_PHASE
from resnetkit.tasks.features import FeatureExtractor, SplitFeatures, read_features
from resnetkit.tasks.splits import fixed_sample
from resnetkit.tasks.trainer import TrainingSetup
from resnetkit.training.job import Job
from resnetkit.workflows.models import load_classifier_for_features


class Trials:
    """Runs on one set, which share the starting weights and their features."""

    def __init__(self, photos, options, runtime):
        self.options, self.runtime = options, runtime
        self.start = load_classifier_for_features(options.model, Reporter())
        self.dataset = open_dataset(photos, Reporter())
        train = self.dataset.splits["train"]
        self.pool = train.where(fixed_sample(train, options.pool or len(train)))
        self.by_split = {}

    def starting_classifier(self, model):
        """Stand in for a run's `ModelLoader`."""
        return self.start

    def features_of(self, split, model, among="train"):
        if among not in self.by_split:
            whole = self.pool if among == "train" else self.dataset.splits[among]
            extractor = FeatureExtractor(model, self.runtime)
            self.by_split[among] = read_features(extractor, whole, Reporter(), "features")
        whole = self.by_split[among]
        rows, features = whole.split.among(split.names), whole.features
        features = replace(features, last=features.last[rows], earlier=features.earlier[rows])
        return SplitFeatures(split, features, {})

    def head_logits(self, split, model, among="train"):
        features, network = self.features_of(split, model, among).features, model.network
        with torch.no_grad():
            logits = [network.head.fc(features.last), network.intermediate.fc(features.earlier)]
        return HeadLogits(split, torch.stack(logits, 1).numpy())

    def run(self, seed, folder):
        """Return the figures on the val folder of the class whose recall this seed asks for."""
        is_drawn = np.random.default_rng(seed).permutation(len(self.pool)) < self.options.photos
        dataset = replace(self.dataset, splits={"train": self.pool.where(is_drawn)})
        label = seed % len(dataset.classes)
        settings = {"model": self.options.model, "seed": seed, "heads_only": True}
        settings |= {"recall": {dataset.classes[label]: self.options.recall}, "mirror": "none"}
        setup = TrainingSetup(
            dataset, settings, None, self, self.runtime, Reporter(), time.perf_counter()
        )
        trainer = registry.named("classify").torch_side().trainer(setup)
        plan = trainer.plan()
        job = Job(Run(folder), plan.recipe, self.runtime, Reporter(), compiled=False)
        context = ClassifierContext(trainer.scheme, plan.splits, job)

        model = finetune.with_new_heads(plan.start, context)
        train = self.features_of(plan.splits.train, model)
        out_of_fold = heads.fit_heads(model, train, context)
        held_out = plan.splits.held_out.get("val", train.split.where(train.split.labels < 0))
        frozen = Candidate(HEAD_PHASE, model, self.head_logits(held_out, model))
        stages = finetune.with_out_of_fold(frozen, train.split, out_of_fold, context)
        selected = selection.select(stages, context)

        new = self.head_logits(self.dataset.splits["val"], model, among="val")
        logits = selection.blend_heads(new.logits, selected.blend)
        rows = context.scheme.rows(selected.card, logits, new.split.labels)
        return context.scheme.evaluate(selected.card, "val", new.split, rows).per_class[label]


def measure(photos, options, runtime):
    trials, scores = Trials(photos, options, runtime), []
    print_headings("set", "seed", "class", "recall", "specificity")
    for seed in range(options.seeds):
        try:
            with tempfile.TemporaryDirectory() as folder:
                score = trials.run(seed, folder)
        except ResnetkitError as error:  # which counts as a recall that did not hold
            print(f"{photos.name}, seed {seed}: {error}")
            continue
        print_row(photos.name, seed, score.label, f"{score.recall:.3f}", f"{score.specificity:.3f}")
        scores.append(score)
    held = sum(score.recall >= options.enough for score in scores)
    print(
        f"\n{photos.name}: {held} of {options.seeds} reach {options.enough}. Mean recall "
        f"{statistics.fmean(score.recall for score in scores):.3f}, mean specificity "
        f"{statistics.fmean(score.specificity for score in scores):.3f}.\n"
    )


def main():
    parser = parser_for(__doc__)
    parser.add_argument(
        "sets", nargs="+", type=Path, help="sets with train and val folders of class folders"
    )
    parser.add_argument("--photos", type=int, default=150, help="to train on")
    parser.add_argument("--pool", type=int, help="draw them from only so many, to save time")
    parser.add_argument("--recall", type=float, default=0.95)
    parser.add_argument("--enough", type=float, default=0.9, help="the recall that counts as held")
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--model", default="resnet50_clip")
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    hardware = Hardware.checked(None, None, options.threads, None)
    runtime = choosing.start_runtime(hardware, Reporter(), training=True)
    with runtime.applied():
        for photos in options.sets:
            measure(photos, options, runtime)


if __name__ == "__main__":
    main()
