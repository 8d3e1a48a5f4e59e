"""The tests that need a GPU, then the benchmarks, in a fixed time and with no network.

Each result is printed and added to results.jsonl as it comes. The commands' own output goes to
log.txt.
"""

import contextlib
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import torch
from common import parser_for
from PIL import Image

from resnetkit import runtime
from resnetkit.api.demo import SAMPLE
from resnetkit.config.hardware import Hardware
from resnetkit.core.progress import Reporter

ROOT = Path(__file__).resolve().parents[1]
PARTS = ("tests", "small", "photos")
MIN_SECONDS = 10  # with less time left than this, a check is not started


class Checks:
    """Runs commands within one deadline, and records how each went."""

    def __init__(self, out, seconds, scratch):
        self.out = out
        self.scratch = scratch
        self.deadline = time.monotonic() + seconds
        self.passed = True

    def record(self, name, **result):
        line = json.dumps({"check": name, **result})
        print(line, flush=True)
        with (self.out / "results.jsonl").open("a", encoding="utf-8") as results:
            print(line, file=results)

    def run(self, name, max_seconds, arguments, summarise):
        """Run a Python command. Record `summarise` of its output, or else how far it came."""
        started = time.monotonic()
        log = self.out / "log.txt"
        seconds = min(max_seconds, self.deadline - started)
        if seconds < MIN_SECONDS:
            self.record(name, status="not started, for lack of time")
            self.passed = False
            return
        with log.open("ab") as file:
            file.write(f"\n===== {name}\n".encode())
            file.flush()
            start = file.tell()
            status = _finish([sys.executable, "-u", *map(str, arguments)], file, seconds)
        lines = log.read_bytes()[start:].decode(errors="replace").splitlines()
        self.passed &= status == "ok"
        result = summarise(lines) if status == "ok" else {"last_lines": lines[-5:]}
        self.record(name, status=status, wall_seconds=round(time.monotonic() - started), **result)

    def train(self, name, data, flags):
        """Run `resnet train` with `flags`, which is one string."""
        run = Path(tempfile.mkdtemp(dir=self.scratch))

        def summarise(lines):
            result = json.loads(next(line for line in reversed(lines) if line.startswith("{")))
            metrics = (run / "metrics.jsonl").read_text(encoding="utf-8").splitlines()
            summary = {"options": flags, "training_seconds": json.loads(metrics[-1])["seconds"]}
            for key in ("architecture", "steps", "top1", "images_per_second", "notes"):
                summary[key] = result[key]
            return summary

        command = ["-m", "resnetkit", "train", data, "--out", run, "--json", *shlex.split(flags)]
        self.run(name, 60, command, summarise)


def _finish(command, output, seconds):
    """Run `command` for at most `seconds`, and return how it ended."""
    process = psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT, cwd=ROOT)
    try:
        return "failed" if process.wait(seconds) else "ok"
    except psutil.TimeoutExpired:
        for member in [*process.children(recursive=True), process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()
        return "timed out"


def generated_photos(folder, count):
    """Write class folders of smooth pictures. speed.py gives them ImageNet's size and grain."""
    pictures = np.random.default_rng(0).integers(0, 256, (count, 12, 16, 3), dtype=np.uint8)
    for number, blotches in enumerate(pictures):
        path = folder / f"class{number % 10}" / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(blotches).resize((160, 120), Image.Resampling.BICUBIC).save(path)
    return folder


def run_tests(checks, rehearsal):
    if rehearsal:
        tests = ["--pretend-device", "tests/accelerator/test_steps.py", "-k", "replayed"]
    else:
        tests = ["--gpu", "tests/accelerator", "tests/e2e/test_cuda.py", "--numprocesses", 4]
    pytest = ["-m", "pytest", "--verbose", "--tb", "short", "-p", "no:cacheprovider", *tests]
    checks.run("tests", 300, pytest, lambda lines: {"summary": lines[-1].strip("= ")})


def time_small_images(checks, cifar, rehearsal):
    data = cifar or SAMPLE
    name = "CIFAR-10" if cifar else "the demo's sample"
    if rehearsal:
        fast_runs = ["--steps 6 --batch-size 16"]
        paper_runs = ["--steps 6 --set cuda_graphs=true"]
    else:
        fast_runs = ["--epochs 15 --batch-size 250", "--epochs 15 --batch-size 1000"]
        paper_runs = ["--steps 600 --set cuda_graphs=true", "--steps 600 --set cuda_graphs=false"]
    for flags in fast_runs:
        checks.train(f"fast on {name}", data, f"--recipe fast {flags} --set compile=false")
    for flags in paper_runs:
        checks.train(f"ResNet-20 on {name}", data, f"--recipe paper {flags} --set evaluations=0")


def time_photos(checks, photos, rehearsal):
    """Race timm on photos. This runs last, since compiling may take all the time that is left."""
    photos = photos or generated_photos(Path(checks.scratch, "photos"), 40 if rehearsal else 500)
    row = "resnet18" if rehearsal else "resnet50-v1.5"
    options = ["--rounds", 1, "--uncompiled"] if rehearsal else ["--rounds", 2]
    race = ["benchmarks/speed.py", "--photos", photos, "--rows", row, *options]
    checks.run(f"{row} beside timm", 600, race, lambda lines: {"table": _table(lines)})


def _table(lines):
    return [line for line in lines if line.startswith("| ")]


def main():
    parser = parser_for(__doc__)
    parser.add_argument(
        "--out", type=Path, default=Path("runs/gpu-check"), help="results are added to those there"
    )
    parser.add_argument(
        "--cifar",
        type=Path,
        help="a folder with CIFAR-10; without it, only the rates mean anything",
    )
    parser.add_argument(
        "--photos", type=Path, help="class folders of JPEG files; by default they are generated"
    )
    parser.add_argument("--seconds", type=int, default=1200, help="for everything")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="these parts alone")
    parser.add_argument(
        "--rehearse", action="store_true", help="a few steps of each kind of check, with no GPU"
    )
    options = parser.parse_args()
    cifar = options.cifar.resolve() if options.cifar else None
    photos = options.photos.resolve() if options.photos else None
    for folder in (cifar, photos):
        if folder and not folder.is_dir():
            parser.error(f"there is no folder {folder}")
    reporter = Reporter()
    machine = runtime.start(Hardware(), reporter, training=True)
    if not (machine.accelerated or options.rehearse):
        refusal = "there is no working GPU. --rehearse tries this script on the CPU."
        parser.error(" ".join([refusal, *reporter.notes]))
    os.environ["HF_HUB_OFFLINE"] = "1"
    options.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        checks = Checks(options.out, options.seconds, scratch)
        checks.record(
            "machine",
            hardware=machine.hardware,
            precision=machine.precision,
            threads=machine.threads,
            torch=torch.__version__,
            rehearsal=options.rehearse,
        )
        if "tests" in options.only:
            run_tests(checks, options.rehearse)
        if "small" in options.only:
            time_small_images(checks, cifar, options.rehearse)
        if "photos" in options.only:
            time_photos(checks, photos, options.rehearse)
    sys.exit(not checks.passed)


if __name__ == "__main__":
    main()
