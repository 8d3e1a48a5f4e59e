"""Whether a model's scores match its accuracy on new photos, after only a few of each class.

    python benchmarks/calibration.py clothing coffee_leaf grocery trashnet

It trains on a few photos a class from each set's train folder, and predicts its val folder.
"""

import shutil
import tempfile
from pathlib import Path

import numpy as np
from common import parser_for

import resnetkit


def few_photos(train, target, count, seed):
    """Copy `count` random photos of each class to `target`, and return that."""
    rng = np.random.default_rng(seed)
    for folder in sorted(train.iterdir()):
        (target / folder.name).mkdir(parents=True)
        for file in rng.permutation(sorted(folder.iterdir()))[:count]:
            shutil.copy(file, target / folder.name)
    return target


def trial(photos, count, folds, options):
    """Return the accuracy that training reports, the one on new photos, and their mean score."""
    with tempfile.TemporaryDirectory() as scratch:
        data = few_photos(photos / "train", Path(scratch, "photos"), count, options.seed)
        result = resnetkit.train(
            data, out=Path(scratch, "run"), folds=folds, seed=options.seed, threads=options.threads
        )
        answers = resnetkit.predict(result.run, photos / "val", threads=options.threads).predictions
    accuracy = np.mean([answer.label == Path(answer.path).parent.name for answer in answers])
    return result.top1, accuracy, np.mean([answer.score for answer in answers])


def describe(reported, accuracy, score):
    return f"reported {reported:.3f}, accuracy {accuracy:.3f}, mean score {score:.3f}"


def main():
    parser = parser_for(__doc__)
    parser.add_argument(
        "sets", nargs="+", type=Path, help="sets with train and val folders of class folders"
    )
    parser.add_argument("--photos", nargs="+", type=int, default=[6, 10], help="of each class")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    for count in options.photos:
        for folds in (None, 5):
            trials = []
            for photos in options.sets:
                trials.append(trial(photos, count, folds, options))
                print(f"  {photos.name}: {describe(*trials[-1])}")
            gap = np.mean([abs(score - accuracy) for _, accuracy, score in trials])
            print(
                f"{count} photos a class, --folds {folds}: {describe(*np.mean(trials, 0))}, "
                f"mean size of a set's gap {gap:.3f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
