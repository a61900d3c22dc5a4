"""The page of `compare`."""

from recaudit.evaluate.comparison import Comparison, GateSettings
from recaudit.report import plots, tables
from recaudit.report.evaluation_page import plot_conditions
from recaudit.report.page import Page, Picture, Section, build_provenance
from recaudit.report.tracking_table import build_tracking_tables
from recaudit.store.runs import Run

_MAX_LABEL_LENGTH = 24


def build_page(run: Run) -> Page:
    """Return the report page of a comparison."""
    result = run.read_result(Comparison)
    stored = GateSettings.load(run.path)
    settings = stored or GateSettings()
    gate = result.against_margin(settings.margin, allow_scene_change=settings.allow_scene_change)
    gate_summary = (
        f"The regression gate {'passes' if gate.passed else 'fails'} at "
        f"{'a' if stored else 'the default'} margin of {settings.margin:g}"
        f"{', with --allow-scene-change' if settings.allow_scene_change else ''}"
    )
    commands = "Forward {:g} to {:g} m/s, sideways {:g} to {:g} m/s, yaw {:g} to {:g} rad/s"
    further = "".join(
        f", {name} {low:g} to {high:g}"
        for name, (low, high) in result.further_command_ranges.items()
    )
    facts = {
        "Sizes": tables.format_sizes(result),
        "Commands": commands.format(*(end for ends in result.command_ranges for end in ends))
        + further,
        **({"Fall rule": result.fall_rule} if result.fall_rule else {}),
        **({"Delay": f"{result.delay_s:g} s from push to probe"} if result.delay_s else {}),
        "Engine": f"{result.engine}, {result.seconds:.1f} s",
    }
    text = "Alone counts the episodes that only that policy survived. They decide the difference."
    picture = _plot_comparison(result, settings.margin)
    sections = [
        Section("Matched episodes", [text], picture, [tables.build_comparison_table(result)])
    ]
    if result.tracking:
        text = "B is clearly worse on an axis if B minus A exceeds the margin and its interval excludes 0."
        sections.append(Section("Command tracking", [text], tables=build_tracking_tables(result)))
    if conditions_picture := plot_conditions(result.across_conditions, "A", "B"):
        table = tables.build_conditions_table(result.across_conditions, "A", "B")
        sections.append(Section("Beyond the nominal", [], conditions_picture, [table]))
    context = [
        f"{gate_summary}: {gate.reason}",
        f"{result.episodes:,} matched episodes. {tables.format_sizes(result)}",
        *(note for note in result.notes if note not in gate.reason),
    ]
    title = f"Comparison of {result.a.policy} (A) and {result.b.policy} (B)"
    verdict = _format_verdict(result) + (f" {gate_summary}." if stored else "")
    return Page(title, verdict, context, [*sections, build_provenance(run, facts)])


def _format_verdict(result: Comparison) -> str:
    low, high = result.gain_interval
    a, b = f"{result.a.policy} (A)", f"{result.b.policy} (B)"
    if low > 0 or high < 0:
        finding = f"{b} survives {'more' if low > 0 else 'less'} often than {a}"
    else:
        finding = f"These episodes cannot tell {b} from {a}"
    gain = tables.format_points(result.gain, result.gain_interval)
    p_value = tables.format_p_value(result.p_value)
    return f"{finding}: B's survival minus A's is {gain} points, p-value {p_value}."


def _plot_comparison(result: Comparison, margin: float) -> Picture:
    figure = plots.create_figure(2.2)
    left, right = figure.subplots(1, 2)
    rates = (result.a.survival, result.b.survival)
    plots.plot_rows(left, [rate.share for rate in rates], [rate.interval for rate in rates])
    labels = [f"A: {_truncate_name(result.a.policy)}", f"B: {_truncate_name(result.b.policy)}"]
    left.set_yticks([0, 1], labels)
    left.set(xlim=(-2, 102), ylim=(1.5, -0.5), xlabel="Survival, %")
    plots.plot_rows(right, [result.gain], [result.gain_interval])
    right.axvline(0, color=plots.BLACK, linewidth=1, label="No difference")
    right.axvline(-100 * margin, color=plots.VERMILION, linestyle="--", label="Margin")
    right.set(yticks=[], xlabel="B minus A, points")
    right.spines.left.set_visible(False)
    figure.legend(loc="outside lower right", ncols=2)
    return plots.render_figure("comparison", "Survival of A and B, and their difference", figure)


def _truncate_name(name: str) -> str:
    """Return `name` as one short line. Elide the middle, since names tend to differ at the end."""
    name, half = "".join(c if c.isprintable() else "?" for c in name), _MAX_LABEL_LENGTH // 2
    return name if len(name) <= _MAX_LABEL_LENGTH else f"{name[: half - 1]}…{name[-half:]}"
