"""Compare a trace with what the policy computes from the same states."""

from dataclasses import dataclass

import numpy as np

from recaudit.check.trace import (
    Trace,
    infer_commands,
    make_readings,
    measure_step_error,
    replay_obs,
    replay_targets,
)
from recaudit.check.trace_causes import (
    Difference,
    Signals,
    all_close,
    describe_first_mismatch,
    explain_mismatch,
    format_values,
)
from recaudit.check.trace_control import compare_ctrl
from recaudit.check.trace_observation import compare_obs
from recaudit.policy.directory import Policy
from recaudit.scenarios.inspection import ACTION_TOLERANCE, compute_max_difference

_STEP_TOLERANCE_RAD = 1e-3
"""Rounding causes a step error of up to 1e-4 rad where the solver has few iterations."""


@dataclass(frozen=True, kw_only=True)
class TraceComparison:
    """The largest errors between a trace and the policy, and their likely causes."""

    steps: int
    max_obs_error: float
    max_action_error: float
    max_ctrl_error: float | None
    step_error_rad: float
    """The joint error of a simulated control step. It does not affect `passed`."""
    differences: list[Difference]
    """In the order of the control step, so the first is the one to correct. Empty on a match."""
    notes: list[str]


def compare_trace(policy: Policy, trace: Trace) -> TraceComparison:
    """Rebuild `obs` and `action` from the recorded states, and `ctrl` from the recorded actions."""
    robot, notes = policy.robot, []
    commands = trace.command
    if commands is None:
        commands = infer_commands(policy, trace)
        travel = np.diff(trace.qpos[:, robot.base_qpos : robot.base_qpos + 2][[0, -1]], axis=0)
        speed = np.linalg.norm(travel) / ((len(commands) - 1) * robot.control_s)
        notes.append(
            f"The trace has no command, so it was read from obs and its scale is unchecked: "
            f"{format_values(commands[-1])}, under which the robot moved at {speed:.2f} m/s. "
            "Give --command to check it."
        )
    readings = make_readings(robot, trace, commands)
    obs = replay_obs(policy, readings)
    differences = compare_obs(policy, readings, obs, trace.obs)
    if trace.command is None and any(found.where != "command" for found in differences):
        # The command was read from a layout that has now proved wrong.
        differences = [found for found in differences if found.where != "command"]
    action = _compute_actions(policy, trace, obs)
    # Only an action error on the recorded observations is attributable to the network.
    from_recorded_obs = _compute_actions(policy, trace, trace.obs) if differences else action
    if not all_close(from_recorded_obs, trace.action, ACTION_TOLERANCE):
        differences.append(_explain_actions(policy, from_recorded_obs, trace.action))

    targets, ctrl_error = replay_targets(robot, trace), None
    if trace.ctrl is not None:
        ctrl_error, reason, reordered = compare_ctrl(policy, trace, trace.ctrl, targets)
        # An earlier difference explains a ctrl error of unknown cause.
        if reason and (reason[0] != "unknown" or not differences):
            differences.append(Difference("ctrl", *reason))
        if reordered:
            notes.append("The trace has the actuators in another order. Each joint's ctrl agrees.")
    else:
        notes.append("The trace has no ctrl, so the action scale, offset and gains are unchecked.")
    error = measure_step_error(robot, trace, targets)
    if error > _STEP_TOLERANCE_RAD and not differences:
        notes.append(
            f"A control step from a recorded state typically ends {error:.2g} rad from the next one. "
            "Unless the trace is from another simulator, check gains, armature, torque limits "
            "and timing."
        )
    return TraceComparison(
        steps=len(obs),
        max_obs_error=compute_max_difference(obs, trace.obs),
        max_action_error=compute_max_difference(action, trace.action),
        max_ctrl_error=ctrl_error,
        step_error_rad=error,
        differences=differences,
        notes=notes,
    )


def _compute_actions(policy: Policy, trace: Trace, obs: Signals) -> Signals:
    """Return the network's outputs, clipped if the recorded actions are within the clip range."""
    outputs, clip = policy.network.run_sequence(obs), policy.robot.clip_action
    within_bounds = all_close(np.asarray(clip(trace.action)), trace.action, ACTION_TOLERANCE)
    return np.asarray(clip(outputs) if within_bounds else outputs, float)


def _explain_actions(policy: Policy, computed: Signals, recorded: Signals) -> Difference:
    names = policy.robot.driven_names
    if reason := explain_mismatch(computed, recorded, names, ACTION_TOLERANCE):
        cause, detail = reason
        return Difference("action", cause, f"{detail} Record the network's own output.")
    error = describe_first_mismatch(computed, recorded, names, ACTION_TOLERANCE)
    if policy.network.memory_size and all_close(computed[:1], recorded[:1], ACTION_TOLERANCE):
        return Difference("action", "history", f"{error} Carry the recurrent state between steps.")
    return Difference(
        "action",
        "network",
        f"{error} The ONNX file has other weights or lacks the normalizer, or the recording "
        "sampled its actions or began within an episode."
        + " Or network.initial_state differs."
        * bool(policy.network.memory_size),
    )
