"""A folder of photos without labels, for a teacher to label or for an int8 export to run on."""

from pathlib import Path

import numpy as np

from resnetkit.core.errors import ResnetkitError
from resnetkit.core.files import PathLike
from resnetkit.data.dataset import Dataset, Split
from resnetkit.data.sources.files import Files
from resnetkit.data.sources.wrappers import Gathered
from resnetkit.data.tree import Tree

UNLABELLED = "unlabelled"  # the name of their split


def open_unlabelled(folder: PathLike) -> Dataset:
    """Return every image under `folder`, whatever its subfolders are called.

    Their labels are zeros that mean nothing. Their names differ from any in labelled data.
    """
    root = Path(folder)
    if not root.is_dir():
        raise ResnetkitError(f"--unlabelled takes a folder of images, and '{folder}' is no folder.")
    files = Files(root)
    origins = {f"{UNLABELLED}:{name}": (files, name) for name in Tree(root).images_under()}
    if not origins:
        raise ResnetkitError(f"{folder} holds no images. Give --unlabelled a folder that has some.")
    names = list(origins)
    split = Split(names, np.zeros(len(names), np.int64), Gathered(origins))
    return Dataset(root, (UNLABELLED,), {UNLABELLED: split})
