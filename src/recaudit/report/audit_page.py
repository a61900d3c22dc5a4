"""The page of an audit: its verdict, its scores, and the order of its sections."""

from typing import Any

import numpy as np
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from recaudit.audit.summary import compute_histogram_bins
from recaudit.env.protocol import FRAGILE_BELOW
from recaudit.records.audit import UNDISTURBED
from recaudit.report import audit_weak_spots as weak_spots
from recaudit.report import plots
from recaudit.report.audit_data import AuditData
from recaudit.report.audit_fragile import build_fragile_section
from recaudit.report.audit_timing import build_timing_section
from recaudit.report.page import Page, Section, build_provenance
from recaudit.report.tables import CALIBRATION_NOTE, Table, format_headline, format_rate
from recaudit.store.runs import Run

FINDINGS_TITLE = "What the check found"

_MIN_RELIABLE_BRANCHES = 10
_STYLES: dict[str, dict[str, Any]] = {
    "Doomed": {"color": plots.BLACK},
    "Hidden-fragile": {"color": plots.ORANGE, "hatch": "//"},
    "Safe": {"color": plots.BLUE},
}


def build_page(run: Run) -> Page:
    """Return the report page of an audit."""
    audit = AuditData(run)
    result = audit.result
    context = [
        "A snapshot is the robot's state after a push. Each of its branches takes a different second "
        "push, the probe. A hidden-fragile snapshot would walk on unprobed, yet survives fewer than "
        f"{FRAGILE_BELOW:.0%} of its branches.",
        f"Snapshots: {result.snapshots:,}. Branches of each: {result.branches:,}. Pushes and probes are "
        f"{result.pushes}. Intervals are at 95%, with the episode as their unit.",
    ]
    if result.conditions != "nominal":
        context.append(f"Conditions: {result.conditions}. Calibration leaves them out.")
    if len(result.calibrated) == 2:
        context.append(f"{CALIBRATION_NOTE} Compare policies by size, not by mean score.")
    if result.branches < _MIN_RELIABLE_BRANCHES:
        context.append(
            "With so few branches, whether one snapshot counts as hidden-fragile is largely chance. "
            "The mean and the doomed fraction remain valid."
        )
    if count := result.diverged_branches:
        context.append(f"The solver diverged in {count:,} branches. They count as falls.")
    if count := result.fell_unpushed:
        context.append(f"In {count:,} snapshots it fell before any push. They score 0.")
    sections = [
        Section(FINDINGS_TITLE, result.findings) if result.findings else None,
        _build_histogram_section(audit),
        weak_spots.build_direction_section(audit),
        build_timing_section(audit),
        build_fragile_section(audit),
        weak_spots.build_phase_section(audit),
        weak_spots.build_command_section(audit),
        weak_spots.build_conditions_section(audit),
        build_provenance(run, _collect_facts(audit)),
    ]
    fragile = format_rate(result.hidden_fragile)
    verdict = f"{format_headline(result)}; {fragile} of its snapshots are hidden-fragile"
    if result.weakest_is_clear:
        verdict += f", and it falls most when a probe pushes it {result.weakest_direction}"
    title = f"Recoverability audit of {result.policy}"
    return Page(title, f"{verdict}.", context, list(filter(None, sections)))


def _build_histogram_section(audit: AuditData) -> Section:
    result, scores = audit.result, audit.scores
    safe = ~scores.doomed & ~scores.hidden_fragile
    tenth = compute_histogram_bins(scores.survived, result.branches)
    masks = (scores.doomed, scores.hidden_fragile, safe)
    counts = [np.bincount(tenth[mask], minlength=10) for mask in masks]

    figure = plots.create_figure(3.6)
    axes, left = figure.subplots(), np.arange(10) / 10
    bottom = np.zeros(10)
    for (label, style), count in zip(_STYLES.items(), counts, strict=True):
        axes.bar(left, count, 0.1, bottom, align="edge", label=label, edgecolor="white", **style)
        bottom = bottom + count
    axes.axvline(FRAGILE_BELOW, color=plots.GREY, linestyle="--", label=f"Score {FRAGILE_BELOW}")
    axes.set(xlim=(0, 1), xticks=np.arange(11) / 10, ylim=(0, 1.05 * max(result.histogram)))
    axes.set(xlabel="Recoverability: the fraction of branches that do not fall", ylabel="Snapshots")
    axes.yaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    plots.add_legend(figure)

    rates = [
        ("Mean recoverability", result.recoverability, "Branches that do not fall"),
        ("Doomed", result.doomed, "Fall with no probe"),
        ("Hidden-fragile", result.hidden_fragile, f"Walk on, yet score below {FRAGILE_BELOW}"),
        ("Of those, look fine", result.look_fine, "Tilt and height as in undisturbed walking"),
        ("Safe", scores.compute_rate(safe), f"Walk on, and score {FRAGILE_BELOW} or more"),
    ]
    bins = [
        (f"{low:.1f} to {low + 0.1:.1f}", *(f"{count:,}" for count in row))
        for low, *row in zip(left, *counts, strict=True)
    ]
    picture = plots.render_figure("scores", "Histogram of the snapshots' scores", figure)
    table = Table("", (), [(name, format_rate(rate), text) for name, rate, text in rates])
    numbers = Table("Snapshots in each bar", ("Score", *_STYLES), bins)
    return Section("Scores", [], picture, [table], [numbers])


def _collect_facts(audit: AuditData) -> dict[str, str]:
    result, control_s, facts = audit.result, audit.description.timing.control_s, {}
    delays = ("undisturbed" if d == UNDISTURBED else str(d) for d in audit.all_delays.part.delays)
    for name, (low, high) in (("push", result.push), ("probe", result.probe)):
        origin = "calibrated" if name in result.calibrated else "as given"
        facts[name.capitalize()] = f"{low:g} to {high:g} {result.unit}, {origin}"
    facts["Delay"] = f"{', '.join(delays)} (control steps of {control_s:g} s)"
    facts["Horizon"] = f"{audit.directory.run.settings['horizon_s']:g} s"
    if command := audit.directory.run.settings["command"]:
        facts["Command"] = "Forward {:g} m/s, sideways {:g} m/s, yaw {:g} rad/s".format(*command)
    if values := audit.directory.run.settings.get("command_values"):
        facts["Fixed commands"] = ", ".join(f"{name} {value:g}" for name, value in values.items())
    if result.training_snapshots:
        facts["For distill"] = (
            f"{result.training_snapshots:,} more snapshots of one branch each, "
            "left out of the verdict and the scores"
        )
    return facts | {"Engine": f"{result.engine}, {result.seconds:.1f} s"}
