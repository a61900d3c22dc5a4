"""`recaudit export`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

import recaudit
from recaudit.cli import options
from recaudit.cli.terminal import print_json, print_result, print_table, show_progress


def export_runs(
    runs: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="[RUN]...",
            help="An evaluation gives its guard, an audit its fragile states, a monitor or policy itself.",
            show_default="the bundled guard",
        ),
    ] = None,
    out: options.Out = None,
    shaped: Annotated[
        bool, typer.Option("--shaped", help="Build the guard around the shaped walker.")
    ] = False,
    dynamic_batch: Annotated[
        bool, typer.Option("--dynamic-batch", help="Write a dynamic batch axis, not a batch of 1.")
    ] = False,
    stateless_flag: Annotated[
        bool, typer.Option("--stateless-flag", help="Give the stateless guard the output red too.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Write the guard and monitor as ONNX, and fragile states for retraining elsewhere."""
    with show_progress():
        result = recaudit.export_runs(
            runs or (),
            shaped=shaped,
            dynamic_batch=dynamic_batch,
            stateless_flag=stateless_flag,
            out=out,
        )
    if as_json:
        print_json(asdict(result))
        return
    print_table(("", ""), [(result.path / name, meaning) for name, meaning in result.files.items()])
    for note in result.notes:
        print_result(note)
