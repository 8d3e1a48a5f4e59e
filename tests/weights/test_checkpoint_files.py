"""Reading what `torch.save` writes: the tensors that `torch.load` gives, and no code is run."""

import argparse
import collections
import datetime
import os
import pickle
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import refusal
from hypothesis import given, settings
from hypothesis import strategies as st
from weights_helpers import Payload, assert_same_logits, convert, randomised

import resnetkit
from resnetkit import ResnetkitError
from resnetkit.core import pickles
from resnetkit.weights import checkpoint

NETWORK = randomised(resnetkit.network("cifar-resnet8-b", 3))
FILE = Path("file.pth")


class History(list):
    def __setstate__(self, state):
        os.mkdir("ran")  # noqa: PTH102


class Tagged(torch.Tensor):
    pass


def extras():
    """Return things that scripts save beside their weights, and two that would run code."""
    history = History([0.1, 0.2])
    history.name = "loss"
    cycle = {}
    cycle["parent"] = [cycle]
    return {
        "best": np.mean([0.8, 0.9]),
        "confusion": np.eye(3),
        "args": argparse.Namespace(
            data=Path("photos"), device=torch.device("cpu"), dtype=torch.float16
        ),
        "history": history,
        "counts": collections.Counter({(1, 2): 3}),
        "queue": collections.deque([1]),
        "plain": [{1, 2}, frozenset([3]), b"\xff", bytearray(b"x"), 2**80, None, 1j, range(3)],
        "when": datetime.datetime(2020, 1, 1),
        "rng": torch.get_rng_state(),
        "rare": [torch.eye(2).to_sparse(), torch.zeros(0), torch.ones(1).expand(10**6, 10**6)],
        "cycle": cycle,
        "payload": Payload(),
    }


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize("archive", [True, False])
def test_harmless_and_harmful_extras_neither_stop_conversion_nor_run(archive, protocol):
    content = extras() | {"state_dict": NETWORK.state_dict()}
    torch.save(content, FILE, pickle_protocol=protocol, _use_new_zipfile_serialization=archive)
    assert_same_logits(resnetkit.convert(FILE, out="model.safetensors").out, NETWORK)
    assert not Path("ran").exists()


@pytest.mark.parametrize("archive", [True, False])
def test_views_and_types_are_read_as_torch_reads_them(archive):
    values = torch.arange(120.0).view(2, 3, 4, 5)
    tensors = {
        "whole": values,
        "part": values[1, :, 1:3],
        "transposed": values.transpose(1, 3),
        "scalar": values[1, 1, 1, 1],
        "channels last": values.contiguous(memory_format=torch.channels_last),
        "parameter": torch.nn.Parameter(values),
        "half": values.half(),
        "bfloat16": values.bfloat16(),
        "int16": values.short(),
        "bool": values.bool(),
    }
    content = tensors | {"tagged": values.as_subclass(Tagged)}
    torch.save(content, FILE, _use_new_zipfile_serialization=archive)
    expected = tensors | {"tagged": values}
    torch.testing.assert_close(checkpoint.read_checkpoint(FILE).tensors, expected, atol=0, rtol=0)


@pytest.mark.parametrize("archive", [True, False])
def test_a_damaged_file_is_refused_or_converts_and_never_gives_a_traceback(archive):
    state = resnetkit.network("fast-8-8-8", 2).state_dict()
    torch.save({"epoch": 1, "model": state}, FILE, _use_new_zipfile_serialization=archive)
    content = FILE.read_bytes()
    outcomes = collections.Counter()

    def convert_bytes(damaged):
        FILE.write_bytes(damaged)
        Path(resnetkit.convert(FILE, out="model.safetensors").out).unlink()

    @settings(max_examples=150)
    @given(st.integers(0, len(content) - 1), st.binary(min_size=1, max_size=3))
    def damage(position, junk):
        with pytest.raises(ResnetkitError, match=r"cut short|neither"):
            convert_bytes(content[:position])
        try:
            convert_bytes(content[:position] + junk + content[position + len(junk) :])
        except ResnetkitError:
            outcomes["refused"] += 1
        else:  # the junk fell on padding or, where there is no checksum, on a weight
            outcomes["converted"] += 1

    convert_bytes(content)
    damage()
    assert outcomes["refused"] > 0
    assert outcomes["converted"] > 0


def archive_of(program, **members):
    """Write FILE as `torch.save` would, around a pickle's instructions."""
    compression = zipfile.ZIP_DEFLATED if members else zipfile.ZIP_STORED
    with zipfile.ZipFile(FILE, "w", compression) as archive:
        for name, content in {"data.pkl": program, **members}.items():
            archive.writestr(f"archive/{name}", content)


def test_deep_nesting_and_repeated_objects_cost_little():
    deep_key = (
        pickle.EMPTY_DICT + pickle.NONE + pickle.TUPLE1 * 200_000 + pickle.NONE + pickle.SETITEM
    )
    deep_list = pickle.EMPTY_LIST * 100_000 + pickle.APPEND * 99_999
    for program in (deep_key, deep_list):
        archive_of(program + pickle.STOP)
        assert "holds no tensors" in refusal("convert", FILE, "--out", "model.safetensors")
    doubled = [0]
    for _ in range(60):
        doubled = [doubled, doubled]
    assert_same_logits(convert({"doubled": doubled, "model": NETWORK.state_dict()})[0], NETWORK)


def test_the_limits_are_enforced(monkeypatch):
    archive_of(pickle.dumps({}), padding=bytes(10**6))
    assert "unpacks to far more" in refusal("convert", FILE, "--out", "model.safetensors")
    with pytest.raises(ResnetkitError, match="limit of 64 networks"):
        convert([dict(NETWORK.state_dict()) for _ in range(65)])
    for module, limit, message in (
        (checkpoint, "MAX_TENSORS", "20 tensors"),
        (pickles, "MAX_INSTRUCTIONS", "many"),
    ):
        monkeypatch.setattr(module, limit, 20)
        with pytest.raises(ResnetkitError, match=message):
            convert(NETWORK.state_dict())


def test_other_kinds_of_file_are_named():
    Path("pointer.pth").write_text("version https://git-lfs.github.com/spec/v1\n")
    Path("page.pth").write_text("<!DOCTYPE html>")
    Path("plain.pkl").write_bytes(pickle.dumps({"model": Payload()}))
    with zipfile.ZipFile("download.zip", "w") as archive, tarfile.open("download.tar", "w") as tar:
        archive.write("page.pth")
        tar.add("page.pth")
    causes = {
        "pointer.pth": "git lfs pull",
        "page.pth": "download it again",
        "plain.pkl": "plain pickle",
        "download.zip": "Unpack it",
        "download.tar": "tar archive",
    }
    for name, cause in causes.items():
        assert cause in refusal("convert", name, "--out", "model.safetensors")
    assert not Path("ran").exists()


def test_files_without_a_resnet_are_refused():
    torch.save({"encoder.weight": torch.zeros(2)}, "other.pth")
    torch.save({"model": Payload()}, "object.pth")
    for name, cause in {"other.pth": "'encoder.weight'", "object.pth": "never loaded"}.items():
        assert cause in refusal("convert", name, "--arch", "resnet18", "--out", "m.safetensors")
    assert sorted(path.name for path in Path().iterdir()) == ["object.pth", "other.pth"]


def test_a_checkpoint_saved_without_crcs_is_read_and_a_wrong_crc_is_still_damage():
    torch.serialization.set_crc32_options(False)
    try:
        model, _ = convert(NETWORK.state_dict(), arch="cifar-resnet8-b")
    finally:
        torch.serialization.set_crc32_options(True)
    assert_same_logits(model, NETWORK)

    torch.save(NETWORK.state_dict(), FILE)
    filters = next(NETWORK.parameters()).numpy().tobytes()
    FILE.write_bytes(FILE.read_bytes().replace(filters, filters[::-1]))
    assert "damaged" in refusal("convert", FILE, "--out", "damaged.safetensors")
