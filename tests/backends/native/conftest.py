import os

import pytest
import torch

from resnetkit.backends.native import library


@pytest.fixture(autouse=True)
def kernels():
    try:
        loaded = library.load("fp32")
    except library.Unavailable as reason:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(reason))
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        yield loaded
