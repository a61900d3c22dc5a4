"""Give each controlled joint an actuator that takes the policy's target.

A PD loop over motors is folded into affine actuators, so that the engine runs it at the physics
rate. If that changes the trajectory, the torque is computed before each physics step instead.
"""

from dataclasses import replace

import mujoco
import numpy as np

from recaudit.errors import RecauditError, check_choice
from recaudit.robot.actuator_laws import (
    SceneActuator,
    format_actuators,
    get_joint_force_range,
    read_actuator,
    set_affine_law,
)
from recaudit.robot.actuators import Actuators
from recaudit.robot.config import Action, Joints
from recaudit.robot.holding import get_holding_gains, hold_unlisted_actuators
from recaudit.robot.joints import expand_per_joint, find_joints, require_all
from recaudit.robot.linkage import Linkage, find_linkage, solve_servo_gains
from recaudit.robot.scene import compile_spec
from recaudit.text import format_names

_SAME_TRAJECTORY = 1e-7
"""The largest gap in `qpos` between a folded and a plain PD loop that is still rounding."""


def read_actuators(
    model: mujoco.MjModel, joints: Joints, action: Action
) -> tuple[list[SceneActuator], Linkage]:
    """Return the scene's actuation of each joint in `joints.names`, in joint space."""
    ids = find_joints(model, joints.names)
    is_driven = np.isin(joints.names, action.joints or joints.names)
    kp = expand_per_joint("joints.kp", joints.kp, joints.names)
    linkage = find_linkage(model, ids, is_driven, ~np.isnan(kp))
    found = []
    for row, (joint, own) in enumerate(zip(ids, linkage.ids, strict=True)):
        if linkage.is_linked[row]:
            law = linkage.compute_joint_law(row, *get_joint_force_range(model, joint))
            found.append(SceneActuator(own[0], law))
        else:
            found.append(
                read_actuator(
                    model, joint, own, is_held=not is_driven[row], takes_velocity=kp[row] == 0
                )
            )
    return found, linkage


def configure_actuators(
    spec: mujoco.MjSpec, joints: Joints, action: Action, base: int, start_qpos: np.ndarray
) -> tuple[mujoco.MjModel, Actuators]:
    """Edit `spec` so that `ctrl` holds joint targets, and compile it."""
    model = compile_spec(spec)
    _require_single(model, model.actuator_outnum)
    found, linkage = read_actuators(model, joints, action)
    actuators = _resolve_gains(model, joints, action, found, linkage)
    ids = find_joints(model, joints.names)
    used = np.concatenate(linkage.ids)
    held = hold_unlisted_actuators(spec, model, base, ids[~linkage.is_passive], used, start_qpos)
    findings = (*held, *actuators.findings)
    for row in np.flatnonzero(actuators.ids < 0).tolist():
        actuators.ids[row] = len(spec.actuators)
        _add_actuator(spec, joints.names[row])
    if model.nu != model.nactuator or model.na:  # the rewrite may drop inputs and activations
        for key in spec.keys:
            key.ctrl, key.act = [], []
    for row, (name, each) in enumerate(zip(joints.names, found, strict=True)):
        if each.law.back_emf:  # a damper, which the motor cancels until its voltage saturates
            set_affine_law(_add_actuator(spec, name), 0.0, (0.0, 0.0, -each.law.back_emf))
        if each.law.back_emf or each.partner >= 0 or linkage.is_linked[row]:
            limit, (low, high) = actuators.max_torque[row], get_joint_force_range(model, ids[row])
            bounds = (
                actuators.limits[row] if each.law.back_emf else (max(low, -limit), min(high, limit))
            )
            if np.isfinite(bounds).all():
                joint = spec.joint(name)
                joint.actfrcrange, joint.actfrclimited = bounds, mujoco.mjtLimited.mjLIMITED_TRUE
    actuators = replace(actuators, ctrl_count=len(spec.actuators), findings=findings)
    explicit = replace(actuators, explicit=True)
    if joints.control == "pd" and linkage.is_linked.any():
        return _compile_actuators(spec, model, explicit, found, joints), explicit
    folded = _compile_actuators(spec, model, actuators, found, joints)
    if joints.control == "position" or model.opt.integrator == mujoco.mjtIntegrator.mjINT_EULER:
        return folded, actuators
    plain = _compile_actuators(spec, model, explicit, found, joints)
    # With only joint damping, implicitfast is Euler with implicit damping, under which folding is exact.
    folded.opt.integrator = mujoco.mjtIntegrator.mjINT_EULER
    folded.opt.disableflags &= ~int(mujoco.mjtDisableBit.mjDSBL_EULERDAMP)
    expected = _simulate_saturated(plain, explicit, start_qpos)
    gap = _simulate_saturated(folded, actuators, start_qpos) - expected
    return (folded, actuators) if np.abs(gap).max() < _SAME_TRAJECTORY else (plain, explicit)


def _require_single(model: mujoco.MjModel, counts: np.ndarray) -> None:
    if (counts != 1).any():
        raise RecauditError(
            f"{format_actuators(model, np.flatnonzero(counts != 1))} must have one input and one "
            "output. Use <motor> or <position> actuators."
        )


def _add_actuator(spec: mujoco.MjSpec, joint: str) -> mujoco.MjsActuator:
    # opt.disableactuator cannot disable group 31.
    return spec.add_actuator(target=joint, trntype=mujoco.mjtTrn.mjTRN_JOINT, group=31)


def _resolve_gains(
    model: mujoco.MjModel,
    joints: Joints,
    action: Action,
    found: list[SceneActuator],
    linkage: Linkage,
) -> Actuators:
    """Combine the description's gains and limits with the scene's. A missing actuator has id -1."""
    names, ids, findings = joints.names, find_joints(model, joints.names), []

    def format_joints(mask: np.ndarray) -> str:
        return format_names(np.array(names)[mask])

    for name in action.torque_joints or ():
        check_choice("joint in action.torque_joints", name, action.joints or names)
    is_driven = np.isin(names, action.joints or names)
    takes_torque = np.isin(names, action.torque_joints or ())
    has_no_pd = takes_torque | linkage.is_passive
    scene_kp, scene_kd, gear, low, high, *_ = np.array([each.law for each in found]).T
    no_gain = np.isnan(expand_per_joint("joints.kp", joints.kp, names, scene_kp))
    if (no_gain := no_gain & ~is_driven & ~has_no_pd).any():
        scene_kp[no_gain], scene_kd[no_gain] = get_holding_gains(model, ids[no_gain])
        held = format_joints(no_gain)
        findings.append(f"No file gives gains for {held}, so gains from their inertia hold them.")
    kp, kd = (
        require_all(key, np.where(has_no_pd, 0, expand_per_joint(key, value, names, scene)), names)
        for key, value, scene in (
            ("joints.kp", joints.kp, scene_kp),
            ("joints.kd", joints.kd, scene_kd),
        )
    )
    limit = expand_per_joint("joints.torque_limit", joints.torque_limit, names, np.inf)
    if min(kp.min(), kd.min(), limit.min()) < 0 or not limit.all():
        raise RecauditError(
            "joints.kp and kd must not be negative, and torque_limit must be above 0."
        )
    takes_velocity = is_driven & (kp == 0) & ~takes_torque
    if (inert := takes_velocity & (kd == 0)).any():
        raise RecauditError(
            f"joints.kp and joints.kd are both 0 for {format_joints(inert)}, so their actions would "
            "do nothing. Set the gains, list them in action.torque_joints, or leave them out of action.joints."
        )
    for mask, finding in (
        (takes_velocity, "kp is 0 for {}, so their actions are velocity targets."),
        (linkage.is_linked, "Tendons or equalities transmit the scene's actuators to {}."),
        (linkage.is_passive, "These follow a linkage, and get no servo: {}."),
    ):
        if mask.any():
            findings.append(finding.format(format_joints(mask)))
    return Actuators(
        *(
            np.array([each.id for each in found]),
            model.jnt_qposadr[ids],
            model.jnt_dofadr[ids],
            kp,
            kd,
        ),
        limits=np.stack([np.maximum(low, -limit), np.minimum(high, limit)], axis=1),
        gear=gear,
        target_gain=np.select([takes_torque, takes_velocity], [1.0, kd], kp),
        is_absolute=~(takes_torque | takes_velocity | (is_driven & action.relative)),
        ctrl_count=model.nu,
        linkage=linkage,
        max_torque=limit,
        findings=tuple(findings),
    )


def _compile_actuators(
    spec: mujoco.MjSpec,
    source: mujoco.MjModel,
    actuators: Actuators,
    found: list[SceneActuator],
    joints: Joints,
) -> mujoco.MjModel:
    """Compile with each actuator as a servo, or as a torque motor if `actuators.explicit` is set."""
    elements, linkage = spec.actuators, actuators.linkage
    kp, kd = actuators.kp * actuators.is_absolute, actuators.kd.copy()
    gain, limits = actuators.target_gain.copy(), actuators.limits.copy()
    if (linked := linkage.is_linked).any():
        limits[linked] = [(law.low, law.high) for law in linkage.laws]
        if not actuators.explicit:
            kp[linked], kd[linked] = _solve_linked_servos(source, actuators, found, joints.names)
            gain[linked] = kp[linked]
    for row, each in enumerate(found):
        element, law = elements[actuators.ids[row]], each.law
        # The bounds and filter of a servo act on its target, which a PD loop would not do.
        takes_velocity = not (actuators.kp[row] or actuators.is_absolute[row])
        takes_torque = takes_velocity and not actuators.kd[row]
        is_kept = law.takes_target and joints.control == "position" and not takes_torque
        is_velocity_servo = law.kp == 0 or each.partner >= 0
        is_same_unit = is_velocity_servo if takes_velocity else actuators.is_absolute[row]
        if each.partner >= 0:
            share = each.partner_kd / (law.kd or 1) if is_kept and actuators.kp[row] else 0.0
            _remove_ctrl_processing(elements[each.partner], keep_filter=False)
            set_affine_law(elements[each.partner], 0.0, (0.0, 0.0, -share * kd[row]))
            kd[row] *= 1 - share
        if not (is_kept and is_same_unit and joints.use_ctrlrange):
            _remove_ctrl_processing(element, keep_filter=is_kept)
        # A rotor's inertia and friction reach the joint through the square of the gear.
        element.armature *= element.gear[0] ** 2
        element.damping *= element.gear[0] ** 2
        element.gear[0] = 1.0
        if actuators.explicit:
            set_affine_law(element, 1.0, (0.0, 0.0, law.back_emf) if law.back_emf else None)
        else:
            set_affine_law(element, gain[row], (0.0, -kp[row], -(kd[row] - law.back_emf)))
        bounds = (-law.stall_force, law.stall_force) if law.back_emf else limits[row]
        if np.isfinite(bounds).all():
            element.forcerange, element.forcelimited = bounds, True
    model = compile_spec(spec)
    _require_single(model, model.actuator_ctrlnum)
    return model


def _remove_ctrl_processing(element: mujoco.MjsActuator, *, keep_filter: bool) -> None:
    element.ctrllimited, element.inheritrange = False, 0.0
    if not keep_filter:
        element.dyntype, element.actdim = mujoco.mjtDyn.mjDYN_NONE, -1
        element.actlimited, element.actrange = False, (0, 0)


def _solve_linked_servos(
    model: mujoco.MjModel, actuators: Actuators, found: list[SceneActuator], names: list[str]
) -> tuple[np.ndarray, np.ndarray]:
    """Return `kp` and `kd` of the servos that act through a linkage."""
    linkage, linked = actuators.linkage, actuators.linkage.is_linked
    kp = solve_servo_gains(linkage, np.array([law.kp for law in linkage.laws]), actuators.kp)
    kd = solve_servo_gains(linkage, np.array([law.kd for law in linkage.laws]), actuators.kd)
    # A joint's torque limit does not bound the force of an equality constraint.
    is_limited = actuators.max_torque < [max(-each.law.low, each.law.high) for each in found]
    is_exact = actuators.is_absolute & ~(is_limited & linkage.uses_equality)
    if kp is None or kd is None or not is_exact[linked].all():
        raise RecauditError(
            f"Position servos at {format_actuators(model, actuators.ids[linked])} cannot give "
            f"{format_names(np.array(names)[linked])} the described gains, limits and kind of target. "
            'Set joints.control = "pd", which maps the joint torques to these actuators.'
        )
    return kp, kd


def _simulate_saturated(
    model: mujoco.MjModel, actuators: Actuators, start_qpos: np.ndarray
) -> np.ndarray:
    """Return `qpos` after 20 physics steps towards targets that saturate some actuators."""
    data = mujoco.MjData(model)
    data.qpos[:] = start_qpos
    target = start_qpos[actuators.qpos_index] + np.cos(np.arange(len(actuators.kp)))
    actuators.step_towards(model, data, target, 20)
    return data.qpos.copy()
