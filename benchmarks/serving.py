"""The server under 16 clients beside `predict`, then under a mix of good and bad requests."""

import collections
import io
import random
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
from common import IMAGENET_PIXELS, median_and_range, parser_for, photos_of, resized, running_server
from PIL import Image

import resnetkit

CLIENTS = 16
FILES = 160


def compare_with_predict(model, files, client, pool, rounds):
    loaded = resnetkit.load(model)
    contents = [file.read_bytes() for file in files]

    def send(content):
        return client.post("/predict", files={"file": content})

    direct_rates, served_rates = [], []
    for _ in range(1 + rounds):
        started = time.perf_counter()
        predictions = loaded.predict(files)
        between = time.perf_counter()
        responses = list(pool.map(send, contents))
        direct_rates.append(len(files) / (between - started))
        served_rates.append(len(files) / (time.perf_counter() - between))
    del direct_rates[0], served_rates[0]  # the first round warms up
    ratio = statistics.median(served_rates) / statistics.median(direct_rates)
    print(
        f"predict {median_and_range(direct_rates)}, "
        f"serve {median_and_range(served_rates)} images a second: {ratio:.0%}"
    )

    answers = [response.json()["predictions"][0] for response in responses]
    pairs = list(zip(predictions, answers, strict=True))
    same = sum(direct.label == served["label"] for direct, served in pairs)
    gap = max(abs(direct.score - served["score"]) for direct, served in pairs)
    print(
        f"The same label for {same} of {len(pairs)}; scores differ by at most {gap:.1g}", flush=True
    )


def soak(files, client, pool, server, count):
    """Send `count` requests of all kinds, and print their outcomes and the server's memory."""
    good = [file.read_bytes() for file in files]
    huge = io.BytesIO()
    Image.new("1", (12_000, 12_000)).save(huge, "PNG")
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
            outcome = client.post("/predict", **build(generator.choice(good))).status_code
        except httpx.TransportError as error:
            outcome = type(error).__name__
        return outcome if outcome == status else f"{outcome} in place of {status}"

    outcomes, memory = collections.Counter(), []
    for tenth in range(10):
        outcomes.update(pool.map(send, range(tenth * count // 10, (tenth + 1) * count // 10)))
        memory.append(round(server.memory_info().rss / 1e6))
    print(f"{count:,} mixed requests: {dict(outcomes)}\nMB after each tenth: {memory}")


def main():
    parser = parser_for(__doc__)
    parser.add_argument("model")
    parser.add_argument("photos", help="class folders of JPEG files")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--requests", type=int, default=10_000, help="in the mix; 0 leaves it out")
    options = parser.parse_args()
    command = [sys.executable, "-m", "resnetkit", "serve", options.model]
    with (
        running_server(command, "Serving") as (server, address),
        httpx.Client(base_url=address, timeout=120, trust_env=False) as client,
        ThreadPoolExecutor(CLIENTS) as pool,
        tempfile.TemporaryDirectory() as scratch,
    ):
        files = photos_of(resized(photos_of(options.photos, FILES), scratch, IMAGENET_PIXELS))
        compare_with_predict(options.model, files, client, pool, options.rounds)
        if options.requests:
            soak(files, client, pool, server, options.requests)
    print(server.stderr.read(), end="")


if __name__ == "__main__":
    main()
