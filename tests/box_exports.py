"""Writers of the same scenes as each labelling tool exports them.

`splits` maps a split to its named scenes.
"""

import base64
import csv
import hashlib
import io
import json
from functools import partial
from urllib.parse import quote
from xml.sax.saxutils import escape, quoteattr

from box_helpers import write, xml
from helpers import save

ROBOFLOW_FOLDERS = {"train": "train", "val": "valid", "test": "test"}
CVAT_SUBSETS = {"train": "Train", "val": "Validation", "test": "Test"}


def each(splits):
    return [
        (split, name, *scene) for split, scenes in splits.items() for name, scene in scenes.items()
    ]


def class_names(splits):
    return sorted({label for *_, objects in each(splits) for label, _ in objects}, reverse=True)


def xywh(box):
    return [box[0], box[1], box[2] - box[0], box[3] - box[1]]


def centre(box):
    return [(box[0] + box[2]) / 2, (box[1] + box[3]) / 2, *xywh(box)[2:]]


def four_corners(box):
    return [box[0], box[1], box[2], box[1], box[2], box[3], box[0], box[3]]


def shares(values, image):
    return [value / image.size[at % 2] for at, value in enumerate(values)]


def png_text(image):
    buffer = io.BytesIO()
    image.save(buffer, "png")
    return base64.b64encode(buffer.getvalue()).decode()


def write_json(path, content):
    return write(path, json.dumps(content, ensure_ascii=False))


def write_csv(path, rows):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return write(path, text.getvalue())


def save_images(root, splits, folder="images"):
    """`folder` may use {split}, {roboflow} or {cvat} for each split's name."""
    for split, name, image, _ in each(splits):
        own = folder.format(split=split, roboflow=ROBOFLOW_FOLDERS[split], cvat=CVAT_SUBSETS[split])
        save(image, root / own / f"{name}.png")


def labelme(root, splits, embedded=False):
    for split, name, image, objects in each(splits):
        # A rectangle may be drawn from any corner.
        shapes = [
            {
                "label": label,
                "points": [[x2, y1], [x1, y2]],
                "group_id": None,
                "shape_type": "rectangle",
                "flags": {},
            }
            for label, (x1, y1, x2, y2) in objects
        ]
        content = {
            "version": "5.5.0",
            "flags": {},
            "shapes": shapes,
            "imagePath": f"..\\old\\{name}.png",
        }
        content |= {"imageData": png_text(image) if embedded else None}
        write_json(
            root / split / f"{name}.json",
            content | {"imageHeight": image.height, "imageWidth": image.width},
        )
    if not embedded:
        save_images(root, splits, "{split}")


def cvat_box(box, more=""):
    return '<box xtl="{}" ytl="{}" xbr="{}" ybr="{}" occluded="0" {}/>'.format(*box, more)


def cvat_images(root, splits):
    save_images(root, splits, "images/{cvat}")
    images = [
        f'<image id="0" name="{name}.png" subset="{CVAT_SUBSETS[split]}" '
        f'width="{image.width}" height="{image.height}">'
        + "\n".join(cvat_box(box, f"label={quoteattr(label)}") for label, box in objects)
        + "</image>\n"
        for split, name, image, objects in each(splits)
    ]
    write(
        root / "annotations.xml",
        f"<annotations><version>1.1</version><meta/>\n{''.join(images)}</annotations>",
    )


def cvat_voc(root, splits):
    save_images(root, splits, "JPEGImages")
    write(root / "labelmap.txt", "# label:color_rgb:parts:actions\nbackground:0,0,0::\n")
    extra = (
        "<attributes><attribute><name>rotation</name><value>0.0</value></attribute></attributes>"
    )
    for _, name, image, objects in each(splits):
        write(
            root / f"Annotations/{name}.xml",
            xml([(escape(one), box) for one, box in objects], image.size, extra),
        )
    for split, scenes in splits.items():
        write(root / f"ImageSets/Main/{CVAT_SUBSETS[split]}.txt", "\n".join(scenes))


def coco_content(scenes, names, file_name="{}.png", **more):
    images, annotations = [], []
    for number, (name, (image, objects)) in enumerate(scenes.items()):
        images.append(
            {
                "id": number,
                "file_name": file_name.format(name),
                "width": image.width,
                "height": image.height,
            }
        )
        annotations += [
            {
                "image_id": number,
                "category_id": names.index(label),
                "bbox": xywh(box),
                "segmentation": [],
            }
            | more
            for label, box in objects
        ]
    categories = [{"id": number, "name": name} for number, name in enumerate(names)]
    return {"images": images, "annotations": annotations, "categories": categories}


def coco_export(root, splits, file, folder, file_name="{}.png"):
    save_images(root, splits, folder)
    for split, scenes in splits.items():
        content = coco_content(
            scenes, class_names(splits), file_name, attributes={"occluded": False, "rotation": 0.0}
        )
        write_json(
            root
            / file.format(split=split, roboflow=ROBOFLOW_FOLDERS[split], cvat=CVAT_SUBSETS[split]),
            content,
        )


def yolo_labels(root, splits, folder, row=lambda box, image: shares(centre(box), image), prefix=""):
    names = class_names(splits)
    for split, name, image, objects in each(splits):
        own = folder.format(split=split, roboflow=ROBOFLOW_FOLDERS[split], cvat=CVAT_SUBSETS[split])
        rows = [
            " ".join(map(str, [names.index(label), *row(box, image)])) + "\n"
            for label, box in objects
        ]
        write(root / own / f"{prefix}{name}.txt", "".join(rows))


def ultralytics(root, splits, row, settings=""):
    """With `settings` of None, there is no YAML file."""
    save_images(root, splits, "{roboflow}/images")
    yolo_labels(root, splits, "{roboflow}/labels", row)
    places = "".join(f"{split}: ../{ROBOFLOW_FOLDERS[split]}/images\n" for split in splits)
    if settings is None:
        write(root / "classes.txt", "\n".join(class_names(splits)))
    else:
        write(root / "data.yaml", f"{places}{settings}\nnames: {json.dumps(class_names(splits))}\n")


def pose_row(box, image, flag=()):
    x, y, width, height = own = shares(centre(box), image)
    offsets = [(0.1, -0.4), (-0.4, 0.3), (0.4, 0.2), (-0.3, -0.2), (0.0, 0.45)]
    return own + [value for dx, dy in offsets for value in (x + dx * width, y + dy * height, *flag)]


def darknet(root, splits, with_data=True):
    save_images(root, splits, "obj")
    yolo_labels(root, splits, "obj")
    write(root / "obj.names", "\n".join(class_names(splits)))
    for split, scenes in splits.items():
        write(
            root / f"{ROBOFLOW_FOLDERS[split]}.txt",
            "".join(f"data/obj/{name}.png\n" for name in scenes),
        )
    if with_data:
        lists = "".join(
            f"{ROBOFLOW_FOLDERS[split]} = data/{ROBOFLOW_FOLDERS[split]}.txt\n" for split in splits
        )
        write(root / "obj.data", f"classes = 3\n{lists}names = data/obj.names\nbackup = backup/\n")


def cvat_yolo(root, splits):
    save_images(root, splits, "obj_{cvat}_data")
    yolo_labels(root, splits, "obj_{cvat}_data")
    write(root / "obj.names", "\n".join(class_names(splits)))
    subsets = [CVAT_SUBSETS[split] for split in splits]
    for subset, scenes in zip(subsets, splits.values(), strict=True):
        write(
            root / f"{subset}.txt",
            "".join(f"data/obj_{subset}_data/{name}.png\n" for name in scenes),
        )
    write(
        root / "obj.data",
        "".join(f"{one} = data/{one}.txt\n" for one in subsets) + "names = data/obj.names\n",
    )


def roboflow_darknet(root, splits):
    save_images(root, splits, "{roboflow}")
    yolo_labels(root, splits, "{roboflow}")
    for split in splits:
        write(root / ROBOFLOW_FOLDERS[split] / "_darknet.labels", "\n".join(class_names(splits)))


def label_studio_yolo(root, splits):
    save_images(root, splits, "{split}/images")
    yolo_labels(root, splits, "{split}/labels", prefix="0a1b2c3d-")
    write(root / "classes.txt", "\n".join(class_names(splits)))
    write_json(root / "notes.json", {"categories": [], "info": {"contributor": "Label Studio"}})


def dota(root, splits):
    save_images(root, splits, "{roboflow}/images")
    for split, name, _, objects in each(splits):
        rows = [" ".join(map(str, [*four_corners(box), label, 0])) for label, box in objects]
        write(
            root / ROBOFLOW_FOLDERS[split] / f"labelTxt/{name}.txt", "\n".join(["gsd:0.1", *rows])
        )


def region(label, box, image):
    x, y, width, height = (100 * value for value in shares(xywh(box), image))
    return {
        "x": x,
        "y": y,
        "width": width,
        "height": height,
        "rotation": 0,
        "rectanglelabels": [label],
    }


def label_studio(root, splits, form="json"):
    save_images(root, splits)
    for split, scenes in splits.items():
        tasks = []
        for number, (name, (image, objects)) in enumerate(scenes.items(), 1):
            upload = hashlib.md5(name.encode()).hexdigest()[:8]
            url = f"/data/upload/7/{upload}-{quote(name.replace(' ', '_'))}.png"
            size = {"original_width": image.width, "original_height": image.height}
            regions = [region(label, box, image) for label, box in objects]
            if form == "json":
                results = [
                    size | {"id": f"r{at}", "type": "rectanglelabels", "value": one}
                    for at, one in enumerate(regions)
                ]
                tasks.append(
                    {
                        "id": number,
                        "annotations": [{"result": results, "was_cancelled": False}],
                        "data": {"image": url},
                    }
                )
            else:
                row = {"image": url, "id": number, "annotator": 1, "annotation_id": number}
                tasks.append(row | {"label": [one | size for one in regions]})
        if form == "csv":
            rows = [
                [*list(task.values())[:-1], json.dumps(task["label"]) if task["label"] else ""]
                for task in tasks
            ]
            write_csv(root / f"{split}.csv", [list(tasks[0]), *rows])
        else:
            write_json(root / f"{split}.json", tasks)


def createml(root, splits, keys=("image", "annotations")):
    save_images(root, splits, "{roboflow}")
    for split, scenes in splits.items():
        records = []
        for name, (_, objects) in scenes.items():
            places = [
                (label, dict(zip(("x", "y", "width", "height"), centre(box), strict=True)))
                for label, box in objects
            ]
            records.append(
                {
                    keys[0]: f"{name}.png",
                    keys[1]: [{"label": one, "coordinates": at} for one, at in places],
                }
            )
        write_json(root / ROBOFLOW_FOLDERS[split] / "_annotations.createml.json", records)


def keras(root, splits):
    save_images(root, splits, "{roboflow}")
    names = class_names(splits)
    for split, scenes in splits.items():
        lines = [
            " ".join(
                [
                    f"{name}.png",
                    *(",".join(map(str, [*box, names.index(label)])) for label, box in objects),
                ]
            )
            for name, (_, objects) in scenes.items()
        ]
        write(root / ROBOFLOW_FOLDERS[split] / "_annotations.txt", "\n".join(lines))
        write(root / ROBOFLOW_FOLDERS[split] / "_classes.txt", "\n".join(names))


def table(
    root,
    splits,
    header,
    row,
    file="{roboflow}/_annotations.csv",
    folder="{roboflow}",
    file_name="{}.png",
):
    """`row` gives the cells after the image's name. An image with no objects has them empty."""
    save_images(root, splits, folder)
    for split, scenes in splits.items():
        rows = [header.split(",")] if header else []
        for name, (image, objects) in scenes.items():
            empty = [[""] * len(row("", (0, 0, 1, 1), image))]
            rows += [
                [file_name.format(name), *cells]
                for cells in [row(*one, image) for one in objects] or empty
            ]
        write_csv(root / file.format(split=split, roboflow=ROBOFLOW_FOLDERS[split]), rows)


def open_images(root, splits):
    names = class_names(splits)

    def row(label, box, image):
        left, top, right, bottom = shares(box, image)
        return [
            "xclick",
            f"/m/0{names.index(label) if label else ''}",
            1,
            left,
            right,
            top,
            bottom,
            0,
        ]

    header = "ImageID,Source,LabelName,Confidence,XMin,XMax,YMin,YMax,IsGroupOf"
    table(root, splits, header, row, "{split}-annotations-bbox.csv", "{split}", "{}")
    write_csv(
        root / "class-descriptions-boxable.csv",
        [(f"/m/0{at}", name) for at, name in enumerate(names)],
    )


def hugging_face(root, splits, form=xywh, as_records=False):
    save_images(root, splits, "{split}")
    for split, scenes in splits.items():
        lines = []
        for name, (_, objects) in scenes.items():
            records = [{"bbox": list(form(box)), "category": label} for label, box in objects]
            columns = {key: [record[key] for record in records] for key in ("bbox", "category")}
            lines.append(
                json.dumps(
                    {"file_name": f"{name}.png", "objects": records if as_records else columns}
                )
            )
        write(root / split / "metadata.jsonl", "\n".join(lines) + "\n")


BY_SPLIT = {"file": "{split}_labels.csv", "folder": "images"}
EXPORTS = {
    "labelme": labelme,
    "labelme_embedded": partial(labelme, embedded=True),
    "cvat_images": cvat_images,
    "cvat_voc": cvat_voc,
    "cvat_yolo": cvat_yolo,
    "cvat_coco": partial(
        coco_export, file="annotations/instances_{cvat}.json", folder="images/{cvat}"
    ),
    "label_studio": label_studio,
    "label_studio_min": partial(label_studio, form="min"),
    "label_studio_csv": partial(label_studio, form="csv"),
    "label_studio_yolo": label_studio_yolo,
    "label_studio_coco": partial(
        coco_export,
        file="{split}/result.json",
        folder="{split}/images",
        file_name="..\\upload\\7\\0a1b2c3d-{}.png",
    ),
    "roboflow_coco": partial(
        coco_export, file="{roboflow}/_annotations.coco.json", folder="{roboflow}"
    ),
    "roboflow_darknet": roboflow_darknet,
    "createml": createml,
    "createml_apple": partial(createml, keys=("imagefilename", "annotation")),
    "keras": keras,
    "dota": dota,
    "darknet": darknet,
    "darknet_lists": partial(darknet, with_data=False),
    "yolo_confidence": partial(
        ultralytics, row=lambda box, image: [*shares(centre(box), image), 0.87]
    ),
    "yolo_oriented": partial(ultralytics, row=lambda box, image: shares(four_corners(box), image)),
    "yolo_oriented_bare": partial(
        ultralytics, row=lambda box, image: shares(four_corners(box), image), settings=None
    ),
    "yolo_polygon_confidence": partial(
        ultralytics, row=lambda box, image: [*shares(four_corners(box), image), 0.4]
    ),
    "yolo_pose_2": partial(ultralytics, row=pose_row, settings="kpt_shape: [5, 2]"),
    "yolo_pose_3": partial(
        ultralytics, row=partial(pose_row, flag=[1]), settings="kpt_shape: [5, 3]"
    ),
    "yolo_pose_3_bare": partial(ultralytics, row=partial(pose_row, flag=[2]), settings=None),
    "tensorflow_csv": partial(
        table,
        header="filename,width,height,class,xmin,ymin,xmax,ymax",
        row=lambda label, box, image: [*image.size, label, *box],
    ),
    "retinanet_csv": partial(table, header=None, row=lambda label, box, _: [*box, label]),
    "table_xywh": partial(
        table,
        header="Photo,X,Y,W,H,Label",
        row=lambda label, box, _: [*xywh(box), label],
        **BY_SPLIT,
    ),
    "table_centres": partial(
        table,
        header="scan,class_name,x_center,y_center,width,height",
        row=lambda label, box, image: [label, *shares(centre(box), image)],
        **BY_SPLIT,
    ),
    "table_cell": partial(
        table,
        header="image_id,width,height,bbox,category",
        row=lambda label, box, image: [*image.size, str(xywh(box)) if label else "", label],
        file_name="{}",
        **BY_SPLIT,
    ),
    "open_images": open_images,
    "hugging_face": hugging_face,
    "hugging_face_corners": partial(hugging_face, form=tuple, as_records=True),
}
