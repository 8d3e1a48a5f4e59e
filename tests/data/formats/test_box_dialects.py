"""Percentages, stated areas, tables with no header, and the files of particular tools."""

import json

import pytest
from box_helpers import only_image, opened, said, scene, write, xml
from helpers import save

from resnetkit.core.errors import ResnetkitError
from resnetkit.core.progress import Reporter
from resnetkit.data.opening import open_dataset

CUP = [("cup", (8, 16, 40, 32))]  # in an image of 80 x 64
AZURE = {"label": "cup", "topX": 0.1, "topY": 0.25, "bottomX": 0.5, "bottomY": 0.5}
POLYGON = {"label": "cup", "polygon": [[0.1, 0.25, 0.5, 0.25, 0.5, 0.5]]}
EDGE = [{"label": "cup", "x": 8, "y": 16, "width": 32, "height": 16}]


def coco(image, **annotation):
    listed = {"images": [{"id": 1} | image], "categories": [{"id": 3, "name": "cup"}]}
    return listed | {"annotations": [{"image_id": 1, "category_id": 3} | annotation]}


FILES = {
    "studio.csv": "image,label,x,y,width,height,original_width,original_height\n"
    "a.png,cup,10,25,40,25,80,64",
    "suffix.csv": "image,label,xmin_pct,ymin_pct,xmax_pct,ymax_pct\na.png,cup,10,25,50,50",
    "sign.csv": "image,label,left (%),top (%),width (%),height (%)\na.png,cup,10,25,40,25",
    "nih.csv": "Image Index,Finding Label,Bbox [x,y,w,h],,,\na.png,cup,8,16,32,16",
    "area.csv": 'image,label,bbox,area\na.png,cup,"[8, 16, 40, 32]",512',
    "sku.csv": "a.png,8,16,40,32,cup,80,64",
    "makesense.csv": "cup,8,16,32,16,a.png,80,64",
    "automl.csv": "TRAIN,gs://bucket/a.png,cup,0.1,0.25,,,0.5,0.5,,",
    "vertices.csv": "TRAIN,gs://bucket/a.png,cup,0.1,0.25,0.5,0.25,0.5,0.5,0.1,0.5",
    "gt.txt": "a.png;8;16;40;32;cup",
    "metadata.jsonl": {
        "file_name": "a.png",
        "objects": [{"bbox": [8, 16, 40, 32], "category": "cup", "area": 512}],
    },
    "corners.json": coco({"file_name": "a.png"}, bbox=[8, 16, 40, 32], area=512),
    "mask_area.json": coco({"file_name": "a.png"}, bbox=[8, 16, 32, 16], area=300),
    "lvis.json": coco({"coco_url": "http://example.org/images/a.png"}, bbox=[8, 16, 32, 16]),
    "azure.jsonl": {"image_url": "azureml://store/paths/a.png", "label": [AZURE]},
    "polygons.jsonl": {"image_url": "azureml://store/paths/a.png", "label": [POLYGON]},
    "bounding_boxes.labels": {"version": 1, "boundingBoxes": {"a.png": EDGE}},
    "info.labels": {
        "version": 1,
        "files": [{"path": "images/a.png", "category": "training", "boundingBoxes": EDGE}],
    },
    "Annotation/a": xml(CUP),
}


def with_file(root, name, content, size=(80, 64)):
    save(scene(0)[0].resize(size), root / "data/images/a.png")
    write(root / "data" / name, content if isinstance(content, str) else json.dumps(content))
    return root / "data"


@pytest.mark.parametrize("name", FILES)
def test_each_gives_the_same_box(tmp_path, name):
    assert only_image(with_file(tmp_path, name, FILES[name])) == CUP


def test_small_numbers_in_a_large_image_are_pixels_with_a_note(tmp_path):
    data = with_file(tmp_path, "b.csv", "image,label,x1,y1,x2,y2\na.png,cup,8,16,40,32", (400, 320))
    assert only_image(data) == CUP
    assert "If they are percentages" in said(data)


def test_an_unknown_table_with_no_header_is_told_which_to_add(tmp_path):
    with pytest.raises(ResnetkitError, match=r"no header.*xmin, ymin, xmax and ymax"):
        opened(with_file(tmp_path, "b.csv", "a.png,cup,8,16,40,32"))


def classes_of(data, reporter=None):
    dataset = open_dataset(data, reporter or Reporter())
    return {
        name: [dataset.classes[label] for label in split.labels.tolist()]
        for name, split in dataset.splits.items()
    }


def coco_of_classes(root, split, files):
    content = {
        "images": [{"id": at, "file_name": name} for at, name in enumerate(files)],
        "annotations": [{"image_id": at, "category_id": at % 2} for at in range(len(files))],
        "categories": [{"id": 0, "name": "fox"}, {"id": 1, "name": "cat"}],
    }
    write(root / f"{split}.json", json.dumps(content))
    for seed, name in enumerate(files):
        save(scene(seed)[0], root / name)


def test_coco_with_no_bbox_labels_whole_images(tmp_path):
    for split in ("train", "val"):
        coco_of_classes(
            tmp_path / "data", split, [f"{split}/site{n // 2}/{n}.png" for n in range(4)]
        )
    assert classes_of("data") == {"train": ["fox", "cat"] * 2, "val": ["fox", "cat"] * 2}


def test_class_folders_come_before_a_coco_file_that_repeats_them(tmp_path):
    coco_of_classes(tmp_path / "data", "all", ["001_fox/a.png", "002_cat/b.png"])
    assert classes_of("data", reporter := Reporter()) == {"all": ["001_fox", "002_cat"]}
    assert "all.json" in reporter.notes[-1]


def test_labelme_flags_label_whole_images(tmp_path):
    for seed, label in enumerate(["dog", "cat", "dog"]):
        save(scene(seed)[0], tmp_path / f"data/{seed}.png")
        flags = {name: name == label for name in ("__ignore__", "cat", "dog")}
        write(
            tmp_path / f"data/{seed}.json",
            json.dumps({"flags": flags, "shapes": [], "imagePath": f"{seed}.png"}),
        )
    assert classes_of("data") == {"all": ["dog", "cat", "dog"]}
