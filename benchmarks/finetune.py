"""`resnet train PHOTOS` with no flags beside fastai's `fine_tune(3)` with ResNet-18, and the label errors it finds.

PHOTOS has `train` and `val` folders of class folders.
"""

import argparse
import json
import random
import shutil
import statistics
import tempfile
from pathlib import Path

from common import measured, photos_of, train

SWAPPED = 0.05


def fastai(photos):
    """fastai's own tutorial, on the same ResNet-18 weights that `--model resnet18` takes."""
    from fastai.vision.all import ImageDataLoaders, Resize, accuracy, aug_transforms, set_seed, vision_learner

    set_seed(0)
    loaders = ImageDataLoaders.from_folder(photos, valid="val", item_tfms=Resize(224), batch_tfms=aug_transforms())
    learner = vision_learner(loaders, "resnet18.a1_in1k", metrics=accuracy)
    with learner.no_bar(), learner.no_logging():
        learner.fine_tune(3)
    print(json.dumps({"top1": float(learner.recorder.values[-1][-1])}))


def swapped_labels_found(photos, scratch):
    files, generator = photos_of(photos), random.Random(0)
    classes = sorted({file.parent.name for file in files})
    swapped, names = set(generator.sample(files, round(SWAPPED * len(files)))), set()
    shutil.copytree(Path(photos, "val"), scratch / "swapped/val")
    for file in files:
        label = generator.choice([c for c in classes if c != file.parent.name]) if file in swapped else file.parent.name
        name = f"train/{label}/{file.parent.name}-{file.name}"
        (scratch / "swapped" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, scratch / "swapped" / name)
        names |= {name} if file in swapped else set()
    # The list comes from the first stage, so the second can be cut short.
    listed = train(scratch / "swapped", scratch / "swapped-run", "--steps", 1)["label_errors"][: len(names)]
    return sum(doubt["path"] in names for doubt in listed), len(names)


def line(name, result):
    return f"{name}: {result['top1']:.2%} in {result['seconds']:.0f} s and {result['peak_gb']:.2f} GB"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos")
    parser.add_argument("--as-fastai", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_fastai:
        fastai(options.photos)
        return
    with tempfile.TemporaryDirectory() as scratch:
        peer = measured(__file__, options.photos, "--as-fastai")
        print(line("fastai", peer), flush=True)
        runs = []
        for seed in range(3):
            runs.append(train(options.photos, Path(scratch, str(seed)), "--seed", seed))
            print(line(f"seed {seed}", runs[-1]), runs[-1]["stages"], flush=True)
        top1, seconds = (statistics.fmean(run[key] for run in runs) for key in ("top1", "seconds"))
        print(f"mean: {top1:.2%} in {seconds:.0f} s, {seconds / peer['seconds']:.2f} of fastai's time", flush=True)
        found, count = swapped_labels_found(options.photos, Path(scratch))
        print(f"The first {count} likely label errors hold {found} of the {count} swapped labels: {found / count:.0%}")


if __name__ == "__main__":
    main()
