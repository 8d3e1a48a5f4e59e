"""Which layout a folder is taken for, and which are refused by name."""

import io
from pathlib import Path

import pytest
from helpers import read, refusal, resnet
from hypothesis import given, settings
from hypothesis import strategies as st
from layout_helpers import opened, problems, tree
from PIL import Image
from system_helpers import needs_links

from resnetkit import ResnetkitError


def labels(data):
    return {split: sorted(own.values()) for split, own in read(data).items()}


@pytest.mark.parametrize(
    "folders",
    [
        ("train_images", "test_images"),
        ("train", "test"),
        ("train", "test", "images"),
        ("train2017", "val2017"),
        ("trainA", "trainB", "testA", "testB"),
        ("images_001", "images_002"),
        ("photos", "labels"),
        ("fold_0", "fold_1"),
        ("cars_train", "cars_test"),
        ("skin_images_part_1", "skin_images_part_2"),
        ("images", "1st_manual", "2nd_manual", "mask"),
        ("train/train", "test/test"),
        ("train/images", "train/gt", "val/images", "val/gt"),
    ],
)
def test_parts_of_a_layout_are_never_classes(folders):
    with pytest.raises(ResnetkitError):
        read(tree([f"{folder}/{n}.jpg" for folder in folders for n in range(2)]))


@pytest.mark.parametrize(
    "classes",
    [
        ("mask", "no_mask"),
        ("drawings", "photos"),
        ("bus", "train"),
        ("control", "test"),
        ("label_0", "label_1", "label_2"),
        ("test_tube", "train_station"),
        ("part_1", "part_2"),
        ("cooked", "raw"),
        ("cat_images", "dog_images"),
        ("ground", "sky", "target"),
    ],
)
def test_classes_that_only_sound_like_parts(classes):
    assert (
        opened(tree([f"{name}/1.jpg" for name in classes], {"notes.txt": "From May"})).classes
        == classes
    )


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("train/train/{}", "test/test/{}"),
        ("seg_train/seg_train/{}", "seg_test/seg_test/{}"),
        ("{}/train", "{}/test"),
    ],
)
def test_splits_in_other_places(train, test):
    root = tree(
        [f"{place.format(name)}/1.jpg" for place in (train, test) for name in ("cat", "dog")]
    )
    assert labels(root) == {"train": ["cat", "dog"], "test": ["cat", "dog"]}


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("train", "test"),
        ("train", "test/test"),
        ("train", "test/unknown"),
        ("train", "test/images"),
        ("train_images", "test_images"),
    ],
)
def test_a_test_folder_with_no_labels_is_absent(train, test):
    root = tree([f"{train}/cat/1.jpg", f"{train}/dog/1.jpg", f"{test}/1.jpg"])
    assert labels(root) == {"train": ["cat", "dog"]}
    assert problems(root) == {("unlabelled", test if test != "test/unknown" else "test")}


def test_masks_inside_class_folders_are_not_images():
    root = tree(["a/images/1.png", "a/masks/1.png", "b/2.png", "b/2_mask.png"])
    assert read(root) == {"all": {"a/images/1.png": "a", "b/2.png": "b"}}
    assert problems(root) == {("ignored", "a/masks"), ("ignored", "b/2_mask.png")}


def test_a_lone_folder_is_a_class_unless_it_holds_labels():
    images = ["shots/a.jpg", "shots/b.jpg"]
    assert opened(tree(images)).classes == ("shots",)
    assert opened(tree(images, {"shots/labels.csv": "image,label\na.jpg,x\nb.jpg,y"})).classes == (
        "x",
        "y",
    )


def test_several_data_sets_are_not_classes():
    root = tree(
        [
            f"{own}/{split}/{c}/1.jpg"
            for own in ("pets", "cars")
            for split in ("train", "val")
            for c in "xy"
        ]
    )
    assert "several data sets" in refusal("check", root)


def test_a_table_and_class_folders():
    images = ["cat/1.jpg", "dog/2.jpg"]
    assert (
        opened(tree(images, {"index.csv": "image,label\n1,cat\n2,dog"})).layout == "class folders"
    )
    message = refusal("check", tree(images, {"mood.csv": "image,label\n1,calm\n2,cross"}))
    assert "mood.csv as DATA" in message
    assert "class folders" in message
    tables = {
        "Train.csv": "ClassId,Path\n0,Train/0/a.png\n1,Train/1/b.png",
        "Test.csv": "ClassId,Path\n1,Test/c.png",
    }
    assert labels(tree(["Train/0/a.png", "Train/1/b.png", "Test/c.png"], tables)) == {
        "train": ["0", "1"],
        "test": ["1"],
    }


@pytest.mark.parametrize(
    "files",
    [
        {"train.txt": "cat/1.jpg 0\ndog/2.jpg 1"},
        {"sources.json": {f"{n}.jpg": f"site{n}" for n in (1, 2, 3)}},
    ],
)
def test_an_index_of_class_folders_changes_nothing(files):
    assert labels(tree(["cat/1.jpg", "dog/2.jpg", "dog/3.jpg"], files)) == {
        "all": ["cat", "dog", "dog"]
    }


def test_a_lists_class_numbers_are_named_by_their_folders():
    lists = {"train.txt": "cat/1.jpg 1\ndog/2.jpg 0", "val.txt": "dog/3.jpg 0"}
    root = tree(["images/cat/1.jpg", "images/dog/2.jpg", "images/dog/3.jpg"], lists)
    assert labels(root) == {"train": ["cat", "dog"], "val": ["dog"]}


def test_a_margin_around_each_sign_does_not_make_a_table_of_boxes():
    rows = [
        "Width,Height,Roi.X1,Roi.Y1,Roi.X2,Roi.Y2,ClassId,Path",
        "40,32,5,5,35,27,3,a.png",
        "40,32,6,5,34,27,7,b.png",
    ]
    assert read(tree(["a.png", "b.png"], {"Train.csv": rows})) == {
        "all": {"a.png": "3", "b.png": "7"}
    }


NAMES = st.lists(
    st.sampled_from(["cat", "dog", "great_pyrenees", "Café", "ant"]),
    min_size=2,
    max_size=4,
    unique=True,
)


@pytest.mark.parametrize("form", ["{}.{}.jpg", "{}_{}.jpg", "{} ({}).jpg"])
def test_labels_in_file_names(form):
    @settings(max_examples=8)
    @given(NAMES, st.integers(2, 4))
    def round_trip(classes, count):
        expected = {f"train/{form.format(name, n)}": name for name in classes for n in range(count)}
        assert read(
            tree([*expected, "test1/1.jpg"], {"sampleSubmission.csv": "id,label\n1,0"})
        ) == {"train": expected}

    round_trip()


@pytest.mark.parametrize(
    "starts", [("IMG_", "DSC_"), ("frame_", "mask_"), ("cam1_", "cam2_"), ("cat.", "")]
)
def test_a_cameras_names_are_not_labels(starts):
    assert "no labels" in refusal(
        "check", tree([f"{start}{n}.jpg" for start in starts for n in range(3)])
    )


def cub(items):
    classes = sorted({label for label, _ in items})
    images = [f"images/{label}/{n}.jpg" for n, (label, _) in enumerate(items)]
    return images, {
        "classes.txt": [f"{n} {name}" for n, name in enumerate(classes, 1)],
        "images.txt": [f"{n} {image.removeprefix('images/')}" for n, image in enumerate(images, 1)],
        "image_class_labels.txt": [
            f"{n} {classes.index(x) + 1}" for n, (x, _) in enumerate(items, 1)
        ][::-1],
        "train_test_split.txt": [f"{n} {int(train)}" for n, (_, train) in enumerate(items, 1)],
    }


def lines(items, form, train):
    return [
        form.format(label=label, n=n)
        for n, (label, in_train) in enumerate(items)
        if in_train == train
    ]


def pets(items):
    files = {
        f"annotations/{f}.txt": lines(items, "{label}_{n} 1 1 1", t)
        for f, t in (("trainval", 1), ("test", 0))
    }
    return [f"images/{x}_{n}.jpg" for n, (x, _) in enumerate(items)], files | {
        "annotations/list.txt": "#Image"
    }


def food(items):
    files = {
        f"meta/{name}.txt": lines(items, "{label}/{n}", train)
        for name, train in (("train", 1), ("test", 0))
    }
    return [f"images/{x}/{n}.jpg" for n, (x, _) in enumerate(items)], files | {
        "meta/train.json": {"ant": ["ant/0"]}
    }


def aircraft(items):
    files = {
        f"images_variant_{s}.txt": lines(items, "{n} {label}", t)
        for s, t in (("train", 1), ("val", 2), ("test", 0))
    }
    return [f"images/{n}.jpg" for n in range(len(items))], files


def tiny_imagenet(items):
    images = [
        f"train/{x}/images/{n}.JPEG" if train else f"val/images/{n}.JPEG"
        for n, (x, train) in enumerate(items)
    ]
    return images, {"val/val_annotations.txt": lines(items, "{n}.JPEG\t{label}\t0\t0\t9\t9", False)}


@pytest.mark.parametrize("write", [cub, pets, food, aircraft, tiny_imagenet])
def test_well_known_data_sets(write):
    @settings(max_examples=8)
    @given(
        st.lists(st.tuples(st.sampled_from(["ant", "sea_lion", "Café"]), st.booleans()), max_size=5)
    )
    def round_trip(more):
        items = [("ant", True), ("bee", False), *more]
        images, files = write(items)
        held_out = "val" if write is tiny_imagenet else "test"
        assert read(tree(images, files)) == {
            split: {
                image: label
                for image, (label, train) in zip(images, items, strict=True)
                if train == wanted
            }
            for split, wanted in (("train", True), (held_out, False))
        }

    round_trip()


def blank():
    content = io.BytesIO()
    Image.new("L", (8, 8)).save(content, "PNG")
    return content.getvalue()


@pytest.mark.parametrize(
    ("name", "paths"),
    [
        ("TFRecord", "train/00-230.tfrec val/00-230.tfrec"),
        ("TFRecord", "train-00000-of-01024"),
        ("LMDB", "train_lmdb/data.mdb train_lmdb/lock.mdb"),
        ("HDF5", "x.h5"),
        ("NumPy", "pathmnist.npz"),
        ("Arrow", "train/data-00000-of-00001.arrow train/state.json"),
        ("DICOM", "sick/1.dcm well/2.dcm"),
        ("NIfTI", "imagesTr/1.nii.gz labelsTr/1.nii.gz"),
        ("video", "run/1.mp4 walk/2.mp4"),
        (
            "Supervisely",
            "meta.json day/img/1.jpg day/ann/1.jpg.json night/img/1.jpg night/ann/1.jpg.json",
        ),
        ("KITTI", "training/image_2/1.png training/label_2/1.txt testing/image_2/1.png"),
        ("Cityscapes", "leftImg8bit/train/ulm/1.png gtFine/train/ulm/1.png"),
        ("MVTec", "bottle/train/good/1.png bottle/ground_truth/cut/1.png nut/train/good/1.png"),
        (
            "MOTChallenge",
            "train/MOT-02/img1/1.jpg train/MOT-02/seqinfo.ini train/MOT-04/img1/1.jpg",
        ),
        ("Stanford Cars", "cars_train/1.jpg cars_test/1.jpg devkit/cars_meta.mat"),
        ("Oxford Flowers", "jpg/image_1.jpg imagelabels.mat"),
        ("spreadsheet", "1.jpg labels.xls"),
        ("semantic masks", "images/city/1.jpg images/town/2.jpg annotations/city/1.png"),
    ],
)
def test_a_layout_that_is_not_read_is_refused_by_its_name(name, paths):
    images = [path for path in paths.split() if path.endswith((".jpg", ".png"))]
    root = tree(images, {path: "{}" for path in paths.split() if path not in images})
    assert name in refusal("check", root).replace(str(root), "")


def test_masks_beside_a_folder_of_any_name_are_not_a_class():
    assert "semantic masks" in refusal("check", tree(["streets/1.jpg"], {"masks/1.png": blank()}))


def test_a_table_does_not_hide_the_kind_of_its_files():
    assert "DICOM" in refusal(
        "check", tree(files={"train/a.dcm": "", "train.csv": "id,label\na,1"})
    )
    assert "pixel values" in refusal(
        "check", tree(files={"train.csv": "label,pixel0,pixel1\n7,0,255"})
    )
    assert "HDF5" in refusal("check", tree(files={"x.h5": ""}) / "x.h5")


@needs_links
@pytest.mark.parametrize("link", ["val", "train/bird", "train/cat/more"])
@pytest.mark.parametrize("target", ["/no/such/disk", "{}", ".", ".."])
def test_a_link_that_cannot_be_followed_is_named(link, target):
    root = tree(["train/cat/1.jpg", "train/dog/2.jpg"])
    tree(["elsewhere/3.jpg"])
    (root / link).symlink_to(target.format(Path(link).name))
    assert read(root) == {"train": {"train/cat/1.jpg": "cat", "train/dog/2.jpg": "dog"}}
    assert problems(root) == {("broken-link", link)}
    assert f"{link}: a link to" in resnet("check", root).output


@needs_links
def test_a_good_link_is_followed_and_a_lone_broken_one_is_the_cause():
    root = tree(["cat/1.jpg"])
    (root / "dog").symlink_to(tree(["2.jpg"]).absolute())
    assert labels(root) == {"all": ["cat", "dog"]}
    Path("empty").mkdir()
    Path("empty/train").symlink_to("gone")
    assert "train in it is a link to gone" in refusal("check", "empty")
    assert "is a link to gone" in refusal("check", "empty/train")


def test_an_empty_label_file_is_named():
    assert "labels.csv is empty" in refusal("check", tree(["1.jpg"], {"labels.csv": ""}))


def test_train_names_the_layout(trained):
    assert "Layout: class folders ('a', 'b', 'c')." in trained.notes


def test_nesting_is_limited():
    assert "limit of 100" in refusal("check", tree(["a/1.jpg", "b/" + "x/" * 120 + "1.jpg"]))
    assert "nested too deeply" in refusal(
        "check", tree(["1.jpg"], {"metadata.jsonl": "[" * 100_000})
    )


@pytest.mark.parametrize(
    ("folders", "doubted"),
    [
        ("amazon/images/cat amazon/images/dog webcam/images/cat webcam/images/dog", True),
        ("a/abbey a/airport b/bar", True),
        ("train/a/abbey train/a/airport train/b/bar", True),
        ("sick/patient1 sick/patient2 well/patient3", False),
        ("cat/images dog/images", False),
        ("cat cat/young cat/old dog", False),
    ],
)
def test_classes_that_may_be_one_level_down(folders, doubted):
    found = problems(tree([f"{folder}/1.jpg" for folder in folders.split()]))
    assert [kind for kind, _ in found] == ["similar-classes"] * doubted


@pytest.mark.parametrize("name", ["output.manifest", "train.lst", "bounding_boxes.labels"])
def test_a_label_file_that_is_not_read_is_named(name):
    assert name in refusal("check", tree(["images/1.jpg"], {name: "{}"}))


def test_the_archive_to_give_is_the_training_one():
    root = tree(files={"test1.zip": "", "train.zip": ""})
    assert f"such as {root / 'train.zip'}" in refusal("check", root)
