"""The charts of runs and evaluations, each as an SVG data URL; and the style of all charts."""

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
from resnetkit.results import ClassScore, Confusion, Coverage, Curve, Metric, RocCurve

MAIN_PHASE = "network"  # the phase of training that the curves follow
MATRIX_CLASSES = 25
CURVE_CLASSES = 10
CLASS_NAME_LENGTH = 22
RUN_NAME_LENGTH = 30
NOT_IN_XML = re.compile(r"[\x00-\x1f\ud800-\udfff\ufffe\uffff]")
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
_style_lock = threading.RLock()


# What all charts share


@contextlib.contextmanager
def styled() -> Iterator[None]:
    """Apply `STYLE` in the block, on one thread at a time.

    Matplotlib's settings are process-wide, so two threads that overlapped would leave ours on.
    """
    with _style_lock, matplotlib.rc_context(STYLE):
        yield


def as_svg(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # about glyphs that only the browser needs
        figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None, "Type": None})
    return buffer.getvalue()


def as_percent(axes: Axes) -> None:
    """Label the vertical axis in percent, and draw a grid."""
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.25)


def _panel(height: float = 3) -> tuple[Figure, Axes]:
    figure = Figure((PANEL_WIDTH, height), layout="constrained")
    return figure, figure.subplots()


def _class_label(name: str) -> str:
    """Return the start of a class's name, as a chart can show it."""
    name = NOT_IN_XML.sub("?", name)
    return name if len(name) <= CLASS_NAME_LENGTH else name[: CLASS_NAME_LENGTH - 1] + "…"


def _run_label(name: str) -> str:
    """Return the end of a run's name, which is where runs differ."""
    name = NOT_IN_XML.sub("?", name)
    return name if len(name) <= RUN_NAME_LENGTH else "…" + name[-(RUN_NAME_LENGTH - 1) :]


# Training. `histories` are by the runs' names, and a run has the same colour in both charts.


@styled()
def loss_curves(histories: Mapping[str, Sequence[Metric]]) -> str:
    """Draw the training loss by epoch."""
    figure, axes = _panel()
    for index, history in enumerate(histories.values()):
        metrics = _main_phase(history)
        epochs = [metric.epoch for metric in metrics]
        axes.plot(epochs, [metric.loss for metric in metrics], f"C{index}", linewidth=1)
    axes.set(xlabel="epoch", title="Training loss", ylim=(0, None))
    axes.grid(alpha=0.25)
    return svg_url(as_svg(figure))


@styled()
def error_curves(histories: Mapping[str, Sequence[Metric]], title: str) -> str:
    """Draw the error by epoch: thin for the training images, and bold for held-out ones."""
    figure, axes = _panel()
    lines, legend = [], []
    for index, (name, history) in enumerate(histories.items()):
        colour = f"C{index}"
        prefix = f"{_run_label(name)}: " if len(histories) > 1 else ""
        metrics = _main_phase(history)
        epochs = [metric.epoch for metric in metrics]
        train_errors = [metric.train_error for metric in metrics]
        lines += axes.plot(epochs, train_errors, color=colour, linewidth=1, alpha=0.55)
        legend.append(f"{prefix}training")

        scored = [metric for metric in history if metric.error is not None]
        if scored:
            # The curve starts where an earlier phase ended.
            epochs = [metric.epoch if metric.phase == MAIN_PHASE else 0 for metric in scored]
            errors = [metric.error or 0 for metric in scored]
            lines += axes.plot(epochs, errors, "o-", color=colour, markersize=4)
            legend.append(f"{prefix}{scored[0].split}")
    axes.set(xlabel="epoch", title=title, ylim=(0, None))
    as_percent(axes)
    axes.legend(lines, legend)
    return svg_url(as_svg(figure))


def _main_phase(history: Sequence[Metric]) -> list[Metric]:
    return [metric for metric in history if metric.phase == MAIN_PHASE]


# Evaluations. The tasks' templates call these.


@styled()
def coverage(points: Sequence[Coverage]) -> str:
    """Draw the accuracy against the fraction of the images that are answered."""
    figure, axes = _panel()
    answered = [point.answered for point in points]
    axes.plot(answered, [point.accuracy for point in points], "o-", markersize=4)
    axes.set(xlabel="images answered", ylabel="accuracy on those")
    axes.set_yticks([tick for tick in axes.get_yticks() if 0 <= tick <= 1 + 1e-9])
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    as_percent(axes)
    return svg_url(as_svg(figure))


@styled()
def precision_recall(curves: Sequence[Curve]) -> str:
    """Draw the curves of the weakest classes, and the mean of all."""
    figure, axes = _panel(3.4)
    recalls = np.linspace(0, 1, len(curves[0].precisions))
    lines, legend = [], []
    for curve in sorted(curves, key=lambda curve: sum(curve.precisions))[:CURVE_CLASSES]:
        lines += axes.plot(recalls, curve.precisions, linewidth=1)
        legend.append(_class_label(curve.label))
    lines += axes.plot(recalls, np.mean([curve.precisions for curve in curves], 0), "k--")
    legend.append("(mean of all)")
    axes.set(xlabel="recall", ylabel="precision at IoU 0.5", xlim=(0, 1), ylim=(0, 1.02))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    as_percent(axes)
    axes.legend(lines, legend, loc="lower left")
    return svg_url(as_svg(figure))


@styled()
def roc(curves: Sequence[RocCurve], per_class: Sequence[ClassScore]) -> str:
    """Draw each curve, with a dot at the class's recall and specificity."""
    figure, axes = _panel(3.4)
    figures = {score.label: score for score in per_class}
    lines = []
    for index, curve in enumerate(curves):
        colour, score = f"C{index}", figures[curve.label]
        lines += axes.plot(curve.false_alarm_rates, curve.recalls, colour, linewidth=1)
        axes.plot(1 - (score.specificity or 0), score.recall or 0, f"{colour}o", markersize=4)
    axes.set(xlabel="false alarms (1 - specificity)", ylabel="recall")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    as_percent(axes)
    axes.legend(lines, [_class_label(curve.label) for curve in curves], loc="lower right")
    return svg_url(as_svg(figure))


def matrix_classes(cells: Sequence[Confusion], order: Sequence[str]) -> list[str]:
    """Return the classes that occur or, if too many to read, those of the commonest mistakes."""
    mistakes_first = sorted(cells, key=lambda cell: (cell.label == cell.predicted, -cell.images))
    names = []
    for cell in mistakes_first:
        names += [cell.label, cell.predicted]
    chosen = set(list(dict.fromkeys(names))[:MATRIX_CLASSES])
    return [name for name in order if name in chosen]


@styled()
def confusion(cells: Sequence[Confusion], classes: Sequence[str]) -> str:
    """Draw the counts, shaded by their fraction of the row. Other answers get one more column."""
    positions = {name: position for position, name in enumerate(classes)}
    other = len(classes)
    counts: Counter[tuple[int, int]] = Counter()
    for cell in cells:
        if cell.label in positions:
            counts[positions[cell.label], positions.get(cell.predicted, other)] += cell.images
    row_labels = [_class_label(name or "(background)") for name in classes]
    column_labels = list(row_labels)
    if any(column == other for _, column in counts):
        column_labels.append("(any other)")
    matrix = np.zeros((len(row_labels), len(column_labels)))
    for (row, column), count in counts.items():
        matrix[row, column] = count
    fractions = matrix / matrix.sum(1, keepdims=True).clip(1)

    side = min(9, 2.4 + 0.36 * len(column_labels))  # inches
    figure = Figure((side, side), layout="constrained")
    axes = figure.subplots()
    axes.pcolormesh(fractions**0.5, cmap="Blues", vmin=0, vmax=1.1)
    for (row, column), count in counts.items():
        colour = "white" if fractions[row, column] > 0.45 else "black"
        axes.text(column + 0.5, row + 0.5, str(count), ha="center", va="center", color=colour)
    column_centres = np.arange(len(column_labels)) + 0.5
    axes.set_xticks(column_centres, column_labels, rotation=45, ha="right", rotation_mode="anchor")
    axes.set_yticks(np.arange(len(row_labels)) + 0.5, row_labels)
    axes.set(xlabel="predicted", ylabel="labelled", aspect="equal", ylim=(len(row_labels), 0))
    return svg_url(as_svg(figure))
