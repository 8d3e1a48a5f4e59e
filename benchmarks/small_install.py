"""The small install's size, a cold start of `predict`, and the server's memory.

It carries out the Dockerfile's steps in a new virtual environment, so it checks those where there
is no Docker.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
from common import CAMERA_PIXELS, parser_for, photos_of, resized, running_server

ROOT = Path(__file__).parents[1]
CLIENTS = 8


def steps(instruction):
    """Return the arguments of each of the Dockerfile's lines with this instruction."""
    lines = (ROOT / "Dockerfile").read_text().splitlines()
    return [
        line.removeprefix(instruction).strip()
        for line in lines
        if line.startswith(instruction + " ")
    ]


def install(folder, environment):
    venv.create(folder / "venv", with_pip=True, symlinks=True)
    context = folder / "source"
    context.mkdir()
    for source, target in map(str.split, steps("COPY")):
        copy = shutil.copytree if (ROOT / source).is_dir() else shutil.copy
        copy(ROOT / source, context / target)
    for command in steps("RUN"):
        subprocess.run(
            command, shell=True, cwd=context, env=environment, check=True, stdout=subprocess.DEVNULL
        )


def megabytes(folder):
    """Return a folder's size on disk, as `du` counts it."""
    return sum(path.lstat().st_blocks for path in folder.rglob("*")) * 512 / 1e6


def cold_start(model, photo, options, environment):
    """Time `predict` in new processes. The operating system has the files in its cache."""
    seconds = []
    for _ in range(options.rounds):
        started = time.perf_counter()
        subprocess.run(
            ["resnet", "predict", model, photo], env=environment, check=True, capture_output=True
        )
        seconds.append(time.perf_counter() - started)
    return f"{statistics.median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})"


def peak_megabytes(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def served(model, loads, environment):
    """Describe the server's peak memory once it listens, and after each load."""
    in_place_of_dockers = {"/model.onnx": str(model), "0.0.0.0": "127.0.0.1"}
    command = json.loads(steps("ENTRYPOINT")[0])
    for argument in json.loads(steps("CMD")[0]):
        command.append(in_place_of_dockers.get(argument, argument))
    popen_options = {"env": environment, "stdout": subprocess.DEVNULL}
    with (
        running_server(command, "Serving", **popen_options) as (server, address),
        httpx.Client(base_url=address, timeout=300, trust_env=False) as client,
    ):
        port = address.rpartition(":")[2]
        health_check = json.loads(steps("HEALTHCHECK CMD")[0])
        health_check = [part.replace("8000", port) for part in health_check]
        subprocess.run(health_check, env=environment, check=True)

        def send(file):
            client.post("/predict", files={"file": file.read_bytes()}).raise_for_status()

        peaks = {"started": peak_megabytes(server)}
        for name, (clients, files) in loads.items():
            with ThreadPoolExecutor(clients) as pool:
                list(pool.map(send, files))
            peaks[name] = peak_megabytes(server)
    if server.wait():
        sys.exit(server.stderr.read())
    return ", ".join(f"{name} {peak:.0f}" for name, peak in peaks.items())


def main():
    parser = parser_for(__doc__)
    parser.add_argument("photos", help="class folders of JPEG files")
    parser.add_argument("models", nargs="+", type=Path, help=".onnx exports")
    parser.add_argument("--rounds", type=int, default=7, help="of the cold start")
    parser.add_argument("--requests", type=int, default=64, help="in each load")
    parser.add_argument(
        "--keep", type=Path, help="a folder for the install and the large photos, to use again"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.keep or Path(scratch)).resolve()
        environment = {
            name: value for name, value in os.environ.items() if not name.startswith("PYTHON")
        }
        environment["PATH"] = f"{folder / 'venv/bin'}{os.pathsep}{os.environ['PATH']}"
        if not (folder / "venv").exists():
            install(folder, environment)
            resized(photos_of(options.photos, CLIENTS), folder / "large", CAMERA_PIXELS)
        has_torch = any(folder.glob("venv/lib/*/site-packages/torch"))
        size = megabytes(folder / "venv")
        print(f"The environment has {size:.0f} MB, {'with' if has_torch else 'without'} torch.")
        photos = photos_of(options.photos, options.requests)
        loads = {
            "one client": (1, photos[:CLIENTS]),
            f"{CLIENTS} clients": (CLIENTS, photos),
            "with 12 megapixels": (CLIENTS, photos_of(folder / "large") * 2),
        }
        for model in options.models:
            if options.rounds:
                seconds = cold_start(model, photos[0], options, environment)
                print(f"{model.name}: a cold start takes {seconds}")
            if options.requests:
                peaks = served(model, loads, environment)
                print(f"{model.name}: the server's peak MB: {peaks}", flush=True)


if __name__ == "__main__":
    main()
