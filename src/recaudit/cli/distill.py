"""`recaudit distill`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import recaudit
from recaudit.cli import options
from recaudit.cli.terminal import print_json, print_result, print_table, show_progress
from recaudit.distill.config import DistillConfig
from recaudit.report.tables import build_monitor_table

if TYPE_CHECKING:
    from recaudit.distill.stage import MonitorResult


def distill_monitor(
    audits: Annotated[
        list[Path], typer.Argument(metavar="AUDIT...", help="Audit directories of one policy.")
    ],
    history: Annotated[
        bool, typer.Option(help="Read past observations where they help. A stateless guard cannot.")
    ] = True,
    out: options.Out = None,
    seed: options.Seed = 0,
    as_json: options.Json = False,
) -> None:
    """Train the monitor, a small network that predicts recoverability from the observation."""
    config = DistillConfig(history=history, seed=seed)
    with show_progress() as progress:
        result = recaudit.distill_monitor(audits, config, out=out, progress=progress)
    print_json(result.to_json()) if as_json else _print_monitor(result)


def _print_monitor(result: MonitorResult) -> None:
    shape = "-".join(map(str, result.layers))
    print_result(
        f"The monitor for {result.policy} has {result.parameters:,} parameters ({shape}).", "bold"
    )
    print_result(
        f"It learned from {result.training_snapshots:,} snapshots, "
        f"and reads {result.past_frames} past observations."
    )
    table = build_monitor_table(result)
    print_result(f"\n{table.title}. Intervals are at 95%.", "bold")
    print_table(table.header, table.rows)
    if result.training_snapshots < 10_000:
        print_result(
            "\nThat is few snapshots to learn from. `recaudit audit --training-set` makes enough."
        )
    print_result(f"\n{result.seconds:.1f} s. Saved in {result.path}")
