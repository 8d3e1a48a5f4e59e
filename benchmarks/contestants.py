"""One contestant at one job, in a process of its own, so that no allocator or thread setting is shared.

It works for a few seconds each time a line arrives on standard input, and answers with its images a second.
`speed.py` starts it as: contestants.py JOB CONTESTANT DATA [EXPORT], with any --precision in BENCHMARK_PRECISION.
"""

import itertools
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset, RandomSampler

import resnetkit
from resnetkit.core import host
from resnetkit.runtime import has_bf16
from resnetkit.runtime.device import DTYPES

SLICE_SECONDS, WARM_UP_BATCHES = 4, 3
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
PHOTO_BATCH = 256 if DEVICE.type == "cuda" else 32
PRECISION = os.environ.get("BENCHMARK_PRECISION") or ("bf16" if has_bf16(DEVICE) else "fp32")
WEIGHTS = "timm/resnet50.a1_in1k"
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Stopwatch:
    def __init__(self):
        self.batches, self.images, self.started = 0, 0, 0.0

    def __call__(self, images):
        self.batches += 1
        self.images += images
        if self.batches >= WARM_UP_BATCHES and time.perf_counter() - self.started > SLICE_SECONDS:
            if DEVICE.type == "cuda":
                torch.cuda.synchronize()
            self.report(self.images / (time.perf_counter() - self.started))
            self.images, self.started = 0, time.perf_counter()

    def report(self, rate):
        """Loader processes wait too: otherwise they would work ahead in another contestant's time."""
        loaders = psutil.Process().children()
        for loader in loaders:
            loader.suspend()
        print(rate, flush=True)
        goes_on = sys.stdin.readline()
        for loader in loaders:
            loader.resume()
        if not goes_on:
            raise SystemExit


class CifarBlock(nn.Module):
    """Section 4.2's block as the usual scripts write it."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.padding = (outputs - inputs) // 2
        self.body = nn.Sequential(
            *(
                nn.Conv2d(inputs, outputs, 3, outputs // inputs, 1, bias=False),
                nn.BatchNorm2d(outputs),
                nn.ReLU(True),
            ),
            *(nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)),
        )

    def forward(self, x):
        shortcut = (
            F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, self.padding, self.padding))
            if self.padding
            else x
        )
        return F.relu(self.body(x) + shortcut)


class Cifar(Dataset):
    def __init__(self, data, transform):
        from resnetkit.core.progress import Reporter
        from resnetkit.data.readers.layouts import open_dataset

        self.split, self.transform = open_dataset(data, Reporter()).splits["train"], transform

    def __len__(self):
        return len(self.split)

    def __getitem__(self, index):
        return self.transform(Image.fromarray(self.split.pixels[index])), self.split.labels[index]


def peer_job(job, data):
    """The network, the images and the batch size."""
    import timm
    from torchvision import transforms as T
    from torchvision.datasets import ImageFolder

    finish = [T.ToTensor(), T.Normalize(MEAN, STD)]
    if job == "cifar-resnet20":
        blocks = itertools.starmap(CifarBlock, itertools.pairwise([16] * 4 + [32] * 3 + [64] * 3))
        stem = (nn.Conv2d(3, 16, 3, 1, 1, bias=False), nn.BatchNorm2d(16), nn.ReLU(True))
        network = nn.Sequential(
            *stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)
        )
        return (
            network,
            Cifar(data, T.Compose([T.RandomCrop(32, 4), T.RandomHorizontalFlip(), *finish])),
            128,
        )
    if job == "predict":
        network = timm.create_model(f"hf-hub:{WEIGHTS}", pretrained=True).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
        return network, ImageFolder(data, transform), 64 if DEVICE.type == "cuda" else 8
    images = ImageFolder(
        data, T.Compose([T.RandomResizedCrop(224), T.RandomHorizontalFlip(), *finish])
    )
    return (
        timm.create_model(job.removesuffix("-v1.5"), num_classes=len(images.classes)),
        images,
        PHOTO_BATCH,
    )


def peer(job, contestant, data, tick):
    network, images, batch_size = peer_job(job, data)
    tuned, training = contestant != "stock", job != "predict"
    mixed = tuned and PRECISION != "fp32"
    scaler = torch.GradScaler(DEVICE.type, enabled=mixed and PRECISION == "fp16")
    layout = torch.channels_last if tuned else torch.contiguous_format
    network.to(DEVICE, memory_format=layout)
    optimizer = torch.optim.SGD(
        network.parameters(), 0.01, 0.9, weight_decay=1e-4, fused=tuned or None
    )
    torch.backends.cudnn.benchmark = True
    if contestant == "compiled":
        network = torch.compile(network, options={"freezing": not training})
    sampler = RandomSampler(images, num_samples=10**9)
    workers, pinned = torch.get_num_threads(), DEVICE.type == "cuda"
    for inputs, labels in DataLoader(
        images, batch_size, sampler=sampler, num_workers=workers, pin_memory=pinned
    ):
        with (
            torch.set_grad_enabled(training),
            torch.autocast(DEVICE.type, DTYPES[PRECISION] if mixed else None, mixed),
        ):
            logits = network(inputs.to(DEVICE, non_blocking=True, memory_format=layout))
            loss = F.cross_entropy(logits, labels.to(DEVICE, non_blocking=True))
        if training:
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        tick(batch_size)


def import_openvino():
    sys.modules["openvino_telemetry"] = None  # it reports each import otherwise
    import openvino

    return openvino


def converted(data, tick):
    """The stock script's network, converted by OpenVINO and run by it."""
    openvino = import_openvino()
    network, images, batch_size = peer_job("predict", data)
    example = torch.zeros(batch_size, *images[0][0].shape)
    model = openvino.convert_model(network, example_input=example, input=list(example.shape))
    run = openvino.compile_model(
        model, "CPU", {"INFERENCE_PRECISION_HINT": {"fp32": "f32"}.get(PRECISION, PRECISION)}
    )
    sampler = RandomSampler(images, num_samples=10**9)
    for inputs, _ in DataLoader(
        images, batch_size, sampler=sampler, num_workers=torch.get_num_threads()
    ):
        run(inputs.numpy())
        tick(batch_size)


def direct(contestant, data, export, tick):
    """An export under its runtime alone, fed as the stock script is."""
    _, images, batch_size = peer_job("predict", data)
    resize, crop, *_ = images.transform.transforms
    images.transform = lambda image: np.array(crop(resize(image)))
    if contestant == "onnxruntime":
        import onnxruntime

        session = onnxruntime.InferenceSession(export)
        run = lambda pixels: session.run(["scores"], {"images": pixels})  # noqa: E731
    else:
        openvino = import_openvino()
        model = openvino.Core().read_model(export)
        model.reshape([batch_size, *images[0][0].shape])
        run = openvino.compile_model(model, "CPU")
    sampler = RandomSampler(images, num_samples=10**9)
    for pixels, _ in DataLoader(
        images, batch_size, sampler=sampler, num_workers=torch.get_num_threads()
    ):
        run(pixels.numpy())
        tick(batch_size)


def ours(job, data, tick, model=WEIGHTS):
    """Through the public functions, with photos read from their files at every use, as in a large data set."""
    host.tune_own_process()  # as the command does
    if job == "predict":
        group = 64 if DEVICE.type == "cuda" else 8
        files = sorted(Path(data).glob("*/*.jpg"))
        resnetkit.predict(
            model,
            files * (100_000 // len(files)),
            precision=PRECISION,
            progress=lambda e: e.stage and e.done % group == 0 and tick(group),
        )
        return
    small = job.startswith("cifar")
    batch_size = 128 if small else PHOTO_BATCH
    with tempfile.TemporaryDirectory() as out:
        resnetkit.train(
            data,
            model=job,
            recipe="paper",
            out=out,
            precision=PRECISION,
            steps=3000,
            batch_size=batch_size,
            set={"check_limit": 0, "evaluations": 0, "checkpoint_steps": 3000},
            progress=lambda event: event.stage == "network" and event.done and tick(batch_size),
        )


if __name__ == "__main__":
    job, contestant, data, *export = sys.argv[1:]
    if contestant == "ours":
        ours(job, data, Stopwatch(), *export)
    elif contestant == "openvino" and not export:
        converted(data, Stopwatch())
    elif contestant in ("onnxruntime", "openvino"):
        direct(contestant, data, *export, Stopwatch())
    else:
        peer(job, contestant, data, Stopwatch())
