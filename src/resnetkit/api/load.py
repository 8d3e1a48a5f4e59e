"""`load`."""

from resnetkit.config.hardware import Hardware
from resnetkit.core.files import PathLike
from resnetkit.core.progress import Reporter
from resnetkit.workflows import loading
from resnetkit.workflows.predicting import LoadedModel


def load(
    model: PathLike,
    *,
    device: str | None = None,
    precision: str | None = None,
    threads: int | None = None,
    backend: str | None = None,
) -> LoadedModel:
    """A model that predicts on paths, Pillow images, arrays, tensors and the content of files."""
    return LoadedModel(
        loading.open_member(
            model, Hardware.checked(device, precision, threads, backend), Reporter()
        )
    )
