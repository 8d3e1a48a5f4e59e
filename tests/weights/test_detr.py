"""transformers' DETR as our detector, compared with transformers itself."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from box_helpers import coco, scenes
from helpers import FIXTURES, as_json, picture, refusal, save
from PIL import Image
from weights_helpers import randomised

import resnetkit
from resnetkit.weights import catalogue
from resnetkit.weights.hub import PINNED_REVISIONS

LABELS = ["cat", "N/A", "dog", "fox"]
HUB_ID = catalogue.PUBLISHED["detr"].address


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A small random DETR on a ResNet-10, as transformers saves it."""
    torch.manual_seed(0)
    backbone = transformers.ResNetConfig(
        depths=[1, 1, 1, 1],
        hidden_sizes=[64, 128, 256, 512],
        layer_type="basic",
        out_features=["stage4"],
    )
    config = transformers.DetrConfig(
        backbone_config=backbone,
        id2label=dict(enumerate(LABELS)),
        d_model=16,
        num_queries=7,
        encoder_layers=2,
        decoder_layers=3,
        encoder_ffn_dim=24,
        decoder_ffn_dim=24,
        encoder_attention_heads=2,
        decoder_attention_heads=2,
        init_std=0.3,
    )
    network = randomised(transformers.DetrForObjectDetection(config))
    with torch.no_grad():
        for name, parameter in network.named_parameters():
            if "backbone" not in name and parameter.ndim == 1:  # biases, and the norms' scales
                parameter += 0.1 * torch.randn_like(parameter)
        network.model.input_projection.weight /= 10
        network.model.query_position_embeddings.weight.normal_(std=3)
        network.class_labels_classifier.bias[LABELS.index("N/A")] = -5
    path = tmp_path_factory.mktemp("detr")
    network.save_pretrained(path)
    sides = {"shortest_edge": 70, "longest_edge": 150}
    transformers.DetrImageProcessorPil(size=sides, image_std=[0.2, 0.3, 0.4]).save_pretrained(path)
    return path


@torch.no_grad()
def assert_same_objects(model, source, image, min_score, **options):
    network = transformers.DetrForObjectDetection.from_pretrained(source, **options).eval()
    processor = transformers.DetrImageProcessorPil.from_pretrained(source, **options)
    outputs = network(**processor(image, return_tensors="pt"))
    (expected,) = processor.post_process_object_detection(outputs, min_score, [image.size[::-1]])
    order = expected["scores"].argsort(descending=True)
    boxes = expected["boxes"][order].numpy().clip(0, image.size * 2)
    assert np.ptp(boxes, axis=0).max() > 1, "the reference's queries are all alike"

    loaded = resnetkit.load(model, precision="fp32")
    (answer,) = loaded.predict(image, min_score=min_score)
    labels = [network.config.id2label[label] for label in expected["labels"][order].tolist()]
    assert [detection.label for detection in answer.objects] == labels
    scores = [detection.score for detection in answer.objects]
    assert scores == pytest.approx(expected["scores"][order].tolist(), abs=1e-4)
    np.testing.assert_allclose([detection.box for detection in answer.objects], boxes, atol=0.02)
    return answer


@pytest.mark.parametrize("size", [(171, 93), (90, 131), (403, 101)])  # the last is over the limit
def test_it_gives_the_objects_that_transformers_gives(folder, size):
    assert_same_objects(folder, folder, picture(0, 0, size), min_score=0.01)


@pytest.mark.hub
def test_the_published_weights_give_the_objects_that_transformers_gives():
    photo = Image.open(FIXTURES / "coffee.jpg")
    answer = assert_same_objects("detr", HUB_ID, photo, 0.5, revision=PINNED_REVISIONS[HUB_ID])
    assert answer.counts == {"cup": 1, "dining table": 1, "spoon": 1}
    described = resnetkit.info("detr")
    assert (len(described.classes), described.detection.category_ids[-1]) == (80, 90)


def test_it_tiles_drafts_a_data_set_and_is_scored_on_that(folder):
    photo = save(picture(0, 0, (300, 200)), Path("new/a.png"))
    (tiled,) = as_json("predict", folder, photo, "--tiles", 100, "--min-score", 0.01)
    assert tiled["tiles"] > 1
    assert len(tiled["objects"]) > 7

    options = ["--tiles", "off", "--precision", "fp32"]
    as_json("predict", folder, "new", "--dataset", "draft", "--min-score", 0.01, *options)
    Path("draft/.predictions.json").unlink(missing_ok=True)
    assert as_json("eval", folder, "draft", *options)["map"] == pytest.approx(1)


def test_its_export_gives_the_same_objects_at_any_size(folder):
    assert resnetkit.export(folder, out="detr.onnx").agreement == 1
    assert_same_objects("detr.onnx", folder, picture(0, 0, (90, 131)), min_score=0.01)


def test_faster_rcnn_can_start_from_its_backbone(folder):
    data = coco(Path("data"), scenes(4, 2))
    run = resnetkit.train(data, model=folder, steps=1, set={"design": "pyramid"}).run
    assert resnetkit.info(run).detection.design == "pyramid"


@pytest.mark.parametrize("option", [["--refine"], ["--protocol", "multi-scale"], ["--ensemble"]])
def test_appendix_b_is_refused(option):
    model = FIXTURES / "detr-7.safetensors"
    if option == ["--ensemble"]:
        option = ["--ensemble", model]
    photo = save(picture(0, 0), Path("a.png"))
    assert "A DETR runs alone" in refusal("predict", model, photo, *option)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("config.json", {"dilation": True}, "dilation=True"),
        ("config.json", {"position_embedding_type": "learned"}, "type=learned"),
        ("config.json", {"architectures": ["DetrForSegmentation"]}, "DetrForSegmentation"),
        ("config.json", {"decoder_attention_heads": 4}, "decoder_attention_heads=4"),
        ("config.json", {"encoder_layers": 3}, "it lacks"),
        ("config.json", {"id2label": {"0": "cat"}}, "one score for each label"),
        ("preprocessor_config.json", {"do_resize": False}, "do_resize=False"),
        ("preprocessor_config.json", {"size": {"height": 64, "width": 64}}, "with size="),
    ],
)
def test_a_setting_that_cannot_be_followed_is_refused(folder, name, change, message):
    changed = shutil.copytree(folder, "changed") / Path(name)
    changed.write_text(json.dumps(json.loads(changed.read_text()) | change))
    assert message in refusal("info", "changed")
