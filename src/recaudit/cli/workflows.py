"""`recaudit run` and `recaudit harden`."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

import recaudit
from recaudit.cli import compare, options, switch
from recaudit.cli.groups import OptionGroup
from recaudit.cli.terminal import (
    print_json,
    print_result,
    print_status,
    print_titled_table,
    show_progress,
)
from recaudit.report.tables import build_rounds_table
from recaudit.workflows.config import HardenConfig, RunConfig

if TYPE_CHECKING:
    from recaudit.workflows.plans import Plan

_RUN_OPTIONS = {
    "budget_minutes": Annotated[
        float,
        typer.Option(
            "--budget", metavar="MINUTES", help="Total time. Training gets the remainder."
        ),
    ],
    "push": options.Push,
    "probe": options.Probe,
    "kind": options.KindGroup,
    "seed": options.Seed,
}
TrackingMargin = Annotated[
    float, typer.Option(metavar="M/S", help="The maximum increase of the planar tracking error.")
]
_HARDEN_CONFIG = OptionGroup(HardenConfig, **_RUN_OPTIONS, tracking_margin=TrackingMargin)


def run_pipeline(
    *,
    source: options.PolicyGroup,
    out: options.Out = None,
    estimate: Annotated[
        bool, typer.Option("--estimate", help="Print the plan and its time, and stop.")
    ] = False,
    config: Annotated[RunConfig, OptionGroup(RunConfig, **_RUN_OPTIONS)],
    compute: options.ComputeGroup,
    as_json: options.Json = False,
) -> None:
    """Audit a policy, then build, measure and export a guard for it. The same command resumes."""
    if estimate:
        with show_progress() as progress:
            policy = source.load_policy()
            plan = recaudit.estimate_run(policy, config, compute=compute, progress=progress)
        print_json(asdict(plan)) if as_json else print_result(_format_run_plan(plan))
        return
    with show_progress() as progress:
        result = recaudit.run_pipeline(
            source.load_policy(),
            config,
            out=out,
            compute=compute,
            progress=progress,
            planned=lambda plan: print_status(_format_run_plan(plan)),
        )
    if as_json:
        print_json(asdict(result))
        return
    switch.print_evaluation(result.evaluation, ("survival", "undisturbed", "conditions"))
    _print_findings(result.findings)
    print_result(
        f"\n{result.seconds / 60:.1f} min, with {result.training_steps:,} steps of training."
    )
    print_result(f"The guard is {result.path / 'export/guard/policy.onnx'}")
    print_result(f"The report is {result.path / 'report/report.html'}")


def harden_policy(
    *,
    source: options.PolicyGroup,
    out: options.Out = None,
    config: Annotated[HardenConfig, _HARDEN_CONFIG],
    compute: options.ComputeGroup,
    as_json: options.Json = False,
) -> None:
    """Distill a guard into the policy's own network. The same command resumes.

    POLICY may be a finished `run` directory, whose guard is then reused.
    """
    with show_progress() as progress:
        result = recaudit.harden_policy(
            source.policy if source.controller is None else source.load_policy(),
            config,
            terms=options.load_terms(source.term),
            out=out,
            compute=compute,
            progress=progress,
            planned=lambda plan: print_status(_format_harden_plan(plan, config.budget_minutes)),
        )
    summary = asdict(result)
    if as_json:
        print_json(summary)
        return
    print_result(result.verdict, "bold")
    print_titled_table(build_rounds_table(summary))
    if (comparison := result.judgement) is not None:
        print_result()
        compare.print_comparison(comparison)
    _print_findings(result.findings)
    reason = "the gain stopped" if result.stopped_by == "gain" else "the budget ran out"
    print_result(
        f"\n{result.seconds / 60:.1f} min, until {reason}. The policy is {result.path / 'policy.onnx'}"
    )
    print_result(f"The report is {result.path / 'report/report.html'}")


def _format_stage_minutes(seconds: dict[str, float]) -> str:
    return ", ".join(f"{stage} {value / 60:.1f}" for stage, value in seconds.items())


def _format_run_plan(plan: Plan) -> str:
    note = "" if plan.across_conditions else " There is no time for the sweep over conditions."
    return (
        f"This should take {sum(plan.seconds.values()) / 60:.0f} min at {plan.steps_per_second:,.0f} "
        f"steps a second: {_format_stage_minutes(plan.seconds)}. It audits {plan.snapshots:,} snapshots, "
        f"learns from {plan.training_snapshots:,} more, and evaluates on {plan.episodes:,} episodes.{note}"
    )


def _format_harden_plan(plan: Plan, budget: float) -> str:
    return (
        f"This takes up to {budget:g} min at {plan.steps_per_second:,.0f} steps a second, of which "
        f"{plan.learning_s / 60:.1f} min are training. The best round is judged on "
        f"{plan.episodes:,} fresh episodes."
    )


def _print_findings(findings: tuple[str, ...]) -> None:
    for finding in findings:
        print_result(f"\nFrom the check: {finding}")
