"""The action that holds the default pose. It is not zero for a graph that returns joint targets."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from recaudit.arrays import Array
from recaudit.robot.robot import Robot


def compute_default_action(robot: Robot) -> Float[Array, " actions"]:
    """Return the action that gives each joint its `default_target`, within the action clip."""
    difference, scale = robot.default_target[robot.driven] - robot.action_offset, robot.action_scale
    action = np.divide(difference, scale, out=np.zeros(len(difference)), where=scale != 0)
    return robot.clip_action(action)


def get_previous_action(
    robot: Robot, stored: Float[Array, " actions"], step: Int[Array, ""]
) -> Float[Array, " actions"]:
    """Return the action before control step `step`. At step 0, `stored` is only a zero fill."""
    return jnp.where(step > 0, stored, compute_default_action(robot))
