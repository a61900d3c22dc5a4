"""`recaudit train`."""

from contextlib import chdir, nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import recaudit
from recaudit.audit.config import RECOVERY_SET
from recaudit.cli import options
from recaudit.cli.groups import OptionGroup, expand_groups
from recaudit.cli.terminal import print_json, print_result, show_progress
from recaudit.train.config import RecoveryConfig, ShapedConfig, TrainConfig

if TYPE_CHECKING:
    from recaudit.train.stage import TrainResult

app = typer.Typer(
    help="Train a policy with PPO. Ctrl-C saves; the same command resumes.", no_args_is_help=True
)

_TRAIN_OPTIONS = {
    "steps": Annotated[int, typer.Option(help="Control steps to train for.")],
    "minutes": Annotated[
        float | None,
        typer.Option(help="Stop sooner if the steps would take longer.", show_default="no limit"),
    ],
    "batch_lanes": Annotated[
        int, typer.Option(help="Environments per iteration, a multiple of 64.")
    ],
    "seed": options.Seed,
}
Weight = Annotated[
    float, typer.Option(help="Reward per second for a score of 1. At 0, it is plain fine-tuning.")
]
Nominal = Annotated[
    bool,
    typer.Option(
        "--nominal",
        help="Train on the scene as written: no randomised conditions, and its own physics step.",
    ),
]


@app.command("walk")
@expand_groups
def train_walk(
    *,
    out: options.Out = None,
    config: Annotated[TrainConfig, OptionGroup(TrainConfig, **_TRAIN_OPTIONS)],
    compute: options.ComputeGroup,
    as_json: options.Json = False,
) -> None:
    """Train the bundled humanoid to walk, from scratch."""
    with show_progress() as progress:
        result = recaudit.train_walk(config, out=out, compute=compute, progress=progress)
    _print_training(result, as_json)


@app.command("recovery")
@expand_groups
def train_recovery(
    *,
    directories: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="[AUDIT]...",
            help="Audits of one policy. A policy directory is audited first.",
            show_default="the bundled walker",
        ),
    ] = None,
    out: options.Out = None,
    config: Annotated[RecoveryConfig, OptionGroup(RecoveryConfig, **_TRAIN_OPTIONS)],
    nominal: Nominal = False,
    compute: options.ComputeGroup,
    term: options.Terms = None,
    as_json: options.Json = False,
) -> None:
    """Fine-tune an audited policy from its fragile snapshots, rewarded for staying up."""
    config = replace(config, conditions=None, coarse=False) if nominal else config
    with show_progress() as progress:
        from recaudit.policy.directory import DESCRIPTION
        from recaudit.store.paths import get_cache_directory

        terms = options.load_terms(term)

        def resolve_audit(directory: Path | None) -> Path:
            if directory is not None and not (directory / DESCRIPTION).is_file():
                return directory
            policy = recaudit.load_policy(directory and directory.absolute(), terms)
            # With `--out .`, an audit under ./runs would make the output directory non-empty.
            use_cache = out is not None and out.resolve() == Path.cwd()
            audit_root = get_cache_directory().absolute()
            if use_cache:
                audit_root.mkdir(parents=True, exist_ok=True)
            with chdir(audit_root) if use_cache else nullcontext():
                audit = recaudit.run_audit(policy, RECOVERY_SET, compute=compute, progress=progress)
            return audit_root / audit.path if use_cache else audit.path

        audits = list(map(resolve_audit, directories)) if directories else [resolve_audit(None)]
        result = recaudit.train_recovery(
            audits, config, terms=terms, out=out, compute=compute, progress=progress
        )
    _print_training(result, as_json)


@app.command("shaped")
@expand_groups
def train_shaped(
    *,
    source: options.PolicyGroup,
    monitor: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="The policy's monitor.", show_default="the bundled monitor"
        ),
    ] = None,
    out: options.Out = None,
    config: Annotated[ShapedConfig, OptionGroup(ShapedConfig, **_TRAIN_OPTIONS, weight=Weight)],
    nominal: Nominal = False,
    compute: options.ComputeGroup,
    as_json: options.Json = False,
) -> None:
    """Fine-tune a walker with a reward proportional to its monitor's score."""
    config = replace(config, conditions=None, coarse=False) if nominal else config
    with show_progress() as progress:
        result = recaudit.train_shaped(
            source.load_policy(), monitor, config, out=out, compute=compute, progress=progress
        )
    _print_training(result, as_json)


def _print_training(result: TrainResult, as_json: bool) -> None:
    if as_json:
        print_json(asdict(result))
        return
    print_result(
        f"Trained for {result.steps:,} steps in {result.seconds:.0f} s on the {result.engine} engine."
    )
    verdict = "It walks" if result.walks else "It does not walk yet, and needs more --steps"
    print_result(f"{verdict}. Its tracking error is {result.tracking_error:.3f} m/s.", "bold")
    print_result(f"The policy and its training curve are in {result.path}")
