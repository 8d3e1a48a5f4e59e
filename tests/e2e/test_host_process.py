"""resnetkit as a guest: a program that calls it finds its own process as it left it."""

import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import matplotlib
import pytest
import torch
from helpers import FIXTURES, TINY, finished, picture, python, save, weights

import resnetkit
from resnetkit.reports import plots

PROGRAM = """
import ctypes, json, logging, os, platform, random, signal, sys
# What merely importing a dependency does is not ours to undo, so these are imported first.
import matplotlib, numpy, sklearn.cluster, torch
from PIL import Image

def mapped_blocks():
    '''glibc gives a large block a mapping of its own, unless it has been told to keep memory.'''
    if platform.libc_ver()[0] != "glibc":
        return None
    class Info(ctypes.Structure):
        _fields_ = [(f"field{number}", ctypes.c_size_t) for number in range(10)]
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Info
    before = mallinfo().field3  # hblks: the number of mapped blocks
    block = torch.empty(1 << 28, dtype=torch.uint8)
    return mallinfo().field3 - before

def state():
    return {
        "threads": torch.get_num_threads(),
        "torch's generator": hash(torch.get_rng_state().numpy().tobytes()),
        "other generators": [hash(random.getstate()), hash(numpy.random.get_state()[1].tobytes())],
        "gradients": torch.is_grad_enabled(),
        "pixel limit": Image.MAX_IMAGE_PIXELS,
        "allocator": mapped_blocks(),
        "plot style": [matplotlib.rcParams[key] for key in ("font.size", "svg.fonttype")],
        "telemetry": sorted(name for name in os.environ if "TELEMETRY" in name),
        "signals": [repr(signal.getsignal(number)) for number in (signal.SIGINT, signal.SIGTERM)],
        "logging": logging.root.manager.disable,
    }

for name in [name for name in os.environ if "TELEMETRY" in name]:
    del os.environ[name]
torch.set_num_threads(3)
torch.set_grad_enabled(False)
states = {"before": state()}
import resnetkit
photos, start, fixtures = sys.argv[1:]
photo = f"{photos}/a/0.png"
for name, call in {
    "train": lambda: resnetkit.train(photos, model=start, steps=2, threads=1, out="run"),
    "load": lambda: resnetkit.load("run", threads=1).predict(photo),
    "load an export": lambda: resnetkit.load(f"{fixtures}/export-1.onnx").predict(photo),
    "eval": lambda: resnetkit.eval("run", photos, threads=1, report="page.html"),
    "info": lambda: resnetkit.info(f"{fixtures}/detector-1.safetensors"),
    "export": lambda: resnetkit.export("run", out="model.onnx", threads=1),
    "index": lambda: resnetkit.index("run", photos, out="index", threads=1),
}.items():
    call()
    states[name] = state()
print(json.dumps(states))
"""


def test_no_call_changes_the_process(photos, trained):
    states = json.loads(finished(python("-c", PROGRAM, photos, trained.run, FIXTURES))[0])
    assert states == dict.fromkeys(states, states["before"])


def test_the_threads_that_were_asked_for_are_in_force_during_the_call(photos):
    seen = set()

    def progress(event):
        if not event.text.startswith("Layout"):  # the data is opened before torch is touched
            seen.add(torch.get_num_threads())

    resnetkit.train(photos, **TINY, steps=2, threads=5, progress=progress)
    assert seen == {5}


def test_two_threads_train_the_same_weights_as_one(photos):
    # Stochastic depth draws from torch's generator at every step.
    settings = {"stochastic_depth": 0.5, "zero_last_norm": False, "evaluations": 0}

    def trained_weights(out):
        options = {"model": "cifar-resnet8", "recipe": "modern", "steps": 12, "batch_size": 8}
        return weights(resnetkit.train(photos, **options, set=settings, device="cpu", out=out).run)

    alone = trained_weights("alone")
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(trained_weights, ["first", "second"])
    assert first == second == alone


def test_plots_from_two_threads_leave_no_style_behind():
    """Unguarded, the second thread would take the first one's style for the caller's."""
    before = dict(matplotlib.rcParams)
    entered, first_left = threading.Event(), threading.Event()

    def second():
        with plots.styled():
            entered.set()
            first_left.wait(10)

    thread = threading.Thread(target=second)
    with plots.styled():
        thread.start()
        entered.wait(0.2)
    first_left.set()
    thread.join()
    assert dict(matplotlib.rcParams) == before


@pytest.mark.parametrize("name", ["export-1.onnx", "export-4.onnx", "detector-1.onnx"])
def test_an_export_answers_without_torch(tmp_path, name):
    photo = save(picture(1, 1000), tmp_path / "photo.png")
    script = "import sys; sys.modules.update(torch=None); from resnetkit.cli import main; main()"
    process = python("-c", script, "predict", FIXTURES / name, photo, "--min-score", 0, "--json")
    answer = json.loads(finished(process)[0])
    (expected,) = resnetkit.load(FIXTURES / name).predict(photo, min_score=0)
    assert answer["label"] == expected.label
    assert answer["score"] == pytest.approx(expected.score, abs=1e-5)


@contextlib.contextmanager
def double_precision():
    torch.set_default_dtype(torch.float64)
    try:
        yield
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    "mode", [double_precision, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_the_callers_modes_change_no_result(photos, trained, mode):
    def predict(model):
        return resnetkit.load(model, device="cpu").predict(picture(0, 999), min_score=0)

    def outcome():
        run = resnetkit.train(photos, model=trained.run, steps=2, device="cpu").run
        return weights(run), predict(run), predict(FIXTURES / "detector-1.safetensors")

    with mode():
        inside = outcome()
    assert inside == outcome()


def test_a_callers_autocast_does_not_keep_the_first_steps_weights(photos):
    def outcome():
        hardware = {"device": "cpu", "precision": "bf16", "backend": "torch"}
        return weights(resnetkit.train(photos, **TINY, steps=3, batch_size=4, **hardware).run)

    with torch.autocast("cpu"):
        inside = outcome()
    assert inside == outcome()
