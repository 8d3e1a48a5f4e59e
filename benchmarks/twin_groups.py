"""How many ordinary photos are taken for twins, what is then held out, and what the search costs.

    python benchmarks/twin_groups.py clothing coffee_leaf grocery trashnet --cifar cifar10

Each set's splits are pooled. With --cifar, the search is also timed on 2,000 to 50,000 of CIFAR-10's images.
"""

import argparse
import time
from pathlib import Path

import numpy as np

from resnetkit.core.progress import Reporter
from resnetkit.data import merging, splitting
from resnetkit.data.checks import hashes, twins
from resnetkit.data.readers.layouts import open_dataset

THREADS = 2


def timed_search(split):
    started = time.perf_counter()
    first_twin = twins.find([split], THREADS, Reporter()).first_twin
    return first_twin, 1000 * (time.perf_counter() - started) / len(split)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("sets", nargs="*", type=Path)
    parser.add_argument("--cifar")
    options = parser.parse_args()
    print(
        "| set | images | with a twin | largest group | held out, over ten seeds | ms an image, with decoding |"
    )
    for path in options.sets:
        pooled = merging.with_validation_in_training(open_dataset(path, Reporter())).splits["train"]
        first_twin, milliseconds = timed_search(pooled)
        units, contents = splitting.units(pooled, first_twin), hashes.of_split(pooled)
        sizes = np.bincount(units)
        held = [
            splitting.hold_out(pooled, 0.2, first_twin, seed, contents).mean() for seed in range(10)
        ]
        print(
            f"| {path.name} | {len(pooled):,} | {np.mean(sizes[units] > 1):.0%} | {sizes.max()} | "
            f"{min(held):.0%} to {max(held):.0%} | {milliseconds:.1f} |"
        )
    if options.cifar:
        images = open_dataset(options.cifar, Reporter()).splits["train"]
        for count in (2000, 10_000, 50_000):
            print(
                f"{count:,} images: {timed_search(images.where(np.arange(len(images)) < count))[1]:.2f} ms each"
            )


if __name__ == "__main__":
    main()
