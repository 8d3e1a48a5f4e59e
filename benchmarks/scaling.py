"""How time and memory grow with the size of the photos and with their number."""

import argparse
import json
import os
import shutil
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil
from common import CAMERA_PIXELS, measured, parser_for, photos_of, resized, train

FEW = 120
SMALL_PIXELS = 256 * 340
IMAGENET_FILES = 1_281_167
IMAGENET_CLASSES = 1000
TURNS = 3
MODEL = ("--model", "resnet18")


def larger(photos, scratch):
    """Train on the same photos at two sizes."""
    sizes = {"small": SMALL_PIXELS, "12 MP": CAMERA_PIXELS}
    folders = {
        name: resized(photos_of(photos, FEW), scratch / name, pixels)
        for name, pixels in sizes.items()
    }
    runs = {name: [] for name in sizes}
    for turn in range(TURNS):
        for name, data in folders.items():
            runs[name].append(train(data, scratch / f"{name} run {turn}", *MODEL, "--epochs", 10))
    for name, results in runs.items():
        rate = median(result["images_per_second"] for result in results)
        seconds = median(result["seconds"] for result in results)
        peak = median(result["peak_gb"] for result in results)
        print(
            f"{FEW} photos, {name}: epochs at {rate:.1f} images a second; "
            f"{seconds:.0f} s in all; {peak:.2f} GB"
        )


def more(photos, scratch):
    """Train on a few photos, and on ten times as many."""
    for count in (2 * FEW, 20 * FEW):
        repeated = photos_of(photos, count) * 20  # in case the set has too few
        data = resized(repeated[:count], scratch / str(count), SMALL_PIXELS)
        result = train(data, scratch / f"{count} run", *MODEL, "--epochs", 2)
        print(f"{count:,} photos: {result['seconds']:.0f} s; {result['peak_gb']:.2f} GB")


def listing(photos, scratch):
    """Time the start of a run on as many files as ImageNet has, which are links to one photo."""
    (photo,) = photos_of(photos, 1)
    for number in range(IMAGENET_CLASSES):
        folder = scratch / "many" / f"n{number:08}"
        folder.mkdir(parents=True)
        first = shutil.copy(photo, folder / "first.JPEG")
        for index in range(number + IMAGENET_CLASSES, IMAGENET_FILES, IMAGENET_CLASSES):
            os.link(first, folder / f"n{number:08}_{index}.JPEG")
    result = measured(__file__, scratch, "--first-step")
    print(
        f"{IMAGENET_FILES:,} files: training starts after {result['start']:.0f} s, "
        f"with {result['grown_gb']:.2f} GB more than after the imports, the network included"
    )


def first_step(scratch):
    """Print the time and the memory that a run has taken at its first step, and exit."""
    started = time.perf_counter()
    from resnetkit import train as train_here

    before = psutil.Process().memory_info().rss

    def stop(event):
        if event.stage == "network":
            grown = (psutil.Process().memory_info().rss - before) / 1e9
            print(json.dumps({"start": time.perf_counter() - started, "grown_gb": grown}))
            raise SystemExit

    train_here(
        scratch / "many",
        recipe="paper",
        out=scratch / "many run",
        set={"compile": False},
        progress=stop,
    )


def main():
    parts = {"larger": larger, "more": more, "listing": listing}
    parser = parser_for(__doc__)
    parser.add_argument("photos", type=Path, help="class folders of JPEG files")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--first-step", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.first_step:
        first_step(options.photos)
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.parts:
            parts[name](options.photos, Path(scratch))


if __name__ == "__main__":
    main()
