"""Folders that look like classes by their names, and whose files show that they are not."""

import numpy as np
import pytest
from helpers import picture, read, refusal, save
from layout_helpers import opened, tree
from PIL import Image, ImageFilter

TWO_SITES = [f"{site}/{number}.jpg" for site in ("north", "south") for number in range(3)]


def mask(like, seed, blur=0):
    pixels = np.zeros(like.size[::-1], np.uint8)
    pixels[2 + seed : 14, 3:15] = 255
    return Image.fromarray(pixels).filter(ImageFilter.GaussianBlur(blur))


@pytest.mark.parametrize(
    ("images", "masks", "ending", "blur"),
    [
        ("scans", "outlines", "", 0),
        ("photos", "mattes", "", 2),
        ("lesion", "lesion truth", "_segmentation", 0),
    ],
)
def test_masks_are_not_a_class_whatever_their_folder_is_called(
    tmp_path, images, masks, ending, blur
):
    for seed in range(5):
        save(image := picture(0, seed, (64, 48)), tmp_path / f"data/{images}/{seed}.jpg")
        save(mask(image, seed, blur), tmp_path / f"data/{masks}/{seed}{ending}.png")
    assert f"semantic masks: '{masks}' holds those of '{images}'" in refusal("check", "data")


@pytest.mark.parametrize(
    "draw", [lambda label, seed: picture(label, seed), lambda _, seed: mask(picture(0, 0), seed)]
)
def test_classes_that_number_their_images_alike_are_classes(tmp_path, draw):
    for label, name in enumerate(("with mask", "without mask")):
        for seed in range(5):
            save(draw(label, seed), tmp_path / f"data/{name}/{seed}.png")
    assert opened("data").classes == ("with mask", "without mask")


@pytest.mark.parametrize("files", [("images/a.png", "masks/b.png"), ("a.png", "a_mask.png")])
def test_cases_with_masks_are_refused_and_classes_with_masks_are_read(files):
    cases, classes = ("case_1", "case_2", "case_3"), ("benign", "malignant", "normal")
    assert "a folder for each case" in refusal(
        "check", tree([f"{c}/{file}" for c in cases for file in files])
    )
    assert opened(tree([f"{name}/{file}" for name in classes for file in files])).classes == classes


@pytest.mark.parametrize(
    ("suffix", "text"), [("json", '{"label": "%s"}'), ("xml", "<a><Species>%s</Species></a>")]
)
def test_labels_beside_the_images_must_agree_with_the_folders(suffix, text):
    def labelled(label_of):
        return tree(TWO_SITES, {name[:-3] + suffix: text % label_of(name) for name in TWO_SITES})

    assert "not as their folders do" in refusal(
        "check", labelled(lambda name: "cat" if "0" in name else "dog")
    )
    assert opened(labelled(lambda name: name[:5].upper())).classes == ("north", "south")


@pytest.mark.parametrize(
    ("layout", "file", "content"),
    [
        (
            "VGG Image Annotator",
            "north/via.json",
            {"0.jpg1": {"regions": [{"shape_attributes": {"name": "rect"}}]}},
        ),
        (
            "VoTT",
            "north/x-asset.json",
            {"asset": {"name": "0.jpg"}, "regions": [{"tags": ["cat"]}]},
        ),
        (
            "dlib",
            "all.xml",
            "<dataset><images><image file='north/0.jpg'><box top='1'/></image></images></dataset>",
        ),
        (
            "BDD100K",
            "det.json",
            [{"name": "0.jpg", "labels": [{"category": "car", "box2d": {"x1": 1}}]}],
        ),
        ("CrowdHuman", "annotation_train.odgt", "{}"),
    ],
)
def test_a_tools_unread_regions_are_refused_by_its_name(layout, file, content):
    assert f"looks like {layout}" in refusal("check", tree(TWO_SITES, {file: content}))


def test_tables_in_folders_of_their_own_find_the_images_next_door():
    images = [
        f"Task_{split}_Input/{split}{number}.jpg"
        for split in ("Training", "Validation")
        for number in (0, 1)
    ]
    tables = {
        f"Task_{split}_GroundTruth/truth.csv": ["image,label", f"{split}0,cat", f"{split}1,dog"]
        for split in ("Training", "Validation")
    }
    root = tree(images, tables)
    assert read(root) == {
        "train": {images[0]: "cat", images[1]: "dog"},
        "val": {images[2]: "cat", images[3]: "dog"},
    }
    assert read(root / min(tables)) == {"all": {f"../{images[0]}": "cat", f"../{images[1]}": "dog"}}


def test_species_inside_kingdoms_get_the_labels_of_their_file():
    images = [
        f"photos2019/{kingdom}/{number}/a.jpg"
        for number, kingdom in enumerate(("Birds", "Birds", "Plants"))
    ]
    species = ("wren", "owl", "oak")
    content = {
        "images": [{"id": number, "file_name": name} for number, name in enumerate(images)],
        "annotations": [
            {"id": number, "image_id": number, "category_id": number} for number in range(3)
        ],
        "categories": [{"id": number, "name": name} for number, name in enumerate(species)],
    }
    assert list(read(tree(images, {"labels.json": content})).values()) == [
        dict(zip(images, species, strict=True))
    ]
