"""Results as tables of text, for the terminal and for pages alike."""

from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from recaudit.audit.summary import AuditResult
    from recaudit.distill.stage import MonitorResult
    from recaudit.evaluate.compare import Comparison
    from recaudit.evaluate.results import ConditionResult, Configuration, Survival, SwitchResult
    from recaudit.stats import Estimate, Rate

CALIBRATION_NOTE = (
    "The sizes are calibrated: at the default delay, horizon and commands, half of the episodes "
    "fall under both, and about 5% under the probe alone. They are not safe limits: smaller pushes "
    "cause falls too."
)


class Table(NamedTuple):
    """A table of plain text cells."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


def format_fraction(value: float, digits: int = 1) -> str:
    """Format a percentage, adding digits where it would otherwise round to 0% or 100%."""
    while 0 < value < 1 and round(100 * value, digits) in (0, 100):
        digits += 1
    return f"{value:.{digits}%}"


def format_rate(rate: Rate | None, digits: int = 1) -> str:
    """Format `rate` with its count and interval, or as "-" if it has no trials."""
    if rate is None or not rate.total:
        return "-"
    low, high = (f"{value:.{digits}%}" for value in rate.interval)
    count = f"{rate.count:,} of {rate.total:,}"
    return f"{format_fraction(rate.share, digits)} ({count}; {low} to {high})"


def format_estimate(estimate: Estimate) -> str:
    """Format `estimate` with its interval."""
    if estimate.value is None:
        return "cannot tell"
    interval = " ({:.3f} to {:.3f})".format(*estimate.interval) if estimate.interval else ""
    return f"{estimate.value:.3f}{interval}"


def format_survival(result: Survival) -> str:
    """Format the survival rate with its count and interval."""
    low, high = result.interval
    count = f"{result.survived:,} of {result.episodes:,}"
    return f"{format_fraction(result.survival)} ({count}; {low:.1%} to {high:.1%})"


def format_points(gain: float, interval: tuple[float, float]) -> str:
    """Format a difference of fractions in percentage points, with its interval."""
    return "{:+.1f} ({:+.1f} to {:+.1f})".format(*(100 * value for value in (gain, *interval)))


def _format_gain(result: Survival) -> str:
    return format_points(result.gain, result.gain_interval)


def format_p_value(value: float) -> str:
    """Format a p-value with two significant digits."""
    return "<0.0001" if value < 1e-4 else f"{value:.2g}"


def format_sizes(result: SwitchResult | Comparison) -> str:
    """Describe the pushes of `result`, with their unit, body and frame."""
    push, probe = (f"{a:.4g} to {b:.4g} {result.unit}" for a, b in (result.push, result.probe))
    under = "" if result.conditions == "nominal" else f" Conditions: {result.conditions}."
    return f"Pushes of {push} and probes of {probe}: {result.pushes}.{under} Intervals are at 95%."


def format_headline(result: AuditResult) -> str:
    """Return what an audit's sizes mean, as a sentence without its final period."""
    push, probe = (f"{a:g} to {b:g} {result.unit}" for a, b in (result.push, result.probe))
    sizes = f"a push of {push} followed by a probe of {probe}"
    calibrated = len(result.calibrated) == 2 and result.conditions == "nominal"
    # Another delay, horizon or command can move the audit away from the calibration's target.
    if calibrated and result.interval[0] <= 0.5 <= result.interval[1]:
        return f"{result.policy} falls in about half of the episodes under {sizes}"
    survival = format_rate(result.recoverability)
    return f"Under {sizes}, {result.policy} survives {survival} of branches"


def build_conditions_table(
    results: Mapping[str, ConditionResult], first: str, second: str
) -> Table:
    """Tabulate the configurations named `first` and `second` under each set of conditions."""
    rows = [
        (
            each.conditions,
            format_rate(each.first),
            format_survival(each.second),
            _format_gain(each.second),
        )
        for each in results.values()
    ]
    return Table("Survival across conditions", ("Conditions", first, second, "Gain, points"), rows)


def _build_forecast_table(results: Mapping[str, ConditionResult]) -> Table:
    rows = [
        (
            each.conditions,
            f"{forecast.mean:.3f}",
            f"{each.first.share:.3f}",
            format_estimate(forecast.calibration_error),
            format_estimate(forecast.auroc),
            format_rate(each.needless, 2),
        )
        for each in results.values()
        if (forecast := each.monitor) is not None
    ]
    title = "The monitor just before the probe, against the unaided walker's outcome"
    header = ("Conditions", "Predicted", "Survived", "Calibration error", "AUROC")
    return Table(title, (*header, "In recovery before the push"), rows)


def build_comparison_table(result: Comparison) -> Table:
    """Tabulate both policies of a comparison."""
    sides = (("A", result.a, result.only_a_survived), ("B", result.b, result.only_b_survived))
    rows = []
    for name, side, alone in sides:
        counts = (f"{alone:,}", f"{side.diverged_episodes:,}")
        error = f"{side.tracking_error:.3f}"
        rows.append((name, side.policy, format_rate(side.survival), *counts, error))
    header = ("", "Policy", "Survived", "Alone", "Diverged", "Tracking error, m/s")
    return Table("Matched episodes", header, rows)


def build_rounds_table(summary: Mapping[str, Any]) -> Table:
    """Tabulate the rounds in the `summary` of `harden`."""
    from recaudit.stats import Rate

    rows = []
    for each in summary["rounds"]:
        number, steps = each["number"], each["training_steps"]
        label = f"{number or 'original'}" + (", best" if number == summary["best_round"] else "")
        survival = format_rate(Rate(**each["recoverability"])) if each["walks"] else "does not walk"
        note = ", regressed" if each["keeps_tracking"] is False else ""
        rows.append((label, f"{steps:,}", survival, f"{each['tracking_error']:.3f}{note}"))
    header = ("Round", "Training steps", "Branches that survive", "Tracking error, m/s")
    return Table("Each round's audit, under the original sizes", header, rows)


def _build_survival_table(title: str, results: Mapping[str, Survival]) -> Table:
    """Tabulate each configuration against the baseline."""
    rows = []
    for name, each in results.items():
        paired = (_format_gain(each), format_p_value(each.p_value))
        rows.append((name, format_survival(each), *(("", "") if name == "baseline" else paired)))
    return Table(title, ("Configuration", "Survived", "Gain, points", "p"), rows)


def build_monitor_table(result: MonitorResult) -> Table:
    """Tabulate the monitor and the baseline signals on held-out snapshots."""
    sets = (result.all_snapshots, result.not_doomed)
    rows = [
        (f"AUROC, {name.replace('_', ' ')}", *(format_estimate(q.auroc[name]) for q in sets))
        for name in sets[0].auroc
    ]
    rows.append(("Mean absolute error", *(format_estimate(q.mae) for q in sets)))
    rows.append(("Calibration error", *(format_estimate(q.calibration_error) for q in sets)))
    title = f"Held-out at delay {result.reference_delay}, with {result.reference_branches} branches each"
    header = ("", f"All {sets[0].snapshots:,}", f"The {sets[1].snapshots:,} not doomed")
    return Table(title, header, rows)


def build_switch_tables(result: SwitchResult) -> dict[str, Table]:
    """Return the non-empty tables of an evaluation, by key."""
    configurations, verdicts = result.configurations, result.verdicts
    verdict_rows = [
        (name, f"{rate.count:,}", f"{rate.total - rate.count:,}", format_rate(rate))
        for name, rate in (("green", verdicts.green_survived), ("red", verdicts.red_survived))
    ]
    tables = {
        "survival": _build_survival_table("Push and probe", configurations),
        "against_switch": _build_survival_table("Paired with switch", result.against_switch),
        "still_upright": _build_survival_table(
            "Still upright: the baseline's snapshot is not doomed", result.still_upright
        ),
        "verdicts": Table(
            f"The verdict just before the probe, at tau {verdicts.tau:g}, and how the unaided walker fared",
            ("Verdict", "Survived", "Fell", "Survival"),
            verdict_rows,
        ),
        **_build_cost_tables(configurations),
        "gap": _build_survival_table(
            "A random gap of 0.1 to 2 s between the pushes", result.random_gap
        ),
        **_build_sweep_tables(result),
        "conditions": build_conditions_table(result.across_conditions, "baseline", "switch"),
        "forecasts": _build_forecast_table(result.across_conditions),
    }
    return {key: table for key, table in tables.items() if table.rows}


def _build_cost_tables(configurations: Mapping[str, Configuration]) -> dict[str, Table]:
    walking_rows, pushed, resumed = [], [], []
    for name, each in configurations.items():
        threshold = "-" if each.threshold is None else f"{each.threshold:.3g}"
        error = "{:.3f} ({:.3f} to {:.3f})".format(each.tracking_error, *each.tracking_interval)
        minutes, duty = each.undisturbed_minutes, format_rate(each.undisturbed_recovery, 2)
        alarms = f"{each.false_alarms_per_minute:.2f} ({each.false_alarms:,} in {minutes:.0f} min)"
        walking_rows.append((name, threshold, error, duty, alarms if minutes else "-"))
        duty = format_rate(each.recovery_after_push) if each.recovery_after_push.count else "-"
        speed = "-" if each.peak_joint_speed is None else f"{each.peak_joint_speed:.1f}"
        pushed.append((name, duty, format_rate(each.torque_saturation), speed))
        if each.walks_on and each.walks_on.total:
            resumed.append((name, format_rate(each.walks_on)))
    walking = ("Threshold", "Tracking error, m/s", "Steps in recovery", "False alarms a minute")
    effort = ("Steps in recovery", "Joint steps at the torque limit", "Peak joint speed, rad/s")
    walking_title = "Costs in undisturbed walking"
    resumed_title = "Saved episodes that walk at the command again within 5 s"
    return {
        "undisturbed": Table(walking_title, ("Configuration", *walking), walking_rows),
        "pushed": Table("Costs after the push", ("Configuration", *effort), pushed),
        "walk_on": Table(resumed_title, ("Configuration", "Walk on"), resumed),
    }


def format_check_time(check_at: int | None) -> str:
    """Describe when the monitor is evaluated: at step `check_at` after the push, or always."""
    return "every step" if check_at is None else f"once, at step {check_at}"


def _build_sweep_tables(result: SwitchResult) -> dict[str, Table]:
    sweeps = result.sizes.values()
    scales = max((sweep.scales for sweep in sweeps), key=len, default=())
    columns = [map(format_rate, sweep.survival) for sweep in sweeps]
    sizes = list(zip_longest((f"{scale:g}" for scale in scales), *columns, fillvalue="-"))
    medians = []
    for name, sweep in result.sizes.items():
        scale, bounds = sweep.half_scale, sweep.half_scale_interval
        text = "outside the sweep" if scale is None else f"{scale:.2f}"
        push = "-" if scale is None else f"{scale * result.push[1]:.3g} {result.unit}"
        medians.append((name, text, "{:.2f} to {:.2f}".format(*bounds) if bounds else "-", push))
    taus = [
        (
            f"{c.tau:g}",
            format_check_time(c.check_at),
            format_survival(c.result),
            _format_gain(c.result),
        )
        for c in result.tau_sweep
    ]
    median_header = ("Configuration", "Scale", "Interval", "Top push")
    tau_header = ("Tau", "Monitor asked", "Survived", "Gain, points")
    return {
        "sizes": Table("Survival under multiples of both sizes", ("Scale", *result.sizes), sizes),
        "half": Table("The size at which half of the episodes fall", median_header, medians),
        "tau": Table("Tau against the time of the check", tau_header, taus),
    }
