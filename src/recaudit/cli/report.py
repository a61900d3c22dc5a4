"""`recaudit report`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

import recaudit
from recaudit.cli import options
from recaudit.cli.terminal import print_json, print_result, show_progress


def write_report(
    run: Annotated[
        Path,
        typer.Argument(
            metavar="RUN", help="An audit, monitor, evaluation, comparison or training directory."
        ),
    ],
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The output directory.", show_default="RUN/report"),
    ] = None,
    controllers: Annotated[
        list[str] | None,
        typer.Option(
            "--controller", metavar="FILE.py:CLASS", help="Not needed: a report runs no code."
        ),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Write one self-contained HTML page about a run, and its figures as image files."""
    with show_progress() as progress:
        progress("Drawing")
        result = recaudit.write_report(run, out)
    if as_json:
        print_json(asdict(result))
    else:
        print_result(result.verdict, "bold")
        print_result(f"\nOpen {result.page}. Its figures lie beside it as PNG files.")
