"""Writing small archives, shards and Parquet files as their usual tools do."""

import io
import json
import tarfile
from pathlib import Path

from helpers import picture

from resnetkit.core.progress import Reporter
from resnetkit.data.opening import open_dataset


def png(colour, seed=0, size=(40, 32)):
    buffer = io.BytesIO()
    picture(colour, seed, size).save(buffer, "PNG")
    return buffer.getvalue()


def write_tar(path, members, mode="w"):
    """`members` is a dict or pairs, from a name to its content or to (type, link's target)."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, mode) as tar:
        for name, content in members.items() if isinstance(members, dict) else members:
            entry = tarfile.TarInfo(name)
            if isinstance(content, tuple):
                (entry.type, entry.linkname), content = content, b""
            content = content.encode() if isinstance(content, str) else content
            entry.size = len(content)
            tar.addfile(entry, io.BytesIO(content))
    return Path(path)


def write_parquet(path, columns, features=None, **options):
    import pyarrow
    import pyarrow.parquet

    metadata = features and {"huggingface": json.dumps({"info": {"features": features}})}
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.table(columns, metadata=metadata), path, **options)
    return Path(path)


def class_label(*names):
    return {"names": list(names), "_type": "ClassLabel"}


def opened(data, wanted=None):
    """The data set, and the notes."""
    reporter = Reporter()
    return open_dataset(data, reporter, wanted), reporter.notes


def contents(data):
    """For each split, each image's bytes with its labels, in an order of their own."""
    dataset, found = opened(data)[0], {}
    for where, split in dataset.splits.items():
        for name, label in zip(split.names, split.labels, strict=True):
            labels = [dataset.classes[at] for at in (label.nonzero()[0] if label.ndim else [label])]
            with split.source.open(name) as file:
                found.setdefault(where, []).append((file.read(), *sorted(labels)))
    return {where: sorted(images) for where, images in found.items()}


def problems(data):
    return {(problem.kind, problem.path) for problem in opened(data)[0].problems}
