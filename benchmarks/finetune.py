"""`resnet train` on several sets of photos, beside fastai and a frozen DINOv2.

A set has `train` and `val` folders of class folders. Each of PHOTOS is a set, or a folder that holds the usual four.
"""

import argparse
import random
import shutil
import statistics
import tempfile
from pathlib import Path

import photo_peers
from common import measured, train

USUAL_SETS = ("clothing", "coffee_leaf", "grocery", "trashnet")


def sets_in(folder):
    sets = [folder] if (folder / "train").is_dir() else [folder / name for name in USUAL_SETS]
    if missing := [
        str(one / split) for one in sets for split in ("train", "val") if not (one / split).is_dir()
    ]:
        raise SystemExit(f"There is no folder {missing[0]}.")
    return sets


def with_few_photos(photos, shots, target):
    """A copy of the set with `shots` training photos of each class."""
    shutil.copytree(photos / "val", target / "val")
    for folder in sorted((photos / "train").iterdir()):
        files = sorted(folder.iterdir())
        (target / "train" / folder.name).mkdir(parents=True)
        for file in random.Random(0).sample(files, min(shots, len(files))):
            shutil.copy(file, target / "train" / folder.name)
    return target


def runs_on(photos, options, scratch):
    """Each contestant's name with one of its results. Ours has one for each seed, as has its frozen head."""
    minutes = ["--minutes", options.minutes] if options.minutes else []
    for seed in range(options.seeds):
        result = train(photos, scratch / f"{photos.name}-{seed}", "--seed", seed, *minutes)
        yield "resnet train", result
        yield "its frozen head", {"top1": result["stages"]["head"]}
    for peer in options.peers:
        yield peer, measured(photo_peers.__file__, peer, photos)


def row(name, by_set):
    """The mean accuracy on each set and over all, the sum of the sets' mean times, and the most memory."""
    scores = [statistics.fmean(run["top1"] for run in runs) for runs in by_set]
    cells = [name, *(f"{score:.1%}" for score in (*scores, statistics.fmean(scores))), "", ""]
    if "seconds" in by_set[0][0]:
        cells[-2] = (
            f"{sum(statistics.fmean(run['seconds'] for run in runs) for runs in by_set):.0f} s"
        )
        cells[-1] = f"{max(run['peak_gb'] for runs in by_set for run in runs):.1f} GB"
    return f"| {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", nargs="+", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--minutes", type=float, help="passed on to resnet train")
    parser.add_argument("--shots", type=int, help="train on this many photos of each class")
    parser.add_argument(
        "--peers", nargs="*", choices=photo_peers.PEERS, default=list(photo_peers.PEERS)
    )
    options = parser.parse_args()
    sets, results = [one for folder in options.photos for one in sets_in(folder)], {}
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        if options.shots:
            sets = [with_few_photos(one, options.shots, scratch / one.name) for one in sets]
        for photos in sets:
            for name, result in runs_on(photos, options, scratch):
                results.setdefault(name, {}).setdefault(photos, []).append(result)
                seconds = f" in {result['seconds']:.0f} s" if "seconds" in result else ""
                print(f"{photos.name}, {name}: {result['top1']:.2%}{seconds}", flush=True)
        print(f"\n| | {' | '.join(one.name for one in sets)} | mean | time | peak memory |")
        print("|---" * (len(sets) + 4) + "|")
        for name, by_set in results.items():
            print(row(name, list(by_set.values())), flush=True)


if __name__ == "__main__":
    main()
