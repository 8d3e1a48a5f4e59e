"""How quickly `resnet label` answers with many photos.

The photos are copies of one tiny file, and their cached features are random, so this times all but
the network.
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import httpx
import numpy as np
from common import parser_for, running_server
from PIL import Image

from resnetkit import runtime
from resnetkit.config.hardware import Hardware
from resnetkit.core.progress import Reporter
from resnetkit.labelling.decisions import locked_folder
from resnetkit.labelling.features import FeatureFile, FrozenNetwork
from resnetkit.labelling.photos import Photos
from resnetkit.workflows.models import load_classifier_for_features

CLASSES = 20
FEW_LABELS = 300
CHUNK = 2500  # photos whose features are written at once


def prepare(root, count, cached):
    """Write the photos, and features for the first `cached` of them. Return their names."""
    Image.new("RGB", (8, 8)).save(root / "one.png")
    content = (root / "one.png").read_bytes()
    for number in range(count):
        folder = root / "photos" / str(number // 1000)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.png").write_bytes(content)
    photos = Photos(root / "photos", Reporter())

    model = load_classifier_for_features("resnet50_clip_gap", Reporter())
    network = FrozenNetwork(model, runtime.start(Hardware(backend="torch")))
    features = np.random.default_rng(0).random((CHUNK, network.width))
    cached_names = photos.names[:cached]
    with locked_folder(root / "labels.csv") as folder:
        cache = FeatureFile(folder, network.digest, network.width, 0)
        for start in range(0, cached, CHUNK):
            keys = [photos.key(name) for name in cached_names[start : start + CHUNK]]
            cache.add(keys, [False] * len(keys), features[: len(keys)], np.empty((len(keys), 0)))
    return photos.names


def write_labels(root, names):
    rows = [f"photos/{name},{number % CLASSES}\n" for number, name in enumerate(names)]
    (root / "labels.csv").write_text("image,label\n" + "".join(rows))


def time_decisions(client):
    """Describe the median time of a decision, and of the refit and the next grid after it."""
    decision_ms, grid_ms = [], []
    grid = client.post("/grid", json={})
    for _ in range(3):
        card = grid.json()["grid"]["cards"][0]
        change = {"name": card["name"], "was": card["mark"], "now": {"label": "0"}}
        decision = client.post("/decisions", json={"changes": [change]}).raise_for_status()
        grid = client.post("/grid", json={}).raise_for_status()
        decision_ms.append(1000 * decision.elapsed.total_seconds())
        grid_ms.append(1000 * grid.elapsed.total_seconds())
    return (
        f"a decision {statistics.median(decision_ms):.0f} ms, "
        f"a refit and the next grid {statistics.median(grid_ms):.0f} ms"
    )


def measure(root, names, cached, threads):
    write_labels(root, names[:FEW_LABELS])
    command = [sys.executable, "-m", "resnetkit", "label", root / "photos"]
    command += ["--out", root / "labels.csv"]
    if threads:
        command += ["--threads", threads]
    started = time.perf_counter()
    with (
        running_server(command, "Label at") as (server, address),
        httpx.Client(base_url=address, timeout=600, trust_env=False) as client,
    ):
        client.post("/grid", json={}).raise_for_status()
        seconds = time.perf_counter() - started
        print(f"The first grid of {len(names):,} photos: {seconds:.1f} s after the command")
        while client.post("/summary", json={"names": []}).json()["summary"]["ready"] < cached:
            time.sleep(0.5)
        print(f"{cached:,} cached features in use: {time.perf_counter() - started:.1f} s")
        for count in (FEW_LABELS, len(names) * 9 // 10):
            write_labels(root, names[:count])
            print(f"With {count:,} labels: {time_decisions(client)}")
        print(f"Memory: {server.memory_info().rss / 1e9:.1f} GB")
    server.wait()


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--photos", type=int, default=50_000)
    parser.add_argument(
        "--missing", type=int, default=0, help="photos whose features are computed meanwhile"
    )
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    cached = options.photos - options.missing
    with tempfile.TemporaryDirectory() as folder:
        names = prepare(Path(folder), options.photos, cached)
        measure(Path(folder), names, cached, options.threads)


if __name__ == "__main__":
    main()
