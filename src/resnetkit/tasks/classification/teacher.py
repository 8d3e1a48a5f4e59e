"""The teacher of a distillation.

It scores the very image that the student sees, mixed and distorted as it is. That is function
matching (Beyer et al., arXiv 2106.05237). It also scores whole photos that have no labels.
"""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from resnetkit.core.errors import ResnetkitError, listing
from resnetkit.core.progress import Reporter
from resnetkit.data import classes as class_names
from resnetkit.data.dataset import Split
from resnetkit.data.transforms.normalize import Normalize
from resnetkit.runtime import Runtime
from resnetkit.tasks import continuing
from resnetkit.tasks.classification.engine import Engine
from resnetkit.tasks.classification.evaluator import split_logits
from resnetkit.tasks.classification.predictor import Classifier, ExportRunner, Runner
from resnetkit.tasks.classification.schemes import LabelScheme
from resnetkit.tasks.predictor import Member, TorchModel
from resnetkit.weights import file


class Teacher:
    """The classifier or export `member`, which the user named `model`, for a student of `task`."""

    def __init__(self, model: str, member: Member, task: str, runtime: Runtime) -> None:
        if member.card.task != task:
            raise ResnetkitError(
                f"The teacher's task is {member.card.task}, and this data's is {task}. "
                "Give another teacher."
            )
        self.card = member.card
        self.runtime = runtime
        self.learnt = continuing.learnt_by(model, member.card)  # its training images' digests
        self.runner: Runner
        if isinstance(member, TorchModel):
            self.digest = file.digest(member.model)
            self.runner = Engine(member.model, member.runtime)
        else:
            self.digest = hashlib.sha256(Path(model).read_bytes()).hexdigest()
            self.runner = ExportRunner(member)

    def columns(self, classes: Sequence[str]) -> list[int]:
        """Return where the teacher has each of the student's classes, or refuse if it lacks one."""
        missing = class_names.missing(classes, self.card.classes)
        if missing:
            raise ResnetkitError(
                f"The teacher does not know {listing(missing)}; it has "
                f"{listing(self.card.classes)}. Fine-tune it on this data first, with "
                "`resnet train DATA --model TEACHER`, and give that run as --teacher."
            )
        return class_names.match(classes, self.card.classes)

    def scores(
        self, photos: Split, scheme: LabelScheme, classes: Sequence[str], reporter: Reporter
    ) -> np.ndarray:
        """Return calibrated scores (N, classes) for whole photos, and 0 for an unreadable one."""
        classifier, group = Classifier(scheme, [self.runner]), self.runtime.group
        read = split_logits(photos, classifier, group, reporter, "asking the teacher")
        logits = np.array(read.results)[:, self.columns(classes)]
        scores = np.zeros((len(photos), len(classes)), np.float32)
        scores[photos.among(read.split.names)] = scheme.scores(self.card, logits)
        return scores

    def logits(self, inputs: Tensor, student: Normalize) -> Tensor:
        """Return calibrated logits for `inputs` (N, 3, H, W), which `student` has normalised."""
        student_size = len(student.std)  # which early steps may train below
        pixels = student.undo(_resize(inputs, student_size))  # (N, H, W, 3), from 0 to 255
        images = _resize(pixels.permute(0, 3, 1, 2), self.card.preprocessing.size)
        logits = self.runner.logits(images.permute(0, 2, 3, 1).cpu().numpy())
        return self.runtime.send(logits) / self.card.temperature


def _resize(images: Tensor, side: int) -> Tensor:
    if images.shape[2] == side:
        return images
    return F.interpolate(images, side, mode="bilinear", antialias=True)
