"""Images a second, loading included: ours beside the stock script and a tuned peer, in interleaved rounds."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

import torch
from common import photos_of, resized, train

from resnetkit import runtime
from resnetkit.backends import choosing
from resnetkit.config.hardware import Hardware

IMAGENET_PIXELS, CAMERA_PIXELS = 500 * 375, 12_000_000
PAPER_IMAGES = 64_000 * 128
# For PyTorch's own kernels and ours, for oneDNN (also inside OpenVINO), and for MKL.
AVX2_ONLY = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}


def race(job, data, rounds, contestants, *more):
    """Each contestant's rate in each round. All are warmed up first, and only one runs at a time."""
    script, processes = Path(__file__).with_name("contestants.py"), {}
    for name in contestants:
        command = [sys.executable, script, job, name, data, *more]
        processes[name] = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        processes[name].stdout.readline()
    rates = {name: [] for name in contestants}
    for _ in range(rounds):
        for name, process in processes.items():
            print(file=process.stdin, flush=True)
            rates[name].append(float(process.stdout.readline()))
    for process in processes.values():
        process.communicate()
    return rates


def matmul_rate(here):
    """Multiply-adds a second, at the precision that we train in."""
    side = 8192 if here.accelerated else 2048
    matrix = torch.randn(side, side).to(here.device, here.dtype)
    return side**3 / min(timeit.repeat(lambda: (matrix @ matrix)[0, 0].item(), number=1, repeat=20))


def spread(rates):
    return f"{statistics.median(rates):,.1f} ({min(rates):,.1f} to {max(rates):,.1f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cifar", default="cifar10", help="CIFAR-10, as DATA")
    parser.add_argument(
        "--photos",
        help="class folders of JPEG files; without them, the rows on photos are left out",
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--rows",
        nargs="+",
        default=["cifar-resnet20", "resnet18", "predict", "predict-12mp", "fast"],
    )
    parser.add_argument(
        "--precision", choices=["fp32", "bf16"], help="for all but stock; by default the faster"
    )
    parser.add_argument(
        "--avx2", action="store_true", help="hold every contestant to AVX2, and so to fp32"
    )
    parser.add_argument(
        "--uncompiled", action="store_true", help="save the minutes that compiling the peer takes"
    )
    options = parser.parse_args()
    if options.avx2 and options.precision == "bf16":
        parser.error("AVX2 has no bf16")
    if (
        options.avx2 and not AVX2_ONLY.items() <= os.environ.items()
    ):  # they count only if set before torch loads
        sys.exit(subprocess.run([sys.executable, *sys.argv], env=os.environ | AVX2_ONLY).returncode)
    here = runtime.start(
        Hardware(precision="fp32" if options.avx2 else options.precision or "auto")
    )
    os.environ["BENCHMARK_PRECISION"] = here.precision
    peak = matmul_rate(here)
    print(f"{here.hardware}, {here.threads} threads, {here.precision}, torch {torch.__version__}")
    print(
        f"Instructions: {torch.backends.cpu.get_cpu_capability()}. Our back end: {choosing.choose(here).name}"
    )
    print(f"Matrix multiplication: {2 * peak / 1e9:,.0f} GFLOP/s\n")
    print("| job | stock | optimised | OpenVINO | ours | ours/stock | ours/optimised |")
    print("|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        for row in options.rows:
            if row == "fast" or not (options.photos or row.startswith("cifar")):
                continue
            job, camera, data = row.removesuffix("-12mp"), row.endswith("-12mp"), options.cifar
            if not row.startswith("cifar"):
                files = photos_of(options.photos, 32 if camera else 500)
                data = resized(
                    files, Path(scratch, row), CAMERA_PIXELS if camera else IMAGENET_PIXELS
                )
            with_openvino = job == "predict" and not here.accelerated
            peers = ("eager",) if options.uncompiled else ("eager", "compiled")
            rates = race(
                job, data, options.rounds, ("stock", *peers, "ours", *["openvino"] * with_openvino)
            )
            medians = {name: statistics.median(values) for name, values in rates.items()}
            tuned, ours, stock = max(peers, key=medians.get), medians["ours"], medians["stock"]
            print(
                f"| {row} | {spread(rates['stock'])} | {spread(rates[tuned])}, {tuned} "
                f"| {spread(rates['openvino']) if with_openvino else ''} | {spread(rates['ours'])} "
                f"| {ours / stock:.2f} | {ours / medians[tuned]:.2f} |",
                flush=True,
            )
        if "fast" in options.rows:
            # A shared machine's speed drifts, so stock is timed just before and just after.
            before = race("cifar-resnet20", options.cifar, options.rounds, ["stock"])["stock"]
            result = train(
                options.cifar,
                Path(scratch, "fast"),
                "--recipe",
                "fast",
                "--precision",
                here.precision,
            )
            after = race("cifar-resnet20", options.cifar, options.rounds, ["stock"])["stock"]
            paper = PAPER_IMAGES / statistics.median(before + after)
            print(
                f"\nfast: {result['top1']:.2%} (mirrored: {result['mirrored']}) in {result['seconds']:.0f} s, "
                f"{paper / result['seconds']:.1f} times sooner than stock's {paper:,.0f} s"
            )


if __name__ == "__main__":
    main()
