"""Compare recorded `ctrl` with the computed one, and find the gain or mapping that differs."""

from functools import partial

import numpy as np

from recaudit.check.trace import Trace, measure_step_error
from recaudit.check.trace_causes import (
    CTRL_TOLERANCE,
    OBS_TOLERANCE,
    Explanation,
    Signals,
    all_close,
    describe_first_mismatch,
    explain_mismatch,
    find_differing_columns,
)
from recaudit.policy.directory import Policy
from recaudit.robot.robot import Robot
from recaudit.text import format_names

_FIXES = {
    "order": "Correct the order of action.joints or joints.names.",
    "scale": "Correct action.scale.",
    "sign": "Negate action.scale for them.",
    "default pose": "Correct action.offset or, for absolute targets, joints.default.",
    "clip": "Correct action.clip, target_min or target_max.",
}


def compare_ctrl(
    policy: Policy, trace: Trace, ctrl: Signals, targets: Signals
) -> tuple[float, Explanation | None, bool]:
    """Compare `ctrl`, in actuator order, with the actuator inputs for the joint `targets`.

    Return the largest error, its cause if any, and whether only the actuator order differs.
    """
    robot, actuators = policy.robot, policy.robot.actuators
    torques = actuators.compute_torque(targets, trace.qpos, trace.qvel)
    is_pd, recorded = policy.description.joints.control == "pd", ctrl[:, actuators.ids]
    # A position actuator takes an angle, so its `ctrl` is a relative target plus the joint angle.
    origin = (~actuators.is_absolute & (actuators.kp > 0)) * trace.qpos[:, actuators.qpos_index]
    linkage = actuators.linkage
    motor_ctrl = linkage.map_torques(torques) / actuators.gear
    servo_ctrl = linkage.map_angles(targets + origin)
    computed = motor_ctrl if is_pd else servo_ctrl
    if is_pd:  # many loops clip the torque themselves, which changes nothing
        limited = linkage.map_torques(np.clip(torques, *actuators.limits.T)) / actuators.gear
        is_closer = np.abs(limited - recorded) < np.abs(computed - recorded)
        computed = np.where(is_closer, limited, computed)
    max_error = float(np.abs(computed - recorded).max())
    if all_close(computed, recorded, CTRL_TOLERANCE):
        return max_error, None, False

    # Permuted columns mean swapped joints, or only another actuator order. A torque depends on its
    # own joint's state, which excludes a swap. For targets, the simulated motion decides.
    nearest = [np.abs(ctrl - column[:, None]).max(axis=0).argmin() for column in computed.T]
    if all_close(computed, ctrl[:, nearest], CTRL_TOLERANCE):
        measure_error = partial(measure_step_error, robot, trace)
        if is_pd or measure_error(targets) < measure_error(recorded - origin):
            return float(np.abs(computed - ctrl[:, nearest]).max()), None, True

    reason: Explanation | None
    if all_close(servo_ctrl if is_pd else motor_ctrl, recorded, CTRL_TOLERANCE):
        content, setting = ("targets", "position") if is_pd else ("torques", "pd")
        reason = "control", f'The trace holds {content}. Set joints.control = "{setting}".'
    elif linkage.is_linked.any():  # the explanations take each column for one joint
        reason = None
    elif is_pd:
        reason = _explain_torques(robot, trace, targets, recorded * actuators.gear)
    else:
        reason = _explain_targets(robot, targets, recorded - origin)
    error = describe_first_mismatch(computed, recorded, robot.joint_names, CTRL_TOLERANCE)
    fallback = "unknown", f"{error} Record ctrl of each control step's first physics step."
    return max_error, reason or fallback, False


def _explain_torques(
    robot: Robot, trace: Trace, targets: Signals, torques: Signals
) -> Explanation | None:
    """Fit each joint's PD gains. If they match, explain the targets that `torques` imply."""
    actuators, mismatches = robot.actuators, []
    angles, velocities = trace.qpos[:, actuators.qpos_index], trace.qvel[:, actuators.qvel_index]
    computed = actuators.compute_torque(targets, trace.qpos, trace.qvel)
    for joint in np.flatnonzero(find_differing_columns(computed, torques, CTRL_TOLERANCE)):
        torque = torques[:, joint]
        unclipped = (torque > torque.min()) & (torque < torque.max())
        parts = [-angles[:, joint], -velocities[:, joint], targets[:, joint], np.ones(len(torque))]
        inputs, torque = np.column_stack(parts)[unclipped], torque[unclipped]
        fit = np.linalg.lstsq(inputs, torque)[0]
        if len(inputs) <= len(parts) or not all_close(inputs @ fit, torque, CTRL_TOLERANCE):
            continue
        (stiffness, kd, target_gain), name = fit[:3], robot.joint_names[joint]
        own_kp, own_kd = actuators.kp[joint], actuators.kd[joint]
        is_absolute = abs(stiffness) > 10 * CTRL_TOLERANCE
        if is_absolute != (actuators.is_absolute[joint] and own_kp > 0):
            return "control", (
                f"The trace's target at {name} is {'' if is_absolute else 'not '}an absolute "
                "angle. Correct action.relative, or joints.kp, which is 0 for a velocity target."
            )
        kp = stiffness if is_absolute else target_gain * (own_kp > 0)
        if not np.allclose([kp, kd], [own_kp, own_kd], rtol=1e-4, atol=1e-4):
            expected = f"{own_kp:.5g} and {own_kd:.5g}"
            mismatches.append(f"kp {kp:z.5g} and kd {kd:.5g} at {name}, not {expected}")
    if mismatches:
        return "gains", f"The trace has {format_names(mismatches, '; ')}. Correct joints.kp and kd."
    gain = actuators.target_gain
    implied = targets + np.divide(torques - computed, gain, out=0 * computed, where=gain > 0)
    return _explain_targets(robot, targets, implied)


def _explain_targets(robot: Robot, computed: Signals, recorded: Signals) -> Explanation | None:
    if all_close(computed, recorded):
        return None
    pose = robot.default_target.copy()
    pose[robot.driven] = robot.action_offset
    if reason := explain_mismatch(computed, recorded, robot.joint_names, OBS_TOLERANCE, pose):
        cause, detail = reason
        return cause, f"{detail} {_FIXES.get(cause, '')}".strip()
    for side, raw, smooth in (("trace", computed, recorded), ("policy", recorded, computed)):
        lag, residual = (smooth[:-1] - raw[1:]).ravel(), (smooth[1:] - raw[1:]).ravel()
        weight = (lag @ residual) / max(lag @ lag, 1e-12)
        if 0 < weight < 1 and all_close(weight * lag, residual):
            detail = f"Only the {side} keeps {weight:.3g} of the previous target."
            return "filter", f"{detail} Correct action.filter."
    return None
