"""Actuators that the policy does not know: held if they are the robot's, and otherwise ignored."""

from collections.abc import Iterator

import mujoco
import numpy as np

from recaudit.errors import RecauditError
from recaudit.robot.actuator_laws import (
    get_actuator_joints,
    get_enabled_actuators,
    get_servo_gains,
    set_affine_law,
)
from recaudit.robot.support import get_label, get_tendon_bodies
from recaudit.text import format_names

_HOLDING_FREQUENCY_RAD_S = 60.0
_TRN = mujoco.mjtTrn


def get_holding_gains(model: mujoco.MjModel, joints: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return critically damped `kp` and `kd` for each joint's inertia, stable at the time step."""
    inertia = 1 / model.dof_invweight0[model.jnt_dofadr[joints]]
    frequency = min(_HOLDING_FREQUENCY_RAD_S, 0.25 / model.opt.timestep)
    return inertia * frequency**2, 2 * inertia * frequency


def hold_unlisted_actuators(
    spec: mujoco.MjSpec,
    model: mujoco.MjModel,
    base: int,
    joints: np.ndarray,
    used: np.ndarray,
    start_qpos: np.ndarray,
) -> Iterator[str]:
    """Make the robot's other actuators in `spec` hold `start_qpos`, and yield what was done.

    Args:
        spec: The scene to edit.
        model: `spec`, compiled.
        base: The id of the robot's base body.
        joints: The ids of the joints that take targets.
        used: The ids of the actuators that serve them.
        start_qpos: The state to hold.

    Raises:
        RecauditError: For an actuator that acts on the base or on `joints` and that no action
            can drive.
    """
    data = mujoco.MjData(model)
    data.qpos[:] = start_qpos
    for compute in (
        mujoco.mj_kinematics,
        mujoco.mj_comPos,
        mujoco.mj_tendon,
        mujoco.mj_transmission,
    ):
        compute(model, data)
    targets, controlled_bodies = get_actuator_joints(model), {base, *model.jnt_bodyid[joints]}
    held, ignored, refused = list[str](), list[str](), list[str]()
    unlisted = np.setdiff1d(np.flatnonzero(get_enabled_actuators(model)), used).tolist()
    servo_joints = {targets[index] for index in unlisted if get_servo_gains(model, index)[0] > 0}
    for index in unlisted:
        label, joint = get_label(model, "actuator", index), targets[index]
        bodies = _get_actuated_bodies(model, index)
        on_tendon = model.actuator_trntype[index] == _TRN.mjTRN_TENDON
        gain, ctrl = model.actuator_gainprm[index, 0], model.actuator_ctrladr[index]
        is_motor = model.actuator_biastype[index] == mujoco.mjtBias.mjBIAS_NONE
        kp, kd = get_servo_gains(model, index)
        if base not in model.body_rootid[list(bodies)]:
            ignored.append(label)
            continue
        is_single_dof = joint >= 0 and model.jnt_type[joint] >= mujoco.mjtJoint.mjJNT_SLIDE.value
        is_separate = not bodies & controlled_bodies and set(model.body_rootid[list(bodies)]) == {
            base
        }
        if not (is_single_dof or (on_tendon and is_separate)):
            kind = _TRN(model.actuator_trntype[index]).name.removeprefix("mjTRN_").lower()
            target = get_label(model, "tendon", model.actuator_trnid[index, 0]) if on_tendon else ""
            refused.append(f"{label} (on {target or f'a {kind}'})")
            continue
        if kp <= 0:
            if not is_single_dof or joint in servo_joints:
                ignored.append(label)
                continue
            kp, kd = np.ravel(get_holding_gains(model, joint)) / model.actuator_gear[index, 0] ** 2
        element = spec.actuators[index]
        if is_motor and model.actuator_ctrllimited[ctrl] and not element.forcerange.any():
            element.forcerange = np.sort(gain * model.actuator_ctrlrange[ctrl])
            element.forcelimited = True
        set_affine_law(element, 0.0, (kp * data.actuator_length[index], -kp, -kd))
        element.ctrllimited, element.inheritrange = False, 0.0
        held.append(label)
    if refused:
        raise RecauditError(
            f"No action can drive {format_names(refused)}: they act on the base or on joints "
            "that have actuators of their own. Replace them with joint actuators, or remove them."
        )
    if held:
        yield f"These are not in policy.toml, and hold the start pose: {format_names(held)}."
    if ignored:
        yield f"These are not in policy.toml, and get a control of 0: {format_names(ignored)}."


def _get_actuated_bodies(model: mujoco.MjModel, actuator: int) -> set[int]:
    ids = [int(index) for index in model.actuator_trnid[actuator] if index >= 0]
    match model.actuator_trntype[actuator]:
        case _TRN.mjTRN_JOINT | _TRN.mjTRN_JOINTINPARENT:
            return {int(model.jnt_bodyid[ids[0]])}
        case _TRN.mjTRN_TENDON:
            return get_tendon_bodies(model, ids[0])
        case _TRN.mjTRN_BODY:
            return {ids[0]}
    return set(model.site_bodyid[ids].tolist())
