"""The four kinds of chart, each as inline SVG. They know nothing of fuser."""

import io
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure

_WIDTH_INCHES = 6.6
_LONGEST_LABEL = 44
_PANELS_IN_A_ROW = 4
_STYLE = {
    # Text stays text, which can be searched, and a name with a `$` in it is not mathematics.
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e2e6ec",
    "legend.frameon": False,
    "legend.columnspacing": 1.2,
    "legend.handletextpad": 0.4,
    "figure.constrained_layout.use": True,
}
_styled = matplotlib.rc_context(_STYLE)  # type: ignore[arg-type]


class Series(NamedTuple):
    """How one contender is labelled and drawn."""

    name: str
    colour: str
    marker: str = "o"


class Value(NamedTuple):
    """A figure, with the least and the most that were seen if it was taken more than once."""

    middle: float
    low: float | None = None
    high: float | None = None

    @property
    def error_bar(self) -> list[list[float]]:
        ends = self.low or self.middle, self.high or self.middle
        return [[abs(end - self.middle)] for end in ends]


# For each series, the value in each row that it has one for.
Values = Mapping[Series, Mapping[str, Value]]


@_styled
def dots(values: Values, unit: str, *, line_at: float | None = None) -> Markup:
    """Rows of marks, on a logarithmic scale."""
    rows = _rows(values)
    axes = _axes_of_rows(rows, 0.2 + 0.02 * len(values), unit)
    for number, (series, found) in enumerate(values.items()):
        shift = 0.6 * ((number + 0.5) / len(values) - 0.5)
        for row, value in found.items():
            _mark(axes, series, value.middle, rows.index(row) + shift, xerr=value.error_bar)
    for number in range(0, len(rows), 2):
        axes.axhspan(number - 0.5, number + 0.5, color="#f3f5f8", linewidth=0, zorder=0)
    if line_at:
        axes.axvline(line_at, color="black", linewidth=0.9)
    axes.set_xscale("log")
    _plain_ticks(axes.xaxis)
    return _svg(axes)


@_styled
def bars(values: Values, unit: str) -> Markup:
    """Rows of bars, each with its figure."""
    rows, height = _rows(values), 0.84 / len(values)
    axes = _axes_of_rows(rows, 0.06 + 0.14 * len(values), unit)
    for number, (series, found) in enumerate(values.items()):
        places = [rows.index(row) + (number + 0.5) * height - 0.42 for row in found]
        lengths = [value.middle for value in found.values()]
        drawn = axes.barh(places, lengths, height, color=series.colour, label=series.name)
        axes.bar_label(drawn, map(_figure, lengths), padding=3, fontsize=8)  # type: ignore[arg-type]
    axes.margins(x=0.12)
    axes.locator_params(axis="x", nbins=6, integer=True)
    return _svg(axes)


@_styled
def roofline(
    points: Mapping[str, tuple[float, float]], roofs: Mapping[str, float], bandwidth: float
) -> Markup:
    """Points are (FLOP a byte, TFLOP/s), roofs are TFLOP/s, and the bandwidth is TB/s."""
    axes = Figure((_WIDTH_INCHES, 4.2 + 0.06 * len(points))).subplots()
    across = [x for x, _ in points.values()] + [roof / bandwidth for roof in roofs.values()]
    for (name, roof), style in zip(roofs.items(), ("-", "--", ":"), strict=False):
        corners = np.array([min(across) / 2, roof / bandwidth, max(across) * 2])
        label = f"{name}: {_figure(roof)} TFLOP/s"
        axes.plot(corners, np.minimum(corners * bandwidth, roof), "k" + style, label=label)
    # Names would overlap among the points, so each has a mark of its own.
    for number, (name, point) in enumerate(points.items()):
        _mark(axes, Series(name, f"C{number // 3}", "os^"[number % 3]), *point)
    axes.set(xscale="log", yscale="log", xlabel="FLOP a byte", ylabel="TFLOP/s")
    axes.set_title(f"Copies reach {_figure(bandwidth)} TB/s", loc="left", fontsize=9)
    axes.grid()
    for axis in (axes.xaxis, axes.yaxis):
        _plain_ticks(axis)
    return _svg(axes)


@_styled
def trends(panels: Mapping[str, Values], order: Sequence[str], unit: str) -> Markup:
    """A small chart for each panel, with its rows along the bottom in `order`."""
    count = math.ceil(len(panels) / _PANELS_IN_A_ROW)
    figure = Figure((2 * _WIDTH_INCHES, 1.1 + 1.35 * count))
    for number, (title, values) in enumerate(panels.items()):
        axes = figure.add_subplot(count, _PANELS_IN_A_ROW, number + 1)
        for series, found in values.items():
            line = sorted((order.index(row), value) for row, value in found.items())
            axes.plot([x for x, _ in line], [v.middle for _, v in line], color=series.colour)
            for x, value in line:
                _mark(axes, series, x, value.middle, yerr=value.error_bar)
        axes.set_xticks(range(len(order)), order, rotation=90)
        axes.tick_params(labelbottom=number + _PANELS_IN_A_ROW >= len(panels))
        axes.set(xlim=(-0.5, len(order) - 0.5), ylim=(0, 1.12 * axes.dataLim.y1))
        axes.set_title(title, loc="left", fontsize=9)
        axes.grid(axis="y")
    figure.supylabel(unit, fontsize=9)
    return _svg(*figure.axes)


def _rows(values: Values) -> list[str]:
    return list(dict.fromkeys(row for found in values.values() for row in found))


def _axes_of_rows(rows: list[str], inches_a_row: float, unit: str) -> Axes:
    axes = Figure((_WIDTH_INCHES, 1.1 + inches_a_row * len(rows))).subplots()
    labels = [row[: _LONGEST_LABEL - 1] + "…" if len(row) > _LONGEST_LABEL else row for row in rows]
    axes.set_yticks(range(len(rows)), labels)
    axes.set(ylim=(len(rows) - 0.5, -0.5), xlabel=unit)
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="x")
    return axes


def _mark(axes: Axes, series: Series, x: float, y: float, **bar: Any) -> None:
    name, colour, marker = series
    axes.errorbar(x, y, fmt=marker, color=colour, markersize=4.5, label=name, **bar)


def _plain_ticks(axis: Axis) -> None:
    low, high = axis.get_view_interval()
    steps = (1,) if high / low > 300 else (1, 2, 5) if high / low > 10 else None
    even = ticker.MaxNLocator(10, steps=(1, 2, 5, 10))  # so that a speed-up of 1 has a tick
    axis.set_major_locator(ticker.LogLocator(subs=steps) if steps else even)
    axis.set_major_formatter("{x:,g}")
    axis.set_minor_locator(ticker.NullLocator())


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _svg(*all_axes: Axes) -> Markup:
    figure = all_axes[0].get_figure(root=True)
    assert figure
    pairs = (zip(*axes.get_legend_handles_labels(), strict=True) for axes in all_axes)
    legend = {label: handle for each in pairs for handle, label in each}
    columns = round(figure.get_figwidth() / (0.35 + 0.062 * max(map(len, legend))) - 0.5)
    figure.legend(legend.values(), legend, loc="outside upper right", ncols=max(1, columns))
    text = io.StringIO()
    figure.savefig(
        text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
    )
    return Markup(text.getvalue()[text.getvalue().index("<svg") :])
