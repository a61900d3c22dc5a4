"""Measure the velocity that a policy achieves under a command, without pushes."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.spatial.transform import Rotation

from recaudit.env.randomization import DomainParams
from recaudit.env.state import EnvState
from recaudit.rollout.runner import HostRunner

_HEADING_SAMPLE_S = 0.32
"""Headings are unwrapped between samples, which is exact below 9.8 rad/s."""


class VelocityMeasurement(NamedTuple):
    velocity: Float[np.ndarray, "envs 3"]
    """Mean forward and sideways m/s, and yaw rad/s. A fallen robot counts as stationary."""
    end: EnvState


def measure_velocities(
    runner: HostRunner,
    commands: Float[np.ndarray, "envs commands"],
    settle_s: float,
    window_s: float,
    domain_params: DomainParams | None = None,
) -> VelocityMeasurement:
    """Run one episode per command from rest, and average over `window_s` after `settle_s`."""
    robot = runner.robot
    first_step, window_steps = robot.to_steps(settle_s), robot.to_steps(window_s)
    initial = runner.reset_envs(commands, domain_params=domain_params)
    settled = end = runner.run(initial.with_end_step(first_step))
    yaw, interval = np.zeros(len(commands)), robot.to_steps(_HEADING_SAMPLE_S)
    quat_index = slice(robot.base_qpos + 3, robot.base_qpos + 7)
    for elapsed in range(interval, window_steps + interval, interval):
        previous, end = end, runner.run(end.with_end_step(first_step + min(elapsed, window_steps)))
        before, after = (
            Rotation.from_quat(each.physics.qpos[:, quat_index], scalar_first=True)
            for each in (previous, end)
        )
        yaw += (after * before.inv()).as_rotvec()[:, 2]
    travel = np.column_stack([end.odometer_b - settled.odometer_b, yaw])
    return VelocityMeasurement(travel / (window_steps * robot.control_s), end)
