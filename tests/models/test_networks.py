"""The networks against the paper's tables and against torchvision."""

import pytest
import torch
import torchvision
from helpers import as_json, on_cpu, refusal
from hypothesis import given
from hypothesis import strategies as st

import resnetkit
from resnetkit.config import architectures
from resnetkit.config.card import Card, Preprocessing
from resnetkit.data.transforms.normalize import Normalize
from resnetkit.models.layers import ZeroPadding
from resnetkit.models.network import Network, meta_network
from resnetkit.tasks.classification.engine import Engine
from resnetkit.weights.file import Model

# Tables 1 and 6 and the related networks, at full precision.
SIZES = [
    ("resnet18", 11_689_512, 1.814e9),
    ("resnet34", 21_797_672, 3.664e9),
    ("resnet50", 25_557_032, 3.858e9),
    ("resnet101", 44_549_160, 7.570e9),
    ("resnet152", 60_192_808, 11.282e9),
    ("resnet50-v1.5", 25_557_032, 4.089e9),
    ("resnet152-v1.5", 60_192_808, 11.514e9),
    ("plain18", 11_515_688, None),
    ("plain34", 21_623_848, None),
    ("resnet34-a", 21_623_848, None),
    ("cifar-resnet20", 269_722, None),
    ("cifar-plain20", 269_722, None),
    ("cifar-resnet32", 464_154, None),
    ("cifar-resnet44", 658_586, None),
    ("cifar-resnet56", 853_018, None),
    ("cifar-resnet110", 1_727_962, None),
    ("cifar-resnet1202", 19_421_274, None),
    ("cifar-preact110", 1_727_962, None),
    ("cifar-preact164", 1_703_258, None),
    ("cifar-preact1001", 10_327_706, None),
    ("cifar-highway32", 902_938, None),
    ("preact200", 64_666_152, None),
    ("vgg16", 138_357_544, 15.47e9),
    ("vgg19", 143_667_240, 19.63e9),
]


@pytest.mark.parametrize(("name", "parameters", "macs"), SIZES)
def test_sizes_equal_the_tables(name, parameters, macs):
    info = as_json("info", name)
    assert info["parameters"] == parameters
    if macs:
        assert info["macs"] == pytest.approx(macs, rel=0.01)


def test_option_c_has_13_more_projections_than_b():
    option_b = meta_network(architectures.parse("resnet34-b"), 2).state_dict()
    option_c = meta_network(architectures.parse("resnet34-c"), 2).state_dict()
    added = option_c.keys() - option_b.keys()
    assert sum(key.endswith("shortcut.conv.weight") for key in added) == 13


@pytest.mark.parametrize(
    "name", ["resnet18", "resnet34", "resnet50-v1.5", "resnet101-v1.5", "resnet152-v1.5"]
)
def test_torchvision_has_as_many_parameters(name):
    with torch.device("meta"):
        reference = torchvision.models.get_model(name.removesuffix("-v1.5"))
    assert resnetkit.info(name).parameters == sum(
        parameter.numel() for parameter in reference.parameters()
    )


@given(st.integers(1, 40), st.sampled_from(["resnet", "plain"]))
def test_any_depth_of_6n_plus_2(n, kind):
    assert architectures.parse(f"cifar-{kind}{6 * n + 2}").blocks == (n, n, n)
    with pytest.raises(resnetkit.ResnetkitError, match=f"Did you mean 'cifar-{kind}{6 * n + 2}'"):
        architectures.parse(f"cifar-{kind}{6 * n + 3}")


@pytest.mark.parametrize(
    ("name", "hint"),
    [("resnet20", "cifar-resnet20"), ("resent50", "resnet50"), ("resnet18-v1.5", "-v1.5")],
)
def test_an_unknown_name_gets_the_nearest(name, hint):
    assert hint in refusal("info", name)


def test_option_a_subsamples_and_pads_with_zeros():
    x = torch.arange(32.0).view(1, 2, 4, 4)
    y = ZeroPadding(2, 2)(x)
    assert torch.equal(y[:, 1:3], x[:, :, ::2, ::2])
    assert not y[:, [0, 3]].any()


def test_only_a_residual_block_passes_its_input_on():
    x = torch.rand(2, 16, 8, 8)
    for name, expected in (("cifar-resnet8", x), ("cifar-plain8", torch.zeros_like(x))):
        block = Network(architectures.parse(name), 2).stages[0][0]
        torch.nn.init.zeros_(block.layers[-1].norm.weight)
        assert torch.equal(block(x), expected)


@pytest.mark.parametrize("name", ["cifar-resnet8", "cifar-preact8"])
def test_a_zero_initialised_block_starts_as_its_shortcut(name):
    block = resnetkit.network(name, 2).stages[0][0]
    x = torch.rand(2, 16, 8, 8)
    assert not torch.equal(block(x), x)
    block.zero_init()
    assert torch.equal(block(x), x)


def test_he_initialisation():
    torch.manual_seed(0)
    weight = Network(architectures.parse("cifar-resnet20"), 10).stages[2][1].layers[0].conv.weight
    assert weight.std().item() == pytest.approx((2 / (9 * 64)) ** 0.5, rel=0.02)


@pytest.mark.parametrize(
    "name",
    [
        "cifar-resnet14",
        "cifar-plain8",
        "cifar-resnet8-c",
        "resnet18-a",
        "resnet50",
        "fast-32-32-64",
        "cifar-preact14",
        "cifar-preact11-bottleneck",
        "cifar-highway8",
    ],
)
def test_the_engine_computes_what_the_module_does(name):
    torch.manual_seed(0)
    network = Network(architectures.parse(name), 3)
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            torch.nn.init.uniform_(module.weight, -0.5, 1)
            torch.nn.init.normal_(module.bias, std=0.1)
            module.running_mean.normal_(std=0.1)
    card = Card(architecture=name, classes=("a", "b", "c"), preprocessing=Preprocessing(size=33))
    engine = Engine(Model(card, network.eval()), on_cpu())
    for count in (4, 1, 4):
        pixels = torch.randint(256, (count, 33, 33, 3), dtype=torch.uint8)
        torch.testing.assert_close(
            torch.from_numpy(engine.logits(pixels.numpy())),
            network(Normalize(card.preprocessing)(pixels)),
            atol=1e-4,
            rtol=1e-4,
        )


@pytest.mark.parametrize(
    ("instructions", "precision"),
    [
        ({"avx512_f": True, "avx512_vnni": True}, "fp32"),
        ({"avx512_bf16": True}, "bf16"),
        ({"amx_bf16": True}, "bf16"),
    ],
)
def test_bf16_goes_by_the_processors_instructions(monkeypatch, instructions, precision):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: instructions)
    assert on_cpu("auto").precision == precision
