"""The Matplotlib style, and plotting functions that the pages share."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from recaudit.report.page import Picture
from recaudit.stats import Rate

_COLOURS = ("#0072b2", "#e69f00", "#222222", "#56b4e9", "#d55e00", "#cc79a7")
"""From Okabe and Ito's palette for colour-blind readers."""
BLUE, ORANGE, BLACK, SKY, VERMILION = _COLOURS[:5]
GREY = "#8a9099"
_MARKERS = "os^DvP"
_LINES = ("-", "--", ":", "-.", (0, (6, 1, 1, 1, 1, 1)), (0, (8, 3)))

_STYLE = {
    "figure.dpi": 150,
    "figure.constrained_layout.use": True,
    "figure.constrained_layout.h_pad": 0.08,
    "figure.constrained_layout.w_pad": 0.08,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.titlesize": 11,
    "grid.color": "#e6e9ec",
    "legend.frameon": False,
    "legend.handlelength": 3,
    "text.parse_math": False,  # a policy may be called `$x^$`
}


@contextmanager
def use_style() -> Iterator[None]:
    """Apply the report style instead of the user's Matplotlib settings."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        # A policy name may use glyphs that the font lacks. The HTML text has it in full.
        warnings.filterwarnings("ignore", r"Glyph \d+ .*missing from|Matplotlib currently does not")
        yield


def create_figure(height: float) -> Figure:
    """Return a figure of `height` inches. The width is fixed, so all text has the same size."""
    return Figure(figsize=(9, height))


def render_figure(name: str, alt: str, figure: Figure) -> Picture:
    """Rasterize `figure`."""
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return Picture(name, alt, np.array(canvas.buffer_rgba()))


def get_style(index: int, **overrides: Any) -> dict[str, Any]:
    """Return the style of series `index`. Marker and line vary too, for colour-blind readers."""
    index %= len(_COLOURS)
    style = {"color": _COLOURS[index], "marker": _MARKERS[index], "linestyle": _LINES[index]}
    return {**style, **overrides}


def to_errors(values: Sequence[float], intervals: Sequence[tuple[float, float]]) -> np.ndarray:
    """Convert `intervals` to the distances from `values` that `errorbar` takes."""
    return np.abs(np.reshape(intervals, (-1, 2)).T - np.asarray(values))


def plot_rates(axes: Axes, x: Sequence[float], rates: Sequence[Rate], **style: Any) -> None:
    """Plot `rates` with their intervals on a percent axis. An empty rate leaves a gap."""
    fractions = [rate.share if rate.total else np.nan for rate in rates]
    errors = to_errors(fractions, [rate.interval for rate in rates])
    axes.errorbar(x, fractions, errors, capsize=3, elinewidth=1, markersize=5, **style)
    axes.set_ylim(-0.03, 1.03)
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def plot_rows(
    axes: Axes,
    values: Sequence[float],
    intervals: Sequence[tuple[float, float]],
    first_row: int = 0,
) -> None:
    """Plot fractions with their intervals in percent, one per row from `first_row` on."""
    rows = first_row + np.arange(len(values))
    errors = 100 * to_errors(values, intervals)
    axes.errorbar(100 * np.array(values), rows, xerr=errors, fmt="o", capsize=3, color=BLUE)


def add_legend(figure: Figure, columns: int = 4) -> None:
    """Add the legend of the first axes below the figure."""
    handles, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=columns)
