"""The charts, each as an SVG data URL. Inside an <img>, nothing in an SVG can run or load."""

import contextlib
import io
import re
import threading
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from resnetkit.reports.templating import svg_url
from resnetkit.results import Confusion, Coverage, Curve, Metric

MAIN_PHASE = "network"
MATRIX_CLASSES, CURVE_CLASSES = 25, 10
PANEL_WIDTH = 4.2  # inches. On a phone of 390 px, text of 9 points is then over 10 px high.
STYLE: Any = {
    "text.parse_math": False,  # a class may be named $x$
    "svg.fonttype": "none",  # the browser has fonts for every script
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
_drawing = threading.RLock()


@contextlib.contextmanager
def styled() -> Iterator[None]:
    """Matplotlib's settings are process-wide. If two threads overlapped here, the second would leave ours in force."""
    with _drawing, matplotlib.rc_context(STYLE):
        yield


def as_svg(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    with warnings.catch_warnings(
        action="ignore"
    ):  # about glyphs that only the browser needs to have
        figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None, "Type": None})
    return buffer.getvalue()


def _short(name: str, length: int = 22) -> str:
    name = re.sub(r"[\x00-\x1f\ud800-\udfff\ufffe\uffff]", "?", name)  # XML cannot hold these
    return name if len(name) <= length else name[: length - 1] + "…"


def as_percent(axes: Axes) -> None:
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.25)


def _panel(height: float = 3) -> tuple[Figure, Axes]:
    figure = Figure((PANEL_WIDTH, height), layout="constrained")
    return figure, figure.subplots()


@styled()
def loss_curves(histories: Mapping[str, Sequence[Metric]]) -> str:
    """Training loss by epoch. Each history has the colour that it has in `error_curves`."""
    figure, axes = _panel()
    for index, whole in enumerate(histories.values()):
        history = _main_phase(whole)
        axes.plot(
            [metric.epoch for metric in history],
            [metric.loss for metric in history],
            f"C{index}",
            linewidth=1,
        )
    axes.set(xlabel="epoch", title="Training loss", ylim=(0, None))
    axes.grid(alpha=0.25)
    return svg_url(as_svg(figure))


@styled()
def error_curves(histories: Mapping[str, Sequence[Metric]], error_name: str) -> str:
    """Error by epoch. Each history has a colour, with training thin and held-out images bold."""
    figure, axes = _panel()
    lines, names = [], []
    for index, (name, whole) in enumerate(histories.items()):
        history = _main_phase(whole)
        colour, epochs = f"C{index}", [metric.epoch for metric in history]
        prefix = f"{_short(name[::-1], 30)[::-1]}: " if len(histories) > 1 else ""
        lines += axes.plot(
            epochs,
            [metric.train_error for metric in history],
            color=colour,
            linewidth=1,
            alpha=0.55,
        )
        names.append(f"{prefix}training")
        scored = [metric for metric in whole if metric.error is not None]
        if scored:
            at = [
                m.epoch if m.phase == MAIN_PHASE else 0 for m in scored
            ]  # it starts where an earlier phase ended
            lines += axes.plot(at, [m.error or 0 for m in scored], "o-", color=colour, markersize=4)
            names.append(f"{prefix}{scored[0].split}")
    axes.set(xlabel="epoch", title=error_name, ylim=(0, None))
    as_percent(axes)
    axes.legend(lines, names)
    return svg_url(as_svg(figure))


def _main_phase(history: Sequence[Metric]) -> list[Metric]:
    return [metric for metric in history if metric.phase == MAIN_PHASE]


@styled()
def coverage(points: Sequence[Coverage]) -> str:
    figure, axes = _panel()
    axes.plot(
        [point.answered for point in points],
        [point.accuracy for point in points],
        "o-",
        markersize=4,
    )
    axes.set(xlabel="images answered", ylabel="accuracy on those")
    axes.set_yticks([tick for tick in axes.get_yticks() if 0 <= tick <= 1 + 1e-9])
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    as_percent(axes)
    return svg_url(as_svg(figure))


@styled()
def precision_recall(all_curves: Sequence[Curve]) -> str:
    """The weakest classes, and the mean of all."""
    figure, axes = _panel(3.4)
    recalls = np.linspace(0, 1, len(all_curves[0].precisions))
    shown = sorted(all_curves, key=lambda curve: sum(curve.precisions))[:CURVE_CLASSES]
    lines = [axes.plot(recalls, curve.precisions, linewidth=1)[0] for curve in shown]
    lines += axes.plot(recalls, np.mean([curve.precisions for curve in all_curves], 0), "k--")
    axes.set(xlabel="recall", ylabel="precision at IoU 0.5", xlim=(0, 1), ylim=(0, 1.02))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    as_percent(axes)
    axes.legend(
        lines, [*(_short(curve.label) for curve in shown), "(mean of all)"], loc="lower left"
    )
    return svg_url(as_svg(figure))


def matrix_classes(cells: Sequence[Confusion], order: Sequence[str]) -> list[str]:
    """All the classes that occur, or if they are too many to read, those of the most frequent mistakes."""
    ranked = sorted(cells, key=lambda cell: (cell.label == cell.predicted, -cell.images))
    chosen = set(
        list(dict.fromkeys(name for cell in ranked for name in (cell.label, cell.predicted)))[
            :MATRIX_CLASSES
        ]
    )
    return [name for name in order if name in chosen]


@styled()
def confusion(cells: Sequence[Confusion], classes: Sequence[str]) -> str:
    """Counts, shaded by their share of the row. Answers outside `classes` go to one more column."""
    position = {name: index for index, name in enumerate(classes)}
    counts: Counter[tuple[int, int]] = Counter()
    for cell in cells:
        if cell.label in position:
            counts[position[cell.label], position.get(cell.predicted, len(classes))] += cell.images
    columns = [*classes, *["(any other)"] * any(column == len(classes) for _, column in counts)]
    matrix = np.zeros((len(classes), len(columns)))
    for place, count in counts.items():
        matrix[place] = count
    shares = matrix / matrix.sum(1, keepdims=True).clip(1)
    side = min(9, 2.4 + 0.36 * len(columns))
    figure = Figure((side, side), layout="constrained")
    axes = figure.subplots()
    axes.pcolormesh(shares**0.5, cmap="Blues", vmin=0, vmax=1.1)
    for (row, column), count in counts.items():
        colour = "white" if shares[row, column] > 0.45 else "black"
        axes.text(column + 0.5, row + 0.5, str(count), ha="center", va="center", color=colour)
    axes.set_xticks(
        np.arange(len(columns)) + 0.5,
        map(_short, columns),
        rotation=45,
        ha="right",
        rotation_mode="anchor",
    )
    axes.set_yticks(np.arange(len(classes)) + 0.5, map(_short, classes))
    axes.set(xlabel="predicted", ylabel="labelled", aspect="equal", ylim=(len(classes), 0))
    return svg_url(as_svg(figure))
