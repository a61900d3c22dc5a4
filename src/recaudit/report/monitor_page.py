"""The page of a monitor: its ROC beside the simple signals, and its calibration."""

import numpy as np
from jaxtyping import Float

from recaudit.distill.measure import SAFE_THRESHOLD
from recaudit.distill.stage import MonitorResult
from recaudit.env.protocol import PushKind
from recaudit.report import plots
from recaudit.report.page import Page, Section, build_provenance
from recaudit.report.tables import Table, build_monitor_table, format_estimate
from recaudit.stats import compute_clustered_mean, split_calibration_bins
from recaudit.store.files import read_columns
from recaudit.store.runs import Run

_MAX_POINTS = 2000


def build_page(run: Run) -> Page:
    """Return the report page of a monitor."""
    result, unit = run.read_result(MonitorResult), PushKind(**run.settings["kind"]).unit
    overall = result.all_snapshots
    columns = ("score", "doomed", *overall.auroc)
    held_out = read_columns(run.path / "held-out.csv", columns, overall.snapshots)
    facts = {
        "Push": "{:g} to {:g} ".format(*run.settings["push"]) + unit,
        "Probe": "{:g} to {:g} ".format(*run.settings["probe"]) + unit,
        "Network": f"{'-'.join(map(str, result.layers))}, {result.parameters:,} parameters",
        "Input": f"The policy's observation, and {result.past_frames} past ones",
        "Training": f"{result.training_snapshots:,} snapshots, {result.seconds:.1f} s",
    }
    context = (
        f"Measured on {overall.snapshots:,} snapshots from held-out episodes. "
        f"A snapshot counts as safe here if it scores {SAFE_THRESHOLD} or more. Intervals are at 95%."
    )
    calibration = _build_calibration_section(held_out["monitor"], held_out["score"])
    sections = [_build_roc_section(result, held_out), calibration, build_provenance(run, facts)]
    return Page(f"Monitor for {result.policy}", _format_verdict(result), [context], sections)


def compute_roc_curve(values: np.ndarray, positive: np.ndarray) -> Float[np.ndarray, "2 points"]:
    """Return the false and true positive rates at each threshold, from high to low."""
    thresholds = np.append(np.inf, np.unique(values)[::-1])
    sides = (np.sort(values[~positive]), np.sort(values[positive]))
    return np.array([1 - np.searchsorted(side, thresholds) / len(side) for side in sides])


def _format_verdict(result: MonitorResult) -> str:
    overall = result.all_snapshots
    error = format_estimate(overall.mae)
    lead = f"The monitor for {result.policy} predicts recoverability with a mean error of {error}"
    if overall.auroc["monitor"].value is None:
        return f"{lead}, but its AUROC needs both safe and unsafe held-out snapshots."
    simple = dict(overall.auroc)
    monitor, control = (format_estimate(simple.pop(key)) for key in ("monitor", "fall_predictor"))
    best = max(simple, key=lambda name: simple[name].value or 0)
    return (
        f"{lead} and an AUROC of {monitor}, against {control} for a fall predictor "
        f"and {format_estimate(simple[best])} for the best simple signal, {best.replace('_', ' ')}."
    )


def _build_roc_section(result: MonitorResult, held_out: dict[str, np.ndarray]) -> Section:
    figure = plots.create_figure(5)
    unsafe, doomed = held_out["score"] < SAFE_THRESHOLD, held_out["doomed"] > 0
    sets = {"All snapshots": np.ones_like(doomed), "Not doomed": ~doomed}
    for axes, (title, rows) in zip(figure.subplots(1, 2), sets.items(), strict=True):
        axes.set(title=f"{title} ({rows.sum():,})", xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
        axes.set(xlabel="Safe snapshots flagged", ylabel="Unsafe snapshots flagged")
        if len(set(unsafe[rows])) < 2:
            axes.text(0.5, 0.5, "Needs both safe and\nunsafe snapshots", ha="center", va="center")
            continue
        axes.plot([0, 1], [0, 1], color=plots.GREY, linewidth=0.8)
        for index, name in enumerate(result.all_snapshots.auroc):
            style = plots.get_style(index, markevery=(0.03 * index, 0.2), markersize=4)
            if name == "monitor":
                style |= {"linewidth": 2.5, "zorder": 3}
            curve = compute_roc_curve(-held_out[name][rows], unsafe[rows])
            axes.plot(*curve, label=name.replace("_", " "), **style)
    if len(set(unsafe)) == 2:
        plots.add_legend(figure, 3)
    text = (
        "A good signal is near the top left corner. The right panel has only the snapshots that "
        "are not doomed. The fall predictor is a control: a network of the same size, "
        "trained only on outcomes without a probe."
    )
    picture = plots.render_figure("roc", "ROC curves of the monitor and the baselines", figure)
    return Section("ROC beside the baselines", [text], picture, [build_monitor_table(result)])


def _build_calibration_section(predicted: np.ndarray, score: np.ndarray) -> Section:
    groups = split_calibration_bins(predicted)
    means = np.array([(predicted[rows].mean(), score[rows].mean()) for rows in groups])
    intervals = [compute_clustered_mean(score[rows], np.ones(len(rows)))[1] for rows in groups]

    figure = plots.create_figure(4.4)
    axes = figure.subplots()
    kept = slice(None, None, -(-len(score) // _MAX_POINTS))
    axes.plot([0, 1], [0, 1], color=plots.GREY, linestyle="--", label="Perfect calibration")
    axes.plot(predicted[kept], score[kept], ".", c=plots.ORANGE, alpha=0.4, label="One snapshot")
    errors = plots.to_errors(means[:, 1].tolist(), intervals)
    label = "Mean of a bin, with its interval"
    axes.errorbar(means[:, 0], means[:, 1], errors, capsize=3, label=label, **plots.get_style(0))
    axes.set(xlabel="Predicted recoverability", ylabel="Measured recoverability")
    plots.add_legend(figure)
    rows = [
        (f"{prediction:.3f}", f"{mean:.3f} ({low:.3f} to {high:.3f})", f"{len(group):,}")
        for (prediction, mean), (low, high), group in zip(means, intervals, groups, strict=True)
    ]
    text = "The bins have equal size. Below the diagonal, the monitor overestimates recoverability."
    picture = plots.render_figure("calibration", "Measured against predicted score", figure)
    table = Table("Each bin", ("Predicted", "Measured", "Snapshots"), rows)
    return Section("Calibration", [text], picture, numbers=[table])
