"""Training torchvision's and timm's unmodified ResNets with `resnetkit.accelerate`, and without.

A step is a plain loop's: forward, cross-entropy, backward and SGD, in fp32 and without loading. Its
time is in CPU seconds. Turns alternate, and the best of each counts, so with one thread, the
default, a busy machine barely changes the ratios. The process is left untuned, as a user's is.

The last columns are the distance of the gradients from those in float64, as a fraction of their
length, on the first eight images.
"""

import copy
import functools
import time

import timm
import torch
import torch.nn.functional as F
import torchvision
from common import parser_for, print_headings, print_row

import resnetkit

LIBRARIES = {"torchvision": torchvision.models.get_model, "timm": timm.create_model}
BATCHES = {"resnet18": 32, "resnet50": 16}
SIDE = 224
COMPARED_IMAGES = 8


def step_seconds(network, optimizer, images, labels):
    started = time.process_time()
    optimizer.zero_grad()
    F.cross_entropy(network(images), labels).backward()
    optimizer.step()
    return time.process_time() - started


def timer(network, images, labels):
    optimizer = torch.optim.SGD(network.parameters(), lr=1e-3, momentum=0.9)
    return functools.partial(step_seconds, network, optimizer, images, labels)


def gradient(network, images, labels):
    loss = F.cross_entropy(network(images), labels)
    parts = torch.autograd.grad(loss, list(network.parameters()))
    return torch.cat([part.flatten() for part in parts])


def gradient_errors(network, images, labels):
    """Return the relative error of eager PyTorch's gradients, and of ours."""
    exact = gradient(copy.deepcopy(network).double(), images.double(), labels)
    errors = []
    for module in (network, resnetkit.accelerate(network)):
        errors.append((gradient(module, images, labels) - exact).norm() / exact.norm())
    return errors


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)

    headings = ["eager", "channels last", "accelerated", "gain", "gain on channels last"]
    print_headings("network", "batch", *headings, "eager's error", "our error")
    for name, batch in BATCHES.items():
        for library, build in LIBRARIES.items():
            network = build(name)
            images, labels = torch.randn(batch, 3, SIDE, SIDE), torch.randint(1000, (batch,))
            errors = gradient_errors(network, images[:COMPARED_IMAGES], labels[:COMPARED_IMAGES])
            channels_last = copy.deepcopy(network).to(memory_format=torch.channels_last)
            accelerated = resnetkit.accelerate(copy.deepcopy(network))
            timers = [timer(module, images, labels) for module in (network, channels_last, accelerated)]
            rounds = [[run() for run in timers] for _ in range(options.rounds)]
            eager, tuned, ours = (min(seconds) for seconds in zip(*rounds, strict=True))
            figures = [f"{value:.2f}" for value in (eager, tuned, ours, eager / ours, tuned / ours)]
            print_row(f"{library}'s `{name}`", batch, *figures, *(f"{error:.0e}" for error in errors))


if __name__ == "__main__":
    main()
