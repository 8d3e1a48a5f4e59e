"""How many labels `resnet label` saves, and whether its estimate of accuracy holds.

DATA has class folders under train/ and val/, and its true labels do the answering. The training
photos are labelled in the page's own order, spot checks included. A head is then fitted to those
labels and scored on the validation photos. Each seed shuffles the photos anew.
"""

from pathlib import Path

import numpy as np
import torch
from common import parser_for
from sklearn.linear_model import LogisticRegression

from resnetkit.backends import choosing
from resnetkit.config.hardware import Hardware
from resnetkit.core.progress import Reporter
from resnetkit.data.opening import open_dataset
from resnetkit.labelling.features import FrozenNetwork
from resnetkit.labelling.ordering import Ordering, PhotoFlags
from resnetkit.labelling.suggestions import NO_LABEL, Embedding, PhotoVectors, SuggestionHead
from resnetkit.workflows.models import load_classifier_for_features

# The question is whether PAGE_LABELS in the page's order are worth RANDOM_LABELS in a random one.
RANDOM_LABELS = 300
PAGE_LABELS = 220
COUNTS = [60, 120, *range(160, RANDOM_LABELS + 1, 10)]  # at which the page's order is scored


def features_of(data, name, split, options):
    """Return a split's features, which are computed only the first time."""
    path = options.keep / f"{data.name}-{name}-{Path(options.model).name}.npy"
    if not path.exists():
        model = load_classifier_for_features(options.model, Reporter())
        network = FrozenNetwork(model, choosing.start_runtime(Hardware()))
        batches = network.run([split.source.path(image) for image in split.names])
        options.keep.mkdir(parents=True, exist_ok=True)
        np.save(path, np.concatenate([batch.features for batch in batches]).astype(np.float16))
    return np.load(path)


def embed(train_features, val_features):
    """Return the page's vectors for the training photos, followed by the validation photos."""
    count = len(train_features)
    embedding = Embedding(count, 0)
    order = np.random.default_rng(0).permutation(count).tolist()
    embedding.add(order, train_features[order], np.empty((count, 0)), np.zeros(count, bool))
    val_vectors = embedding.project(torch.from_numpy(val_features).float())
    return torch.cat([embedding.vectors.values, val_vectors])


class Labeller:
    """Answers the page with the true labels. `answered` is always a list of photos' positions."""

    def __init__(self, vectors, truth):
        self.vectors = vectors
        self.truth = truth

    def head(self, answered):
        return SuggestionHead(*self._state(answered))

    def page(self, answered):
        nothing = np.zeros(len(self.truth), bool)
        flags = PhotoFlags(skipped=nothing, checked=~nothing, unreadable=nothing)
        return Ordering(*self._state(answered), flags)

    def follow_the_page(self):
        """Return the photos in the order that the page asks for them."""
        answered = []
        while len(answered) < RANDOM_LABELS:
            _, photos = self.page(answered).next_grid()
            answered += photos.tolist()
        return answered

    def accuracy(self, scores, photos):
        return (scores.argmax(1).numpy() == self.truth[photos]).mean()

    def estimates(self, answered):
        """Return the page's estimate, leave-one-out on all labels, the truth, and the coverage.

        The truth is measured on the spot checks that were never asked for, which are a random
        sample too. The coverage is whether the page's interval holds it.
        """
        page = self.page(answered)
        estimate = page.estimate()
        unasked = np.flatnonzero(page.set_aside & ~page.labelled)
        truth = self.accuracy(page.head.scores(unasked), unasked)
        left_out = self.head(answered).leave_one_out_scores(np.array(answered))
        low, high = estimate.interval
        covered = low <= truth <= high
        return estimate.right / estimate.photos, self.accuracy(left_out, answered), truth, covered

    def _state(self, answered):
        count = len(self.truth)
        labels = np.full(count, NO_LABEL)
        labels[answered] = self.truth[answered]
        vectors = PhotoVectors(
            np.ones(count, bool), self.vectors, torch.empty(count, 0), np.zeros(count, bool)
        )
        return vectors, labels, self.truth.max() + 1, []


def simulate(data, options):
    splits = open_dataset(data, Reporter()).splits
    train = features_of(data, "train", splits["train"], options)
    val = features_of(data, "val", splits["val"], options)
    vectors = embed(train, val)
    truth = np.concatenate([splits["train"].labels, splits["val"].labels])
    held_out = np.arange(len(train), len(vectors))
    scorer = Labeller(vectors, truth)

    def accuracy(answered):
        return scorer.accuracy(scorer.head(answered).scores(held_out), held_out)

    def logistic_accuracy(answered):
        regression = LogisticRegression(C=10, max_iter=500).fit(train[answered], truth[answered])
        return regression.score(val, truth[held_out])

    # Each has a row for every seed.
    curves, baselines, logistic, estimates = [], [], [], []
    for seed in range(options.first_seed, options.first_seed + options.seeds):
        shuffled = np.random.default_rng(seed).permutation(len(train))
        labeller = Labeller(vectors[shuffled], truth[shuffled])
        answered = labeller.follow_the_page()
        page_order = shuffled[answered]
        curves.append([accuracy(page_order[:count]) for count in COUNTS])
        baselines.append([accuracy(shuffled[:PAGE_LABELS]), accuracy(shuffled[:RANDOM_LABELS])])
        rivals = (page_order[:PAGE_LABELS], shuffled[:RANDOM_LABELS])
        logistic.append([logistic_accuracy(photos) for photos in rivals])
        estimates.append(labeller.estimates(answered[:PAGE_LABELS]))

    print(f"{data.name}, means of {options.seeds} seeds")
    print_savings(np.array(curves), np.array(baselines))
    by_page, by_chance = np.mean(logistic, 0)
    print(f"  by a logistic regression: page {by_page:.1%}, random {by_chance:.1%}")
    estimate, left_out, true_accuracy, coverage = np.mean(estimates, 0)
    print(
        f"  estimate {estimate:.1%}; from all labels {left_out:.1%}; truth {true_accuracy:.1%}; "
        f"the interval holds it in {coverage:.0%} of the seeds",
        flush=True,
    )


def print_savings(curves, baselines):
    with_few, with_many = baselines.mean(0)
    curve = dict(zip(COUNTS, curves.mean(0), strict=True))
    enough = next((count for count in COUNTS if curve[count] >= with_many), f"over {RANDOM_LABELS}")
    leads = 100 * (curves[:, COUNTS.index(PAGE_LABELS)] - baselines[:, 1])
    error = leads.std(ddof=1) / len(leads) ** 0.5
    print(
        f"  random: {with_few:.1%} with {PAGE_LABELS} labels, {with_many:.1%} with {RANDOM_LABELS}"
    )
    print("  page:", ", ".join(f"{mean:.1%} with {count}" for count, mean in curve.items()))
    print(f"  labels that reach {RANDOM_LABELS} random ones: {enough}")
    print(f"  lead with {PAGE_LABELS}: {leads.mean():+.1f} points, standard error {error:.1f}")


def main():
    parser = parser_for(__doc__)
    parser.add_argument("data", type=Path, nargs="+")
    parser.add_argument("--model", default="resnet50_clip_gap")
    parser.add_argument("--seeds", type=int, default=30)
    parser.add_argument("--first-seed", type=int, default=100)
    parser.add_argument(
        "--keep", type=Path, default=Path("runs/label-features"), help="where features are kept"
    )
    options = parser.parse_args()
    for data in options.data:
        simulate(data, options)


if __name__ == "__main__":
    main()
