"""The tests that need a GPU, then the benchmarks, in a fixed time and with no network.

Each result is printed and added to results.jsonl as it comes, and the commands' own output goes to log.txt.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import torch
from PIL import Image

from resnetkit import runtime
from resnetkit.api.demo import SAMPLE
from resnetkit.config.hardware import Hardware
from resnetkit.core.progress import Reporter

ROOT = Path(__file__).resolve().parents[1]
PARTS = ("tests", "small", "photos")
FEWEST_SECONDS = 10  # that a check is started with


class Checks:
    def __init__(self, out, seconds, scratch):
        self.out, self.scratch, self.deadline = out, scratch, time.monotonic() + seconds
        self.passed = True

    def record(self, name, **result):
        print(line := json.dumps({"check": name, **result}), flush=True)
        with (self.out / "results.jsonl").open("a", encoding="utf-8") as results:
            print(line, file=results)

    def run(self, name, most_seconds, arguments, summarise):
        """Record what `summarise` makes of a Python command's output, or else how far the command came."""
        started, log = time.monotonic(), self.out / "log.txt"
        if (seconds := min(most_seconds, self.deadline - started)) < FEWEST_SECONDS:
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

    def train(self, name, data, *options):
        def figures(lines):
            result = json.loads(next(line for line in reversed(lines) if line.startswith("{")))
            last = json.loads((run / "metrics.jsonl").read_text(encoding="utf-8").splitlines()[-1])
            kept = {
                key: result[key]
                for key in ("architecture", "steps", "top1", "images_per_second", "notes")
            }
            return {
                "options": " ".join(map(str, options)),
                "training_seconds": last["seconds"],
                **kept,
            }

        run = Path(tempfile.mkdtemp(dir=self.scratch))
        self.run(
            name, 60, ["-m", "resnetkit", "train", data, "--out", run, "--json", *options], figures
        )


def _finish(command, output, seconds):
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
    """Class folders of smooth pictures. speed.py gives them the size and grain of ImageNet's."""
    for number, blotches in enumerate(
        np.random.default_rng(0).integers(0, 256, (count, 12, 16, 3), dtype=np.uint8)
    ):
        (path := folder / f"class{number % 10}" / f"{number}.jpg").parent.mkdir(
            parents=True, exist_ok=True
        )
        Image.fromarray(blotches).resize((160, 120), Image.Resampling.BICUBIC).save(path)
    return folder


def run_tests(checks, rehearsal):
    tests = ["--gpu", "tests/accelerator", "tests/e2e/test_cuda.py", "--numprocesses", 4]
    tests = (
        ["--pretend-device", "tests/accelerator/test_steps.py", "-k", "replayed"]
        if rehearsal
        else tests
    )
    pytest = ["-m", "pytest", "--verbose", "--tb", "short", "-p", "no:cacheprovider", *tests]
    checks.run("tests", 300, pytest, lambda lines: {"summary": lines[-1].strip("= ")})


def time_small_images(checks, cifar, rehearsal):
    data, name = (cifar, "CIFAR-10") if cifar else (SAMPLE, "the demo's sample")
    for batch_size in (16,) if rehearsal else (250, 1000):
        length = ["--steps", 6] if rehearsal else ["--epochs", 15]
        options = [
            "--recipe",
            "fast",
            *length,
            "--batch-size",
            batch_size,
            "--set",
            "compile=false",
        ]
        checks.train(f"fast on {name}", data, *options)
    for graphs in ("true",) if rehearsal else ("true", "false"):
        options = [
            "--recipe",
            "paper",
            "--steps",
            6 if rehearsal else 600,
            "--set",
            "evaluations=0",
        ]
        checks.train(f"ResNet-20 on {name}", data, *options, "--set", f"cuda_graphs={graphs}")


def time_photos(checks, photos, rehearsal):
    """This part runs last, because compiling our network and timm's may take all the time that is left."""
    photos = photos or generated_photos(Path(checks.scratch, "photos"), 40 if rehearsal else 500)
    row, options = (
        ("resnet18", ["--rounds", 1, "--uncompiled"])
        if rehearsal
        else ("resnet50-v1.5", ["--rounds", 2])
    )
    race = ["benchmarks/speed.py", "--photos", photos, "--rows", row, *options]
    checks.run(f"{row} beside timm", 600, race, lambda lines: {"table": _table(lines)})


def _table(lines):
    return [line for line in lines if line.startswith("| ")]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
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
    options, reporter = parser.parse_args(), Reporter()
    cifar, photos = (folder and folder.resolve() for folder in (options.cifar, options.photos))
    if missing := [folder for folder in (cifar, photos) if folder and not folder.is_dir()]:
        parser.error(f"there is no folder {missing[0]}")
    here = runtime.start(Hardware(), reporter, training=True)
    if not (here.accelerated or options.rehearse):
        parser.error(
            " ".join(
                [
                    "there is no working GPU. --rehearse tries this script on the CPU.",
                    *reporter.notes,
                ]
            )
        )
    os.environ["HF_HUB_OFFLINE"] = "1"
    options.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        checks = Checks(options.out, options.seconds, scratch)
        machine = {"hardware": here.hardware, "precision": here.precision, "threads": here.threads}
        checks.record("machine", **machine, torch=torch.__version__, rehearsal=options.rehearse)
        if "tests" in options.only:
            run_tests(checks, options.rehearse)
        if "small" in options.only:
            time_small_images(checks, cifar, options.rehearse)
        if "photos" in options.only:
            time_photos(checks, photos, options.rehearse)
    sys.exit(not checks.passed)


if __name__ == "__main__":
    main()
