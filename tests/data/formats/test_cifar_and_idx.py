"""CIFAR and IDX files, and the data sets that have names."""

import gzip
import hashlib
import os
import pickle
import struct
import tarfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from helpers import as_json, refusal
from hypothesis import given, settings
from hypothesis import strategies as st
from mock_sites import folder_site
from torchvision import datasets

from resnetkit import ResnetkitError
from resnetkit.api.demo import SAMPLE
from resnetkit.core.downloads import RemoteFile
from resnetkit.core.progress import Reporter
from resnetkit.data.named_sets import NAMED_SETS
from resnetkit.data.opening import open_dataset

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 32, 32, 3), dtype=np.uint8)
PLANES = PIXELS.transpose(0, 3, 1, 2).reshape(4, -1)
LABELS = [3, 0, 9, 1]


def write_cifar(folder, classes, binary):
    folder.mkdir()
    names = [f"class{index}" for index in range(classes)]
    fine = "" if classes == 10 else "fine_"
    for name in (
        [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]
        if classes == 10
        else ["train", "test"]
    ):
        if binary:
            coarse = np.full((4, classes // 100), 7)
            (folder / f"{name}.bin").write_bytes(
                np.c_[coarse, LABELS, PLANES].astype(np.uint8).tobytes()
            )
        else:
            (folder / name).write_bytes(
                pickle.dumps({"data": PLANES, f"{fine}labels": LABELS}, protocol=2)
            )
    if binary:
        (folder / ("batches.meta.txt" if classes == 10 else "fine_label_names.txt")).write_text(
            "\n".join(names) + "\n\n"
        )
    else:
        (folder / ("batches.meta" if classes == 10 else "meta")).write_bytes(
            pickle.dumps({f"{fine}label_names": names})
        )
    return folder


def write_idx(folder):
    folder.mkdir()
    (folder / "train-images-idx3-ubyte").write_bytes(
        struct.pack(">4I", 0x803, 4, 32, 32) + PIXELS[..., 0].tobytes()
    )
    (folder / "train-labels-idx1-ubyte.gz").write_bytes(
        gzip.compress(struct.pack(">2I", 0x801, 4) + bytes(LABELS))
    )
    return folder


@pytest.mark.parametrize("classes", [10, 100])
@pytest.mark.parametrize("binary", [True, False])
def test_each_release_of_cifar(tmp_path, classes, binary):
    dataset = open_dataset(write_cifar(tmp_path / "cifar", classes, binary), Reporter())
    assert dataset.classes == tuple(f"class{index}" for index in range(classes))
    assert len(dataset.splits["train"]) == (20 if classes == 10 else 4)
    assert np.array_equal(dataset.splits["test"].pixels, PIXELS)
    assert dataset.splits["test"].labels.tolist() == LABELS


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_a_cifar_pickle_runs_no_code(tmp_path):
    (write_cifar(tmp_path / "cifar", 10, binary=False) / "test_batch").write_bytes(
        pickle.dumps(Payload())
    )
    assert "only plain arrays" in refusal("check", "cifar")
    assert not Path("ran").exists()


def test_idx_equals_torchvisions_reader(tmp_path):
    raw = tmp_path / "raw"
    raw.write_bytes(gzip.decompress((SAMPLE / "t10k-images-idx3-ubyte.gz").read_bytes()))
    dataset = open_dataset(SAMPLE, Reporter())
    assert np.array_equal(
        dataset.splits["test"].pixels[..., 1], datasets.mnist.read_image_file(str(raw))
    )
    assert list(dataset.classes) == datasets.FashionMNIST.classes


def test_an_unknown_idx_set_gets_digits_and_no_mirroring(tmp_path):
    dataset = open_dataset(write_idx(tmp_path / "idx"), Reporter())
    assert dataset.classes == tuple("0123456789")
    assert not dataset.mirrorable


each_kind_of_file = pytest.mark.parametrize(
    ("write", "name"),
    [
        (write_idx, "train-images-idx3-ubyte"),
        (write_idx, "train-labels-idx1-ubyte.gz"),
        (partial(write_cifar, classes=10, binary=True), "data_batch_2.bin"),
        (partial(write_cifar, classes=10, binary=False), "data_batch_2"),
    ],
)


@each_kind_of_file
def test_a_changed_byte_is_named_or_changes_one_value(tmp_path, write, name):
    """Without a checksum, a changed pixel or label cannot be known. It must not move the others."""
    path = write(tmp_path / "data") / name
    content, whole = path.read_bytes(), open_dataset(path.parent, Reporter()).splits["train"]
    reach = min(len(content), 200)  # the structure is at the two ends
    changed_counts = []

    @settings(max_examples=300)
    @given(st.integers(-reach, reach - 1), st.integers(0, 255))
    def change(at, byte):
        damaged = bytearray(content)
        damaged[at] = byte
        path.write_bytes(damaged)
        try:
            split = open_dataset(path.parent, Reporter()).splits["train"]
        except ResnetkitError as error:
            assert name in str(error)
        else:
            changed_pixels = (split.pixels != whole.pixels).any(3).sum()
            changed_counts.append(changed_pixels + (split.labels != whole.labels).sum())

    change()
    assert changed_counts and max(changed_counts) <= 1


@each_kind_of_file
def test_a_file_cut_anywhere_is_named(tmp_path, write, name):
    path = write(tmp_path / "data") / name
    content = path.read_bytes()

    @given(st.integers(0, len(content) - 1))
    def cut(length):
        path.write_bytes(content[:length])
        with pytest.raises(ResnetkitError, match=f"{name} is not a whole"):
            open_dataset(path.parent, Reporter())

    cut()


def test_checksums_equal_torchvisions():
    references = {
        "cifar10": {datasets.CIFAR10.filename: datasets.CIFAR10.tgz_md5},
        "cifar100": {datasets.CIFAR100.filename: datasets.CIFAR100.tgz_md5},
        "mnist": dict(datasets.MNIST.resources),
        "fashion-mnist": dict(datasets.FashionMNIST.resources),
    }
    for name, checksums in references.items():
        assert {file.name: file.checksum for file in NAMED_SETS[name]} == checksums
    assert NAMED_SETS.keys() == references.keys()


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Stands in for CIFAR-10's host."""
    with tarfile.open(archive := tmp_path / "set.tar.gz", "w:gz") as tar:
        tar.add(write_cifar(tmp_path / "batches", 10, binary=False), "cifar-10-batches-py")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with folder_site(tmp_path) as address:
        url = f"{address}/{archive.name}"
        file = RemoteFile(url, "md5", hashlib.md5(archive.read_bytes()).hexdigest())
        monkeypatch.setitem(NAMED_SETS, "cifar10", [file])
        yield archive


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_python_without_extraction_filters_unpacks_it(server, monkeypatch):
    extract = tarfile.TarFile.extractall
    monkeypatch.delattr(tarfile, "data_filter", raising=False)
    monkeypatch.setattr(tarfile.TarFile, "extractall", lambda self, path: extract(self, path))
    assert as_json("check", "cifar10")["images"] == 24


def test_a_named_set_downloads_once(server):
    assert as_json("check", "cifar10")["images"] == 24
    server.unlink()
    assert as_json("check", "cifar10")["images"] == 24


@pytest.mark.parametrize("spoil", [Path.unlink, lambda path: path.write_bytes(b"other")])
def test_a_failed_download_says_what_to_put_where(server, tmp_path, spoil):
    spoil(server)
    message = refusal("check", "cifar10")
    assert str(tmp_path / "home" / "cifar10") in message
    assert "/set.tar.gz" in message
    assert not Path("home").exists()
