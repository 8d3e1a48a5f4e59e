"""The plots of each study, after the paper's figures."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator

from resnetkit.reports import plots
from resnetkit.reports.plots import as_percent, styled
from resnetkit.results.studies import NetworkResult, StudyResult

TITLES = {"plain": "Plain networks", "resnet": "Residual networks", "highway": "Highway networks"}
ROUND_STEPS = [1, 2, 5, 10]  # between ticks
STACKED_HEIGHT = 3.2  # inches, of each panel
HEADROOM = 1.7  # the axis of errors ends at this multiple of the worst final one, about where the paper's does


@dataclass(frozen=True)
class Plot:
    name: str  # of its file, without the suffix
    title: str
    caption: str
    svg: bytes  # with its panels side by side
    stacked_svg: bytes  # with them above each other, for a narrow screen


Panels = Callable[[int], list[Axes]]  # makes so many panels, which share their vertical scale
Draw = Callable[[Panels, Sequence[NetworkResult]], None]


def of_study(result: StudyResult) -> list[Plot]:
    entries = result.results
    if result.study != "figures":
        drawings: dict[str, Draw] = {
            "degradation": _by_kind,
            "responses": _responses,
            "gradients": _gradients,
        }
        return [_plot(result.study, "", drawings.get(result.study, _together), entries)]
    plain = [entry for entry in entries if entry.kind == "plain"]
    return [
        _plot("figure-1", "Figure 1: plain networks, by depth", _together, plain),
        _plot("figure-6", "Figure 6: plain and residual networks, by depth", _by_kind, entries),
        _plot("figure-7", "Figure 7: the response of each layer", _responses, entries),
    ]


def _plot(name: str, title: str, draw: Draw, entries: Sequence[NetworkResult]) -> Plot:
    return Plot(
        name,
        title,
        CAPTIONS[draw],
        _svg(draw, entries, stacked=False),
        _svg(draw, entries, stacked=True),
    )


@styled()
def _svg(draw: Draw, entries: Sequence[NetworkResult], stacked: bool) -> bytes:
    figure = Figure((9.5, 3.6), layout="constrained", facecolor="white")

    def panels(count: int) -> list[Axes]:
        if stacked:
            figure.set_size_inches(plots.PANEL_WIDTH, STACKED_HEIGHT * count)
        rows, columns = (count, 1) if stacked else (1, count)
        return list(figure.subplots(rows, columns, sharey=True, squeeze=False).flat)

    draw(panels, entries)
    for axes in figure.axes:
        axes.xaxis.set(
            major_locator=MaxNLocator(7, integer=True, steps=ROUND_STEPS),
            major_formatter="{x:,.0f}",
        )
        axes.grid(alpha=0.25)
    return plots.as_svg(figure)


def _colour(entry: NetworkResult, entries: Sequence[NetworkResult]) -> str:
    return f"C{sorted({other.depth for other in entries}).index(entry.depth)}"


def _training(axes: Axes, entry: NetworkResult, colour: str, label: str | None = None) -> None:
    steps, errors = zip(*((point.step, point.train_error) for point in entry.curve), strict=True)
    axes.plot(steps, errors, color=colour, linewidth=0.9, alpha=1 if label else 0.6, label=label)


def _held_out(axes: Axes, entry: NetworkResult, colour: str) -> None:
    scored = [point for point in entry.curve if point.error is not None]
    steps, errors = [point.step for point in scored], [point.error or 0 for point in scored]
    axes.plot(
        steps,
        errors,
        "o-",
        color=colour,
        linewidth=2,
        markersize=4,
        label=f"{entry.model}: {entry.error:.2%}",
    )


def _published(axes: Axes, entry: NetworkResult, colour: str) -> None:
    if entry.paper_error:
        label = f"in the paper: {entry.paper_error:.2%}"
        axes.axhline(entry.paper_error, color=colour, linestyle=":", linewidth=1.2, label=label)


def _scale_errors(axes: Axes, entries: Sequence[NetworkResult]) -> None:
    """The first steps of a long run are cut off, since beside them the final errors could not be told apart."""
    worst = max(
        max(entry.error, entry.train_error, entry.paper_error or 0, 0.05) for entry in entries
    )
    axes.set_ylim(0, min(axes.get_ylim()[1], HEADROOM * worst))
    axes.yaxis.set_major_locator(MaxNLocator(6, steps=ROUND_STEPS))
    as_percent(axes)


def _by_kind(panels: Panels, entries: Sequence[NetworkResult]) -> None:
    """Figures 4 and 6: a panel for each kind of network, and a colour for each depth."""
    kinds = list(dict.fromkeys(entry.kind for entry in entries))
    all_axes = panels(len(kinds))
    for kind, axes in zip(kinds, all_axes, strict=True):
        for entry in (entry for entry in entries if entry.kind == kind):
            for draw in (_training, _held_out, _published):
                draw(axes, entry, _colour(entry, entries))
        axes.set(title=TITLES[kind], xlabel="step")
        axes.legend()
    all_axes[0].set(ylabel=f"error (thin: training; bold: {entries[0].split})")
    _scale_errors(all_axes[0], entries)


def _together(panels: Panels, entries: Sequence[NetworkResult]) -> None:
    """Figure 1: a panel for each error, and a colour for each network."""
    training, held_out = panels(2)
    held_out.sharex(training)
    for index, entry in enumerate(entries):
        _training(training, entry, f"C{index}", f"{entry.model}: {entry.train_error:.2%}")
        _held_out(held_out, entry, f"C{index}")
    training.set(title="Training error", xlabel="step")
    held_out.set(title=f"Held-out error ({entries[0].split})", xlabel="step")
    _scale_errors(training, entries)
    training.legend()
    held_out.legend()


def _by_layer(
    axes: Axes, values: Sequence[float], entry: NetworkResult, entries: Sequence[NetworkResult]
) -> None:
    style = {"plain": "--", "resnet": "-"}.get(entry.kind, ":")
    axes.plot(
        range(1, len(values) + 1), values, style, color=_colour(entry, entries), label=entry.model
    )


def _logarithmic(axes: Axes, ticks: Sequence[float]) -> None:
    axes.set_yscale("log")
    axes.yaxis.set(
        major_locator=LogLocator(subs=ticks, numticks=20),
        major_formatter="{x:g}",
        minor_formatter="",
    )


def _responses(panels: Panels, entries: Sequence[NetworkResult]) -> None:
    in_order, ranked = panels(2)
    for entry in entries:
        _by_layer(in_order, entry.responses or (), entry, entries)
        _by_layer(ranked, sorted(entry.responses or (), reverse=True), entry, entries)
    in_order.set(title="In order", xlabel="3x3 layer", ylabel="standard deviation of the response")
    _logarithmic(in_order, (1, 1.5, 2, 3, 5, 7))
    ranked.set(title="Sorted", xlabel="rank")
    ranked.legend()


def _gradients(panels: Panels, entries: Sequence[NetworkResult]) -> None:
    before, after = panels(2)
    for entry in entries:
        _by_layer(before, entry.initial_gradients or (), entry, entries)
        _by_layer(after, entry.gradients or (), entry, entries)
    before.set(title="At the start", xlabel="layer, from the input", ylabel="norm of the gradient")
    _logarithmic(before, (1, 3))
    after.set(title="After training", xlabel="layer, from the input")
    after.legend()


ERROR_CAPTION = (
    "Held-out error is measured only at the dots. Errors far above the final ones are off the top."
)
CAPTIONS: dict[Draw, str] = {
    _together: ERROR_CAPTION,
    _by_kind: f"Thin lines are training error, and bold ones held-out error, which the legend gives. {ERROR_CAPTION}",
    _responses: "A response is a 3x3 layer's output, after BatchNorm and before the ReLU or addition. The scale is "
    "logarithmic. The verdicts compare means over the layers, and need not hold for each layer.",
    _gradients: "The scale is logarithmic.",
}
