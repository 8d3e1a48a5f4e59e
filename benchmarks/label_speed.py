"""How quickly `resnet label` answers with many photos.

The photos are copies of one tiny file, and their cached features are random, so this times all but the network.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import numpy as np
import psutil
from PIL import Image

from resnetkit import runtime
from resnetkit.config.hardware import Hardware
from resnetkit.core.progress import Reporter
from resnetkit.labelling.decisions import locked_folder
from resnetkit.labelling.features import FeatureFile, FrozenNetwork
from resnetkit.labelling.photos import Photos
from resnetkit.workflows.models import load_classifier_for_features

CLASSES = 20


def prepare(root, count, cached):
    """Returns the photos' names. The first `cached` of them have features."""
    Image.new("RGB", (8, 8)).save(root / "one.png")
    for number in range(count):
        (folder := root / "photos" / str(number // 1000)).mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.png").write_bytes((root / "one.png").read_bytes())
    started = runtime.start(Hardware.checked(None, None, None, "torch"))
    network = FrozenNetwork(load_classifier_for_features("resnet50_clip_gap", Reporter()), started)
    photos, rows = (
        Photos(root / "photos", Reporter()),
        np.random.default_rng(0).random((2500, network.width)),
    )
    with locked_folder(root / "labels.csv") as folder:
        cache = FeatureFile(folder, network.digest, network.width, 0)
        for start in range(0, cached, len(rows)):
            keys = [
                photos.key(name) for name in photos.names[start : min(cached, start + len(rows))]
            ]
            cache.add(keys, [False] * len(keys), rows[: len(keys)], np.empty((len(keys), 0)))
    return photos.names


def rounds(client):
    """The median milliseconds of a decision, and of the refit and the next grid after it."""
    decisions, grids, (card, *_) = [], [], client.post("/grid", json={}).json()["grid"]["cards"]
    for _ in range(3):
        change = {"name": card["name"], "was": card["mark"], "now": {"label": "0"}}
        decisions.append(
            client.post("/decisions", json={"changes": [change]}).raise_for_status().elapsed
        )
        response = client.post("/grid", json={}).raise_for_status()
        grids.append(response.elapsed)
        card = response.json()["grid"]["cards"][0]
    times = (
        1000 * statistics.median(one.total_seconds() for one in own) for own in (decisions, grids)
    )
    return "a decision {:.0f} ms, a refit and the next grid {:.0f} ms".format(*times)


def measure(root, names, cached, threads):
    def label(count):
        rows = (f"photos/{name},{number % CLASSES}\n" for number, name in enumerate(names[:count]))
        (root / "labels.csv").write_text("image,label\n" + "".join(rows))

    label(300)
    command = [
        "-m",
        "resnetkit",
        "label",
        root / "photos",
        "--out",
        root / "labels.csv",
        "--port",
        0,
        *threads,
    ]
    started = time.perf_counter()
    server = psutil.Popen([sys.executable, *map(str, command)], stderr=subprocess.PIPE, text=True)
    try:
        address = next(line for line in server.stderr if "Label at" in line).split()[-1]
        with httpx.Client(base_url=address, timeout=600, trust_env=False) as client:
            client.post("/grid", json={}).raise_for_status()
            print(
                f"The first grid of {len(names):,} photos: {time.perf_counter() - started:.1f} s after the command"
            )
            while client.post("/summary", json={"names": []}).json()["summary"]["ready"] < cached:
                time.sleep(0.5)
            print(f"{cached:,} cached features in use: {time.perf_counter() - started:.1f} s")
            for count in (300, len(names) * 9 // 10):
                label(count)
                print(f"With {count:,} labels: {rounds(client)}")
            print(f"Memory: {server.memory_info().rss / 1e9:.1f} GB")
    finally:
        server.terminate()
        server.wait()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=int, default=50_000)
    parser.add_argument(
        "--missing", type=int, default=0, help="photos whose features are computed meanwhile"
    )
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        cached = arguments.photos - arguments.missing
        names = prepare(Path(folder), arguments.photos, cached)
        measure(
            Path(folder),
            names,
            cached,
            ["--threads", arguments.threads] if arguments.threads else [],
        )
