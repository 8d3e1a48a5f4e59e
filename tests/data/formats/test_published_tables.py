"""Whole-image labels as sites publish them and as tools export them."""

import csv
import io
import json
from pathlib import Path
from xml.sax.saxutils import quoteattr

import openpyxl
import pytest
from helpers import as_json, picture, read, refusal, resnet, save
from hypothesis import given, settings
from hypothesis import strategies as st
from layout_helpers import opened, problems, tree

import resnetkit
from resnetkit import ResnetkitError


def as_csv(*rows):
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize(
    ("header", "suffix"), [("id_code,diagnosis", ""), ("image_id,label", ".png")]
)
def test_a_competition_download(header, suffix):
    for index in range(36):
        save(
            picture(index, index),
            Path("data", "train_images" if index < 24 else "test_images", f"x{index}c.png"),
        )
    rows = [f"x{index}c{suffix},{index % 3}" for index in range(36)]
    tree(
        files={"train.csv": [header, *rows[:24]], "sample_submission.csv": [header, *rows[24:]]},
        root="data",
    )
    expected = {"all": {f"train_images/x{index}c.png": str(index % 3) for index in range(24)}}
    assert read("data") == read("data/train.csv") == expected
    assert as_json("check", "data")["images"] == 24
    assert "Layout: table (train.csv)." in resnet("check", "data").output
    assert "made up" in refusal("check", "data/sample_submission.csv")
    Path("data/train.csv").unlink()
    assert "not taken for classes" in refusal("check", "data")


def in_each_split(name, text):
    def write(splits):
        images = {
            split: {f"{split}/{n}.jpg": label for n, label in enumerate(own)}
            for split, own in splits.items()
        }
        return images, {
            f"{split}/{name}": text([(f"{n}.jpg", x) for n, x in enumerate(own)])
            for split, own in splits.items()
        }

    return write


def side_by_side(folder, name, text):
    def write(splits):
        images = {
            s: {f"{folder.format(s)}/{n}.jpg": x for n, x in enumerate(own)}
            for s, own in splits.items()
        }
        return images, {
            name.format(split): text(list(enumerate(own))) for split, own in splits.items()
        }

    return write


def one_hot(rows):
    classes = sorted({label for _, label in rows} | {"spare"})
    return as_csv(
        ["filename", *classes],
        *([name, *(int(c == label) for c in classes)] for name, label in rows),
    )


def cvat(splits):
    images = {
        s: {f"images/{s}/{n}.jpg": label for n, label in enumerate(own)}
        for s, own in splits.items()
    }
    tags = "".join(
        f'<image name="{n}.jpg" subset="{split}">'
        f'<tag label={quoteattr(label)} source="manual"/></image>'
        for split, own in splits.items()
        for n, label in enumerate(own)
    )
    return images, {
        "annotations.xml": f"<annotations><version>1.1</version><meta/>{tags}</annotations>"
    }


WRITERS = {
    "roboflow": in_each_split("_classes.csv", one_hot),
    "imagefolder csv": in_each_split(
        "metadata.csv", lambda rows: as_csv(("file_name", "label"), *rows)
    ),
    "imagefolder jsonl": in_each_split(
        "metadata.jsonl", lambda rows: [{"file_name": n, "label": x} for n, x in rows]
    ),
    "mapping": in_each_split("labels.json", dict),
    "kaggle": side_by_side("{}_images", "{}.csv", lambda rows: as_csv(("id", "target"), *rows)),
    "doubled": side_by_side("{0}/{0}", "{}Labels.csv", lambda rows: as_csv(("id", "breed"), *rows)),
    "records": side_by_side(
        "{}", "annotations/{}.json", lambda rows: [{"image_id": n, "class": x} for n, x in rows]
    ),
    "lists": side_by_side(
        "{}", "meta/{}.txt", lambda rows: [f"{n}.jpg {label}" for n, label in rows]
    ),
    "cvat": cvat,
}
LABELS = st.lists(
    st.sampled_from(["ripe", "Café", "007", "NA", "sea <&> star", "set", "猫"]),
    min_size=2,
    max_size=5,
)


@pytest.mark.parametrize("name", WRITERS)
def test_each_split_keeps_its_own_labels(name):
    @settings(max_examples=12)
    @given(st.fixed_dictionaries({"train": LABELS, "valid": LABELS}, optional={"test": LABELS}))
    def round_trip(splits):
        images, files = WRITERS[name](splits)
        root = tree([image for own in images.values() for image in own], files)
        assert read(root) == {split.removesuffix("id"): own for split, own in images.items()}

    round_trip()


@pytest.mark.parametrize(
    ("name", "layout"),
    [("roboflow", "Roboflow classes"), ("imagefolder csv", "Hugging Face imagefolder")],
)
def test_check_counts_a_table_in_each_split(name, layout):
    images, files = WRITERS[name](
        {"train": ["green", "ripe"] * 3, "valid": ["green", "ripe"] * 2, "test": ["ripe"] * 2}
    )
    root = tree([image for own in images.values() for image in own], files)
    result = resnet("check", root)
    assert f"Layout: {layout} (train/" in result.output
    assert "12 usable images (train 6, val 4, test 2)" in result.output
    assert opened(root).classes == ("green", "ripe")
    assert opened(root).layout == layout


def test_one_table_above_split_folders():
    images, text = ["train/1.jpg", "test/2.jpg"], "file_name,label\ntrain/1.jpg,a\ntest/2.jpg,b"
    assert read(tree(images, {"metadata.csv": text})) == {
        "train": {"train/1.jpg": "a"},
        "test": {"test/2.jpg": "b"},
    }
    assert read(tree(images, {"labels.csv": text})) == read(tree(images, {"metadata.csv": text}))
    # A table that is named after a split has divided the images anew.
    assert list(read(tree(images, {"train.csv": text}))) == ["all"]


TRAIN = {"all": {"train/1.jpg": "a", "train/2.jpg": "b"}}


@pytest.mark.parametrize(
    "test",
    [
        "id\n1\n2",
        "id,width\n1,640\n2,480",
        "id,label\n1,\n2,",
        "id,label\n1,-1\n2,-1",
        "id,label\n",
    ],
)
def test_a_split_with_no_labels_is_absent(test):
    images = [f"{split}/{n}.jpg" for split in ("train", "test") for n in (1, 2)]
    root = tree(images, {"train.csv": "id,label\n1,a\n2,b", "test.csv": test})
    assert list(read(root).values()) == [TRAIN["all"]]
    assert any(path.startswith("test") for _, path in problems(root))


def test_a_missing_image_is_not_taken_from_another_split():
    root = tree(
        ["train/1.jpg", "train/2.jpg", "test/1.jpg", "test/3.jpg"],
        {"train.csv": "id,label\n1,a\n2,b\n3,a"},
    )
    assert read(root) == TRAIN
    assert ("missing", "3") in problems(root)


def test_a_damaged_table_does_not_drop_its_split_unnoticed():
    root = tree(["1.jpg", "2.jpg"], {"train.csv": "id,label\n1,a", "val.csv": "id,label\n2,b,c"})
    assert "val.csv, line 2" in refusal("check", root)


@pytest.mark.parametrize(
    "names",
    [
        {"label_num_to_disease_map.json": {"0": "rust", "1": "blight", "2": "unused"}},
        {"class_to_idx.json": {"blight": 1, "rust": 0}},
        {"labels.csv": "id,name\n0,rust\n1,blight"},
        {"classes.txt": "rust\nblight"},
        {"labels.txt": "0 rust\n1 blight"},
    ],
)
def test_a_label_map_names_the_classes(names):
    root = tree(
        [f"img/{n}.jpg" for n in range(3)], {"data.csv": "id,label\n0,1\n1,0\n2,1", **names}
    )
    assert read(root) == {
        "all": {"img/0.jpg": "blight", "img/1.jpg": "rust", "img/2.jpg": "blight"}
    }


def test_a_list_that_could_start_from_0_or_1_names_nothing():
    root = tree(["a.jpg", "b.jpg"], {"train.csv": "id,label\na,1\nb,2", "classes.txt": "x\ny\nz"})
    assert opened(root).classes == ("1", "2")


@pytest.mark.parametrize(
    ("heading", "cells"),
    [
        ("labels", ["scab", "rust", "rust scab", "rot rust scab", "rot"]),
        ("Target", ["16 0", "7", "0"]),
        ("tags", ["haze primary", "clear primary water", "cloudy", "clear primary"]),
    ],
)
def test_labels_separated_by_spaces(heading, cells):
    root = tree(
        [f"p{n}.jpg" for n in range(5)],
        {"train.csv": [f"Id,{heading}", *(f"p{n},{c}" for n, c in enumerate(cells))]},
    )
    assert list(read(root)["all"].values()) == [sorted(cell.split()) for cell in cells]
    assert list(read(root, task="classify")["all"].values()) == cells


def column_of(heading, cells):
    rows = [(f"p{n}.jpg", cell) for n, cell in enumerate(cells)]
    return tree([name for name, _ in rows], {"labels.csv": as_csv(("image", heading), *rows)})


@pytest.mark.parametrize(
    ("heading", "cells", "cause"),
    [
        ("label", [f"{n * 3.7:.2f}" for n in range(12)], "quantities"),
        ("label", [f"${n * 1100:,}" for n in range(12)], "quantities"),
        ("target", [n * 37 + 100 for n in range(30)], "quantities"),
        ("age", [20 + n % 12 for n in range(60)], "quantities"),
        ("text", [f"photo number {n}" for n in range(4)], "captions"),
        ("mask", [f"m{n}.png" for n in range(4)], "masks"),
        ("EncodedPixels", ["1 4 9 4", ""], "run-length"),
    ],
)
def test_columns_that_are_not_classes_are_refused(heading, cells, cause):
    assert cause in refusal("check", column_of(heading, cells))


def test_numbers_that_are_classes_are_read():
    assert opened(column_of("Id", [7, 9, 7])).classes == ("7", "9")
    assert len(opened(column_of("label", [n // 2 for n in range(40)])).classes) == 20
    assert len(opened(column_of("score", [0.5, 1.5, 2.5] * 3)).classes) == 3
    assert (
        len(
            set(
                read(column_of("label", [n * 37 for n in range(12)]), task="classify")[
                    "all"
                ].values()
            )
        )
        == 12
    )


@pytest.mark.parametrize(
    "files",
    [
        {
            "boxes.csv": 'image,label\na.jpg,"[{""x"": 1, ""y"": 2}]"\n'
            'b.jpg,"[{""x"": 2, ""y"": 2}]"'
        },
        {"boxes.csv": "a.jpg,1,2,9,9,cup\nb.jpg,1,2,9,9,fork"},
        {"train.txt": "a.jpg 1,2,9,9,0\nb.jpg 1,2,9,9,1"},
        {
            "metadata.jsonl": [
                {"file_name": "a.jpg", "objects": {"bbox": [[1, 2, 9, 9]], "categories": [0]}}
            ]
        },
    ],
)
def test_boxes_are_never_labels_of_whole_images(files):
    root = tree(["a.jpg", "b.jpg"], files)
    for data in (root, root / next(iter(files))):
        with pytest.raises(ResnetkitError):
            read(data, task="multilabel")


@pytest.mark.parametrize(
    "text",
    [
        "filename,class,xmin,ymin,xmax,ymax\na.jpg,cup,1,2,9,9\nb.jpg,fork,1,2,9,9",
        'image_id,bbox_xywh,label\na,"[1, 2, 9, 9]",cup\nb,"[1, 2, 9, 9]",fork',
    ],
)
def test_a_table_of_boxes_gives_its_classes_alone_only_when_a_classifier_is_asked_for(text):
    table = tree(["a.jpg", "b.jpg"], {"boxes.csv": text}) / "boxes.csv"
    assert resnetkit.check(table).task == "detect"
    assert read(table, task="classify") == {"all": {"a.jpg": "cup", "b.jpg": "fork"}}
    assert "ignored" in [
        problem.kind for problem in resnetkit.check(table, task="classify").problems
    ]


def studio_task(url, *answers):
    results = (
        [{"type": "choices", "from_name": "choice", "value": {"choices": one}}] for one in answers
    )
    return {
        "id": 1,
        "data": {"image": url},
        "annotations": [{"result": result} for result in results],
    }


@pytest.mark.parametrize("form", ["json", "json-min", "csv"])
def test_label_studios_exports(form):
    places = st.sampled_from(
        ["/data/upload/3/0a1b2c3d-", "/data/local-files/?d=shots/img/", "s3://bucket/img/"]
    )

    @settings(max_examples=12)
    @given(
        st.lists(
            st.sets(st.sampled_from(["cat", "é, x", 'a"b']), min_size=1).map(sorted),
            min_size=2,
            max_size=4,
        ),
        places,
    )
    def round_trip(labels, place):
        urls = [f"{place}my%20{n}.jpg" for n in range(len(labels))]
        header = ["annotation_id", "annotator", "choice", "id", "image", "lead_time"]
        choices = [own[0] if len(own) == 1 else {"choices": own} for own in labels]
        rows = [
            [n, 1, choice, n, url, 2.5]
            for n, (choice, url) in enumerate(zip(choices, urls, strict=True))
        ]
        files = {
            "json": {"export.json": list(map(studio_task, urls, labels))},
            "json-min": {"export.json": [dict(zip(header, row, strict=True)) for row in rows]},
            "csv": {
                "export.csv": as_csv(
                    header,
                    *([json.dumps(c) if isinstance(c, dict) else c for c in r] for r in rows),
                )
            },
        }
        images = [f"img/my {n}.jpg" for n in range(len(labels))]
        assert read(tree(images, files[form]), task="multilabel") == {
            "all": dict(zip(images, labels, strict=True))
        }

    round_trip()


def test_annotators_who_disagree_do_not_make_several_labels():
    tasks = [
        studio_task("a.jpg", ["x"], ["y"]),
        studio_task("b.jpg", ["x"], ["x"]),
        studio_task("c.jpg", ["y"]),
    ]
    root = tree(["a.jpg", "b.jpg", "c.jpg"], {"export.json": tasks})
    assert read(root) == {"all": {"b.jpg": "x", "c.jpg": "y"}}
    assert problems(root) == {("unlabelled", "a.jpg")}
    assert "disagree" in resnet("check", root).output


def test_predicts_own_table_reads_back(trained):
    for colour in range(3):
        save(picture(colour, 900), Path(f"-pool/{colour}.png"))
    answers = as_json("predict", trained.run, "./-pool", "--csv", "out/guesses.csv")
    found = read("out/guesses.csv")["all"]
    assert {Path("out", name).resolve(): label for name, label in found.items()} == {
        Path(answer["path"]).resolve(): answer["label"] for answer in answers
    }
    assert not problems("out/guesses.csv")


def test_boxes_in_a_cell_are_never_classes():
    records = [
        {"image_url": f"{n}.jpg", "label": [{"label": "cat", "edge": n / 10}]} for n in (1, 2)
    ]
    assert "If they are boxes" in refusal(
        "check", tree(["1.jpg", "2.jpg"], {"train.jsonl": records})
    )
    for header in ("image,BoxesString,domain", "image,where,domain"):
        root = tree(
            ["1.jpg", "2.jpg"],
            {"train.csv": [header, "1.jpg,1 2 8 9;2 2 7 7,a", "2.jpg,1 2 8 9,b"]},
        )
        assert "the 0/1 columns, as in" not in refusal("check", root)


@pytest.mark.parametrize("error", ["#N/A", "#REF!", "#DIV/0!", "#NAME?"])
def test_a_spreadsheets_error_is_no_class(error):
    root = tree(
        ["a.jpg", "b.jpg", "c.jpg"],
        {"labels.csv": ["file,label", "a.jpg,#1", "b.jpg,NA", f"c.jpg,{error}"]},
    )
    assert read(root) == {"all": {"a.jpg": "#1", "b.jpg": "NA"}}
    assert problems(root) == {("unlabelled", "labels.csv"), ("unlabelled", "c.jpg")}


def test_a_class_number_in_two_spellings_is_one_class():
    images, train = (
        ["a.jpg", "b.jpg", "c.jpg"],
        {"train.csv": ["file,label", "a.jpg,0.0", "b.jpg,1.0"]},
    )
    assert opened(tree(images, train | {"val.csv": ["file,label", "c.jpg,1"]})).classes == (
        "0",
        "1",
    )
    assert opened(tree(images, train)).classes == ("0.0", "1.0")


def test_a_worksheet_for_each_split():
    book = openpyxl.Workbook()
    for title, rows in {
        "Train": [["a.jpg", "cat"], ["b.jpg", "dog"]],
        "test": [["c.jpg", "cat"]],
    }.items():
        sheet = book.create_sheet(title)
        for row in [["File", "Label"], *rows]:
            sheet.append(row)
    root = tree(["a.jpg", "b.jpg", "c.jpg"])
    book.save(root / "labels.xlsx")
    assert read(root) == {"train": {"a.jpg": "cat", "b.jpg": "dog"}, "test": {"c.jpg": "cat"}}
