"""`predict`."""

import os
from collections.abc import Callable, Sequence

from resnetkit.config.hardware import AUTO, Hardware
from resnetkit.core.errors import ResnetkitError
from resnetkit.core.files import PathLike, as_list
from resnetkit.core.progress import ProgressCallback, Reporter
from resnetkit.data.readers import directories
from resnetkit.results import PredictResult
from resnetkit.tasks.outputs import PredictionJob
from resnetkit.tasks.predictor import CENTER, TestOptions, check_limits
from resnetkit.workflows import loading, predicting


def predict(
    model: PathLike,
    paths: PathLike | Sequence[PathLike],
    *,
    top: int | None = None,
    min_score: float | None = None,
    csv: PathLike | None = None,
    maps: PathLike | None = None,
    sort: PathLike | None = None,
    embeddings: PathLike | None = None,
    draw: PathLike | None = None,
    coco: PathLike | None = None,
    dataset: PathLike | None = None,
    format: str | None = None,
    every: int = 1,
    protocol: str = CENTER,
    refine: bool = False,
    tiles: int | str = AUTO,
    ensemble: PathLike | Sequence[PathLike] | None = None,
    device: str | None = None,
    precision: str | None = None,
    threads: int | None = None,
    backend: str | None = None,
    progress: ProgressCallback | None = None,
    stream: Callable[[PredictResult], None] | None = None,
) -> PredictResult:
    """Label image files, all the images under folders, and videos' frames. An unreadable file gives an `error`.

    `stream` is called as each image is finished, with a result that holds just its prediction.
    """
    if directories.is_image(os.fspath(model)):
        raise ResnetkitError(
            f"{model} is an image. The model comes first: resnet predict MODEL PATH..."
        )
    given = (
        [] if (one_image := hasattr(paths, "size")) else as_list(paths)
    )  # Pillow images and arrays have a size
    if one_image or not all(isinstance(path, str | os.PathLike) for path in given):
        raise ResnetkitError(
            "This takes paths. For images in memory, use resnetkit.load(MODEL).predict(IMAGES)."
        )
    top, ranked = (predicting.TOP, False) if top is None else (top, True)
    check_limits(top, min_score)
    if every < 1:
        raise ResnetkitError(f"--every must be 1 or more, not {every}.")
    if format and dataset is None:
        raise ResnetkitError("--format is the layout that --dataset writes. Add --dataset FOLDER.")
    outputs = {"csv": csv, "coco": coco, "maps": maps, "draw": draw, "dataset": dataset}
    targets = predicting.output_paths(outputs | {"sort": sort, "embeddings": embeddings})
    reporter, hardware = Reporter(progress), Hardware.checked(device, precision, threads, backend)
    listed, category_ids = predicting.list_images(given, reporter)
    predictor = loading.open_predictor(
        [model, *as_list(ensemble)], hardware, reporter, TestOptions(protocol, refine, tiles)
    )
    files, image_ids = [file for file, _ in listed], [image_id for _, image_id in listed]
    job = PredictionJob(
        predictor, files, top, min_score, reporter, image_ids, category_ids, every, format, ranked
    )
    return predicting.predict_files(job, targets, model, stream)
