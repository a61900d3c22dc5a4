"""An audit's fragile states, with named joints and stated frames, for another training stack."""

from pathlib import Path

import numpy as np

from recaudit.arrays import select_rows
from recaudit.env.protocol import FRAGILE_BELOW
from recaudit.records.audit import AuditFolder, Records
from recaudit.robot.robot import Robot
from recaudit.store.files import write_arrays, write_json

FORMAT = 1
STATES = "fragile-states.npz"

_DESCRIPTIONS = {
    "joint_names": "The order of joint_pos and joint_vel.",
    "action_names": "The order of last_action.",
    "snapshot": "The row of the audit's scores.csv.",
    "score": "The share of branches that survived.",
    "branches": "How many branches that share is of.",
    "doomed": "Whether the audited policy falls from here with no further push.",
    "base_pos_w": "m. The base body's origin in the scene's world frame, z up.",
    "base_quat_wxyz": "The base's orientation in the world frame.",
    "base_lin_vel_w": "m/s in the world frame, of the base body's origin and not its centre of mass.",
    "base_ang_vel_b": "rad/s in the base frame.",
    "joint_pos": "rad, absolute.",
    "joint_vel": "rad/s.",
    "command": "By `command_names`: forward and leftward m/s relative to the heading, yaw rad/s, any others.",
    "time_s": "Since the start of the episode. It sets the gait clock.",
    "last_action": "The network's last output, after clipping and before scaling.",
    "obs": "What the policy sees next, history included.",
    "recurrent_state": "The network's further inputs, flattened in order.",
}


def write_states(audit: AuditFolder, directory: Path) -> int:
    """Write the upright snapshots that score below `FRAGILE_BELOW`, and return their count."""
    audit.policy.require_network()
    robot, batches, offset = audit.policy.robot, [], 0
    for records in audit.records():
        rows = np.flatnonzero(records.snapshots.env_state.is_up & (records.score < FRAGILE_BELOW))
        arrays = _extract_arrays(robot, select_rows(records, rows))
        batches.append({"snapshot": offset + rows, **arrays})
        offset += len(records.score)
    arrays = {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
    robot_names = {"joint_names": robot.joint_names, "action_names": robot.driven_names}
    robot_names["command_names"] = list(audit.policy.description.commands.ranges)
    names = {key: np.array(value) for key, value in robot_names.items()}
    write_arrays(directory / STATES, {"format": FORMAT, **names, **arrays})
    base = robot.model.body(robot.base).name
    metadata = {"format": FORMAT, "policy": audit.policy.name, "base": base}
    write_json((directory / STATES).with_suffix(".json"), metadata | {"arrays": _DESCRIPTIONS})
    return len(arrays["score"])


def _extract_arrays(robot: Robot, records: Records) -> dict[str, np.ndarray]:
    env_state = records.snapshots.env_state
    pose = env_state.physics.qpos[:, robot.base_qpos :]
    twist = env_state.physics.qvel[:, robot.base_qvel :]
    return {
        "score": records.score,
        "branches": np.full(len(pose), records.outcome.shape[1]),
        "doomed": records.doomed,
        "base_pos_w": pose[:, :3],
        "base_quat_wxyz": pose[:, 3:7],
        "base_lin_vel_w": twist[:, :3],
        "base_ang_vel_b": twist[:, 3:6],
        "joint_pos": env_state.physics.qpos[:, robot.actuators.qpos_index],
        "joint_vel": env_state.physics.qvel[:, robot.actuators.qvel_index],
        "command": env_state.command,
        "time_s": env_state.step * robot.control_s,
        "last_action": env_state.actions[:, 0],
        "obs": env_state.obs,
        "recurrent_state": env_state.memory,
    }
