"""The plots of each study, after the paper's figures."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator

from resnetkit.reports import plots
from resnetkit.results.studies import NetworkResult, StudyResult

KIND_TITLES = {
    "plain": "Plain networks",
    "resnet": "Residual networks",
    "highway": "Highway networks",
    "own": "Your own",
}
KIND_LINES = {"plain": "--", "resnet": "-"}  # any other kind is dotted
ROUND_STEPS = [1, 2, 5, 10]  # between ticks
WIDE_SIZE = (9.5, 3.6)  # inches, of a figure with its panels side by side
STACKED_HEIGHT = 3.2  # inches, of each panel when they are above each other
HEADROOM = 1.7  # the axis ends at this multiple of the worst final error, as about in the paper

Networks = Sequence[NetworkResult]


@dataclass(frozen=True)
class Plot:
    """One figure of a study, drawn for wide screens and for narrow ones."""

    name: str  # of its file, without the suffix
    title: str
    caption: str
    svg: bytes  # with its panels side by side
    stacked_svg: bytes  # with them above each other


@dataclass(frozen=True)
class _Canvas:
    """An empty figure, which a chart divides into panels."""

    figure: Figure
    stacked: bool

    def panels(self, count: int) -> list[Axes]:
        """Return so many new panels, which share their vertical scale."""
        rows, columns = 1, count
        if self.stacked:
            rows, columns = count, 1
            self.figure.set_size_inches(plots.PANEL_WIDTH, STACKED_HEIGHT * count)
        return list(self.figure.subplots(rows, columns, sharey=True, squeeze=False).flat)


@dataclass(frozen=True)
class _Chart:
    """One way to plot a study's networks."""

    draw: Callable[[_Canvas, Networks], None]
    caption: str

    def plot(self, name: str, title: str, networks: Networks) -> Plot:
        wide = self._svg(networks, stacked=False)
        return Plot(name, title, self.caption, wide, self._svg(networks, stacked=True))

    @plots.styled()
    def _svg(self, networks: Networks, stacked: bool) -> bytes:
        figure = Figure(WIDE_SIZE, layout="constrained", facecolor="white")
        self.draw(_Canvas(figure, stacked), networks)
        for axes in figure.axes:
            axes.xaxis.set_major_locator(MaxNLocator(7, integer=True, steps=ROUND_STEPS))
            axes.xaxis.set_major_formatter("{x:,.0f}")
            axes.grid(alpha=0.25)
        return plots.as_svg(figure)


def of_study(result: StudyResult) -> list[Plot]:
    """Return a study's plots: one for most, and three for `figures`."""
    networks = result.results
    if result.study != "figures":
        return [STUDY_CHARTS.get(result.study, ERRORS).plot(result.study, "", networks)]
    plain = [network for network in networks if network.kind == "plain"]
    with_responses = [network for network in networks if network.responses]
    return [
        ERRORS.plot("figure-1", "Figure 1: plain networks, by depth", plain),
        ERRORS_BY_KIND.plot(
            "figure-6", "Figure 6: plain and residual networks, by depth", networks
        ),
        RESPONSES.plot("figure-7", "Figure 7: the response of each layer", with_responses),
    ]


def _depth_colour(network: NetworkResult, networks: Networks) -> str:
    depths = sorted({other.depth for other in networks})
    return f"C{depths.index(network.depth)}"


# Errors by step


def _draw_errors(canvas: _Canvas, networks: Networks) -> None:
    """Draw figure 1: a panel each for training and held-out error, and a colour for a network."""
    training, held_out = canvas.panels(2)
    held_out.sharex(training)
    for index, network in enumerate(networks):
        label = f"{network.model}: {network.train_error:.2%}"
        _training_curve(training, network, f"C{index}", label)
        _held_out_curve(held_out, network, f"C{index}")
    training.set(title="Training error", xlabel="step")
    held_out.set(title=f"Held-out error ({networks[0].split})", xlabel="step")
    _scale_errors(training, networks)
    training.legend()
    held_out.legend()


def _draw_errors_by_kind(canvas: _Canvas, networks: Networks) -> None:
    """Draw figures 4 and 6: a panel for each kind of network, and a colour for each depth."""
    kinds = list(dict.fromkeys(network.kind for network in networks))
    panels = dict(zip(kinds, canvas.panels(len(kinds)), strict=True))
    for network in networks:
        axes, colour = panels[network.kind], _depth_colour(network, networks)
        _training_curve(axes, network, colour)
        _held_out_curve(axes, network, colour)
        if network.paper_error:
            label = f"in the paper: {network.paper_error:.2%}"
            axes.axhline(network.paper_error, color=colour, ls=":", linewidth=1.2, label=label)
    for kind, axes in panels.items():
        axes.set(title=KIND_TITLES[kind], xlabel="step")
        axes.legend()
    first_panel = panels[kinds[0]]
    first_panel.set(ylabel=f"error (thin: training; bold: {networks[0].split})")
    _scale_errors(first_panel, networks)


def _training_curve(
    axes: Axes, network: NetworkResult, colour: str, label: str | None = None
) -> None:
    steps = [point.step for point in network.curve]
    errors = [point.train_error for point in network.curve]
    axes.plot(steps, errors, color=colour, linewidth=0.9, alpha=1 if label else 0.6, label=label)


def _held_out_curve(axes: Axes, network: NetworkResult, colour: str) -> None:
    scored = [point for point in network.curve if point.error is not None]
    steps = [point.step for point in scored]
    errors = [point.error or 0 for point in scored]
    label = f"{network.model}: {network.error:.2%}"
    axes.plot(steps, errors, "o-", color=colour, linewidth=2, markersize=4, label=label)


def _scale_errors(axes: Axes, networks: Networks) -> None:
    """Cut off the high errors of the first steps, beside which the final ones would look alike."""
    worst = 0.05
    for network in networks:
        worst = max(worst, network.error, network.train_error, network.paper_error or 0)
    _, top = axes.get_ylim()
    axes.set_ylim(0, min(top, HEADROOM * worst))
    axes.yaxis.set_major_locator(MaxNLocator(6, steps=ROUND_STEPS))
    plots.as_percent(axes)


# Responses and gradients by layer


def _draw_responses(canvas: _Canvas, networks: Networks) -> None:
    """Draw figure 7: each layer's response, in the layers' order and from the largest down."""
    in_order, ranked = canvas.panels(2)
    for network in networks:
        responses = network.responses or []
        _layer_curve(in_order, responses, network, networks)
        _layer_curve(ranked, sorted(responses, reverse=True), network, networks)
    in_order.set(title="In order", xlabel="3x3 layer", ylabel="standard deviation of the response")
    _log_scale(in_order, ticks=(1, 1.5, 2, 3, 5, 7))
    ranked.set(title="Sorted", xlabel="rank")
    ranked.legend()


def _draw_gradients(canvas: _Canvas, networks: Networks) -> None:
    """Draw the norm of each layer's gradient, before and after training."""
    before, after = canvas.panels(2)
    for network in networks:
        _layer_curve(before, network.initial_gradients or [], network, networks)
        _layer_curve(after, network.gradients or [], network, networks)
    before.set(title="At the start", xlabel="layer, from the input", ylabel="norm of the gradient")
    _log_scale(before, ticks=(1, 3))
    after.set(title="After training", xlabel="layer, from the input")
    after.legend()


def _layer_curve(
    axes: Axes, values: Sequence[float], network: NetworkResult, networks: Networks
) -> None:
    layers = range(1, len(values) + 1)
    colour = _depth_colour(network, networks)
    line = KIND_LINES.get(network.kind, ":")
    axes.plot(layers, values, line, color=colour, label=network.model)


def _log_scale(axes: Axes, ticks: Sequence[float]) -> None:
    """Make the vertical axis logarithmic, with these `ticks` in each decade."""
    axes.set_yscale("log")
    axes.yaxis.set_major_locator(LogLocator(subs=ticks, numticks=20))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter("")


ERRORS = _Chart(
    _draw_errors,
    "Held-out error is measured only at the dots. Errors far above the final ones are off the top.",
)
ERRORS_BY_KIND = _Chart(
    _draw_errors_by_kind,
    "Thin lines are training error, and bold ones held-out error, which the legend gives. "
    + ERRORS.caption,
)
RESPONSES = _Chart(
    _draw_responses,
    "A response is a 3x3 layer's output, after BatchNorm and before the ReLU or addition. The "
    "scale is logarithmic. The verdicts compare means over the layers, and need not hold for each "
    "layer.",
)
GRADIENTS = _Chart(_draw_gradients, "The scale is logarithmic.")
STUDY_CHARTS = {"degradation": ERRORS_BY_KIND, "responses": RESPONSES, "gradients": GRADIENTS}
