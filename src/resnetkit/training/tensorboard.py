"""`train --tensorboard`: a run's curves as TensorBoard's event files."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from resnetkit.core.files import writing
from resnetkit.results import Metric

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter


class TensorBoardLog:
    """Starts from nothing, like metrics.jsonl: a resumed run replays its history, without the steps that were lost."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._writer: SummaryWriter | None = (
            None  # made at the first point, so that a refused run leaves no folder
        )
        self._written: set[tuple[str, int]] = set()

    def add(self, metrics: Iterable[Metric]) -> None:
        """Write the figures of `metrics` that are not written yet. Each phase has curves of its own."""
        with writing(self.folder):
            for metric in metrics:
                figures = {"loss": metric.loss, "train_error": metric.train_error, "lr": metric.lr}
                for name, value in (figures | {f"{metric.split}_error": metric.error}).items():
                    if (
                        value is not None
                        and (point := (f"{metric.phase}/{name}", metric.step)) not in self._written
                    ):
                        self._written.add(point)
                        self._opened().add_scalar(point[0], value, metric.step)
            if self._writer:
                self._writer.flush()

    def close(self) -> None:
        if self._writer:
            with writing(self.folder):
                self._writer.close()

    def _opened(self) -> "SummaryWriter":
        if not self._writer:
            from torch.utils.tensorboard import SummaryWriter

            for earlier in self.folder.glob("events.out.tfevents.*"):
                earlier.unlink()
            self._writer = SummaryWriter(str(self.folder))
        return self._writer
