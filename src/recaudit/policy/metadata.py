"""Write a policy's settings to ONNX metadata, under mjlab's keys."""

from collections.abc import Iterable

import onnx

from recaudit.policy.directory import Policy

_MJLAB_NAMES = {
    "linear_velocity": "base_lin_vel",
    "angular_velocity": "base_ang_vel",
    "gravity": "projected_gravity",
    "joint_position": "joint_pos",
    "joint_velocity": "joint_vel",
    "last_action": "actions",
    "clock": "phase",
}


def write_metadata(model: onnx.ModelProto, policy: Policy, **extra: str) -> None:
    """Replace a model's metadata. Per-joint lists follow the driven joints, at full precision."""
    robot, layouts = policy.robot, policy.observer.slots
    layouts = sorted(layouts, key=lambda layout: layout.index.min())
    lists: dict[str, Iterable[object]] = {
        "run_path": [policy.name],
        "joint_names": robot.driven_names,
        "joint_stiffness": robot.actuators.kp[robot.driven],
        "joint_damping": robot.actuators.kd[robot.driven] + 0.0,
        "default_joint_pos": robot.default_pose[robot.driven],
        "action_scale": robot.action_scale,
        "command_names": ["twist"],
        "observation_names": [_MJLAB_NAMES.get(term.label, term.label) for term in layouts],
        "observation_widths": [term.index.size for term in layouts],
        "observation_terms_scale": [";".join(map(str, term.scale)) for term in layouts],
        "observation_terms_history_length": [len(term.index) for term in layouts],
        "control_period_s": [robot.control_s],
    }
    if (robot.action_offset != robot.default_target[robot.driven]).any():
        lists["action_offset"] = robot.action_offset
    if len(policy.network.inputs) > 1:
        lists["observation_inputs"] = [layout.term.input or "" for layout in layouts]
    metadata = {key: ",".join(map(str, values)) for key, values in lists.items()}
    onnx.helper.set_model_props(model, metadata | extra)
