"""Privileged features of one environment, which the policy does not observe."""

import jax.numpy as jnp
from jaxtyping import Float

from recaudit.arrays import Array
from recaudit.env.state import EnvState
from recaudit.robot.kinematics import Kinematics
from recaudit.robot.robot import Robot


def get_kinematics(robot: Robot, env_state: EnvState) -> Kinematics:
    return Kinematics(robot, env_state.physics.qpos, env_state.physics.qvel)


def compute_critic_input(robot: Robot, env_state: EnvState) -> Float[Array, " features"]:
    """Concatenate the observation, the base's velocity and height, and the feet's heights."""
    state = get_kinematics(robot, env_state)
    base = state.upright
    return jnp.concatenate(
        [
            env_state.obs,
            base.to_local(base.lin_vel),
            state.height[None],
            state.get_clearance(state.get_feet().pos),
        ]
    )


def compute_capture_distance(robot: Robot, env_state: EnvState) -> Float[Array, ""]:
    """Return the distance from the capture point to the midpoint of the feet, m.

    The capture point is where a linear inverted pendulum must step to stop: x + v * sqrt(z / g).
    """
    state = get_kinematics(robot, env_state)
    pos, vel = state.compute_com()
    point = pos[:2] + vel[:2] * jnp.sqrt(
        jnp.maximum(state.get_clearance(pos), 0) / -robot.model.opt.gravity[2]
    )
    return jnp.linalg.norm(point - state.get_feet().pos[:, :2].mean(axis=0))
