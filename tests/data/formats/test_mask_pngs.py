"""Folders of mask PNGs: instances with their classes, and masks of other kinds."""

import numpy as np
import pytest
from box_helpers import NAMES, SIZE, labels_of, masks_of, opened, scene, scenes, write, xml
from helpers import refusal, save
from PIL import Image, ImageFilter

COLOURS = np.array(
    [(0, 0, 0), (250, 50, 83), (0, 0, 1)], np.uint8
)  # the last looks like an index, and is not one
SCENES = scenes(6, 2)


def painted(boxes_by_value):
    pixels = np.zeros(SIZE[::-1], np.uint8)
    for value, (left, top, right, bottom) in boxes_by_value:
        pixels[top:bottom, left:right] = value
    return pixels


def indexed(pixels):
    image = Image.fromarray(pixels)
    image.putpalette(COLOURS.tobytes())
    return image


def voc_masks(root, as_image):
    for split, images in SCENES.items():
        write(root / f"ImageSets/Segmentation/{split}.txt", "\n".join(images))
        for name, (image, objects) in images.items():
            save(image, root / f"JPEGImages/{name}.png")
            instances = painted((at + 1, box) for at, (_, box) in enumerate(objects))
            classes = painted((NAMES.index(label) + 1, box) for label, box in objects)
            save(indexed(instances), root / f"SegmentationObject/{name}.png")
            save(as_image(classes), root / f"SegmentationClass/{name}.png")
    return root


def test_labelmes_export_of_instances_has_its_classes(tmp_path):
    write(
        voc_masks(tmp_path / "data", indexed) / "class_names.txt",
        "\n".join(["_background_", *NAMES]),
    )
    assert opened("data") == (labels_of(SCENES), [])
    assert np.array_equal(masks_of("data")[0], painted([(1, SCENES["train"]["s0"][1][0][1])]))


@pytest.mark.parametrize("as_image", [indexed, lambda classes: Image.fromarray(COLOURS[classes])])
def test_cvats_masks_have_their_classes_also_beside_empty_xml_files(tmp_path, as_image):
    lines = [
        f"{name}:{r},{g},{b}::"
        for name, (r, g, b) in zip(["background", *NAMES], COLOURS, strict=True)
    ]
    write(
        voc_masks(tmp_path / "data", as_image) / "labelmap.txt",
        "\n".join(["# label:color_rgb:parts:actions", *lines]),
    )
    assert opened("data") == (labels_of(SCENES), [])
    write(tmp_path / "data/Annotations/s0.xml", xml([]))
    assert opened("data")[0] == labels_of(SCENES)


def folder(root, mask_of):
    for seed in range(12):
        image, objects = scene(seed)
        save(image, root / f"images/{seed}.png")
        save(mask_of(seed, [box for _, box in objects]), root / f"masks/{seed}.png")
    return root


def test_instance_masks_get_no_problem(tmp_path):
    folder(
        tmp_path / "data",
        lambda seed, boxes: Image.fromarray(painted(enumerate(boxes[: 1 + seed % 2], 1))),
    )
    assert opened("data", "segment")[1] == []
    assert "--layout instance-masks" in refusal("check", "data")  # 1 and 2 could be classes too


@pytest.mark.parametrize(
    ("values", "sign"),
    [
        (lambda _, boxes: painted((255, box) for box in boxes), "only one value"),
        (lambda seed, boxes: painted([(1 + seed % 3, boxes[0])]), "the same few values recur"),
        (lambda _, boxes: painted([(1, boxes[0])]) + 1, "no background"),
    ],
)
def test_masks_that_could_be_semantic_are_objects_only_if_stated(tmp_path, values, sign):
    folder(tmp_path / "data", lambda seed, boxes: Image.fromarray(values(seed, boxes)))
    message = refusal("check", "data", "--task", "segment")
    assert sign in message and "--layout instance-masks" in message
    boxes, problems = opened("data", layout="instance-masks")
    assert (len(boxes["all"]), problems) == (12, [])


@pytest.mark.parametrize(
    "soften",
    [
        lambda mask: mask.filter(ImageFilter.GaussianBlur(1)),
        lambda mask: mask.rotate(10, Image.Resampling.BILINEAR),
    ],
)
def test_anti_aliased_masks_are_named(tmp_path, soften):
    folder(tmp_path / "data", lambda _, boxes: soften(Image.fromarray(painted([(255, boxes[0])]))))
    assert "looks anti-aliased" in refusal("check", "data", "--task", "segment")
