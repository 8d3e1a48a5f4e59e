"""Making an index, or bringing one up to date."""

from dataclasses import dataclass, replace
from pathlib import Path

from resnetkit.core.errors import Interrupted, ResnetkitError, choose, counted
from resnetkit.core.problems import as_problems
from resnetkit.core.progress import Reporter
from resnetkit.data.readers import directories
from resnetkit.results import IndexResult
from resnetkit.retrieval.encodings import ENCODINGS
from resnetkit.retrieval.indexing import MOST_FITTED, Indexer
from resnetkit.retrieval.store import Contents, Header, IndexFolder
from resnetkit.runtime import Runtime
from resnetkit.weights import file
from resnetkit.workflows.models import classifier_of

DEFAULT_ENCODING = "pooled"
MAX_IMAGES = 2_000_000


@dataclass(frozen=True)
class Options:
    """As the user gave them. An existing index supplies any that are left out."""

    encoding: str | None
    dimensions: int | None
    whiten: bool

    def __post_init__(self) -> None:
        if self.encoding:
            choose("encoding", self.encoding, ENCODINGS)
        if self.dimensions is not None and self.dimensions < 2 and (self.dimensions or self.whiten):
            raise ResnetkitError(
                f"--dimensions takes 2 or more, or without --whiten 0 for no PCA, not {self.dimensions}."
            )


def update(
    target: IndexFolder,
    root: Path,
    model: file.Model,
    model_name: str,
    options: Options,
    runtime: Runtime,
    reporter: Reporter,
) -> IndexResult:
    names, indexer = list_images(root), Indexer(root, classifier_of(model, runtime), reporter)
    wanted = (options.encoding or DEFAULT_ENCODING, options.dimensions, options.whiten)
    header = Header(str(root.resolve()), model_name, file.digest(model), *wanted, fitted_on=0)
    with target.locked():
        stored = target.read() if target.exists else None
        if stored:
            _refuse_another(target, stored.header, header, options)
            indexer.reuse(names, stored)
            if not indexer.rows and stored.header.folder != header.folder:
                raise ResnetkitError(
                    f"{target.folder} is the index of {stored.header.folder}, and {root} has none of its images. "
                    "Choose another --out."
                )
        base = stored or indexer.start(names, header)
        base = replace(base, header=replace(base.header, folder=header.folder))
        try:
            indexer.complete(names, base, lambda contents: target.save(contents, model))
        except KeyboardInterrupt:
            raise Interrupted(
                f"Stopped with {counted(len(indexer.rows), 'image')} indexed. Run it again to go on."
            ) from None
        target.save(contents := indexer.contents(base), model)
    reporter.note_problems(problems := as_problems(indexer.unreadable))
    _note_fit(contents, reporter)
    before = dict(zip(stored.names, stored.states, strict=True)) if stored else {}
    return IndexResult(
        out=str(target.folder),
        images=len(indexer.rows),
        added=len(indexer.rows.keys() - before.keys()),
        changed=sum(
            before[name][2] != state[2]
            for name, (state, _) in indexer.rows.items()
            if name in before
        ),
        removed=len(before.keys() - indexer.rows.keys()),
        encoding=contents.header.encoding,
        dimensions=contents.vectors.shape[1],
        problems=problems,
        notes=reporter.notes,
    )


def list_images(root: Path) -> list[str]:
    if not root.is_dir():
        raise ResnetkitError(f"There is no folder named '{root}'.")
    names = [name for name in directories.walk(root) if directories.is_image(name)]
    if not 0 < len(names) <= MAX_IMAGES:
        raise ResnetkitError(
            f"{root} holds {len(names):,} images. An index takes from 1 to {MAX_IMAGES:,}."
        )
    return names


def _refuse_another(target: IndexFolder, stored: Header, now: Header, options: Options) -> None:
    if Path(stored.folder) in Path(now.folder).parents:
        raise ResnetkitError(
            f"{target.folder} is the index of all of {stored.folder}, and would lose what is outside {now.folder}. "
            "Give the whole folder, or choose another --out."
        )
    if stored.digest != now.digest:
        raise ResnetkitError(
            f"{target.folder} was made with other weights ({stored.model}), and vectors of two models do not compare. "
            f"Give {target.model} as the model, or choose another --out."
        )
    for key, value in (vars(options) | {"whiten": options.whiten or None}).items():
        if value is not None and value != getattr(stored, key):
            raise ResnetkitError(
                f"{target.folder} was made with another --{key} ({getattr(stored, key) or 'none'}). "
                "Leave it out, or choose another --out."
            )


def _note_fit(contents: Contents, reporter: Reporter) -> None:
    header = contents.header
    if header.fitted_on < min(MOST_FITTED, len(contents.names)) / 5:
        reporter.note(
            f"The encoding was learnt from {counted(header.fitted_on, 'image')}. A new index may match better."
        )
