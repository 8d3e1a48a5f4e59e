"""The server under 16 clients beside `predict` on the same files, then under a long mix of good and bad requests."""

import argparse
import collections
import io
import random
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
from common import photos_of, resized
from PIL import Image
from speed import IMAGENET_PIXELS, spread

import resnetkit

CLIENTS, FILES = 16, 160


def rates(model, files, client, pool, rounds):
    loaded, contents, direct, served = (
        resnetkit.load(model),
        [file.read_bytes() for file in files],
        [],
        [],
    )
    for _ in range(rounds + 1):  # the first warms up
        started = time.perf_counter()
        expected = loaded.predict(files)
        between = time.perf_counter()
        answers = list(
            pool.map(lambda content: client.post("/predict", files={"file": content}), contents)
        )
        direct.append(len(files) / (between - started))
        served.append(len(files) / (time.perf_counter() - between))
    pairs = [
        (one, answer.json()["predictions"][0])
        for one, answer in zip(expected, answers, strict=True)
    ]
    share = statistics.median(served[1:]) / statistics.median(direct[1:])
    print(f"predict {spread(direct[1:])}, serve {spread(served[1:])} images a second: {share:.0%}")
    print(
        f"The same label for {sum(a.label == b['label'] for a, b in pairs)} of {len(pairs)}; ",
        end="",
    )
    print(
        f"scores differ by at most {max(abs(a.score - b['score']) for a, b in pairs):.1g}",
        flush=True,
    )


def soak(files, client, pool, server, count):
    good = [file.read_bytes() for file in files]
    Image.new("1", (12_000, 12_000)).save(huge := io.BytesIO(), "PNG")
    kinds = {  # each with the status that it must get
        "one": (200, lambda photo: {"files": {"file": photo}}),
        "two": (200, lambda photo: {"files": [("file", photo), ("file", good[0])]}),
        "text": (415, lambda photo: {"files": {"file": b"not a picture"}}),
        "cut short": (415, lambda photo: {"files": {"file": photo[: len(photo) // 2]}}),
        "too many pixels": (413, lambda photo: {"files": {"file": huge.getvalue()}}),
        "too many files": (413, lambda photo: {"files": [("file", b"x")] * 65}),
        "another field": (400, lambda photo: {"files": {"image": photo}}),
        "no form": (400, lambda photo: {"content": photo}),
    }

    def send(number):
        generator = random.Random(number)
        status, build = generator.choice(list(kinds.values()))
        try:
            found = client.post("/predict", **build(generator.choice(good))).status_code
        except httpx.TransportError as error:
            found = type(error).__name__
        return found if found == status else f"{found} in place of {status}"

    outcomes, memory = collections.Counter(), []
    for tenth in range(10):
        outcomes.update(pool.map(send, range(tenth * count // 10, (tenth + 1) * count // 10)))
        memory.append(round(server.memory_info().rss / 1e6))
    print(f"{count:,} mixed requests: {dict(outcomes)}\nMB after each tenth: {memory}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("photos", help="class folders of JPEG files")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--requests", type=int, default=10_000, help="in the mix; 0 leaves it out")
    options = parser.parse_args()
    command = [sys.executable, "-m", "resnetkit", "serve", options.model, "--port", "0"]
    server = psutil.Popen(command, stderr=subprocess.PIPE, text=True)
    try:
        address = next(line for line in server.stderr if line.startswith("Serving")).split()[-1]
        client = httpx.Client(base_url=address, timeout=120, trust_env=False)
        with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(CLIENTS) as pool, client:
            resized(photos_of(options.photos, FILES), scratch, IMAGENET_PIXELS)
            rates(options.model, photos_of(scratch), client, pool, options.rounds)
            if options.requests:
                soak(photos_of(scratch), client, pool, server, options.requests)
    finally:
        server.terminate()
        print(server.stderr.read(), end="")


if __name__ == "__main__":
    main()
