"""Training from a zip, Parquet and WebDataset shards, beside the same images as class folders.

write PHOTOS OUT   writes those forms of class folders, with or without split folders above them
rate PHOTOS        each form's images a second, as a ratio to the folder's in the same run
score PHOTOS       trains on each form, with any flags after `--`, and compares scores and weights
memory             each form's peak memory at 10,000 and 100,000 small images
"""

import io
import json
import math
import shlex
import statistics
import tarfile
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
from common import parser_for, train
from PIL import Image
from safetensors.numpy import load_file

from resnetkit.core.progress import Reporter
from resnetkit.data.opening import open_dataset

IMAGES_IN_A_SHARD = 5000
ROWS_IN_A_GROUP = 100  # as on the Hugging Face hub, for images
# Every image is decoded at each use, as in a large data set. The network is small, so that the time
# of loading shows.
LOADING = shlex.split(
    "--recipe paper --model cifar-resnet8 --batch-size 64 --set augment=crop --set check_limit=0"
)


def write_forms(photos, out):
    """Write the photos in each other form under `out`, and return every form's path."""
    dataset = open_dataset(photos, Reporter())
    forms = {
        "folder": Path(photos),
        "zip": out / "photos.zip",
        "parquet": out / "parquet",
        "shards": out / "shards",
    }
    for folder in (forms["parquet"] / "data", forms["shards"]):
        folder.mkdir(parents=True)
    (forms["shards"] / "classnames.txt").write_text("\n".join(dataset.classes), encoding="utf-8")
    with zipfile.ZipFile(forms["zip"], "w", zipfile.ZIP_DEFLATED) as archive:
        for name, split in dataset.splits.items():
            order = np.random.default_rng(0).permutation(len(split))  # as shards usually are
            shards = np.array_split(order, math.ceil(len(split) / IMAGES_IN_A_SHARD))
            for number, rows in enumerate(shards):
                images = [read(split, row) for row in rows]
                stem = f"{name}-{number:05}-of-{len(shards):05}"
                write_parquet(forms["parquet"] / f"data/{stem}.parquet", images, dataset.classes)
                write_shard(forms["shards"] / f"{stem}.tar", images)
                for path, content, _ in images:
                    archive.writestr(path, content)
    return forms


def read(split, row):
    """Return an image's name, its file's bytes and its label."""
    name = split.names[row]
    with split.source.open(name) as file:
        return name, file.read(), int(split.labels[row])


def write_parquet(path, images, classes):
    features = {"image": {"_type": "Image"}, "label": {"names": classes, "_type": "ClassLabel"}}
    columns = {
        "image": [{"bytes": content, "path": name} for name, content, _ in images],
        "label": [label for *_, label in images],
    }
    table = pyarrow.table(
        columns, metadata={"huggingface": json.dumps({"info": {"features": features}})}
    )
    pyarrow.parquet.write_table(table, path, row_group_size=ROWS_IN_A_GROUP)


def write_shard(path, images):
    with tarfile.open(path, "w") as tar:
        for name, image, label in images:
            label_name = name.rpartition(".")[0] + ".cls"
            for member, content in ((name, image), (label_name, str(label).encode())):
                entry = tarfile.TarInfo(member)
                entry.size = len(content)
                tar.addfile(entry, io.BytesIO(content))


def rate(photos, scratch, steps, trials):
    forms = write_forms(photos, scratch)
    rates = {form: [] for form in forms}
    # The forms take turns, so that a change in the machine's load falls on all.
    for trial in range(trials):
        for form, data in forms.items():
            result = train(data, scratch / f"{form}-{trial}", *LOADING, "--steps", steps)
            rates[form].append(result["images_per_second"])
    for form in forms:
        median = statistics.median(rates[form])
        ratio = statistics.median(np.divide(rates[form], rates["folder"]))
        print(f"{form:8} {median:7.1f} images a second, {ratio:.2f} of the folder's")


def score(photos, scratch, options):
    for form, data in write_forms(photos, scratch).items():
        result = train(data, scratch / f"run-{form}", *options)
        weights = load_file(scratch / f"run-{form}/model.safetensors")
        expected = load_file(scratch / "run-folder/model.safetensors")
        same = all(np.array_equal(weights[key], expected[key]) for key in expected)
        verdict = "the same" if same else "other"
        print(f"{form:8} top-1 {result['top1']:.4f}, {verdict} weights as the folder's")


def memory(scratch, counts):
    generator = np.random.default_rng(0)
    for count in counts:
        folder = scratch / str(count)
        for index in range(count + 100):
            split = "train" if index < count else "val"
            path = folder / f"photos/{split}/class{index % 10}/{index:06}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(generator.integers(0, 256, (64, 64, 3), dtype=np.uint8)).save(path)
        for form, data in write_forms(folder / "photos", folder).items():
            result = train(data, folder / f"run-{form}", *LOADING, "--steps", 30)
            megabytes, seconds = 1000 * result["peak_gb"], result["seconds"]
            print(f"{count:7,} images, {form:8} {megabytes:4.0f} MB, {seconds:.0f} s", flush=True)


def main():
    parser = parser_for(__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    parsers = {name: commands.add_parser(name) for name in ("write", "rate", "score", "memory")}
    for name in ("write", "rate", "score"):
        parsers[name].add_argument("photos")
    parsers["write"].add_argument("out", type=Path)
    parsers["rate"].add_argument("--steps", type=int, default=150)
    parsers["rate"].add_argument("--trials", type=int, default=3)
    parsers["score"].add_argument("options", nargs="*")
    parsers["memory"].add_argument("--counts", type=int, nargs="+", default=[10_000, 100_000])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.command == "write":
            print(*write_forms(arguments.photos, arguments.out).values(), sep="\n")
        elif arguments.command == "rate":
            rate(arguments.photos, Path(scratch), arguments.steps, arguments.trials)
        elif arguments.command == "score":
            score(arguments.photos, Path(scratch), arguments.options)
        else:
            memory(Path(scratch), arguments.counts)


if __name__ == "__main__":
    main()
