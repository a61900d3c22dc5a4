"""`recaudit switch-eval`."""

from collections.abc import Container
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import recaudit
from recaudit.cli import options
from recaudit.cli.groups import OptionGroup
from recaudit.cli.terminal import (
    print_footer,
    print_json,
    print_result,
    print_titled_table,
    show_progress,
)
from recaudit.evaluate.config import EXPERIMENTS, SwitchConfig
from recaudit.report.tables import build_switch_tables, format_sizes

if TYPE_CHECKING:
    from recaudit.evaluate.results import SwitchResult

_BUNDLED = "bundled, for the bundled walker"
_EXPERIMENTS = " ".join(f"{name}: {meaning}." for name, meaning in EXPERIMENTS.items())
_EXPERIMENT_HELP = f"Repeatable, or 'all'. {_EXPERIMENTS}"


def _make_directory_option(help: str, default: str = _BUNDLED) -> Any:
    return Annotated[Path | None, typer.Option(metavar="DIR", help=help, show_default=default)]


def _collect_paths(**paths: Path) -> dict[str, Path]:
    return paths


_MODELS = OptionGroup(
    _collect_paths,
    monitor=_make_directory_option("The walker's monitor."),
    recovery=_make_directory_option("The policy that takes over on red."),
    shaped=_make_directory_option("A shaped walker."),
    shaped_monitor=_make_directory_option("The shaped walker's monitor.", "monitor/ inside it"),
    control=_make_directory_option("The walker fine-tuned without shaping."),
)
_CONFIG = OptionGroup(
    SwitchConfig,
    episodes=Annotated[int, typer.Option(help="Matched episodes per configuration.")],
    scale=Annotated[float, typer.Option(metavar="FACTOR", help="Multiplies both push sizes.")],
    **options.EPISODE_OPTIONS,
    tau=Annotated[
        float | None,
        typer.Option(
            help="Red above this fragility.", show_default="stored, or chosen on other episodes"
        ),
    ],
    needless_cap=Annotated[
        float,
        typer.Option(
            metavar="SHARE", help="Of undisturbed time that a chosen tau may spend in recovery."
        ),
    ],
    check_at=Annotated[
        int | None,
        typer.Option(
            metavar="STEPS",
            help="Query the monitor once, this long after the push.",
            show_default="every step",
        ),
    ],
    stateless=Annotated[
        bool, typer.Option("--stateless", help="Keep no guard state, like the stateless export.")
    ],
    experiments=Annotated[
        list[str],
        typer.Option("--experiment", metavar="NAME", help=_EXPERIMENT_HELP, show_default=False),
    ],
    seed=options.Seed,
)


def evaluate_switch(
    *,
    source: options.PolicyGroup,
    out: options.Out = None,
    models: Annotated[dict[str, Any], _MODELS],
    config: Annotated[SwitchConfig, _CONFIG],
    compute: options.ComputeGroup,
    as_json: options.Json = False,
) -> None:
    """Run a walker with and without its guard on matched episodes."""
    with show_progress() as progress:
        result = recaudit.switch_eval(
            source.load_policy(), config, **models, out=out, compute=compute, progress=progress
        )
    if as_json:
        print_json(asdict(result))
    else:
        print_evaluation(result)
        print_footer(result)


def print_evaluation(result: SwitchResult, only: Container[str] | None = None) -> None:
    """Print an evaluation, with the tables whose keys are in `only` (default: all)."""
    baseline, switch = (result.configurations[name] for name in ("baseline", "switch"))
    print_result(
        f"With the guard, {result.policy} fell in {result.episodes - switch.survived:,} of "
        f"{result.episodes:,} episodes. Without it, in {result.episodes - baseline.survived:,}.",
        "bold",
    )
    print_result(format_sizes(result))
    for key, table in build_switch_tables(result).items():
        if only is None or key in only:
            print_titled_table(table)
    if result.diverged_episodes:
        print_result(
            f"\nThe solver diverged in {result.diverged_episodes:,} episodes. They count as falls."
        )
    for note in result.notes:
        print_result(f"\n{note}")
