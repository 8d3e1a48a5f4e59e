"""Where label files lie: at the top, in split folders, and in folders of annotations or images."""

import itertools
from collections.abc import Callable

from resnetkit.data import vocabulary
from resnetkit.data.parsing import documents
from resnetkit.data.pipeline import side_files
from resnetkit.data.tree import Tree, file_name, without_suffix

FOLDERS_PROBED = 10


def rooted(tree: Tree) -> Tree:
    """Return the data's root, which is one folder up for a file such as `annotations/a.json`."""
    is_in_label_folder = tree.root.absolute().name.lower() in vocabulary.LABEL_FOLDERS
    return tree.above() if tree.file and is_in_label_folder else tree


def for_many_images(tree: Tree, *suffixes: str) -> list[str]:
    """Return the files with these suffixes that could each label many images."""
    if tree.file:
        return [tree.file] if tree.file.lower().endswith(suffixes) else []
    names = []
    for prefix in _usual_places(tree):
        for suffix in suffixes:
            files = list(
                itertools.filterfalse(vocabulary.is_prose_or_example, tree.files(prefix, suffix))
            )
            if len(files) > side_files.MOST_OF_A_KIND:
                files = not_named_after_images(tree, files)
            if len(files) <= side_files.MOST_OF_A_KIND:
                names += [prefix + name for name in files if tree.has_file(prefix + name)]
    return names


def starting_like(tree: Tree, suffix: str, looks_right: Callable[[bytes], bool]) -> list[str]:
    """Return the files whose first bytes look right, whether each labels one image or many."""

    def is_right(name: str) -> bool:
        return tree.has_file(name) and looks_right(documents.head(tree.root / name))

    names = dict.fromkeys(filter(is_right, for_many_images(tree, suffix)))
    if tree.file:
        return list(names)
    for prefix in _usual_places(tree):
        files = [prefix + name for name in tree.files(prefix, suffix)]
        is_series = len(files) > side_files.MOST_OF_A_KIND
        if is_series and any(map(is_right, files[: side_files.MOST_OF_A_KIND])):
            names |= dict.fromkeys(filter(is_right, files))
    return list(names)


def first_in_subfolders(tree: Tree, suffix: str) -> list[str]:
    """Return one file from each of the first few folders, as a cheap test of the whole tree."""
    prefixes = []
    for place in vocabulary.split_prefixes(tree):
        prefixes += [f"{place}{name}/" for name in tree.folders(place)[:FOLDERS_PROBED]]
    if len(prefixes) < 2:  # a lone folder is a wrapper, and the data is read from inside it
        return []
    return [prefix + name for prefix in prefixes for name in tree.files(prefix, suffix)[:1]]


def _usual_places(tree: Tree) -> list[str]:
    places = []
    for place in vocabulary.split_prefixes(tree):
        prefixes = [place]
        for name in tree.folders(place):
            if vocabulary.is_annotation_folder(name) or vocabulary.is_image_folder(name):
                prefixes.append(f"{place}{name}/")
        places += prefixes
        places += [vocabulary.undoubled(tree, prefix) for prefix in prefixes if prefix]
    return list(dict.fromkeys(places))


def not_named_after_images(tree: Tree, files: list[str]) -> list[str]:
    """Return the files that are not one image's own."""
    image_stems = {without_suffix(file_name(image)) for image in tree.searchable_images}
    return [name for name in files if without_suffix(file_name(name)) not in image_stems]
