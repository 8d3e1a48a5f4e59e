"""Parquet files, as the Hugging Face hub serves them and as pandas writes them."""

import gc
import shutil
import tempfile
from pathlib import Path

import pytest
from container_helpers import class_label, contents, opened, png, problems, write_parquet
from helpers import as_json, class_folders, read, refusal
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from resnetkit.core import extras
from resnetkit.data.sources import scratch as scratch_module

pytestmark = pytest.mark.usefixtures("scratch")
NAMES = ("zebra", "ant", "bee")
FEATURES = {"image": {"_type": "Image"}, "label": class_label(*NAMES)}


def images(count, first=0):
    return [{"bytes": png(0, row), "path": f"{row}.png"} for row in range(first, first + count)]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=40)
@given(
    st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=5), min_size=1, max_size=4),
    st.sampled_from(
        ["data/{split}-{shard:05}-of-00009-3cc2a5.parquet", "default/{split}/{shard:04}.parquet"]
    ),
    st.sampled_from(
        [lambda content, _: content, lambda content, path: {"bytes": content, "path": path}]
    ),
    st.sampled_from([None, "same.png", "photos/{}.png"]),
    st.sampled_from(["snappy", "zstd", "none"]),
    st.integers(1, 6),
    st.booleans(),
)
def test_each_image_keeps_its_label_and_split(
    shards, pattern, cell, stored_name, compression, group_rows, numbered
):
    root, expected = Path(tempfile.mkdtemp(dir=".")), {}
    for number, labels in enumerate(shards):
        split = ("train", "validation")[number % 2]
        files = [png(label, 10 * number + row) for row, label in enumerate(labels)]
        columns = {
            "label": labels if numbered else [NAMES[label] for label in labels],
            "img": [
                cell(file, stored_name and stored_name.format(row))
                for row, file in enumerate(files)
            ],
        }
        path = root / pattern.format(split=split, shard=number)
        write_parquet(
            path,
            columns,
            (numbered and FEATURES) or None,
            compression=compression,
            row_group_size=group_rows,
        )
        own = expected.setdefault("val" if number % 2 else "train", [])
        own += [(file, NAMES[label]) for file, label in zip(files, labels, strict=True)]
    assert contents(root) == {split: sorted(found) for split, found in expected.items()}


def test_a_repository_of_the_hub(scratch):
    write_parquet(
        "pets/data/train-00000-of-00002.parquet",
        {"image": images(4), "label": [2, 0, 1, -1]},
        FEATURES,
    )
    write_parquet(
        "pets/data/test-00000-of-00001.parquet",
        {"image": images(2, 4), "label": [-1, -1]},
        FEATURES,
    )
    Path("pets/README.md").write_text("# Pets\n")
    dataset = opened("pets")[0]
    assert (dataset.classes, dataset.path, dataset.layout) == (NAMES, Path("pets"), "Parquet")
    assert read("pets") == {"train": {"1.png": "zebra", "2.png": "ant", "0.png": "bee"}}
    assert problems("pets") == {
        ("missing", "data/train-*"),
        ("unlabelled", "3.png"),
        ("unlabelled", "test"),
    }
    assert not [path for path in scratch() if path.name == "images"], (
        "nothing is unpacked until it is needed"
    )
    assert dataset.splits["train"].image(0).size == (40, 32)
    assert len([path for path in scratch() if path.name == "images"]) == 1
    assert read(shutil.make_archive("pets", "zip", ".", "pets")) == read("pets")
    del dataset
    gc.collect()
    assert scratch() == []


CARD = """---
dataset_info:
- config_name: other
  features:
  - name: label
    dtype: {class_label: {names: [x, y]}}
- config_name: full
  features:
  - name: image
    dtype: image
  - name: label
    dtype:
      class_label:
        names:
          0: no
          1: '007'
configs:
- config_name: other
  data_files:
  - {split: train, path: other/*}
- config_name: full
  default: true
  data_files:
  - split: train
    path: full/first*
  - split: validation
    path: [full/second*]
---
# Text
"""


def test_the_readme_names_classes_splits_and_the_default_configuration():
    for first, name in enumerate(("full/first", "full/second", "other/train")):
        write_parquet(f"repo/{name}.parquet", {"image": images(2, 2 * first), "label": [0, 1]})
    Path("repo/README.md").write_text(CARD)
    expected = {"train": {"0.png": "no", "1.png": "007"}, "val": {"2.png": "no", "3.png": "007"}}
    assert read("repo") == read("repo/full") == expected
    assert problems("repo") == {("ignored", "other/train.parquet")}
    assert read("repo/other") == {"train": {"4.png": "x", "5.png": "y"}}


def test_several_configurations_are_not_mixed():
    for name in ("small", "large"):
        write_parquet(f"repo/{name}/train.parquet", {"image": images(2), "label": [0, 1]})
    assert "several folders, 'large', 'small'" in refusal("check", "repo")


@pytest.mark.parametrize(
    ("columns", "features", "labels"),
    [
        (
            {"labels": [[0, 2], []]},
            {"labels": {"feature": class_label(*NAMES), "_type": "List"}},
            [["zebra", "bee"], []],
        ),
        ({"labels": [[1], [0, 1]]}, {"labels": [class_label("a", "b")]}, [["b"], ["a", "b"]]),
        ({"tags": [["a", "b"], ["b"]]}, None, [["a", "b"], ["b"]]),
        ({"label": [[1, 0, 1], [0, 0, 1]]}, None, [["0", "2"], ["2"]]),
        ({"hat": [True, False], "scarf": [True, True]}, None, [["hat", "scarf"], ["scarf"]]),
        ({"breed": ["pug", "lab"]}, None, ["pug", "lab"]),
        ({"kind": [1, 0], "age": [3, 4]}, {"kind": class_label(*NAMES)}, ["ant", "zebra"]),
        ({"coarse_label": [0, 0], "fine_label": [10, 9]}, None, ["10", "9"]),
    ],
)
def test_each_form_of_labels(columns, features, labels):
    path = write_parquet("a.parquet", {"image": images(2), **columns}, features)
    assert read(path) == {"all": dict(zip(("0.png", "1.png"), labels, strict=True))}


@pytest.mark.parametrize("as_records", [False, True])
def test_a_column_of_objects(as_records):
    objects = [
        {"bbox": [[20, 4, 10, 8], [2, 3, 5, 6]], "category": [2, 0]},
        {"bbox": [], "category": []},
    ]
    if as_records:
        objects = [
            [dict(zip(one, cells, strict=True)) for cells in zip(*one.values(), strict=True)]
            for one in objects
        ]
    features = {"objects": {"feature": {"category": class_label(*NAMES)}, "_type": "Sequence"}}
    dataset = opened(
        write_parquet(
            "data/train.parquet", {"image": images(2), "objects": objects}, features
        ).parent
    )[0]
    first, second = (dataset.splits["train"].objects[name] for name in ("0.png", "1.png"))
    assert (first.boxes.tolist(), first.size, len(second)) == (
        [[20, 4, 30, 12], [2, 3, 7, 9]],
        (40, 32),
        0,
    )
    assert [dataset.classes[label] for label in first.labels] == ["bee", "zebra"]


def test_a_column_of_splits_and_one_of_names():
    columns = {
        "data": [png(0), png(1)],
        "file_name": ["a.png", "b.png"],
        "label": [0, 1],
        "split": ["train", "valid"],
    }
    assert read(write_parquet("train.parquet", columns)) == {
        "train": {"a.png": "0"},
        "val": {"b.png": "1"},
    }


def test_a_file_of_paths_is_a_table(tmp_path):
    class_folders(tmp_path / "data", {"images": 24})
    names = [f"images/{row}.png" for row in range(24)]
    write_parquet("data/metadata.parquet", {"file_name": names, "label": [0, 1] * 12}, FEATURES)
    assert (
        read("data")
        == read("data/metadata.parquet")
        == {"all": dict(zip(names, NAMES[:2] * 12, strict=True))}
    )


def test_rows_without_an_image_are_unreadable():
    cells = [
        None,
        {"bytes": None, "path": "gone.png"},
        {"bytes": b"text", "path": "text.png"},
        *images(2),
    ]
    found = as_json("check", write_parquet("a.parquet", {"image": cells, "label": [0, 0, 0, 0, 1]}))
    unreadable = {
        problem["path"] for problem in found["problems"] if problem["kind"] == "unreadable"
    }
    assert (found["images"], unreadable) == (2, {"a.parquet#0", "gone.png", "text.png"})


@pytest.mark.parametrize(
    ("columns", "said"),
    [
        ({"annotation": images(2)}, "semantic segmentation"),
        ({"bbox": [[[0, 0, 5, 5]]] * 2, "labels": [[0], [1]]}, "has boxes in its column 'bbox'"),
        ({"label": [0.5, 1.5]}, "quantity"),
        ({"label": [0, 3]}, "has the label 3"),
        ({"label": [-1, -1]}, "has a label"),
        ({"text": ["a red hat on a table", "two dogs in a park"]}, "captions"),
        ({}, "no labels"),
    ],
)
def test_what_is_not_a_class_is_refused(columns, said):
    assert said in refusal(
        "check", write_parquet("a.parquet", {"image": images(2), **columns}, FEATURES)
    )


def test_files_that_cannot_be_read(monkeypatch):
    columns = {"image": images(2), "label": [0, 1]}
    whole = write_parquet("data/train.parquet", columns, FEATURES).read_bytes()
    write_parquet("data/test.parquet", columns, {"label": class_label(*sorted(NAMES))})
    assert "numbers its classes differently" in refusal("check", "data")
    Path("data/test.parquet").write_bytes(whole[:-20])
    assert "test.parquet cannot be read as Parquet" in refusal("check", "data")
    Path("data/test.parquet").write_text(
        "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"
    )
    assert "git lfs pull" in refusal("check", "data")
    assert "No column of" in refusal(
        "check", write_parquet("numbers.parquet", {"a": [1], "b": [2]})
    )
    monkeypatch.setattr(scratch_module, "ALLOWANCE_BYTES", 1)
    repeated = write_parquet("repeated.parquet", {"image": [png(0)] * 2000, "label": [0, 1] * 1000})
    assert "the limit for a file of its size" in refusal("check", repeated)
    monkeypatch.setitem(extras.MODULES, "parquet", ("not_installed",))
    assert "needs the parquet extra" in refusal("check", "data")


def test_a_column_that_partitions_the_files_is_in_their_folders_names():
    for row, folder in enumerate(["label=bus", "label=train", "label=sea%20otter"]):
        write_parquet(
            Path("d", folder, "part-0.parquet"), {"image": images(2, 2 * row), "camera": ["a", "b"]}
        )
    labels = ["bus", "bus", "train", "train", "sea otter", "sea otter"]
    assert read("d") == {"all": {f"{row}.png": label for row, label in enumerate(labels)}}
