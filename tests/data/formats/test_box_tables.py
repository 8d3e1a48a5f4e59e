"""Tables with a row for each box, and Hugging Face's `objects`."""

import json

import pytest
from box_exports import write_csv
from box_helpers import only_image, opened, said, scene, write
from helpers import as_json, read, refusal, save

from resnetkit.core.progress import Reporter
from resnetkit.data.opening import open_dataset

MEAL = [("cup", (10, 20, 40, 60)), ("fork", (50, 8, 72, 16))]


def table(root, *lines, images="a"):
    for seed, name in enumerate(images):
        save(scene(seed)[0], root / f"images/{name}.png")
    write(root / "boxes.csv", "\n".join(lines))
    return root


def test_a_tensorflow_table_trains_a_detector_and_not_a_classifier(tmp_path):
    rows = [
        f"{n}.png,80,64,{label},{','.join(map(str, box))}"
        for n in range(12)
        for label, box in MEAL[: 1 + n % 2]
    ]
    table(
        tmp_path / "data",
        "filename,width,height,class,xmin,ymin,xmax,ymax",
        *rows,
        images=range(12),
    )
    for data in ("data", "data/boxes.csv"):
        assert (
            opened(data)
            == opened(data, "detect")
            == ({"all": {str(n): MEAL[: 1 + n % 2] for n in range(12)}}, [])
        )
        assert as_json("check", data)["task"] == "detect"
    asked = as_json("check", "data", "--task", "multilabel")["problems"]
    assert any("not from 'width', 'height', 'xmin'" in problem["detail"] for problem in asked)


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("x1,y1,x2,y2", "8,16,40,32"),
        ("X Min,X Max,Y Min,Y Max", "0.1,0.5,0.25,0.5"),
        ("left,top,width,height", "8,16,32,16"),
        ("width,height,bbox_x,bbox_y,bbox_width,bbox_height", "80,64,8,16,32,16"),
        ("xmin,ymin,xmax,ymax,width,height", "8,16,40,32,32,16"),
        ("xmin,ymin,xmax,ymax,image_width,image_height", "16,32,80,64,160,128"),
        ("cx,cy,w,h", "24,24,32,16"),
        ("cx,cy,w,h,angle", "24,24,16,32,90"),
        ("cx,cy,w,h,angle_rad", "0.3,0.375,0.2,0.5,1.5707963"),
        ("x1,y1,x2,y2,x3,y3,x4,y4", "24,16,40,24,24,32,8,24"),
        ("bbox_xyxy", '"(8, 16, 40, 32)"'),
        ("bbox_xywh", '"[np.float64(8.0), np.float64(16.0), 32, 16]"'),
        ("annotations", "\"[{'x': 8, 'y': 16, 'width': 32, 'height': 16}]\""),
    ],
)
def test_the_usual_headings(tmp_path, header, cells):
    table(tmp_path / "data", f"image,label,{header}", f"a.png,cup,{cells}")
    assert only_image("data") == [("cup", (8, 16, 40, 32))]


@pytest.mark.parametrize(
    ("header", "cells", "cause"),
    [
        ("bbox", "8 16 40 32", "bbox_xywh, bbox_xyxy"),
        ("x,y,w,h", "0.4,0.4,0.2,0.2", "--box-columns image,label,cx,cy,w,h"),
        ("cx,cy,w,h,angle", "40,30,20,10,1.5", "degrees or radians"),
        ("x,y,w,h,rotation", "4,3,20,10,30", "their centres or their corners"),
        ("xmin,ymin,xmax,y_mx", "8,16,40,32", "three of a box's four"),
        ("xmin,ymin,xmax,ymax,xmax", "8,16,40,32,50", "more than one column"),
        ("xmin,ymin,xmax,ymax,split", "8,16,40,32,fold1", "line 2: 'split' is 'fold1'"),
        ("xmin,ymin,xmax,ymax", "8,16,,32", "line 2"),
    ],
)
def test_an_ambiguous_table_is_refused(tmp_path, header, cells, cause):
    assert cause in refusal(
        "check", table(tmp_path / "data", f"image,label,{header}", f"a.png,cup,{cells}")
    )


@pytest.mark.parametrize(
    ("header", "cells", "words"),
    [
        ("bbox", "50 40 78 60", "two corners"),
        ("bbox", "50 40 28 20", "top left"),
        ("x,y,w,h", "64,50,28,20", "centre"),
    ],
)
def test_the_reading_that_fits_the_images_is_taken_and_said(tmp_path, header, cells, words):
    table(tmp_path / "data", f"image,label,{header}", f"a.png,cup,{cells}")
    assert only_image("data") == [("cup", (50, 40, 78, 60))]
    assert words in said("data")


@pytest.mark.parametrize("row", ["a.png,10.5,20,40,60,cup,", "a.png;10,5;20;40;60;cup"])
def test_retinanet_rows_as_a_spreadsheet_saves_them(tmp_path, row):
    assert only_image(table(tmp_path / "data", row)) == [("cup", (10.5, 20, 40, 60))]


def test_coordinates_after_an_images_name_are_never_a_class(tmp_path):
    (table(tmp_path / "data", images="ab") / "boxes.csv").unlink()
    write(tmp_path / "data/boxes.txt", "a.png 10\t20\t40\t60\t0\nb.png 50\t8\t72\t16\t1")
    assert "boxes.txt" in refusal("check", "data")


def test_lists_of_boxes_in_one_row_and_a_split_column(tmp_path):
    boxes = '"[[10, 20, 40, 60], [50, 8, 72, 16]]"'
    rows = [
        f"""{name},"['cup', 'fork']",{boxes},{split}"""
        for name, split in (("a", "Train"), ("b", "valid"))
    ]
    table(tmp_path / "data", "image_id,labels,boxes,split", *rows, images="ab")
    assert opened("data") == ({"train": {"a": MEAL}, "val": {"b": MEAL}}, [])


def test_a_column_named_box_that_holds_no_boxes_leaves_a_table_of_classes(tmp_path):
    table(tmp_path / "data", "image,label,box", "a.png,cup,3", "b.png,fork,4", images="ab")
    assert read("data")["all"] == {"images/a.png": "cup", "images/b.png": "fork"}


def test_tables_for_each_split_come_before_the_table_of_all(tmp_path):
    header, rows = (
        "filename,class,xmin,ymin,xmax,ymax",
        [f"{name}.png,cup,10,20,40,60" for name in "ab"],
    )
    table(tmp_path / "data", header, *rows, images="ab")
    for split, row in zip(("train", "test"), rows, strict=True):
        write(tmp_path / f"data/{split}_labels.csv", f"{header}\n{row}")
    assert opened("data") == (
        {"train": {"a": MEAL[:1]}, "test": {"b": MEAL[:1]}},
        [("ignored", "boxes.csv")],
    )


def test_the_csv_that_predict_writes_reads_back(tmp_path):
    for name in "abc":
        save(scene(0)[0], tmp_path / f"pool/{name}.png")
    rows = [
        ["path", "label", "score", "error", "x1", "y1", "x2", "y2"],
        ["pool/a.png", "'-ve", "0.9312", "", "10.0", "20.5", "40.0", "60.0"],
        ["pool/b.png", *[""] * 7],
        ["pool/c.png", "", "", "the file is empty", *[""] * 4],
    ]
    write_csv(tmp_path / "out/found.csv", rows)
    assert opened("out/found.csv")[0] == {"all": {"a": [("-ve", (10, 20.5, 40, 60))], "b": []}}
    assert "'score'" in said("out/found.csv") and "the file is empty" in said("out/found.csv")


def test_open_images_groups_are_crowds(tmp_path):
    header = "ImageID,LabelName,XMin,XMax,YMin,YMax,IsGroupOf"
    table(tmp_path / "data", header, "a,/m/01,0.1,0.5,0.25,0.5,-1", "a,/m/01,0.5,0.9,0.25,0.5,1")
    assert open_dataset("data", Reporter()).splits["all"].objects[
        "images/a.png"
    ].crowd.tolist() == [False, True]


def test_hugging_face_numbered_categories(tmp_path):
    save(scene(0)[0], tmp_path / "data/train/a.png")
    line = {
        "file_name": "a.png",
        "objects": {"bbox": [[10, 20, 30, 40]], "categories": [1], "pose": ["left"]},
    }
    write(tmp_path / "data/train/metadata.jsonl", json.dumps(line))
    assert only_image("data") == [("1", (10, 20, 40, 60))]
    assert "unnamed-classes" in said("data") and "'pose'" in said("data")
    write(tmp_path / "data/classes.txt", "fork\ncup\n")
    assert only_image("data") == MEAL[:1]
