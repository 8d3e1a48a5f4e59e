"""`resnet train` on several sets of photos, beside fastai and a frozen DINOv2.

A set has `train` and `val` folders of class folders. Each of PHOTOS is a set, or a folder that
holds the usual four.
"""

import itertools
import random
import shutil
import statistics
import tempfile
from pathlib import Path

import photo_peers
from common import measured, parser_for, print_headings, print_row, train

USUAL_SETS = ("clothing", "coffee_leaf", "grocery", "trashnet")


def sets_in(folder):
    sets = [folder] if (folder / "train").is_dir() else [folder / name for name in USUAL_SETS]
    for photos in sets:
        for split in ("train", "val"):
            if not (photos / split).is_dir():
                raise SystemExit(f"There is no folder {photos / split}.")
    return sets


def with_few_photos(photos, shots, target):
    """Copy the set to `target` with only `shots` training photos of each class."""
    shutil.copytree(photos / "val", target / "val")
    for folder in sorted((photos / "train").iterdir()):
        files = sorted(folder.iterdir())
        (target / "train" / folder.name).mkdir(parents=True)
        for file in random.Random(0).sample(files, min(shots, len(files))):
            shutil.copy(file, target / "train" / folder.name)
    return target


def runs_on(photos, options, scratch):
    """Yield each contestant's name with a result. Ours and its frozen head have one a seed."""
    minutes = ["--minutes", options.minutes] if options.minutes else []
    for seed in range(options.seeds):
        result = train(photos, scratch / f"{photos.name}-{seed}", "--seed", seed, *minutes)
        yield "resnet train", result
        yield "its frozen head", {"top1": result["stages"]["head"]}
    for peer in options.peers:
        yield peer, measured(photo_peers.__file__, peer, photos)


def print_summary(name, runs_by_set):
    """Print the mean accuracy on each set and over all, the total time and the peak memory."""
    accuracies = [mean_of("top1", runs) for runs in runs_by_set]
    accuracies.append(statistics.fmean(accuracies))
    all_runs = list(itertools.chain.from_iterable(runs_by_set))
    time = memory = ""
    if "seconds" in all_runs[0]:
        time = f"{sum(mean_of('seconds', runs) for runs in runs_by_set):.0f} s"
        memory = f"{max(run['peak_gb'] for run in all_runs):.1f} GB"
    print_row(name, *(f"{accuracy:.1%}" for accuracy in accuracies), time, memory)


def mean_of(key, runs):
    return statistics.fmean(run[key] for run in runs)


def main():
    parser = parser_for(__doc__)
    parser.add_argument("photos", nargs="+", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--minutes", type=float, help="passed on to resnet train")
    parser.add_argument("--shots", type=int, help="train on this many photos of each class")
    parser.add_argument(
        "--peers", nargs="*", choices=photo_peers.PEERS, default=list(photo_peers.PEERS)
    )
    options = parser.parse_args()
    sets = []
    for folder in options.photos:
        sets += sets_in(folder)
    results = {}  # by contestant, then by set
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        if options.shots:
            sets = [with_few_photos(path, options.shots, scratch / path.name) for path in sets]
        for photos in sets:
            for name, result in runs_on(photos, options, scratch):
                results.setdefault(name, {}).setdefault(photos, []).append(result)
                seconds = f" in {result['seconds']:.0f} s" if "seconds" in result else ""
                print(f"{photos.name}, {name}: {result['top1']:.2%}{seconds}", flush=True)
    print()
    print_headings("", *(photos.name for photos in sets), "mean", "time", "peak memory")
    for name, by_set in results.items():
        print_summary(name, list(by_set.values()))


if __name__ == "__main__":
    main()
