"""`recaudit compare`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import recaudit
from recaudit.cli import options
from recaudit.cli.groups import OptionGroup
from recaudit.cli.terminal import (
    enforce_gate,
    print_footer,
    print_json,
    print_result,
    print_table,
    print_titled_table,
    show_progress,
)
from recaudit.errors import check_number
from recaudit.evaluate.config import MARGIN, CompareConfig
from recaudit.report.tables import (
    build_comparison_table,
    build_conditions_table,
    format_p_value,
    format_points,
    format_sizes,
)
from recaudit.report.tracking_table import build_tracking_tables

if TYPE_CHECKING:
    from recaudit.evaluate.comparison import Comparison


_CONFIG = OptionGroup(
    CompareConfig,
    episodes=Annotated[int, typer.Option(help="Matched episodes per policy.")],
    **options.EPISODE_OPTIONS,
    kind=options.KindGroup,
    across_conditions=Annotated[
        bool,
        typer.Option(
            "--across-conditions",
            help="Compare again under noise, latency and six more conditions.",
        ),
    ],
    seed=options.Seed,
)


def compare_policies(
    *,
    a: Annotated[
        Path,
        typer.Argument(
            metavar="A", help="The reference policy. It sets the push sizes and fall rule."
        ),
    ],
    b: Annotated[Path, typer.Argument(metavar="B", help="The candidate.")],
    out: options.Out = None,
    config: Annotated[CompareConfig, _CONFIG],
    fail_on_regression: Annotated[
        bool,
        typer.Option(
            "--fail-on-regression",
            help="Exit 1 unless a loss of survival larger than the margin is ruled out, or if B "
            "tracks a command axis clearly worse, narrows a command range or has other physics.",
        ),
    ] = False,
    margin: Annotated[
        float, typer.Option(metavar="SHARE", help="The loss of survival to tolerate.")
    ] = MARGIN,
    allow_scene_change: Annotated[
        bool,
        typer.Option("--allow-scene-change", help="Do not fail the gate if B has other physics."),
    ] = False,
    compute: options.ComputeGroup,
    term: options.Terms = None,
    controllers: options.Controllers = None,
    as_json: options.Json = False,
) -> None:
    """Run two policies on matched episodes, and give the paired difference in survival."""
    check_number("--margin", margin, 0, 1)
    with show_progress() as progress:
        from recaudit.evaluate.comparison import GateSettings
        from recaudit.policy.directory import load_policies

        first, second = load_policies([a, b], options.load_terms(term), controllers or ())
        result = recaudit.compare_policies(
            first, second, config, out=out, compute=compute, progress=progress
        )
    settings, gate = GateSettings(margin=margin, allow_scene_change=allow_scene_change), None
    if fail_on_regression or settings != GateSettings():
        settings.save(result.path)
    if fail_on_regression:
        gate = result.against_margin(margin, allow_scene_change=allow_scene_change)
    if as_json:
        print_json(asdict(result), gate)
    else:
        print_comparison(result)
        print_footer(result)
    enforce_gate(gate, quiet=as_json)


def print_comparison(result: Comparison) -> None:
    """Print the paired difference, the tables and the notes of `result`."""
    gain = format_points(result.gain, result.gain_interval)
    print_result(
        f"B's survival minus A's, in points: {gain}, p {format_p_value(result.p_value)}.", "bold"
    )
    print_result(format_sizes(result) + "\n")
    table = build_comparison_table(result)
    print_table(table.header, table.rows)
    for table in build_tracking_tables(result):
        print_titled_table(table)
    if (table := build_conditions_table(result.across_conditions, "A", "B")).rows:
        print_titled_table(table)
    for note in result.notes:
        print_result(f"\n{note}")
