"""Files beside the data are read, refused or named, and never passed over."""

import re
from pathlib import Path

import pytest
from helpers import read, refusal
from hypothesis import given, settings
from hypothesis import strategies as st
from layout_helpers import opened, problems, tree

from resnetkit import ResnetkitError

IMAGES = [f"{'ab'[n % 2]}/p{n}.jpg" for n in range(12)]
OTHER = ["sick", "well", "well"] * 4  # labels that the folders do not give


def table(header, row):
    return [header] * bool(header) + [
        row.format(path=path, n=n, x=OTHER[n], own=path[0]) for n, path in enumerate(IMAGES)
    ]


def in_each_folder(row):
    return {
        f"{own}/labels.csv": ["image,label", *table("", row)[start::2]]
        for start, own in enumerate("ab")
    }


@pytest.mark.parametrize(
    "files",
    [
        in_each_folder("p{n}.jpg,{x}"),
        {"train.csv": table("Path,Sex,Finding", "above/{path},M{n},{x}")},
        {"train.csv": table("path,patient,finding", "{path},{own},{x}")},
        {"train.csv": table("code,experiment,gene", "{own}_{n},{own},{x}")},
        {"metadata.csv": table("img_id,img_filename,y,split", "{n},{path},{x},0")},
        {"train.lst": table("", "{n}\t{x}\t{path}")},
        {
            "labels.json": {
                "data": [{"file": path, "label": x} for path, x in zip(IMAGES, OTHER, strict=True)]
            }
        },
        {"labels.json": {"sick": IMAGES[:5], "well": IMAGES[5:]}},
    ],
)
def test_class_folders_do_not_win_over_labels_that_cannot_be_read(files):
    label_file = re.escape(str(Path(min(files))))
    with pytest.raises(ResnetkitError, match=f"{label_file} seems to label .* move it out"):
        opened(tree(IMAGES, files))


def test_a_table_in_another_letter_case_leaves_no_image_unlabelled():
    labels = {f"images/p{number}.jpg": "ab"[number % 2] for number in range(24)}
    rows = [f"{name.upper()},{label}" for name, label in labels.items()]
    root = tree(list(labels), {"labels.csv": ["image,label", *rows]})
    assert (read(root), problems(root)) == ({"all": labels}, set())


def test_labels_of_folders_and_of_a_lone_folder_are_not_passed_over():
    studies = [f"train/{'ab'[n % 2]}/study{n}/" for n in range(12)]
    files = {
        "train_labeled.csv": [f"above/{study},{x}" for study, x in zip(studies, OTHER, strict=True)]
    }
    assert "train_labeled.csv seems to label" in refusal(
        "check", tree([f"{study}1.png" for study in studies], files)
    )
    records = [
        {"image": f"p{n}.jpg", "prefix": "detect", "suffix": f"<loc{n}> cat"} for n in range(3)
    ]
    root = tree([f"set/p{n}.jpg" for n in range(3)], {"set/_annotations.jsonl": records})
    assert "_annotations.jsonl has no column named 'label'" in refusal("check", root)
    assert "list them in a table" in refusal(
        "check", tree(["faces/20_1_0.jpg", "faces/31_0_0.jpg"])
    )


@pytest.mark.parametrize(
    "files",
    [
        {"prices.csv": ["item,price", "tea,3", "cake,3"]},
        {"sources.csv": table("file,album,note", "{path},{x},n{n}")},
        {"train.csv": table("file,width,height", "{path},{n},{n}")},
        {"labels.csv": table("path,noisy_labels_0,noisy_labels_50", "{path},{own},{x}")},
        {"classes.csv": ["folder,category", "a,pet", "b,pet"]},
        {"sizes.json": {path: {"width": n % 3} for n, path in enumerate(IMAGES)}},
        {"docs.json": b"{ not JSON", "notes.txt": b"\xff\0\xfe\0\0", "empty.csv": ""},
        in_each_folder("p{n}.jpg,{own}"),
    ],
)
def test_other_files_beside_class_folders_are_named(files):
    root = tree(IMAGES, files)
    assert read(root) == {"all": {path: path[0] for path in IMAGES}}
    assert problems(root) == {("ignored", name) for name in files}


def test_unused_files_are_named_beside_a_table_and_outside_a_wrapper():
    files = {
        "labels.csv": ["image,label", "x.jpg,0", "y.jpg,1"],
        "classes.txt": ["cat", "dog"],
        "more/info.json": {},
    }
    assert problems(tree(["x.jpg", "y.jpg"], files)) == {("ignored", "more/info.json")}
    (problem,) = opened(
        tree(["all/1/x.jpg", "all/2/y.jpg"], {"cat_to_name.json": {"1": "rose", "2": "lily"}})
    ).problems
    assert (problem.path, "names the class numbers" in problem.detail) == ("cat_to_name.json", True)


SPLIT_FILES = [
    lambda own: {"splits.json": own},
    lambda own: {
        "split.json": {split: [[path, 1, "x"] for path in paths] for split, paths in own.items()}
    },
    lambda own: {"parts.json": {path: split for split, paths in own.items() for path in paths}},
    lambda own: {
        "splits.csv": ["path,split", *(f"{path},{split}" for split in own for path in own[split])]
    },
    lambda own: {
        "train_val_list.txt": [p[2:] for p in own["train"]],
        "test_list.txt": [p[2:] for p in own["test"]],
    },
    lambda own: {
        f"lists/{split}.txt": [path.removesuffix(".jpg") for path in paths]
        for split, paths in own.items()
    },
]


@pytest.mark.parametrize("by_table", [False, True])
@pytest.mark.parametrize("write", SPLIT_FILES)
def test_splits_that_are_published_apart(write, by_table):
    @settings(max_examples=3)
    @given(st.permutations(IMAGES), st.integers(2, 10))
    def round_trip(order, count):
        own = {"train": order[:count], "test": order[count:]}
        labels = {"labels.csv": table("image,label", "{path},{x}")} if by_table else {}
        root = tree([f"images/{path}" for path in IMAGES], write(own) | labels)
        found = {
            split: {name.removeprefix("images/"): x for name, x in rows.items()}
            for split, rows in read(root).items()
        }
        assert found == {
            split: {path: OTHER[IMAGES.index(path)] if by_table else path[0] for path in paths}
            for split, paths in own.items()
        }
        assert not problems(root) & {("ignored", name) for name in write(own)}

    round_trip()


def test_an_image_in_two_lists_is_not_trained_on():
    root = tree(IMAGES, {"train.txt": IMAGES[:8], "test.txt": IMAGES[7:]})
    assert {name: set(images) for name, images in read(root).items()} == {
        "train": set(IMAGES[:7]),
        "test": set(IMAGES[7:]),
    }
    assert problems(root) == {("leak", IMAGES[7])}


def test_splits_that_are_not_one_division_are_named():
    files = {"train1.txt": IMAGES[:6], "test1.txt": IMAGES[6:]}
    files |= {"train2.txt": IMAGES[6:], "test2.txt": IMAGES[:6]}
    dataset = opened(tree(IMAGES, files))
    assert list(dataset.splits) == ["all"]
    assert {
        problem.path for problem in dataset.problems if "file of splits" in problem.detail
    } == set(files)


def test_an_image_in_no_split_is_named():
    root = tree(IMAGES, {"splits.json": {"train": IMAGES[:8], "test": IMAGES[8:11]}})
    assert (opened(root).size, problems(root)) == (11, {("ignored", IMAGES[11])})


def test_a_mapping_to_objects_gives_labels_only_if_they_hold_some():
    images = [f"images/{path}" for path in IMAGES]
    assert opened(
        tree(images, {"sizes.json": {path: {"width": 4} for path in IMAGES}})
    ).classes == ("a", "b")
    labels = {path: {"class": x} for path, x in zip(IMAGES, OTHER, strict=True)}
    assert opened(tree(images, {"info.json": labels})).classes == ("sick", "well")
