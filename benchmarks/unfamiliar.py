"""How many photos a model marks as unfamiliar: of its own kind, and of other kinds.

The model is trained on PHOTOS/train alone, so PHOTOS/val plays no part in setting the threshold.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import resnetkit


def main():
    parser = argparse.ArgumentParser(description=__doc__)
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
    train, folders, threads = (
        options.photos / "train",
        [options.photos / "val", *options.others],
        options.threads,
    )
    with tempfile.TemporaryDirectory() as scratch:
        run = options.run or Path(scratch, "run")
        models = {"model": resnetkit.train(train, out=run, resume=True, threads=threads).run}
        for kind in options.exports:
            out = Path(scratch, f"{kind}.onnx")
            models[f"{kind} export"] = resnetkit.export(
                run, out=out, int8=kind == "int8", data=train, threads=threads
            ).out
        print(
            f"| marked as unfamiliar | {' | '.join(map(str, folders))} |\n"
            + "|---" * (len(folders) + 1)
            + "|"
        )
        for name, model in models.items():
            answers = (
                resnetkit.predict(model, folder, threads=threads).predictions for folder in folders
            )
            shares = (
                statistics.fmean(one.unfamiliar for one in own if not one.error) for own in answers
            )
            print(f"| {name} | {' | '.join(f'{share:.1%}' for share in shares)} |", flush=True)


if __name__ == "__main__":
    main()
