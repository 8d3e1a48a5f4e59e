"""--layout, --label-column and --box-columns: the user says what the data is."""

import pandas as pd
import pytest
from box_helpers import coco, labels_of, opened, said, scenes, voc
from container_helpers import png, write_parquet, write_tar
from helpers import TINY, as_json, class_folders, read, refusal
from layout_helpers import tree

import resnetkit
from resnetkit.config.reading import ReadOptions
from resnetkit.core.progress import Reporter
from resnetkit.data.formats import catalogue
from resnetkit.data.opening import open_dataset

IMAGES = ["a.jpg", "b.jpg", "c.jpg"]
FINDINGS = ["scan,side,finding,haze,spot", "a.jpg,l,ill,1,0", "b.jpg,r,well,1,1", "c.jpg,l,ill,0,0"]
OF_FOLDERS = {"folders", "imagenet-numbers"}
CUP = {"all": {"a": [("cup", (4, 8, 24, 20))]}}


def test_a_layout_settles_a_folder_with_two(tmp_path):
    in_coco, in_voc = scenes(3, 2), {"train": scenes(4, 0)["train"]}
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


@pytest.mark.parametrize("layout", sorted(set(catalogue.layout_names()) - OF_FOLDERS))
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


def test_flag_columns_are_read_beside_a_column_of_patients():
    rows = ["haze,spot,Image Index,Patient ID", "1,0,a.jpg,70", "1,1,b.jpg,70", "0,1,c.jpg,71"]
    root = tree(IMAGES, {"findings.csv": rows})
    assert list(read(root)["all"].values()) == [["haze"], ["haze", "spot"], ["spot"]]
    assert "'Patient ID'" in said(root) and "group" in said(root)


@pytest.mark.parametrize("cell", ["?", "-1.0", "0.7"])
@pytest.mark.parametrize("flags", [(), ("--label-column", "haze,spot")])
def test_a_stray_cell_among_flags_is_named(cell, flags):
    rows = ["image,haze,spot", "a.jpg,1,0", f"b.jpg,0,{cell}", "c.jpg,1,1"]
    assert f"line 3 has '{cell}'" in refusal("check", tree(IMAGES, {"l.csv": rows}), *flags)


def test_ticks_are_flags_and_a_heading_may_have_a_comma():
    rows = ['image,haze,spot,"kind, in short"', "a.jpg,x,,u", "b.jpg,X,x,v", "c.jpg,,x,u"]
    root = tree(IMAGES, {"l.csv": rows})
    ticked = read(root, label_columns=("haze", "spot"))
    assert list(ticked["all"].values()) == [["haze"], ["haze", "spot"], ["spot"]]
    assert list(read(root, label_columns=("kind", "in short"))["all"].values()) == list("uvu")


def test_the_suggested_column_is_the_one_most_like_classes():
    rows = ["Nr.,Datei,Klasse", "1,a.jpg,Katze", "2,b.jpg,Hund", "3,c.jpg,Katze"]
    assert "--label-column Klasse" in refusal("check", tree(IMAGES, {"l.csv": rows}))


def test_picked_headings_of_a_width_and_a_height_are_no_corner():
    root = tree(["a.jpg"], {"b.csv": ["image,BX,BY,Width,Height,Tier", "a.jpg,4,8,20,12,cup"]})
    assert opened(root, box_columns=("BX", "BY", "Width", "Height", "Tier"))[0] == CUP


def test_too_few_box_columns_are_counted():
    root = tree(["a.jpg"], {"b.csv": ["a.jpg,4,8,24,20,cup,40,32"]})
    message = refusal("check", root, "--box-columns", "x1,y1,x2,y2,label")
    assert "has 8 cells in a row, and --box-columns names 5" in message


def test_pixel_corners_beside_each_image_are_read_by_the_flag_that_the_refusal_shows():
    root = tree(["a.jpg"], {"a.txt": ["4 8 24 20 7"]})
    assert "--box-columns x1,y1,x2,y2,label" in refusal("check", root)
    boxes, _ = opened(root, box_columns=("x1", "y1", "x2", "y2", "label"))
    assert boxes == {"all": {"a": [("7", (4, 8, 24, 20))]}}


def test_visdrones_rows_are_read_by_the_flag_that_the_refusal_shows():
    rows = ["26,2,10,10,0,0,0,0", "4,8,20,12,1,4,0,0"]
    parts = {"Drone-train": "0000", "Drone-val": "0001"}
    files = {f"{part}/annotations/{stem}.txt": rows for part, stem in parts.items()}
    root = tree([f"{part}/images/{stem}.jpg" for part, stem in parts.items()], files)
    columns = "x,y,w,h,counts,label,cut,hidden"
    assert columns in refusal("check", root)
    reporter = Reporter()
    dataset = open_dataset(root, reporter, options=ReadOptions.parse(None, None, columns, None))
    assert not any(note.startswith("Not used") for note in reporter.notes)
    assert (dataset.classes, list(dataset.splits)) == (("4",), ["train", "val"])
    (objects,) = dataset.splits["val"].objects.values()
    assert objects.boxes[~objects.crowd].tolist() == [[4, 8, 24, 20]]
    assert objects.boxes[objects.crowd].tolist() == [[26, 2, 36, 12]]


def test_folders_may_be_imagenets_class_numbers():
    root = tree(["0/a.jpg", "1/b.jpg", "999/c.jpg"])
    labels = read(root, layout="imagenet-numbers")["all"].values()
    assert list(labels) == ["n01440764", "n01443537", "n15075141"]
    words = tree(["0/a.jpg", "cat/b.jpg"])
    assert "numbered from 0 to 999" in refusal("check", words, "--layout", "imagenet-numbers")


def test_labels_in_file_names_can_be_insisted_on():
    root = tree(["a/cat_0.jpg", "a/dog_1.jpg", "b/cat_2.jpg", "b/dog_3.jpg"])
    assert list(read(root, layout="file-names")["all"].values()) == ["cat", "dog"] * 2
