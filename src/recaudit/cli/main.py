"""The `recaudit` command. Stages are imported lazily, so `--help` does not import JAX."""

import atexit
import gc
import io
import sys
import traceback
from collections.abc import Callable
from typing import NoReturn

import typer

from recaudit.cli import (
    audit,
    check,
    compare,
    distill,
    export,
    importing,
    replay,
    report,
    switch,
    train,
    workflows,
)
from recaudit.cli.groups import expand_groups
from recaudit.cli.terminal import print_error
from recaudit.errors import RecauditError

app = typer.Typer(
    help="Find out how well a pushed robot survives the next push, and make it fall less.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
_COMMANDS: dict[str, Callable[..., None]] = {
    "audit": audit.run_audit,
    "run": workflows.run_pipeline,
    "harden": workflows.harden_policy,
    "import": importing.import_policy,
    "check": check.check_policy,
    "distill": distill.distill_monitor,
    "switch-eval": switch.evaluate_switch,
    "compare": compare.compare_policies,
    "report": report.write_report,
    "replay": replay.replay_clip,
    "export": export.export_runs,
}
for name, command in _COMMANDS.items():
    app.command(name)(expand_groups(command))
app.add_typer(train.app, name="train")


def main() -> None:
    """Run a command.

    Exit codes: 0 done, 1 a gate failed, 2 bad input, 3 an internal error, 130 interrupted, and
    141 a closed output pipe.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a name need not fit the terminal's encoding
    # Importing JAX creates a million long-lived objects. Garbage collection of them takes 0.5 s.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    try:
        app(prog_name="recaudit")
    except RecauditError as error:
        print_error(str(error))
        sys.exit(2)
    except OSError as error:
        print_error(f"{error}. Check the path, its permissions and the free space.")
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
    except SystemExit as exit_request:
        # Typer and Rich exit 1 on these two, which a caller would take for a failed gate.
        if isinstance(exit_request.__context__, BrokenPipeError):
            sys.exit(141)
        if isinstance(exit_request.__context__, typer.Abort):
            _exit_with_internal_error(
                exit_request.__context__.__cause__ or exit_request.__context__
            )
        raise
    except Exception as error:
        _exit_with_internal_error(error)


def _exit_with_internal_error(error: BaseException) -> NoReturn:
    if sys.flags.dev_mode:
        traceback.print_exception(error)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    print_error(
        f"Unexpected {type(error).__name__} at {frame.filename}:{frame.lineno}: {error}\n"
        "Report it as a bug, with the stack trace that PYTHONDEVMODE=1 prints."
    )
    sys.exit(3)
