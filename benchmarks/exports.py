"""`predict` with an int8 ResNet-50, beside the stock script and the bare runtimes on that file."""

import statistics
import tempfile
from pathlib import Path

from common import (
    CAMERA_PIXELS,
    IMAGENET_PIXELS,
    median_and_range,
    parser_for,
    photos_of,
    print_headings,
    print_row,
    resized,
)
from speed import race

CONTESTANTS = ("stock", "onnxruntime", "openvino", "ours")
# The pixels of each row's photos, and how many there are.
ROWS = {"500 x 375": (IMAGENET_PIXELS, 500), "12 megapixels": (CAMERA_PIXELS, 32)}


def main():
    parser = parser_for(__doc__)
    parser.add_argument("export", help="ResNet-50, as `resnet export --int8` writes it")
    parser.add_argument("photos", help="class folders of JPEG files")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    print_headings("files", *CONTESTANTS, "ours/stock")
    with tempfile.TemporaryDirectory() as scratch:
        for name, (pixels, count) in ROWS.items():
            data = resized(photos_of(options.photos, count), Path(scratch, name), pixels)
            rates = race("predict", data, options.rounds, CONTESTANTS, options.export)
            ratio = statistics.median(rates["ours"]) / statistics.median(rates["stock"])
            print_row(name, *map(median_and_range, rates.values()), f"{ratio:.2f}")


if __name__ == "__main__":
    main()
