"""Complete a draft with values from the scene, and mark the keys that remain missing."""

import math
from typing import Any

import numpy as np

from recaudit.errors import RecauditError
from recaudit.importer.context import REQUIRED, Context
from recaudit.importer.description import get_joint_values
from recaudit.importer.draft import Draft, Rank
from recaudit.importer.mjcf import has_option
from recaudit.robot.robot import Robot

_TRAINING_KEYS = (
    "joints.armature",
    "joints.torque_limit",
    "joints.control",
    "timing.physics_s",
    "mjcf.option",
    "mjcf.geoms",
)
"""Readers record these as `training.armature` and so on, since a full scene has its own."""

_MAX_DROP = 0.15
"""The maximum start clearance above the floor, as a fraction of the standing height."""
_CLEARANCE_M = 0.01


def complete_draft(context: Context, terms: list[dict[str, Any]]) -> None:
    """Add the scene's values to the draft. `terms` are the resolved observation terms."""
    draft, driven = context.draft, context.driven
    for key, meaning in REQUIRED.items():
        if key not in draft:
            draft.mark_missing(key, meaning)
    if "action.scale" in draft and draft.entries["action.scale"][0].rank == Rank.ASSUMED:
        draft.warn(
            "The action scale is only a default, and a robot may walk with a wrong one. "
            "Compare action.scale with the training code."
        )
    if others := [name for name in context.controlled if driven and name not in driven]:
        draft.warn(f"The policy does not drive {', '.join(others)}. They hold their default pose.")
    _choose_pose(context)
    _require_gains(context, {name for term in terms for name in term.get("joints", ())})
    _check_position_gains(context)
    if unmodelled := draft.get_table("training.unmodelled"):
        draft.warn(
            f"These config keys are not applied: {', '.join(unmodelled)}. Every joint runs a PD "
            "loop without delay, with the scene's friction and passive damping."
        )
    _complete_bare_robot(context) if context.scene.bare else _complete_full_scene(context)


def _require_gains(context: Context, observed: set[str]) -> None:
    """Ask for missing PD gains. `Robot` holds joints that are neither driven nor `observed`."""
    draft, driven = context.draft, context.driven or context.controlled
    reasons = draft.get_table("training.unlisted_gains")
    for key in ("joints.kp", "joints.kd"):
        required = observed.union(driven).difference(get_joint_values(context, key))
        missing = [name for name in context.controlled if name in required]
        if unlisted := [name for name in missing if name in reasons]:
            draft.mark_missing(key, f"the PD gain of {', '.join(unlisted)}. {reasons[unlisted[0]]}")
        elif missing := [n for n in missing if n in driven and n not in context.scene.servos]:
            names = "any joint" if missing == context.controlled else ", ".join(missing)
            reason = f"the PD gain. No file or position actuator gives it for {names}."
            draft.mark_missing(key, reason)


def _check_position_gains(context: Context) -> None:
    """Refuse a file's position action with kp = 0, which `policy.toml` reads as a velocity."""
    draft, gains = context.draft, get_joint_values(context, "joints.kp")
    exempt = [*get_joint_values(context, "joints.kp", Rank.GIVEN)]
    for key in ("training.velocity_joints", "action.torque_joints"):
        exempt += draft.get(key) or ()
    if joints := [name for name in context.driven if gains.get(name) == 0 and name not in exempt]:
        raise RecauditError(
            f"The files give {', '.join(joints)} a position action and kp = 0, so the action has "
            "no effect. Set joints.kp for each: above 0 for a position target, or 0 for a velocity."
        )


def _choose_pose(context: Context) -> None:
    draft, scene = context.draft, context.scene
    if "joints.default" not in draft and "start.keyframe" not in draft:
        if len(scene.keyframes) == 1:
            reason = "the scene's only keyframe gives the start and the default pose"
            draft.assume(reason, {"start.keyframe": scene.keyframes[0]})
        elif scene.keyframes:
            draft.mark_missing(
                "start.keyframe",
                "the keyframe that was the default pose in training; with another the robot may "
                f"still walk, but worse. Choices: {', '.join(scene.keyframes)}.",
            )
        else:
            draft.mark_missing("joints.default", "the pose of training. The scene has no keyframe.")
    if draft.get("start.keyframe") or "start.height_m" in draft or not context.joints:
        return
    at_default = draft.get("start.pose") != "scene"
    pose = get_joint_values(context, "joints.default") if at_default else {}
    height, standing = scene.get_base_heights(pose)
    if standing is None or -_CLEARANCE_M <= height - standing <= _MAX_DROP * standing:
        draft.assume("the base's height in the MJCF", {"start.height_m": height})
    else:
        lifted = round(standing + _CLEARANCE_M, 3)
        draft.assume("the start pose 1 cm above the floor", {"start.height_m": lifted})


def _adopt_training_value(draft: Draft, key: str) -> None:
    for entry in draft.entries.get(f"training.{key.partition('.')[2]}", ()):
        draft.record(entry.origin, {key: entry.value}, entry.rank)


def _complete_bare_robot(context: Context) -> None:
    """Use the training actuators and time step for a robot without actuators."""
    draft, model = context.draft, context.scene.model
    for key in _TRAINING_KEYS:
        _adopt_training_value(draft, key)
    draft.assume("the robot has no actuators, so they are added", {"joints.control": "position"})
    draft.assume("the MJCF's time step", {"timing.physics_s": float(model.opt.timestep)})
    has_integrator = has_option(context.scene.source, "integrator")
    if draft.get("joints.control") == "position" and not has_integrator:
        reason = "training integrates the damping of position actuators implicitly"
        draft.assume(reason, {"mjcf.option": {"integrator": "implicitfast"}})
    if "mjcf.geoms" not in draft:
        draft.warn(
            "Contacts and the solver are as the bare MJCF has them, and training often changes "
            "both. mjcf.geoms and mjcf.option set them."
        )
    joints = [model.joint(name) for name in context.joints]
    if "joints.armature" not in draft and not any(joint.armature[0] for joint in joints):
        draft.mark_missing("joints.armature", "rotor inertia in kg m^2. The robot's MJCF has none.")
    limited = get_joint_values(context, "joints.torque_limit")
    if any(not model.jnt_actfrclimited[j.id] and j.name not in limited for j in joints):
        draft.mark_missing("joints.torque_limit", "N m, or none for no limit. The MJCF has none.")


def _complete_full_scene(context: Context) -> None:
    """Keep the scene's actuators, and apply the torque limits of training."""
    draft, scene = context.draft, context.scene
    _adopt_training_value(draft, "joints.torque_limit")
    is_servo = scene.model.actuator_biasprm[:, 1] != 0
    if (is_servo & scene.model.actuator_ctrllimited.astype(bool)).any():
        _adopt_training_value(draft, "joints.use_ctrlrange")
    if set(scene.actuated) - set(scene.servos):
        draft.assume("the scene's actuators are torque motors", {"joints.control": "pd"})
    steps = (draft.get("timing.control_s") or 0) / scene.model.opt.timestep
    if not math.isclose(steps, round(steps), rel_tol=1e-4):
        reason = "as in training, since the scene's step does not divide the control step"
        draft.assume(reason, {"timing.physics_s": draft.get("training.physics_s")})


def compare_with_training(context: Context, robot: Robot) -> None:
    """Warn where the torque limits or armatures of `robot` differ from training."""
    armature = robot.model.dof_armature[robot.actuators.qvel_index]
    for key, values in (("torque_limit", robot.actuators.limits[:, 1]), ("armature", armature)):
        simulated = dict(zip(robot.joint_names, values, strict=True))
        trained = context.draft.get(f"training.{key}") or {}
        if differing := [
            f"{name} {simulated[name]:g} against {value:g}"
            for name, value in trained.items()
            if name in simulated and not np.isclose(simulated[name], value, rtol=0.02, atol=1e-4)
        ]:
            more = f" and {len(differing) - 3} more" if len(differing) > 3 else ""
            context.draft.warn(
                f"The simulated {key.replace('_', ' ')} differs from training: "
                f"{', '.join(differing[:3])}{more}. joints.{key} changes it."
            )
