"""How much of the gap to its teacher a small model closes, by learning from unlabelled photos.

    python benchmarks/distilling.py clothing coffee_leaf grocery trashnet --minutes 10

A few photos a class keep their labels, and the rest of the train folder loses them. The val folder
scores every model, and chooses nothing. The student is scored as its int8 export.
"""

import shutil
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
from common import parser_for, photos_of, print_headings, print_row

import resnetkit


def divide(photos, shots, seed, scratch):
    """Copy the training photos to class folders and to one flat folder, and return the two."""
    labelled, unlabelled = scratch / "labelled", scratch / "unlabelled"
    unlabelled.mkdir()
    for number, file in enumerate(np.random.default_rng(seed).permutation(photos_of(photos))):
        folder = labelled / file.parent.name
        folder.mkdir(parents=True, exist_ok=True)
        is_full = len(list(folder.iterdir())) == shots
        shutil.copy(file, (unlabelled if is_full else folder) / f"{number}.jpg")
    return labelled, unlabelled


def measure(photos, options, scratch):
    """Print a set's row, and return the fraction of the gap that its student closes."""
    labelled, unlabelled = divide(photos, options.shots, options.seed, scratch)
    threads = {"threads": options.threads}
    teacher = resnetkit.train(labelled, out=scratch / "teacher", **threads).run
    alone = resnetkit.train(labelled, out=scratch / "alone", model="resnet18", **threads).run
    started = time.process_time()
    student = resnetkit.train(
        labelled,
        out=scratch / "student",
        teacher=teacher,
        unlabelled=unlabelled,
        minutes=options.minutes,
        **threads,
    ).run
    seconds = time.process_time() - started
    export = resnetkit.export(
        student, out=scratch / "small.onnx", int8=True, unlabelled=unlabelled, **threads
    )
    scores = [
        resnetkit.eval(model, photos / "val", **threads).top1
        for model in (alone, teacher, student, export.out)
    ]
    closed = (scores[3] - scores[0]) / (scores[1] - scores[0])
    cells = [f"{score:.1%}" for score in scores]
    print_row(photos.name, *cells, f"{closed:.2f}", f"{export.bytes / 1e6:.1f}", f"{seconds:.0f}")
    return closed


def main():
    parser = parser_for(__doc__)
    parser.add_argument(
        "sets", nargs="+", type=Path, help="sets with train and val folders of class folders"
    )
    parser.add_argument("--shots", type=int, default=10, help="labelled photos a class")
    parser.add_argument("--minutes", type=float, help="for the student")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--keep", type=Path, help="a new folder to keep the runs in")
    options = parser.parse_args()
    print_headings(
        "set", "labels alone", "teacher", "student", "in int8", "gap closed", "MB", "CPU seconds"
    )
    closed = []
    with tempfile.TemporaryDirectory() as temporary:
        for photos in options.sets:
            scratch = Path(options.keep or temporary, photos.name)
            scratch.mkdir(parents=True)
            closed.append(measure(photos, options, scratch))
    print(f"\nOn average {statistics.fmean(closed):.2f} of the gap is closed.")


if __name__ == "__main__":
    main()
