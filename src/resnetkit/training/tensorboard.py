"""`train --tensorboard`: a run's curves as TensorBoard's event files."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from resnetkit.core.files import writing
from resnetkit.results import Metric

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter


class TensorBoardLog:
    """Writes metrics to `folder`, with separate curves for each phase.

    Like metrics.jsonl, it starts empty: a resumed run writes its history again, without the steps
    that were lost after the last checkpoint.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._writer: SummaryWriter | None = None
        self._written: set[tuple[str, int]] = set()  # tags and steps

    def add(self, metrics: Iterable[Metric]) -> None:
        """Write the figures of `metrics` that are not written yet."""
        with writing(self.folder):
            for metric in metrics:
                figures = {
                    "loss": metric.loss,
                    "train_error": metric.train_error,
                    "lr": metric.lr,
                    f"{metric.split}_error": metric.error,
                }
                for name, value in figures.items():
                    if value is not None:
                        self._add_point(f"{metric.phase}/{name}", metric.step, value)
            if self._writer:
                self._writer.flush()

    def close(self) -> None:
        if self._writer:
            with writing(self.folder):
                self._writer.close()

    def _add_point(self, tag: str, step: int, value: float) -> None:
        if (tag, step) in self._written:
            return
        if self._writer is None:  # opened this late so that a refused run leaves no folder
            self._writer = self._new_writer()
        self._writer.add_scalar(tag, value, step)
        self._written.add((tag, step))

    def _new_writer(self) -> "SummaryWriter":
        from torch.utils.tensorboard import SummaryWriter

        for earlier_file in self.folder.glob("events.out.tfevents.*"):
            earlier_file.unlink()
        return SummaryWriter(str(self.folder))
