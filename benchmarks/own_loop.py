"""Training torchvision's and timm's unmodified ResNets with `resnetkit.accelerate`, and without.

A step is a plain loop's: forward, cross-entropy, backward and SGD, without loading. Its time is in
CPU seconds. Turns alternate, and the median of each counts. The process is left untuned, as a
user's is. bf16 is by autocast, and is left out on processors that would emulate it.

The second table has the distance of the gradients from those in float64, as a fraction of their
length, on the first few images.
"""

import copy
import statistics
import time
from typing import NamedTuple

import timm
import torch
import torch.nn.functional as F
import torchvision
from common import parser_for, print_headings, print_row, print_table

import resnetkit
from resnetkit.runtime import has_bf16

LIBRARIES = {"torchvision": torchvision.models.get_model, "timm": timm.create_model}
BATCHES = {"resnet18": 32, "resnet50": 16}
SIDE = 224
COMPARED_IMAGES = 4


class Way(NamedTuple):
    """A way to run a network."""

    title: str
    precision: str = "fp32"
    accelerated: bool = False
    channels_last: bool = False

    def copy_of(self, network):
        network = copy.deepcopy(network)
        if self.channels_last:
            network.to(memory_format=torch.channels_last)
        if not self.accelerated:
            return network
        return resnetkit.accelerate(network, precision=self.precision.replace("bf16", "fp32"))

    def backward(self, network, images, labels):
        network.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=self.precision == "bf16"):
            loss = F.cross_entropy(network(images), labels)
        loss.backward()


EAGER = Way("eager")
WAYS = [
    EAGER,
    Way("channels last", channels_last=True),
    Way("ours", accelerated=True),
    Way("ours in int16", "int16", accelerated=True),
    Way("channels last in bf16", "bf16", channels_last=True),
    Way("ours in bf16", "bf16", accelerated=True),
]


def step_seconds(network, ways, images, labels, rounds):
    """Return the median time of a step in each way. A first round warms up."""
    modules = [way.copy_of(network) for way in ways]
    optimizers = [torch.optim.SGD(module.parameters(), 1e-3, momentum=0.9) for module in modules]
    seconds = {way: [] for way in ways}
    for _ in range(1 + rounds):
        for way, module, optimizer in zip(ways, modules, optimizers, strict=True):
            started = time.process_time()
            way.backward(module, images, labels)
            optimizer.step()
            seconds[way].append(time.process_time() - started)
    return [statistics.median(seconds[way][1:]) for way in ways]


def gradient(network, way, images, labels):
    module = way.copy_of(network)
    way.backward(module, images, labels)
    return torch.cat([parameter.grad.flatten() for parameter in module.parameters()])


def gradient_errors(network, ways, images, labels):
    exact = gradient(copy.deepcopy(network).double(), EAGER, images.double(), labels)
    return [(gradient(network, way, images, labels) - exact).norm() / exact.norm() for way in ways]


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    ways = [way for way in WAYS if way.precision != "bf16" or has_bf16(torch.device("cpu"))]
    titles = [way.title for way in ways]

    print_headings("network", "batch", *titles)
    error_rows = []
    for name, batch in BATCHES.items():
        for library, build in LIBRARIES.items():
            network, title = build(name), f"{library}'s `{name}`"
            images, labels = torch.randn(batch, 3, SIDE, SIDE), torch.randint(1000, (batch,))
            eager, *others = step_seconds(network, ways, images, labels, options.rounds)
            cells = [f"{seconds:.2f} ({eager / seconds:.1f}x)" for seconds in others]
            print_row(title, batch, f"{eager:.2f}", *cells)
            few = slice(COMPARED_IMAGES)
            errors = gradient_errors(network, ways, images[few], labels[few])
            error_rows.append([title, *(f"{error:.1e}" for error in errors)])
    print()
    print_table(["network", *titles], error_rows)


if __name__ == "__main__":
    main()
