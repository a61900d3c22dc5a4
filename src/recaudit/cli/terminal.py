"""Terminal output: progress on stderr, results on stdout, and user text with markup disabled."""

import io
import json
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, redirect_stdout
from dataclasses import asdict
from datetime import timedelta
from typing import Any

import typer
from rich.console import Console
from rich.control import Control
from rich.live import Live
from rich.segment import ControlType
from rich.table import Table
from rich.text import Text

from recaudit.gate import Gate
from recaudit.progress import Progress
from recaudit.report import tables

_LOG_INTERVAL_S = 10.0
"""The interval between progress lines when stderr is a file."""


def make_plain_text(text: object, style: str = "") -> Text:
    """Return `text` with Rich markup disabled and control characters replaced by `?`."""
    return Text(re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", "?", str(text)), style)


def print_result(text: object = "", style: str = "") -> None:
    """Print a line of the result."""
    Console(soft_wrap=True).print(make_plain_text(text, style))


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Print a table of the result."""
    table = Table(box=None, pad_edge=False, show_header=any(header))
    for title in header:
        table.add_column(make_plain_text(title), overflow="fold")
    for row in rows:
        table.add_row(*map(make_plain_text, row))
    console = Console()
    (console if console.is_terminal else Console(width=200)).print(table)


def print_titled_table(table: tables.Table) -> None:
    """Print a blank line, the title of `table` and its rows."""
    print_result(f"\n{table.title}", "bold")
    print_table(table.header, table.rows)


def print_footer(result: Any) -> None:
    """Print the `seconds`, `engine` and `path` of a stage's result."""
    print_result(f"\n{result.seconds:.1f} s on the {result.engine} engine. Saved in {result.path}")


def print_json(summary: Any, gate: Gate | None = None) -> None:
    """Print the summary for `--json`, with `gate` under the key "gate" if one is given."""
    if gate is not None:
        summary = summary | {"gate": asdict(gate)}
    typer.echo(json.dumps(summary, indent=2, default=str, allow_nan=False))


def print_status(text: str) -> None:
    """Print a persistent line on stderr, above the progress line."""
    console = Console(stderr=True, soft_wrap=True)
    console.control(Control((ControlType.CARRIAGE_RETURN,), (ControlType.ERASE_IN_LINE, 2)))
    console.print(make_plain_text(text))


def print_error(message: str) -> None:
    """Print `message` on stderr, prefixed with "Error: "."""
    Console(stderr=True, soft_wrap=True).print(
        make_plain_text("Error: ", "bold red") + make_plain_text(message)
    )


def enforce_gate(gate: Gate | None, *, quiet: bool) -> None:
    """Print the verdict of `gate`, on stderr if `quiet`, and exit 1 if it failed."""
    if gate is not None:
        verdict = make_plain_text(f"{'Passed' if gate.passed else 'Failed'}: {gate.reason}", "bold")
        Console(stderr=quiet, soft_wrap=True).print(verdict)
        if not gate.passed:
            raise typer.Exit(1)


class _ProgressLine:
    """One line with the task, its rate and the time left."""

    def __init__(self, live: Live) -> None:
        self._live, self._task = live, ""
        self._start_time = self._print_time = self._start_count = 0.0

    def __call__(self, task: str, done: float = 0, total: float = 0, note: str = "") -> None:
        now, console = time.monotonic(), self._live.console
        if task != self._task:
            self._task, self._start_time, self._start_count = task, now, done
        elif now - self._print_time < (0.2 if console.is_terminal else _LOG_INTERVAL_S):
            return
        self._print_time, parts = now, [f"{task} {done / total:.0%}" if total else f"{task}..."]
        if done > self._start_count and now > self._start_time:
            rate = (done - self._start_count) / (now - self._start_time)
            parts += [f"{rate:,.0f}/s"] * (rate >= 1)
            parts.append(f"{timedelta(seconds=round((total - done) / rate))} left")
        line = make_plain_text(", ".join(filter(None, [*parts, note])))
        self._live.update(line, refresh=True) if console.is_terminal else console.print(line)


@contextmanager
def show_progress() -> Iterator[Progress]:
    """Yield a progress callback, with the compilation cache enabled and stdout discarded."""
    console = Console(stderr=True, soft_wrap=True)
    live = Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False)
    try:
        # Brax and MJX report missing extras on stdout when they are imported.
        with live if console.is_terminal else nullcontext(), redirect_stdout(io.StringIO()):
            from recaudit.store.paths import get_cache_directory
            from recaudit.store.program_cache import enable_program_cache

            enable_program_cache(get_cache_directory().absolute() / "xla")
            yield _ProgressLine(live)
    except KeyboardInterrupt:
        console.print("Interrupted. Run the same command again to resume.")
        raise typer.Exit(130) from None
