"""A split that the user has stated is followed, or the command stops."""

import pytest
from box_helpers import opened, said
from helpers import blotches, read, refusal, save
from layout_helpers import problems, tree

IMAGES = [f"{name}/{name}{index}.png" for index in range(4) for name in ("cat", "dog")]
SPLITS = {"train": IMAGES[:4], "val": IMAGES[4:6], "test": IMAGES[6:]}


def members(data):
    return {name: sorted(images, key=IMAGES.index) for name, images in read(data).items()}


def test_an_image_in_two_lists_is_named_and_not_trained_on():
    root = tree(IMAGES, {"train.txt": IMAGES[:7], "test.txt": IMAGES[6:]})
    assert members(root) == {"train": IMAGES[:6], "test": IMAGES[6:]}
    assert problems(root) == {("leak", IMAGES[6])}


def test_splits_may_be_numbered_in_a_column_or_a_file_of_their_own():
    numbers = {image: n for n, images in enumerate(SPLITS.values()) for image in images}
    rows = [f"{image},{image[:3]},{number}" for image, number in numbers.items()]
    assert members(tree(IMAGES, {"all.csv": ["image,label,split", *rows]}) / "all.csv") == SPLITS
    lines = [f"{image} {number}" for image, number in numbers.items()]
    assert members(tree(IMAGES, {"list_eval_partition.txt": lines})) == SPLITS


@pytest.mark.parametrize(
    ("heading", "flags", "held_out"),
    [
        ("is_train", "11111100", "test"),
        ("is_test", "00000011", "test"),
        ("is_val", "00000011", "val"),
    ],
)
def test_a_column_of_flags_gives_splits(heading, flags, held_out):
    rows = [f"{image},{image[:3]},{flag}" for image, flag in zip(IMAGES, flags, strict=True)]
    root = tree(IMAGES, {"all.csv": [f"image,label,{heading}", *rows]})
    assert members(root / "all.csv") == {"train": IMAGES[:6], held_out: IMAGES[6:]}


def test_a_table_of_splits_is_followed_beside_boxes():
    stems = {"train": ["a", "b"], "val": ["c"]}
    rows = [f"{stem}.png,{split}" for split in stems for stem in stems[split]]
    files = {f"labels/{stem}.txt": ["0 0.5 0.5 0.5 0.5"] for stem in "abc"}
    root = tree([f"images/{s}.png" for s in "abc"], files | {"split.csv": ["image,split", *rows]})
    assert {name: list(images) for name, images in opened(root)[0].items()} == stems


def test_splits_that_mean_nothing_known_stop_the_command():
    rows = [f"{image},{'AB'[index % 2]}" for index, image in enumerate(IMAGES)]
    root = tree(IMAGES, {"split.csv": ["image,split", *rows]})
    assert "not into train, val and test" in refusal("check", root)


def test_a_lone_list_is_a_split_only_if_its_name_says_no_more():
    assert list(read(tree(IMAGES, {"val_image_ids.txt": IMAGES[6:]}))) == ["train", "val"]
    results = tree(IMAGES, {"val_errors.txt": IMAGES[6:]})
    assert list(read(results)) == ["all"] and problems(results) == {("ignored", "val_errors.txt")}
    assert "name it val.txt" in refusal("check", tree(IMAGES, {"to_test_later.txt": IMAGES[6:]}))


def test_a_table_of_splits_may_have_remarks():
    rows = [f"{image},{split},seen by {split[0]}" for split in SPLITS for image in SPLITS[split]]
    assert members(tree(IMAGES, {"split.csv": ["image,split,Remarks", *rows]})) == SPLITS


def test_the_note_counts_the_images_that_no_list_names():
    root = tree(IMAGES, {"trainlist01.txt": IMAGES[:2], "testlist01.txt": IMAGES[6:]})
    assert members(root) == {"train": IMAGES[:6], "test": IMAGES[6:]}
    assert "Training takes the 4 images that no list names" in said(root)


def test_a_table_of_any_name_gives_splits_to_boxes_and_is_not_taken_for_their_labels():
    rows = ["image,site,split", "a.png,north,train", "b.png,south,train", "c.png,north,val"]
    files = {f"labels/{stem}.txt": ["0 0.5 0.5 0.5 0.5"] for stem in "abc"}
    root = tree([f"images/{stem}.png" for stem in "abc"], files | {"metadata.csv": rows})
    assert "pass --layout yolo" in refusal("check", root)
    splits, _ = opened(root, layout="yolo")
    assert {name: list(images) for name, images in splits.items()} == {
        "train": ["a", "b"],
        "val": ["c"],
    }


@pytest.mark.parametrize("count", [2, 12])
def test_a_table_of_test_images_beside_class_folders_is_not_dropped(count):
    training = [f"train/{image}" for image in IMAGES]
    testing = [f"test/t{index}.png" for index in range(count)]
    rows = [f"t{index}.png,{('cat', 'dog')[index % 2]}" for index in range(count)]
    root = tree(training + testing, {"test.csv": ["image,label", *rows]})
    for seed, name in enumerate(training + testing):
        save(blotches(seed, 32), root / name)
    assert f"Give both as DATA: {root} {root / 'test.csv'}" in refusal("check", root)
    both = read([root, root / "test.csv"])
    assert {name: len(images) for name, images in both.items()} == {"train": 8, "test": count}
