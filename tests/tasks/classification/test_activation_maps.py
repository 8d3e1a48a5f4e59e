import torch
from helpers import on_cpu

from resnetkit.config.card import Card, Preprocessing
from resnetkit.models.network import Network
from resnetkit.tasks.classification.engine import Engine
from resnetkit.weights.file import Model


def test_the_map_peaks_on_the_evidence():
    """With no residual branches and positive filters, class 0 answers to brightness alone."""
    preprocessing = Preprocessing(size=224, mean=(0, 0, 0))
    card = Card(architecture="resnet18", classes=("bright", "dark"), preprocessing=preprocessing)
    network = Network(card.spec, 2).requires_grad_(False)
    for name, weight in network.named_parameters():
        if name.endswith("conv.weight"):
            weight.fill_(0 if ".layers." in name else 0.01)
    network.head.fc.weight.copy_(torch.tensor([[1.0], [0.0]]))
    pixels = torch.zeros(1, 224, 224, 3, dtype=torch.uint8)
    pixels[0, 60:68, 156:164] = 255
    heat = Engine(Model(card, network), on_cpu()).activation_map(pixels[0].numpy(), 0)
    row, column = divmod(int(heat.argmax()), 224)
    assert row in range(60, 68)
    assert column in range(156, 164)
