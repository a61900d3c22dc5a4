"""The motion of the base, and the bounds within which it counts as steady walking."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from recaudit.arrays import Array
from recaudit.env.env import Env
from recaudit.env.features import get_kinematics
from recaudit.env.state import EnvState
from recaudit.store.keys import use_stored_keys


class Posture(NamedTuple):
    tilt: Float[Array, "*envs"]
    height: Float[Array, "*envs"]
    heading: Float[Array, "*envs"]
    lin_vel_error: Float[Array, "*envs"]
    """The norm of the tracking error, m/s."""
    ang_vel_xy_norm: Float[Array, "*envs"]
    """The norm of the roll and pitch rates, rad/s."""

    @classmethod
    def from_state(cls, env: Env, state: EnvState) -> Posture:
        kinematics = get_kinematics(env.robot, state)
        base, error = kinematics.upright, env.commands.compute_tracking_error(env.robot, state)
        norms = map(jnp.linalg.norm, (error, base.ang_vel[:2]))
        return cls(base.tilt, kinematics.height, base.euler[2], *norms)


@use_stored_keys
@dataclass(frozen=True, kw_only=True)
class SteadyStateBounds:
    """Branches within these bounds may merge. The values affect a score's variance, not its mean."""

    tilt: float
    height: float
    lin_vel_error: float
    ang_vel_xy_norm: float

    @classmethod
    def from_postures(cls, walking: Posture) -> SteadyStateBounds:
        """Use quartiles, since a policy may stumble under its hardest commands even unpushed."""
        return cls(
            tilt=float(np.quantile(walking.tilt, 0.75)) + 0.05,
            height=float(np.quantile(walking.height, 0.25)) * 0.95,
            lin_vel_error=float(np.quantile(walking.lin_vel_error, 0.75)) + 0.2,
            ang_vel_xy_norm=float(np.quantile(walking.ang_vel_xy_norm, 0.75)) + 0.7,
        )

    def contains_posture(self, posture: Posture) -> Bool[np.ndarray, " envs"]:
        is_upright = (posture.tilt < self.tilt) & (posture.height > self.height)
        is_tracking = posture.lin_vel_error < self.lin_vel_error
        return is_upright & is_tracking & (posture.ang_vel_xy_norm < self.ang_vel_xy_norm)
