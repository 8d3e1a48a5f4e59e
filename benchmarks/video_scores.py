"""Whether a detector that is trained on frames of ten videos reports the score that it has on new videos.

Each video pans across one photo of BOXES, whose boxes move along. The new videos pan across other photos.

    python benchmarks/video_scores.py bccd
"""

import argparse
import csv
import tempfile
from pathlib import Path

import numpy as np

import resnetkit
from resnetkit.core.progress import Reporter
from resnetkit.data.readers.layouts import open_dataset

WINDOW = 0.75  # of the photo's sides
LEAST_VISIBLE = 0.5  # of an object, for it to be labelled


def write_videos(dataset, photos, frames, folder, rng):
    folder.mkdir()
    split, rows = dataset.splits["train"], [("image", "x1", "y1", "x2", "y2", "label")]
    for position in photos:
        photo, objects = split.image(position), split.objects[split.names[position]]
        size = np.array(photo.size)
        for corner in np.linspace(*rng.uniform(0, 1 - WINDOW, (2, 2)), frames) * size:
            window, name = (
                np.r_[corner, corner + WINDOW * size].round(),
                f"{rng.integers(10**12)}.jpg",
            )
            photo.crop(tuple(window)).save(folder / name, quality=90)
            boxes = objects.boxes.clip(np.tile(window[:2], 2), np.tile(window[2:], 2)) - np.tile(
                window[:2], 2
            )
            areas, whole = ((own[:, 2:] - own[:, :2]).prod(1) for own in (boxes, objects.boxes))
            for row in np.flatnonzero(areas > LEAST_VISIBLE * whole):
                rows.append((name, *boxes[row], dataset.classes[objects.labels[row]]))
    with (folder / "boxes.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return folder


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("boxes", help="a data set of boxes")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--set", action="append")
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    dataset = open_dataset(options.boxes, Reporter())
    for seed in range(options.seeds):
        rng = np.random.default_rng(seed)
        photos = rng.permutation(len(dataset.splits["train"]))
        with tempfile.TemporaryDirectory() as folder:
            videos = write_videos(dataset, photos[:10], 20, Path(folder, "videos"), rng)
            new_videos = write_videos(dataset, photos[10:60], 2, Path(folder, "new"), rng)
            settings = {
                "steps": options.steps,
                "set": options.set,
                "seed": seed,
                "threads": options.threads,
            }
            result = resnetkit.train(videos, out=Path(folder, "run"), **settings)
            on_new = resnetkit.eval(result.run, new_videos, threads=options.threads).map50
        print(
            f"seed {seed}: mAP@.5 {result.map50:.3f} on {result.images} frames in {result.groups} groups, "
            f"and {on_new:.3f} on new videos",
            flush=True,
        )


if __name__ == "__main__":
    main()
