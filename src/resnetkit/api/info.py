"""`info`."""

from resnetkit.core.files import PathLike
from resnetkit.core.progress import ProgressCallback, Reporter
from resnetkit.results import KnownNames, ModelInfo
from resnetkit.workflows import describing


def info(
    model: PathLike | None = None, *, progress: ProgressCallback | None = None
) -> ModelInfo | KnownNames:
    """A model's layers, cost, classes and preprocessing; with no `model`, the known names."""
    return (
        describing.known_names()
        if model is None
        else describing.describe(model, Reporter(progress))
    )
