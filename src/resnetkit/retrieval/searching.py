"""Looking an image up in an index."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torch import Tensor

from resnetkit.config.card import Windowing
from resnetkit.core.errors import ResnetkitError, listing
from resnetkit.core.problems import other_scale
from resnetkit.core.progress import Reporter
from resnetkit.data.inputs import ImageInputs
from resnetkit.results import Match
from resnetkit.retrieval.encodings import descriptors_of
from resnetkit.retrieval.store import IndexFolder
from resnetkit.runtime import Runtime
from resnetkit.tasks.features import FeatureExtractor
from resnetkit.weights import file


@dataclass(frozen=True)
class Ranking:
    matches: list[Match]  # the best first
    folder: Path  # that was indexed
    query: ImageInputs
    windowing: Windowing  # of the index


def best_matches(
    index: IndexFolder, query: Path, top: int, runtime: Runtime, reporter: Reporter
) -> Ranking:
    """Return the `top` indexed images that are most like the image in the file `query`."""
    if top < 1:
        raise ResnetkitError(f"--top must be 1 or more, not {top}.")
    contents = index.read(to_update=False)
    model = file.load(index.model_path)
    if file.digest(model) != contents.header.digest:
        raise ResnetkitError(
            f"{index.model_path} is not the model that made this index ({contents.header.model})."
        )
    extractor = FeatureExtractor(model, runtime)
    inputs = ImageInputs([query], model.card.windowing)  # keeps a pipe's content, to read it twice
    pixels = np.stack([extractor.prepare(inputs, 0)])
    reporter.note_problems(other_scale(query, warning) for warning in inputs.warnings.values())
    (query_vector,) = contents.encoder(descriptors_of(extractor, pixels))
    with runtime.applied():
        neighbours = nearest(contents.vectors, query_vector, top)

    folder = Path(contents.header.folder)
    matches = [Match(str(folder / contents.names[row]), cosine) for row, cosine in neighbours]
    gone = [match.path for match in matches if not Path(match.path).exists()]
    if gone:
        reporter.note(f"These have moved or gone, so run `resnet index` again: {listing(gone, 3)}.")
    return Ranking(matches, folder, inputs, model.card.windowing)


def nearest(vectors: Tensor, query: Tensor, top: int) -> list[tuple[int, float]]:
    """Return the best rows with their cosines. The search is exact, and ties keep their order."""
    cosines, rows = (vectors @ query).sort(descending=True, stable=True)
    return list(zip(rows[:top].tolist(), cosines[:top].clamp(-1, 1).tolist(), strict=True))
