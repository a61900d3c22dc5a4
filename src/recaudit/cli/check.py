"""`recaudit check`."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import recaudit
from recaudit.cli import options
from recaudit.cli.terminal import print_json, print_result, print_table, show_progress
from recaudit.errors import RecauditError

if TYPE_CHECKING:
    from recaudit.check.stage import CheckResult
    from recaudit.check.trace_compare import TraceComparison
    from recaudit.policy.directory import Policy
    from recaudit.scenarios.steering import AxisResponse


def check_policy(
    *,
    source: options.PolicyGroup,
    trace: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="An .npz recording from your own loop, to compare with."),
    ] = None,
    command: Annotated[
        tuple[float, float, float] | None,
        typer.Option(
            metavar="VX VY YAW",
            help="The command of a trace that holds none.",
            show_default="read from its observations",
        ),
    ] = None,
    command_values: options.CommandValuesGroup = None,
    seed: options.Seed = 0,
    compute: options.ComputeGroup,
    as_json: options.Json = False,
) -> None:
    """Show a policy's observation and joint layout, test its walk, and compare it with a trace."""
    with show_progress() as progress:
        # `check_policy` decides whether the class replaces the network or is compared with it.
        is_scene = source.policy and source.policy.is_file() and source.policy.suffix != ".toml"
        policy = (source if is_scene else replace(source, controller=None)).load_policy()
        if command_values:
            policy = policy.with_command_values(command_values)
        result = recaudit.check_policy(
            policy,
            controller=None if is_scene else source.controller,
            trace=trace,
            command=command and _extend_command(policy, command),
            seed=seed,
            compute=compute,
            progress=progress,
        )
    if as_json:
        print_json(result.summary())
    else:
        if result.joints:
            _print_layout(policy, result)
        _print_verdict(result)
    if not result.passed:
        raise typer.Exit(1)


def _extend_command(policy: Policy, command: tuple[float, float, float]) -> Any:
    """Append the commands after `yaw` to `command`. Each must have a single value."""
    values = list(command)
    for name, (low, high) in list(policy.description.commands.ranges.items())[3:]:
        if low < high:
            raise RecauditError(
                f"--command does not set {name}. Add --command-value {name}=VALUE, or omit --command."
            )
        values.append(low)
    return tuple(values)


def _print_layout(policy: Policy, result: CheckResult) -> None:
    robot, observation = policy.robot, policy.description.observation
    print_result(
        f"{result.policy}: {robot.mass:.1f} kg, {policy.description.joints.control} control every "
        f"{robot.control_s:g} s, in {robot.substeps} physics steps.",
        "bold",
    )
    history = ""
    if any(row.frames > 1 for row in result.observation):
        order = observation.order.replace("_", " ")
        history = f", stacked by {observation.stacking}, {order}, starting from {observation.fill}"
    print_result(f"\nObservation: {policy.observer.size} values{history}", "bold")
    rows: list[list[object]] = [
        [f"{r.start}:{r.stop}", r.term, r.width, r.frames, _format_scales(r.scale), r.source]
        for r in result.observation
    ]
    print_table(["slice", "term", "width", "frames", "scale", "from"], rows)
    print_result("\nJoints", "bold")
    rows = []
    for joint in result.joints:
        action = "held" if joint.action is None else joint.action
        values = (
            joint.default,
            joint.action_scale,
            joint.kp,
            joint.kd,
            joint.torque_limit,
            joint.armature,
        )
        rows.append([action, joint.name, joint.actuator, *map(_format_number, values)])
    header = ["action", "joint", "actuator", "default", "scale", "kp", "kd", "torque", "armature"]
    print_table(header, rows)


def _print_verdict(result: CheckResult) -> None:
    if result.walk.axes:
        print_result("\nCommand response", "bold")
        header = ["axis", "commanded", "measured", "gain", "status"]
        print_table(header, [_format_axis(axis) for axis in result.walk.axes])
    print_result()
    for finding in result.findings:
        print_result(f"Note: {finding}", "yellow")
    if result.network_error is not None:
        verb = "agree within" if result.network_agrees else "differ by"
        print_result(f"JAX and ONNX Runtime {verb} {result.network_error:.1e} on this network.")
    if result.walk.walks:
        print_result(
            f"It walks: {result.walk.describe()}. Its tracking error is {result.tracking_error:.3f} m/s.",
            "bold",
        )
    else:
        print_result(f"It does not walk as commanded: {result.walk.describe()}.", "bold red")
    if result.trace is not None:
        _print_trace(result.trace)
    if (comparison := result.controller) is not None:
        verdict = "differs from" if comparison.differences else "matches"
        print_result(
            f"It {verdict} the controller. The largest gap in {comparison.steps:,} steps: "
            f"{comparison.max_step_error_rad:.1e} rad.",
            "bold red" if comparison.differences else "bold",
        )
    for difference in result.differences:
        print_result(f"  {difference.where} ({difference.cause}): {difference.detail}")
    for note in result.trace.notes if result.trace else ():
        print_result(f"Note: {note}", "yellow")


def _format_axis(axis: AxisResponse) -> list[str]:
    commanded = f"{axis.commanded[0]:zg} to {axis.commanded[1]:zg} {axis.unit}"
    if axis.measured is None:
        return [axis.axis, commanded, "-", "-", axis.status]
    measured = f"{axis.measured[0]:z.2f} to {axis.measured[1]:z.2f} {axis.driven_axis}"
    return [axis.axis, commanded, measured, f"{axis.gain:z.2f}", axis.status]


def _print_trace(trace: TraceComparison) -> None:
    errors = {
        "obs": trace.max_obs_error,
        "action": trace.max_action_error,
        "ctrl": trace.max_ctrl_error,
    }
    maxima = ", ".join(f"{name} {error:.1e}" for name, error in errors.items() if error is not None)
    verdict, style = ("differs from", "bold red") if trace.differences else ("matches", "bold")
    print_result(
        f"It {verdict} the trace. The largest gaps in {trace.steps:,} steps: {maxima}.", style
    )


def _format_number(value: float | None) -> str:
    return "-" if value is None else f"{value:.4g}"


def _format_scales(values: list[float]) -> str:
    return " ".join(map(_format_number, values[:1] if len(set(values)) == 1 else values))
