"""One contestant at one job, in a process of its own, so that no setting is shared.

`speed.py` starts it as `contestants.py JOB CONTESTANT DATA [EXPORT]`, with the precision in
BENCHMARK_PRECISION. Each time that a line arrives on standard input, it works for a few seconds and
answers with its images a second. JOB is a model to train, or `predict`. The contestants are:

    stock                   the usual PyTorch script
    eager                   that script with channels-last, mixed precision and a fused optimizer
    compiled                `eager` with torch.compile
    openvino, onnxruntime   those runtimes, for `predict`
    ours                    resnetkit's public functions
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
from common import parser_for
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset, RandomSampler

import resnetkit
from resnetkit.core import host
from resnetkit.runtime import has_bf16
from resnetkit.runtime.device import DTYPES

TURN_SECONDS = 4
WARM_UP_BATCHES = 3
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
CIFAR_BATCH = 128
PHOTO_BATCH = 256 if DEVICE.type == "cuda" else 32
PREDICT_BATCH = 64 if DEVICE.type == "cuda" else 8
PRECISION = os.environ.get("BENCHMARK_PRECISION") or ("bf16" if has_bf16(DEVICE) else "fp32")
PEER_PRECISION = "fp32" if PRECISION == "int16" else PRECISION  # they have no int16
WEIGHTS = "timm/resnet50.a1_in1k"
MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)


class Stopwatch:
    """Is called after each batch. When a turn is over, it reports and waits for the next."""

    def __init__(self):
        self.batches = 0
        self.images = 0
        self.started = 0.0  # long ago, so the first turn ends with the warm-up

    def __call__(self, images):
        self.batches += 1
        self.images += images
        if self.batches >= WARM_UP_BATCHES and time.perf_counter() - self.started > TURN_SECONDS:
            if DEVICE.type == "cuda":
                torch.cuda.synchronize()
            self.report(self.images / (time.perf_counter() - self.started))
            self.images = 0
            self.started = time.perf_counter()

    def report(self, rate):
        """Print the rate and wait. Loaders wait too, or they would work in another's turn."""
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
            nn.Conv2d(inputs, outputs, 3, stride=outputs // inputs, padding=1, bias=False),
            nn.BatchNorm2d(outputs),
            nn.ReLU(True),
            nn.Conv2d(outputs, outputs, 3, padding=1, bias=False),
            nn.BatchNorm2d(outputs),
        )

    def forward(self, x):
        shortcut = x
        if self.padding:
            shortcut = F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, self.padding, self.padding))
        return F.relu(self.body(x) + shortcut)


def cifar_resnet20():
    widths = [16, 16, 16, 16, 32, 32, 32, 64, 64, 64]  # the stem's, then each block's
    stem = [nn.Conv2d(3, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU(True)]
    blocks = [CifarBlock(inputs, outputs) for inputs, outputs in itertools.pairwise(widths)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)]
    return nn.Sequential(*stem, *blocks, *head)


class Cifar(Dataset):
    def __init__(self, data, transform):
        from resnetkit.core.progress import Reporter
        from resnetkit.data.opening import open_dataset

        self.split = open_dataset(data, Reporter()).splits["train"]
        self.transform = transform

    def __len__(self):
        return len(self.split)

    def __getitem__(self, index):
        return self.transform(Image.fromarray(self.split.pixels[index])), self.split.labels[index]


def peer_job(job, data):
    """Return the network, the images and the batch size that a peer uses for `job`."""
    import timm
    from torchvision import transforms as T
    from torchvision.datasets import ImageFolder

    if job == "predict":
        network = timm.create_model(f"hf-hub:{WEIGHTS}", pretrained=True).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
        return network, ImageFolder(data, transform), PREDICT_BATCH
    after_cropping = [T.RandomHorizontalFlip(), T.ToTensor(), T.Normalize(MEAN, STD)]
    if job == "cifar-resnet20":
        images = Cifar(data, T.Compose([T.RandomCrop(32, 4), *after_cropping]))
        return cifar_resnet20(), images, CIFAR_BATCH
    images = ImageFolder(data, T.Compose([T.RandomResizedCrop(224), *after_cropping]))
    network = timm.create_model(job.removesuffix("-v1.5"), num_classes=len(images.classes))
    return network, images, PHOTO_BATCH


def endless_batches(images, batch_size, pin_memory=False):
    sampler = RandomSampler(images, num_samples=10**9)
    workers = torch.get_num_threads()
    return DataLoader(
        images, batch_size, sampler=sampler, num_workers=workers, pin_memory=pin_memory
    )


def run_pytorch(job, contestant, data, tick):
    """Run the contestant `stock`, `eager` or `compiled`."""
    network, images, batch_size = peer_job(job, data)
    training = job != "predict"
    tuned = contestant != "stock"
    mixed = tuned and PEER_PRECISION != "fp32"
    scaler = torch.GradScaler(DEVICE.type, enabled=mixed and PEER_PRECISION == "fp16")
    layout = torch.channels_last if tuned else torch.contiguous_format
    network.to(DEVICE, memory_format=layout)
    optimizer = torch.optim.SGD(
        network.parameters(), 0.01, 0.9, weight_decay=1e-4, fused=tuned or None
    )
    torch.backends.cudnn.benchmark = True
    if contestant == "compiled":
        network = torch.compile(network, options={"freezing": not training})
    for inputs, labels in endless_batches(images, batch_size, pin_memory=DEVICE.type == "cuda"):
        with (
            torch.set_grad_enabled(training),
            torch.autocast(DEVICE.type, DTYPES[PEER_PRECISION] if mixed else None, enabled=mixed),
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


def run_converted_by_openvino(data, tick):
    """Predict with the stock script's network, converted by OpenVINO and run by it."""
    openvino = import_openvino()
    network, images, batch_size = peer_job("predict", data)
    example = torch.zeros(batch_size, *images[0][0].shape)
    model = openvino.convert_model(network, example_input=example, input=list(example.shape))
    precision = "f32" if PEER_PRECISION == "fp32" else PEER_PRECISION
    run = openvino.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": precision})
    for inputs, _ in endless_batches(images, batch_size):
        run(inputs.numpy())
        tick(batch_size)


def run_export(contestant, data, export, tick):
    """Predict with our export under ONNX Runtime or OpenVINO alone, fed as the stock script is."""
    _, images, batch_size = peer_job("predict", data)
    resize, crop, *_ = images.transform.transforms
    images.transform = lambda image: np.array(crop(resize(image)))
    if contestant == "onnxruntime":
        import onnxruntime

        session = onnxruntime.InferenceSession(export)

        def run(pixels):
            return session.run(["scores"], {"images": pixels})
    else:
        openvino = import_openvino()
        model = openvino.Core().read_model(export)
        model.reshape([batch_size, *images[0][0].shape])
        run = openvino.compile_model(model, "CPU")
    for pixels, _ in endless_batches(images, batch_size):
        run(pixels.numpy())
        tick(batch_size)


def predict_with_ours(model, data, tick):
    def on_progress(event):
        if event.stage and event.done % PREDICT_BATCH == 0:
            tick(PREDICT_BATCH)

    files = sorted(Path(data).glob("*/*.jpg"))
    repeated = files * (100_000 // len(files))
    resnetkit.predict(model, repeated, precision=PRECISION, progress=on_progress)


def train_with_ours(model, data, tick):
    """Photos are read from their files at every use, as in a large data set."""
    batch_size = CIFAR_BATCH if model.startswith("cifar") else PHOTO_BATCH

    def on_progress(event):
        if event.stage == "network" and event.done:
            tick(batch_size)

    with tempfile.TemporaryDirectory() as out:
        resnetkit.train(
            data,
            model=model,
            recipe="paper",
            out=out,
            precision=PRECISION,
            steps=3000,
            batch_size=batch_size,
            set={"check_limit": 0, "evaluations": 0, "checkpoint_steps": 3000},
            progress=on_progress,
        )


def main(job, contestant, data, export=None):
    tick = Stopwatch()
    if contestant == "ours":
        host.tune_own_process()  # as the command does
        if job == "predict":
            predict_with_ours(export or WEIGHTS, data, tick)
        else:
            train_with_ours(job, data, tick)
    elif contestant == "openvino" and not export:
        run_converted_by_openvino(data, tick)
    elif contestant in ("onnxruntime", "openvino"):
        run_export(contestant, data, export, tick)
    else:
        run_pytorch(job, contestant, data, tick)


if __name__ == "__main__":
    parser = parser_for(__doc__)
    for name in ("job", "contestant", "data"):
        parser.add_argument(name)
    parser.add_argument("export", nargs="?")
    main(**vars(parser.parse_args()))
