"""ImageNet as image-net.org and Kaggle give it: class folders, and a flat validation folder."""

import io
import re
import tarfile
import zlib
from pathlib import Path

from resnetkit.core import extras
from resnetkit.core.errors import ResnetkitError, listing
from resnetkit.data.formats import folders
from resnetkit.data.formats.protocol import Confidence, Format, FormatMatch
from resnetkit.data.parsing import headings, sheets
from resnetkit.data.pipeline.records import Inventory, Item, Order, Request
from resnetkit.data.tree import Tree, folder_of, without_suffix

LAYOUT = "ILSVRC"
DESCRIPTION = "ImageNet's folders and file names"
NESTINGS = ("", "ILSVRC/Data/CLS-LOC/", "Data/CLS-LOC/")
TRAIN_FOLDERS = ("train", "ilsvrc2012_img_train")
VAL_FOLDERS = ("val", "validation", "ilsvrc2012_img_val")
VAL_NAME = re.compile(r"ILSVRC2012_val_(\d{8})(\.\w+)?", re.IGNORECASE)
WORDNET_ID = re.compile(r"n\d{8}")
VAL_IMAGES = 50_000
DEVKIT = "ILSVRC2012_devkit_t12"
TRUTH, META = "ILSVRC2012_validation_ground_truth.txt", "meta.mat"  # the kit's two files
SOLUTION = "LOC_val_solution.csv"
MAX_DEVKIT_BYTES = 64 << 20  # for each of its two files; together they take under 1 MB

WordnetIds = dict[int, str]  # by the number of a validation image


def detect(tree: Tree, request: Request) -> FormatMatch | None:
    """Match a folder that holds the splits, or is the validation folder. `files` has the latter."""
    if tree.file:
        return None
    if _is_flat(tree, ""):
        return _flat_match(tree, "")
    for nesting in filter(tree.has_folder, NESTINGS):
        val = tree.child(nesting, VAL_FOLDERS)
        if val and _is_flat(tree, val):
            return _flat_match(tree, val)
        if nesting and folders.detect(tree.inside(nesting), request):  # sorted into class folders
            return FormatMatch(tree.inside(nesting), [], False, Confidence.SIGNATURE, DESCRIPTION)
    return None


def _flat_match(tree: Tree, val: str) -> FormatMatch | None:
    if tree.files("", *sheets.SUFFIXES) and not _label_source(tree, val):
        return None  # the user's own table may label the images
    return FormatMatch(tree, [val], False, Confidence.SIGNATURE, DESCRIPTION)


def read(match: FormatMatch, request: Request) -> Inventory:
    tree = match.tree
    inventory = _with_flat_validation(tree, match.files[0]) if match.files else None
    inventory = inventory or folders.list_classes(tree, "")
    inventory.layout, inventory.reviews_side_files = LAYOUT, False
    return inventory


FORMAT = Format("ilsvrc", LAYOUT, DESCRIPTION, detect, read)


def _is_flat(tree: Tree, prefix: str) -> bool:
    return any(map(VAL_NAME.fullmatch, tree.images_in(prefix)))


def _with_flat_validation(tree: Tree, val: str) -> Inventory:
    numbers = {}
    for name in tree.images_in(val):
        match = VAL_NAME.fullmatch(name)
        if match is None:
            raise ResnetkitError(
                f"{tree.root / val} has images that are not ILSVRC's, so they have no label. "
                f"One is '{name}'."
            )
        numbers[name] = int(match[1])
    source = _label_source(tree, val)
    if source is None:
        raise ResnetkitError(
            f"{tree.root / val} holds ILSVRC's validation images, but their labels are not beside "
            f"it. Put {DEVKIT}.tar.gz, its unpacked folder, or Kaggle's {SOLUTION} there. "
            "Class numbers alone will not do, as their order varies."
        )
    ids = _solution(source) if source.name == SOLUTION else _devkit(source, max(numbers.values()))
    missing = [name for name, number in numbers.items() if number not in ids]
    if missing:
        raise ResnetkitError(f"{source} has no label for {listing(missing)}. Copy it again.")

    train = tree.child(folder_of(val.rstrip("/")), TRAIN_FOLDERS) if val else None
    inventory = Inventory(tree, LAYOUT, order=Order.AS_LISTED, are_images_found=True)
    if train:
        inventory = _training(tree, train)
    for name, number in numbers.items():
        inventory.add(Item(val + name, "", (ids[number],), split="val"))
    return inventory


def _training(tree: Tree, train: str) -> Inventory:
    unpacked = set(tree.folders(train))
    packed = [name for name in tree.files(train, ".tar") if without_suffix(name) not in unpacked]
    if packed:
        raise ResnetkitError(
            f"{tree.root / train} still has classes in archives: {listing(packed, 3)}. "
            "Unpack each into a folder of its name."
        )
    inventory = folders.list_classes(tree, train)
    for item in inventory.items:
        item.split = "train"
    return inventory


def _label_source(tree: Tree, val: str) -> Path | None:
    """Return Kaggle's table, the development kit's archive, or the folder of the kit's files."""
    val_folder = (tree.root / val).resolve()
    is_kaggle = val_folder.parent.name == "CLS-LOC"  # its table lies three folders above that
    for place in (tree.root, val_folder, *val_folder.parents[: 4 if is_kaggle else 1]):
        if (place / SOLUTION).is_file():
            return place / SOLUTION
        for folder in (place / DEVKIT / "data", place / "data", place):
            if (folder / TRUTH).is_file() and (folder / META).is_file():
                return folder
        if (place / f"{DEVKIT}.tar.gz").is_file():
            return place / f"{DEVKIT}.tar.gz"
    return None


def _solution(path: Path) -> WordnetIds:
    """Read Kaggle's table. A row has an image, then a WordNet id and four numbers for each box."""
    columns = ("imageid", "predictionstring")
    sheet = sheets.read(path, lambda cells: set(columns) <= set(map(headings.key, cells)))
    if sheet is None:
        raise ResnetkitError(
            f"{path} lacks the columns ImageId and PredictionString. Copy it again."
        )
    keys = [headings.key(heading) for heading in sheet.header]
    image_column, box_column = map(keys.index, columns)
    ids: WordnetIds = {}
    for line, cells in sheet.rows:
        image = VAL_NAME.fullmatch(cells[image_column])
        label = WORDNET_ID.match(cells[box_column].lower())
        if not (image and label) or ids.setdefault(int(image[1]), label[0]) != label[0]:
            raise ResnetkitError(
                f"{path}, line {line}: this is not a validation image with its one WordNet id."
            )
    return ids


def _devkit(source: Path, highest_number: int) -> WordnetIds:
    """Read the kit. Line N has image N's class, in a numbering that only meta.mat explains."""
    extras.require("ilsvrc", f"Reading {META} in {source}")
    import scipy.io

    meta = _devkit_file(source, META)
    truth = _devkit_file(source, TRUTH).decode("utf-8-sig", errors="replace").split()
    try:
        synsets = scipy.io.loadmat(io.BytesIO(meta), squeeze_me=True)["synsets"]
        leaves = [row for row in synsets if not row["num_children"]]
        ids = {str(int(row["ILSVRC2012_ID"])): str(row["WNID"]) for row in leaves}
    except Exception as error:  # a damaged file raises many types
        raise ResnetkitError(
            f"{source} has a {META} that is not ILSVRC 2012's ({error}). Download it again."
        ) from error
    unknown = [word for word in truth if word not in ids]
    if unknown:
        raise ResnetkitError(
            f"{TRUTH} in {source} has {listing(unknown, 3)}, which {META} does not list as classes."
        )
    if len(truth) not in (VAL_IMAGES, highest_number):
        raise ResnetkitError(
            f"{TRUTH} in {source} has {len(truth):,} labels, not {VAL_IMAGES:,}. Download it again."
        )
    return {number: ids[word] for number, word in enumerate(truth, 1)}


def _devkit_file(source: Path, name: str) -> bytes:
    try:
        if source.is_dir():
            with (source / name).open("rb") as file:
                return file.read(MAX_DEVKIT_BYTES)
        with tarfile.open(source) as archive:
            member = archive.extractfile(f"{DEVKIT}/data/{name}") or io.BytesIO()
            return member.read(MAX_DEVKIT_BYTES)
    except (tarfile.TarError, KeyError, EOFError, OSError, zlib.error) as error:
        raise ResnetkitError(
            f"{source} is not the whole development kit ({error}). Download it again."
        ) from error
