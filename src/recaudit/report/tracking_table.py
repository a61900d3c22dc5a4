"""The per-axis tracking of a comparison as tables, for the terminal and the page."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from recaudit.report.tables import Table

if TYPE_CHECKING:
    from recaudit.evaluate.comparison import Comparison
    from recaudit.evaluate.tracking import AxisTracking


def build_tracking_tables(result: Comparison) -> list[Table]:
    """Return a table, with one row per axis, for each tracking measurement in `result`."""
    measurements = {"": result.tracking, ", with B in A's scene": result.tracking_in_a_scene}
    return [_build_table(tracking, suffix) for suffix, tracking in measurements.items() if tracking]


def _build_table(tracking: Mapping[str, AxisTracking], title_suffix: str) -> Table:
    rows = [
        (
            f"{axis}, {each.unit}",
            f"{each.error_a:.3f}",
            f"{each.error_b:.3f}",
            "{:+.3f} ({:+.3f} to {:+.3f})".format(each.increase, *each.increase_interval),
            f"{each.margin:g}",
            "yes" if each.regressed else "no",
        )
        for axis, each in tracking.items()
    ]
    command_count = next(iter(tracking.values())).command_count
    return Table(
        f"Mean absolute velocity error on {command_count} matched commands, without pushes{title_suffix}",
        ("Axis", "A", "B", "B minus A", "Margin", "Clearly worse"),
        rows,
    )
