"""Distillation as function matching: the teacher scores the very image that the student sees, mixed and distorted
as it is (Beyer et al., arXiv 2106.05237)."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import torch.nn.functional as F
from torch import Tensor

from resnetkit.core.errors import ResnetkitError, listing
from resnetkit.data import classes as class_names
from resnetkit.data.transforms.normalize import Normalize
from resnetkit.runtime import Runtime
from resnetkit.tasks import continuing
from resnetkit.tasks.classification.predictor import runner
from resnetkit.tasks.predictor import Member, TorchModel
from resnetkit.weights import file


class Teacher:
    def __init__(self, model: str, member: Member, task: str, runtime: Runtime) -> None:
        if member.card.task != task:
            raise ResnetkitError(
                f"The teacher's task is {member.card.task}, and this data's is {task}. Give another teacher."
            )
        if isinstance(member, TorchModel):
            self.digest = file.digest(member.model)
        else:
            self.digest = hashlib.sha256(Path(model).read_bytes()).hexdigest()
        self.card, self.runner, self.runtime = member.card, runner(member), runtime
        self.learnt = continuing.learnt_by(model, member.card)

    def columns(self, classes: Sequence[str]) -> list[int]:
        """The position of each of the student's classes among the teacher's."""
        positions = class_names.match(classes, self.card.classes)
        if missing := class_names.missing(classes, self.card.classes):
            raise ResnetkitError(
                f"The teacher does not know {listing(missing)}; it has {listing(self.card.classes)}. Fine-tune it on "
                "this data first, with `resnet train DATA --model TEACHER`, and give that run as --teacher."
            )
        return positions

    def logits(self, inputs: Tensor, student: Normalize) -> Tensor:
        """Calibrated logits for the `student`'s normalised inputs, brought to the teacher's own size and scale."""
        pixels = student.undo(_resized(inputs, len(student.std)))
        pixels = _resized(pixels.permute(0, 3, 1, 2), self.card.preprocessing.size).permute(
            0, 2, 3, 1
        )
        return self.runtime.send(self.runner.logits(pixels.cpu().numpy())) / self.card.temperature


def _resized(images: Tensor, side: int) -> Tensor:
    return (
        images
        if images.shape[2] == side
        else F.interpolate(images, side, mode="bilinear", antialias=True)
    )
