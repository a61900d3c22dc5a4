"""The page of `switch-eval`: each table that the terminal shows, under its figure."""

from collections.abc import Mapping, Sequence

import numpy as np

from recaudit.evaluate.results import ConditionResult, SizeSweep, Survival, SwitchResult, TauCell
from recaudit.report import plots, tables
from recaudit.report.page import Page, Picture, Section, build_provenance
from recaudit.store.runs import Run

_SWEEPS = {
    "sizes": "push size",
    "tau": "tau and the delay of the check",
    "conditions": "noise, latency and other conditions",
}


def build_page(run: Run) -> Page:
    """Return the report page of an evaluation."""
    result = run.read_result(SwitchResult)
    baseline, switch = (result.configurations[name] for name in ("baseline", "switch"))
    remaining, sizes = tables.build_switch_tables(result), tables.format_sizes(result)

    stress = plot_conditions(result.across_conditions, "baseline", "switch")
    survival = _plot_forest("survival", result.configurations)
    layout = [
        ("Survival per configuration", survival, ("survival", "against_switch")),
        ("Still upright", _plot_forest("still-upright", result.still_upright), ("still_upright",)),
        ("The verdict test", None, ("verdicts",)),
        ("Tau against the time of the check", _plot_tau_sweep(result.tau_sweep), ("tau",)),
        ("Larger and smaller pushes", _plot_size_sweep(result.sizes), ("sizes", "half")),
        ("A random gap", _plot_forest("random-gap", result.random_gap), ("gap",)),
        ("Beyond the nominal", stress, ("conditions", "forecasts")),
        ("What it costs", None, tuple(remaining)),  # every table that no earlier section took
    ]
    sections = [
        Section(title, picture=picture, tables=selected)
        for title, picture, keys in layout
        if (selected := [remaining.pop(key) for key in keys if key in remaining])
    ]
    hints = [
        f"For the sweep over {subject}, run switch-eval with --experiment {name}."
        for name, subject in _SWEEPS.items()
        if name not in run.settings["experiments"]
    ]
    sections += [Section("Not in this run", hints)] if hints else []
    context = [
        "The baseline is the walker alone. Switch is the guard: it hands over to the recovery "
        "policy while the monitor says red.",
        f"{result.episodes:,} matched episodes. {sizes}",
        *result.notes,
    ]
    if count := result.diverged_episodes:
        context.append(f"The solver diverged in {count:,} episodes. They count as falls.")
    facts = {"Sizes": sizes, "Engine": f"{result.engine}, {result.seconds:.1f} s"}
    gain = tables.format_points(switch.gain, switch.gain_interval)
    verdict = (
        f"With the guard, {result.policy} survives {tables.format_survival(switch)} of episodes, against "
        f"{tables.format_survival(baseline)} without it: a difference of {gain} points, "
        f"p-value {tables.format_p_value(switch.p_value)}."
    )
    sections.append(build_provenance(run, facts))
    return Page(f"Guard evaluation of {result.policy}", verdict, context, sections)


def plot_conditions(
    results: Mapping[str, ConditionResult], first: str, second: str
) -> Picture | None:
    """Plot both survival rates per set of conditions, and any monitor's forecast for `first`."""
    rows = list(results.values())
    if not rows:
        return None
    figure = plots.create_figure(1.4 + 0.34 * len(rows))
    axes, y = figure.subplots(), np.arange(len(rows))
    series = {
        first: [(row.first.share, row.first.interval) for row in rows],
        second: [(row.second.survival, row.second.interval) for row in rows],
    }
    for index, (label, pairs) in enumerate(series.items()):
        rates, intervals = zip(*pairs, strict=True)
        errors = 100 * plots.to_errors(rates, intervals)
        style = plots.get_style(index, linestyle="none")
        axes.errorbar(100 * np.array(rates), y, xerr=errors, capsize=3, label=label, **style)
    if expected := [100 * row.monitor.mean for row in rows if row.monitor is not None]:
        label = f"the monitor's forecast for {first}"
        axes.plot(expected, y - 0.25, "v", color=plots.BLACK, label=label)
    axes.set_yticks(y, list(results))
    axes.set(xlim=(-2, 102), ylim=(len(rows) - 0.5, -0.7), xlabel="Survival, %")
    plots.add_legend(figure)
    return plots.render_figure("conditions", "Survival under each set of conditions", figure)


def _plot_forest(name: str, results: Mapping[str, Survival]) -> Picture | None:
    """Plot survival and paired gain per configuration. The first of `results` is the baseline."""
    rows = list(results.values())
    if not rows or not rows[0].episodes:
        return None
    figure = plots.create_figure(1 + 0.32 * len(rows))
    left, right = figure.subplots(1, 2, sharey=True)
    plots.plot_rows(left, [row.survival for row in rows], [row.interval for row in rows])
    left.set_yticks(range(len(rows)), list(results))
    left.set(xlim=(-2, 102), ylim=(len(rows) - 0.5, -0.5), xlabel="Survival, %")
    others = rows[1:]
    plots.plot_rows(right, [row.gain for row in others], [row.gain_interval for row in others], 1)
    right.axvline(0, color=plots.BLACK, linewidth=1)
    right.set_xlabel("Paired gain over the baseline, points")
    return plots.render_figure(name, "Survival and gain per configuration, with intervals", figure)


def _plot_tau_sweep(cells: Sequence[TauCell]) -> Picture | None:
    if not cells:
        return None
    taus = sorted({cell.tau for cell in cells})
    checks = list(dict.fromkeys(cell.check_at for cell in cells))
    figure = plots.create_figure(3.8)
    axes = figure.subplots()
    for index, tau in enumerate(taus):
        group = [cell for cell in cells if cell.tau == tau]
        x = [checks.index(cell.check_at) + 0.14 * (index - (len(taus) - 1) / 2) for cell in group]
        gains = [cell.result.gain for cell in group]
        errors = 100 * plots.to_errors(gains, [cell.result.gain_interval for cell in group])
        style = plots.get_style(index, linestyle="none")
        axes.errorbar(x, [100 * g for g in gains], errors, capsize=3, label=f"tau {tau:g}", **style)
    axes.axhline(0, color=plots.BLACK, linewidth=1)
    axes.set_xticks(range(len(checks)), map(tables.format_check_time, checks))
    axes.set(xlabel="When the monitor is asked after the push", ylabel="Paired gain, points")
    plots.add_legend(figure)
    return plots.render_figure("tau", "Gain for each tau and time of the check", figure)


def _plot_size_sweep(sweeps: Mapping[str, SizeSweep]) -> Picture | None:
    if not sweeps:
        return None
    figure = plots.create_figure(3.8)
    axes = figure.subplots()
    for index, (name, sweep) in enumerate(sweeps.items()):
        plots.plot_rates(axes, sweep.scales, sweep.survival, label=name, **plots.get_style(index))
    axes.axhline(0.5, color=plots.GREY, linewidth=1)
    axes.set(xlabel="Multiple of both push sizes", ylabel="Survival")
    plots.add_legend(figure)
    return plots.render_figure("sizes", "Survival against the size of the pushes", figure)
