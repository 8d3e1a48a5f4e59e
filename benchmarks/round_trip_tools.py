"""The tools' side of `round_trips.py`, which runs this with the Python that has them.

It imports nothing of resnetkit. It fills FOLDER/trips with a folder for each trip.
"""

import contextlib
import io
import json
import logging
import shutil
import sys
from pathlib import Path

import datumaro as dm
import numpy as np
from datumaro.components.annotation import RotatedBbox
from label_studio_sdk.converter import Converter, brush
from label_studio_sdk.converter.imports.coco import convert_coco_to_ls
from label_studio_sdk.converter.imports.yolo import convert_yolo_to_ls
from PIL import Image

# Each export's format, and the kinds of shape that it is given: those that the tool writes in it.
DATUMARO_EXPORTS = [
    ("coco_instances", "box+polygon+mask"),
    ("coco_instances", "mask"),
    ("coco_panoptic", "mask"),
    ("coco_labels", "tag"),
    ("cvat", "box+polygon+mask"),
    ("cvat", "tag"),
    ("voc", "box"),
    ("voc", "mask"),
    ("voc", "box+mask"),
    ("voc_instance_segmentation", "box+mask"),
    ("voc_segmentation", "mask"),
    ("label_me", "polygon+mask"),
    ("label_me", "box+polygon+mask"),
    ("open_images", "box"),
    ("dota", "rotated box"),
    ("imagenet_txt", "tag"),
    ("yolo", "box"),
    ("yolo_ultralytics", "box"),
    ("imagenet", "tag"),
]
STUDIO_EXPORTS = [
    ("JSON", "box+polygon+mask"),
    ("JSON", "tag"),
    ("JSON_MIN", "box+polygon+mask"),
    ("JSON_MIN", "tag"),
    ("CSV", "box+polygon+mask"),
    ("CSV", "tag"),
    ("TSV", "box+polygon+mask"),
    ("TSV", "tag"),
    ("COCO_WITH_IMAGES", "box+polygon"),
    ("COCO_WITH_IMAGES", "polygon"),
    ("BRUSH_TO_COCO", "box+polygon+mask"),
    ("YOLO_WITH_IMAGES", "box+polygon"),
    ("YOLO_OBB_WITH_IMAGES", "box"),
    ("VOC", "box"),
]
STUDIO_CONTROLS = {
    "box": "RectangleLabels",
    "polygon": "PolygonLabels",
    "mask": "BrushLabels",
    "tag": "Choices",
}
UPLOADS = "/data/upload/1"  # the URL of a project's uploaded files


def shapes_of(photo, kinds):
    return [shape for shape in photo["shapes"] if shape["kind"] in kinds.split("+")]


def pixels_of(shape):
    return np.array(Image.open(shape["mask"])) > 0


def datumaro_shape(shape, classes):
    """Return a shape as CVAT hands it to datumaro."""
    label = classes.index(shape["label"])
    if shape["kind"] == "tag":
        return dm.Label(label=label)
    common = {"label": label, "attributes": {"occluded": False}}
    if shape["kind"] == "polygon":
        return dm.Polygon(np.ravel(shape["points"]).tolist(), **common)
    if shape["kind"] == "mask":
        return dm.Mask(pixels_of(shape), **common)
    left, top, right, bottom = shape["box"]
    if shape["kind"] == "rotated box":  # by a quarter, so that its upright box is the same
        x, y = (left + right) / 2, (top + bottom) / 2
        return RotatedBbox(x, y, bottom - top, right - left, 90, **common)
    return dm.Bbox(left, top, right - left, bottom - top, **common)


def datumaro_export(scenes, name, kinds, out):
    items = []
    for photo in scenes["photos"]:
        path, (width, height) = Path(photo["path"]), photo["size"]
        media = dm.Image.from_file(str(path), size=(height, width))  # CVAT gives the upright size
        shapes = [datumaro_shape(shape, scenes["classes"]) for shape in shapes_of(photo, kinds)]
        items.append(
            dm.DatasetItem(path.stem, subset=photo["split"], media=media, annotations=shapes)
        )
    dataset = dm.Dataset.from_iterable(items, categories=scenes["classes"])
    options = {"label_map": "source"} if name.startswith("voc") else {}
    dataset.export(str(out), name, save_media=True, **options)


def studio_result(shape, size):
    """Return a shape as the editor saves it, in percentages of the upright picture."""
    control = STUDIO_CONTROLS[shape["kind"]].lower()
    value = {control: [shape["label"]]}
    result = {"from_name": shape["kind"], "to_name": "image", "type": control, "value": value}
    if shape["kind"] == "tag":
        return result
    if shape["kind"] == "polygon":
        value["points"] = (100 * np.divide(shape["points"], size)).tolist()
    elif shape["kind"] == "mask":
        value |= {"format": "rle", "rle": brush.mask2rle(pixels_of(shape).astype(np.uint8) * 255)}
    else:
        left, top, right, bottom = (100 * np.divide(shape["box"], size * 2)).tolist()
        value |= {"x": left, "y": top, "width": right - left, "height": bottom - top, "rotation": 0}
    return result | {"original_width": size[0], "original_height": size[1]}


def studio_config(classes, kinds):
    controls = ""
    for kind in kinds.split("+"):
        control, option = STUDIO_CONTROLS[kind], "Choice" if kind == "tag" else "Label"
        options = "".join(f'<{option} value="{name}"/>' for name in classes)
        controls += f'<{control} name="{kind}" toName="image">{options}</{control}>'
    return f'<View><Image name="image" value="$image"/>{controls}</View>'


def studio_convert(tasks, config, photos, name, out):
    """Export a project of these tasks, and put its photos under the export."""
    project = out.parents[1] / "projects" / out.name
    shutil.copytree(photos, project / "upload/1")
    for number, task in enumerate(tasks, 1):
        task["id"] = number
        task["annotations"][0] |= {"id": number, "completed_by": 1}
    (project / "tasks.json").write_text(json.dumps(tasks))
    converter = Converter(config, str(project), upload_dir=str(project / "upload"))
    converter.convert(str(project / "tasks.json"), str(out), name, is_dir=False)
    shutil.copytree(photos, out / "images", dirs_exist_ok=True)
    shutil.rmtree(project)  # as when the export is downloaded


def studio_export(scenes, name, kinds, out):
    tasks = []
    for photo in scenes["photos"]:
        results = [studio_result(shape, photo["size"]) for shape in shapes_of(photo, kinds)]
        data = {"image": f"{UPLOADS}/{Path(photo['path']).name}"}
        tasks.append({"data": data, "annotations": [{"result": results}]})
    photos = Path(scenes["photos"][0]["path"]).parent
    studio_convert(tasks, studio_config(scenes["classes"], kinds), photos, name, out)


def datumaro_import(draft, name, out):
    """Import one of our drafts, and export it again in CVAT's own format."""
    dataset = dm.Dataset.import_from(str(draft), name)
    for item in dataset:
        if "/" in item.id:
            raise ValueError(f"CVAT would not match the id {item.id} with an uploaded photo")
        if any(shape.label is None for shape in item.annotations):
            raise ValueError("a shape has no label")
    dataset.export(str(out), "cvat", save_media=True)


def studio_import(draft, name, out):
    """Import one of our drafts, and export it again in Label Studio's own format."""
    tasks = draft.with_name(f"{draft.name}-tasks.json")
    if name == "coco":
        labels = draft / "annotations/instances_default.json"
        convert_coco_to_ls(str(labels), str(tasks), image_root_url=UPLOADS)
    else:
        convert_yolo_to_ls(str(draft), str(tasks), image_root_url=UPLOADS)
    config = tasks.with_suffix(".label_config.xml").read_text()
    studio_convert(json.loads(tasks.read_text()), config, draft / "images", "JSON", out)


def main(folder):
    logging.disable(logging.ERROR)
    scenes = json.loads((folder / "scenes.json").read_text())
    trips = []

    def run(tool, name, holds, function, *arguments):
        out = folder / "trips" / str(len(trips))
        trip = {"tool": tool, "format": name, "holds": holds, "folder": str(out), "error": None}
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                function(*arguments, out)
        except Exception as error:  # a tool's refusal is a result
            trip["error"] = f"{type(error).__name__}: {error}"
        trips.append(trip)

    for name, kinds in DATUMARO_EXPORTS:
        run("datumaro", name, kinds, datumaro_export, scenes, name, kinds)
    for name, kinds in STUDIO_EXPORTS:
        run("Label Studio", name, kinds, studio_export, scenes, name, kinds)
    drafts = folder / "drafts"
    for draft, name in (("yolo", "yolo"), ("voc", "voc"), ("coco", "coco_instances")):
        run("datumaro", draft, "draft", datumaro_import, drafts / draft, name)
    for draft, name in (("yolo-flat", "yolo"), ("coco", "coco")):  # it has no importer for VOC
        run("Label Studio", draft, "draft", studio_import, drafts / draft, name)
    (folder / "trips.json").write_text(json.dumps(trips))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
