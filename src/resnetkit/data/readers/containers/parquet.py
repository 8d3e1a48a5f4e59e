"""Parquet files with the images inside, as the Hugging Face hub serves a data set; or with the images' paths."""

import functools
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from resnetkit.core.errors import ResnetkitError, listing
from resnetkit.core.problems import Problem
from resnetkit.data import groups
from resnetkit.data.dataset import UNSPLIT, Dataset
from resnetkit.data.readers import image_list, typed_tables
from resnetkit.data.readers.boxes import assembly, hugging_face
from resnetkit.data.readers.claims import Claim, Request, Strength
from resnetkit.data.readers.containers import dataset_cards, finding, parquet_columns
from resnetkit.data.readers.containers.parquet_columns import Columns
from resnetkit.data.readers.containers.parquet_files import MAX_ROWS, ParquetFile
from resnetkit.data.readers.directories import entries, is_image
from resnetkit.data.sources.packed import Packed, Spooled
from resnetkit.data.sources.scratch import Scratch

SUFFIXES = (".parquet", ".parq", ".pq")
HUB_FILES = ("dataset_info.json", "dataset_infos.json")  # they repeat what the Parquet files say


def claim(path: Path, request: Request) -> Claim | None:
    root, names, loose_images = finding.find_shards(path, SUFFIXES)
    if loose_images and not names:
        names = [name for name in entries(path)[1] if name.lower().endswith(SUFFIXES)]
    if not names:
        return None
    problems = finding.missing_shards(names) if path.is_dir() else []
    card = dataset_cards.read(root, names)
    splits = finding.assign_splits(root, names, problems, card.splits)
    files = {name: file for name in splits if (file := ParquetFile(root / name)).rows}
    if not 0 < (rows := sum(file.rows for file in files.values())) <= MAX_ROWS:
        raise ResnetkitError(
            f"{path} has {rows:,} rows. A Parquet data set may have from 1 to {MAX_ROWS:,}."
        )
    request.used_files.update(root / name for name in (*files, *HUB_FILES))
    first = min(files, key=lambda name: splits[name] != "train")
    columns = parquet_columns.choose(files[first], card.class_names, request.wanted)
    if columns is None:
        table = _read_paths(
            root / first, files, splits, files[first].class_names or card.class_names, request
        )
        table = replace(table, path=path, problems=problems + table.problems)
        return Claim(
            "Parquet table", first, lambda: table, first, has_objects=table.label_kind.has_objects
        )
    read = functools.cache(
        functools.partial(_read, path, files, splits, columns, problems, request)
    )
    evidence = f"{first} has images in its column '{columns.image}'"
    strength = Strength.LABEL_FILES if loose_images else Strength.SIGNATURE
    return Claim("Parquet", evidence, read, first, strength, has_objects=bool(columns.objects))


def _read(
    path: Path,
    files: dict[str, ParquetFile],
    splits: dict[str, str],
    columns: Columns,
    problems: list[Problem],
    request: Request,
) -> Dataset:
    found = image_list.ImageList(
        class_names=columns.class_names, problems=problems + columns.problems
    )
    others: dict[str, list[Any]] = {
        name: [] for name in [*columns.undecided, columns.objects, columns.group] if name
    }
    stated_splits: list[str | None] = []
    all_named = True
    for done, (name, file) in enumerate(files.items(), 1):
        for number, row in enumerate(file.read(columns.to_read(file))):
            stored = _stored_name(row, columns)
            all_named &= stored is not None
            where = f"In {file.path}, row {number}"
            found.add(
                stored or f"{name}#{number}",
                splits[name],
                image_list.as_labels(row.get(columns.label), where),
            )
            if columns.split:
                stated_splits.append(finding.SPLIT_WORDS.get(str(row.get(columns.split)).lower()))
            for column, values in others.items():
                values.append(row.get(column))
        request.reporter.advance("listing shards", done, len(files))
    if columns.split:
        found.splits = finding.with_stated_splits(
            found.splits, stated_splits, path.name, found.problems
        )
    found.labels = image_list.positions_of_ones(found.labels)
    found.make_names_unique()
    scratch = Scratch([file.path for file in files.values()])
    containers = [
        Spooled(file.path, file.rows, functools.partial(file.images, columns.image), scratch, slot)
        for slot, file in enumerate(files.values())
    ]
    source = Packed(path, containers, found.names)
    grouped = dict(
        zip(found.names, map(typed_tables.as_text, others.get(columns.group, ())), strict=False)
    )
    if columns.label:
        return groups.assigned(
            image_list.assemble(path, found, source, request, by_class=all_named), grouped
        )
    if columns.objects:
        return groups.assigned(
            _with_boxes(path, found, others[columns.objects], source, request), grouped
        )
    table = {"path": found.names, **others} | (
        {} if UNSPLIT in found.splits else {"split": found.splits}
    )
    dataset = typed_tables.read(path, table, request, source)
    request.reporter.note(
        f"No column is named 'label', so labels were looked for in {listing(columns.undecided)}."
    )
    return replace(dataset, problems=found.problems + dataset.problems)


def _with_boxes(
    path: Path, found: image_list.ImageList, objects: list[Any], source: Packed, request: Request
) -> Dataset:
    rows = [
        hugging_face.Row(name, name, None if split == UNSPLIT else split, own)
        for name, split, own in zip(found.names, found.splits, objects, strict=True)
    ]
    boxes = hugging_face.listed(path, rows, found.class_names, request.reporter, source)
    dataset = assembly.to_dataset(boxes, request)
    return replace(dataset, problems=found.problems + dataset.problems)


def _stored_name(row: dict[str, Any], columns: Columns) -> str | None:
    """The name of the file that the image came from, if the row has it."""
    cell = row.get(columns.image)
    for name in (cell.get("path") if isinstance(cell, dict) else None, row.get(columns.name)):
        if isinstance(name, str) and is_image(name):
            return re.sub(r"^\w+://|^[./]+/", "", name.partition("::")[0].replace("\\", "/"))
    return None


def _read_paths(
    origin: Path,
    files: dict[str, ParquetFile],
    splits: dict[str, str],
    class_names: dataset_cards.ClassNames,
    request: Request,
) -> Dataset:
    """Files that have no images inside are a table, like a CSV file."""
    headings = list(dict.fromkeys(column for file in files.values() for column in file.types))
    table: dict[str, list[Any]] = {column: [] for column in headings}
    for file in files.values():
        for row in file.read(list(file.types)):
            for column, values in table.items():
                values.append(_shown(row.get(column), class_names.get(column, [])))
    if len(set(splits.values())) > 1:
        table["split"] = [splits[name] for name, file in files.items() for _ in range(file.rows)]
    if not any(isinstance(cell, str) for values in table.values() for cell in values[:100]):
        raise ResnetkitError(
            f"No column of {origin} holds image files or their paths: it has {listing(headings)}."
        )
    return typed_tables.read(origin, table, request)


def _shown(cell: Any, class_names: list[str]) -> Any:
    if isinstance(cell, list):
        return [_shown(item, class_names) for item in cell]
    if class_names and isinstance(cell, int) and cell < len(class_names):
        return class_names[cell] if cell >= 0 else None
    return (
        cell.get("path")
        if isinstance(cell, dict) and "path" in cell
        else None
        if isinstance(cell, bytes)
        else cell
    )
