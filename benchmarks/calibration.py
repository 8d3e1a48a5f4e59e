"""Whether a model's scores match its accuracy on new photos, when it has had only a few photos of each class.

    python benchmarks/calibration.py clothing coffee_leaf grocery trashnet

It trains on a few photos a class from each set's train folder, and predicts its val folder.
"""

import argparse
import shutil
import tempfile
from pathlib import Path

import numpy as np

import resnetkit


def few_photos(train, target, count, seed):
    rng = np.random.default_rng(seed)
    for folder in sorted(train.iterdir()):
        (target / folder.name).mkdir(parents=True)
        for file in rng.permutation(sorted(folder.iterdir()))[:count]:
            shutil.copy(file, target / folder.name)
    return target


def accuracy_and_score(run, val, threads):
    answers = resnetkit.predict(run, val, threads=threads).predictions
    accuracy = np.mean([answer.label == Path(answer.path).parent.name for answer in answers])
    return accuracy, np.mean([answer.score for answer in answers])


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "sets", nargs="+", type=Path, help="sets with train and val folders of class folders"
    )
    parser.add_argument("--photos", nargs="+", type=int, default=[6, 10], help="of each class")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    for count in options.photos:
        for folds in (None, 5):
            rows = []
            for path in options.sets:
                with tempfile.TemporaryDirectory() as folder:
                    data = few_photos(path / "train", Path(folder, "photos"), count, options.seed)
                    settings = {"folds": folds, "seed": options.seed, "threads": options.threads}
                    result = resnetkit.train(data, out=Path(folder, "run"), **settings)
                    accuracy, score = accuracy_and_score(result.run, path / "val", options.threads)
                rows.append((result.top1, accuracy, score, abs(score - accuracy)))
                print(
                    f"  {path.name}: reported {result.top1:.3f}, accuracy {accuracy:.3f}, mean score {score:.3f}"
                )
            reported, accuracy, score, gap = np.mean(rows, 0)
            print(
                f"{count} photos a class, --folds {folds}: reported {reported:.3f}, accuracy {accuracy:.3f}, "
                f"mean score {score:.3f}, mean size of a set's gap {gap:.3f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
