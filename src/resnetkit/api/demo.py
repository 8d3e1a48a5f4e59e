"""`demo`: a whole run on bundled images."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from resnetkit.api.load import load
from resnetkit.api.train import train
from resnetkit.core.files import PathLike
from resnetkit.core.progress import ProgressCallback, Reporter
from resnetkit.data.opening import open_dataset
from resnetkit.results import DemoResult, runs

SAMPLE = Path(__file__).parents[1] / "sample"
PREDICTED = 5  # images


def demo(
    *,
    out: PathLike | None = None,
    device: str | None = None,
    precision: str | None = None,
    threads: int | None = None,
    backend: str | None = None,
    progress: ProgressCallback | None = None,
) -> DemoResult:
    """Train on the bundled Fashion-MNIST sample, score its unseen images, and predict a few."""
    hardware: dict[str, Any] = {
        "device": device,
        "precision": precision,
        "threads": threads,
        "backend": backend,
    }
    folder = out or runs.default_folder("demo", resume=False)
    result = train(
        SAMPLE,
        recipe="fast",
        epochs=6,
        out=folder,
        set={"evaluations": 6},
        progress=progress,
        **hardware,
    )
    dataset = open_dataset(SAMPLE, Reporter())
    unseen = dataset.splits["test"]
    answers = load(result.run, **hardware).predict(map(unseen.image, range(PREDICTED)))
    predictions = []
    for index, answer in enumerate(answers):
        true_label = dataset.classes[unseen.labels[index]]
        predictions.append(replace(answer, path=f"{unseen.names[index]} ({true_label})"))
    return DemoResult(**vars(result), predictions=predictions)
