"""`predict`: a model's answers for files."""

import os
from collections.abc import Callable, Sequence

from resnetkit.config.hardware import AUTO, Hardware
from resnetkit.config.own_functions import Function
from resnetkit.core.errors import ResnetkitError
from resnetkit.core.files import PathLike, as_list
from resnetkit.core.progress import ProgressCallback, Reporter
from resnetkit.data.tree import is_image
from resnetkit.results import PredictResult
from resnetkit.tasks.outputs import PredictionJob
from resnetkit.tasks.predictor import CENTER, DEFAULT_TOP, TestOptions, check_limits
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
    masks: PathLike | None = None,
    draw: PathLike | None = None,
    coco: PathLike | None = None,
    dataset: PathLike | None = None,
    format: str | None = None,
    every: int = 1,
    protocol: str = CENTER,
    refine: bool = False,
    tiles: int | str = AUTO,
    ensemble: PathLike | Sequence[PathLike] | None = None,
    network: Function | None = None,
    device: str | None = None,
    precision: str | None = None,
    threads: int | None = None,
    backend: str | None = None,
    progress: ProgressCallback | None = None,
    stream: Callable[[PredictResult], None] | None = None,
) -> PredictResult:
    """Predict for image files, the images under folders, and the frames of videos.

    An unreadable file's prediction has an `error`. `stream` is called as each image is finished,
    with a result that holds just its prediction.
    """
    if is_image(os.fspath(model)):
        raise ResnetkitError(
            f"{model} is an image. The model comes first: resnet predict MODEL PATH..."
        )
    is_in_memory = hasattr(paths, "size")  # as Pillow images and arrays have
    if is_in_memory or not all(isinstance(path, str | os.PathLike) for path in as_list(paths)):
        raise ResnetkitError(
            "This takes paths. For images in memory, use resnetkit.load(MODEL).predict(IMAGES)."
        )
    ranked = top is not None
    if top is None:
        top = DEFAULT_TOP
    check_limits(top, min_score)
    if every < 1:
        raise ResnetkitError(f"--every must be 1 or more, not {every}.")
    if format and dataset is None:
        raise ResnetkitError("--format is the layout that --dataset writes. Add --dataset FOLDER.")
    targets = predicting.output_paths(
        files={"csv": csv, "coco": coco, "embeddings": embeddings},
        folders={"maps": maps, "masks": masks, "draw": draw, "dataset": dataset, "sort": sort},
    )
    hardware = Hardware.checked(device, precision, threads, backend)

    reporter = Reporter(progress)
    inputs = predicting.list_inputs(as_list(paths), reporter)
    models, options = [model, *as_list(ensemble)], TestOptions(protocol, refine, tiles)
    job = PredictionJob(
        predictor=loading.open_predictor(models, hardware, reporter, options, network),
        files=inputs.files,
        top=top,
        min_score=min_score,
        reporter=reporter,
        image_ids=inputs.image_ids,
        category_ids=inputs.category_ids,
        every=every,
        dataset_format=format,
        ranked=ranked,
    )
    return predicting.predict_files(job, targets, model, stream)
