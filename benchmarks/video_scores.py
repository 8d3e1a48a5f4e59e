"""Whether a detector trained on frames of ten videos reports the score that it has on new ones.

Each video pans across one photo of BOXES, whose boxes move along. The new videos pan across other
photos.

    python benchmarks/video_scores.py bccd
"""

import csv
import tempfile
from pathlib import Path

import numpy as np
from common import parser_for

import resnetkit
from resnetkit.core.progress import Reporter
from resnetkit.data.opening import open_dataset

WINDOW = 0.75  # of the photo's sides
MIN_VISIBLE = 0.5  # of an object, for it to be labelled


def areas(boxes):
    return (boxes[:, 2:] - boxes[:, :2]).prod(1)


def write_videos(dataset, photos, frames, folder, rng):
    """Write the frames of a pan across each of `photos`, under random names, with their boxes."""
    folder.mkdir()
    split = dataset.splits["train"]
    rows = [("image", "x1", "y1", "x2", "y2", "label")]
    for index in photos:
        photo = split.image(index)
        objects = split.objects[split.names[index]]
        size = np.array(photo.size)
        start, end = rng.uniform(0, 1 - WINDOW, (2, 2))
        for corner in np.linspace(start, end, frames) * size:
            top_left = corner.round()
            bottom_right = (corner + WINDOW * size).round()
            name = f"{rng.integers(10**12)}.jpg"
            photo.crop((*top_left, *bottom_right)).save(folder / name, quality=90)
            origin = np.tile(top_left, 2)
            boxes = objects.boxes.clip(origin, np.tile(bottom_right, 2)) - origin
            for row in np.flatnonzero(areas(boxes) > MIN_VISIBLE * areas(objects.boxes)):
                rows.append((name, *boxes[row], dataset.classes[objects.labels[row]]))
    with (folder / "boxes.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return folder


def main():
    parser = parser_for(__doc__)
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
            result = resnetkit.train(
                videos,
                out=Path(folder, "run"),
                steps=options.steps,
                set=options.set,
                seed=seed,
                threads=options.threads,
            )
            on_new = resnetkit.eval(result.run, new_videos, threads=options.threads).map50
        print(
            f"seed {seed}: mAP@.5 {result.map50:.3f} on {result.images} frames "
            f"in {result.groups} groups, and {on_new:.3f} on new videos",
            flush=True,
        )


if __name__ == "__main__":
    main()
