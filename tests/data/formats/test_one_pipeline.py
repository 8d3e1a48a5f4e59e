"""Every format gets the same answer to the same oddities, since one pipeline resolves them."""

import json
from pathlib import Path

import pandas as pd
import pytest
from container_helpers import write_parquet
from layout_helpers import tree

from resnetkit.core.progress import Reporter
from resnetkit.data.opening import open_dataset

FILES = [f"shots/{name}" for name in ("a.jpg", "B.jpg", "c.png", "007.jpg", "é.jpg", "f.jpg")]
# An image as a label file names it, its split as that spells it, and its label.
ROWS = [
    ("C:\\Users\\me\\old\\a.jpg", "Train", "1"),
    ("b.JPG", "training", "1.0"),
    ("https://example.org/pictures/c.jpg", "TRAIN", "2"),
    ("7.jpg", "Validation", "2"),
    ("e\u0301.jpg", "testing", "1"),
    ("gone.jpg", "train", "2"),
]
SPLITS = {"train": FILES[:3], "val": [FILES[3]], "test": [FILES[4]]}
PROBLEMS = {("missing", "gone.jpg"), ("unlabelled", FILES[5])}
BOX = {"xmin": 2, "ymin": 4, "xmax": 20, "ymax": 24}


def frame(rows, with_boxes):
    table = pd.DataFrame(rows, columns=["File Name", "Subset", "Class"])
    return table.assign(**BOX) if with_boxes else table


def as_table(form, table):
    """Write a table beside the images, and return what to give as DATA."""
    root = tree(FILES, root="data")
    if form == "csv":
        text = table.to_csv(sep=";", index=False)
        (root / "labels.csv").write_text(f"Shots of May\n\n{text};;\n", encoding="utf-16")
    elif form == "xlsx":
        table.to_excel(root / "labels.xlsx", index=False, startrow=2)
    elif form == "jsonl":
        table.to_json(root / "labels.jsonl", orient="records", lines=True)
    else:
        write_parquet(root / "labels.parquet", table.to_dict("list"))
    return root


TABLES = [("csv", False), ("xlsx", False), ("jsonl", False), ("parquet", False)]
TABLES += [("csv", True), ("xlsx", True), ("parquet", True)]


def classes_by_image(dataset):
    return {
        name: [dataset.classes[label] for label in (row.nonzero()[0] if row.ndim else [row])]
        for split in dataset.splits.values()
        for name, row in zip(split.names, split.labels, strict=True)
    }


def assert_images_and_splits(dataset):
    assert {name: set(split.names) for name, split in dataset.splits.items()} == {
        name: set(files) for name, files in SPLITS.items()
    }
    assert {(problem.kind, problem.path) for problem in dataset.problems} >= PROBLEMS


@pytest.mark.parametrize(("form", "with_boxes"), TABLES)
def test_every_kind_of_table_reads_the_same_odd_rows(form, with_boxes):
    rows = [*ROWS, ("f.jpg", "train", "#N/A")]
    dataset = open_dataset(as_table(form, frame(rows, with_boxes)), Reporter())
    assert dataset.label_kind.has_objects == with_boxes
    assert classes_by_image(dataset) == dict(
        zip(FILES, [["1"], ["1"], ["2"], ["2"], ["1"]], strict=False)
    )
    assert {name: len(split) for name, split in dataset.splits.items()} == {
        "train": 3,
        "val": 1,
        "test": 1,
    }
    assert ("missing", "gone.jpg") in {(problem.kind, problem.path) for problem in dataset.problems}
    assert any("#N/A" in problem.detail for problem in dataset.problems)


@pytest.mark.parametrize("with_boxes", [False, True])
def test_a_dataframe_reads_them_too(with_boxes):
    tree(FILES, root=".")
    dataset = open_dataset(frame(ROWS, with_boxes), Reporter())
    assert dataset.classes == ("1", "2")
    assert set(classes_by_image(dataset)) == set(FILES[:5])


def coco(rows, with_boxes):
    box = {"bbox": [2, 4, 18, 20]} if with_boxes else {}
    images = [{"id": at, "file_name": row[0], "split": row[1]} for at, row in enumerate(rows)]
    annotations = [{"image_id": at, "category_id": 1} | box for at in range(len(rows))]
    categories = [{"id": 1, "name": "cup"}]
    return {"a.json": {"images": images, "annotations": annotations, "categories": categories}}


def cvat(rows, with_boxes):
    shape = '<box label="cup" xtl="2" ytl="4" xbr="20" ybr="24"/>'
    content = shape if with_boxes else '<tag label="cup"/>'
    images = [f'<image name="{name}" subset="{split}">{content}</image>' for name, split, _ in rows]
    return {"annotations.xml": f"<annotations>{''.join(images)}</annotations>"}


def label_studio(rows, with_boxes):
    region = {"x": 5, "y": 5, "width": 50, "height": 50, "rectanglelabels": ["cup"]}
    result = {"from_name": "label", "value": region if with_boxes else {"choices": ["cup"]}}
    tasks = [
        {"data": {"image": name, "split": split}, "annotations": [{"result": [result]}]}
        for name, split, _ in rows
    ]
    return {"export.json": tasks}


def hugging_face(rows, _):
    objects = {"bbox": [[2, 4, 18, 20]], "category": ["cup"]}
    lines = [{"file_name": name, "split": split, "objects": objects} for name, split, _ in rows]
    return {"metadata.jsonl": lines}


def edge_impulse(rows, _):
    boxes = [{"label": "cup", "x": 2, "y": 4, "width": 18, "height": 20}]
    files = [{"path": name, "category": split, "boundingBoxes": boxes} for name, split, _ in rows]
    return {"info.labels": {"files": files}}


def file_for_each_split(suffix, text_of):
    def write(rows, _):
        files = {}
        for name, split, _ in rows:
            word = "train" if split.lower().startswith("train") else split
            files.setdefault(f"{word}{suffix}", []).append(name)
        return {file: text_of(names) for file, names in files.items()}

    return write


PLACE = {"label": "cup", "coordinates": {"x": 11, "y": 14, "width": 18, "height": 20}}
AZURE = [{"label": "cup", "topX": 0.1, "topY": 0.1, "bottomX": 0.5, "bottomY": 0.5}]
EXPORTS = {
    "coco": coco,
    "cvat": cvat,
    "label studio": label_studio,
    "hugging face": hugging_face,
    "edge impulse": edge_impulse,
    "keras": file_for_each_split(".txt", lambda names: [f"{n} 2,4,20,24,0" for n in names]),
    "createml": file_for_each_split(
        ".json", lambda names: json.dumps([{"image": n, "annotations": [PLACE]} for n in names])
    ),
    "azure": file_for_each_split(
        ".jsonl", lambda names: [{"image_url": n, "label": AZURE} for n in names]
    ),
}


@pytest.mark.parametrize(
    ("name", "with_boxes"),
    [*((name, True) for name in EXPORTS), *((name, False) for name in list(EXPORTS)[:3])],
)
def test_every_export_finds_the_same_images_and_splits(name, with_boxes):
    dataset = open_dataset(tree(FILES, EXPORTS[name](ROWS, with_boxes)), Reporter())
    assert dataset.label_kind.has_objects == with_boxes
    assert_images_and_splits(dataset)


@pytest.mark.parametrize("with_boxes", [False, True])
@pytest.mark.parametrize(
    "lists",
    [
        {"train.txt": ["a", "B", "c"], "test.txt": ["c", "007"]},
        {"test.txt": ["c.png", "007.jpg"]},
        {"splits.json": {"train": ["a.jpg", "B.jpg"], "test": ["c.png", "007.jpg"]}},
        {"split.csv": ["id,split", "a,train", "B,train", "c,test", "007,test"]},
    ],
)
def test_splits_beside_the_labels_are_followed_and_never_trained_on(lists, with_boxes):
    table = frame([(name, "", "cup") for name in FILES[:4]], with_boxes).drop(columns="Subset")
    root = tree(FILES[:4], lists | {"labels.csv": table.to_csv(index=False)})
    splits = open_dataset(root, Reporter()).splits
    assert {name: set(split.names) for name, split in splits.items()} == {
        "train": set(FILES[:2]),
        "test": set(FILES[2:4]),
    }


@pytest.mark.parametrize("test_images", [[], ["test/1.jpg", "test/2.jpg"]])
def test_a_competitions_test_ids_do_not_take_training_images_that_are_numbered_alike(test_images):
    images = [f"train/{number}.jpg" for number in range(1, 5)]
    files = {"train.csv": ["id,label", "1,a", "2,b", "3,a", "4,b"], "test.csv": ["id", "1", "2"]}
    splits = open_dataset(tree(images + test_images, files), Reporter()).splits
    assert {name: split.names for name, split in splits.items()} == {"all": images}


def test_an_images_folder_that_was_not_copied_is_not_replaced_by_another():
    files = {"labels.csv": ["image,label", "may/1.jpg,a", "june/2.jpg,b"]}
    dataset = open_dataset(tree(["may/1.jpg", "may/2.jpg"], files), Reporter())
    assert dataset.splits["all"].names == ["may/1.jpg"]


def test_a_copy_of_a_data_set_reads_its_own_images():
    for folder in ("data", "copy"):
        config = {"obj.data": "train = data/train.txt", "train.txt": "data/obj/a.jpg"}
        tree(["obj/a.jpg"], config | {"obj/a.txt": "0 0.5 0.5 0.4 0.4"}, root=Path(folder))
    assert open_dataset("copy", Reporter()).splits["all"].names == ["obj/a.jpg"]
