import pytest
import torch
from helpers import model_file

from resnetkit.config.card import Preprocessing


@pytest.fixture(scope="session")
def backbone(tmp_path_factory):
    """Random weights, which tell colours apart. Like ImageNet's, its classes are too many to start with."""
    path = tmp_path_factory.mktemp("backbone") / "model.safetensors"
    with torch.random.fork_rng():
        model_file(path, preprocessing=Preprocessing(size=16), classes=[f"class {number}" for number in range(501)])
    return path
