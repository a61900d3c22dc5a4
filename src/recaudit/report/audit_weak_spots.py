"""Audit survival by probe, gait phase, command and condition."""

import math
from itertools import pairwise

import numpy as np
from matplotlib.projections.polar import PolarAxes
from matplotlib.ticker import PercentFormatter

from recaudit.audit.summary import DIRECTIONS
from recaudit.env.conditions import RANGE_FIELDS
from recaudit.policy.term_config import ClockTerm
from recaudit.report import plots
from recaudit.report.audit_data import AuditData
from recaudit.report.page import Section
from recaudit.report.tables import Table, format_rate

_MAX_COLOUR_MINIMUM = 0.6
"""The colour scale spans at least this value to 1, so that noise gets no strong contrast."""
_PHASE_BINS = 8
_VALUE_BINS = 4
_MAX_PANEL_COLUMNS = 5
_COMMANDS = ("Forward, m/s", "Sideways, m/s", "Yaw, rad/s")


def build_direction_section(audit: AuditData) -> Section:
    """Return the polar map of survival by probe direction and size."""
    title, result, rates = "Survival by probe direction and size", audit.result, audit.by_probe
    if audit.scores.doomed.all():
        return Section(title, ["Every snapshot is doomed. Audit again with a smaller --push."])
    rings = [f"{low:.3g} to {high:.3g} {result.unit}" for low, high in pairwise(audit.ring_edges)]
    fractions = np.array([[rate.share if rate.total else np.nan for rate in row] for row in rates])
    angles = np.linspace(0, 2 * np.pi, len(DIRECTIONS), endpoint=False)

    figure = plots.create_figure(5.2)
    axes = figure.add_subplot(projection="polar")
    assert isinstance(axes, PolarAxes)
    axes.set_theta_zero_location("N")
    axes.grid(False)
    # A mesh has straight edges, so each sector is drawn as many thin ones.
    segments = 12
    edges = np.linspace(0, 2 * np.pi, segments * len(angles) + 1) - angles[1] / 2
    radii = 1 + np.arange(len(rings) + 1)
    vmin = min(np.floor(10 * np.nanmin(fractions)) / 10, _MAX_COLOUR_MINIMUM)
    values = np.repeat(fractions.T, segments, axis=1)
    mesh = axes.pcolormesh(edges, radii, values, cmap="cividis", vmin=vmin, vmax=1)
    axes.vlines(edges[::segments], radii[0], radii[-1], color="white", linewidth=1.5)
    for radius in radii:
        axes.plot(edges, np.full(len(edges), radius), color="white", linewidth=1.5)
    for (sector, ring), fraction in np.ndenumerate(fractions):
        label = "-" if np.isnan(fraction) else f"{fraction:.0%}"
        colour = "white" if fraction < (vmin + 1) / 2 else "black"
        axes.text(sector * angles[1], ring + 1.5, label, ha="center", va="center", color=colour)
    for angle, name in zip(angles, DIRECTIONS, strict=True):
        side = "right" if "left" in name else "left" if "right" in name else "center"
        axes.text(angle, 1.07 * radii[-1], name, ha=side, va="center")
    axes.set(xlim=(0, 2 * np.pi), ylim=(0, radii[-1]), xticks=[], yticks=[], frame_on=False)
    axes.set_title(f"Rings, from the inside: {', '.join(rings)}", fontsize=10, pad=30)
    figure.colorbar(mesh, label="Survival", format=PercentFormatter(1, 0), shrink=0.7, pad=0.1)

    text = [
        "The robot is seen from above, facing up the page. Each cell holds the probes that push it "
        "that way, on snapshots that are not doomed."
    ]
    if weakest := result.weakest_direction:
        rate = format_rate(result.by_direction[weakest])
        text.append(f"Survival is lowest when they push it {weakest}: {rate}.")
    rows = [
        (name, *map(format_rate, (*row, result.by_direction[name])))
        for name, row in zip(DIRECTIONS, rates, strict=True)
    ]
    picture = plots.render_figure("probes", f"Polar map of {title.lower()}", figure)
    table = Table("Surviving branches in each cell", ("Towards", *rings, "All sizes"), rows)
    return Section(title, text, picture, numbers=[table])


def build_phase_section(audit: AuditData) -> Section | None:
    """Return survival by gait phase, or None without a gait clock that runs in some snapshot."""
    description, scores = audit.description, audit.scores
    clock = next((t for t in description.observation.terms if isinstance(t, ClockTerm)), None)
    if clock is None:
        return None
    speed = np.linalg.norm(scores.command[..., :3], axis=-1)
    mask = ~scores.doomed & (speed >= (clock.rest_below or 0))
    if not mask.any():
        return None
    cycles = scores.step * description.timing.control_s * clock.frequency_hz + clock.offsets[0]
    bins = np.floor(np.round(cycles * _PHASE_BINS, 6)) % _PHASE_BINS
    rates = [scores.survival(mask & (bins == index)) for index in range(_PHASE_BINS)]
    edges = np.linspace(0, 1, _PHASE_BINS + 1)

    figure = plots.create_figure(3)
    axes = figure.subplots()
    plots.plot_rates(axes, _get_centres(edges), rates, **plots.get_style(0))
    axes.set(xlim=(0, 1), xticks=edges, xlabel="Gait phase at the probe, cycles", ylabel="Survival")
    rows = list(zip(_format_bins(edges), map(format_rate, rates), strict=True))
    text = f"Phase of the {clock.frequency_hz:.3g} Hz gait clock, on snapshots that are not doomed."
    picture = plots.render_figure("phase", "Survival against gait phase", figure)
    table = Table("Surviving branches in each phase", ("Phase", "Survived"), rows)
    return Section("Survival by gait phase", [text], picture, numbers=[table])


def build_command_section(audit: AuditData) -> Section | None:
    """Return survival by each command that varied, or None."""
    labels = (*_COMMANDS, *audit.description.commands.further_names)
    commands = zip(labels, np.moveaxis(audit.scores.command, -1, 0), strict=True)
    return _build_binned_section(audit, "command", dict(commands), 2)


def build_conditions_section(audit: AuditData) -> Section | None:
    """Return survival by each condition that was sampled from a range, or None."""
    labelled = {
        RANGE_FIELDS[field][0].capitalize() + RANGE_FIELDS[field][1].replace(" ", ", "): values
        for field, values in audit.sampled_conditions.items()
    }
    return _build_binned_section(audit, "condition", labelled, 3)


def _build_binned_section(
    audit: AuditData, subject: str, columns: dict[str, np.ndarray], digits: int
) -> Section | None:
    scores = audit.scores
    varied = {name: values for name, values in columns.items() if np.ptp(values) > 0}
    if not varied:
        return None
    sets = {"All snapshots": True, "Not doomed": ~scores.doomed}
    row_count = math.ceil(len(varied) / _MAX_PANEL_COLUMNS)
    column_count = math.ceil(len(varied) / row_count)
    figure, rows = plots.create_figure(1.1 + 2.2 * row_count), []
    panels = figure.subplots(row_count, column_count, sharey=True, squeeze=False)
    for axes in panels.flat[len(varied) :]:
        axes.remove()
    for axes, (name, values) in zip(panels.flat, varied.items(), strict=False):
        edges = np.linspace(values.min(), values.max(), _VALUE_BINS + 1)
        bins, x, cells = np.digitize(values, edges[1:-1]), _get_centres(edges), []
        for index, (label, mask) in enumerate(sets.items()):
            rates = [scores.survival(mask & (bins == each)) for each in range(_VALUE_BINS)]
            plots.plot_rates(axes, x, rates, label=label, **plots.get_style(index))
            cells.append(map(format_rate, rates))
        axes.set(xlabel=name, xlim=edges[[0, -1]])
        axes.locator_params(axis="x", nbins=4 if column_count < 4 else 2)
        ranges = _format_bins(edges.round(max(digits, math.ceil(-math.log10(edges[1] - edges[0])))))
        rows += [(name, *row) for row in zip(ranges, *cells, strict=True)]
    for axes in panels[:, 0]:
        axes.set_ylabel("Survival")
    plots.add_legend(figure)
    picture = plots.render_figure(f"{subject}s", f"Survival against each {subject} value", figure)
    table = Table("Surviving branches in each range", (subject.capitalize(), "Range", *sets), rows)
    return Section(f"Survival by {subject}", picture=picture, numbers=[table])


def _get_centres(edges: np.ndarray) -> list[float]:
    return [(low + high) / 2 for low, high in pairwise(edges)]


def _format_bins(edges: np.ndarray) -> list[str]:
    return [f"{low:zg} to {high:zg}" for low, high in pairwise(edges)]
