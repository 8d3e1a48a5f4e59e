"""ImageNet as image-net.org and Kaggle distribute it: class folders to train on, and one flat validation folder."""

import io
import re
import tarfile
import zlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from resnetkit.core import extras
from resnetkit.core.errors import ResnetkitError, listing
from resnetkit.data.dataset import UNSPLIT, Dataset, Split
from resnetkit.data.readers import folders, sheets
from resnetkit.data.readers.claims import Claim, Request, by_signature
from resnetkit.data.readers.directories import entries, is_image
from resnetkit.data.sources.files import Files

NESTINGS = ("", "ILSVRC/Data/CLS-LOC", "Data/CLS-LOC")
TRAIN_FOLDERS, VAL_FOLDERS = (
    ("train", "ilsvrc2012_img_train"),
    ("val", "validation", "ilsvrc2012_img_val"),
)
VAL_NAME = re.compile(r"ILSVRC2012_val_(\d{8})(\.\w+)?", re.IGNORECASE)
WORDNET_ID = re.compile(r"n\d{8}")
VAL_IMAGES = 50_000
DEVKIT, TRUTH, META = "ILSVRC2012_devkit_t12", "ILSVRC2012_validation_ground_truth.txt", "meta.mat"
SOLUTION = "LOC_val_solution.csv"
MAX_DEVKIT_BYTES = 64 << 20  # for each of its two files; together they take under 1 MB
Labels = dict[int, str]  # a validation image's number to its WordNet id


def claim(path: Path, request: Request) -> Claim | None:
    return by_signature("ILSVRC", "ImageNet's folders and file names", path, read)


def read(folder: Path) -> Dataset | None:
    """`folder` holds the training and validation folders, or is the validation folder itself."""
    if _is_flat(folder):
        above = folder.resolve().parents
        kaggle = above[1:4] if above and above[0].name == "CLS-LOC" else ()
        return _dataset(folder, None, folder, [folder, *above[:1], *kaggle])
    for images in (folder / nesting for nesting in NESTINGS if (folder / nesting).is_dir()):
        inner = {name.lower(): images / name for name in entries(images)[0]}
        train, val = (
            next((inner[n] for n in names if n in inner), None)
            for names in (TRAIN_FOLDERS, VAL_FOLDERS)
        )
        if val and _is_flat(val):
            above = images.resolve().parents[:3] if images.resolve().name == "CLS-LOC" else ()
            return _dataset(folder, train, val, [folder, val, *above])
        if images != folder:  # its validation images have been sorted into class folders
            return folders.read(images)
    return None


def _is_flat(folder: Path) -> bool:
    return any(map(VAL_NAME.fullmatch, filter(is_image, entries(folder)[1])))


def _dataset(root: Path, train: Path | None, val: Path, places: list[Path]) -> Dataset | None:
    names = [name for name in entries(val)[1] if is_image(name)]
    if strangers := [name for name in names if not VAL_NAME.fullmatch(name)]:
        raise ResnetkitError(
            f"{val} has images that are not ILSVRC's, so they have no label: {listing(strangers)}."
        )
    numbers = [int(name.split("_")[2][:8]) for name in names]
    if (found := _labels(places, max(numbers))) is None:
        if any(name.lower().endswith(sheets.SUFFIXES) for name in entries(root)[1]):
            return None  # the user's own table may label them
        raise ResnetkitError(
            f"{val} holds ILSVRC's validation images, but their labels are not beside it. Put {DEVKIT}.tar.gz, its "
            f"unpacked folder, or Kaggle's {SOLUTION} there. Class numbers alone will not do, as their order varies."
        )
    source, labels = found
    if missing := [
        name for name, number in zip(names, numbers, strict=True) if number not in labels
    ]:
        raise ResnetkitError(f"{source} has no label for {listing(missing)}. Copy it again.")
    dataset = _training(root, train) if train else Dataset(root, (), {})
    classes = (
        *dataset.classes,
        *sorted({labels[number] for number in numbers} - set(dataset.classes)),
    )
    position = {name: index for index, name in enumerate(classes)}
    names = [(val.relative_to(root) / name).as_posix() for name in names]
    split = Split(
        names, np.array([position[labels[number]] for number in numbers], np.int64), Files(root)
    )
    return replace(dataset, classes=classes, splits={**dataset.splits, "val": split})


def _training(root: Path, train: Path) -> Dataset:
    inner, files = entries(train)
    if packed := [
        name for name in files if name.endswith(".tar") and name.removesuffix(".tar") not in inner
    ]:
        raise ResnetkitError(
            f"{train} still has classes in archives: {listing(packed, 3)}. Unpack each into a folder of its name."
        )
    if (dataset := folders.read(train)) is None or UNSPLIT not in dataset.splits:
        return Dataset(root, (), {})
    prefix, split = train.relative_to(root).as_posix() + "/", dataset.splits[UNSPLIT]
    problems = [replace(problem, path=prefix + problem.path) for problem in dataset.problems]
    split = Split([prefix + name for name in split.names], split.labels, Files(root))
    return Dataset(root, dataset.classes, {"train": split}, problems)


def _labels(places: list[Path], highest: int) -> tuple[Path, Labels] | None:
    for place in places:
        if (path := place / SOLUTION).is_file():
            return path, _solution(path)
        for inner in (place / DEVKIT / "data", place / "data", place):
            if (inner / TRUTH).is_file() and (inner / META).is_file():
                return inner / TRUTH, _devkit(inner, _unpacked, highest)
        if (path := place / f"{DEVKIT}.tar.gz").is_file():
            return path, _devkit(path, _packed, highest)
    return None


def _solution(path: Path) -> Labels:
    """Each row has an image and its boxes, which are a WordNet id and four numbers each."""
    columns = ("imageid", "predictionstring")
    if (
        sheet := sheets.read(path, lambda cells: set(columns) <= set(map(str.lower, cells)))
    ) is None:
        raise ResnetkitError(
            f"{path} lacks the columns ImageId and PredictionString. Copy it again."
        )
    image_at, boxes_at = map([name.lower() for name in sheet.header].index, columns)
    labels: Labels = {}
    for line, cells in sheet.rows:
        image, name = VAL_NAME.fullmatch(cells[image_at]), WORDNET_ID.match(cells[boxes_at].lower())
        if not (image and name) or labels.setdefault(int(image[1]), name[0]) != name[0]:
            raise ResnetkitError(
                f"{path}, line {line}: this is not a validation image with its one WordNet id."
            )
    return labels


def _unpacked(folder: Path, name: str) -> bytes:
    with (folder / name).open("rb") as file:
        return file.read(MAX_DEVKIT_BYTES)


def _packed(path: Path, name: str) -> bytes:
    try:
        with tarfile.open(path) as archive:
            return (archive.extractfile(f"{DEVKIT}/data/{name}") or io.BytesIO()).read(
                MAX_DEVKIT_BYTES
            )
    except (tarfile.TarError, KeyError, EOFError, OSError, zlib.error) as error:
        raise ResnetkitError(
            f"{path} is not the whole development kit ({error}). Download it again."
        ) from error


def _devkit(source: Path, member: Callable[[Path, str], bytes], highest: int) -> Labels:
    """Line N has the class of image N, by a numbering that only meta.mat gives: it is not that of sorted folders."""
    extras.require("ilsvrc", f"Reading {META} in {source}")
    import scipy.io

    meta, truth = (
        member(source, META),
        member(source, TRUTH).decode("utf-8-sig", errors="replace").split(),
    )
    try:
        synsets = scipy.io.loadmat(io.BytesIO(meta), squeeze_me=True)["synsets"]
        ids = {
            str(int(row["ILSVRC2012_ID"])): str(row["WNID"])
            for row in synsets
            if not row["num_children"]
        }
    except Exception as error:  # a damaged file raises many types
        raise ResnetkitError(
            f"{source} has a {META} that is not ILSVRC 2012's ({error}). Download it again."
        ) from error
    if unknown := [word for word in truth if word not in ids]:
        raise ResnetkitError(
            f"{TRUTH} in {source} has {listing(unknown, 3)}, which {META} does not list as classes."
        )
    if len(truth) not in (VAL_IMAGES, highest):
        raise ResnetkitError(
            f"{TRUTH} in {source} has {len(truth):,} labels, not {VAL_IMAGES:,}. Download it again."
        )
    return {number: ids[word] for number, word in enumerate(truth, 1)}
