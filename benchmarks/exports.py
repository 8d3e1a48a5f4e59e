"""`predict` with an int8 ResNet-50, beside the stock script and the same file under ONNX Runtime and OpenVINO alone."""

import argparse
import statistics
import tempfile
from pathlib import Path

from common import photos_of, resized
from speed import CAMERA_PIXELS, IMAGENET_PIXELS, race, spread

CONTESTANTS = ("stock", "onnxruntime", "openvino", "ours")

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("export", help="ResNet-50, as `resnet export --int8` writes it")
    parser.add_argument("photos", help="class folders of JPEG files")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    print(f"| files | {' | '.join(CONTESTANTS)} | ours/stock |\n" + "|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        for name, pixels, count in (
            ("500 x 375", IMAGENET_PIXELS, 500),
            ("12 megapixels", CAMERA_PIXELS, 32),
        ):
            data = resized(photos_of(options.photos, count), Path(scratch, name), pixels)
            rates = race("predict", data, options.rounds, CONTESTANTS, options.export)
            ratio = statistics.median(rates["ours"]) / statistics.median(rates["stock"])
            print(
                f"| {name} | {' | '.join(map(spread, rates.values()))} | {ratio:.2f} |", flush=True
            )
