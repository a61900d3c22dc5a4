"""Diagnose a failed unperturbed episode: obstacle contacts, the start pose, the fall rule."""

import mujoco
import numpy as np

from recaudit.env.state import EnvState
from recaudit.policy.directory import EnvSpec
from recaudit.robot.robot import Robot
from recaudit.rollout.runner import HostRunner

_LANDING_S = 2.0
"""A fall within this time is attributed to a start pose that is off the ground."""
_MAX_CLEARANCE_FRACTION = 0.2
"""Of the start height. Published start poses are closer to the ground than this."""
_STRICT_TILT_DEG, _STRICT_HEIGHT_FRACTION = 20.0, 0.8
"""An ordinary gait can violate a fall rule that is at least this strict."""


def find_touched_obstacles(runner: HostRunner, end: EnvState) -> list[list[str]]:
    """Return the names of the obstacles that each episode touched, in order of first contact.

    The episodes that ended in `end` are repeated, and sampled at every refill of the batch.
    """
    robot = runner.robot
    touched: list[list[str]] = [[] for _ in end.step]
    if not (obstacles := robot.terrain.obstacles):
        return touched
    data = mujoco.MjData(robot.model)

    def record_contacts(env_states: EnvState) -> None:
        for names, qpos in zip(touched, env_states.physics.qpos, strict=True):
            for geom in _find_contact_geoms(robot, data, qpos):
                if geom in obstacles and obstacles[geom] not in names:
                    names.append(obstacles[geom])

    runner.run(runner.reset_envs(end.command).with_end_step(end.step), record_contacts)
    return touched


def explain_fall(env_spec: EnvSpec, fall_time_s: float) -> str | None:
    """Return the start pose or fall rule that accounts for a fall at `fall_time_s`, if one does."""
    rule, start_height = env_spec.description.fall, env_spec.robot.start_height
    clearance = measure_clearance(env_spec.robot)
    standing_height = start_height - clearance
    fall_height = rule.height_share * start_height
    caused_by_start = fall_time_s <= _LANDING_S or standing_height < fall_height
    if caused_by_start and abs(clearance) > _MAX_CLEARANCE_FRACTION * start_height:
        position = "above the ground, and drops" if clearance > 0 else "inside the ground"
        return (
            f"The start pose is {abs(clearance):.2f} m {position}: the base starts at a height of "
            f"{start_height:.2f} m and stands at {standing_height:.2f} m, and the fall rule ends "
            f"an episode below {fall_height:.2f} m. Correct start.height_m or start.keyframe."
        )
    if (
        rule.tilt_deg <= _STRICT_TILT_DEG
        or fall_height >= _STRICT_HEIGHT_FRACTION * standing_height
    ):
        return (
            f"The fall rule is strict enough to end a normal gait: fall.tilt_deg is "
            f"{rule.tilt_deg:g}, and fall.height_share = {rule.height_share:g} ends an episode "
            f"below {fall_height:.2f} m, where the start pose stands at {standing_height:.2f} m. "
            "Relax [fall] in policy.toml."
        )
    return None


def measure_clearance(robot: Robot) -> float:
    """Return the start pose's height above first contact in m, negative if it penetrates.

    The resolution is 1% of the start height. Without any contact in reach it returns 0.
    """
    data, qpos = mujoco.MjData(robot.model), robot.start_qpos.copy()
    for drop in np.linspace(-3, 1, 401) * robot.start_height:
        qpos[robot.base_qpos + 2] = robot.start_qpos[robot.base_qpos + 2] - drop
        if set(_find_contact_geoms(robot, data, qpos)) - robot.terrain.obstacles.keys():
            return float(drop)
    return 0.0


def is_base_in_contact(robot: Robot, qpos: np.ndarray) -> bool:
    """Return whether the base, or a body welded to it, touches anything but the robot at `qpos`."""
    model, data = robot.model, mujoco.MjData(robot.model)
    others = _find_contact_geoms(robot, data, qpos)
    pairs = data.contact.geom[np.isin(data.contact.geom, others).any(axis=1)]
    return bool((model.body_weldid[model.geom_bodyid[pairs]] == robot.base).any())


def _find_contact_geoms(robot: Robot, data: mujoco.MjData, qpos: np.ndarray) -> list[int]:
    """Return the ids of the other geoms that the robot touches at `qpos`."""
    model = robot.model
    data.qpos[:] = qpos
    mujoco.mj_kinematics(model, data)
    mujoco.mj_collision(model, data)
    pairs = data.contact.geom
    on_robot = model.body_rootid[model.geom_bodyid[pairs]] == robot.base
    return pairs[~on_robot & on_robot[:, ::-1]].tolist()
