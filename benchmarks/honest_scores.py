"""Whether the interval holds the truth when each product was photographed several times.

Each product is one photo from PHOTOS, and its shots are cropped, turned and relit copies. Its label is arbitrary, so no
model can be right on more than half of new products.

    python benchmarks/honest_scores.py clothing
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from common import photos_of
from PIL import Image, ImageEnhance

import resnetkit

GROUP = r"product\d+"
WAYS = {"none": {}, "folds": {"folds": 5}, "group": {"group": GROUP}}


def shot(photo, rng):
    turned = photo.rotate(rng.uniform(-12, 12), Image.Resampling.BICUBIC)
    share = rng.uniform(0.7, 0.85)
    corner = rng.uniform(0.05, 0.95 - share, 2) * photo.size
    cropped = turned.crop((*corner, *(corner + share * np.array(photo.size))))
    return ImageEnhance.Brightness(cropped).enhance(rng.uniform(0.8, 1.2))


def products(photos, folder, seed, count=40, shots=4):
    rng = np.random.default_rng(seed)
    for number, file in enumerate(rng.choice(photos, count, replace=False)):
        photo, label = Image.open(file).convert("RGB"), folder / "ab"[number % 2]
        label.mkdir(parents=True, exist_ok=True)
        for take in range(shots):
            shot(photo, rng).save(label / f"product{number}_{take}.jpg", quality=90)
    return folder


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("photos", help="class folders of photos")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument(
        "--ways", nargs="+", choices=list(WAYS), default=["none", "folds"], help="the flags to try"
    )
    parser.add_argument("--threads", type=int)
    parser.add_argument("--model")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--set", action="append")
    options = parser.parse_args()
    results = {way: [] for way in options.ways}
    for seed in range(options.seeds):
        with tempfile.TemporaryDirectory() as folder:
            data = products(photos_of(options.photos), Path(folder, "products"), seed)
            for way in options.ways:
                settings = {
                    "model": options.model,
                    "steps": options.steps,
                    "set": options.set,
                    "seed": seed,
                }
                result = resnetkit.train(
                    data, out=Path(folder, way), threads=options.threads, **settings, **WAYS[way]
                )
                results[way].append(result)
                low, high = result.interval
                print(
                    f"seed {seed}, {way}: {result.top1:.1%} ({low:.1%} to {high:.1%})", flush=True
                )
    for way, own in results.items():
        held = sum(one.interval[0] <= 0.5 <= one.interval[1] for one in own)
        mean, width = (
            np.mean([one.top1 for one in own]),
            np.mean([np.ptp(one.interval) for one in own]),
        )
        print(
            f"{way}: mean accuracy {mean:.1%}; the interval is {100 * width:.0f} points wide, and holds 50% in {held} "
            f"of {len(own)}"
        )


if __name__ == "__main__":
    main()
