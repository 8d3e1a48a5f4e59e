"""`predict --dataset`, read back by our readers, by pycocotools, by torchvision and by `train`."""

import json
from pathlib import Path
from xml.etree.ElementTree import parse

import numpy as np
import pytest
import yaml
from box_helpers import FEW, SMALL, masks_of, opened, scene, stored_detector
from helpers import FIXTURES, as_json, refusal, resnet, save, save_on_its_side, text_of
from PIL import Image
from pycocotools import mask as coco_masks
from pycocotools.coco import COCO
from system_helpers import file_system_takes
from torchvision.datasets import VOCDetection

import resnetkit
from resnetkit.data import masks

ODD = ("no", '<é & "x">: 007,\n#y')
NAMES = [
    "a/one.png",
    "b/one.png",
    "b/ONE.bmp",
    "classes.png",
    "=é <1>\n.png" if file_system_takes("<\n>") else "=é &1.png",
    "\udcff.png" if file_system_takes("\udcff") else "猫.png",
    "x" * 240 + ".png",
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return stored_detector(tmp_path_factory.mktemp("model") / "odd.safetensors", classes=ODD)


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    """Photos with awkward names, one stored on its side, and one with no objects."""
    root = tmp_path_factory.mktemp("pool")
    for seed, name in enumerate(NAMES):
        save(scene(1000 + seed)[0], root / name)
    save_on_its_side(scene(1010)[0], root / "turned.jpg", quality=95)
    save(scene(5, count=0)[0], root / "empty.jpg")
    return root


def objects_by_torchvision(voc_file):
    """Return the (label, box) pairs that torchvision reads from a VOC file."""
    annotation = VOCDetection.parse_voc_xml(parse(voc_file).getroot())["annotation"]
    objects = []
    for entry in annotation["object"]:
        box = tuple(int(entry["bndbox"][side]) for side in ("xmin", "ymin", "xmax", "ymax"))
        objects.append((entry["name"], box))
    return objects


@pytest.mark.parametrize(
    ("layout", "tolerance"), [("yolo", 0.011), ("yolo-flat", 0.011), ("voc", 0.5), ("coco", 0.011)]
)
def test_each_image_reads_back_upright_with_its_own_objects(model, pool, layout, tolerance):
    result = resnetkit.predict(model, pool, dataset="val", format=layout)
    splits, problems = opened(Path("val"))
    (objects,) = splits.values()
    assert (len(objects), problems) == (9, [])
    assert (objects["empty"], len(objects["turned"])) == ([], 2)

    copies = {path.stem: Image.open(path) for path in Path("val").glob("*[iI]mages/**/*.*")}
    assert not any(copy.getexif() for copy in copies.values())
    for prediction in result.predictions:
        upright = scene(1010)[0] if "turned" in prediction.path else Image.open(prediction.path)
        pixels = np.asarray(upright, int)
        (stem,) = (stem for stem, copy in copies.items() if np.abs(pixels - copy).mean() < 4)
        assert objects[stem] == [
            (answer.label, pytest.approx(answer.box, abs=tolerance))
            for answer in prediction.objects
        ]
    assert Path(copies["empty"].filename).read_bytes() == (pool / "empty.jpg").read_bytes()

    notes = " ".join(result.notes)
    assert "names differ" in notes
    assert ("boxes alone" in notes) == (layout != "coco")
    if layout == "yolo":
        assert yaml.safe_load(Path("val/data.yaml").read_text())["names"] == dict(enumerate(ODD))
    if layout == "voc":
        assert objects_by_torchvision("val/Annotations/turned.xml") == objects["turned"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_masks_go_to_coco_and_train_takes_them(model, pool):
    lines = as_json("predict", model, pool, "--dataset", "draft")
    index = COCO("draft/annotations/instances_default.json")
    for image, line in zip(index.imgs, lines, strict=True):
        for annotation, answer in zip(index.imgToAnns[image], line["objects"], strict=True):
            mask = index.annToMask(annotation)
            assert np.array_equal(mask, coco_masks.decode(answer["mask"]))
            assert index.cats[annotation["category_id"]]["name"] == answer["label"]
            assert annotation["area"] == mask.sum()
    assert all(mask.any() for mask in masks_of(Path("draft")))
    Path("draft/.predictions.json").unlink()
    result = as_json("train", "draft", "--task", "segment", *SMALL, *FEW, "--steps", 1)
    assert (result["split"], {score["label"] for score in result["per_class"]}) == ("val", set(ODD))


@pytest.mark.parametrize("layout", ["yolo", "voc", "coco"])
def test_no_format_offers_a_split_to_score_on_or_names_the_users_folders(model, pool, layout):
    resnetkit.predict(model, pool, dataset="draft", format=layout)
    for path in Path("draft").rglob("*"):
        assert "val" not in path.name
        assert "test" not in path.name
        if path.is_file() and path.suffix not in (".png", ".jpg"):
            assert str(pool.parent) not in text_of(path)
    assert "came from `predict`" in refusal("eval", model, "draft")
    if layout == "yolo":
        assert list(yaml.safe_load(Path("draft/data.yaml").read_text())) == ["train", "names"]
        unchecked = as_json("train", "draft/data.yaml", *SMALL, *FEW, "--steps", 1)
        assert (unchecked["images"], unchecked["map"]) == (0, None)
        corrected = next(path for path in Path("draft/labels/train").iterdir() if path.read_text())
        corrected.write_text(corrected.read_text().splitlines()[0])
        assert as_json("train", "draft", *SMALL, *FEW, "--steps", 1)["split"] == "val"


@pytest.mark.parametrize(("layout", "split"), [("yolo", "train/"), ("yolo-flat", "")])
def test_yolo_has_the_folders_that_cvat_or_label_studio_imports(model, pool, layout, split):
    resnetkit.predict(model, pool / "turned.jpg", dataset="draft", format=layout)
    files = {path.as_posix() for path in Path("draft").glob("*/**/*.*")}
    assert files == {f"draft/images/{split}turned.jpg", f"draft/labels/{split}turned.txt"}
    assert Path("draft", yaml.safe_load(Path("draft/data.yaml").read_text())["train"]).samefile(
        f"draft/images/{split}"
    )


def test_coco_has_no_category_0_and_one_polygon_for_each_mask(tmp_path, pool):
    model = stored_detector(tmp_path / "zero.safetensors", category_ids=(90, 0))
    resnetkit.predict(model, pool, dataset="draft")
    content = json.loads(Path("draft/annotations/instances_default.json").read_text())
    assert content["categories"] == [{"id": 1, "name": "blob"}, {"id": 2, "name": "gem"}]
    assert {annotation["category_id"] for annotation in content["annotations"]} == {1, 2}
    for annotation in content["annotations"]:
        (polygon,) = annotation["segmentation"]
        assert isinstance(polygon, list)


def test_voc_lists_its_classes_if_their_names_allow(model, pool):
    resnetkit.predict(FIXTURES / "detector-1.safetensors", pool, dataset="plain", format="voc")
    assert Path("plain/labelmap.txt").read_text() == "blob:::\ngem:::\n"
    resnetkit.predict(model, pool, dataset="odd", format="voc")
    assert not Path("odd/labelmap.txt").exists()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("density", [0.02, 0.3, 0.6, 0.95, 1])
def test_a_masks_polygon_has_exactly_its_pixels_with_holes_and_pieces(density):
    for seed in range(20):
        pixels = np.random.default_rng(seed).random((23, 31)) < density
        polygon = masks.as_polygon(masks.encode(pixels))
        (drawn,) = coco_masks.frPyObjects([polygon], 23, 31)
        assert np.array_equal(coco_masks.decode(drawn), pixels)
        # The signed area is right only if holes run the other way, as browsers need to fill it.
        x, y = np.reshape(polygon, (-1, 2)).T
        assert x @ np.roll(y, -1) - y @ np.roll(x, -1) == 2 * pixels.sum()
    assert masks.as_polygon(masks.encode(np.zeros((4, 4), bool))) == []


def test_coco_results_tell_images_apart_without_their_absolute_paths(model, pool):
    resnetkit.predict(
        model, [pool / "a/one.png", pool / "b/one.png", pool / "turned.jpg"], coco="results.json"
    )
    ids = {row["image_id"] for row in json.loads(Path("results.json").read_text())}
    assert ids == {"a/one.png", "b/one.png", "turned.jpg"}


def test_an_unreadable_image_is_left_out(tmp_path, model):
    Path("broken.jpg").write_bytes(b"\xff\xd8\xff")
    save(scene(1002)[0], tmp_path / "a.png")
    assert resnet("predict", model, "broken.jpg", "a.png", "--dataset", "draft").exit_code == 1
    assert [path.name for path in Path("draft/images").iterdir()] == ["a.png"]


def test_mistakes_are_refused_before_anything_is_written(tmp_path, model, pool, trained):
    bell = stored_detector(model.with_name("bell.safetensors"), classes=("a\a", "b"))
    draft = [pool, "--dataset", "draft"]
    assert "XML cannot hold" in refusal("predict", bell, *draft, "--format", "voc")
    assert "Did you mean 'yolo'" in refusal("predict", model, *draft, "--format", "yolo8")
    assert "is a classifier" in refusal("predict", trained.run, *draft)
    assert "Add --dataset" in refusal("predict", model, pool, "--format", "voc")
    assert "never overwritten" in refusal("predict", model, pool, "--dataset", pool)
    assert not list(tmp_path.iterdir())
