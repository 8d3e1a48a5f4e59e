"""What the benchmarks share: arguments, tables, measured commands and photos of a given size.

This imports nothing of resnetkit, so that a script can time that import.
"""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

IMAGENET_PIXELS = 500 * 375
CAMERA_PIXELS = 12_000_000


def parser_for(description):
    return argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )


def print_row(*cells):
    """Print a row of a Markdown table."""
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_headings(*headings):
    print_row(*headings)
    print("|---" * len(headings) + "|")


def print_table(headings, rows):
    print_headings(*headings)
    for row in rows:
        print_row(*row)
    print(flush=True)


def median_and_range(rates):
    return f"{statistics.median(rates):,.1f} ({min(rates):,.1f} to {max(rates):,.1f})"


def measured(*command):
    """Run a Python command, and return the JSON that it prints last.

    The result gains the wall-clock `seconds` and the `peak_gb` of memory.
    """
    started = time.perf_counter()
    peak_bytes = 0
    with tempfile.TemporaryFile() as output:
        process = psutil.Popen(
            [sys.executable, *map(str, command)], stdout=output, stderr=subprocess.PIPE, text=True
        )
        with ThreadPoolExecutor(1) as pool:
            errors = pool.submit(process.stderr.read)
            while process.poll() is None:
                peak_bytes = max(peak_bytes, process.memory_info().rss)
                time.sleep(0.1)
        if process.returncode:
            sys.exit(errors.result())
        output.seek(0)
        result = json.loads(output.read().splitlines()[-1])
    return result | {"seconds": time.perf_counter() - started, "peak_gb": peak_bytes / 1e9}


def train(data, out, *options):
    """Run `resnet train` in a process of its own, and return what `measured` does."""
    return measured("-m", "resnetkit", "train", data, "--out", out, "--json", *options)


@contextlib.contextmanager
def running_server(command, announcement, **popen_options):
    """Start one of resnetkit's servers on a free port, and yield its process and its address.

    The address ends the first line of its standard error that has `announcement`.
    """
    command = [*map(str, command), "--port", "0"]
    server = psutil.Popen(command, stderr=subprocess.PIPE, text=True, **popen_options)
    try:
        line = next(line for line in server.stderr if announcement in line)
        yield server, line.split()[-1]
    finally:
        server.terminate()


def photos_of(folder, count=None):
    """Return the training JPEGs of class folders, or `count` of them at even steps."""
    folder = Path(folder)
    if (folder / "train").is_dir():
        folder /= "train"
    files = sorted(folder.glob("*/*.[jJ][pP]*[gG]"))
    if not count:
        return files
    step = max(1, len(files) // count)
    return files[::step][:count]


def resized(files, target, pixels):
    """Write copies of about `pixels` pixels into class folders under `target`, and return that.

    Grain gives them the file size, and so the decoding time, of real photos.
    """

    def write(number, file):
        image = Image.open(file).convert("RGB")
        scale = (pixels / (image.width * image.height)) ** 0.5
        large = np.asarray(image.resize((round(image.width * scale), round(image.height * scale))))
        grain = np.random.default_rng(number).integers(0, 10, (*large.shape[:2], 1), dtype=np.uint8)
        path = Path(target, file.parent.name, f"{number}.jpg")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.minimum(large, 255 - grain) + grain).save(path, quality=90)

    with ThreadPoolExecutor() as pool:
        list(pool.map(write, range(len(files)), files))
    return target
