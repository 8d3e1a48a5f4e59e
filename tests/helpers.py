"""Small generated data, and the command as a user runs it."""

import csv
import json
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, ImageEnhance
from safetensors import safe_open
from safetensors.torch import load_file
from typer.testing import CliRunner

from resnetkit import runtime
from resnetkit.cli.commands import app
from resnetkit.config import architectures
from resnetkit.config.card import Card, Preprocessing
from resnetkit.config.hardware import Hardware
from resnetkit.config.reading import ReadOptions
from resnetkit.config.recipes import RecipeContext
from resnetkit.core.progress import Reporter
from resnetkit.data.dataset import LabelKind, Split
from resnetkit.data.opening import open_dataset
from resnetkit.data.sources.files import Files
from resnetkit.models.network import Network
from resnetkit.tasks.classification import recipes
from resnetkit.weights import file

ROOT = Path(__file__).parents[1]
FIXTURES = ROOT / "tests/fixtures"
COLOURS = [(220, 30, 30), (30, 220, 30), (30, 30, 220), (220, 220, 30), (30, 220, 220)]
CROP = Preprocessing(size=56, resize="crop", scale_to=60)  # a quarter of the paper's size
LABELS = {
    "classify": LabelKind.ONE_CLASS,
    "multilabel": LabelKind.SEVERAL_CLASSES,
    "detect": LabelKind.BOXES,
    "segment": LabelKind.MASKS,
    "semantic": LabelKind.PIXELS,
}
TINY = {"model": "cifar-resnet8", "recipe": "paper"}


def picture(colour, seed, size=(40, 32)):
    """Return an image of a class's colour, under blotches that no other seed has."""
    coarse = np.random.default_rng([colour, seed]).integers(0, 256, (6, 6, 3), dtype=np.uint8)
    texture = Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)
    # The fixtures know these exact pixels, and `Image.blend` rounds otherwise in some releases.
    ground = np.array(COLOURS[colour % len(COLOURS)], np.float32)
    return Image.fromarray((ground + 0.35 * (np.asarray(texture) - ground)).astype(np.uint8))


def shots(image, count, seed=0):
    """Yield near twins of `image`, each cropped, rotated and relit a little."""
    rng = np.random.default_rng(seed)
    for _ in range(count):
        corner = rng.uniform(0.05, 0.15, 2) * image.size
        rotated = image.rotate(rng.uniform(-6, 6), Image.Resampling.BICUBIC)
        cropped = rotated.crop((*corner, *(corner + 0.8 * np.array(image.size))))
        yield ImageEnhance.Brightness(cropped).enhance(rng.uniform(0.9, 1.1))


def blotches(seed, side=96):
    """Return an image that has nothing in common with any other seed's."""
    coarse = np.random.default_rng(seed).integers(0, 256, (8, 8, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((side, side), Image.Resampling.BICUBIC)


def save(image, path, **options):
    """Save an image, making its folder if need be, and return its path."""
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    return path


def save_on_its_side(image, path, **options):
    """Save an image as a phone would: rotated, with the EXIF orientation that sets it upright."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return save(image.transpose(Image.Transpose.ROTATE_90), path, exif=exif, **options)


def class_folders(root, counts, first_seed=0, size=(40, 32)):
    """Write a folder of pictures for each class, and return `root`.

    `counts` maps each class's name to its number of images, or to None to skip its colour.
    """
    for colour, (name, count) in enumerate(counts.items()):
        for seed in range(first_seed, first_seed + (count or 0)):
            save(picture(colour, seed, size), root / name / f"{seed}.png")
    return root


def stored_photos(folder):
    """Copy the photos that the stored runs started on. PNG's bytes vary with Pillow's build."""
    return shutil.copytree(FIXTURES / "photos-1", folder / "data")


def model_file(path, name="cifar-resnet8", preprocessing=CROP, classes="abc", **card_fields):
    """Save a model with random weights, and return its plain forward pass over Pillow images."""
    torch.manual_seed(len(name))
    network = Network(architectures.parse(name), len(classes)).eval()
    card = Card(
        architecture=name, classes=tuple(classes), preprocessing=preprocessing, **card_fields
    )
    file.save(file.Model(card, network), path)
    mean, std = torch.tensor(preprocessing.mean), torch.tensor(preprocessing.std)

    def forward(images):
        pixels = torch.from_numpy(np.array(images)) / 255
        return network(((pixels - mean) / std).permute(0, 3, 1, 2))

    return forward


def on_cpu(precision="fp32", backend="torch"):
    """Return a runtime on the CPU."""
    return runtime.start(Hardware("cpu", precision, None, backend))


def recipe_for(name, model, images=50_000, side=32, classes=10, **settings):
    """Return a classifier's recipe on a CPU, for data like CIFAR-10 unless told otherwise."""
    context = RecipeContext(
        architecture=architectures.parse(model),
        images=images,
        side=side,
        fixed_size=side,
        mirrorable=True,
        accelerated=False,
        device_memory=0,
        classes=classes,
    )
    return recipes.resolve({"name": name, "model": model, **settings}, context)


def labelled(names, labels):
    """Return a split whose images are never read."""
    kind = LabelKind.ONE_CLASS if labels.ndim == 1 else LabelKind.SEVERAL_CLASSES
    return Split(names, labels, Files(Path()), kind)


def read(data, task=None, **options):
    """Return what the readers make of `data`: for each split, each image's labels as text."""
    dataset = open_dataset(data, Reporter(), LABELS.get(task), ReadOptions(**options))
    classes = np.array(dataset.classes)
    splits = {}
    for name, split in dataset.splits.items():
        labels = [classes[label].tolist() for label in split.labels]
        splits[name] = dict(zip(split.names, labels, strict=True))
    return splits


def weights(run):
    """Return a run's tensors as lists, so that `==` compares them exactly."""
    return {key: value.tolist() for key, value in load_file(Path(run, "model.safetensors")).items()}


def trained_on(run):
    """Return the digests of the images that a run's model has learnt."""
    return json.loads(Path(run, "trained-on.json").read_text())


def held_out(run):
    """Return the names of the images that a run made its validation split."""
    return json.loads(Path(run, "validation.json").read_text())


def history(run):
    """Return the lines of a run's metrics.jsonl, without their timings."""
    lines = [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]
    for line in lines:
        line.pop("seconds", None)
    return lines


def text_of(path):
    """Return the content of a UTF-8 file, such as a report."""
    return Path(path).read_text(encoding="utf-8")


def csv_rows(path):
    """Return the rows of a table that `predict --csv` wrote, as dicts."""
    with Path(path).open(encoding="utf-8-sig", newline="") as table:
        return list(csv.DictReader(table))


def stored_card(model):
    """Return the card of a run or a model file, read from its header as any program could."""
    path = Path(model, "model.safetensors") if Path(model).is_dir() else model
    with safe_open(path, "pt") as stored:
        return json.loads(stored.metadata()["resnetkit"])["card"]


def code_blocks(page, language):
    """Return the blocks of code in one language on a Markdown page."""
    return re.findall(rf"```{language}\n(.*?)```", text_of(page), re.DOTALL)


def resnet(*arguments):
    """Run the command in this process. Any traceback fails the test."""
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def as_json(*arguments):
    """Run a command that must succeed, and return its JSON: a list of lines for `predict`."""
    result = resnet(*arguments, "--json")
    assert result.exit_code == 0, result.stderr
    lines = [json.loads(line) for line in result.stdout.splitlines()]
    return lines if arguments[0] == "predict" else lines[0]


def refusal(*arguments):
    """Run a command that must be refused with one message, and return its standard error."""
    result = resnet(*arguments)
    assert (result.exit_code, result.stdout) == (2, ""), result.output
    assert result.stderr.count("Error:") == 1
    return result.stderr


def python(*arguments, **environment):
    """Start Python in a new process."""
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | environment,
    )


def finished(process, status=0):
    """Wait for a process to end with `status`, and return its standard output and error."""
    output, errors = process.communicate(timeout=300)
    assert process.returncode == status, errors
    return output, errors


def torchrun(nodes, processes, *arguments, module="resnetkit"):
    """Start a command under torchrun on loopback, and return a launcher process for each node."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        free_port = server.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--nnodes", nodes, "--nproc-per-node", processes]
    launcher += ["--master-addr", "127.0.0.1", "--master-port", free_port]
    launcher += ["--local-addr", "127.0.0.1"]
    command = ["-m", module, *arguments, "--json"]
    environment = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    return [
        python(*launcher, "--node-rank", node, *command, **environment) for node in range(nodes)
    ]


def result_of(nodes):
    """Wait for the processes of `torchrun`, and return the one JSON result that they print."""
    return json.loads("".join(finished(node)[0] for node in nodes))


class Crash(Exception):
    """Ends a run as a crash would, with no chance to save."""


def stop_at(stage, step):
    """Return a progress callback that raises `Crash` at a step of a stage."""

    def progress(event):
        if (event.stage, event.done) == (stage, step):
            raise Crash

    return progress
