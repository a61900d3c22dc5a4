"""`recaudit audit`."""

import math
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import recaudit
from recaudit.audit.config import SAMPLINGS, TRAINING_SET, AuditConfig
from recaudit.audit.shards import Shard, ShardResult, connect_distributed
from recaudit.cli import options
from recaudit.cli.groups import OptionGroup
from recaudit.cli.terminal import (
    enforce_gate,
    print_footer,
    print_json,
    print_result,
    print_table,
    show_progress,
)
from recaudit.engines.config import ENGINES, Compute
from recaudit.env.protocol import FRAGILE_BELOW
from recaudit.errors import RecauditError, check_number
from recaudit.report.tables import CALIBRATION_NOTE, format_headline, format_rate

if TYPE_CHECKING:
    from recaudit.audit.summary import AuditResult

_DEFAULT = AuditConfig()
_BAR_WIDTH = 40


def _collect_changes(**values: Any) -> dict[str, Any]:
    """Return the `AuditConfig` fields that were given, so that `--states` can supply the rest."""
    if "tolerance" in values and "branches" in values:
        raise RecauditError("--tolerance chooses the number of branches. Leave --branches out.")
    if delays := values.pop("delays", None):
        values["delays"] = tuple(delays)
    return {name: value for name, value in values.items() if value is not False}


def _make_option(value_type: Any, usage: str, help: str, default: object = None) -> Any:
    """Return an option that is None unless given. `usage` is its flag and optional metavar."""
    flag, _, metavar = usage.partition(" ")
    shown = default is not None and str(default)
    option = typer.Option(flag, metavar=metavar or None, help=help, show_default=shown)
    return Annotated[value_type | None, option]


_CHANGES = OptionGroup(
    _collect_changes,
    snapshots=_make_option(int, "--snapshots", "States to score, per delay.", _DEFAULT.snapshots),
    branches=_make_option(int, "--branches", "Probed rollouts per snapshot.", _DEFAULT.branches),
    tolerance=_make_option(
        float, "--tolerance ERROR", "Instead of --branches: the standard error of each score."
    ),
    full_horizon=_make_option(bool, "--full-horizon", "Run every branch to the end, merging none."),
    delays=_make_option(
        list[int], "--delay STEPS", "From push to snapshot. Repeatable.", _DEFAULT.delays[0]
    ),
    undisturbed=_make_option(
        bool, "--undisturbed", "Also score states from before the push, outside the mean."
    ),
    horizon_s=_make_option(
        float, "--horizon SECONDS", "How long a branch must survive.", _DEFAULT.horizon_s
    ),
    **options.EPISODE_OPTIONS,
    kind=options.KindGroup,
    sampling=_make_option(
        str, f"--sampling {'|'.join(SAMPLINGS)}", "How probes are sampled.", _DEFAULT.sampling
    ),
    training_snapshots=_make_option(
        int,
        "--training-snapshots",
        "One-branch snapshots in a training set.",
        TRAINING_SET.training_snapshots,
    ),
    seed=_make_option(int, "--seed", "The same seed gives the same result.", _DEFAULT.seed),
)
_COMPUTE = OptionGroup(
    _collect_changes,
    engine=_make_option(str, f"--engine {'|'.join(ENGINES)}", "The physics engine.", "auto"),
    lanes=_make_option(int, "--lanes", "Parallel environments on each device.", "by engine"),
    threads=_make_option(int, "--threads", "Threads of the mujoco engine.", "every core"),
)


def run_audit(
    *,
    source: options.PolicyGroup,
    out: options.Out = None,
    changes: Annotated[dict[str, Any], _CHANGES],
    states: Annotated[
        Path | None,
        typer.Option(
            metavar="AUDIT",
            help="Score this audit's snapshots again. It supplies the settings not given.",
        ),
    ] = None,
    training_set: Annotated[
        bool,
        typer.Option(
            "--training-set", help="Make a set for `distill`: 500 held-out snapshots and many more."
        ),
    ] = False,
    fail_below: Annotated[
        float | None,
        typer.Option(
            metavar="FLOOR",
            help="Exit 1 unless the interval lies at or above this. Needs --push and --probe.",
        ),
    ] = None,
    shard: Annotated[
        str | None,
        typer.Option(metavar="I/N", help="Run as job I (0 to N-1) of N that share --out."),
    ] = None,
    distributed: Annotated[
        bool,
        typer.Option(
            "--distributed",
            help="Run as one process of jax.distributed, configured by srun or mpirun, or else by "
            "--shard and JAX_COORDINATOR_ADDRESS.",
        ),
    ] = False,
    compute_changes: Annotated[dict[str, Any], _COMPUTE],
    as_json: options.Json = False,
) -> None:
    """Score how well a pushed robot survives the next push."""
    config = replace(TRAINING_SET if training_set else _DEFAULT, **changes)
    compute = Compute(**compute_changes)
    if fail_below is not None:
        check_number("--fail-below", fail_below, 0, 1)
        if not changes.keys() >= {"push", "probe"}:
            raise RecauditError(
                "--fail-below needs fixed sizes, since calibration puts every policy's mean near "
                "0.5. Give --push LO HI and --probe LO HI."
            )
    job = None if shard is None else Shard.parse(shard)
    local_shard = None if job is None or distributed else (job.index, job.count)
    with show_progress() as progress:
        if distributed:
            progress("Connecting to the other processes")
            connect_distributed(job)
        if states is None:
            stage = partial(recaudit.run_audit, source.load_policy(), config)
        else:
            stored = recaudit.AuditFolder.open(states)
            policy = source.load_policy(default=stored.policy_path)
            compute = Compute(**{"engine": stored.run.settings["engine"]} | compute_changes)
            stage = partial(recaudit.rescore_audit, states, changes, policy=policy)
        result = stage(out=out, compute=compute, progress=progress, shard=local_shard)
    gate = None if fail_below is None else result.against_floor(fail_below)
    if as_json:
        print_json(result.to_json(), gate)
    elif isinstance(result, ShardResult):
        _print_shard(result)
    else:
        _print_audit(result)
    enforce_gate(gate, quiet=as_json)


def _print_shard(result: ShardResult) -> None:
    pending = ", ".join(map(str, result.waiting_for[:10]))
    pending += ", ..." if len(result.waiting_for) > 10 else ""
    print_result(f"Shard {Shard(*result.shard)} is done, in {result.seconds:.1f} s.", "bold")
    print_result(
        f"Chunks that remain: {result.chunks_remaining:,} of {result.chunks:,} (shards: {pending})."
    )
    print_result(f"The last shard to end writes the scores in {result.path}")


def _print_audit(result: AuditResult) -> None:
    """Print an audit: the sizes first, since calibration puts every policy's mean near 0.5."""
    print_result(f"{format_headline(result)}.", "bold")
    if len(result.calibrated) == 2:
        print_result(CALIBRATION_NOTE)
    else:
        for name in result.calibrated:
            print_result(f"The {name} sizes are calibrated.")
    if result.conditions != "nominal":
        print_result(f"Conditions: {result.conditions}. Calibration leaves them out.")
    print_result(f"Both are {result.pushes}.\n")
    low, high = result.interval
    print_result(
        f"Mean recoverability {result.mean_recoverability:.3f} (95% interval {low:.3f} to {high:.3f}; "
        f"{result.snapshots:,} snapshots by {result.branches:,} branches)\n",
        "bold",
    )
    bars = []
    for index, count in enumerate(result.histogram):
        width = math.ceil(_BAR_WIDTH * count / max(result.histogram))
        bars.append((f"{index / 10:.1f} to {(index + 1) / 10:.1f}", count, "█" * width))
    print_table(("Score", "Snapshots", ""), bars)
    print_result()
    rows = []
    if (weakest := result.weakest_direction) is not None:
        caveat = "" if result.weakest_is_clear else ", not clearly below the rest"
        survival = format_rate(result.by_direction[weakest])
        rows.append(("Weakest probe", f"pushes it {weakest}: {survival} survive{caveat}"))
    fragile = format_rate(result.hidden_fragile)
    rows += [
        ("Doomed", f"{format_rate(result.doomed)} fall with no probe"),
        ("Hidden-fragile", f"{fragile} walk on, yet score below {FRAGILE_BELOW}"),
    ]
    if result.look_fine.total:
        rows.append(("Of those, look fine", f"{format_rate(result.look_fine)} in tilt and height"))
    if len(result.by_delay) > 1:
        rows += [(f"Delay {delay}", format_rate(rate)) for delay, rate in result.by_delay.items()]
    if result.probes is not None:
        text = f"{result.probes / result.snapshots:.0f} distinct probes a snapshot, on average"
        rows.append((f"Tolerance {result.tolerance:g}", text))
    counts = [
        ("Diverged", result.diverged_branches, "branches diverged, and count as falls"),
        (
            "Fell unpushed",
            result.fell_unpushed,
            "snapshots, which score 0. Check the command ranges.",
        ),
        ("For distill", result.training_snapshots, "more snapshots of one branch each"),
    ]
    rows += [(label, f"{count:,} {text}") for label, count, text in counts if count]
    print_table(("", ""), rows)
    if result.findings:
        print_result()
    for finding in result.findings:
        print_result(f"Note: {finding}", "yellow")
    print_footer(result)
