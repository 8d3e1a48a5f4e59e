"""Every image under DATA is used or counted, and "no object" is never an accident."""

import numpy as np
import pytest
from box_helpers import SMALL, opened, said, scenes, stored_detector, voc, write, yolo
from helpers import as_json, blotches, read, refusal, resnet, save, text_of
from layout_helpers import problems, tree
from PIL import Image

CHIP = "0 0.5 0.5 0.5 0.5"


def yolo_folder(rows_by_stem, root=None):
    """An image for each stem, with a label file unless its rows are None."""
    files = {f"labels/{stem}.txt": rows for stem, rows in rows_by_stem.items() if rows is not None}
    images = [f"images/{stem}.png" for stem in rows_by_stem]
    return tree(images, files | {"classes.txt": ["chip"]}, root)


def test_a_table_of_a_few_test_images_does_not_pass_for_the_whole_download():
    training = [f"Signs/Training/Images/{c:05}/{i:05}.png" for c in range(3) for i in range(10)]
    testing = [f"Signs/Test/Images/{i:05}.png" for i in range(100, 106)]
    rows = [f"{i:05}.png;{i % 3}" for i in range(100, 106)]
    root = tree(training + testing, {"GT-final_test.csv": ["Filename;ClassId", *rows]})
    for seed, name in enumerate(training + testing):
        save(blotches(seed, 32), root / name)
    message = refusal("check", root)
    assert "labels only 6 of 36 images" in message and "Signs/Training/Images" in message

    assert len(read(root, layout="table")["all"]) == 6
    both = read([root / "Signs/Training/Images", root / "GT-final_test.csv"])
    assert {name: len(images) for name, images in both.items()} == {"train": 30, "test": 6}
    assert set(both["test"].values()) == set(both["train"].values())  # 2 is the folder 00002


def test_images_that_no_label_file_lists_are_counted():
    listed = [f"images/{i}.png" for i in range(4)]
    others = ["images/late.png", "spare/x.png", "spare/more/y.png"]
    table = ["image,label", *(f"{name},{'ab'[i % 2]}" for i, name in enumerate(listed))]
    root = tree(listed + others, {"labels.csv": table})
    assert problems(root) == {("unlabelled", "images/late.png"), ("unlabelled", "spare")}
    assert "spare: it has 2 images" in said(root)


@pytest.mark.parametrize("is_absolute", [False, True])
def test_a_label_file_as_data_counts_the_other_images_beside_it(tmp_path, is_absolute):
    listed = [f"images/{i}.png" for i in range(4)]
    start = f"{tmp_path.as_posix()}/data/" if is_absolute else ""
    table = ["image,label", *(f"{start}{name},{'ab'[i % 2]}" for i, name in enumerate(listed))]
    root = tree(listed, {"labels.csv": table}, "data")
    assert "Not used" not in said(root / "labels.csv") and problems(root) == set()
    tree(["images/late.png", "spare/x.png", "spare/more/y.png"], root=root)
    assert "Not used: 3 other images in 'images/', 'spare/'" in said(root / "labels.csv")
    assert len(read(root / "labels.csv")["all"]) == 4


def test_label_files_that_are_given_together_do_not_count_each_others_images():
    rows = [f"images/{i}.png,{'ab'[i % 2]}" for i in range(8)]
    files = {"train.csv": ["image,label", *rows[:4]], "val.csv": ["image,label", *rows[4:]]}
    root = tree([f"images/{i}.png" for i in range(8)], files)
    assert "Not used" not in said([root / name for name in files])


@pytest.mark.parametrize(
    ("lost", "problem"),
    [
        (["Annotations/{}.xml"], ("unlabelled", "JPEGImages/{}.png")),
        (["JPEGImages/{}.png"], ("missing", "Annotations/{}.xml")),
        (["JPEGImages/{}.png", "Annotations/{}.xml"], ("missing", "{}")),
    ],
)
def test_a_listed_voc_image_that_lacks_a_file_is_counted_once(tmp_path, lost, problem):
    splits = scenes(4, 2)
    root, stem = voc(tmp_path / "data", splits), next(iter(splits["train"]))
    write(root / "ImageSets/Main/trainval.txt", "\n".join([*splits["train"], *splits["val"]]))
    for name in lost:
        (root / name.format(stem)).unlink()
    assert list(opened(root)[1]) == [(problem[0], problem[1].format(stem))]


def test_withheld_test_images_and_masks_do_not_stop_a_download():
    listed = [f"train/a{i}.png" for i in range(4)]
    withheld = [f"test/b{i}.png" for i in range(30)]
    masks = [f"masks/a{i}_{part}.png" for i in range(4) for part in range(8)]
    table = ["id,label", *(f"a{i},{'ab'[i % 2]}" for i in range(4))]
    root = tree(listed + withheld + masks, {"train.csv": table})
    assert list(read(root)["all"]) == listed
    assert "test: it has 30 images" in said(root) and "Not used as images: 32" in said(root)


def test_a_stray_text_file_does_not_beat_a_folder_of_masks(tmp_path):
    for index in range(8):
        save(blotches(index, 32), tmp_path / f"data/images/p{index}.png")
        values = np.zeros((32, 32), np.uint8)
        values[2:8, 2:8], values[12:20, 12:20], values[24:30, 2:8] = 1, 2, 3 * (index % 2)
        save(Image.fromarray(values), tmp_path / f"data/SegmentationObject/p{index}.png")
    write(tmp_path / "data/images/p0.txt", CHIP)
    assert len(opened("data")[0]["all"]) == 8
    assert "labels only 1 of 8 images" in said("data")


def test_mostly_damaged_labels_stop_the_command():
    root = yolo_folder({f"p{i}": [CHIP if i < 5 else "0 0.5 oops"] for i in range(30)})
    assert "The labels of 25 images" in refusal("check", root)


@pytest.mark.parametrize(("without_file", "kind"), [(3, "background"), (18, "unlabelled")])
def test_only_a_few_yolo_images_with_no_file_are_backgrounds(without_file, kind):
    root = yolo_folder({f"p{i}": None if i < without_file else [CHIP] for i in range(40)})
    boxes, reported = opened(root)
    assert [problem_kind for problem_kind, _ in reported] == [kind] * without_file
    assert len(boxes["all"]) == (40 if kind == "background" else 40 - without_file)


def test_mostly_unlabelled_yolo_images_stop_the_command_until_the_user_says():
    root = yolo_folder({f"p{i}": [CHIP] if i < 10 else None for i in range(40)})
    assert "pass --layout yolo" in refusal("check", root)
    assert len(opened(root, layout="yolo")[0]["all"]) == 10
    for index in range(10, 40):
        write(root / f"labels/p{index}.txt", "")
    assert len(opened(root)[0]["all"]) == 40


def test_a_box_of_zeros_marks_an_image_with_no_object():
    boxes = {0: [4, 8, 20, 12], 1: [0, 0, 0, 0]}
    content = {
        "images": [{"id": i, "file_name": f"p{i}.png"} for i in range(8)],
        "annotations": [
            {"id": i, "image_id": i, "category_id": 1 - i % 2, "bbox": boxes[i % 2]}
            for i in range(8)
        ],
        "categories": [{"id": 0, "name": "background"}, {"id": 1, "name": "chip"}],
    }
    root = tree([f"images/p{i}.png" for i in range(8)], {"annotations.json": content})
    splits, reported = opened(root)
    assert list(splits["all"].values()) == [[("chip", (4, 8, 24, 20))], []] * 4
    assert {kind for kind, _ in reported} == {"dropped-box"}


def test_backgrounds_can_be_added_as_a_source_of_their_own(tmp_path):
    busy = yolo(tmp_path / "busy", scenes(4, 2))
    empty = yolo_folder({f"e{i}": [] for i in range(3)})
    splits, _ = opened([busy, empty])
    assert [name for name, objects in splits["train"].items() if not objects] == ["e0", "e1", "e2"]
    assert "and an object" in refusal("train", empty, *SMALL)


@pytest.mark.parametrize(
    "files",
    [{"e.txt": ""}, {"boxes.csv": ["image,xmin,ymin,xmax,ymax,label", "e.png,0,0,0,0,none"]}],
)
def test_backgrounds_need_no_list_of_classes(tmp_path, files):
    splits, _ = opened([yolo(tmp_path / "busy", scenes(4, 2)), tree(["e.png"], files)])
    assert splits["train"]["e"] == []


def test_a_detector_is_scored_on_backgrounds_by_its_false_alarms(tmp_path):
    model = stored_detector(tmp_path / "model.safetensors")
    root = yolo(tmp_path / "empty", scenes(0, 3))  # the objects are there, and none is labelled
    for file in root.glob("labels/val/*.txt"):
        file.write_text("")
    answers = as_json("predict", model, root / "images")
    expected = sum(len(line["objects"]) for line in answers)

    result = as_json("eval", model, root, "--report", "empty.html")
    assert expected > 0 and (result["false_alarms"], result["map"]) == (expected, None)
    assert f"{expected} false alarms" in text_of(tmp_path / "empty.html")
    assert f"{expected} false alarms on 3 images" in resnet("eval", model, root).stdout


def test_another_folder_of_numbered_photos_is_not_taken_for_copies():
    listed, others = ([f"{folder}/{i}.png" for i in range(4)] for folder in ("images", "batch2"))
    table = ["image,label", *(f"{name},{'ab'[i % 2]}" for i, name in enumerate(listed))]
    assert problems(tree(listed + others, {"labels.csv": table})) == {("unlabelled", "batch2")}


@pytest.mark.parametrize("name", ["test.csv", "sample_submission.csv"])
def test_a_competitions_test_images_may_share_the_folder(name):
    images = [f"images/p{index}.png" for index in range(40)]
    files = {
        "train.csv": ["id,label", *(f"p{index},{'ab'[index % 2]}" for index in range(8))],
        name: ["id", *(f"p{index}" for index in range(8, 40))],
    }
    assert sorted(read(tree(images, files))["all"]) == images[:8]


def test_a_table_for_the_training_folder_shows_that_the_folders_are_no_classes():
    training = [f"train/p{index}.png" for index in range(4)]
    table = ["id,label", *(f"p{index},{'ab'[index % 2]}" for index in range(4))]
    root = tree([*training, "leaderboard/q.png"], {"train.csv": table})
    assert list(read(root)["all"]) == training


def test_class_folders_of_mostly_other_files_stop_the_command():
    images = [f"{name}/{index}.png" for name in "ab" for index in range(2)]
    root = tree(images, {f"a/scan{index}.dcm": "DICM" for index in range(20)})
    assert "20 files that are not read" in refusal("check", root)
    assert len(read(root, layout="folders")["all"]) == 4


def test_a_second_copy_of_the_class_folders_is_counted_and_is_no_class():
    images = [f"{name}/{index}.png" for name in ("cat", "dog") for index in range(2)]
    root = tree([*images, *(f"pets/{image}" for image in images)])
    assert list(read(root)["all"]) == images
    assert "further DATA (4 images)" in said(root)
