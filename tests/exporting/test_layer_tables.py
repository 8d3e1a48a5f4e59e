"""`info` on an export gives what is counted on the real network, whether or not the file stores its table."""

import onnx
import pytest
from helpers import FIXTURES, as_json, refusal

import resnetkit
from resnetkit.backends.onnx import LAYERS_KEY
from resnetkit.config.card import Card, Preprocessing
from resnetkit.tasks import registry
from resnetkit.tasks.classification import arithmetic

CLASSIFIERS = """resnet18 resnet34-a resnet34-c resnet50 resnet50-v1.5 resnet18-small plain18 preact18 preact50 vgg16
cifar-resnet8 cifar-plain8 cifar-preact8 cifar-preact11-bottleneck cifar-highway14 fast-8-16-24 resnet18d
resnext50_32x4d wide_resnet50_2 seresnext26t_32x4d"""
SETTINGS = {
    "long_side": 99,
    "anchor_ratios": (1, 2),
    "channels": 8,
    "region_size": 5,
    "proposals": 7,
    "nms": 0.5,
}
PYRAMID_OPTIONS = {
    "rpn_convs": 2,
    "box_convs": 2,
    "box_linears": 1,
    "mask_convs": 4,
    "class_masks": True,
}


def assert_same_table(card):
    task = registry.named(card.task)
    assert task.cost_of_early_export(card) == task.cost(card)


@pytest.mark.parametrize("name", CLASSIFIERS.split())
def test_the_arithmetic_for_a_classifier(name):
    size, intermediate = (267, False) if name == "vgg16" else (45, name.startswith("resnet"))
    card = Card(architecture=name, classes=tuple("abc"), preprocessing=Preprocessing(size=size))
    assert_same_table(card.changed(intermediate_head=intermediate))


@pytest.mark.parametrize(
    ("name", "task", "settings"),
    [
        ("cifar-preact8", "segment", {"design": "conv4", "context": True, "proposals": 1}),
        ("resnet18", "detect", {"design": "conv4"}),
        ("cifar-preact8", "detect", {"design": "pyramid", "context": True}),
        (
            "resnet18",
            "segment",
            {"design": "pyramid", "levels": 5, "conventions": "torchvision", **PYRAMID_OPTIONS},
        ),
    ],
)
def test_the_arithmetic_for_a_detector(name, task, settings):
    detection = (
        SETTINGS | {"anchor_sizes": range(8, 23), "max_objects": 5, "unused_scores": 2} | settings
    )
    preprocessing = Preprocessing(size=45, resize="whole")
    assert_same_table(
        Card(
            architecture=name,
            classes=tuple("abc"),
            task=task,
            preprocessing=preprocessing,
            detection=detection,
        )
    )


@pytest.mark.parametrize(
    ("export", "source"),
    [("export-1.onnx", "run-1"), ("detector-1.onnx", "detector-1.safetensors")],
)
def test_an_export_of_the_first_release(export, source):
    assert resnetkit.info(FIXTURES / export).layers == resnetkit.info(FIXTURES / source).layers


def test_format_1_of_the_stored_table(monkeypatch):
    monkeypatch.delattr(arithmetic, "layers")
    assert as_json("info", FIXTURES / "export-layers-1.onnx") == as_json("info", FIXTURES / "run-1")


@pytest.mark.parametrize(
    ("table", "cause"), [('{"format": 1}', "damaged table"), ('{"format": 99}', "Upgrade")]
)
def test_a_damaged_or_later_table_is_named(table, cause):
    proto = onnx.load(FIXTURES / "export-1.onnx")
    proto.metadata_props.add(key=LAYERS_KEY, value=table)
    onnx.save(proto, "model.onnx")
    assert cause in refusal("info", "model.onnx")
