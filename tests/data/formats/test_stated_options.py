"""--layout, --label-column and --box-columns: the user says what the data is."""

import pandas as pd
import pytest
from box_helpers import coco, labels_of, opened, scenes, voc
from container_helpers import png, write_parquet, write_tar
from helpers import TINY, as_json, class_folders, read, refusal
from layout_helpers import tree

import resnetkit
from resnetkit.data.formats import catalogue

IMAGES = ["a.jpg", "b.jpg", "c.jpg"]
FINDINGS = ["scan,side,finding,haze,spot", "a.jpg,l,ill,1,0", "b.jpg,r,well,1,1", "c.jpg,l,ill,0,0"]
CUP = {"all": {"a": [("cup", (4, 8, 24, 20))]}}


def test_a_layout_settles_a_folder_with_two(tmp_path):
    in_coco, in_voc = scenes(3, 2), {"train": scenes(1, 0)["train"]}
    voc(coco(tmp_path / "data", in_coco) / "train", in_voc)
    message = refusal("check", "data")
    assert "pass --layout voc" in message and "pass --layout coco" in message
    assert opened("data", layout="COCO")[0] == labels_of(in_coco)
    assert opened("data", layout="voc")[0] == labels_of(in_voc)


def test_class_folders_can_be_insisted_on():
    table = ["image,label", "1,calm", "2,cross"]
    root = tree(["cat/1.jpg", "dog/2.jpg"], {"mood.csv": table})
    assert "pass --layout folders" in refusal("check", root)
    assert list(read(root, layout="folders")["all"].values()) == ["cat", "dog"]
    assert list(read(root, layout="table")["all"].values()) == ["calm", "cross"]
    assert list(read(root, label_columns=("label",))["all"].values()) == ["calm", "cross"]


def test_a_layout_is_found_inside_a_wrapper_and_in_folders_side_by_side(tmp_path):
    voc(tmp_path / "wrapped/inner", scenes(2, 1))
    assert opened("wrapped", layout="voc")[0] == labels_of(scenes(2, 1))
    voc(tmp_path / "jobs/job1", {"train": scenes(2, 1)["train"]})
    voc(tmp_path / "jobs/job2", {"val": scenes(2, 1)["val"]})
    assert opened("jobs", layout="voc")[0] == labels_of(scenes(2, 1))


@pytest.mark.parametrize("layout", sorted(set(catalogue.layout_names()) - {"folders"}))
def test_a_layout_that_the_data_is_not_in_is_refused(layout):
    root = tree(["cat/1.jpg", "dog/2.jpg"])
    assert f"is not in the layout '{layout}', which needs" in refusal(
        "check", root, "--layout", layout
    )


def test_an_unknown_layout_lists_the_known_ones():
    assert "Did you mean 'coco'?" in refusal("check", tree(["a/1.jpg"]), "--layout", "cocoo")


@pytest.mark.parametrize(
    ("columns", "labels"),
    [
        (("Finding",), ["ill", "well", "ill"]),
        (("spot",), ["0", "1", "0"]),
        (("haze", "spot"), [["haze"], ["haze", "spot"], []]),
        (("side", "finding"), [["ill", "l"], ["r", "well"], ["ill", "l"]]),
    ],
)
@pytest.mark.parametrize("form", ["csv", "DataFrame", "Parquet"])
def test_label_columns(form, columns, labels):
    root = tree(IMAGES, {"films.csv": FINDINGS}, root=".")
    frame = pd.read_csv(root / "films.csv")
    if form == "Parquet":
        images = [{"bytes": png(0, row), "path": name} for row, name in enumerate(IMAGES)]
        data = write_parquet(
            "f.parquet", frame.drop(columns="scan").to_dict("list") | {"i": images}
        )
    else:
        data = frame if form == "DataFrame" else "films.csv"
    with pytest.raises(resnetkit.ResnetkitError, match="--label-column"):
        read(data)
    assert read(data, label_columns=columns) == {"all": dict(zip(IMAGES, labels, strict=True))}


def test_a_label_column_is_a_key_of_a_shards_json():
    members = {
        "a.png": png(0),
        "a.json": '{"kind": "x"}',
        "b.png": png(1),
        "b.json": '{"kind": "y"}',
    }
    shard = write_tar("data/0.tar", members).parent
    assert read(shard, label_columns=("kind",)) == {"all": {"a.png": "x", "b.png": "y"}}


def test_a_stated_column_is_never_ignored():
    root = tree(IMAGES, {"films.csv": FINDINGS})
    assert "has no column 'age'" in refusal("check", root, "--label-column", "finding,age")
    folders = tree(["cat/1.jpg", "dog/2.jpg"])
    assert "fits nothing" in refusal("check", folders, "--label-column", "finding")
    assert "fits nothing" in refusal("check", folders, "--box-columns", "x1,y1,x2,y2,label")


def test_of_several_sources_only_those_that_a_flag_fits_take_it():
    files = {name: png(0, seed) for seed, name in enumerate(IMAGES)}
    root = tree(files=files | {"films.csv": FINDINGS, "fixes.csv": ["image,label", "c.jpg,well"]})
    labels = read([root / "films.csv", root / "fixes.csv"], label_columns=("finding",))
    assert labels == {"all": {"a.jpg": "ill", "b.jpg": "well", "c.jpg": "well"}}


@pytest.mark.parametrize(
    ("file", "text", "columns"),
    [
        ("a.txt", "4 8 24 20 cup", "x1,y1,x2,y2,label"),
        ("labels/a.txt", "cup;4;8;20;12", "label,x,y,w,h"),
        ("annotations/a.txt", "14,14,20,12,0.9,cup,", "cx,cy,w,h,score,class"),
        ("b.csv", "a.jpg,cup,4,8,24,20", "image,label,x1,y1,x2,y2"),
        ("b.csv", "cup;4;8;20;12;a.jpg", "label,left,top,width,height"),
        ("b.csv", "image,label,x,y,w,h\na.jpg,cup,14,14,20,12", "label,cx,cy,w,h"),
        (
            "b.csv",
            "Bild,links,oben,rechts,unten,Art\na.jpg,4,8,24,20,cup",
            "links,oben,rechts,unten,Art",
        ),
        (
            "b.csv",
            "image,x1,y1,x2,y2,label,l,t,r,b,truth\na.jpg,1,1,9,9,x,4,8,24,20,cup",
            "l,t,r,b,truth",
        ),
    ],
)
def test_box_columns(file, text, columns):
    root = tree(["a.jpg" if "/" not in file else "images/a.jpg"], {file: text})
    assert opened(root, box_columns=tuple(columns.split(",")))[0] == CUP


@pytest.mark.parametrize("files", [{"a.txt": "4 8 24 20 1"}, {"b.csv": "a.jpg,cup,4,8,24,20"}])
def test_rows_that_need_box_columns_say_so(files):
    assert "--box-columns" in refusal("check", tree(["a.jpg"], files))


def test_rows_of_another_length_are_not_cut_to_fit():
    root = tree(["a.jpg", "b.jpg"], {"a.txt": "4 8 24 20 cup", "b.txt": "4 8 24 20 1 7"})
    assert opened(root, box_columns=("x1", "y1", "x2", "y2", "label")) == (
        CUP,
        [("bad-labels", "b.txt")],
    )
    assert "names no whole box" in refusal("check", root, "--box-columns", "a,b,c,d,label")


def test_a_run_remembers_its_label_column(tmp_path):
    class_folders(tmp_path / "data/images", {"red": 12, "green": 12})
    rows = [
        f"images/{kind}/{n}.png,{kind},lot{n % 3}" for kind in ("red", "green") for n in range(12)
    ]
    tree(files={"list.csv": ["scan,colour,lot", *rows]}, root="data")
    result = resnetkit.train("data", label_column="colour", **TINY, steps=2, batch_size=8)
    scored = as_json("eval", result.run, "data")
    assert (scored["images"], scored["top1"]) == (result.images, result.top1)
