"""Small generated data, and the command as a user runs it."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageEnhance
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
from resnetkit.data.readers.layouts import open_dataset
from resnetkit.data.sources.files import Files
from resnetkit.models.network import Network
from resnetkit.tasks.classification import recipes
from resnetkit.weights import file

FIXTURES = Path(__file__).with_name("fixtures")
COLOURS = [(220, 30, 30), (30, 220, 30), (30, 30, 220), (220, 220, 30), (30, 220, 220)]
CROP = Preprocessing(size=56, resize="crop", scale_to=60)  # a quarter of the paper's size
LABELS = {
    "classify": LabelKind.ONE_CLASS,
    "multilabel": LabelKind.SEVERAL_CLASSES,
    "detect": LabelKind.BOXES,
    "segment": LabelKind.MASKS,
}
TINY = {"model": "cifar-resnet8", "recipe": "paper"}


def picture(colour, seed, size=(40, 32)):
    """A class's colour under blotches that no other seed has."""
    blotches = np.random.default_rng([colour, seed]).integers(0, 256, (6, 6, 3), dtype=np.uint8)
    texture = Image.fromarray(blotches).resize(size, Image.Resampling.BICUBIC)
    return Image.blend(Image.new("RGB", size, COLOURS[colour % len(COLOURS)]), texture, 0.35)


def shots(image, count, seed=0):
    """Views of `image`, each cropped, turned and relit a little."""
    rng = np.random.default_rng(seed)
    for _ in range(count):
        corner = rng.uniform(0.05, 0.15, 2) * image.size
        turned = image.rotate(rng.uniform(-6, 6), Image.Resampling.BICUBIC)
        cropped = turned.crop((*corner, *(corner + 0.8 * np.array(image.size))))
        yield ImageEnhance.Brightness(cropped).enhance(rng.uniform(0.9, 1.1))


def blotches(seed, side=96):
    """A picture that has nothing in common with any other seed's."""
    coarse = np.random.default_rng(seed).integers(0, 256, (8, 8, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((side, side), Image.Resampling.BICUBIC)


def save(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    return path


def class_folders(root, counts, first_seed=0, size=(40, 32)):
    """`counts` maps each class's name to its number of images, or to None to skip its colour."""
    for colour, (name, count) in enumerate(counts.items()):
        for seed in range(first_seed, first_seed + (count or 0)):
            save(picture(colour, seed, size), root / name / f"{seed}.png")
    return root


def model_file(path, name="cifar-resnet8", preprocessing=CROP, classes="abc", **card):
    """Save a model with random weights, and return its plain forward pass over Pillow images."""
    torch.manual_seed(len(name))
    network = Network(architectures.parse(name), len(classes)).eval()
    card = Card(architecture=name, classes=tuple(classes), preprocessing=preprocessing, **card)
    file.save(file.Model(card, network), path)
    mean, std = torch.tensor(preprocessing.mean), torch.tensor(preprocessing.std)
    return lambda images: network(
        ((torch.from_numpy(np.array(images)) / 255 - mean) / std).permute(0, 3, 1, 2)
    )


def on_cpu(precision="fp32", backend="torch"):
    return runtime.start(Hardware("cpu", precision, None, backend))


def recipe_for(name, model, images=50_000, side=32, **given):
    """A classifier's recipe on a CPU, for data like CIFAR-10 unless told otherwise."""
    situation = RecipeContext(architectures.parse(model), images, side, side, True, False, 0)
    return recipes.resolve({"name": name, "model": model, **given}, situation)


def labelled(names, labels):
    """A split whose images are never read."""
    return Split(
        names,
        labels,
        Files(Path()),
        LabelKind.ONE_CLASS if labels.ndim == 1 else LabelKind.SEVERAL_CLASSES,
    )


def read(data, task=None, **options):
    """Each split's names with their labels as text."""
    dataset = open_dataset(data, Reporter(), LABELS.get(task), ReadOptions(**options))
    classes = np.array(dataset.classes)
    return {
        name: {
            image: classes[label].tolist()
            for image, label in zip(split.names, split.labels, strict=True)
        }
        for name, split in dataset.splits.items()
    }


def weights(run):
    return {key: value.tolist() for key, value in load_file(Path(run, "model.safetensors")).items()}


def held_out(run):
    """The images that a run made its validation split."""
    return json.loads(Path(run, "validation.json").read_text())


def history(run):
    """metrics.jsonl without its timings."""
    lines = Path(run, "metrics.jsonl").read_text().splitlines()
    return [
        {key: value for key, value in json.loads(line).items() if key != "seconds"}
        for line in lines
    ]


def resnet(*arguments):
    """The command, in this process. Any traceback fails the test."""
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def as_json(*arguments):
    result = resnet(*arguments, "--json")
    assert result.exit_code == 0, result.stderr
    lines = [json.loads(line) for line in result.stdout.splitlines()]
    return lines if arguments[0] == "predict" else lines[0]


def refusal(*arguments):
    result = resnet(*arguments)
    assert (result.exit_code, result.stdout) == (2, ""), result.output
    assert result.stderr.count("Error:") == 1
    return result.stderr


def python(*arguments, **environment):
    """A process of its own."""
    command, pipe = [sys.executable, *map(str, arguments)], subprocess.PIPE
    return subprocess.Popen(
        command, stdout=pipe, stderr=pipe, text=True, env=os.environ | environment
    )


def finished(process, status=0):
    output, errors = process.communicate(timeout=300)
    assert process.returncode == status, errors
    return output, errors


def torchrun(nodes, processes, *arguments, module="resnetkit"):
    with socket.create_server(("127.0.0.1", 0)) as free:
        where = [
            "--master-addr",
            "127.0.0.1",
            "--master-port",
            free.getsockname()[1],
            "--local-addr",
            "127.0.0.1",
        ]
    launch = [
        "-m",
        "torch.distributed.run",
        *where,
        "--nnodes",
        nodes,
        "--nproc-per-node",
        processes,
    ]
    return [
        python(
            *launch,
            "--node-rank",
            node,
            "-m",
            module,
            *arguments,
            "--json",
            GLOO_SOCKET_IFNAME="lo",
            OMP_NUM_THREADS="1",
        )
        for node in range(nodes)
    ]


def result_of(nodes):
    return json.loads("".join(finished(node)[0] for node in nodes))


def stop_at(stage, step):
    """A progress callback that ends a run as a crash would, with no chance to save."""

    def progress(event):
        if (event.stage, event.done) == (stage, step):
            raise Crash

    return progress


class Crash(Exception):
    pass
