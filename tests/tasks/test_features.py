"""A frozen network's features, against plain PyTorch."""

import numpy as np
import pytest
import torch
from helpers import on_cpu, picture

from resnetkit.config.card import Card, Preprocessing
from resnetkit.core.progress import Reporter
from resnetkit.data.dataset import Split
from resnetkit.models.network import Network
from resnetkit.results.runs import Run
from resnetkit.tasks.features import FeatureCache, FeatureExtractor, read_features, read_logits
from resnetkit.training.checkpoints import Checkpoints
from resnetkit.weights.file import Model

PIXELS = np.stack([picture(seed, seed, (24, 24)) for seed in range(5)])
SPLIT = Split.of_pixels("train", PIXELS, np.zeros(5))
IMAGES = torch.from_numpy(PIXELS).permute(0, 3, 1, 2) / 255


def random_model(intermediate_head):
    preprocessing = Preprocessing(size=24, mean=(0, 0, 0), std=(1, 1, 1))
    card = Card(architecture="cifar-resnet8", classes=("a", "b"), preprocessing=preprocessing)
    return Model(card, Network(card.spec, 2, intermediate_head).eval().requires_grad_(False))


def test_the_earlier_stages_need_no_head_and_no_random_numbers():
    model = random_model(intermediate_head=False)
    network, random_state = model.network, torch.get_rng_state()
    extractor = FeatureExtractor(model, on_cpu(), earlier_stages=True)
    features = read_features(extractor, SPLIT, Reporter(), "features").features
    assert torch.equal(torch.get_rng_state(), random_state)
    second_stage = network.stages[:2](network.stem(IMAGES))
    expected = second_stage.mean((2, 3)), second_stage.amax((2, 3))
    torch.testing.assert_close(features.of_earlier_stage(-1), expected)
    torch.testing.assert_close(features.last, network.features(IMAGES).mean((2, 3)))


@pytest.mark.parametrize("intermediate_head", [False, True])
def test_the_heads_logits_add_up_to_the_networks(intermediate_head):
    model = random_model(intermediate_head)
    outputs = read_logits(FeatureExtractor(model, on_cpu()), SPLIT, Reporter(), "logits")
    assert outputs.logits.shape == (5, 2 if intermediate_head else 1, 2)
    torch.testing.assert_close(outputs.logits.sum(1), model.network(IMAGES))


def test_cached_features_are_not_computed_again(tmp_path):
    cache = FeatureCache(Checkpoints(Run(tmp_path), on_cpu()), "features")
    extractor = FeatureExtractor(random_model(intermediate_head=True), on_cpu())
    first = read_features(extractor, SPLIT, Reporter(), "features", cache, half=True)
    events = []
    again = read_features(extractor, SPLIT, Reporter(events.append), "features", cache, half=True)
    assert events == []
    assert again.features.last.dtype == torch.half
    assert torch.equal(again.features.of_all_stages(), first.features.of_all_stages())
