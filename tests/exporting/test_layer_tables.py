"""`info` on an export gives its model's layers, whether or not the file stores their table."""

import onnx
import pytest
from helpers import FIXTURES, as_json, refusal

import resnetkit
from resnetkit.core import extras


@pytest.mark.parametrize(
    ("export", "source"),
    [("export-1.onnx", "run-1"), ("detector-1.onnx", "detector-1.safetensors")],
)
def test_an_export_without_a_table_is_counted_on_its_network(export, source):
    layers = resnetkit.info(FIXTURES / export).layers
    assert layers
    assert layers == resnetkit.info(FIXTURES / source).layers


def test_format_1_of_the_stored_table_is_read_without_torch(monkeypatch):
    expected = as_json("info", FIXTURES / "run-1")
    monkeypatch.setattr(extras, "FULL_INSTALL", ("not_installed",))
    assert as_json("info", FIXTURES / "export-layers-1.onnx") == expected


@pytest.mark.parametrize(
    ("table", "cause"), [('{"format": 1}', "damaged table"), ('{"format": 99}', "Upgrade")]
)
def test_a_damaged_or_later_table_is_named(table, cause):
    proto = onnx.load(FIXTURES / "export-1.onnx")
    proto.metadata_props.add(key="resnetkit.layers", value=table)
    onnx.save(proto, "model.onnx")
    assert cause in refusal("info", "model.onnx")
