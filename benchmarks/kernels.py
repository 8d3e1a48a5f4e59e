"""The native back end beside PyTorch's, on whole networks without loading, in images a second of processor time.

Turns alternate and the best of each counts. With one thread, the default, a busy machine barely changes the ratios.
"""

import argparse
import functools
import time

import torch
from torch import nn

from resnetkit import runtime
from resnetkit.backends import choosing
from resnetkit.config import architectures
from resnetkit.config.hardware import Hardware
from resnetkit.core import host
from resnetkit.models.network import Network

# The network, the batch, the images' side, and whether it trains.
JOBS = (
    ("cifar-resnet20", 128, 32, True),
    ("fast-64-128-256", 250, 32, True),
    ("resnet18", 32, 224, True),
    ("resnet50-v1.5", 16, 192, True),
    ("resnet18", 8, 224, False),
    ("resnet50-v1.5", 8, 224, False),
    ("resnet50-v1.5", 1, 224, False),
)


def train(network, images, here):
    with here.autocast():
        loss = network(images).square().mean()
    loss.backward()
    network.zero_grad()


def prepared(network, images, trains, here):
    backend = choosing.choose(here)
    if trains:
        return functools.partial(train, backend.for_training(network), images, here)
    return functools.partial(
        backend.for_inference(nn.Sequential(network.stem, network.stages)), images.to(here.dtype)
    )


def seconds(work):
    started = time.process_time()
    work()
    return time.process_time() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=4)
    options = parser.parse_args()
    host.tune_own_process()
    torch.set_num_threads(options.threads)
    runtimes = [
        runtime.start(Hardware("cpu", options.precision, backend=name))
        for name in ("torch", "native")
    ]
    print(
        f"{runtimes[0].hardware}, {torch.backends.cpu.get_cpu_capability()}, torch {torch.__version__}\n"
    )
    print("| job | batch | torch | native | native / torch |\n" + "|---" * 5 + "|")
    for name, batch, side, trains in JOBS:
        network = runtimes[0].place(Network(architectures.parse(name), 10))
        images = torch.randn(batch, side, side, 3).permute(0, 3, 1, 2)
        works = [prepared(network, images, trains, here) for here in runtimes]
        turns = [[seconds(work) for work in works] for _ in range(options.rounds)]
        theirs, ours = (batch / min(own) for own in zip(*turns, strict=True))
        job = f"`{name}`, {side} px, {'forward and backward' if trains else 'prediction'}"
        print(f"| {job} | {batch} | {theirs:.1f} | {ours:.1f} | {ours / theirs:.2f} |", flush=True)


if __name__ == "__main__":
    main()
