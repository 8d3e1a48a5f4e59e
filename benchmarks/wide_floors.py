"""The floors of `wide.py`: work that a row cannot do without, timed alone.

A floor is a function of the inputs that returns `Seconds`. A row adds up several.
"""

import functools
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch
from PIL import Image

import resnetkit
from resnetkit.api.demo import SAMPLE
from resnetkit.config.hardware import Hardware
from resnetkit.core.files import write_atomically
from resnetkit.core.progress import Reporter
from resnetkit.data.inputs import ImageInputs, as_inputs
from resnetkit.exporting.graph import quietly
from resnetkit.workflows.loading import open_predictor

ROUNDS = 3  # of which a floor takes the fastest
SIDE = 224
PASSES_IN_A_STEP = 3  # the backward pass costs two forward passes
DEMO_EPOCHS = 6
STUDY_BATCH = 16
STUDY_NETWORKS = ("cifar-plain20", "cifar-resnet20")


@dataclass(frozen=True)
class Seconds:
    clock: float = 0
    cpu: float = 0  # user and system, on all threads

    def __add__(self, other):
        return Seconds(self.clock + other.clock, self.cpu + other.cpu)

    def __mul__(self, factor):
        return Seconds(self.clock * factor, self.cpu * factor)


def timed(function, *arguments, **keywords):
    """Return the time of a call, with that of any processes that it waits for."""
    clock, cpu = time.perf_counter(), _cpu_seconds()
    function(*arguments, **keywords)
    return Seconds(time.perf_counter() - clock, _cpu_seconds() - cpu)


def _cpu_seconds():
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def _fastest(function, *arguments, **keywords):
    rounds = [timed(function, *arguments, **keywords) for _ in range(ROUNDS)]
    return Seconds(min(seconds.clock for seconds in rounds), min(seconds.cpu for seconds in rounds))


# Starting a process


@functools.cache
def importing(modules):
    """Return the time of a Python that imports `modules`, and does nothing else."""
    script = f"import gc, os; gc.disable(); import {modules}; os._exit(0)"
    return _fastest(subprocess.run, [sys.executable, "-c", script], check=True)


# Reading files


def decoding(inputs):
    return _decoding(tuple(inputs.files))


def decoding_one(inputs):
    return _decoding((inputs.photo,))


def decoding_boxed(inputs):
    return _decoding(tuple(inputs.boxed_files))


@functools.cache
def _decoding(files):
    def decode(file):
        with Image.open(file) as image:
            image.draft("RGB", (SIDE, SIDE))
            image.convert("RGB").resize((SIDE, SIDE), Image.Resampling.BILINEAR)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return _fastest(lambda: list(pool.map(decode, files)))


def reading_weights(inputs):
    return _fastest(Path(inputs.model_file).read_bytes)


def writing_weights(inputs):
    return _fastest(write_atomically, inputs.new, Path(inputs.model_file).read_bytes())


def reading_default_weights(inputs):
    return _fastest(Path(inputs.models.default_classifier, "model.safetensors").read_bytes)


def drawing_weights(inputs):
    """Drawing as many random numbers as the architecture has weights."""
    return _fastest(torch.randn, resnetkit.info(inputs.architecture).parameters)


# Networks


@functools.cache
def _one_pass(model, file, precision=None):
    """Return a model's time for one image, in full batches that are decoded already."""
    predictor = open_predictor([model], Hardware.checked(None, precision, None), Reporter())
    images = ImageInputs(as_inputs(file), predictor.card.windowing)
    batch = [predictor.prepare(images, 0)] * predictor.batch_size
    return _fastest(predictor.run, batch) * (1 / len(batch))


def classifying_one(inputs):
    return _one_pass(inputs.models.classifier, inputs.files[0])


def classifying(inputs):
    return classifying_one(inputs) * len(inputs.files)


def classifying_in_fp32(inputs):
    return _one_pass(inputs.models.classifier, inputs.files[0], "fp32") * len(inputs.files)


def one_epoch(inputs):
    return classifying(inputs) * PASSES_IN_A_STEP


def default_network_once(inputs):
    return _one_pass(inputs.models.default_classifier, inputs.files[0])


def default_network(inputs):
    return default_network_once(inputs) * len(inputs.files)


def running_export_once(inputs):
    return _one_pass(inputs.models.export, inputs.files[0])


def running_export(inputs):
    return running_export_once(inputs) * len(inputs.files)


def detecting(inputs):
    return _one_pass(inputs.models.detector, inputs.boxed_files[0]) * len(inputs.boxed_files)


def detector_steps(inputs):
    passes = PASSES_IN_A_STEP * inputs.detector_steps * inputs.detector_batch
    return _one_pass(inputs.models.detector, inputs.boxed_files[0]) * passes


def study_steps(inputs):
    passes = PASSES_IN_A_STEP * inputs.study_steps * STUDY_BATCH
    return sum((_one_pass(name, inputs.files[0]) for name in STUDY_NETWORKS), Seconds()) * passes


@functools.cache
def demo_steps(inputs):
    """One prediction for each image and epoch. It is two passes, since the recipe mirrors."""
    run = resnetkit.train(SAMPLE, recipe="fast", steps=1, out=inputs.new).run
    passes = DEMO_EPOCHS * resnetkit.check(SAMPLE).splits["train"]
    return _one_pass(run, inputs.files[0]) * passes


def tracing(inputs):
    """torch's own export of the classifier, in a process that has exported before."""
    return _tracing(inputs.models.classifier)


@functools.cache
def _tracing(model):
    example = torch.zeros(2, 3, SIDE, SIDE)
    with quietly():
        return _fastest(torch.onnx.export, resnetkit.load(model).module, (example,), verbose=False)
