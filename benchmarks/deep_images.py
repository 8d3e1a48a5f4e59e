"""Whether photos score as well in deep files as in 8 bits.

    python benchmarks/deep_images.py clothing coffee_leaf grocery trashnet

Each set's train and val folders are turned grey, shrunk, and saved in each of four ways. The deep
files have the precision that shrinking gives. New heads are fitted to a frozen ResNet-18.
"""

import tempfile
from pathlib import Path

import numpy as np
from common import parser_for, print_headings, print_row
from PIL import Image

import resnetkit

# Each way's suffix and type, and the values that stand for black and white.
ENCODINGS = {
    "8-bit": (".png", np.uint8, 0, 255),
    "12-bit": (".png", np.uint16, 0, 4095),
    "narrow 16-bit": (".png", np.uint16, 29_000, 30_500),
    "float": (".tif", np.float32, -40, 25),
}


def write_copies(photos, target, side):
    """Write the set under `target`, in a folder for each encoding."""
    for file in sorted(photos.glob("*/*/*")):
        grey = Image.open(file).convert("L").convert("F")
        fractions = np.asarray(grey.resize((side, side), Image.Resampling.BILINEAR)) / 255
        for name, (suffix, dtype, black, white) in ENCODINGS.items():
            values = black + fractions * (white - black)
            if dtype != np.float32:
                values = values.round()
            path = target / name / file.relative_to(photos).with_suffix(suffix)
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(values.astype(dtype)).save(path, compress_level=1)


def accuracy(data, options):
    result = resnetkit.train(
        data,
        out=data.with_name(f"run {data.name}"),
        model="resnet18",
        set={"heads_only": True, "size": options.side, "mirror": "none", "twins": False},
        threads=options.threads,
    )
    return result.top1


def main():
    parser = parser_for(__doc__)
    parser.add_argument(
        "sets", nargs="+", type=Path, help="sets with train and val folders of class folders"
    )
    parser.add_argument("--side", type=int, default=128, help="of the saved images, in pixels")
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    print_headings("set", *ENCODINGS)
    rows = []
    for photos in options.sets:
        with tempfile.TemporaryDirectory() as scratch:
            write_copies(photos, Path(scratch), options.side)
            rows.append([accuracy(Path(scratch, name), options) for name in ENCODINGS])
        print_row(photos.name, *(f"{score:.1%}" for score in rows[-1]))
    print_row("mean", *(f"{score:.2%}" for score in np.mean(rows, 0)))


if __name__ == "__main__":
    main()
