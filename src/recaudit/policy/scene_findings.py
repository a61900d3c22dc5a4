"""Find settings in the scene or the network's metadata that conflict with `policy.toml`."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from recaudit.policy.directory import Policy
from recaudit.policy.layout import JointRow
from recaudit.robot.actuator_setup import read_actuators
from recaudit.robot.joints import expand_per_joint, find_joints
from recaudit.robot.scene import compile_spec
from recaudit.text import format_names

_METADATA = {
    "joint_stiffness": "kp",
    "joint_damping": "kd",
    "default_joint_pos": "default",
    "action_scale": "action_scale",
}


def is_close(a: np.ndarray | float, b: np.ndarray | float) -> np.ndarray:
    """Return whether `a` and `b` are equal up to the rounding in a published config."""
    return np.isclose(a, b, rtol=0.02, atol=6e-4)


def find_scene_conflicts(policy: Policy) -> Iterator[str]:
    """Yield the settings that have different values in the scene and the description."""
    robot, joints, names = policy.robot, policy.description.joints, policy.robot.joint_names
    model = compile_spec(policy.scene.make_spec())
    ids = find_joints(model, names)
    actuators, linkage = read_actuators(model, joints, policy.description.action)
    kp, kd, _, low, high, *_ = np.array([each.law for each in actuators]).T
    scene = {"kp": kp, "kd": kd + 0.0, "armature": model.dof_armature[model.jnt_dofadr[ids]]}
    for key, values in scene.items():
        if found := _format_mismatches(
            names, values, expand_per_joint(key, getattr(joints, key), names)
        ):
            yield f"The scene's {key} differs from policy.toml's, which is used: {found}."
    limit = np.minimum(-low, high)
    expected = expand_per_joint("torque_limit", joints.torque_limit, names)
    if found := _format_mismatches(names, np.where(limit < expected, limit, np.nan), expected):
        yield (
            f"The scene allows less torque than policy.toml says, and the scene's limit applies: "
            f"{found}. An audit would attribute this to the policy."
        )
    looser = np.isfinite(limit) & (limit > expected)
    if found := _format_mismatches(names, np.where(looser, limit, np.nan), expected):
        yield f"The scene allows more torque than policy.toml, whose limit applies: {found}."
    has_curve = np.array([each.law.back_emf > 0 for each in actuators])
    is_unlimited = np.isinf(robot.actuators.limits).all(axis=1) & ~linkage.is_passive & ~has_curve
    if unlimited := np.array(names)[is_unlimited].tolist():
        yield (
            f"No torque limit is set for {format_names(unlimited)}, so the simulation may overestimate "
            "the robot. Set joints.torque_limit."
        )
    if not math.isclose(model.opt.timestep, robot.model.opt.timestep):
        yield (
            f"The scene's time step is {model.opt.timestep:g} s; policy.toml's "
            f"{robot.model.opt.timestep:g} s is used."
        )


def find_metadata_conflicts(metadata: dict[str, str], rows: Sequence[JointRow]) -> Iterator[str]:
    """Yield the training settings, under mjlab's keys, that differ from the simulated ones."""
    by_name = {row.name: row for row in rows}
    names = [name.strip() for name in metadata.get("joint_names", "").split(",") if name.strip()]
    if unknown := [name for name in names if name not in by_name]:
        yield f"The network's metadata has joints that policy.toml lacks: {format_names(unknown)}."
        return
    driven = [row.name for row in rows if row.action is not None]
    trained = [name for name in names if name in driven]
    if len(trained) == len(driven) and trained != driven:
        swaps = [f"{a} in place of {b}" for a, b in zip(trained, driven, strict=True) if a != b]
        yield f"The network's metadata has another joint order: {format_names(swaps)}."
    for key, field in _METADATA.items():
        try:
            values = np.array(metadata[key].split(","), float)
        except KeyError, ValueError:
            continue
        listed = trained if len(values) == len(trained) else names
        if len(values) in (1, len(listed)):
            used = np.array([getattr(by_name[name], field) for name in listed], float)
            if found := _format_mismatches(listed, np.broadcast_to(values, len(listed)), used):
                yield f"The network's metadata has another {key} than is used: {found}."


def _format_mismatches(names: Sequence[str], first: np.ndarray, second: np.ndarray) -> str:
    """List the joints for which `first` and `second` differ and neither is NaN."""
    differs = ~(is_close(first, second) | np.isnan(first) | np.isnan(second))
    indices = np.flatnonzero(differs).tolist()
    return format_names(f"{names[i]} {first[i]:.4g} against {second[i]:.4g}" for i in indices)
