"""How many photos a model marks as unfamiliar: of its own kind, and of other kinds.

The model is trained on PHOTOS/train alone, so PHOTOS/val plays no part in setting the threshold.
"""

import statistics
import tempfile
from pathlib import Path

from common import parser_for, print_headings, print_row

import resnetkit


def unfamiliar_fraction(model, folder, threads):
    predictions = resnetkit.predict(model, folder, threads=threads).predictions
    marks = [prediction.unfamiliar for prediction in predictions if not prediction.error]
    return statistics.fmean(marks)


def main():
    parser = parser_for(__doc__)
    parser.add_argument(
        "photos", type=Path, help="a folder with train and val folders of class folders"
    )
    parser.add_argument(
        "others", nargs="+", type=Path, help="folders of photos that are of none of those classes"
    )
    parser.add_argument(
        "--run", type=Path, help="keep the run in this folder, or use the one that is there"
    )
    parser.add_argument("--exports", nargs="*", choices=["fp32", "int8"], default=[])
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    train = options.photos / "train"
    folders = [options.photos / "val", *options.others]
    threads = options.threads
    with tempfile.TemporaryDirectory() as scratch:
        run = options.run or Path(scratch, "run")
        resnetkit.train(train, out=run, resume=True, threads=threads)
        models = {"model": run}
        for kind in options.exports:
            out = Path(scratch, f"{kind}.onnx")
            resnetkit.export(run, out=out, int8=kind == "int8", data=train, threads=threads)
            models[f"{kind} export"] = out
        print_headings("marked as unfamiliar", *folders)
        for name, model in models.items():
            fractions = [unfamiliar_fraction(model, folder, threads) for folder in folders]
            print_row(name, *(f"{fraction:.1%}" for fraction in fractions))


if __name__ == "__main__":
    main()
