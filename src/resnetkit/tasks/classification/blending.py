"""How much the intermediate head counts beside the last layer, from the validation images."""

import numpy as np
import torch

from resnetkit.models.network import Network
from resnetkit.tasks.classification.losses import Criterion

EVEN = 0.5
SHARES = np.linspace(0.05, 0.95, 10)
SCALES = np.geomspace(
    0.25, 4, 9
)  # a blend is not yet calibrated, so each is tried at several temperatures
MOST_LOGITS = 500_000


def fitted_share(criterion: Criterion, logits: np.ndarray, labels: np.ndarray) -> float:
    """The intermediate head's share, from each image's logits (N, 2, classes) by the last layer and by that head.

    It is the mean of the candidates, weighted by their likelihood. So few images leave it near a half, where the best
    single candidate would be an accident.
    """
    if logits.shape[1] == 1 or not len(logits):
        return EVEN
    stride = -(-logits[:, 0].size // MOST_LOGITS)
    logits, targets = logits[::stride], torch.from_numpy(labels[::stride])
    losses = [
        [
            criterion.loss(torch.from_numpy(blended(logits, share)) * scale, targets, 0).sum()
            for scale in SCALES
        ]
        for share in SHARES.tolist()
    ]
    return float((-torch.tensor(losses).nan_to_num()).logsumexp(1).softmax(0).numpy() @ SHARES)


def blended(logits: np.ndarray, share: float) -> np.ndarray:
    """From (N, heads, classes) to (N, classes). A lone head has the whole share."""
    return (
        logits[:, 0] if logits.shape[1] == 1 else (1 - share) * logits[:, 0] + share * logits[:, 1]
    )


@torch.no_grad()
def apply(network: Network, share: float) -> None:
    """Scale the two heads in place, so that the sum of their logits is the blend."""
    if network.intermediate:
        for head, factor in ((network.head, 1 - share), (network.intermediate, share)):
            for parameter in head.fc.parameters():
                parameter.mul_(factor)
