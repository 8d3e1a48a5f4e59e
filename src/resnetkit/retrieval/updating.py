"""Making an index of a folder of images, or bringing one up to date.

A new index fits its encoder to a sample of the images. An existing one keeps its encoder, and the
vector of every file whose content it knows. Both then encode the files that remain.
"""

import hashlib
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from resnetkit.config.card import Windowing
from resnetkit.core.errors import Interrupted, ResnetkitError, choose, counted
from resnetkit.core.problems import Problem, as_problems, other_scale
from resnetkit.core.progress import Reporter
from resnetkit.data.checks import depths
from resnetkit.data.decode import decode
from resnetkit.data.sources.files import Files
from resnetkit.data.transforms.window import warning_of
from resnetkit.data.tree import Tree
from resnetkit.data.workers import chunks
from resnetkit.results import IndexResult
from resnetkit.retrieval import encodings
from resnetkit.retrieval.encodings import ENCODINGS, Encoder, descriptors_of
from resnetkit.retrieval.store import FileStamp, IndexContents, IndexFolder, IndexHeader
from resnetkit.runtime import Runtime
from resnetkit.tasks import continuing
from resnetkit.tasks.features import FeatureExtractor
from resnetkit.weights import file

DEFAULT_ENCODING = "pooled"
MAX_IMAGES = 2_000_000
MAX_SAMPLE_IMAGES = 4000  # that an encoder is fitted to
MAX_SAMPLE_BYTES = 400_000_000  # of their descriptors
OUTGROWN_FACTOR = 5  # the user is told when a new index would have this many times the sample
SAVE_SECONDS = 180
DIGEST_LENGTH = 32  # hexadecimal digits


@dataclass(frozen=True)
class IndexOptions:
    """The options as the user gave them. An existing index supplies any that are left out."""

    encoding: str | None
    dimensions: int | None
    whiten: bool

    def __post_init__(self) -> None:
        if self.encoding:
            choose("encoding", self.encoding, ENCODINGS)
        without_pca = self.dimensions == 0 and not self.whiten
        if self.dimensions is not None and self.dimensions < 2 and not without_pca:
            raise ResnetkitError(
                "--dimensions takes 2 or more, or without --whiten 0 for no PCA, "
                f"not {self.dimensions}."
            )


def update(
    index: IndexFolder,
    root: Path,
    model: file.Model,
    model_name: str,
    options: IndexOptions,
    runtime: Runtime,
    reporter: Reporter,
) -> IndexResult:
    """Make `index` hold the images under `root`, and return what has changed."""
    names = _list_images(root)
    if index.exists and index.model_path.is_file() and not model.card.windowing.window:
        windowing = file.load(index.model_path).card.windowing
    elif continuing.keeps_its_windowing(model.card):
        windowing = model.card.windowing
    else:
        windowing = depths.for_images(Files(root), names, runtime.threads, reporter)
    model = replace(model, card=model.card.with_windowing(windowing))
    indexer = _Indexer(root, names, FeatureExtractor(model, runtime), reporter)
    folder = root.resolve()
    digest = file.digest(model)
    with index.locked():
        stored = index.read() if index.exists else None
        if stored:
            _require_same_source(index, stored.header, folder, digest)
            _require_same_options(index, stored.header, options)
            indexer.reuse_vectors(stored)
            if not indexer.rows and stored.header.folder != str(folder):
                raise ResnetkitError(
                    f"{index.path} is the index of {stored.header.folder}, and {root} has none of "
                    "its images. Choose another --out."
                )
            encoder = stored.encoder
            header = replace(stored.header, folder=str(folder))
        else:
            encoder = indexer.fit_encoder(options)
            header = IndexHeader(
                folder=str(folder),
                model=model_name,
                digest=digest,
                encoding=encoder.encoding,
                dimensions=options.dimensions,
                whiten=options.whiten,
                fitted_on=len(indexer.rows),
            )

        def save() -> IndexContents:
            contents = indexer.contents(header, encoder)
            index.save(contents, model)
            return contents

        indexer.encode_the_rest(encoder, save)
        contents = save()

    problems = as_problems(indexer.unreadable) + indexer.other_scales
    reporter.note_problems(problems)
    if header.fitted_on * OUTGROWN_FACTOR < min(MAX_SAMPLE_IMAGES, len(contents.names)):
        sample = counted(header.fitted_on, "image")
        reporter.note(f"The encoding was learnt from {sample}. A new index may match better.")
    return _result(index, stored, contents, problems, reporter)


def _list_images(root: Path) -> list[str]:
    if not root.is_dir():
        raise ResnetkitError(f"There is no folder named '{root}'.")
    names = Tree(root).images_under()
    if not 0 < len(names) <= MAX_IMAGES:
        raise ResnetkitError(
            f"{root} holds {len(names):,} images. An index takes from 1 to {MAX_IMAGES:,}."
        )
    return names


def _require_same_source(
    index: IndexFolder, stored: IndexHeader, folder: Path, model_digest: str
) -> None:
    """Refuse a part of the folder that was indexed, and another model."""
    if Path(stored.folder) in folder.parents:
        raise ResnetkitError(
            f"{index.path} is the index of all of {stored.folder}, and would lose what is outside "
            f"{folder}. Give the whole folder, or choose another --out."
        )
    if stored.digest != model_digest:
        raise ResnetkitError(
            f"{index.path} was made with other weights ({stored.model}), and vectors of two models "
            f"do not compare. Give {index.model_path} as the model, or choose another --out."
        )


def _require_same_options(index: IndexFolder, stored: IndexHeader, options: IndexOptions) -> None:
    requested = {
        "encoding": options.encoding,
        "dimensions": options.dimensions,
        "whiten": options.whiten or None,  # a flag that is off was left out
    }
    for option, value in requested.items():
        stored_value = getattr(stored, option)
        if value is not None and value != stored_value:
            raise ResnetkitError(
                f"{index.path} was made with another --{option} ({stored_value or 'none'}). "
                "Leave it out, or choose another --out."
            )


def _result(
    index: IndexFolder,
    before: IndexContents | None,
    after: IndexContents,
    problems: list[Problem],
    reporter: Reporter,
) -> IndexResult:
    """Count what an update has added, changed and removed."""
    old = before.stamps_by_name() if before else {}
    new = after.stamps_by_name()
    return IndexResult(
        out=str(index.path),
        images=len(new),
        added=len(new.keys() - old.keys()),
        changed=sum(old[name].digest != new[name].digest for name in new.keys() & old.keys()),
        removed=len(old.keys() - new.keys()),
        encoding=after.header.encoding,
        dimensions=after.vectors.shape[1],
        problems=problems,
        notes=reporter.notes,
    )


class _IndexRow(NamedTuple):
    stamp: FileStamp
    vector: Tensor


@dataclass(frozen=True)
class _DescribedBatch:
    stamps: dict[str, FileStamp]  # by name, of the readable files
    descriptors: Tensor  # of the same files, in the same order


class _Indexer:
    """Gathers a row for each of the files `names` under `root`."""

    def __init__(
        self, root: Path, names: list[str], extractor: FeatureExtractor, reporter: Reporter
    ) -> None:
        self.root = root
        self.names = names
        self.extractor = extractor
        self.reporter = reporter
        self.rows: dict[str, _IndexRow] = {}
        self.unreadable: dict[str, str] = {}  # the reason, by name
        self.other_scales: list[Problem] = []

    def fit_encoder(self, options: IndexOptions) -> Encoder:
        """Return an encoder that is fitted to a sample of the files, which get the first rows."""
        encoding = options.encoding or DEFAULT_ENCODING
        batches = []
        for batch in self._describe(self._sample(encoding), "learning the encoding"):
            if encoding == "pooled":  # it needs only the mean, which takes far less memory
                batch = replace(batch, descriptors=batch.descriptors.float().mean(1, keepdim=True))
            batches.append(batch)
        if not batches:
            name, reason = self.unreadable.popitem()
            raise ResnetkitError(
                f"None of the images in {self.root} can be read. For one, {name}: {reason}."
            )
        descriptors = torch.cat([batch.descriptors for batch in batches])
        encoder = encodings.fit(encoding, descriptors, options.dimensions, options.whiten)
        for batch in batches:
            self._add_rows(batch, encoder)
        return encoder

    def reuse_vectors(self, stored: IndexContents) -> None:
        """Take the vector of each file whose content `stored` has, under whatever name."""
        old_stamps = stored.stamps_by_name()
        old_sizes = {stamp.size for stamp in stored.stamps}
        digests = [stamp.digest for stamp in stored.stamps]
        vectors_by_digest = dict(zip(digests, stored.vectors, strict=True))
        for done, name in enumerate(self.names, 1):
            stamp = _stamp(self.root / name, old_stamps.get(name), old_sizes)
            if stamp and stamp.digest in vectors_by_digest:
                self.rows[name] = _IndexRow(stamp, vectors_by_digest[stamp.digest])
            self.reporter.advance("comparing", done, len(self.names))

    def encode_the_rest(self, encoder: Encoder, save: Callable[[], object]) -> None:
        """Encode the files that have no row yet. Call `save` now and then, and on Ctrl-C."""
        finished = self.rows.keys() | self.unreadable.keys()
        remaining = [name for name in self.names if name not in finished]
        next_save = time.monotonic() + SAVE_SECONDS
        try:
            for batch in self._describe(remaining, "indexing"):
                self._add_rows(batch, encoder)
                if time.monotonic() > next_save:
                    save()
                    next_save = time.monotonic() + SAVE_SECONDS
        except KeyboardInterrupt:
            if self.rows:
                save()
            indexed = counted(len(self.rows), "image")
            raise Interrupted(f"Stopped with {indexed} indexed. Run it again to go on.") from None

    def contents(self, header: IndexHeader, encoder: Encoder) -> IndexContents:
        """Return an index of the rows so far, in the order of their names."""
        if not self.rows:
            raise ResnetkitError(
                f"None of the images in {self.root} can be read, so the index stays as it was."
            )
        names = sorted(self.rows)
        stamps = [self.rows[name].stamp for name in names]
        vectors = torch.stack([self.rows[name].vector for name in names])
        return IndexContents(header, encoder, names, stamps, vectors)

    def _sample(self, encoding: str) -> list[str]:
        """Return as many random names as there is memory to fit this encoding to."""
        count = MAX_SAMPLE_IMAGES
        if encoding != "pooled":
            size = self.extractor.card.preprocessing.size
            blank_image = np.zeros((1, size, size, 3), np.uint8)
            bytes_per_image = descriptors_of(self.extractor, blank_image).nbytes
            count = min(count, max(1, MAX_SAMPLE_BYTES // bytes_per_image))
        positions = np.random.default_rng(0).permutation(len(self.names))[:count]
        return [self.names[position] for position in sorted(positions)]

    def _describe(self, names: list[str], stage: str) -> Iterator[_DescribedBatch]:
        """Run the files through the network, and note those that cannot be read."""
        files = _StampingFiles(self.root, names, self.extractor.card.windowing)
        batches = chunks(len(names), self.extractor.batch_size)
        for indices, batch in zip(batches, self.extractor.load(files, batches), strict=True):
            for index, reason in batch.failures.items():
                self.unreadable[names[index]] = reason
            if batch.indices:
                stamps = {names[index]: files.stamps.pop(index) for index in batch.indices}
                descriptors = descriptors_of(self.extractor, np.stack(batch.prepared))
                yield _DescribedBatch(stamps, descriptors)
            self.reporter.advance(stage, indices.stop, len(names))
        self.other_scales += sorted(files.problems, key=lambda problem: problem.path)

    def _add_rows(self, batch: _DescribedBatch, encoder: Encoder) -> None:
        vectors = encoder(batch.descriptors)
        for (name, stamp), vector in zip(batch.stamps.items(), vectors, strict=True):
            self.rows[name] = _IndexRow(stamp, vector)


class _StampingFiles:
    """Images for the extractor to load. Each file is stamped just before it is read.

    So a file that changes meanwhile has an old stamp, and is indexed again next time.
    """

    pixels = None

    def __init__(self, root: Path, names: list[str], windowing: Windowing) -> None:
        self.root = root
        self.names = names
        self.windowing = windowing
        self.stamps: dict[int, FileStamp] = {}
        self.problems: list[Problem] = []

    def image(self, index: int, short_side: int | None = None) -> Image.Image:
        path = self.root / self.names[index]
        matches_nothing = FileStamp(-1, -1, f"unread {self.names[index]}")
        self.stamps[index] = _stamp(path) or matches_nothing
        picture = decode(path, short_side, self.windowing)
        warning = warning_of(picture)
        if warning:
            self.problems.append(other_scale(self.names[index], warning))
        return picture

    def original_size(self, index: int) -> tuple[int, int]:
        return self.image(index).size


def _stamp(
    path: Path, previous: FileStamp | None = None, sizes: Collection[int] | None = None
) -> FileStamp | None:
    """Return a file's stamp, or None if it cannot be read.

    Two shortcuts spare hashing it: `previous` is returned if the size and the time still match,
    and None if the size is not among `sizes`.
    """
    try:
        status = path.stat()
        if previous and (previous.size, previous.mtime_ns) == (status.st_size, status.st_mtime_ns):
            return previous
        if sizes is not None and status.st_size not in sizes:
            return None
        with path.open("rb") as content:
            digest = hashlib.file_digest(content, "sha256").hexdigest()
    except OSError:  # the decoder reports it
        return None
    return FileStamp(status.st_size, status.st_mtime_ns, digest[:DIGEST_LENGTH])
