"""Read the scene's actuators as affine force laws, which every engine can simulate."""

from typing import NamedTuple

import mujoco
import numpy as np
from jaxtyping import Bool, Int

from recaudit.errors import RecauditError
from recaudit.robot.support import get_label
from recaudit.text import format_names

_TRN, _GAIN, _BIAS, _DYN = mujoco.mjtTrn, mujoco.mjtGain, mujoco.mjtBias, mujoco.mjtDyn
_INPUT = mujoco.mjtCtrlInput
_FILTERS = (_DYN.mjDYN_FILTER.value, _DYN.mjDYN_FILTEREXACT.value)


class Law(NamedTuple):
    """The force of one actuator, per unit of its transmission's length before the gear."""

    kp: float
    """NaN, like `kd`, for a motor. 0 for a velocity servo."""
    kd: float
    gear: float
    """Force per unit of `ctrl` for a motor, and 1 for a servo."""
    low: float
    high: float
    takes_target: bool
    """Whether `ctrl` is the length or velocity itself, so that its range and filter apply to targets."""
    back_emf: float = 0.0
    """The slope of a voltage-limited DC motor's torque-speed curve, N m s/rad."""
    stall_force: float = np.inf


class SceneActuator(NamedTuple):
    """The scene's actuation of one joint."""

    id: int
    """-1 if the joint has none."""
    law: Law
    """Within the joint's own torque limits, and with the `kd` of both actuators of a pair."""
    partner: int = -1
    """The other actuator of a position-velocity pair."""
    partner_kd: float = 0.0


def get_actuator_joints(model: mujoco.MjModel) -> Int[np.ndarray, " actuators"]:
    """Return each actuator's joint id, or -1 if it has another transmission."""
    on_joint = np.isin(model.actuator_trntype, (_TRN.mjTRN_JOINT, _TRN.mjTRN_JOINTINPARENT))
    return np.where(on_joint, model.actuator_trnid[:, 0], -1)


def get_enabled_actuators(model: mujoco.MjModel) -> Bool[np.ndarray, " actuators"]:
    """Return a mask of the actuators whose group `opt.disableactuator` leaves enabled."""
    disabled = [group for group in range(31) if model.opt.disableactuator >> group & 1]
    return ~np.isin(model.actuator_group, disabled)


def format_actuators(model: mujoco.MjModel, ids: np.ndarray) -> str:
    """List actuators by name, each with its tendon if it has one."""
    return format_names(
        get_label(model, "actuator", index)
        + (
            f" (on {get_label(model, 'tendon', int(model.actuator_trnid[index, 0]))})"
            if model.actuator_trntype[index] == _TRN.mjTRN_TENDON
            else ""
        )
        for index in ids.tolist()
    )


def get_servo_gains(model: mujoco.MjModel, index: int) -> tuple[float, float]:
    """Return the stiffness and damping of any actuator, before its gear. Both are 0 for a motor."""
    if model.actuator_gaintype[index] == _GAIN.mjGAIN_DCMOTOR:
        return model.actuator_gainprm[index, 4], model.actuator_gainprm[index, 6]
    is_affine = model.actuator_biastype[index] == _BIAS.mjBIAS_AFFINE
    kp, kd = 0.0 - is_affine * model.actuator_biasprm[index, 1:3]
    return kp, kd


def read_law(model: mujoco.MjModel, index: int, *, is_held: bool = False) -> Law | None:
    """Return the law of a motor or an ungeared position or velocity servo, and otherwise None.

    An actuator that only holds a pose (`is_held`) always has one, whatever its `ctrl` means.
    """
    gain_type, dynamics = model.actuator_gaintype[index], model.actuator_dyntype[index]
    gain, bias = model.actuator_gainprm[index], model.actuator_biasprm[index]
    gear, ctrl = model.actuator_gear[model.actuator_outadr[index], 0], model.actuator_ctrladr[index]
    (kp, kd), ctrl_gain, curve = get_servo_gains(model, index), gain[0], (0.0, np.inf)
    is_motor = not (kp or kd)
    if gain_type in (_GAIN.mjGAIN_DCMOTOR.value, _GAIN.mjGAIN_PID.value):
        # The first input is the position, else the velocity, else the torque. The others stay 0.
        inputs, ctrl_gain = model.actuator_ctrlspec[index], 1.0
        takes_position = inputs & _INPUT.mjINPUT_POS.value
        takes_velocity = inputs & _INPUT.mjINPUT_VEL.value and not kp
        takes_torque = inputs == _INPUT.mjINPUT_FF.value
        is_supported = takes_torque if is_motor else takes_position or takes_velocity
        is_supported = bool(is_supported) and not (model.actuator_actnum[index] or bias[0])
        if gain_type == _GAIN.mjGAIN_DCMOTOR and gain[7] > 0:
            resistance, constant, max_voltage = gain[0], gain[1], gain[7]
            curve = (
                (constant * gear) ** 2 / resistance,
                abs(constant * gear) * max_voltage / resistance,
            )
    else:
        bias_type = model.actuator_biastype[index]
        is_supported = gain_type == _GAIN.mjGAIN_FIXED and ctrl_gain != 0
        is_supported &= bias_type == _BIAS.mjBIAS_NONE or (
            bias_type == _BIAS.mjBIAS_AFFINE and bias[0] == 0
        )
        is_supported &= is_motor or ctrl_gain == (kp or kd)
        is_supported &= dynamics == _DYN.mjDYN_NONE or (not is_motor and dynamics in _FILTERS)
    is_supported &= gear != 0 if is_motor else gear == 1
    if not (is_supported or is_held):
        return None
    bounds = [[-np.inf, np.inf]]
    if model.actuator_forcelimited[index]:
        bounds.append(sorted(model.actuator_forcerange[index] * gear))
    if is_supported and is_motor and model.actuator_ctrllimited[ctrl]:
        bounds.append(sorted(model.actuator_ctrlrange[ctrl] * ctrl_gain * gear))
    low, high = max(bound[0] for bound in bounds), min(bound[1] for bound in bounds)
    if is_motor or not (is_supported or kp):
        return Law(np.nan, np.nan, ctrl_gain * gear or 1.0, low, high, False, *curve)
    return Law(kp * gear**2, kd * gear**2, 1.0, low, high, bool(is_supported), *curve)


def get_joint_force_range(model: mujoco.MjModel, joint: int) -> tuple[float, float]:
    """Return the joint's bounds on the sum of its actuators' torques."""
    low, high = model.jnt_actfrcrange[joint]
    return (low, high) if model.jnt_actfrclimited[joint] else (-np.inf, np.inf)


def read_actuator(
    model: mujoco.MjModel,
    joint: int,
    ids: np.ndarray,
    *,
    is_held: bool = False,
    takes_velocity: bool = False,
) -> SceneActuator:
    """Read the actuators `ids` of `joint`: none, one, or a position-velocity pair.

    The pair's position actuator receives the target, unless `takes_velocity` is set.
    """
    low, high = get_joint_force_range(model, joint)
    if not len(ids):
        return SceneActuator(-1, Law(np.nan, np.nan, 1.0, low, high, False))
    laws = {i: law for i in ids.tolist() if (law := read_law(model, i, is_held=is_held))}
    order = sorted(laws, key=lambda i: (laws[i].kp == 0) != takes_velocity)
    is_pair = len(laws) == 2 and sorted(np.sign([law.kp for law in laws.values()])) == [0, 1]
    is_pair &= not any(law.back_emf for law in laws.values())
    if len(laws) < len(ids) or (len(ids) > 1 and not is_pair):
        raise RecauditError(
            f"Joint '{model.joint(joint).name}' needs one <motor>, one ungeared <position>, "
            f"<velocity>, <pid> or <dcmotor>, a <position> with a <velocity>, or no actuator, and has "
            f"{format_actuators(model, ids)}. A <pid> or <dcmotor> needs a position, velocity or torque "
            "input, and no internal state or cogging. Change the scene's actuators, or run your "
            "own loop with --controller."
        )
    law = laws[order[0]]
    law = law._replace(low=max(low, law.low), high=min(high, law.high))
    if not is_pair:
        return SceneActuator(order[0], law)
    partner = laws[order[1]]
    law = law._replace(kp=law.kp + partner.kp, kd=law.kd + partner.kd)
    return SceneActuator(order[0], law, order[1], partner.kd)


def set_affine_law(
    element: mujoco.MjsActuator, gain: float, bias: tuple[float, ...] | None
) -> None:
    """Make `element` a single-input actuator with the force `gain * ctrl + bias . (1, length, velocity)`."""
    if element.gaintype != _GAIN.mjGAIN_FIXED:
        element.dyntype, element.actdim, element.actearly = _DYN.mjDYN_NONE, -1, False
        element.ctrlspec = 0
    element.gaintype, element.gainprm[:], element.biasprm[:] = _GAIN.mjGAIN_FIXED, 0, 0
    element.biastype = _BIAS.mjBIAS_NONE if bias is None else _BIAS.mjBIAS_AFFINE
    if bias and bias[2] > 0 and bias[1] == -gain:
        gain = np.nextafter(gain, np.inf)  # else the compiler reads bias[2] as a damping ratio
    element.gainprm[0], element.biasprm[:3] = gain, bias or 0
