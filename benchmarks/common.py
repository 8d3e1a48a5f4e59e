"""What the benchmarks share: running a command with its peak memory, and making photos of a given size."""

import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
from PIL import Image


def measured(*command):
    """The JSON that a Python command prints last, with its wall-clock `seconds` and its `peak_gb` of memory."""
    started, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile() as output:
        process = psutil.Popen(
            [sys.executable, *map(str, command)], stdout=output, stderr=subprocess.PIPE, text=True
        )
        with ThreadPoolExecutor(1) as pool:
            errors = pool.submit(process.stderr.read)
            while process.poll() is None:
                peak = max(peak, process.memory_info().rss)
                time.sleep(0.1)
        if process.returncode:
            sys.exit(errors.result())
        output.seek(0)
        result = json.loads(output.read().splitlines()[-1])
    return result | {"seconds": time.perf_counter() - started, "peak_gb": peak / 1e9}


def train(data, out, *options):
    return measured("-m", "resnetkit", "train", data, "--out", out, "--json", *options)


def photos_of(folder, count=None):
    """The training JPEGs of class folders, or `count` of them at even steps."""
    folder = Path(folder, "train") if Path(folder, "train").is_dir() else Path(folder)
    files = sorted(folder.glob("*/*.[jJ][pP]*[gG]"))
    return files[:: max(1, len(files) // count)][:count] if count else files


def resized(files, target, pixels):
    """Copies of about `pixels` pixels. Grain gives them the file size, and so the decoding time, of real photos."""

    def write(numbered):
        number, file = numbered
        image = Image.open(file).convert("RGB")
        scale = (pixels / (image.width * image.height)) ** 0.5
        large = np.asarray(image.resize((round(image.width * scale), round(image.height * scale))))
        grain = np.random.default_rng(number).integers(0, 10, (*large.shape[:2], 1), dtype=np.uint8)
        path = Path(target, file.parent.name, f"{number}.jpg")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.minimum(large, 255 - grain) + grain).save(path, quality=90)

    with ThreadPoolExecutor() as pool:
        list(pool.map(write, enumerate(files)))
    return target
