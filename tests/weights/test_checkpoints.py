"""`convert` finds the network in checkpoints as training libraries and people write them."""

import copy
import re
from pathlib import Path

import pytest
import timm
import torch
from helpers import as_json, picture, refusal, save
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch import nn
from torchvision import transforms
from torchvision.models.resnet import BasicBlock, Bottleneck, ResNet, resnet18, resnet50
from weights_helpers import IMAGES, assert_same_logits, convert, linear, randomised, under

import resnetkit
from resnetkit import ResnetkitError
from resnetkit.weights import key_names

# ResNet-10 keeps the files small.
NETWORK = randomised(ResNet(BasicBlock, [1, 1, 1, 1], num_classes=3))
STATE = dict(NETWORK.state_dict())
OTHER = dict(randomised(copy.deepcopy(NETWORK), seed=1).state_dict())
BACKBONE = {key: tensor for key, tensor in STATE.items() if not key.startswith("fc.")}
OTHER_BACKBONE = {key: OTHER[key] for key in BACKBONE}
FC = NETWORK.fc.state_dict()
BODY = nn.Sequential(*list(NETWORK.children())[:-1]).state_dict()
PARAMETERS = {key: STATE[key] for key, _ in NETWORK.named_parameters()}
STATISTICS = {key: STATE[key] for key, _ in NETWORK.named_buffers()}

CLASSIFIERS = {
    "DataParallel": under("module", STATE),
    "dropout in fc": BACKBONE | under("fc.1", FC),
    "Lightning with a weighted loss": {
        "state_dict": under("model", STATE) | {"criterion.weight": torch.ones(3)}
    },
    "mmpretrain": {"meta": {}, "state_dict": under("backbone", BACKBONE) | under("head.fc", FC)},
    "children without fc": under("features", BODY) | under("classifier", FC),
    "all children": nn.Sequential(*NETWORK.children()).state_dict(),
    "nested Sequential": under("0", BODY) | under("2", FC),
    "separate dicts": {"encoder": BACKBONE, "classifier": FC},
    "an unused ImageNet fc": under("resnet", BACKBONE | linear("fc", 1000, 512))
    | under("body", BODY)
    | under("out", FC),
    "a projection beside fc": under("net", STATE)
    | linear("projector.0", 512, 512)
    | linear("projector.2", 64, 512),
    "a 1x1 convolution": BACKBONE
    | {"head.weight": FC["weight"][..., None, None], "head.bias": FC["bias"]},
    "a pickled model": {"model": nn.DataParallel(NETWORK)},
    "Lightning's SWA": {
        "state_dict": STATE,
        "callbacks": {"StochasticWeightAveraging": {"average_model_state": OTHER}},
    },
    "a teacher beside the model": {"teacher": OTHER, "model": under("module", STATE)},
    "a list": [STATE, 7],
}


@pytest.mark.parametrize("layout", CLASSIFIERS)
def test_a_classifier_is_found(layout):
    assert_same_logits(convert(CLASSIFIERS[layout])[0], NETWORK)


WORDS = st.sampled_from(
    ["module", "model", "net", "backbone", "resnet", "encoder", "0", "1", "_orig_mod", "myNet"]
)
BYSTANDERS = st.dictionaries(
    st.sampled_from(
        [
            "criterion.weight",
            "text.table.weight",
            "metric.matrix",
            "scale",
            "9.weight",
            "decoder.0.bias",
        ]
    ),
    st.sampled_from([(), (5,), (7, 9), (4, 2, 3, 3)]).map(torch.ones),
)


@settings(max_examples=8)
@given(
    st.lists(WORDS, max_size=4),
    st.lists(WORDS, max_size=3),
    BYSTANDERS,
    st.sampled_from(["fc", "fc.1", "head"]),
)
def test_prefixes_wrappers_and_bystanders_change_nothing(prefixes, wrappers, bystanders, head):
    content = BACKBONE | under(head, FC)
    for prefix in prefixes:
        content = under(prefix, content)
    content = bystanders | content
    for wrapper in wrappers:
        content = {"epoch": 3, wrapper: content, "history": [0.5, bystanders]}
    assert_same_logits(convert(content)[0], NETWORK)


STEPS = torch.tensor(9)
# Each checkpoint, with the name under which it keeps NETWORK as the average.
AVERAGED = {
    "timm": ({"state_dict": OTHER, "state_dict_ema": STATE}, "state_dict_ema"),
    "one backbone": (
        {"state_dict": BACKBONE | linear("fc", 3, 512), "state_dict_ema": STATE},
        "state_dict_ema",
    ),
    "torchvision": (
        {"model": OTHER, "model_ema": under("module", STATE) | {"n_averaged": STEPS}},
        "model_ema.module",
    ),
    "mmengine": (
        {"state_dict": STATE, "ema_state_dict": under("module", OTHER) | {"steps": STEPS}},
        "state_dict",
    ),
    "Lightning": ({"state_dict": STATE, "current_model_state": OTHER}, "state_dict"),
    "ema-pytorch": (under("online_model", OTHER) | under("ema_model", STATE), "ema_model"),
    "parameters": ({"model": OTHER | STATISTICS, "ema": {"shadow": PARAMETERS}}, "ema.shadow"),
    "in parts": (
        {"body": OTHER_BACKBONE, "head": nn.Linear(512, 3), "body_ema": BACKBONE, "head_ema": FC},
        "body_ema",
    ),
}


@pytest.mark.parametrize("layout", AVERAGED)
def test_averaged_weights_are_preferred(layout):
    content, taken = AVERAGED[layout]
    model, notes = convert(content)
    assert_same_logits(model, NETWORK)
    assert f"averaged (EMA) weights under '{taken}'" in notes


def test_averaged_weights_without_names_are_mentioned():
    model, notes = convert({"model": STATE, "ema": {"shadow_params": list(OTHER.values())}})
    assert_same_logits(model, NETWORK)
    assert "'ema.shadow_params.0'" in notes


def test_several_networks_need_a_choice():
    content = {"state_dict": under("teacher", OTHER) | under("student", STATE)}
    with pytest.raises(
        ResnetkitError, match=r"'state_dict.teacher', 'state_dict.student'.*--prefix"
    ):
        convert(content)
    assert_same_logits(convert(content, prefix="student")[0], NETWORK)
    assert_same_logits(convert({"model": STATE, "ema": OTHER}, prefix="model")[0], NETWORK)
    with pytest.raises(ResnetkitError, match="no network under 'pupil'"):
        convert(content, prefix="pupil")
    teacher = timm.create_model("resnet10t").state_dict()
    assert_same_logits(convert({"teacher": teacher, "student": STATE}, arch="resnet10")[0], NETWORK)


def test_the_number_of_classes_chooses_between_two_heads():
    content = under("body", BACKBONE) | under("colour", FC) | linear("shape", 4, 512)
    assert (
        "several last layers ('colour' for 3 classes, 'shape' for 4 classes)" in convert(content)[1]
    )
    assert_same_logits(convert(content, classes="a,b,c")[0], NETWORK)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_precisions_and_safetensors_under_any_name(dtype):
    rounded = copy.deepcopy(NETWORK).to(dtype)
    save_file(under("model", rounded.state_dict()), "weights.bin")
    models = [
        convert(rounded.state_dict())[0],
        resnetkit.convert("weights.bin", out="model.safetensors").out,
    ]
    for model in models:
        assert_same_logits(model, rounded.float())


def test_a_bias_before_batch_norm_is_folded_in():
    network = copy.deepcopy(NETWORK)
    for layer in (network.conv1, network.layer2[0].conv2, network.layer3[0].downsample[0]):
        layer.bias = nn.Parameter(torch.randn(layer.out_channels), requires_grad=False)
    assert_same_logits(convert(network.state_dict())[0], network)


def test_mmpretrains_names_for_a_deep_stem_and_squeeze_and_excitation():
    arguments = {"num_classes": 3, "block_args": {"attn_layer": "se"}}
    reference = randomised(timm.create_model("resnet14t", **arguments))
    renamed_layers = {
        "conv1.0": "stem.0.conv",
        "conv1.1": "stem.0.bn",
        "conv1.3": "stem.1.conv",
        "conv1.4": "stem.1.bn",
        "conv1.6": "stem.2.conv",
        "bn1": "stem.2.bn",
        "layer1.0.downsample.1": "layer1.0.downsample.0",
        "layer1.0.downsample.2": "layer1.0.downsample.1",
    }
    state = {}
    for key, tensor in reference.state_dict().items():
        layer, _, parameter = key.rpartition(".")
        layer = re.sub(r"se\.fc(\d)", r"se_layer.conv\1.conv", renamed_layers.get(layer, layer))
        module = "head" if layer == "fc" else "backbone"
        state[f"{module}.{layer}.{parameter}"] = tensor
    meta = {"dataset_meta": {"classes": ("x", "y", "z")}}
    model, _ = convert({"state_dict": state, "meta": meta})
    assert_same_logits(model, reference)
    assert resnetkit.load(model).classes == ["x", "y", "z"]


def test_recorded_class_indices_give_the_order():
    model, _ = convert({"model": STATE, "class_to_idx": {"c": 2, "b": 0, "a": 1}})
    assert resnetkit.load(model).classes == ["b", "a", "c"]


def test_one_logit_is_a_sigmoid():
    content = BACKBONE | {"fc.weight": torch.zeros(1, 512), "fc.bias": torch.tensor([-4.0])}
    photo = save(picture(0, 0), Path("tile.png"))
    (answer,) = as_json("predict", convert(content, classes="cracked")[0], photo)
    assert answer["top"] == [{"label": "cracked", "score": pytest.approx(0.018, abs=1e-4)}]
    assert answer["labels"] == []
    (answer,) = as_json("predict", convert(content, classes="whole,cracked")[0], photo)
    assert (answer["label"], answer["score"]) == ("whole", pytest.approx(0.982, abs=1e-4))


def test_a_multilabel_head_scores_each_class_alone():
    head = {"fc.weight": torch.zeros(3, 512), "fc.bias": torch.tensor([2.0, -1, 1])}
    torch.save(BACKBONE | head, "tags.pth")
    as_json("convert", "tags.pth", "--classes", "a,b,c", "--multilabel", "--out", "m.safetensors")
    (answer,) = as_json("predict", "m.safetensors", save(picture(0, 0), Path("tile.png")))
    scores = {score["label"]: score["score"] for score in answer["labels"]}
    assert scores == pytest.approx({"a": 0.8808, "c": 0.7311}, abs=1e-4)


@pytest.mark.parametrize(
    ("flags", "resizing"),
    [
        ("", [transforms.Resize(256), transforms.CenterCrop(224)]),
        ("--resize squash --size 48", [transforms.Resize((48, 48))]),
        (
            "--size 40 --scale-to 44 --interpolation bicubic",
            [
                transforms.Resize(44, transforms.InterpolationMode.BICUBIC),
                transforms.CenterCrop(40),
            ],
        ),
    ],
)
def test_the_resize_rule_is_torchvisions(flags, resizing):
    torch.save(STATE, "theirs.pth")
    colours = ["--mean", "0.5", "--std", "0.2,0.3,0.4"]
    as_json("convert", "theirs.pth", *colours, *flags.split(), "--out", "m.safetensors")
    normalising = [transforms.ToTensor(), transforms.Normalize(0.5, (0.2, 0.3, 0.4))]
    transform = transforms.Compose(resizing + normalising)
    photo = picture(0, 0, (90, 60))
    (answer,) = resnetkit.load("m.safetensors", precision="fp32").predict(photo)
    expected = NETWORK(transform(photo)[None]).softmax(1)[0]
    scores = {int(score.label): score.score for score in answer.top}
    assert scores == pytest.approx(dict(enumerate(expected.tolist())), abs=1e-5)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--resize stretch", "crop, squash"),
        ("--arch resnet26 --classes a,b,c", "It fits 'resnet10'."),
        ("--size 0", "--size takes"),
        ("--size 64 --scale-to 32", "--scale-to takes"),
        ("--resize squash --scale-to 300", "leave it out"),
        ("--mean 1,2", "three numbers"),
        ("--classes a,a,b", "3 different names"),
        ("--to timm --size 64", "--size describes a checkpoint"),
    ],
)
def test_options_that_make_no_sense_are_refused(flags, cause):
    torch.save(STATE, "theirs.pth")
    assert cause in refusal("convert", "theirs.pth", *flags.split(), "--out", "m.safetensors")


def test_a_network_for_grey_images_takes_rgb():
    network = copy.deepcopy(NETWORK)
    network.conv1 = randomised(nn.Conv2d(1, 64, 7, 2, 3, bias=False))
    model, _ = convert(network.state_dict(), mean=0.3, std=0.2)
    grey = IMAGES.movedim(1, 3).matmul(torch.tensor([0.299, 0.587, 0.114]))[:, None]
    assert_same_logits(model, lambda _: network(grey))
    with pytest.raises(
        ResnetkitError, match="grey images, so --mean and --std each take one number"
    ):
        convert(network.state_dict(), mean="0.1,0.2,0.3")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (STATE | {"conv1.weight": torch.zeros(64, 4, 7, 7)}, "takes 4 channels"),
        (PARAMETERS, "no BatchNorm statistics"),
        (
            STATE | {"layer1.0.se.conv.weight": torch.zeros(1, 1, 3)},
            "no place for 'layer1.0.se.conv.weight'",
        ),
        (
            {key: STATE[key] for key in STATE if "layer4" not in key and "layer3" not in key},
            "stages of 1, 1 blocks",
        ),
        ({"arch": "resnetblur18", "state_dict": STATE}, "anti-aliasing"),
        (
            {"backbone.res2.0.conv1.weight": torch.ones(1), "roi_heads.cls.weight": torch.ones(1)},
            "is a detector",
        ),
    ],
)
def test_what_we_have_no_network_for_is_refused_by_its_cause(content, cause):
    with pytest.raises(ResnetkitError, match=cause):
        convert(content)


def test_a_bottlenecks_stride_is_never_guessed_silently():
    theirs = randomised(ResNet(Bottleneck, [3, 4, 6, 3], num_classes=2))
    model, notes = convert(theirs.state_dict())
    assert "hence v1.5" in notes
    assert_same_logits(model, theirs)
    meta = {"cfg": "backbone=dict(depth=50, style='caffe')"}
    with pytest.raises(ResnetkitError, match="Caffe's style"):
        convert({"state_dict": theirs.state_dict(), "meta": meta})
    with pytest.raises(ResnetkitError, match=r"fits 'resnet50', 'resnet50-v1\.5'.*--arch"):
        convert(resnetkit.load(model).module.state_dict())


def test_a_recorded_name_tells_a_residual_network_from_a_plain_one():
    network = randomised(resnetkit.network("cifar-plain8", 2))
    with pytest.raises(ResnetkitError, match="fits 'cifar-resnet8', 'cifar-plain8'"):
        convert(network.state_dict())
    model, _ = convert({"arch": "cifar-plain8", "model": network.state_dict()})
    assert_same_logits(model, network, atol=1e-6)


@pytest.mark.parametrize(
    "name", ["cifar-resnet8-c", "cifar-preact14", "cifar-highway8", "fast-32-32-64", "resnet10t"]
)
def test_our_own_state_dicts_are_recognised(name):
    network = randomised(resnetkit.network(name, 2))
    model, notes = convert(under("module", network.state_dict()))
    assert f"those of {name}." in notes
    assert_same_logits(model, network, atol=1e-6)


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "module._orig_mod."])
def test_torchvisions_weights_convert_and_come_back(prefix):
    reference = resnet18(num_classes=3)
    reference(torch.randn(4, 3, 64, 64))  # this moves the BatchNorms' statistics
    state = reference.eval().state_dict()
    wrapped = {prefix + key: tensor for key, tensor in state.items()}
    torch.save({"epoch": 3, "state_dict": wrapped}, "theirs.pth")
    flags = ["--arch", "resnet18", "--classes", "x,y,z"]
    as_json("convert", "theirs.pth", *flags, "--out", "ours.safetensors")
    ours = resnetkit.load("ours.safetensors")
    assert ours.classes == ["x", "y", "z"]
    torch.testing.assert_close(ours.module(IMAGES), reference(IMAGES))
    as_json("convert", "ours.safetensors", "--to", "torchvision", "--out", "back.pth")
    torch.testing.assert_close(torch.load("back.pth"), dict(state), atol=0, rtol=0)


def test_a_bottleneck_converts_only_as_v1_5():
    reference = resnet50(num_classes=2).eval()
    with pytest.raises(ResnetkitError, match=r"Give --arch resnet50-v1\.5"):
        convert(reference.state_dict(), arch="resnet50")
    model, _ = convert(reference.state_dict(), arch="resnet50-v1.5")
    logits = resnetkit.load(model).module(IMAGES)
    torch.testing.assert_close(logits, reference(IMAGES), atol=1e-3, rtol=1e-4)


def test_the_cifar_repositories_key_names():
    network = randomised(resnetkit.network("cifar-resnet8", 3))
    state = {}
    for key, tensor in network.state_dict().items():
        if not key.endswith("num_batches_tracked"):  # those repositories predate the counters
            state[key_names.torchvision_name(key).replace("fc.", "linear.")] = tensor
    content = {"net": under("module", state)}
    model, _ = convert(content, arch="cifar-resnet8")
    assert torch.equal(resnetkit.load(model).module(IMAGES), network(IMAGES))
    with pytest.raises(ResnetkitError, match=r"it lacks 'layer1\.1"):
        convert(content, arch="cifar-resnet20")


def test_converting_a_name_points_to_the_other_direction():
    assert "give --to torchvision" in refusal("convert", "cifar-resnet20", "--out", "m.safetensors")
