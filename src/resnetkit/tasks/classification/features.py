"""Running a split through a network for its features."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from resnetkit.core.progress import Reporter
from resnetkit.data.dataset import Split
from resnetkit.runtime.group import ProcessGroup
from resnetkit.tasks.classification.engine import Engine
from resnetkit.tasks.classification.predictor import Classifier, Prepared, centres
from resnetkit.tasks.evaluation import AS_ARRAY, run_over
from resnetkit.tasks.predictor import Batch

Rows = Callable[[Engine, np.ndarray], Tensor]  # from a batch of pixels to a row for each image


class Features(NamedTuple):
    split: Split  # the readable images
    values: Tensor  # a row for each, on the CPU
    unreadable: dict[str, str]  # why each of the others cannot be read


def side_by_side(engine: Engine, pixels: np.ndarray) -> Tensor:
    """What each of the heads takes."""
    return torch.cat(engine.features(pixels), 1)


def features_of(
    split: Split,
    classifier: Classifier,
    rows: Rows,
    group: ProcessGroup,
    reporter: Reporter,
    stage: str,
) -> Features:
    def process(batch: Batch[Prepared]) -> list[np.ndarray]:
        assert classifier.engine
        return list(rows(classifier.engine, centres(batch.prepared)).cpu().numpy())

    found = run_over(split, classifier, process, AS_ARRAY, group, reporter, stage)
    return Features(found.split, torch.from_numpy(np.array(found.results)), found.unreadable)
