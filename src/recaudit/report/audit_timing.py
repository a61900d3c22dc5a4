"""Recoverability against the time since the push."""

from typing import NamedTuple

from recaudit.records.audit import UNDISTURBED
from recaudit.report import plots
from recaudit.report.audit_data import AuditData, Scores
from recaudit.report.page import Section
from recaudit.report.tables import Table, format_rate
from recaudit.stats import Rate

_TITLE = "Recoverability against time since the push"
_SERIES = ("Recoverability, all snapshots", "Recoverability, not doomed", "Robots already down")
_SUGGESTED_DELAYS = (UNDISTURBED, 1, 5, 10, 15, 25, 35, 50, 75)
_MIN_EPISODES = 100
_SCORE_TOLERANCE = 0.05
"""A score within this distance of the undisturbed score counts as recovered."""


class DelayRates(NamedTuple):
    """The rates of the snapshots at one delay."""

    overall: Rate
    not_doomed: Rate
    fallen: Rate


def build_timing_section(audit: AuditData) -> Section:
    """Return the figure of score against delay, or the command that measures several delays."""
    scores, text = audit.all_delays, []
    if len(set(scores.part.delays) - {UNDISTURBED}) < 2:
        if audit.training is None:
            advice = "This figure needs several delays. This command runs them at the same sizes:"
            return Section(_TITLE, [advice], command=_format_delay_command(audit))
        scores, source = _select_matching_episodes(audit, audit.training)
        text.append(source)
    control_s = audit.description.timing.control_s
    by_delay = {}
    for index, delay in enumerate(scores.part.delays):
        column = scores.select_rows(delays=[index])
        fallen = column.compute_rate(column.fallen)
        by_delay[delay] = DelayRates(column.survival(), column.survival(~column.doomed), fallen)
    before = by_delay.pop(UNDISTURBED, None)
    by_time = {delay * control_s: entry for delay, entry in by_delay.items()}

    figure = plots.create_figure(3.9)
    axes = figure.subplots()
    for index, label in enumerate(_SERIES):
        rates = [entry[index] for entry in by_time.values()]
        plots.plot_rates(axes, list(by_time), rates, label=label, **plots.get_style(index))
    rows = [(f"{d * control_s:.3g} s, step {d}", *map(format_rate, m)) for d, m in by_delay.items()]
    if before is not None:
        label = "Recoverability before the push"
        axes.axhspan(*before.overall.interval, color=plots.GREY, alpha=0.3, lw=0)
        axes.axhline(before.overall.share, color=plots.GREY, label=label)
        rows.insert(0, ("Before the push", *map(format_rate, before)))
    axes.set(xlabel="Time since the push, s", ylabel="Fraction")
    plots.add_legend(figure, 2)
    summary = f"{describe_fragile_period(by_time, before)} {describe_first_fall(by_time)}".strip()
    picture = plots.render_figure("timing", _TITLE, figure)
    table = Table("Branches and robots at each delay", ("Time", *_SERIES), rows)
    return Section(_TITLE, [summary, *text], picture, numbers=[table])


def describe_fragile_period(by_time: dict[float, DelayRates], before: DelayRates | None) -> str:
    """Describe the time (s) of the lowest score, and from when scores stay near `before`."""
    scores = {t: each.not_doomed.share for t, each in by_time.items() if each.not_doomed.total}
    if not scores:
        return ""
    worst = min(scores, key=scores.__getitem__)
    lowest = (
        f"Robots that are not doomed score lowest {worst:.3g} s after the push, "
        f"at {format_rate(by_time[worst].not_doomed)}."
    )
    if before is None:
        return lowest
    fragile = [t for t, score in scores.items() if score < before.overall.share - _SCORE_TOLERANCE]
    later = [time for time in scores if time > max(fragile, default=-1)]
    near = f"within {100 * _SCORE_TOLERANCE:.0f} points of their score before the push"
    if not later:
        return f"{lowest} At {max(scores):.3g} s they are still not {near}."
    return f"{lowest} From {later[0]:.3g} s on they are {near}."


def describe_first_fall(by_time: dict[float, DelayRates]) -> str:
    """Describe the first time (s) at which a robot has already fallen."""
    for time, entry in by_time.items():
        if entry.fallen.count:
            return f"By {time:.3g} s, {format_rate(entry.fallen)} are down, so a monitor must act sooner."
    return f"No robot is down yet at {max(by_time):.3g} s."


def _select_matching_episodes(audit: AuditData, training: Scores) -> tuple[Scores, str]:
    """Select the training episodes in the audit's push range, or all below `_MIN_EPISODES`."""
    part = training.part
    steady = ~part.is_unsettled(range(part.first_episode, part.first_episode + part.episodes))
    training = training.select_rows(episodes=steady) if steady.any() else training
    (low, high), size = audit.result.push, training.push_size.max(axis=1)
    in_range = (size >= low) & (size <= high)
    if in_range.sum() >= _MIN_EPISODES:
        training = training.select_rows(episodes=in_range)
    else:
        low, high = training.part.push
    return training, (
        f"This figure comes from {len(training.survived):,} episodes of the training set, with one "
        f"branch a snapshot and pushes of {low:.4g} to {high:.4g} {audit.result.unit}."
    )


def _format_delay_command(audit: AuditData) -> str:
    result, kind, settings = audit.result, audit.directory.kind, audit.directory.run.settings
    words = ["--push", *result.push, "--probe", *result.probe, "--horizon", settings["horizon_s"]]
    if kind.duration_s is not None:
        words += ["--force", kind.duration_s, *(("--body", kind.body) if kind.body else ())]
    if settings["command"]:
        words += ["--command", *settings["command"]]
    for name, value in (settings.get("command_values") or {}).items():
        words += ["--command-value", f"{name}={value}"]
    for delay in _SUGGESTED_DELAYS:
        words += ["--undisturbed"] if delay == UNDISTURBED else ["--delay", delay]
    return audit.format_command("audit", *words, "--branches", 10, subdirectory="policy")
