"""Whether a recall that was asked for holds on new photos, after training on only a few.

    python benchmarks/recall.py coffee_leaf trashnet --model resnet18

Each seed draws photos from a set's train folder, asks for one class's recall, and scores the val
folder. The classes take turns.
"""

import shutil
import statistics
import tempfile
from pathlib import Path

import numpy as np
from common import parser_for, photos_of, print_headings, print_row

import resnetkit


def trial(photos, seed, options):
    """Return the figures on the val folder of the class whose recall this seed asks for."""
    files = np.random.default_rng(seed).permutation(photos_of(photos))[: options.photos]
    classes = sorted({file.parent.name for file in files})
    label = classes[seed % len(classes)]
    with tempfile.TemporaryDirectory() as scratch:
        for file in files:
            folder = Path(scratch, "photos", file.parent.name)
            folder.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, folder)
        try:
            result = resnetkit.train(
                Path(scratch, "photos"),
                out=Path(scratch, "run"),
                model=options.model,
                recall={label: options.recall},
                seed=seed,
                set=options.set,
                threads=options.threads,
            )
        except resnetkit.ResnetkitError as error:
            print(f"{photos.name}, seed {seed}: {error}")
            return None
        scored = resnetkit.eval(result.run, photos / "val", threads=options.threads)
    score = next(score for score in scored.per_class if score.label == label)
    print_row(
        photos.name, seed, label, result.stage, f"{score.recall:.3f}", f"{score.specificity:.3f}"
    )
    return score


def main():
    parser = parser_for(__doc__)
    parser.add_argument(
        "sets", nargs="+", type=Path, help="sets with train and val folders of class folders"
    )
    parser.add_argument("--photos", type=int, default=150, help="to train on")
    parser.add_argument("--recall", type=float, default=0.95)
    parser.add_argument("--enough", type=float, default=0.9, help="the recall that counts as held")
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--model")
    parser.add_argument("--set", action="append", metavar="KEY=VALUE")
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    for photos in options.sets:
        print_headings("set", "seed", "class", "kept", "recall", "specificity")
        trials = [trial(photos, seed, options) for seed in range(options.seeds)]
        scores = [score for score in trials if score]
        held = sum(score.recall >= options.enough for score in scores)
        print(
            f"\n{photos.name}: {held} of {options.seeds} reach {options.enough}. Mean recall "
            f"{statistics.fmean(score.recall for score in scores):.3f}, mean specificity "
            f"{statistics.fmean(score.specificity for score in scores):.3f}.\n"
        )


if __name__ == "__main__":
    main()
