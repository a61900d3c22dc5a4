"""Reward terms of one environment after a step, as unweighted rates per second."""

import jax.numpy as jnp
import numpy as np

from recaudit.arrays import Array
from recaudit.env.env import Env
from recaudit.env.features import get_kinematics
from recaudit.env.state import EnvState
from recaudit.policy.default_action import get_previous_action
from recaudit.policy.directory import EnvSpec
from recaudit.policy.term_config import ClockTerm
from recaudit.robot.kinematics import Kinematics

_STEP_HEIGHT_M = 0.08
_CONTACT_HEIGHT_M = 0.015
_LIMIT_MARGIN = 0.05
"""Fraction of a joint's range, at each limit, that is penalized."""


def compute_base_rewards(env: Env, state: EnvState) -> dict[str, Array]:
    """Return the terms that apply to any robot."""
    robot = env.robot
    kinematics = get_kinematics(robot, state)
    base = kinematics.upright
    ang_vel = base.to_local(base.ang_vel)
    squared_error = jnp.sum(env.commands.compute_tracking_error(robot, state) ** 2)
    angles = state.physics.qpos[robot.actuators.qpos_index]
    joints = robot.model.dof_jntid[robot.actuators.qvel_index]
    low, high = robot.model.jnt_range[joints].T
    past_margin = jnp.abs(angles - (low + high) / 2) - (0.5 - _LIMIT_MARGIN) * (high - low)
    previous = get_previous_action(robot, state.actions[1], state.step - 1)
    return {
        "alive": jnp.ones(()),
        # The wide kernel has a gradient at large errors; the narrow one rewards precision.
        "velocity": (jnp.exp(-squared_error / 0.4) + jnp.exp(-squared_error / 0.08)) / 2,
        # Heavy-tailed, so it has a gradient at the velocity of a large push.
        "momentum_shed": 1 / (1 + squared_error),
        "yaw_rate": jnp.exp(-((ang_vel[2] - state.command[2]) ** 2) / 0.25),
        "tilt": jnp.sum(base.gravity[:2] ** 2),
        "wobble": jnp.sum(ang_vel[:2] ** 2),
        "height": (kinematics.height - robot.start_height) ** 2,
        "pose": jnp.sum((angles - robot.default_pose) ** 2),
        "target_rate": jnp.sum((robot.action_scale * (state.actions[0] - previous)) ** 2),
        "joint_limits": jnp.sum(jnp.maximum(past_margin, 0) * robot.model.jnt_limited[joints]),
    }


def compute_gait_rewards(env_spec: EnvSpec, state: EnvState) -> dict[str, Array]:
    """Return the terms that synchronize the bundled biped's steps with its clock."""
    robot = env_spec.robot
    terms = env_spec.description.observation.terms
    [clock] = [term for term in terms if isinstance(term, ClockTerm)]
    standing = Kinematics(robot, jnp.asarray(robot.start_qpos), jnp.zeros(robot.model.nv))
    feet = get_kinematics(robot, state).get_feet()
    lift = feet.pos[:, 2] - standing.get_feet().pos[:, 2]
    phase = 2 * np.pi * (state.step * robot.control_s * clock.frequency_hz + np.array([0.0, 0.5]))
    expected = _STEP_HEIGHT_M * jnp.maximum(jnp.sin(phase), 0)
    sideways = np.array([name.endswith(("hip_roll", "hip_yaw")) for name in robot.joint_names])
    return {
        # Linear, so that small lifts are rewarded. A Gaussian kernel delays the first steps.
        "foot_height": jnp.maximum(1 - jnp.sum(jnp.abs(lift - expected)) / _STEP_HEIGHT_M, -0.25),
        "slip": jnp.sum((lift < _CONTACT_HEIGHT_M) * jnp.sum(feet.lin_vel[:, :2] ** 2, axis=1)),
        "hip_spread": jnp.sum(sideways * state.physics.qpos[robot.actuators.qpos_index] ** 2),
    }
