"""`info`: describing a model."""

from resnetkit.core.files import PathLike
from resnetkit.core.progress import ProgressCallback, Reporter
from resnetkit.results import KnownNames, ModelInfo
from resnetkit.workflows import describing


def info(
    model: PathLike | None = None, *, progress: ProgressCallback | None = None
) -> ModelInfo | KnownNames:
    """Return a model's layers, cost, classes and preprocessing, or with none the known names."""
    if model is None:
        return describing.known_names()
    return describing.describe(model, Reporter(progress))
