"""Images a second, loading included: ours beside the stock script and tuned peers.

The contestants, which contestants.py describes, take turns in several rounds.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

import torch
from common import (
    CAMERA_PIXELS,
    IMAGENET_PIXELS,
    median_and_range,
    parser_for,
    photos_of,
    print_headings,
    print_row,
    resized,
    train,
)

from resnetkit.backends import choosing
from resnetkit.config.hardware import Hardware

ROWS = ["cifar-resnet20", "resnet18", "predict", "predict-12mp", "fast"]
PAPER_IMAGES = 64_000 * 128  # that the paper's CIFAR-10 run trains on
# For PyTorch's own kernels and ours, for oneDNN (also inside OpenVINO), and for MKL.
AVX2_ONLY = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}


def race(job, data, rounds, contestants, *more_arguments):
    """Return each contestant's rate in each round. All warm up first, and one runs at a time."""
    script = Path(__file__).with_name("contestants.py")
    processes = {}
    for name in contestants:
        command = [sys.executable, script, job, name, data, *more_arguments]
        processes[name] = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        processes[name].stdout.readline()  # the rate of the warm-up
    rates = {name: [] for name in contestants}
    for _ in range(rounds):
        for name, process in processes.items():
            print(file=process.stdin, flush=True)
            rates[name].append(float(process.stdout.readline()))
    for process in processes.values():
        process.communicate()
    return rates


def matmul_rate(machine):
    """Return the multiply-adds a second, at the precision that we train in."""
    side = 8192 if machine.accelerated else 2048
    matrix = torch.randn(side, side).to(machine.device, machine.dtype)
    seconds = timeit.repeat(lambda: (matrix @ matrix)[0, 0].item(), number=1, repeat=20)
    return side**3 / min(seconds)


def data_for(row, options, scratch):
    if row.startswith("cifar"):
        return options.cifar
    if row.endswith("-12mp"):
        return resized(photos_of(options.photos, 32), scratch / row, CAMERA_PIXELS)
    return resized(photos_of(options.photos, 500), scratch / row, IMAGENET_PIXELS)


def race_row(row, machine, options, scratch):
    job = row.removesuffix("-12mp")
    tuned_peers = ["eager"] if options.uncompiled else ["eager", "compiled"]
    contestants = ["stock", *tuned_peers, "ours"]
    if job == "predict" and not machine.accelerated:
        contestants.append("openvino")
    rates = race(job, data_for(row, options, scratch), options.rounds, contestants)
    medians = {name: statistics.median(values) for name, values in rates.items()}
    best_peer = max(tuned_peers, key=medians.get)
    print_row(
        row,
        median_and_range(rates["stock"]),
        f"{median_and_range(rates[best_peer])}, {best_peer}",
        median_and_range(rates["openvino"]) if "openvino" in rates else "",
        median_and_range(rates["ours"]),
        f"{medians['ours'] / medians['stock']:.2f}",
        f"{medians['ours'] / medians[best_peer]:.2f}",
    )


def time_the_fast_recipe(machine, options, scratch):
    """Compare a whole `fast` run with the time that the stock script needs for the paper's."""
    # A shared machine's speed drifts, so stock is timed just before and just after.
    before = race("cifar-resnet20", options.cifar, options.rounds, ["stock"])["stock"]
    flags = ["--recipe", "fast", "--precision", machine.precision]
    result = train(options.cifar, scratch / "fast", *flags)
    after = race("cifar-resnet20", options.cifar, options.rounds, ["stock"])["stock"]
    stock_seconds = PAPER_IMAGES / statistics.median(before + after)
    seconds = result["seconds"]
    print(
        f"\nfast: {result['top1']:.2%} (mirrored: {result['mirrored']}) in {seconds:.0f} s, "
        f"{stock_seconds / seconds:.1f} times sooner than stock's {stock_seconds:,.0f} s"
    )


def parse_options():
    parser = parser_for(__doc__)
    parser.add_argument("--cifar", default="cifar10", help="CIFAR-10, as DATA")
    parser.add_argument(
        "--photos",
        help="class folders of JPEG files; without them, the rows on photos are left out",
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--rows", nargs="+", default=ROWS)
    parser.add_argument(
        "--precision",
        choices=["fp32", "bf16", "int16"],
        help="for all but stock; by default the fastest. Beside int16, the peers take fp32",
    )
    parser.add_argument(
        "--avx2", action="store_true", help="hold every contestant to AVX2, without VNNI"
    )
    parser.add_argument(
        "--uncompiled", action="store_true", help="save the minutes that compiling the peer takes"
    )
    options = parser.parse_args()
    if options.avx2 and options.precision == "bf16":
        parser.error("AVX2 has no bf16")
    return options


def main():
    options = parse_options()
    already_held_to_avx2 = AVX2_ONLY.items() <= os.environ.items()
    if options.avx2 and not already_held_to_avx2:
        # The variables count only if they are set before torch loads, so start again with them.
        sys.exit(subprocess.run([sys.executable, *sys.argv], env=os.environ | AVX2_ONLY).returncode)

    machine = choosing.start_runtime(Hardware(precision=options.precision or "auto"))
    os.environ["BENCHMARK_PRECISION"] = machine.precision
    gigaflops = 2 * matmul_rate(machine) / 1e9
    print(
        f"{machine.hardware}, {machine.threads} threads, {machine.precision}, "
        f"torch {torch.__version__}"
    )
    instructions = torch.backends.cpu.get_cpu_capability()
    print(f"Instructions: {instructions}. Our back end: {choosing.choose(machine).name}")
    print(f"Matrix multiplication: {gigaflops:,.0f} GFLOP/s\n")

    print_headings("job", "stock", "optimised", "OpenVINO", "ours", "ours/stock", "ours/optimised")
    with tempfile.TemporaryDirectory() as scratch:
        for row in options.rows:
            has_data = options.photos or row.startswith("cifar")
            if row != "fast" and has_data:
                race_row(row, machine, options, Path(scratch))
        if "fast" in options.rows:
            time_the_fast_recipe(machine, options, Path(scratch))


if __name__ == "__main__":
    main()
