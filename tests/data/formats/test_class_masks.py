"""Masks with a class for each pixel: where they lie, what their values mean, and their faults."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from box_helpers import WRITERS, scenes, write
from helpers import as_json, refusal, save, save_on_its_side
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import ExifTags, Image, ImageFilter
from pixel_helpers import COLOURS, NAMES, SIZE, class_maps, mask_folders, opened, scene
from pycocotools.coco import COCO

from resnetkit.data.regions import Regions

DATA = Path("data")
BILINEAR = Image.Resampling.BILINEAR
LABELS = [scene(seed)[1] for seed in range(6)]


def indexed(labels, colours=COLOURS):
    mask = Image.fromarray(labels)
    mask.putpalette(np.resize(colours, (256, 3)).tobytes())
    return mask


def with_own_palette(labels):
    """As an optimiser saves it: each file has its colours in another order."""
    order = np.random.default_rng(labels.sum()).permutation(3).astype(np.uint8)
    return indexed(order.argsort().astype(np.uint8)[labels], COLOURS[order])


def with_values(values, dtype=np.uint8):
    return lambda labels: Image.fromarray(np.array(values, dtype)[labels])


def assert_labels(dataset, expected):
    assert np.array_equal(list(class_maps(dataset).values()), expected)


@pytest.mark.parametrize(
    ("image", "mask", "splits"),
    [
        ("images/{n}.jpg", "masks/{n}.png", ["all"]),
        ("{split}/images/{n}.jpg", "{split}/masks/{n}.png", ["train", "val"]),
        ("images/{split}/{n}.jpg", "annotations/{split}/{n}.png", ["train", "val"]),
        ("img_dir/{split}/a{n}.jpg", "ann_dir/{split}/A{n}.PNG", ["train", "val"]),
        ("{split}_images/{n}.jpg", "{split}_masks/{n}_mask.gif", ["train", "val"]),
        ("{split}/{n}.png", "{split}annot/{n}.png", ["train", "val"]),
        ("{split}/{n}.png", "{split}_labels/{n}_L.png", ["train", "val"]),
        ("{n}.png", "{n}_mask.png", ["all"]),
        ("{split}/{n}_sat.jpg", "{split}/{n}_mask.png", ["train", "val"]),
        ("Set/Image/image_{n}.jpg", "Set/Ground Truth/mask_{n}.tif", ["all"]),
        ("images/{n}.jpg", "labels/{n}.jpg.png", ["all"]),
        ("imagesTr/case_{n}_0000.png", "labelsTr/case_{n}.png", ["all"]),
        ("{split}/images/{n}_{split}.tif", "{split}/1st_manual/{n}_manual1.gif", ["train", "val"]),
        ("{split}_img/{n}.jpg", "{split}_lab/{n}.bmp", ["train", "val"]),
        (
            "Task1_{split}_Input/{n}.jpg",
            "Task1_{split}_GroundTruth/{n}_segmentation.png",
            ["train", "val"],
        ),
    ],
)
def test_masks_are_paired_with_their_images_without_a_flag(image, mask, splits):
    for n in range(6):
        split = "train" if n < 4 else "val"
        save(scene(n)[0], DATA / image.format(n=n, split=split))
        save(indexed(LABELS[n]), DATA / mask.format(n=n, split=split), optimize=False)
    dataset = opened(DATA)
    assert (list(dataset.splits), dataset.classes) == (splits, ("0", "1", "2"))
    assert [problem.kind for problem in dataset.problems] == ["unnamed-classes"]
    assert_labels(dataset, LABELS)


def test_roboflows_export():
    for n in range(6):
        folder = DATA / ("train" if n < 4 else "valid")
        save(scene(n)[0], folder / f"{n}_jpg.rf.0a1b.jpg")
        save(Image.fromarray(LABELS[n]), folder / f"{n}_jpg.rf.0a1b_mask.png")
        write(folder / "_classes.csv", "Pixel Value, Class\n0, background\n1, disc\n2, wire")
    checked = as_json("check", DATA)
    assert (checked["task"], checked["classes"]) == ("semantic", NAMES)
    assert (checked["splits"], checked["objects"]) == ({"train": 4, "val": 2}, None)
    assert {problem["kind"] for problem in checked["problems"]} == {"tiny-class"}
    assert not [note for note in checked["notes"] if "Not used" in note]


def test_vocs_class_masks_follow_its_lists_and_give_way_to_its_boxes():
    WRITERS["voc"](DATA, scenes(30, 2))
    expected = np.zeros((64, 80), np.uint8)
    expected[10:30], expected[30:33] = 15, 255
    for split, names in {"train": ["s0", "s1"], "val": ["s2"]}.items():
        write(DATA / f"ImageSets/Segmentation/{split}.txt", "\n".join(names))
        for name in names:
            save(indexed(expected), DATA / f"SegmentationClass/{name}.png")
            save(indexed(expected // 15), DATA / f"SegmentationObject/{name}.png")
    assert as_json("check", DATA)["task"] == "detect"
    dataset = opened(DATA, "semantic")
    assert [len(split) for split in dataset.splits.values()] == [2, 1]
    assert dataset.classes == ("0", "15")
    assert_labels(dataset, [np.where(expected == 15, 1, expected)] * 3)


def test_a_table_that_lists_the_masks_is_no_rival():
    rows = [f"images/{n}.png,masks/{n}.png,{'train' if n < 4 else 'test'}" for n in range(6)]
    write(mask_folders(DATA) / "metadata.csv", "\n".join(["image,mask,split", *rows]))
    assert as_json("check", DATA)["splits"] == {"train": 4, "test": 2}


def test_masks_inside_class_folders_are_read_for_the_task_semantic():
    for n in range(6):
        folder = DATA / ("benign" if n % 2 else "malignant")
        save(scene(n)[0], folder / f"case ({n}).png")
        save(Image.fromarray(LABELS[n] == 1), folder / f"case ({n})_mask.png")
    assert as_json("check", DATA)["task"] == "classify"
    assert as_json("check", DATA, "--task", "semantic")["classes"] == ["0", "255"]


@pytest.mark.parametrize(
    ("as_mask", "classes"),
    [
        (Image.fromarray, "0 1 2"),
        (indexed, "0 1 2"),
        (with_values([0, 128, 255]), "0 128 255"),
        (with_values([0, 300, 7000], np.uint16), "0 300 7000"),
        (with_values([(0, 0, 0), (1, 1, 1), (2, 2, 2)]), "0 1 2"),
        (with_values([(0, 0, 0), (0, 255, 0), (255, 0, 0)]), "0 #00ff00 #ff0000"),
        (with_values([(9, 9, 9, 0), (0, 9, 0, 255), (255, 0, 0, 255)]), "0 #000900 #ff0000"),
        (with_values([(0, 0, 0, 0), (0, 255, 0, 100), (255, 0, 0, 255)]), "0 #00ff00 #ff0000"),
    ],
)
def test_values_without_a_list_name_their_classes(as_mask, classes):
    dataset = opened(mask_folders(DATA, as_mask=as_mask, names=None))
    assert dataset.classes == tuple(classes.split())
    assert_labels(dataset, LABELS)


@pytest.mark.parametrize(
    ("as_mask", "file", "text"),
    [
        (Image.fromarray, "classes.txt", "\ufeffbackground\r\ndisc\r\nwire\r\n"),
        (Image.fromarray, "classes.txt", "disc\nwire"),
        (Image.fromarray, "masks/labels.txt", "0 background\n1 disc\n2 wire"),
        (Image.fromarray, "label_map.json", '{"disc": 1, "wire": 2}'),
        (Image.fromarray, "_classes.csv", "Site 4\n\nValue;Class\n0.0;background\n1;disc\n2;wire"),
        (with_values([0, 100, 255]), "classes.txt", "background\ndisc\nwire"),
        (indexed, "labelmap.txt", "# c\nbackground:0,0,0::\ndisc:230,40,40::\nwire:40,80,250::"),
        (with_own_palette, "label_colors.txt", "0 0 0\tbackground\n230 40 40 disc\n40 80 250 wire"),
        (
            with_values(COLOURS),
            "class_dict.csv",
            "name,r,g,b\nwire,40,80,250\nbackground,0,0,0\ndisc, 230, 40, 40",
        ),
    ],
)
def test_a_list_names_the_classes(as_mask, file, text):
    mask_folders(DATA, as_mask=as_mask, names=None)
    (DATA / file).write_bytes(text.encode())
    dataset = opened(DATA)
    assert (sorted(dataset.classes), dataset.problems) == (NAMES, [])
    names = np.array(dataset.classes)[list(class_maps(dataset).values())]
    assert np.array_equal(names, np.array(NAMES)[LABELS])


@pytest.mark.parametrize(
    ("values", "names", "classes"),
    [
        ([0, 1, 255], None, ("0", "1")),
        ([0, 1, 255], ["wall", "disc"], ("wall", "disc")),
        ([0, 1, 2], ["wall", "disc", "Void"], ("wall", "disc")),
    ],
)
def test_255_beside_class_numbers_and_a_class_named_void_are_ignored(values, names, classes):
    dataset = opened(mask_folders(DATA, as_mask=with_values(values), names=names))
    assert dataset.classes == classes
    assert_labels(dataset, np.array([0, 1, 255])[LABELS])


@pytest.mark.parametrize("names", [["crack"], ["background", "crack"]])
@pytest.mark.parametrize("value", [1, 255])
def test_a_line_of_one_pixel_is_a_class(names, value):
    line = np.eye(*SIZE[::-1], dtype=np.uint8)
    dataset = opened(mask_folders(DATA, None, lambda _: Image.fromarray(line * value), names))
    assert dataset.classes == ("background", "crack")
    assert_labels(dataset, [line] * 6)


def with_specks(mask):
    for x, level in enumerate([1, 2, 3, 40, 100]):
        mask.putpixel((2 * x, 0), level)
    return mask


@pytest.mark.parametrize(
    ("soften", "suffix"),
    [
        (lambda mask: mask.filter(ImageFilter.GaussianBlur(0.6)), "png"),
        (lambda mask: mask.resize((144, 112)).resize(SIZE, Image.Resampling.LANCZOS), "png"),
        (with_specks, "png"),
        (lambda mask: mask, "jpg"),
        (lambda mask: mask.convert("RGB"), "jpg"),
    ],
)
def test_strays_in_a_mask_of_two_levels_get_the_nearer(soften, suffix):
    def as_mask(labels):
        return soften(with_values([0, 255, 0])(labels))

    dataset = opened(mask_folders(DATA, as_mask=as_mask, names=None, suffix=suffix))
    assert dataset.classes == ("0", "255")
    assert np.mean(np.array(list(class_maps(dataset).values())) == np.equal(LABELS, 1)) > 0.998


@pytest.mark.parametrize("listed", [None, "0,background\n255,wire", "0,background\n1,wire"])
@pytest.mark.parametrize(
    "soften",
    [
        lambda mask: mask.filter(ImageFilter.GaussianBlur(0.7)),
        lambda mask: mask.resize((36, 28), Image.Resampling.NEAREST).resize(SIZE, BILINEAR),
        lambda mask: mask.resize((180, 140), Image.Resampling.NEAREST).resize(SIZE, BILINEAR),
    ],
)
def test_a_smoothed_line_is_one_class(soften, listed):
    masks = [soften(with_values([0, 0, 255])(labels)) for labels in LABELS]
    in_turn = iter(masks)
    mask_folders(DATA, as_mask=lambda _: next(in_turn), names=listed and [listed])
    dataset = opened(DATA)
    assert dataset.classes == (("background", "wire") if listed else ("0", "255"))
    assert_labels(dataset, [np.array(mask) > 127 for mask in masks])


def test_a_smoothed_line_keeps_its_listed_level():
    def as_mask(labels):
        return with_values([0, 0, 200])(labels).filter(ImageFilter.GaussianBlur(0.8))

    dataset = opened(mask_folders(DATA, as_mask=as_mask, names=["0,background", "200,wire"]))
    assert dataset.classes == ("background", "wire")


def test_names_that_start_with_numbers_are_a_plain_list():
    names = ["road", "stop", "20 limit", "30 limit"]
    data = mask_folders(DATA, as_mask=with_values([0, 1, 3]), names=names)
    assert opened(data).classes == ("road", "stop", "30 limit")


def test_a_thin_grey_line_in_sharp_masks_is_no_blend():
    labels = np.where(np.eye(*SIZE[::-1]), 1, 2 * np.equal(LABELS[0], 1))
    mask = with_values([0, 128, 255])(labels)
    assert_labels(opened(mask_folders(DATA, as_mask=lambda _: mask, names=None)), [labels] * 6)


def test_compressed_colours_take_their_listed_names():
    colours = ["background,0,0,0", "disc,0,255,0"]
    as_mask = with_values([(0, 0, 0), (0, 255, 0), (0, 0, 0)])
    dataset = opened(mask_folders(DATA, as_mask=as_mask, names=colours, suffix="jpg"))
    assert dataset.classes == ("background", "disc")
    assert np.mean(np.array(list(class_maps(dataset).values())) == np.equal(LABELS, 1)) > 0.99


def test_a_gif_in_black_and_white_has_the_levels_of_a_png():
    mask_folders(DATA, as_mask=with_values([0, 255, 0]), names=None, suffix="gif")
    assert opened(DATA).classes == ("0", "255")


def test_blends_of_several_colours_are_ignored_and_never_wrong():
    def as_mask(labels):
        enlarged = with_values(COLOURS)(labels.repeat(4, 0).repeat(4, 1))
        return enlarged.resize(SIZE, Image.Resampling.BOX, (1, 1, 287, 223))

    dataset = opened(mask_folders(DATA, as_mask=as_mask, names=None))
    assert dataset.classes == ("0", "#2850fa", "#e62828")
    labels = np.array(list(class_maps(dataset).values()))
    assert 0 < np.mean(labels == 255) < 0.05
    assert np.array_equal(labels[labels != 255], np.array([0, 2, 1])[LABELS][labels != 255])


def test_faulty_masks_are_named_and_their_images_left_out():
    mask_folders(DATA, {"": 9})
    save(Image.new("L", (36, 28)), DATA / "masks/0.png")
    (DATA / "masks/1.png").write_text("not a picture")
    (DATA / "masks/2.png").unlink()
    (DATA / "images/3.png").unlink()
    shutil.copy(DATA / "masks/4.png", DATA / "masks/4_mask.png")
    dataset = opened(DATA)
    details = {(problem.kind, problem.path): problem.detail for problem in dataset.problems}
    assert "wrong size: 36x28, where its image is 72x56" in details.pop(
        ("bad-labels", "masks/0.png")
    )
    assert "cannot be read" in details.pop(("bad-labels", "masks/1.png"))
    assert "several masks" in details.pop(("bad-labels", "masks/4.png"))
    assert set(details) == {("unlabelled", "images/2.png"), ("missing", "masks/3.png")}
    assert dataset.size == 4


@pytest.mark.parametrize("is_mask_upright", [True, False])
def test_a_photo_on_its_side_takes_its_mask_either_way(is_mask_upright):
    for n in range(6):
        save_on_its_side(scene(n)[0], DATA / f"images/{n}.jpg")
        mask = LABELS[n] if is_mask_upright else np.rot90(LABELS[n])
        save(Image.fromarray(mask), DATA / f"masks/{n}.png")
    assert_labels(opened(DATA), LABELS)


@pytest.mark.parametrize("masks_are", ["upright", "as stored", "in doubt"])
def test_a_photo_upside_down_takes_its_mask_as_those_on_their_sides_do(masks_are):
    for n in range(1, 6):
        save_photo = save if masks_are == "in doubt" else save_on_its_side
        save_photo(scene(n)[0], DATA / f"images/{n}.jpg")
        mask = np.rot90(LABELS[n], int(masks_are == "as stored"))
        save(Image.fromarray(mask), DATA / f"masks/{n}.png")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 3
    save(scene(0)[0].rotate(180), DATA / "images/0.jpg", exif=exif)
    save(Image.fromarray(LABELS[0]).rotate(180 * (masks_are == "as stored")), DATA / "masks/0.png")
    dataset = opened(DATA)
    in_doubt = [problem.path for problem in dataset.problems if "EXIF turn" in problem.detail]
    assert in_doubt == (["masks/0.png"] if masks_are == "in doubt" else [])
    assert_labels(dataset, LABELS[len(in_doubt) :])


@pytest.mark.parametrize("mask", ["{n}.png", "{n}_label.bmp"])
def test_masks_in_class_folders_are_never_classified_as_photos(mask):
    for n in range(6):
        folder = DATA / ("crack" if n % 2 else "fray")
        save(scene(n)[0], folder / f"{n}.jpg")
        save(with_values([0, 255, 0])(LABELS[n]), folder / mask.format(n=n))
    assert "has masks beside its images" in refusal("check", DATA)
    assert opened(DATA, "semantic").size == 6


def test_masks_that_could_number_objects_are_asked_about():
    mask_folders(DATA, names=None)
    save(Image.fromarray(LABELS[0] % 2), DATA / "masks/0.png")
    message = refusal("check", DATA)
    assert "--task semantic" in message and "--layout instance-masks" in message
    assert as_json("check", DATA, "--task", "semantic")["classes"] == ["0", "1", "2"]
    assert as_json("check", DATA, "--layout", "class-masks")["task"] == "semantic"
    assert as_json("check", DATA, "--layout", "instance-masks")["objects"] == 11


def test_masks_with_arbitrary_numbers_for_their_objects_are_asked_about():
    random = np.random.default_rng(0)

    def as_mask(labels):
        numbers = random.choice(np.arange(1, 90, dtype=np.uint8), 18, replace=False)
        return Image.fromarray(np.tile(numbers.repeat(4), (56, 1)) * (labels != 1))

    mask_folders(DATA, {"": 12}, as_mask, names=None)
    assert "different values, which could number the objects" in refusal("check", DATA)


def test_many_classes_with_one_in_each_mask_are_not_objects():
    numbers = iter(list(range(1, 41)) * 3)

    def as_mask(labels):
        return Image.fromarray((labels == 1) * np.uint8(next(numbers)))

    assert len(opened(mask_folders(DATA, {"": 120}, as_mask, names=None)).classes) == 41


def test_two_folders_of_masks_are_refused_by_their_names():
    shutil.copytree(mask_folders(DATA) / "masks", DATA / "1st_manual")
    assert "several masks, '1st_manual/0.png', 'masks/0.png'" in refusal("check", DATA)


def test_masks_that_plainly_number_objects_are_one_class_of_pixels():
    counts = iter(range(1, 7))

    def as_mask(labels):
        numbers = np.arange(72, dtype=np.uint8) // 8
        return Image.fromarray(np.tile(numbers * (numbers <= next(counts)), (56, 1)))

    assert as_json("check", mask_folders(DATA, as_mask=as_mask, names=None))["objects"] == 21
    assert opened(DATA, "semantic").classes == ("background", "object")


def test_masks_whose_meaning_is_in_doubt_are_refused():
    assert "the value 2, which classes.txt does not name" in refusal(
        "check", mask_folders(Path("short"), names=["background", "disc"])
    )
    assert "class numbers as JPEG" in refusal("check", mask_folders(Path("lossy"), suffix="jpg"))
    mixed = mask_folders(Path("mixed"), as_mask=with_values([0, 1, 0]), names=None)
    save(with_values([0, 255, 0])(LABELS[0]), mixed / "masks/0.png")
    assert "others 0 and 255" in refusal("check", mixed)
    write(mixed / "classes.txt", "0,background\n1,disc\n255,disc")
    assert_labels(opened(mixed), np.equal(LABELS, 1))
    assert not [note for note in as_json("check", mixed)["notes"] if "Not used" in note]

    on_white = mask_folders(Path("white"), as_mask=with_values([255, 128, 0]))
    assert "as in '255,background'" in refusal("check", on_white)
    wide = mask_folders(Path("wide"), names=None)
    write(wide / "_classes.csv", "value,class,note\n0,background,a\n1,disc,b\n2,wire,c")
    assert "does not have just a value and a name" in refusal("check", wide)


def test_too_many_classes_are_refused():
    stripes = np.arange(72 * 56, dtype=np.uint16).reshape(56, 72)
    blocks = stripes // 72 // 4 * 18 + stripes % 72 // 4
    masks = (Image.fromarray(blocks + 252 * n) for n in range(6))
    mask_folders(DATA, as_mask=lambda _: next(masks), names=None)
    assert "the limit is 255" in refusal("check", DATA, "--layout", "class-masks")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_polygons_are_painted_as_pycocotools_draws_them():
    dataset = opened(WRITERS["coco"](DATA, scenes(4, 0)), "semantic")
    assert dataset.classes == ("background", "blob", "gem")
    coco, maps = COCO(next(DATA.rglob("*train*.json"))), class_maps(dataset)
    for image, labels in zip(coco.imgs.values(), maps.values(), strict=True):
        expected = np.zeros_like(labels)
        for annotation in coco.imgToAnns[image["id"]]:
            name = coco.cats[annotation["category_id"]]["name"]
            expected[coco.annToMask(annotation) > 0] = dataset.classes.index(name)
        assert np.array_equal(labels, expected)


def test_boxes_and_class_folders_have_no_pixels(photos):
    assert "no masks" in refusal("check", WRITERS["voc"](DATA, scenes(4, 1)), "--task", "semantic")
    assert "needs masks or polygons" in refusal("check", photos, "--task", "semantic")


def test_sources_are_merged_by_the_names_of_their_classes():
    mask_folders(Path("first"), {"": 4})
    mask_folders(
        Path("second"), as_mask=with_values([0, 2, 1]), names=["background", "wire", "disc"]
    )
    dataset = opened(["first", shutil.make_archive("second", "zip", "second")])
    assert dataset.classes == tuple(NAMES)
    assert_labels(dataset, LABELS)


@given(arrays(np.uint8, st.tuples(*[st.integers(1, 9)] * 2), elements=st.sampled_from([0, 3, 255])))
def test_regions_keep_every_pixel_and_their_points_lie_on_them(labels):
    regions = Regions.of(labels)
    assert np.array_equal(regions.class_map(), labels)
    for label, points in regions.points(5).items():
        columns, rows = (points * regions.size).astype(int).T
        assert (labels[rows, columns] == label).all()
    without_zero = regions.relabelled(np.array([-1, -1, -1, 0]))
    assert np.array_equal(without_zero.class_map(), np.where(labels == 3, 0, 255))
