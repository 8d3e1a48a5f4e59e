"""DATA as a DataFrame, pairs, arrays or a torch Dataset."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from container_helpers import opened, png, problems
from helpers import class_folders, picture, read
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset, TensorDataset
from torchvision import datasets, transforms

from resnetkit import ResnetkitError
from resnetkit.data.dataset import LabelKind

PIXELS = np.stack([picture(row % 2, row) for row in range(4)])
LABELS = [0, 1, 0, 1]


def seen(data):
    """Each image's pixels with its label, in an order of their own."""
    dataset = opened(data)[0]
    return sorted(
        (split.image(row).tobytes(), np.array(dataset.classes)[split.labels[row]].tolist())
        for split in dataset.splits.values()
        for row in range(len(split))
    )


class Own(torch.utils.data.Dataset):
    def __init__(self, count, item):
        self.count, self.item = count, item

    def __len__(self):
        return self.count

    def __getitem__(self, row):
        return self.item(row)


def encoded(pixels):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG")
    return buffer.getvalue()


def tensors(pixels):
    return torch.from_numpy(pixels).permute(0, 3, 1, 2)


FORMS = {
    "arrays": lambda x, y: (x, np.array(y)),
    "Keras's arrays": lambda x, y: [x.astype(np.float32) / 255, np.array(y)[:, None]],
    "floats to 255": lambda x, y: (x.astype(float), pd.Series(y, index=range(len(y), 0, -1))),
    "channels first": lambda x, y: (x.transpose(0, 3, 1, 2).astype(np.int64), y),
    "one-hot": lambda x, y: (x, np.eye(12)[y]),
    "two lists": lambda x, y: (list(map(Image.fromarray, x)), y),
    "pairs": lambda x, y: list(zip(map(Image.fromarray, x), map(str, y), strict=True)),
    "a zip of bytes": lambda x, y: zip(map(encoded, x), y, strict=True),
    "TensorDataset": lambda x, y: TensorDataset(tensors(x) / 255, torch.tensor(y)),
    "Subset": lambda x, y: Subset(
        TensorDataset(tensors(x), torch.tensor(y)), np.arange(len(y))[::-1]
    ),
    "ConcatDataset": lambda x, y: ConcatDataset(
        [[(x[0], y[0])], Own(len(y) - 1, lambda at: (x[at + 1], y[at + 1]))]
    ),
    "dictionaries": lambda x, y: Own(len(y), lambda row: {"image": x[row], "label": y[row]}),
    "DataFrame": lambda x, y: pd.DataFrame({"photo": list(x), "label": y}),
    "splits": lambda x, y: {
        "Train": (x[:1], y[:1]),
        "validation": list(zip(x[1:], y[1:], strict=True)),
    },
}


@pytest.mark.parametrize("form", FORMS)
@settings(max_examples=12)
@given(st.lists(st.integers(0, 11), min_size=2, max_size=5), st.integers(5, 70), st.integers(5, 70))
def test_each_form_gives_the_same_images_and_labels(form, labels, height, width):
    pixels = np.random.default_rng(height).integers(
        0, 256, (len(labels), height, width, 3), dtype=np.uint8
    )
    expected = sorted(
        (image.tobytes(), str(label)) for image, label in zip(pixels, labels, strict=True)
    )
    assert seen(FORMS[form](pixels, labels)) == expected


def test_only_small_images_count_as_cifar_sized():
    small, large = (opened((np.zeros((2, side, side), np.uint8), [0, 1]))[0] for side in (28, 96))
    assert (small.small_images, large.small_images) == (True, False)
    assert small.splits["all"].pixels.shape == (2, 28, 28, 3)


def test_the_path_and_fingerprint_follow_the_content():
    changed = [picture(0, 0, (80, 80)), picture(1, 1, (80, 90))]
    first, again = (
        opened(([picture(0, 0, (80, 80)), picture(1, 0, (80, 90))], [0, 1]))[0] for _ in range(2)
    )
    other = opened((changed, [0, 1]))[0]
    assert (first.location, first.fingerprint()) == (again.location, again.fingerprint())
    assert first.location != other.location
    assert first.fingerprint() != other.fingerprint()


def test_files_read_as_their_folder_does(tmp_path):
    root = class_folders(tmp_path / "data", {"cat": 23, "dog": 2})
    paths = sorted(root.glob("*/*"), reverse=True)
    random = transforms.Compose(
        [transforms.RandomCrop(8), transforms.ToTensor(), transforms.Normalize(0.5, 0.5)]
    )
    folder = datasets.ImageFolder(root, random)
    pairs = [(path, path.parent.name) for path in paths]
    for data in (folder, pairs, tuple(zip(*pairs, strict=True)), Subset(folder, range(25))):
        assert opened(data)[0].fingerprint() == opened(root)[0].fingerprint()
    assert "transform is not used" in opened(folder)[1][0]
    assert folder.transform is random
    assert read(Subset(folder, [24])) == {"all": {"dog/1.png": "dog"}}
    assert (
        read(datasets.ImageFolder(root, target_transform=lambda label: 1 - label))["all"][
            "cat/0.png"
        ]
        == "1"
    )
    assert problems([*pairs, (root / "gone.png", "cat"), (paths[0], "cat")]) == {
        ("missing", "gone.png"),
        ("conflict", "dog/1.png"),
    }


def test_torchvisions_cifar_keeps_its_class_names():
    cifar = datasets.CIFAR10.__new__(datasets.CIFAR10)  # its constructor needs the real files
    cifar.data, cifar.targets, cifar.classes = PIXELS[:, :, :32], LABELS, ["plane", "car", "bird"]
    cifar.transform, cifar.target_transform = transforms.RandomHorizontalFlip(), None
    dataset = opened({"train": cifar, "test": Subset(cifar, [3])})[0]
    assert (dataset.classes, dataset.small_images) == (("plane", "car", "bird"), True)
    assert np.array_equal(dataset.splits["train"].pixels, cifar.data)
    assert (dataset.splits["test"].names, dataset.splits["test"].labels.tolist()) == (
        ["test#0"],
        [1],
    )


def test_a_dataframe_reads_as_its_csv_file_does(tmp_path):
    class_folders(tmp_path, {"photos": 4})
    names = [f"photos/{row}.png" for row in range(4)]
    frame = pd.DataFrame(
        {"file": names, "label": [1, None, 2, 1], "split": ["train"] * 3 + ["valid"]},
        index=[9, 4, 7, 1],
    )
    expected = {"train": {"photos/0.png": "1", "photos/2.png": "2"}, "val": {"photos/3.png": "1"}}
    assert read(frame) == read(frame.convert_dtypes()) == read(frame.set_index("file")) == expected
    assert problems(frame) == {("unlabelled", "photos/1.png")}
    several = pd.DataFrame(
        {"path": [Path(name).absolute() for name in names[:2]], "labels": [["a", 'b"c'], []]}
    )
    assert list(read(several)["all"].values()) == [["a", 'b"c'], []]


def test_a_dataframe_of_boxes_and_one_without_labels(tmp_path):
    paths = sorted(class_folders(tmp_path, {"photos": 3}).glob("*/*"))
    frame = pd.DataFrame(
        {"path": paths[:2], "label": ["nut", "bolt"], "xmin": 1, "ymin": 2, "xmax": 9, "ymax": 12.5}
    )
    dataset = opened({"train": frame, "test": pd.DataFrame({"path": paths[2:]})})[0]
    (split,) = dataset.splits.values()
    first = split.objects[split.names[0]]
    assert (first.boxes.tolist(), dataset.classes[first.labels[0]]) == ([[1, 2, 9, 12.5]], "nut")
    assert (len(split), split.image(0).size) == (2, (40, 32))


def test_several_labels_and_a_split_without_any():
    dataset = opened(
        {"train": (PIXELS, np.array([[1, 1], [0, 1], [0, 0], [1, 0]])), "test": (PIXELS, [-1] * 4)}
    )[0]
    assert (list(dataset.splits), dataset.label_kind) == (["train"], LabelKind.SEVERAL_CLASSES)
    assert dataset.splits["train"].labels.astype(int).tolist() == [[1, 1], [0, 1], [0, 0], [1, 0]]


def test_splits_may_be_folders_with_other_classes(tmp_path):
    first, second = (
        class_folders(tmp_path / "x", {"a": 1, "b": 1}),
        class_folders(tmp_path / "y", {"b": 1, "c": 1}),
    )
    assert read({"train": first, "val": datasets.ImageFolder(second)}) == {
        "train": {"train/a/0.png": "a", "train/b/0.png": "b"},
        "val": {"val/b/0.png": "b", "val/c/0.png": "c"},
    }


class Stream(IterableDataset):
    def __iter__(self):
        return iter([])


@pytest.mark.parametrize(
    ("data", "said"),
    [
        (None, "cannot be of type NoneType"),
        (7, "cannot be of type int"),
        (b"photos", "cannot be of type bytes"),
        (PIXELS, "cannot be of type ndarray"),
        ((image for image in PIXELS), "cannot be of type generator"),
        (Stream(), "cannot be of type Stream"),
        (DataLoader([]), "Give its .dataset"),
        ([], "no images"),
        ({}, "is empty"),
        ({"cat": [], "dog": []}, "train, val and test"),
        ({"train": {"train": []}}, "cannot be of type dict"),
        (["a.png", "b.png", "c.png"], "must be a pair"),
        ([(PIXELS[0], 0, 1)], "3 values"),
        ([(0, PIXELS[0])] * 3, "label of type"),
        ([(7, 0)] * 3, "of type int"),
        ([("gone.png", "cat")], "None of the files"),
        ([(png(0), {"boxes": []})], "label of type dict"),
        ((PIXELS, [0, 1]), "4 images and 2 labels"),
        ((PIXELS, [0.5, 1, 2, 3]), "quantity"),
        ((PIXELS.reshape(4, -1), LABELS), r"shaped \(3840,\)"),
        (((PIXELS, LABELS), (PIXELS, LABELS)), "dict"),
        (TensorDataset(tensors(PIXELS) / 64 - 2, torch.tensor(LABELS)), "leave out Normalize"),
        (Own(2, lambda row: (torch.rand(3, 8, 8), row)), "random transforms"),
        (Own(2, lambda row: 1 / 0), "ZeroDivisionError"),
        (pd.DataFrame(), "no images"),
        (pd.DataFrame({"a": [1], "b": [2]}), "no column of images"),
    ],
)
def test_anything_else_gets_a_clear_error(data, said):
    with pytest.raises(ResnetkitError, match=said):
        opened(data)
