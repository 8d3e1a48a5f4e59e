"""The model file: every format opens, the current one is written, and damage is refused."""

import collections
import json
import re
import shutil
from pathlib import Path

import onnx
import pytest
from box_helpers import stored_detector
from helpers import FIXTURES, finished, picture, python, refusal, save, stored_card
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import resnetkit
from resnetkit import ResnetkitError
from resnetkit.core.progress import Reporter
from resnetkit.weights import file
from resnetkit.workflows.models import load_model

CURRENT_MODEL = FIXTURES / "run-2/model.safetensors"
FORMAT_OF_FIXTURE = {
    "run-1/model.safetensors": 1,
    "detector-1.safetensors": 1,
    "localizer-1.safetensors": 1,
    "backbone-2.safetensors": 2,
    "classifier-3.safetensors": 3,
    "detector-3.safetensors": 3,
    "classifier-4.safetensors": 4,
    "classifier-6.safetensors": 6,
    "detr-7.safetensors": 7,
    "probed-detr-7.safetensors": 7,
    "run-2/model.safetensors": 5,
    "semantic-7.safetensors": 7,
}
JSON_VALUE = re.compile(r'(?<=: )("[^"]*"|\[[^]]*\]|[\w.]+)')
JUNK = [
    "0",
    "-1",
    "3",
    "1e999",
    "NaN",
    "null",
    "true",
    '""',
    '"crop"',
    "[]",
    "[0]",
    "{",
    '["a", "a"]',
]


def header_of(path):
    with safe_open(path, "pt") as opened:
        return opened.metadata()["resnetkit"]


@pytest.mark.parametrize("fixture", FORMAT_OF_FIXTURE)
def test_a_file_of_any_format_is_saved_in_the_current_one_and_loses_nothing(fixture):
    assert json.loads(header_of(FIXTURES / fixture))["format"] == FORMAT_OF_FIXTURE[fixture]
    model = load_model(FIXTURES / fixture, Reporter(), backbone=True)
    file.save(model, Path("again.safetensors"))
    assert json.loads(header_of("again.safetensors"))["format"] == 7
    again = load_model("again.safetensors", Reporter(), backbone=True)
    assert again.card == model.card
    assert file.digest(again) == file.digest(model)


def test_the_model_file_alone_predicts_offline(trained):
    shutil.copy(Path(trained.run, "model.safetensors"), "moved.safetensors")
    photo = save(picture(1, 999), Path("new.jpg"))
    command = ("predict", "moved.safetensors", photo, "--json")
    output, _ = finished(python("-m", "resnetkit", *command, HF_HUB_OFFLINE="1"))
    assert json.loads(output)["label"] == "b"


def test_a_model_file_cut_anywhere_is_refused():
    content = CURRENT_MODEL.read_bytes()

    def load_first(length):
        Path("cut.safetensors").write_bytes(content[:length])
        return resnetkit.load("cut.safetensors")

    @given(st.integers(0, len(content) - 1))
    def cut(length):
        with pytest.raises(ResnetkitError, match="not a whole"):
            load_first(length)

    assert load_first(len(content)).classes == ["a", "b"]
    cut()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format": 7', '"format": 99', "model format 99, and this release reads 7. Upgrade"),
        ('"format": 7', '"format": "six"', "damaged card"),
        ('"trained_on": "', '"trained_on": "?', "damaged card"),
        ('"size": 32', '"size": 0', "damaged card"),
        ('"a", ', "", "shape differs"),
        ('["a", "b", "c"]', "[]", "shape differs"),
        ("cifar-resnet8", "cifar-resnet14", "it lacks"),
    ],
)
def test_a_card_that_does_not_fit_is_refused(trained, old, new, message):
    path = Path(trained.run, "model.safetensors")
    save_file(load_file(path), "m.safetensors", {"resnetkit": header_of(path).replace(old, new)})
    assert message in refusal("info", "m.safetensors")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [('"format": 1', '"format": 99', "export format 99"), ('["a", "b"]', "[]", "no classes")],
)
def test_an_export_with_a_later_format_or_no_classes_is_refused(old, new, message):
    proto = onnx.load(FIXTURES / "export-1.onnx")
    (header,) = proto.metadata_props
    header.value = header.value.replace(old, new)
    onnx.save(proto, "model.onnx")
    assert message in refusal("info", "model.onnx")


@pytest.mark.parametrize("fixture", ["run-1/model.safetensors", "detector-1.safetensors"])
def test_a_damaged_card_is_refused_or_gives_a_model_that_works(fixture):
    tensors = load_file(FIXTURES / fixture)
    header = header_of(FIXTURES / fixture)
    outcomes = collections.Counter()

    @settings(max_examples=150)
    @given(st.sampled_from(list(JSON_VALUE.finditer(header))), st.sampled_from(JUNK))
    def damage(value, junk):
        damaged = header[: value.start()] + junk + header[value.end() :]
        save_file(tensors, "model.safetensors", {"resnetkit": damaged})
        try:
            model = resnetkit.load("model.safetensors", precision="fp32")
        except ResnetkitError:
            outcomes["refused"] += 1
            return
        (answer,) = model.predict(picture(0, 0), min_score=0)
        assert all(0 <= scored.score <= 1 for scored in answer.objects or answer.top)
        outcomes["loaded"] += 1

    damage()
    assert outcomes["refused"] > 0
    assert outcomes["loaded"] > 0


def test_a_detector_with_no_minimum_score_has_no_such_key_for_scripts_to_trip_on(tmp_path):
    without = stored_card(stored_detector(tmp_path / "without.safetensors", min_score=None))
    assert without["detection"].get("min_score", 0.5) == 0.5
    chosen = stored_card(stored_detector(tmp_path / "chosen.safetensors", min_score=0.3))
    assert chosen["detection"].get("min_score", 0.5) == 0.3
