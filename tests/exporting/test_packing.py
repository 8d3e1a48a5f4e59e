"""int8 for a network whose pooling has weights."""

from types import SimpleNamespace

import numpy as np
import onnx
import torch
from torch import nn

from resnetkit.backends.onnx import session
from resnetkit.core.progress import Reporter
from resnetkit.exporting import graph, quantising
from resnetkit.models.attention_pool import AttentionPool
from resnetkit.tasks.exportable import Signature


def test_attention_is_stored_in_8_bits_and_computed_in_floating_point(monkeypatch):
    monkeypatch.setattr(quantising, "MIN_PACKED_VALUES", 256 * 256)
    torch.manual_seed(0)
    module = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 256, 1), nn.ReLU(), AttentionPool(256)
    ).eval()
    inputs = torch.randn(8, 3, 6, 6)
    signature = Signature(inputs, "inputs", ["features"], {0: "batch"})
    proto = graph.trace(SimpleNamespace(module=module, signature=signature))
    quantiser = quantising.Quantiser(proto, inputs.numpy(), lambda _: 0, 1, Reporter())
    packed = next(quantiser.graphs()).proto
    onnx.checker.check_model(packed)
    assert packed.ByteSize() < 0.35 * proto.ByteSize()
    assert (
        sum(node.op_type == "QuantizeLinear" for node in packed.graph.node) <= 4
    )  # around the second convolution
    (own,) = session(packed.SerializeToString(), 1).run(None, {"inputs": inputs.numpy()})
    expected = module(inputs).detach().numpy()
    assert 0 < np.linalg.norm(own - expected) < 0.02 * np.linalg.norm(expected)
