"""Looking an image up in an index."""

from dataclasses import dataclass
from pathlib import Path

from resnetkit.core.errors import ResnetkitError, listing
from resnetkit.core.progress import Reporter
from resnetkit.data.inputs import ImageInputs
from resnetkit.results import Match
from resnetkit.retrieval.indexing import descriptors_of
from resnetkit.retrieval.store import IndexFolder, nearest
from resnetkit.runtime import Runtime
from resnetkit.weights import file
from resnetkit.workflows.models import classifier_of


@dataclass(frozen=True)
class Matches:
    best_first: list[Match]
    folder: Path  # that was indexed


def best_matches(
    index: IndexFolder, image: ImageInputs, top: int, runtime: Runtime, reporter: Reporter
) -> Matches:
    """The `top` indexed images that are most like the first of `image`."""
    if top < 1:
        raise ResnetkitError(f"--top must be 1 or more, not {top}.")
    contents, model = index.read(to_update=False), file.load(index.model)
    if file.digest(model) != contents.header.digest:
        raise ResnetkitError(
            f"{index.model} is not the model that made this index ({contents.header.model})."
        )
    classifier = classifier_of(model, runtime)
    pixels = classifier.prepare(image, 0).centre
    (query,) = contents.encoder(descriptors_of(classifier, pixels[None].copy()))
    with runtime.applied():
        found = nearest(contents.vectors, query, top)
    matches = [
        Match(str(Path(contents.header.folder, contents.names[at])), score) for at, score in found
    ]
    if gone := [match.path for match in matches if not Path(match.path).exists()]:
        reporter.note(f"These have moved or gone, so run `resnet index` again: {listing(gone, 3)}.")
    return Matches(matches, Path(contents.header.folder))
