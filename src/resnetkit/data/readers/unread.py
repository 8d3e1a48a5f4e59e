"""Layouts that are recognised only so that they can be refused by name, and never taken for class folders."""

import contextlib
import itertools
import re
from pathlib import Path

from resnetkit.core.errors import UnreadableImage, listing
from resnetkit.data.decode import decode
from resnetkit.data.readers import names
from resnetkit.data.readers.claims import Claim, Request, Strength, refusal
from resnetkit.data.readers.directories import is_image, levels, walk
from resnetkit.data.readers.not_class_folders import TO_INSTANCES

SAMPLED_FOLDERS, SAMPLED_FILES = 300, 40  # and in each folder

TO_CLASSES = "Put the images in one folder for each class, or list them in a table with the columns image and label."
TO_IMAGES = "Save the images as PNG or JPEG files, in one folder for each class."
TO_BOXES = "Convert the labels to COCO, YOLO or PASCAL VOC."

# Each layout's remedy, and patterns that all match the ends of lower-case paths in it. A folder's path ends in "/".
ARRANGEMENTS = {
    "Cityscapes": (TO_INSTANCES, "(gtfine|gtcoarse|leftimg8bit)/"),
    "KITTI": (TO_BOXES, "image_2/", "(label_2|calib|velodyne|semantic|instance)/"),
    "Supervisely": (TO_BOXES, "ann/[^/]+[.]json", "img/"),
    "MVTec AD, for anomaly detection": (TO_CLASSES, "ground_truth/", "train/good/"),
    "MOTChallenge": (TO_BOXES, "img1/", "(seqinfo[.]ini|gt/gt[.]txt|det/det[.]txt)"),
    "WIDER FACE": (TO_BOXES, "wider_face_split/"),
    "Open Images": (TO_BOXES, "[^/]*class-descriptions[^/]*[.]csv", "[^/]*annotations[^/]*[.]csv"),
    "DAVIS": (TO_INSTANCES, "annotations/(480p|1080p|full-resolution)/"),
    "ADE20K": (TO_INSTANCES, "(objectinfo150[.]txt|index_ade20k[.](mat|pkl))"),
    "nuScenes": (TO_BOXES, "sample_annotation[.]json"),
    "Market-1501, for re-identification": (TO_CLASSES, "bounding_box_train/", "query/"),
    "Stanford Cars, with labels in MATLAB files": (
        TO_CLASSES,
        "cars_(train_annos|annos|meta)[.]mat",
    ),
    "Oxford Flowers, with labels in MATLAB files": (TO_CLASSES, "imagelabels[.]mat"),
    "SVHN, with labels in MATLAB files": (TO_CLASSES, "(digitstruct|(train|test)_32x32)[.]mat"),
    "STL-10's binary files": (TO_IMAGES, "(train|test)_x[.]bin"),
    "OTB or GOT-10k, for tracking": (TO_BOXES, "groundtruth(_rect)?[.]txt", "(img/|0+1[.]jpg)"),
    "CrowdHuman": (TO_BOXES, "[^/]*[.]odgt"),
    "Datumaro's own format": (TO_BOXES, "annotations/default[.]json"),
}
# Tools' files of regions, by what their first bytes hold.
REGION_FILES = {
    "VGG Image Annotator's labels": rb'shape_attributes|"_via_',
    "VoTT's labels": rb'(?s)"asset".*"regions"',
    "dlib's imglab labels": rb"(?s)<image\s+file=.*<box\s",
    "BDD100K or Scalabel's labels": rb'"(box|poly)2d"',
    "Labelbox's labels": rb'(?s)"(data_row|DataRow ID)".*"(bounding_box|bbox|polygon)"',
    "V7 Darwin's labels": rb'(?s)darwin.*"bounding_box"',
    "SuperAnnotate's labels": rb'(?s)"instances".*"classId".*"points"',
    "UFPR-ALPR's labels": rb"position_(plate|vehicle):",
}
PROBED_FILES, PROBED_BYTES = 20, 8000
# Kinds of file that hold the images themselves.
CONTAINERS = {
    "TFRecord": r"\.tfrec(ords?)?(-\d+-of-\d+)?(\.gz)?|\.record|-\d{5}-of-\d{5}",
    "LMDB": r"\.l?mdb",
    "HDF5": r"\.(h5|hdf5?)",
    "NumPy arrays": r"\.np[yz]",
    "Arrow": r"\.(arrow|feather)",
    "DICOM": r"\.(dcm|dicom|ima)|dicomdir",
    "NIfTI": r"\.nii(\.gz)?",
    "MetaImage or NRRD volumes": r"\.(mha|mhd|nrrd)",
    "whole-slide images": r"\.(svs|ndpi|mrxs)",
    "FITS": r"\.fits",
    "MXNet RecordIO": r"\.rec",
    "FFCV": r"\.(beton|ffcv)",
    "MATLAB files": r"\.mat",
    "pickles": r"\.(pkl|pickle|p|pt)",
    "camera raw files": r"\.(cr2|cr3|nef|arw|dng|raf|orf)",
    "video": r"\.(mp4|avi|mov|mkv|webm)",
    "PDF": r"\.pdf",
}
OTHER_FILES = {
    r"\.(xls|ods|numbers)": (
        "a spreadsheet in a format other than xlsx",
        "Save it as xlsx or CSV.",
    ),
    r"\.(rar|7z)": ("a RAR or 7z archive", "Unpack it, and give the folder."),
}
MAX_MASK_COLOURS = 32


def claim(path: Path, request: Request) -> Claim | None:
    paths = _sample(path) if path.is_dir() else [path.name]
    for layout, (remedy, *patterns) in ARRANGEMENTS.items():
        if all(signs := [_first(f"(?:^|/)(?:{pattern})$", paths) for pattern in patterns]):
            return _refusal(path, layout, signs[0], remedy, Strength.STRUCTURE)
    images = any(map(is_image, paths))
    for name in itertools.islice(
        filter(names.may_hold_labels, paths if images else ()), PROBED_FILES
    ):
        if tool := _kind_of_regions(path / name):
            remedy = f"{TO_BOXES} If the folders are the classes, move such files out."
            return _refusal(path, tool, name, remedy, Strength.STRUCTURE)
    for layout, pattern in CONTAINERS.items():
        sign = "" if images else _first(f"(?:{pattern})$", paths)
        if sign and not (
            images := path.is_dir() and any(map(is_image, walk(path)))
        ):  # the sample may miss some
            return _refusal(path, layout, sign, TO_IMAGES, Strength.STRUCTURE)
    for table in [] if images else [name for name in paths if name.lower().endswith(".csv")]:
        if (file := path / table if path.is_dir() else path).is_file() and _has_pixels(file):
            return _refusal(path, "a table of pixel values", table, TO_IMAGES, Strength.STRUCTURE)
    for pattern, (layout, remedy) in OTHER_FILES.items():
        if sign := _first(f"^[^/]*{pattern}$", paths):
            return _refusal(path, layout, sign, remedy, Strength.HINT)
    return _beside_images(path, paths) if images else None


def _sample(root: Path) -> list[str]:
    paths = []
    # Inside a wrapper folder, the data is looked at again from there.
    for prefix, folders, files in itertools.islice(
        levels(root, 0 if names.is_wrapper(root) else 3), SAMPLED_FOLDERS
    ):
        paths += [f"{prefix}{name}/" for name in folders]
        paths += [
            prefix + name for name in itertools.islice(filter(is_image, files), SAMPLED_FILES)
        ]
        paths += [
            prefix + name
            for name in itertools.islice(itertools.filterfalse(is_image, files), SAMPLED_FILES)
        ]
    return [] if names.is_wrapper(root) and not _first("[.]mat$", paths) else paths


def _kind_of_regions(file: Path) -> str | None:
    if not file.is_file():
        return None
    with contextlib.suppress(OSError), file.open("rb") as stream:
        head = stream.read(PROBED_BYTES)
        return next(
            (layout for layout, pattern in REGION_FILES.items() if re.search(pattern, head)), None
        )
    return None


def _has_pixels(table: Path) -> bool:
    with contextlib.suppress(OSError), table.open("rb") as file:
        return re.search(rb"(?i)\bpixel(s|_?0*1)\b", file.readline(1000)) is not None
    return False


def _first(pattern: str, paths: list[str]) -> str:
    return next(filter(re.compile(pattern, re.IGNORECASE).search, paths), "")


def _refusal(path: Path, layout: str, sign: str, remedy: str, strength: Strength) -> Claim:
    found = f"{layout} ({sign})" if path.is_dir() else layout
    return refusal(
        layout,
        sign,
        f"{path} looks like {found}, which resnetkit does not read. {remedy}",
        strength,
    )


def _is_a_mask(root: Path, mask: str, images: list[str]) -> bool:
    """A folder named `mask` may be a class of faces. A mask has an image's name, and few colours."""
    if Path(mask).stem.removesuffix("_mask") not in {Path(image).stem for image in images}:
        return False
    try:
        return decode(root / mask).getcolors(MAX_MASK_COLOURS) is not None
    except UnreadableImage:
        return False


def _beside_images(root: Path, paths: list[str]) -> Claim | None:
    """Annotations that no reader knew, in a folder of their own or at the top."""
    annotations = [
        path for path in paths if any(map(names.is_annotation_folder, path.split("/")[:-1]))
    ]
    others = list(set(filter(is_image, paths)) - set(annotations))
    if others and (mask := next(filter(is_image, annotations), "")):
        sure = names.is_annotation_folder(mask.split("/")[0]) and _is_a_mask(root, mask, others)
        return _refusal(
            root,
            "semantic masks",
            mask,
            TO_INSTANCES,
            Strength.STRUCTURE if sure else Strength.HINT,
        )
    files = [path for path in annotations if not path.endswith("/")]
    files += [path for path in paths if names.may_hold_labels(path.rpartition("/")[2])]
    if not files:
        return None
    if empty := [
        name
        for name in files
        if "/" not in name and (root / name).is_file() and not (root / name).stat().st_size
    ]:
        return refusal(
            "empty label file",
            empty[0],
            f"{root / empty[0]} is empty. Save or export it again.",
            Strength.HINT,
        )
    message = (
        f"The label files in {root} ({listing(dict.fromkeys(files), 2)}) are not PASCAL VOC, COCO or YOLO, nor in "
        "another format that resnetkit reads. Export one of those, or a table with the columns image and label. "
        "If the images are in class folders, give the folder that holds those."
    )
    return refusal("unknown label files", files[0], message, Strength.HINT)
