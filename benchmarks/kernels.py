"""The native back end beside PyTorch's, on whole networks without loading.

Rates are in images a second of processor time. Turns alternate, and the best of each counts. With
one thread, the default, a busy machine barely changes the ratios.
"""

import functools
import time
from typing import NamedTuple

import torch
from common import parser_for, print_headings, print_row
from torch import nn

from resnetkit import runtime
from resnetkit.backends import choosing
from resnetkit.config import architectures
from resnetkit.config.hardware import Hardware
from resnetkit.core import host
from resnetkit.models.network import Network


class Workload(NamedTuple):
    model: str
    batch: int
    side: int
    training: bool


WORKLOADS = (
    Workload("cifar-resnet20", batch=128, side=32, training=True),
    Workload("fast-64-128-256", batch=250, side=32, training=True),
    Workload("resnet18", batch=32, side=224, training=True),
    Workload("resnet50-v1.5", batch=16, side=192, training=True),
    Workload("resnet18", batch=8, side=224, training=False),
    Workload("resnet50-v1.5", batch=8, side=224, training=False),
    Workload("resnet50-v1.5", batch=1, side=224, training=False),
)


def forward_and_backward(network, images, machine):
    with machine.autocast():
        loss = network(images).square().mean()
    loss.backward()
    network.zero_grad()


def runner(network, images, training, machine):
    """Return a function that runs one batch on the back end of `machine`."""
    backend = choosing.choose(machine)
    if training:
        trainable = backend.for_training(network)
        return functools.partial(forward_and_backward, trainable, images, machine)
    layers = backend.for_inference(nn.Sequential(network.stem, network.stages))
    return functools.partial(layers, images.to(machine.dtype))


def seconds(work):
    started = time.process_time()
    work()
    return time.process_time() - started


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=4)
    options = parser.parse_args()
    host.tune_own_process()
    torch.set_num_threads(options.threads)
    peer_precision = "fp32" if options.precision == "int16" else options.precision
    pytorch = runtime.start(Hardware("cpu", peer_precision, backend="torch"))
    native = runtime.start(Hardware("cpu", options.precision, backend="native"))
    instructions = torch.backends.cpu.get_cpu_capability()
    print(f"{native.hardware}, {instructions}, torch {torch.__version__}\n")

    print_headings("job", "batch", "torch", "native", "native / torch")
    for model, batch, side, training in WORKLOADS:
        network = native.place(Network(architectures.parse(model), 10))
        images = torch.randn(batch, side, side, 3).permute(0, 3, 1, 2)
        run_pytorch = runner(network, images, training, pytorch)
        run_native = runner(network, images, training, native)
        theirs = ours = 0.0
        for _ in range(options.rounds):
            theirs = max(theirs, batch / seconds(run_pytorch))
            ours = max(ours, batch / seconds(run_native))
        job = f"`{model}`, {side} px, {'forward and backward' if training else 'prediction'}"
        print_row(job, batch, f"{theirs:.1f}", f"{ours:.1f}", f"{ours / theirs:.2f}")


if __name__ == "__main__":
    main()
