"""From a written name to a file: what may differ, and what never stands in for a lost image."""

import pytest
from box_helpers import opened
from helpers import blotches, read, refusal, save
from layout_helpers import problems, tree

STEMS = [f"p{index}" for index in range(6)]


def table(names):
    return ["image,label", *(f"{name},{'ab'[index % 2]}" for index, name in enumerate(names))]


@pytest.mark.parametrize("folder", ["masks", "depth", "thumbs"])
def test_a_lost_photo_is_not_replaced_by_its_mask_or_preview(folder):
    photos = [f"images/{stem}.jpg" for stem in STEMS[1:]]
    others = [f"{folder}/{stem}.png" for stem in STEMS]
    root = tree(photos + others, {"labels.csv": table(f"{stem}.jpg" for stem in STEMS)})
    assert list(read(root)["all"]) == photos
    assert ("missing", "p0.jpg") in problems(root)


def test_a_labelme_file_does_not_take_the_mask_of_its_lost_photo():
    shape = {"label": "cup", "points": [[1, 2], [9, 9]], "shape_type": "rectangle"}
    files = {f"images/{s}.json": {"shapes": [shape], "imagePath": f"{s}.jpg"} for s in STEMS}
    root = tree([f"images/{s}.jpg" for s in STEMS[1:]] + [f"masks/{s}.png" for s in STEMS], files)
    boxes, reported = opened(root, layout="labelme")
    assert list(boxes["all"]) == STEMS[1:] and ("missing", "images/p0.json") in reported


@pytest.mark.parametrize(("written", "present"), [("train", "test"), ("2023", "2024")])
def test_an_absent_folder_is_not_another_of_its_series(written, present):
    labels = table(f"{written}/{stem}.jpg" for stem in STEMS)
    root = tree([f"{present}/{stem}.jpg" for stem in STEMS], {"labels.csv": labels})
    assert "but not found" in refusal("check", root / "labels.csv")


def test_a_renamed_folder_is_found_by_any_format():
    tags = "".join(
        f'<image id="{i}" name="pics/{stem}.jpg"><tag label="{"ab"[i % 2]}"/></image>'
        for i, stem in enumerate(STEMS)
    )
    images = [f"images/{stem}.jpg" for stem in STEMS]
    cvat = f"<annotations><version>1.1</version>{tags}</annotations>"
    in_table = read(tree(images, {"labels.csv": table(f"pics/{stem}.jpg" for stem in STEMS)}))
    assert list(in_table["all"]) == images
    assert read(tree(images, {"annotations.xml": cvat})) == in_table


def test_a_url_loses_its_query_and_its_escapes():
    urls = [f"https://example.com/a/my%20{stem}.jpg?sig=1" for stem in STEMS]
    images = [f"images/my {stem}.jpg" for stem in STEMS]
    assert list(read(tree(images, {"labels.csv": table(urls)}))["all"]) == images


def test_equal_files_are_not_ambiguous_and_different_ones_are():
    images = [f"{folder}/{stem}.png" for folder in ("one", "two") for stem in STEMS]
    root = tree(images, {"labels.csv": table(f"{stem}.png" for stem in STEMS)})
    assert len(read(root / "labels.csv")["all"]) == len(STEMS)
    save(blotches(1), root / "two/p3.png")
    assert "'p3.png' could be" in refusal("check", root / "labels.csv")


def test_images_are_not_taken_from_an_unrelated_folder_outside():
    files = {"birds_labels/labels.csv": table(f"{stem}.jpg" for stem in STEMS)}
    root = tree([f"holiday/{stem}.jpg" for stem in STEMS], files)
    assert "but not found" in refusal("check", root / "birds_labels")


@pytest.mark.parametrize(
    "pattern",
    ["/data/upload/3/0a1b2c3d-{}.jpg", "http://localhost:8080/data/local-files/?d=pets/{}.jpg"],
)
def test_a_servers_paths_and_urls_find_the_images(pattern):
    images = [f"2024/{stem}.jpg" for stem in STEMS]
    root = tree(images, {"labels.csv": table(map(pattern.format, STEMS))})
    assert list(read(root)["all"]) == images
