"""Joining data sets that were read one by one, as the splits of one."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from resnetkit.core.errors import ResnetkitError, listing
from resnetkit.core.problems import Problem
from resnetkit.data.dataset import Dataset, Split
from resnetkit.data.merging import with_shared_classes
from resnetkit.data.sources.wrappers import Prefixed


def join(path: Path, parts: Mapping[str, Dataset], problems: list[Problem]) -> Dataset:
    """Each image's name starts with its split, since the parts may use the same names."""
    parts = dict(zip(parts, with_shared_classes(list(parts.values())), strict=True))
    splits, problems = {}, list(problems)
    for name, part in parts.items():
        if len(part.splits) > 1:
            raise ResnetkitError(
                f"The data for '{name}' has splits of its own, {listing(part.splits)}. Give it alone."
            )
        (split,) = part.splits.values()
        prefix = name if split.names[0].startswith("#") else f"{name}/"
        splits[name] = _prefixed(split, prefix)
        problems += [
            Problem(one.kind, f"{name}/{one.path}".replace("/#", "#"), one.detail)
            for one in part.problems
        ]
    return Dataset(
        path,
        next(iter(parts.values())).classes,
        splits,
        problems,
        mirrorable=all(part.mirrorable for part in parts.values()),
        small_images=all(part.small_images for part in parts.values()),
        category_ids={
            name: number for part in parts.values() for name, number in part.category_ids.items()
        },
        layout=" and ".join(dict.fromkeys(part.layout for part in parts.values())),
        content_digest=b"".join(part.content_digest for part in parts.values()),
    )


def _prefixed(split: Split, prefix: str) -> Split:
    return replace(
        split,
        names=[prefix + name for name in split.names],
        objects={prefix + name: own for name, own in split.objects.items()},
        groups={prefix + name: group for name, group in split.groups.items()},
        source=Prefixed(split.source, prefix),
    )
