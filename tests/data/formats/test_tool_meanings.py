"""Fields to which CVAT and Label Studio give a meaning of their own.

The files are small imitations. `benchmarks/round_trips.py` has the tools themselves write them.
"""

from pathlib import Path

import numpy as np
import pytest
from box_exports import cvat_box, region, write_json, xywh
from box_helpers import SIZE, masks_of, only_image, opened, said, scene, write, xml
from helpers import as_json, refusal, resnet, save
from PIL import Image

IMAGE = scene(0)[0]  # 80 x 64
DATA = Path("data")
BOX = (10, 20, 30, 50)
STUDIO = {"info": {"contributor": "Label Studio"}}
DATUMARO = {"licenses": [{"name": "", "id": 0, "url": ""}]}
# The first ten columns are empty, and the next ten are painted.
STRIPE = {"bbox": [10, 0, 10, 64], "segmentation": {"size": [64, 80], "counts": [640, 640, 3840]}}


def filled(box, size=SIZE):
    pixels = np.zeros(size[::-1], bool)
    pixels[box[1] : box[3], box[0] : box[2]] = True
    return pixels


def outlined(box):
    left, top, right, bottom = box
    return {
        "bbox": xywh(box),
        "segmentation": [[left, top, right, top, right, bottom, left, bottom]],
    }


def coco(objects_by_image, orientation=1, **more):
    """Write a COCO file that gives each image at the size at which it is stored."""
    exif = Image.Exif()
    exif[0x0112] = orientation
    images, annotations = [], []
    for number, objects in enumerate(objects_by_image):
        save(scene(number)[0], DATA / f"images/{number}.jpg", exif=exif)
        images.append({"id": number, "file_name": f"{number}.jpg", "width": 80, "height": 64})
        annotations += [{"image_id": number, "category_id": 1} | entry for entry in objects]
    content = {"images": images, "annotations": annotations}
    write_json(DATA / "labels.json", content | {"categories": [{"id": 1, "name": "cup"}]} | more)


def counts(*flags):
    result = as_json("check", "data", *flags)
    return result["objects"], result["crowds"], result["difficult"]


@pytest.mark.parametrize("orientation", range(1, 9))
def test_label_studios_coco_boxes_are_on_the_upright_picture(orientation):
    coco([[{"bbox": xywh(BOX)}]], orientation, **STUDIO)
    assert opened("data") == ({"all": {"0": [("cup", BOX)]}}, [])


def test_label_studios_coco_polygons_are_stretched_to_the_stored_size():
    coco([[outlined((20, 16, 40, 48))]], orientation=6, **STUDIO)  # from 25%, 25% to 50%, 75%
    assert only_image("data") == [("cup", (16, 20, 32, 60))]
    assert np.array_equal(masks_of("data")[0], filled((16, 20, 32, 60), (64, 80)))


def test_label_studios_coco_lists_the_latest_of_an_images_annotations_first():
    images = [{"id": number, "file_name": "0.jpg"} for number in (0, 1)]
    coco([[{"bbox": xywh(BOX)}, {"bbox": [1, 1, 9, 9], "image_id": 1}]], images=images, **STUDIO)
    assert only_image("data") == [("cup", BOX)]
    assert "has a later one" in said("data")


def test_label_studios_percentages_are_of_the_upright_picture_whatever_size_is_stated():
    coco([[]], orientation=8)
    (DATA / "labels.json").unlink()
    value = region("cup", (20, 16, 40, 48), IMAGE)
    result = {"original_width": 80, "original_height": 64, "value": value}
    task = {"data": {"image": "0.jpg"}, "annotations": [{"result": [result]}]}
    write_json(DATA / "export.json", [task])
    assert only_image("data") == [("cup", (16, 20, 32, 60))]


@pytest.mark.parametrize(
    ("telling", "expected"),
    [((5, 60, 25, 78), BOX), ((60, 5, 78, 25), (14, 10, 44, 30))],
    ids=["upright", "stored"],
)
def test_a_box_that_fits_only_one_frame_shows_it_for_the_other_photos(telling, expected):
    coco([[{"bbox": xywh(BOX)}], [{"bbox": xywh(telling)}]], orientation=6)
    assert opened("data")[0]["all"]["0"] == [("cup", expected)]
    assert ("not turned" in said("data")) == (expected == BOX)


def test_cvats_painted_masks_are_objects_however_few():
    painted = STRIPE | {"iscrowd": 1, "attributes": {"occluded": False}}
    coco([[painted]] + [[outlined(BOX)]] * 19)
    assert counts() == (20, 0, 0)
    assert "--layout coco-crowds" in said("data")
    assert counts("--layout", "coco-crowds") == (20, 1, 0)


@pytest.mark.parametrize(
    ("source", "singles", "crowds"), [({}, 1, 1), (DATUMARO, 19, 1), (DATUMARO, 1, 0)]
)
def test_other_crowds_stay_crowds_unless_datumaro_wrote_many(source, singles, crowds):
    coco([[STRIPE | {"iscrowd": 1}]] + [[outlined(BOX)]] * singles, **source)
    assert counts() == (singles + 1, crowds, 0)


def test_crowds_beside_other_run_length_masks_are_crowds():
    coco([[STRIPE | {"iscrowd": 1}]] * 6 + [[STRIPE | {"iscrowd": 0}]] * 2, **DATUMARO)
    assert counts() == (8, 6, 0)


def test_mostly_crowds_from_an_unknown_tool_need_a_flag():
    coco([[STRIPE | {"iscrowd": 1}]] * 6 + [[outlined(BOX)]] * 2)
    message = refusal("check", "data")
    assert "6 of 8" in message and "--layout coco-painted" in message
    assert counts("--layout", "coco-painted") == (8, 0, 0)
    assert counts("--layout", "coco-crowds") == (8, 6, 0)


def test_check_counts_what_is_not_trained_on_and_stops_if_that_is_all():
    plain = {"bbox": xywh(BOX)}
    coco([[plain], [plain | {"iscrowd": 1}], [plain | {"ignore": 1}], [plain | {"ignore": 1}]])
    assert counts() == (4, 1, 2)
    assert "4 objects, including 1 crowd and 2 difficult" in resnet("check", "data").output
    coco([[plain | {"ignore": 1}]] * 6)
    assert "6 of 6 objects are marked" in refusal("check", "data")


def test_datumaros_panoptic_classes_are_objects_though_none_is_a_thing():
    segments = [{"id": 1, "category_id": 1, "bbox": xywh(BOX), "iscrowd": 0}]
    categories = [{"id": 1, "name": "cup", "isthing": 0}]
    coco([[{"segments_info": segments, "file_name": "0.png"}]], categories=categories, **DATUMARO)
    assert only_image("data") == [("cup", BOX)]


def cvat(*shapes_by_image):
    images = ""
    for number, shapes in enumerate(shapes_by_image):
        save(scene(number)[0], DATA / f"images/{number}.png")
        images += f'<image name="{number}.png">{shapes}</image>'
    write(DATA / "annotations.xml", f"<annotations>{images}</annotations>")


def polygon(box, label="cup"):
    left, top, right, bottom = box
    points = f"{left},{top};{right},{top};{right},{bottom};{left},{bottom}"
    return f'<polygon label="{label}" points="{points}"/>'


@pytest.mark.parametrize("inner", [BOX, (12, 22, 28, 47)])
def test_a_mask_and_the_box_around_it_are_one_object(inner):
    cvat(cvat_box(BOX, 'label="cup"') + polygon(inner))
    assert opened("data") == ({"all": {"0": [("cup", BOX)]}}, [])
    assert np.array_equal(masks_of("data")[0], filled(inner))


def test_a_mask_and_its_box_are_difficult_if_either_is():
    plain, difficult = {"bbox": xywh(BOX)}, {"difficult": True}
    coco([[outlined(BOX) | difficult, plain], [outlined(BOX), plain | difficult], [plain]])
    assert counts() == (3, 0, 2)


@pytest.mark.parametrize(
    "other",
    [polygon(BOX, "fork"), polygon((12, 22, 20, 30)), polygon((15, 20, 35, 50))],
    ids=["another class", "small", "beside"],
)
def test_other_masks_stay_apart_from_a_box(other):
    cvat(cvat_box(BOX, 'label="cup"') + other)
    assert len(only_image("data")) == 2


def test_a_small_mask_is_its_boxs_where_most_masks_have_one():
    box = cvat_box(BOX, 'label="cup"')
    cvat(box + polygon((12, 22, 20, 30)), box + polygon(BOX), box + polygon(BOX))
    assert counts() == (3, 0, 0)
    assert masks_of("data")[0].sum() == 64


def test_data_that_is_mostly_lines_and_points_is_refused():
    box, line = cvat_box(BOX, 'label="cup"'), '<polyline label="cup" points="0,0;9,9"/>'
    cvat(*[box + line] * 7)
    assert "(7 in 1 file)" in said("data")
    cvat(box, *[line] * 6)
    assert "6 of 7 labelled images" in refusal("check", "data")


def tracks(names, frames, mode="annotation", **meta):
    """Write a track whose box in each frame starts at x = that frame's number."""
    for name in names:
        save(IMAGE, DATA / f"images/{name}.png")
    boxes = "".join(
        cvat_box((frame, 5, 60, 40), f'frame="{frame}" outside="0"') for frame in frames
    )
    fields = {"size": len(frames), "mode": mode} | meta
    task = "".join(f"<{tag}>{text}</{tag}>" for tag, text in fields.items())
    content = f'<meta><task>{task}</task></meta><track label="car">{boxes}</track>'
    write(DATA / "annotations.xml", f"<annotations>{content}</annotations>")


@pytest.mark.parametrize(
    ("names", "frames", "meta"),
    [
        (["frame_01", "frame_02", "frame_03"], [0, 1, 2], {}),
        (["dawn", "dusk", "noon"], [0, 1, 2], {}),
        (["a", "b", "c"], [4, 6, 8], {"start_frame": 4, "frame_filter": "step=2"}),
        (["frame_000001", "frame_000002", "frame_000003"], [0, 1, 2], {"mode": "interpolation"}),
    ],
)
def test_the_frames_of_tracks_are_positions_among_images_that_cvat_did_not_name(
    names, frames, meta
):
    tracks(names, frames, **meta)
    boxes = opened("data")[0]["all"]
    assert boxes == {name: [("car", (x, 5, 60, 40))] for name, x in zip(names, frames, strict=True)}


def test_a_videos_saved_frames_are_found_by_number_though_one_is_deleted():
    tracks(["frame_000000", "frame_000002"], [0, 2], "interpolation", size=3)
    assert opened("data")[0]["all"]["frame_000002"] == [("car", (2, 5, 60, 40))]


@pytest.mark.parametrize("names", [["1", "2"], ["1", "2", "10"]], ids=["deleted", "two orders"])
def test_tracks_whose_images_have_no_certain_order_are_refused(names):
    tracks(names, [0, 1, 2])
    assert "'CVAT for images'" in refusal("check", "data")


def in_colours(boxes_by_colour):
    pixels = np.zeros((*SIZE[::-1], 3), np.uint8)
    for colour, box in boxes_by_colour.items():
        pixels[filled(box)] = colour
    return Image.fromarray(pixels)


def cvat_voc(boxes, colours=("1,2,3", "4,5,6"), fork_colour=(4, 5, 6)):
    """Image a has these boxes and a painted fork, and image b has nothing."""
    for name, objects in (("a", boxes), ("b", [])):
        save(IMAGE, DATA / f"JPEGImages/{name}.png")
        write(DATA / f"Annotations/{name}.xml", xml(objects))
    save(in_colours({(128, 0, 0): (40, 5, 70, 25)}), DATA / "SegmentationObject/a.png")
    save(in_colours({fork_colour: (40, 5, 70, 25)}), DATA / "SegmentationClass/a.png")
    write(DATA / "labelmap.txt", "background:::\ncup:{}::\nfork:{}::\n".format(*colours))


@pytest.mark.parametrize("boxes", [[("cup", BOX)], []])
@pytest.mark.parametrize("palette", [{}, {"colours": ("", ""), "fork_colour": (0, 128, 0)}])
def test_cvats_voc_has_further_objects_in_its_pngs(boxes, palette):
    cvat_voc(boxes, **palette)
    assert opened("data") == ({"all": {"a": [*boxes, ("fork", (40, 5, 70, 25))], "b": []}}, [])


def test_an_object_in_both_the_xml_and_the_png_counts_once():
    cvat_voc([("fork", (39, 5, 70, 26))])
    assert opened("data")[0]["all"]["a"] == [("fork", (39, 5, 70, 26))]
    assert np.array_equal(masks_of("data")[0], filled((40, 5, 70, 25)))


def test_cvats_pngs_are_turned_with_their_photo_where_the_xml_gives_no_size():
    cvat_voc([])
    write(DATA / "Annotations/a.xml", "<annotation></annotation>")
    exif = Image.Exif()
    exif[0x0112] = 6
    save(IMAGE, DATA / "JPEGImages/a.png", exif=exif)
    assert opened("data")[0]["all"]["a"] == [("fork", (39, 40, 59, 70))]


def test_an_image_with_no_class_png_keeps_its_boxes_and_their_masks():
    cvat_voc([("fork", (40, 5, 70, 25))])
    (DATA / "SegmentationClass/a.png").rename(DATA / "SegmentationClass/b.png")
    assert opened("data")[0]["all"]["a"] == [("fork", (40, 5, 70, 25))]
    assert np.array_equal(masks_of("data")[0], filled((40, 5, 70, 25)))


def test_pngs_that_give_objects_are_not_called_unused():
    cvat_voc([])
    assert "Not used" not in resnet("check", "data").output


def test_masks_that_have_neither_a_box_nor_a_class_are_not_background():
    cvat_voc([])
    (DATA / "labelmap.txt").unlink()
    write(DATA / "Annotations/b.xml", xml([("cup", BOX)]))
    assert opened("data") == ({"all": {"b": [("cup", BOX)]}}, [("bad-labels", "Annotations/a.xml")])


def test_a_mask_that_no_box_claims_is_counted():
    cvat_voc([("cup", BOX)])
    (DATA / "labelmap.txt").unlink()
    instances = in_colours({(128, 0, 0): BOX, (0, 128, 0): (40, 5, 70, 25)})
    save(instances, DATA / "SegmentationObject/a.png")
    assert "1 mask in a.png with no box" in said("data", "segment")


def test_vocs_parts_and_cvats_tags_are_counted():
    cvat_voc([])
    sides = "<bndbox><xmin>1</xmin><ymin>1</ymin><xmax>5</xmax><ymax>5</ymax></bndbox>"
    parts = f"<part><name>handle</name>{sides}</part>" * 2
    write(DATA / "Annotations/b.xml", xml([("cup", BOX)], extra=parts))
    write(DATA / "ImageSets/Main/cup_default.txt", "a  1\nb -1\n")
    assert "parts of another object (2 in 1 file)" in said("data")
    assert "tags of whole images, which are read from 'CVAT for images'\n" in said("data") + "\n"


def mit_labelme(content):
    save(IMAGE, DATA / "a.png")
    write(DATA / "a.xml", f"<annotation><object><name>cup</name>{content}</object></annotation>")


def test_mit_labelmes_masks_have_a_png_each():
    sides = "<xmin>10</xmin><ymin>20</ymin><xmax>29</xmax><ymax>49</ymax>"
    mit_labelme(f"<segm><mask>a_mask_0.png</mask><box>{sides}</box></segm>")
    assert only_image("data") == [("cup", (10, 20, 29, 49))]
    save(in_colours({(255, 203, 0): BOX}), DATA / "Masks/a_mask_0.png")
    assert opened("data") == ({"all": {"a": [("cup", BOX)]}}, [])
    assert np.array_equal(masks_of("data")[0], filled(BOX))


def test_cvat_writes_a_rotation_for_mit_labelme_as_text():
    corners = [(10, 20), (30, 20), (30, 50), (10, 50)]
    points = "".join(f"<pt><x>{x}</x><y>{y}</y></pt>" for x, y in corners)
    attributes = "<attributes>worn=True, rotation=90.0</attributes>"
    mit_labelme(f"<type>bounding_box</type><polygon>{points}</polygon>{attributes}")
    assert only_image("data") == [("cup", (5, 25, 35, 45))]
