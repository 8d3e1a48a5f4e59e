"""Layouts that are recognised only to be refused by name, and never taken for class folders."""

import itertools
import re
from typing import NoReturn

from resnetkit.core.errors import ResnetkitError, listing
from resnetkit.data import archives, vocabulary
from resnetkit.data.formats import not_class_folders
from resnetkit.data.formats.protocol import Confidence, Format, FormatMatch
from resnetkit.data.parsing import documents
from resnetkit.data.pipeline.records import Request
from resnetkit.data.tree import Tree, file_name, is_image

SAMPLED_FOLDERS, SAMPLED_FILES = 300, 40  # and in each folder
PROBED_FILES = 20
TO_CLASSES = (
    "Put the images in one folder for each class, or list them in a table with the columns image "
    "and label."
)
TO_IMAGES = "Save the images as PNG or JPEG files, in one folder for each class."
TO_BOXES = "Convert the labels to COCO, YOLO or PASCAL VOC."
TO_MASKS = not_class_folders.TO_MASKS
UNREAD_ARCHIVES = (".7z", ".rar", ".zst", ".lz4", ".z01", ".zip.001")

# Each layout's remedy, then patterns that must all match the ends of paths in it.
# A folder's path ends in a slash.
ARRANGEMENTS = {
    "Cityscapes": (TO_MASKS, "(gtfine|gtcoarse|leftimg8bit)/"),
    "KITTI": (TO_BOXES, "image_2/", "(label_2|calib|velodyne|semantic|instance)/"),
    "Supervisely": (TO_BOXES, "ann/[^/]+[.]json", "img/"),
    "MVTec AD, for anomaly detection": (
        f"{TO_CLASSES} To learn the defects' areas: {TO_MASKS}",
        "ground_truth/",
        "train/good/",
    ),
    "MOTChallenge": (TO_BOXES, "img1/", "(seqinfo[.]ini|gt/gt[.]txt|det/det[.]txt)"),
    "WIDER FACE": (TO_BOXES, "wider_face_split/"),
    "Open Images": (TO_BOXES, "[^/]*class-descriptions[^/]*[.]csv", "[^/]*annotations[^/]*[.]csv"),
    "DAVIS": (TO_MASKS, "annotations/(480p|1080p|full-resolution)/"),
    "ADE20K": (TO_MASKS, "(objectinfo150[.]txt|index_ade20k[.](mat|pkl))"),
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
OTHER_SPREADSHEETS = r"^[^/]*\.(xls|ods|numbers)$"


def detect(tree: Tree, request: Request) -> FormatMatch | None:
    """Return a match whose description is the message to refuse with."""
    paths = [tree.file] if tree.file else _sample(tree)
    has_images = any(map(is_image, paths))
    match = _by_arrangement(tree, paths)
    if has_images:
        match = match or _by_files_of_regions(tree, paths)
    else:
        match = match or _by_containers(tree, paths)
    match = match or _by_spreadsheets(tree, paths) or _by_archives(tree)
    if has_images:
        match = match or _by_unknown_annotations(tree, paths)
    return match


def read(match: FormatMatch, request: Request) -> NoReturn:
    raise ResnetkitError(match.description)


FORMAT = Format("", "a layout that is not read", "", detect, read)


def _sample(tree: Tree) -> list[str]:
    is_wrapper = vocabulary.is_wrapper(tree)  # then the data is looked at again from inside
    paths = []
    for prefix in itertools.islice(tree.levels(0 if is_wrapper else 3), SAMPLED_FOLDERS):
        others = itertools.filterfalse(is_image, tree.files(prefix))
        paths += [f"{prefix}{name}/" for name in tree.folders(prefix)]
        paths += [prefix + name for name in tree.images_in(prefix)[:SAMPLED_FILES]]
        paths += [prefix + name for name in itertools.islice(others, SAMPLED_FILES)]
    return [] if is_wrapper and not _first(r"\.mat$", paths) else paths


def _first(pattern: str, paths: list[str]) -> str:
    return next(filter(re.compile(pattern, re.IGNORECASE).search, paths), "")


def _refusal(
    tree: Tree, layout: str, sign: str, remedy: str, confidence: Confidence = Confidence.STRUCTURE
) -> FormatMatch:
    subject = layout if tree.file else f"{layout} ({sign})"
    message = f"{tree.path} looks like {subject}, which resnetkit does not read. {remedy}"
    return FormatMatch(tree, [sign], None, confidence, message)


def _by_arrangement(tree: Tree, paths: list[str]) -> FormatMatch | None:
    for layout, (remedy, *patterns) in ARRANGEMENTS.items():
        signs = [_first(f"(?:^|/)(?:{pattern})$", paths) for pattern in patterns]
        if all(signs):
            return _refusal(tree, layout, signs[0], remedy)
    return None


def _by_files_of_regions(tree: Tree, paths: list[str]) -> FormatMatch | None:
    files = filter(tree.has_file, filter(vocabulary.may_hold_labels, paths))
    for name in itertools.islice(files, PROBED_FILES):
        start = documents.head(tree.root / name)[:8000]
        for layout, pattern in REGION_FILES.items():
            if re.search(pattern, start):
                return _refusal(tree, layout, name, f"{TO_BOXES} {not_class_folders.IF_CLASSES}")
    return None


def _by_containers(tree: Tree, paths: list[str]) -> FormatMatch | None:
    for layout, pattern in CONTAINERS.items():
        sign = _first(f"(?:{pattern})$", paths)
        if sign:
            is_beside_images = not tree.file and tree.has_images()  # the sample may miss some
            return None if is_beside_images else _refusal(tree, layout, sign, TO_IMAGES)
    for name in paths:
        if name.lower().endswith(".csv") and tree.has_file(name):
            header = documents.head(tree.root / name).partition(b"\n")[0]
            if re.search(rb"(?i)\bpixel(s|_?0*1)\b", header):
                return _refusal(tree, "a table of pixel values", name, TO_IMAGES)
    return None


def _by_spreadsheets(tree: Tree, paths: list[str]) -> FormatMatch | None:
    sign = _first(OTHER_SPREADSHEETS, paths)
    if not sign:
        return None
    layout = "a spreadsheet in a format other than xlsx"
    return _refusal(tree, layout, sign, "Save it as xlsx or CSV.", Confidence.HINT)


def _by_archives(tree: Tree) -> FormatMatch | None:
    """Refuse a kind of archive that is not read, and a folder whose data is still packed."""
    if tree.file:
        if not tree.file.lower().endswith(UNREAD_ARCHIVES):
            return None
        message = (
            f"{tree.path} is a kind of archive that is not read; zip and tar are. "
            "Unpack it, and give the folder."
        )
        return FormatMatch(tree, [tree.file], None, Confidence.STRUCTURE, message)
    packed = tree.files("", *archives.SUFFIXES, *UNREAD_ARCHIVES)
    if not packed:
        return None
    preference = ("train", None, "val", "test")
    example = min(packed, key=lambda name: preference.index(vocabulary.split_mentioned(name)))
    message = (
        f"{tree.root} holds the archives {listing(packed)}. Give one as DATA, such as "
        f"{tree.root / example}; or, if the data is spread over several, unpack them into one "
        "folder."
    )
    return FormatMatch(tree, packed, None, Confidence.HINT, message)


def _by_unknown_annotations(tree: Tree, paths: list[str]) -> FormatMatch | None:
    """Refuse annotations that no format knew, in a folder of their own or at the top."""
    annotations = list(filter(vocabulary.is_among_annotations, paths))
    masks = list(filter(is_image, annotations))
    if masks and len(masks) < sum(map(is_image, paths)):
        message = (
            f"{tree.path} seems to have semantic masks ({masks[0]}), but they do not pair with its "
            f"images, are not flat in colour, or do not suit the task. {TO_MASKS}"
        )
        return FormatMatch(tree, masks[:1], None, Confidence.HINT, message)

    files = [name for name in annotations if not name.endswith("/")]
    files += [name for name in paths if vocabulary.may_hold_labels(file_name(name))]
    if not files:
        return None
    message = (
        f"The label files in {tree.root} ({listing(dict.fromkeys(files), 2)}) are not PASCAL VOC, "
        "COCO or YOLO, nor in another format that resnetkit reads. Export one of those, or a table "
        "with the columns image and label. If each row is a box, name all of its cells in order, "
        "as in --box-columns x1,y1,x2,y2,label or, for VisDrone, x,y,w,h,counts,label,cut,hidden. "
        "If the images are in class folders, give the folder that holds those."
    )
    for name in files:
        if "/" not in name and tree.has_file(name) and not (tree.root / name).stat().st_size:
            message = f"{tree.root / name} is empty. Save or export it again."
    return FormatMatch(tree, files, None, Confidence.HINT, message)
