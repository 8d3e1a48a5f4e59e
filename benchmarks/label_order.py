"""How many labels `resnet label` saves, and whether its estimate of accuracy holds. The true labels do the answering.

DATA has class folders under train/ and val/. The training photos are labelled in the page's own order, spot checks
included. A head is then fitted to that table and scored on the validation photos. Each seed shuffles the photos anew.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression

from resnetkit import runtime
from resnetkit.config.hardware import Hardware
from resnetkit.core.progress import Reporter
from resnetkit.data.readers.layouts import open_dataset
from resnetkit.labelling.features import FrozenNetwork
from resnetkit.labelling.ordering import Ordering, PhotoFlags
from resnetkit.labelling.suggestions import NO_LABEL, Embedding, PhotoVectors, SuggestionHead
from resnetkit.workflows.models import load_classifier_for_features

RANDOM, TARGET = 300, 220
COUNTS = np.array([60, 120, *range(160, RANDOM + 1, 10)])


def features_of(data, name, split, arguments):
    kept = arguments.keep / f"{data.name}-{name}-{Path(arguments.model).name}.npy"
    if not kept.exists():
        model = load_classifier_for_features(arguments.model, Reporter())
        network = FrozenNetwork(model, runtime.start(Hardware.checked(None, None, None, None)))
        batches = network.run([split.source.path(image) for image in split.names])
        arguments.keep.mkdir(parents=True, exist_ok=True)
        np.save(kept, np.concatenate([batch.features for batch in batches]).astype(np.float16))
    return np.load(kept)


def state(values, truth, answered):
    """The arguments of a head."""
    labels = np.full(len(values), NO_LABEL)
    labels[answered] = truth[answered]
    vectors = PhotoVectors(
        np.ones(len(values), bool), values, torch.empty(len(values), 0), np.zeros(len(values), bool)
    )
    return vectors, labels, truth.max() + 1, []


def page(values, truth, answered):
    nothing = np.zeros(len(truth), bool)
    return Ordering(
        *state(values, truth, answered),
        PhotoFlags(skipped=nothing, checked=~nothing, unreadable=nothing),
    )


def in_the_pages_order(values, truth):
    answered = []
    while len(answered) < RANDOM:
        answered += page(values, truth, answered).next_grid()[1].tolist()
    return answered


def estimates(values, truth, answered):
    """The page's estimate, leave-one-out on all the labels, the truth, and whether the interval holds it.

    The truth is measured on the spot checks that were never asked for, which are a random sample too.
    """
    now, head = page(values, truth, answered), SuggestionHead(*state(values, truth, answered))
    rest, estimate = np.flatnonzero(now.set_aside & ~now.labelled), now.estimate()
    true = (now.head.scores(rest).argmax(1).numpy() == truth[rest]).mean()
    naive = (
        head.leave_one_out_scores(np.array(answered)).argmax(1).numpy() == truth[answered]
    ).mean()
    return (
        estimate.right / estimate.photos,
        naive,
        true,
        estimate.interval[0] <= true <= estimate.interval[1],
    )


def simulate(data, arguments):
    splits = open_dataset(data, Reporter()).splits
    train, val = (features_of(data, name, splits[name], arguments) for name in ("train", "val"))
    embedding = Embedding(len(train), 0)
    shuffled = np.random.default_rng(0).permutation(len(train)).tolist()
    embedding.add(shuffled, train[shuffled], np.empty((len(train), 0)), np.zeros(len(train), bool))
    values = torch.cat([embedding.vectors.values, embedding.project(torch.from_numpy(val).float())])
    truth, held_out = (
        np.concatenate([splits["train"].labels, splits["val"].labels]),
        np.arange(len(train), len(values)),
    )

    def accuracy(answered):
        return (
            SuggestionHead(*state(values, truth, answered)).scores(held_out).argmax(1).numpy()
            == truth[held_out]
        ).mean()

    def by_another_head(answered):
        return (
            LogisticRegression(C=10, max_iter=500)
            .fit(train[answered], truth[answered])
            .score(val, truth[held_out])
        )

    curves, baselines, others, honesty = [], [], [], []
    for seed in range(arguments.first_seed, arguments.first_seed + arguments.seeds):
        order = np.random.default_rng(seed).permutation(len(train))
        answered = in_the_pages_order(values[order], truth[order])
        curves.append([accuracy(order[answered[:count]]) for count in COUNTS])
        baselines.append([accuracy(order[:count]) for count in (TARGET, RANDOM)])
        others.append([by_another_head(order[answered[:TARGET]]), by_another_head(order[:RANDOM])])
        honesty.append(estimates(values[order], truth[order], answered[:TARGET]))
    curves, baselines = np.array(curves), np.array(baselines)
    (few, many), lead = baselines.mean(0), curves[:, COUNTS == TARGET][:, 0] - baselines[:, 1]
    enough = COUNTS[curves.mean(0) >= many]
    print(f"{data.name}, means of {arguments.seeds} seeds")
    print(f"  random: {few:.1%} with {TARGET} labels, {many:.1%} with {RANDOM}")
    print(
        "  page:",
        ", ".join(
            f"{mean:.1%} with {count}" for count, mean in zip(COUNTS, curves.mean(0), strict=True)
        ),
    )
    print(
        f"  labels that reach {RANDOM} random ones: {enough[0] if len(enough) else f'over {RANDOM}'}"
    )
    error = lead.std(ddof=1) / len(lead) ** 0.5
    print(
        f"  lead with {TARGET}: {100 * lead.mean():+.1f} points, standard error {100 * error:.1f}"
    )
    print("  by a logistic regression: page {:.1%}, random {:.1%}".format(*np.mean(others, 0)))
    shown = "  estimate {:.1%}; from all labels {:.1%}; truth {:.1%}; the interval holds it in {:.0%} of the seeds"
    print(shown.format(*np.mean(honesty, 0)), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="+")
    parser.add_argument("--model", default="resnet50_clip_gap")
    parser.add_argument("--seeds", type=int, default=30)
    parser.add_argument("--first-seed", type=int, default=100)
    parser.add_argument(
        "--keep", type=Path, default=Path("runs/label-features"), help="where features are kept"
    )
    arguments = parser.parse_args()
    for data in arguments.data:
        simulate(data, arguments)
