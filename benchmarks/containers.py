"""Training from a zip, Parquet and WebDataset shards, beside the same images as class folders.

write PHOTOS OUT   writes those forms of class folders, with or without split folders above them
rate PHOTOS        each form's images a second, as a ratio to the folder's in the same run
score PHOTOS       trains on each form with no flags, or with those after `--`, and compares scores and weights
memory             each form's peak memory at 10,000 and 100,000 small images
"""

import argparse
import io
import json
import statistics
import tarfile
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
from common import train
from PIL import Image
from safetensors.numpy import load_file

from resnetkit.core.progress import Reporter
from resnetkit.data.readers.layouts import open_dataset

IMAGES_IN_A_SHARD, ROWS_IN_A_GROUP = 5000, 100  # the second is the Hugging Face hub's, for images
# Every image is decoded at each use, as in a large data set, and the network is small, so that loading shows.
LOADING = [
    "--recipe",
    "paper",
    "--model",
    "cifar-resnet8",
    "--set",
    "augment=crop",
    "--set",
    "check_limit=0",
]


def write_forms(photos, out):
    """Returns the path of each form."""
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
            shards = np.array_split(order, -(-len(split) // IMAGES_IN_A_SHARD))
            for number, rows in enumerate(shards):
                images = [(split.names[at], read(split, at), int(split.labels[at])) for at in rows]
                stem = f"{name}-{number:05}-of-{len(shards):05}"
                write_parquet(forms["parquet"] / f"data/{stem}.parquet", images, dataset.classes)
                write_shard(forms["shards"] / f"{stem}.tar", images)
                for path, content, _ in images:
                    archive.writestr(path, content)
    return forms


def read(split, row):
    with split.source.open(split.names[row]) as file:
        return file.read()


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
            for member, content in (
                (name, image),
                (name.rpartition(".")[0] + ".cls", b"%d" % label),
            ):
                entry = tarfile.TarInfo(member)
                entry.size = len(content)
                tar.addfile(entry, io.BytesIO(content))


def rate(photos, scratch, steps, trials):
    forms = write_forms(photos, scratch)
    options = [*LOADING, "--steps", steps, "--batch-size", 64]
    rates = {form: [] for form in forms}
    for trial in range(
        trials
    ):  # the forms take turns, so that a change in the machine's load falls on all
        for form, data in forms.items():
            rates[form].append(
                train(data, scratch / f"{form}-{trial}", *options)["images_per_second"]
            )
    for form, own in rates.items():
        ratio = statistics.median(
            one / folder for one, folder in zip(own, rates["folder"], strict=True)
        )
        print(
            f"{form:8} {statistics.median(own):7.1f} images a second, {ratio:.2f} of the folder's"
        )


def score(photos, scratch, options):
    for form, data in write_forms(photos, scratch).items():
        result = train(data, scratch / f"run-{form}", *options)
        own, folder = (
            load_file(scratch / f"run-{name}/model.safetensors") for name in (form, "folder")
        )
        same = all(np.array_equal(own[key], folder[key]) for key in folder)
        print(
            f"{form:8} top-1 {result['top1']:.4f}, {'the same' if same else 'other'} weights as the folder's"
        )


def memory(scratch, counts):
    generator = np.random.default_rng(0)
    for count in counts:
        photos = scratch / f"{count}/photos"
        for index in range(count + 100):
            path = (
                photos / f"{'train' if index < count else 'val'}/class{index % 10}/{index:06}.jpg"
            )
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(generator.integers(0, 256, (64, 64, 3), dtype=np.uint8)).save(path)
        for form, data in write_forms(photos, photos.parent).items():
            result = train(
                data, photos.parent / f"run-{form}", *LOADING, "--steps", 30, "--batch-size", 64
            )
            print(
                f"{count:7,} images, {form:8} {1000 * result['peak_gb']:4.0f} MB, {result['seconds']:.0f} s",
                flush=True,
            )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    parsers = {name: commands.add_parser(name) for name in ("write", "rate", "score", "memory")}
    for name in ("write", "rate", "score"):
        parsers[name].add_argument("photos")
    parsers["write"].add_argument("out", type=Path)
    parsers["rate"].add_argument("--steps", type=int, default=150)
    parsers["rate"].add_argument("--trials", type=int, default=3)
    parsers["score"].add_argument("options", nargs="*")
    parsers["memory"].add_argument("--counts", type=int, nargs="+", default=[10_000, 100_000])
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if given.command == "write":
            print(*write_forms(given.photos, given.out).values(), sep="\n")
        elif given.command == "rate":
            rate(given.photos, Path(scratch), given.steps, given.trials)
        elif given.command == "score":
            score(given.photos, Path(scratch), given.options)
        else:
            memory(Path(scratch), given.counts)


if __name__ == "__main__":
    main()
