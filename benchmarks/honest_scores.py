"""Whether the interval holds the truth when each product was photographed several times.

Each product is one photo from PHOTOS, and its shots are cropped, rotated and relit copies. Its
label is arbitrary, so no model can be right on more than half of new products.

    python benchmarks/honest_scores.py clothing
"""

import tempfile
from pathlib import Path

import numpy as np
from common import parser_for, photos_of
from PIL import Image, ImageEnhance

import resnetkit

GROUP = r"product\d+"
WAYS = {"none": {}, "folds": {"folds": 5}, "group": {"group": GROUP}}


def shot(photo, rng):
    rotated = photo.rotate(rng.uniform(-12, 12), Image.Resampling.BICUBIC)
    fraction = rng.uniform(0.7, 0.85)
    corner = rng.uniform(0.05, 0.95 - fraction, 2) * photo.size
    cropped = rotated.crop((*corner, *(corner + fraction * np.array(photo.size))))
    return ImageEnhance.Brightness(cropped).enhance(rng.uniform(0.8, 1.2))


def products(photos, folder, seed, count=40, shots=4):
    rng = np.random.default_rng(seed)
    for number, file in enumerate(rng.choice(photos, count, replace=False)):
        photo = Image.open(file).convert("RGB")
        label = folder / ("b" if number % 2 else "a")
        label.mkdir(parents=True, exist_ok=True)
        for take in range(shots):
            shot(photo, rng).save(label / f"product{number}_{take}.jpg", quality=90)
    return folder


def main():
    parser = parser_for(__doc__)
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
                result = resnetkit.train(
                    data,
                    out=Path(folder, way),
                    model=options.model,
                    steps=options.steps,
                    set=options.set,
                    seed=seed,
                    threads=options.threads,
                    **WAYS[way],
                )
                results[way].append(result)
                low, high = result.interval
                score = f"{result.top1:.1%} ({low:.1%} to {high:.1%})"
                print(f"seed {seed}, {way}: {score}", flush=True)
    for way, runs in results.items():
        accuracy = np.mean([run.top1 for run in runs])
        lows, highs = np.transpose([run.interval for run in runs])
        points = 100 * np.mean(highs - lows)
        covered = np.sum((lows <= 0.5) & (highs >= 0.5))
        print(
            f"{way}: mean accuracy {accuracy:.1%}; the interval is {points:.0f} points wide, "
            f"and holds 50% in {covered} of {len(runs)}"
        )


if __name__ == "__main__":
    main()
