"""`load`: a model for a program to predict with."""

from collections.abc import Iterable
from typing import Any

from resnetkit.config.hardware import Hardware
from resnetkit.config.own_functions import Function
from resnetkit.core.files import PathLike
from resnetkit.core.progress import Reporter
from resnetkit.data.inputs import ImageInput, ImageInputs, as_inputs
from resnetkit.results import Prediction
from resnetkit.tasks import registry
from resnetkit.tasks.predictor import DEFAULT_TOP, Member, TestOptions, TorchModel, check_limits
from resnetkit.workflows import loading


class LoadedModel:
    """What `load` returns.

    `module` is the `nn.Module`, in fp32 on the CPU, or None for an export. `predict` runs its own
    copy, which is made at loading.
    """

    def __init__(self, member: Member) -> None:
        model = member.model if isinstance(member, TorchModel) else None
        self.module: Any = model.network if model else None
        if model and member.card.has_own_network:
            self.module = model.network.module
        self.mean_image: Any = model.mean_image if model else None
        self.classes = list(member.card.classes)
        self.preprocessing = member.card.preprocessing
        self._predictor = registry.named(member.card.task).predictor([member], TestOptions())

    def predict(
        self,
        images: ImageInput | Iterable[ImageInput],
        top: int = DEFAULT_TOP,
        min_score: float | None = None,
    ) -> list[Prediction]:
        """Return one prediction for each image. An unreadable file's has an `error`."""
        check_limits(top, min_score)
        inputs = ImageInputs(as_inputs(images), self.preprocessing.windowing)
        return [
            self._predictor.prediction(path, predicted, top, min_score)
            for path, predicted in zip(inputs.names, self._predictor.stream(inputs), strict=True)
        ]


def load(
    model: PathLike,
    *,
    network: Function | None = None,
    device: str | None = None,
    precision: str | None = None,
    threads: int | None = None,
    backend: str | None = None,
) -> LoadedModel:
    """Return a model that predicts on paths, Pillow images, arrays, tensors and files' content."""
    hardware = Hardware.checked(device, precision, threads, backend)
    return LoadedModel(loading.open_member(model, hardware, Reporter(), network=network))
