"""How many ordinary photos are taken for twins, what is then held out, and the search's cost.

    python benchmarks/twin_groups.py clothing coffee_leaf grocery trashnet --cifar cifar10

Each set's splits are pooled. With --cifar, the search is also timed on 2,000 to 50,000 of
CIFAR-10's images.
"""

import time
from pathlib import Path

import numpy as np
from common import parser_for, print_headings, print_row

from resnetkit.core.progress import Reporter
from resnetkit.data import merging, splitting
from resnetkit.data.checks import hashes, twins
from resnetkit.data.opening import open_dataset

THREADS = 2


def timed_search(split):
    """Return each image's first twin, and the milliseconds that an image took."""
    started = time.perf_counter()
    first_twin = twins.find([split], THREADS, Reporter()).first_twin
    return first_twin, 1000 * (time.perf_counter() - started) / len(split)


def main():
    parser = parser_for(__doc__)
    parser.add_argument("sets", nargs="*", type=Path)
    parser.add_argument("--cifar")
    options = parser.parse_args()
    print_headings(
        "set",
        "images",
        "with a twin",
        "largest group",
        "held out, over ten seeds",
        "ms an image, with decoding",
    )
    for path in options.sets:
        pooled = merging.with_validation_in_training(open_dataset(path, Reporter())).splits["train"]
        first_twin, milliseconds = timed_search(pooled)
        units, contents = splitting.units(pooled, first_twin), hashes.of_split(pooled)
        sizes = np.bincount(units)
        fractions = [
            splitting.hold_out(pooled, 0.2, first_twin, seed, contents).mean() for seed in range(10)
        ]
        print_row(
            path.name,
            f"{len(pooled):,}",
            f"{np.mean(sizes[units] > 1):.0%}",
            sizes.max(),
            f"{min(fractions):.0%} to {max(fractions):.0%}",
            f"{milliseconds:.1f}",
        )
    if options.cifar:
        images = open_dataset(options.cifar, Reporter()).splits["train"]
        for count in (2000, 10_000, 50_000):
            _, milliseconds = timed_search(images.where(np.arange(len(images)) < count))
            print(f"{count:,} images: {milliseconds:.2f} ms each")


if __name__ == "__main__":
    main()
